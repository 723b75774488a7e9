"""Segmenting volumes with MONAI."""

import glob

import monai
import torch
from monai import transforms as M

keys = ["image", "label"]
paths = sorted(glob.glob("scans/image*.nii"))
files = [{"image": path, "label": path.replace("image", "label")} for path in paths]
fixed = [M.LoadImaged(keys, ensure_channel_first=True), M.ScaleIntensityd("image")]
random = [M.RandCropByPosNegLabeld(keys, "label", [8] * 3, num_samples=2), M.RandFlipd(keys, 0.5)]


def loader_for(files, steps):
    data = monai.data.CacheDataset(files, M.Compose(steps))
    return monai.data.DataLoader(data, batch_size=2, shuffle=steps is not fixed, num_workers=2)


training, validation = loader_for(files[:6], fixed + random), loader_for(files[6:], fixed)
model = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 1), torch.nn.Tanh(), torch.nn.Conv3d(4, 1, 1))
optimizer, loss = torch.optim.Adam(model.parameters(), 0.2), torch.nn.BCEWithLogitsLoss()
for _ in range(8):
    for batch in training:
        optimizer.zero_grad()
        loss(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
dice = monai.metrics.DiceMetric()
with torch.no_grad():
    for batch in validation:
        dice(model(batch["image"]) > 0, batch["label"])
score = dice.aggregate().item()
