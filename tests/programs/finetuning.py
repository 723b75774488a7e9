"""Fine-tuning a network on class folders, in the manner of torchvision's tutorial."""

import torch
from torchvision import datasets, models, transforms

normalise = [
    transforms.ToTensor(),
    transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]
steps = {
    "train": [transforms.RandomResizedCrop(32, (0.5, 1)), transforms.RandomHorizontalFlip()],
    "val": [transforms.Resize(36), transforms.CenterCrop(32)],
}
data, loaders = {}, {}
for part in steps:
    transform = transforms.Compose(steps[part] + normalise)
    data[part] = datasets.ImageFolder(f"pets/{part}", transform)
    loaders[part] = torch.utils.data.DataLoader(data[part], 8, shuffle=True, num_workers=2)

model = models.resnet18(norm_layer=lambda channels: torch.nn.GroupNorm(4, channels))
model.fc = torch.nn.Linear(model.fc.in_features, len(data["train"].classes))
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)
for _ in range(5):
    for part in ("train", "val"):
        model.train(part == "train")
        right = 0
        for images, labels in loaders[part]:
            with torch.set_grad_enabled(part == "train"):
                scores = model(images)
                loss = torch.nn.functional.cross_entropy(scores, labels)
            if part == "train":
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            right += (scores.argmax(1) == labels).sum().item()
score = right / len(loaders["val"].dataset)
validation = loaders["val"]
