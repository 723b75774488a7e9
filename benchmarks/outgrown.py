"""Later epochs on data that outgrows RAM, in miniature, beside a plain DataLoader.

Each image gets the share of Colab's default budgets that it would have in the real dataset, and
the disk cache's pages are dropped before each epoch.

Usage: python -m benchmarks.outgrown [FOLDER_OF_PHOTOGRAPHS]. It prints a table in Markdown.
"""

import argparse
import os
import statistics
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import DataLoader
from torchvision import models
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import streamkit as sk
from benchmarks.notebook_pipelines import CASES
from benchmarks.pipelines import apart, row, spread
from benchmarks.workloads import MEAN, STD, crops, photographs

RAM, DISK = 5.1e9, 17e9
BATCH = 32


class Dataset(NamedTuple):
    real_count: int
    count: int
    size: tuple[int, int]
    tiles: int


SMALL, LARGE = Dataset(75_750, 768, (500, 375), 1), Dataset(51_000, 192, (2048, 1536), 4)


def normalised(*steps):
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


FLIP = T.RandomHorizontalFlip()
ROWS = {
    "`RandomResizedCrop(224)`": (SMALL, normalised(T.RandomResizedCrop(224))),
    "`weights.transforms()`": (SMALL, models.ResNet50_Weights.IMAGENET1K_V1.transforms()),
    "`Resize((384, 384))`, flip": (SMALL, normalised(T.Resize((384, 384)), FLIP)),
    "`Resize((512, 512))`, flip": (LARGE, normalised(T.Resize((512, 512)), FLIP)),
}
OWN = "Own class: Pillow; `Resize`, `CenterCrop`", "Own class: OpenCV; the albumentations pipeline"
ROWS |= {name: (SMALL, CASES[name].transform()) for name in OWN}


def drop_pages(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def epoch(loader):
    start = time.perf_counter()
    for images, _ in loader:
        assert 0 < images.numpy().max() < 6  # reads every value
    return time.perf_counter() - start


def later_epoch(name, way, root, home):
    """The mean seconds of the epochs after the first."""
    dataset, transform = ROWS[name]
    share = dataset.count / dataset.real_count
    theirs = (CASES[name].theirs if name in OWN else ImageFolder)(root, transform)
    sk.configure(disk=int(DISK * share))
    options = {"cache": int(RAM * share), "fast": way == "fast"}
    if way == "plain":
        loader = DataLoader(theirs, BATCH, True, num_workers=2, persistent_workers=True)
    elif name in OWN:
        loader = sk.Loader(sk.CachedDataset(theirs, **options), BATCH, True, seed=0, num_workers=2)
    else:
        loader = sk.Loader(
            sk.ImageDataset(f"{root}.zip", transform, **options), BATCH, True, seed=0
        )
    epoch(loader)
    later = []
    while sum(later) < 1.5:
        drop_pages(home)
        later.append(epoch(loader))
    return statistics.mean(later)


def measure(name, root, rounds):
    seconds = {"default": [], "plain": [], "fast": []}
    for turn in range(rounds):
        for way in list(seconds)[:: -1 if turn % 2 else 1]:
            with tempfile.TemporaryDirectory() as home:
                seconds[way].append(apart(later_epoch, name, way, root, home, home=home))
    plain = seconds.pop("plain")
    return [spread([a / b for a, b in zip(plain, ours, strict=True)]) for ours in seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", help="default: scikit-image's sample photographs")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    photos = photographs(args.photos)
    row("Real dataset", "Pipeline", "Later epochs", "`fast=True`")
    row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as folder:
        for name, (dataset, _) in ROWS.items():
            root = Path(folder, str(dataset.count))
            if not root.exists():
                path = crops(photos, dataset.count, dataset.size, f"{root}.zip", dataset.tiles)
                zipfile.ZipFile(path).extractall(root)
            real = "{:,} photographs of {}×{}".format(dataset.real_count, *dataset.size)
            row(real, name, *measure(name, root, args.rounds))


if __name__ == "__main__":
    main()
