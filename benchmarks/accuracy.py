"""Whether fast=True changes what a model learns: fine-tuning both ways, over several seeds.

Usage: python -m benchmarks.accuracy FOLDER_OF_CLASS_FOLDERS
"""

import argparse
import statistics

import timm
import torch
from torchvision import transforms as T

import streamkit as sk
from benchmarks.workloads import MEAN, STD

MODEL = "timm/resnet18.a1_in1k"
EPOCHS, BATCH = 4, 20

FLOATS = [T.ToTensor(), T.Normalize(MEAN, STD)]
MOVES = [T.RandomResizedCrop(224, (0.4, 1)), T.RandomHorizontalFlip(), T.RandomRotation(15)]
TRAINING = T.Compose([*MOVES, T.ColorJitter(0.2, 0.2, 0.2, 0.05), *FLOATS])
EVALUATION = T.Compose([T.Resize(256), T.CenterCrop(224), *FLOATS])


def accuracy(fold, seed):
    torch.manual_seed(seed)
    model = timm.create_model(f"hf_hub:{MODEL}", pretrained=True, num_classes=len(fold.val.classes))
    loader = sk.Loader(fold.train, BATCH, shuffle=True, seed=seed)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for images, labels in loader:
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in sk.Loader(fold.val, BATCH))
    return 100 * right / len(fold.val)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    photos = parser.parse_args().photos
    for fast in (False, True):
        data = sk.ImageDataset(photos, fast=fast)
        splits = sk.folds(data, 5, train_transform=TRAINING, val_transform=EVALUATION)
        found = [accuracy(fold, seed=fold.index) for fold in splits]
        summary = f"{statistics.mean(found):.1f}% ± {statistics.stdev(found):.1f}"
        print(f"fast={fast}: {summary}, from {found}", flush=True)


if __name__ == "__main__":
    main()
