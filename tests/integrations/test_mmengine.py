import pytest
import torch
from torch.utils.data import DataLoader


@pytest.fixture
def run(tmp_path, log, monkeypatch):
    """Train, validate and test with one hook, and give the order of batches and firings."""
    pytest.importorskip("mmengine")
    from mmengine.evaluator import BaseMetric
    from mmengine.model import BaseModel
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

    monkeypatch.setattr("mmengine.hooks.empty_cache_hook.is_cuda_available", lambda: True)

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, x, mode):
            log.append("t" if mode == "loss" else "v")
            return {"loss": self.layer(x).sum()} if mode == "loss" else [{}] * len(x)

    class Count(BaseMetric):
        default_prefix = "count"

        def process(self, batch, outputs):
            self.results.append(1)

        def compute_metrics(self, results):
            return {"batches": len(results)}

    def loader(batches):
        return DataLoader([{"x": torch.ones(1)}] * batches)

    def run(hook):
        model = Model()
        runner = Runner(
            model,
            str(tmp_path),
            train_dataloader=loader(3),
            val_dataloader=loader(2),
            test_dataloader=loader(1),
            train_cfg={"by_epoch": True, "max_epochs": 2},
            val_cfg={},
            test_cfg={},
            val_evaluator=[Count()],
            test_evaluator=[Count()],
            optim_wrapper=OptimWrapper(torch.optim.SGD(model.parameters(), lr=0.1)),
            custom_hooks=[hook],
            default_hooks={"checkpoint": None},
            log_level="ERROR",
        )
        log.clear()
        runner.train()
        runner.test()
        return "".join(log)

    return run


def test_it_fires_exactly_when_mmengines_own_hook_does(run, switches):
    from mmengine.hooks import EmptyCacheHook as Original

    from streamkit.integrations.mmengine import EmptyCacheHook

    ours = run(EmptyCacheHook(**switches))
    assert ours == run(Original(**switches))
    before, after, each = switches.values()
    assert ours.count("!") == 5 * before + 5 * after + 11 * each
    assert EmptyCacheHook.priority == Original.priority


def test_a_config_can_name_it(run):
    hook = {"type": "streamkit.integrations.mmengine.EmptyCacheHook", "collect": True}
    assert run(hook) == "ttt!vv!ttt!vv!v!"
