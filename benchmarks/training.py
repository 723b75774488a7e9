"""What the loader changes in real training, and how close size= comes to torchvision's pixels.

Usage, from the repository's root: python -m benchmarks.training FOLDER_OF_CLASS_FOLDERS
"""

import shutil
import statistics
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import streamkit as sk
from benchmarks.workloads import MEAN, STD

EPOCHS = 8
HEAD = [T.Resize(64), T.CenterCrop(64)]
VAL = T.Compose([*HEAD, T.ToTensor(), T.Normalize(MEAN, STD)])
TRAIN = T.Compose([*HEAD, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])


class Trainer:
    def __init__(self, classes):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in ((3, 32), (32, 64), (64, 128))
        ]
        self.model = nn.Sequential(
            *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes)
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), 3e-3)
        self.steps = []

    def epoch(self, loader):
        for images, labels in loader:
            start = time.perf_counter()
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model.train()(images), labels).backward()
            self.optimizer.step()
            self.steps.append(time.perf_counter() - start)

    @torch.no_grad()
    def right(self, loader):
        return sum(int((self.model.eval()(x).argmax(1) == y).sum()) for x, y in loader)


def five_folds(name, loaders, data):
    start, right, stepping = time.perf_counter(), 0, 0
    for train, val in loaders:
        trainer = Trainer(len(data.classes))
        for _ in range(EPOCHS):
            trainer.epoch(train)
        right, stepping = right + trainer.right(val), stepping + sum(trainer.steps)
    seconds = time.perf_counter() - start
    print(f"{name}: {seconds:.1f} s, {stepping:.1f} s in steps, accuracy {right / len(data):.0%}")


def main(folder, work):
    sk.configure(home=f"{work}/home")
    archive = shutil.make_archive(f"{work}/data", "zip", folder)
    data = sk.ImageDataset(archive, VAL)
    position = {key: index for index, key in enumerate(data.keys)}
    splits = [[[position[k] for k in v.keys] for v in (f.train, f.val)] for f in sk.folds(data)]
    Trainer(len(data.classes)).epoch(sk.Loader(data, 32))  # torch's own warm-up is nobody's cost
    sk.release()

    def plain(transform, rows):
        rows = Subset(ImageFolder(folder, transform), rows)
        return DataLoader(rows, 32, True, num_workers=2, persistent_workers=True)

    five_folds("ImageFolder", ((plain(TRAIN, a), plain(VAL, b)) for a, b in splits), data)
    folds = sk.folds(data, train_transform=TRAIN)
    five_folds(
        "streamkit", ((sk.Loader(f.train, 32, True), sk.Loader(f.val, 32)) for f in folds), data
    )

    for cache in (False, True):
        many = sk.ImageDataset(archive, VAL, cache=cache).subset(list(range(len(data))) * 4)
        loaders = {
            "threads": sk.Loader(many, 32, True, drop_last=True),
            "processes": DataLoader(many, 32, True, num_workers=2, drop_last=True),
        }
        trainers = {name: Trainer(len(data.classes)) for name in loaders}
        for _ in range(5):
            for name, loader in loaders.items():
                trainers[name].epoch(loader)
        ms = {name: 1000 * statistics.mean(one.steps) for name, one in trainers.items()}
        print(f"a step with cache={cache}:", *(f"{v:.1f} ms beside {k}" for k, v in ms.items()))

    for size in (64, 128, 224):
        exact = ImageFolder(
            folder, T.Compose([T.Resize(size), T.CenterCrop(size), T.PILToTensor()])
        )
        pairs = zip(exact, sk.ImageDataset(archive, size=size, exif=False), strict=True)
        errors = torch.stack([(a[0].float() - b[0]).square().mean() for a, b in pairs])
        psnr = 10 * torch.log10(255**2 / errors)
        print(f"size={size}: median PSNR {psnr.median():.1f} dB, lowest {psnr.min():.1f} dB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
