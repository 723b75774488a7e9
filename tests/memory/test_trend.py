import re
import types

import numpy as np
import pytest

import streamkit as sk
from streamkit.memory import trend
from streamkit.memory.budget import gpu, registry, system
from tests.data import Made
from tests.forks import undisturbed

MB = 1 << 20


def block(megabytes):
    return np.ones(megabytes * MB, np.uint8)


@pytest.fixture
def watching(space, monkeypatch):
    """Runs a step for each second of a made-up clock, and gives the verdict after each."""
    clock = types.SimpleNamespace(now=0.0, thread_time=lambda: 0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(trend, "time", clock)
    watch = trend.Trend()

    def run(step, seconds):
        verdicts = []
        for second in range(seconds):
            step(second)
            clock.now += 1
            watch.look(sk.usage(), cell_is_running=True)
            verdicts.append(watch.verdict)
        return verdicts

    run.trend = watch
    return run


@undisturbed
def test_a_steady_rise_in_a_local_is_named_until_it_is_emptied(watching):
    history = {"loss": [], "val": []}
    verdict = watching(lambda _: history["val"].append(block(10)), 14)[-1]
    pattern = r'RAM grows by (\d+) MiB a minute, in history\["val"\] in test_a_steady\w+\(\).*\. '
    assert (told := re.match(pattern + r"The .* will last about \d+ ", verdict)), verdict
    assert int(told[1]) == 600
    history["val"].clear()
    system.trim_heap()
    assert watching(lambda _: None, 1) == [""]


@undisturbed
def test_a_rise_once_an_epoch_is_named_beside_memory_that_comes_and_goes(watching, space):
    space.update(outputs=[], kept=[])

    def step(second):
        space["outputs"].append(block(40))
        if second % 6 == 5:
            space["outputs"].clear()
            space["kept"].append(block(40))

    assert ", in kept." in watching(step, 30)[-1]


@undisturbed
def test_a_verdict_goes_when_the_rise_stops_or_the_cell_ends(watching, space):
    kept = space["kept"] = []
    assert watching(lambda _: kept.append(block(10)), 14)[-1]
    assert not watching(lambda _: None, 14)[-1]
    assert watching(lambda _: kept.append(block(10)), 6)[-1]
    registry.folds[:] = [registry.FoldMemory(0, 0, 0, "RAM grows")]
    watching.trend.look(sk.usage(), cell_is_running=False)
    assert not watching.trend.verdict and not registry.folds.pop().verdict


@undisturbed
def test_a_rise_in_no_variable_or_on_the_gpu_is_told(watching, space, monkeypatch):
    hidden, used = [], [0]
    space["__hidden"] = hidden.append
    del hidden
    monkeypatch.setattr(gpu, "gpus", lambda: (gpu.Gpu("T4", used[0], used[0], 2000 * MB),))

    def step(second):
        space["__hidden"](block(12))
        used[0] = 20 * MB * second

    verdict = watching(step, 20)[-1]
    rate = re.match(r"RAM grows by (\d+) MiB a minute, which no variable accounts for", verdict)[1]
    assert int(rate) == pytest.approx(720, rel=0.3)
    assert verdict.endswith("will last about 81 seconds.")


@undisturbed
def test_nothing_is_scanned_while_a_cache_fills_or_a_file_is_mapped(
    watching, tmp_path, monkeypatch
):
    monkeypatch.setattr(trend, "scan", lambda **_: pytest.fail("it scanned"))
    data = sk.CachedDataset(Made(60, lambda index: block(2)))
    block(200).tofile(tmp_path / "big")
    mapped = np.memmap(tmp_path / "big", mode="r")

    def step(second):
        assert mapped[second * 10 * MB :][: 10 * MB].all()
        assert all(data[3 * second + at].any() for at in range(3))

    assert not any(watching(step, 20))
    assert sk.usage().cache > 100 * MB


@undisturbed
def test_single_steps_up_are_no_leak(watching, space):
    def step(second):
        if second % 5 == 0:
            space[f"part{second}"] = block(60)

    assert not any(watching(step, 25))


@undisturbed
def test_memory_that_has_come_and_gone_is_no_leak_when_it_comes_again(watching, space):
    outputs = space["outputs"] = []

    def step(second):
        outputs.append(block(35))
        if second % 14 == 13:
            outputs.clear()

    assert not any(watching(step, 42)[14:])
