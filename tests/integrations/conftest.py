import sys

import pytest
import torch


@pytest.fixture
def log(monkeypatch):
    """A list that gains "!" at each call of torch.cuda.empty_cache. Models add their batches."""
    events = []

    def record():
        # Lightning makes calls of its own around loading a checkpoint.
        if "lightning" not in sys._getframe(1).f_globals["__name__"].partition(".")[0]:
            events.append("!")

    monkeypatch.setattr(torch.cuda, "empty_cache", record)
    return events


@pytest.fixture(params=range(8), ids="{:03b}".format)
def switches(request):
    """Every combination of the three switches."""
    names = ("before_epoch", "after_epoch", "after_iter")
    return {name: bit == "1" for name, bit in zip(names, f"{request.param:03b}", strict=True)}
