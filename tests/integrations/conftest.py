import sys

import pytest
import torch

# Ours, and the one that it is compared with.
HOOKS = "streamkit.", "mmengine.hooks.empty_cache_hook"


@pytest.fixture
def log(monkeypatch):
    """A list that gains "!" whenever a hook empties CUDA's cache. Models add their batches."""
    events = []

    def record():
        # Lightning makes calls of its own around checkpoints, and Accelerate where it sees a GPU.
        if sys._getframe(1).f_globals["__name__"].startswith(HOOKS):
            events.append("!")

    monkeypatch.setattr(torch.cuda, "empty_cache", record)
    return events


SWITCHES = "before_epoch", "after_epoch", "after_iter"


@pytest.fixture(params=SWITCHES)
def switches(request):
    """Each switch alone. How they combine is tested without a framework."""
    return {name: name == request.param for name in SWITCHES}
