"""A shuffled epoch over a generated full-size CelebA, unextracted, in a 256 MiB budget.

Usage, from the repository's root: python -m benchmarks.celeba FOLDER_OF_PHOTOGRAPHS
"""

import multiprocessing
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.workloads import crops, photographs
from tests.celeba import write_celeba
from tests.memory.probe import MIB, Peak

COUNT = 202_599


def epoch(root):
    from torchvision import transforms as T

    from streamkit import CelebA, Loader, configure, usage

    configure(memory="256MiB", home=root / "home", progress=False)
    steps = [T.Resize(64), T.CenterCrop(64), T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)]
    with Peak() as peak:
        start = time.perf_counter()
        batches = iter(Loader(CelebA(root, "all", transform=T.Compose(steps)), 128, shuffle=True))
        count, first = len(next(batches)[0]), time.perf_counter() - start
        count += sum(len(images) for images, _ in batches)
    seconds = time.perf_counter() - start
    print(f"{count:,} images in {seconds:.0f} s; first batch after {first:.2f} s")
    print(f"peak RAM {peak.rise:.0f} MiB above the {peak.base / MIB:.0f} MiB after imports")
    print(f"disk cache {usage().disk / MIB:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        faces = zipfile.ZipFile(crops(photographs(sys.argv[1]), 1000, (178, 218), f"{work}/f.zip"))
        write_celeba(Path(work, "celeba"), COUNT, [faces.read(name) for name in faces.namelist()])
        process = multiprocessing.get_context("spawn").Process(target=epoch, args=(Path(work),))
        process.start()
        process.join()
