import gc
import math
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from streamkit import settings
from streamkit.memory.budget import registry
from streamkit.memory.budget.ledger import ledger
from streamkit.memory.cache import cache
from streamkit.records import neighbours
from tests.data import class_images, write_zip
from tests.hub import mock_hub

# A shell starts its background jobs with interrupts ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch, request):
    """Give every test its own scratch folder, default settings and an empty budget."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("STREAMKIT_HOME", str(folder))
    for name in ("STREAMKIT_MEMORY", "STREAMKIT_DISK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks the internet
    settings.chosen.clear()
    # What is saved in idle moments depends on timing, which counts of misses would show.
    if not request.node.get_closest_marker("saves_when_idle"):
        monkeypatch.setattr(cache, "_LEAST_SECONDS_SAVED", math.inf)
    for holder in registry.holders:  # of earlier tests, until the garbage collector gets to them
        holder.release()
    ledger().read_settings(lambda: 0)
    return folder


@pytest.fixture(autouse=True)
def no_past():
    """Have every test draw the same numbers, and meet nothing that earlier ones have recorded."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)
    for dataset in registry.datasets:
        registry.datasets.discard(dataset)
    for record in (registry.events, registry.deliveries, registry.folds, registry.advice):
        record.clear()
    neighbours._latest.clear()
    ledger().set_ceiling(None)  # a guard's or a made-up machine's would last until the next look


@pytest.fixture
def no_collector():
    """For what streamkit decides by the clock: a collection can pause this process for a second."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def corpus():
    """Real files written by other tools. They are not part of the repository."""
    if not os.environ.get("STREAMKIT_CORPUS"):
        pytest.skip("STREAMKIT_CORPUS is not set")
    return Path(os.environ["STREAMKIT_CORPUS"]).resolve()


@pytest.fixture
def small_zip(tmp_path):
    """30 PNGs of 40x30 in three class folders."""
    return write_zip(tmp_path / "small.zip", class_images())


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(monkeypatch) as running:
        yield running


@pytest.fixture(scope="session", params=["current", "colab"])
def kernel_python(request):
    """An interpreter with this environment's notebook stack, or with Colab's."""
    if request.param == "current":
        return Path(sys.executable)
    if not os.environ.get("STREAMKIT_OLD_STACK"):
        pytest.skip("STREAMKIT_OLD_STACK is not set; `make test` sets it")
    return Path(os.environ["STREAMKIT_OLD_STACK"]).absolute()


@pytest.fixture
def space(monkeypatch):
    """Empty globals, which streamkit takes for the user's, and none of other tests' processes."""
    monkeypatch.setattr("streamkit.memory.budget.system.worker_bytes", lambda: 0)
    variables = {"__builtins__": {}}
    monkeypatch.setattr("streamkit.memory.leaks.ipython.namespace", lambda: variables)
    return variables
