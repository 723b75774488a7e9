import pickle

import pytest
import torch
from torch.utils.data import DataLoader


@pytest.fixture(params=["lightning", "pytorch_lightning"])
def run(request, tmp_path, log):
    """Fit, test and predict, and give the order of batches and firings."""
    package = pytest.importorskip(request.param)

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            log.append("t")
            return self.layer(batch).sum()

        def validation_step(self, batch):
            log.append("v")

        def test_step(self, batch):
            log.append("e")

        def predict_step(self, batch):
            log.append("p")
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(callbacks):
        trainer = package.Trainer(
            callbacks=callbacks,
            accelerator="cpu",
            max_epochs=2,
            num_sanity_val_steps=0,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        model, loader = Model(), DataLoader(torch.ones(2, 1))
        trainer.fit(model, loader, loader)
        trainer.test(model, loader, ckpt_path="best", verbose=False)
        trainer.predict(model, loader)
        return "".join(log)

    return run


def test_it_fires_in_every_mode(run, switches):
    from streamkit.integrations.lightning import EmptyCacheHook

    before, after, each = ("!" * on for on in switches.values())
    train, val, test, predict = (before + 2 * (batch + each) for batch in "tvep")
    # Lightning validates inside the training epoch.
    expected = 2 * (train + val + after + after) + test + after + predict + after
    assert run(EmptyCacheHook(**switches)) == expected


def test_two_hooks_work_together_and_survive_pickling(run):
    from streamkit.integrations.lightning import EmptyCacheHook

    hooks = [EmptyCacheHook(), EmptyCacheHook(before_epoch=True, after_epoch=False)]
    assert run(pickle.loads(pickle.dumps(hooks))) == 2 * "!tt!vv!!" + "!ee!!pp!"
