import gc
import itertools
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import streamkit as sk
from streamkit.memory.hook import EmptyCacheHook
from tests.kernels import run_script


@pytest.fixture
def log(monkeypatch):
    """A list that gains "!" at each call of torch.cuda.empty_cache."""
    events = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("!"))
    return events


@pytest.mark.parametrize(("before", "after", "each"), list(itertools.product([0, 1], repeat=3)))
def test_each_switch_fires_once_in_its_place_on_every_pass(log, before, after, each):
    loader = EmptyCacheHook(bool(before), bool(after), bool(each)).wrap("ab")
    for _ in range(2):
        for batch in loader:
            log.append(batch)
    assert "".join(log) == 2 * f"{'!' * before}a{'!' * each}b{'!' * each}{'!' * after}"


def test_the_default_is_after_each_epoch(log):
    for batch in EmptyCacheHook().wrap(letter for letter in "ab"):
        log.append(batch)
    assert "".join(log) == "ab!"


@pytest.mark.parametrize(("each", "expected"), [(False, "a!"), (True, "a!!")])
def test_break_ends_the_batch_and_the_epoch(log, each, expected):
    for batch in EmptyCacheHook(after_iter=each).wrap("abc"):
        log.append(batch)
        break
    assert "".join(log) == expected


def test_an_error_from_the_loader_passes_through_and_ends_the_epoch(log):
    with pytest.raises(ZeroDivisionError):
        list(EmptyCacheHook().wrap(1 / n for n in (1, 0)))
    assert log == ["!"]


def test_no_batch_is_kept_alive():
    batches = iter(EmptyCacheHook().wrap(torch.zeros(1) for _ in range(2)))
    batch = weakref.ref(next(batches))
    assert batch() is None


def test_prefetched_batches_are_dropped_before_the_firing(monkeypatch):
    waiting, alive = weakref.WeakSet(), []

    class Prefetching:
        def __iter__(self):
            batches = [torch.zeros(1) for _ in range(3)]
            waiting.update(batches[1:])
            return iter(batches)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append(len(waiting)))
    for _ in EmptyCacheHook().wrap(Prefetching()):
        assert len(waiting) == 2
        break
    assert alive == [0]


def test_it_stands_in_for_a_dataloader():
    plain = DataLoader(range(5), batch_size=2)
    loader = EmptyCacheHook().wrap(plain)
    assert (len(loader), loader.batch_size, loader.dataset) == (3, 2, range(5))
    loader.timeout = 0.0
    assert isinstance(plain.timeout, float)
    assert not hasattr(loader, "set_epoch")
    assert [batch.tolist() for batch in pickle.loads(pickle.dumps(loader))] == [[0, 1], [2, 3], [4]]


def test_it_stands_in_for_a_loader(small_zip, log):
    data = sk.ImageDataset(small_zip)
    plain = sk.Loader(data, 8, shuffle=True, seed=0)
    loader = EmptyCacheHook().wrap(sk.Loader(data, 8, shuffle=True, seed=0))
    plain.set_epoch(3)
    loader.set_epoch(3)
    for _ in range(2):
        for (got, _), (expected, _) in zip(loader, plain, strict=True):
            assert torch.equal(got, expected)
    assert log == ["!", "!"]


@pytest.mark.parametrize("collect", [False, True])
def test_collect_frees_cycles_before_emptying(monkeypatch, collect):
    gc.disable()
    try:
        tensor = torch.zeros(1)
        tensor.cycle, ref, freed = tensor, weakref.ref(tensor), []
        del tensor
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(ref() is None))
        list(EmptyCacheHook(collect=collect).wrap([]))
    finally:
        gc.enable()
    assert freed == [collect]


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's heap can be trimmed")
def test_collect_returns_the_heap_and_torch_is_imported_late():
    code = """
        import json, sys, psutil
        from streamkit.memory.hook import EmptyCacheHook

        loaders = [EmptyCacheHook(collect=collect).wrap([]) for collect in (False, True)]
        early = "torch" in sys.modules
        import torch

        # Survivors between the freed blocks stop the heap from shrinking by itself.
        kept = [b"x" * 50_000 for _ in range(4000)][49::50]
        freed = []
        for loader in loaders:
            before = psutil.Process().memory_info().rss
            list(loader)
            freed.append(before - psutil.Process().memory_info().rss)
        print(json.dumps([early, torch.cuda.is_initialized(), *freed]))
    """
    early, cuda, plain, collected = run_script(code)
    assert not early and not cuda
    assert plain < 10e6 and collected > 170e6


def test_an_unfinished_pass_is_silent_at_exit():
    code = "from streamkit.memory.hook import *; i = iter(EmptyCacheHook().wrap('ab')); next(i)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("bad", [{"before_epoch": [1]}, {"after_iter": 50}, {"collect": "no"}])
def test_switches_are_true_or_false(bad):
    with pytest.raises(TypeError, match=f"{next(iter(bad))} must be True or False"):
        EmptyCacheHook(**bad)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_gpu_memory_goes_back_after_the_epoch():
    for size in EmptyCacheHook().wrap([2**28]):
        torch.empty(size, dtype=torch.uint8, device="cuda")
        during = torch.cuda.memory_reserved()
    assert during - torch.cuda.memory_reserved() >= 2**28
