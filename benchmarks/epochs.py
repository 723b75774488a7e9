"""First and later epochs against ImageFolder, with one unchanged transform.

Usage, from the repository's root: python -m benchmarks.epochs FOLDER_OF_PHOTOGRAPHS
"""

import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import streamkit as sk
from benchmarks.workloads import crops, photographs

COUNT = 10_000
TRANSFORM = T.Compose(
    [T.Resize(64), T.CenterCrop(64), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]
)


def rates(loader, epochs):
    for _ in range(epochs):
        start = time.perf_counter()
        for images, _ in loader:
            images.numpy().max()
        yield COUNT / (time.perf_counter() - start)


with tempfile.TemporaryDirectory() as work:
    sk.configure(home=Path(work, "home"))
    archive = crops(photographs(sys.argv[1]), COUNT, (178, 218), Path(work, "faces.zip"))
    zipfile.ZipFile(archive).extractall(folder := Path(work, "faces"))
    ratios = []
    for _ in range(3):
        base = list(rates(DataLoader(ImageFolder(folder, TRANSFORM), 64, True, num_workers=2), 2))
        first, *later = rates(sk.Loader(sk.ImageDataset(archive, TRANSFORM), 64, True), 4)
        sk.release()
        later = statistics.median(later)
        print(f"ImageFolder {base[0]:,.0f}, {base[1]:,.0f}; streamkit {first:,.0f}, {later:,.0f}/s")
        ratios.append((first / base[0], later / base[1]))
    first, later = map(statistics.median, zip(*ratios, strict=True))
    print(f"first epoch {first:.2f}x, later epochs {later:.1f}x")
