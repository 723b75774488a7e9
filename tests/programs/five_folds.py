"""Five folds over a DataFrame, with out-of-fold predictions, in the manner of Kaggle."""

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset


class Pets(Dataset):
    def __init__(self, frame, transform):
        self.paths, self.labels = frame["path"].values, frame["label"].values
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], torch.tensor(self.labels[index])


def loader_for(frame, training):
    augment = [A.HorizontalFlip(), A.RandomBrightnessContrast()] if training else []
    data = Pets(frame, A.Compose([A.Resize(16, 16), *augment, A.Normalize(), A.ToTensorV2()]))
    return DataLoader(data, 8, shuffle=training, drop_last=training, num_workers=2, pin_memory=True)


frame = pd.read_csv("train.csv")
frame["fold"] = frame.groupby("label").cumcount() % 5
out_of_fold = np.full(len(frame), -1)
for fold in range(5):
    held_out = (frame["fold"] == fold).values
    training, validation = loader_for(frame[~held_out], True), loader_for(frame[held_out], False)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 2 * len(training))
    for _ in range(2):
        for images, labels in training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
    with torch.no_grad():
        out_of_fold[held_out] = torch.cat([model(images).argmax(1) for images, _ in validation])
score = (out_of_fold == frame["label"]).mean()
