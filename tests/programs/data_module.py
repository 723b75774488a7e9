"""A Lightning ``DataModule``: fit, validate, test and predict."""

import lightning
import torch
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms


class Pets(lightning.LightningDataModule):
    def setup(self, stage):
        steps = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
        whole = datasets.ImageFolder("pets/train", steps)
        self.train, self.val = random_split(whole, [0.75, 0.25], torch.Generator().manual_seed(0))
        self.test = datasets.ImageFolder("pets/val", steps)

    def loader(self, data, shuffle=False):
        return DataLoader(
            data, batch_size=8, shuffle=shuffle, num_workers=2, persistent_workers=True
        )

    def train_dataloader(self):
        return self.loader(self.train, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.val)

    def test_dataloader(self):
        return self.loader(self.test)

    predict_dataloader = test_dataloader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3 * 16 * 16, 2)

    def predict_step(self, batch):
        return self.layer(batch[0].flatten(1) - 0.5)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.predict_step(batch), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.predict_step(batch).argmax(1) == batch[1]).float().mean())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


model, pets = Classifier(), Pets()
trainer = lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False)
trainer.fit(model, pets)
trainer.validate(model, pets)
score = trainer.test(model, pets)[0]["accuracy"]
assert len(torch.cat(trainer.predict(model, pets))) == len(pets.test)
validation = pets.val_dataloader()
