"""Lightning, Accelerate and Trainer in their real loops, with either loader.

Each function gives what the model saw. As a script under torchrun, each rank writes that down.
"""

import importlib.metadata
import sys
from pathlib import Path

import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import streamkit as sk
from tests.ranks import report_and_exit

NUMBERS = list(range(21))
# Earlier ones cannot load their own optimiser there, whatever the loader.
TRAINER_RESUMES_ON_CPU_RANKS = not importlib.metadata.version("transformers").startswith("4.")
LOADERS = {"torch": DataLoader, "ours": sk.Loader}


def lightning_run(make, folder, epochs=2, resume=None, devices=1, save_every=None, **options):
    """`make(training)` gives a loader."""
    import lightning

    seen = {}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.setdefault(str(self.current_epoch), []).extend(batch.tolist())
            return self.weight * batch.sum()

        def validation_step(self, batch):
            seen.setdefault(self.trainer.state.fn.value, []).extend(batch.tolist())

        def train_dataloader(self):
            return make(True)

        def val_dataloader(self):
            return make(False)

        test_step = predict_step = validation_step
        test_dataloader = predict_dataloader = val_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=save_every
    )
    options |= dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options |= {"strategy": "ddp" if devices > 1 else "auto", "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=epochs, callbacks=saver, **options
    )
    trainer.fit(model := Model(), ckpt_path=resume)
    for stage in (trainer.validate, trainer.test, trainer.predict):
        stage(model)
    return seen


def accelerate_run(make, **options):
    import accelerate

    config = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=2, dataloader_config=config
    )
    model, loader = torch.nn.Linear(1, 1), make(True)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(loader))
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    seen = {"rates": [], "synced": [], "trained": [], "len": len(loader)}
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch[:, None].float()).mean())
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        seen["rates"].append(optimizer.param_groups[0]["lr"])
        seen["synced"].append(accelerator.sync_gradients)
        seen["trained"] += accelerator.gather_for_metrics(batch).tolist()
    seen["trained"].sort()
    loader = accelerator.prepare(make(False))
    for name, one in (("all", loader), ("rest", accelerator.skip_first_batches(loader, 1))):
        seen[name] = [accelerator.gather_for_metrics(batch).tolist() for batch in one]
    return seen


def trainer_run(kind, folder, resume=None, draws=0):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def forward(self, x, labels):
            self.seen += [x.tolist()] * self.training
            return {"loss": (self.weight * x).mean(), "logits": x}

    data = [{"x": number, "labels": number} for number in NUMBERS]

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(kind(data, 3, True, num_workers=0))

        def get_eval_dataloader(self, eval_dataset=None):
            return self.accelerator.prepare(kind(data, 4, num_workers=0))

    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 9}
    arguments = transformers.TrainingArguments(str(folder), num_train_epochs=3, **options)
    trainer = Trainer(
        model := Model(),
        arguments,
        eval_dataset=data,
        compute_metrics=lambda found: {"seen": found.predictions.tolist()},
    )
    torch.rand(draws)  # as an interrupted run has, in the same kernel
    trainer.train(resume and str(resume))
    return {"trained": model.seen, "evaluated": trainer.evaluate()["eval_seen"]}


def plain(kind, **options):
    return lambda training: kind(NUMBERS, batch_size=4, shuffle=training, num_workers=0, **options)


def sampled(kind):
    return lambda _: kind(NUMBERS, batch_size=4, sampler=SequentialSampler(NUMBERS), num_workers=0)


def batched(kind):
    return lambda _: kind(NUMBERS, batch_sampler=BatchSampler(NUMBERS, 4, False), num_workers=0)


def on_two_ranks(folder):
    seen = {}
    for name, kind in LOADERS.items():
        seen[f"lightning {name}"] = lightning_run(plain(kind), folder / name, devices=2)
        seen[f"lightning sampler {name}"] = lightning_run(sampled(kind), folder / "s", devices=2)
    for label, options in [
        ("reloaded", {"reload_dataloaders_every_n_epochs": 1}),
        ("resumed", {"resume": folder / "reloaded/step=3.ckpt"}),
    ]:
        seen[label] = lightning_run(plain(sk.Loader, seed=0), folder / label, devices=2, **options)
    for name, kind in LOADERS.items():
        seen[f"accelerate {name}"] = accelerate_run(plain(kind))
        seen[f"accelerate sampler {name}"] = accelerate_run(sampled(kind))
        seen[f"accelerate batches {name}"] = accelerate_run(batched(kind))
        seen[f"accelerate split {name}"] = accelerate_run(plain(kind), split_batches=True)
    for name, kind in LOADERS.items():
        seen[f"trainer {name}"] = trainer_run(kind, folder / f"trainer {name}")
    if TRAINER_RESUMES_ON_CPU_RANKS:
        checkpoint = folder / "trainer ours/checkpoint-9"
        seen["trainer resumed"] = trainer_run(sk.Loader, folder, checkpoint)
    report_and_exit(folder, seen)


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]))
