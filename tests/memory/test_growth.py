import re
import warnings

import numpy as np
import pytest

import streamkit as sk
from streamkit.memory.budget import gpu, registry, system
from tests.data import Made
from tests.forks import undisturbed

MB = 1 << 20


def warnings_of(each_fold, k=5):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fold in sk.folds(range(20), k, stratify=False):
            each_fold(fold.index)
    return [str(one.message) for one in caught]


def block(megabytes):
    return np.ones(megabytes * MB, np.uint8)


@undisturbed
def test_one_warning_says_how_much_which_variable_and_whether_the_rest_fit(space):
    space.update(history={"val": [], "train": []}, steady=block(200))
    (warning,) = warnings_of(lambda _: space["history"]["val"].append(block(60)))
    pattern = r'RAM grows by (\d+)\.?\d* MiB a fold, mostly in history\["val"\]: '
    pattern += "the remaining 2 folds will fit"
    assert 55 <= int(re.match(pattern, warning)[1]) <= 70
    assert [row.fold for row in registry.folds] == list(range(5))


@undisturbed
def test_memory_that_is_freed_meanwhile_does_not_hide_part_of_a_variables_rise(space, monkeypatch):
    ram = system.ram()
    monkeypatch.setattr(system, "ram", lambda: ram._replace(available=100 * MB))
    kept = []
    space.update(kept=kept, __freed=[block(35) for _ in range(5)])  # no scan sees the second

    def each_fold(_):
        kept.append(block(60))
        space["__freed"].pop()

    (warning,) = warnings_of(each_fold)
    assert warning.startswith("RAM grows by 60.0 MiB a fold, mostly in kept")
    assert "the remaining 3 folds will not fit in the 100 MiB" in warning


@undisturbed
def test_new_keys_are_laid_at_their_dicts_door(space):
    results = space["results"] = {}
    (warning,) = warnings_of(lambda fold: results.update({fold: block(40)}))
    assert "mostly in results:" in warning


@undisturbed
def test_a_local_of_the_function_that_runs_the_folds_is_named():
    kept = []
    with pytest.warns(UserWarning, match=r"mostly in kept in test_a_local\w+\(\)"):
        for _ in sk.folds(range(20), 3, stratify=False):
            kept.append(block(40))


@undisturbed
def test_growth_in_no_variable_is_told_too(space):
    space["__hidden"] = []
    (warning,) = warnings_of(lambda _: space["__hidden"].append(block(40)))
    assert "which no variable accounts for" in warning


@undisturbed
def test_it_warns_after_one_rise_if_the_rest_will_not_fit(space, monkeypatch):
    ram = system.ram()
    monkeypatch.setattr(system, "ram", lambda: ram._replace(available=150 * MB))
    kept = space["kept"] = []
    (warning,) = warnings_of(lambda _: kept.append(block(60)))
    assert "the remaining 3 folds will not fit in the 150 MiB" in warning


@undisturbed
def test_gpu_memory_is_watched(space, monkeypatch):
    used = [0]
    monkeypatch.setattr(gpu, "gpus", lambda: (gpu.Gpu("T4", used[0], used[0], 1000 * MB),))
    (warning,) = warnings_of(lambda _: used.__setitem__(0, used[0] + 250 * MB))
    assert warning.startswith("GPU memory grows by 250 MiB a fold") and "not fit" in warning


@pytest.mark.parametrize("sizes", [[50] * 5, [0, 80, 80, 80, 80], [0, 60, 0, 60, 0]])
@undisturbed
def test_it_is_silent_when_nothing_keeps_growing(space, sizes):
    assert warnings_of(lambda fold: space.update(latest=block(sizes[fold]))) == []


def test_a_cache_that_fills_is_no_leak(space):
    data = sk.CachedDataset(Made(20, lambda index: block(8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for fold in sk.folds(data, stratify=False):
            assert len(list(fold.val)) == 4
    assert sk.usage().cache > 150 * MB
