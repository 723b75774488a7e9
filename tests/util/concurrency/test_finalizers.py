"""What a traceback or a cycle keeps is finalized at any allocation, even one under a lock."""

import gc

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as T

import streamkit as sk
from streamkit.loading.prefetch import Workers
from streamkit.memory.budget.ledger import CACHE, ledger
from streamkit.memory.cache.store import Store
from streamkit.sources import blocks
from tests.forks import in_a_child
from tests.hosting import hosting

TURNED = T.Compose([T.RandomRotation(30), T.ToTensor()])


def fail(image):
    raise ZeroDivisionError


def interrupt(image):
    raise KeyboardInterrupt


def stopped_in_a_batch(path, step=interrupt):
    try:
        list(sk.Loader(sk.ImageDataset(path, step), 8, num_workers=0))
    except (ZeroDivisionError, KeyboardInterrupt) as error:
        return error


def begun(iterable):
    next(iterator := iter(iterable))
    return iterator


class Closing:
    def __init__(self, data):
        self.data = data

    def __del__(self):
        self.data.close()


UNFINISHED = {
    "an interrupted batch": stopped_in_a_batch,
    "a failed batch": lambda path: stopped_in_a_batch(path, fail),
    "a pass": lambda path: begun(sk.Loader(sk.ImageDataset(path, TURNED), 2, num_workers=2)),
    "folds": lambda path: begun(sk.folds(sk.ImageDataset(path), 2, keep_cache=False)),
    "a user's finalizer": lambda path: Closing(sk.ImageDataset(path)),
}


def leave_to_the_collector(value):
    gc.disable()
    cycle = [value]
    cycle.append(cycle)


def collect_within(owner, method):
    """Have each call of a method collect garbage first. Gives the list of those calls."""
    original, calls = getattr(owner, method), []

    def collect_and_call(*arguments):
        calls.append(gc.collect())
        return original(*arguments)

    setattr(owner, method, collect_and_call)
    return calls


def finishes(work):
    def with_only_its_own_garbage():
        gc.freeze()
        return work()

    return in_a_child(with_only_its_own_garbage, 60)


@pytest.mark.parametrize("name", UNFINISHED)
def test_while_a_cache_is_written(name, small_zip):
    def work():
        other = sk.ImageDataset(small_zip, size=8)
        expected = other[0][0]
        other.close()
        leave_to_the_collector(UNFINISHED[name](small_zip))
        calls = collect_within(Store, "put")
        return np.array_equal(other[0][0], expected) and any(calls)

    assert finishes(work)


@pytest.mark.parametrize("name", UNFINISHED)
def test_while_workers_are_stopped(name, small_zip):
    def work():
        running = begun(sk.Loader(sk.ImageDataset(small_zip, TURNED), 2, num_workers=2))
        calls = collect_within(Workers, "stop")
        leave_to_the_collector([running, UNFINISHED[name](small_zip)])
        del running
        sk.release()
        return any(calls)

    assert finishes(work)


@pytest.mark.parametrize("name", ["folds", "a user's finalizer"])
def test_while_remote_blocks_are_asked_for(name, small_zip):
    def work():
        sk.configure(disk=0)
        data = sk.ImageDataset(f"{host.url}/{small_zip.name}", T.PILToTensor())
        data.close()
        leave_to_the_collector(UNFINISHED[name](f"{host.url}/{small_zip.name}"))
        calls = collect_within(blocks.BlockCache, "_has")
        (images, _), *_ = sk.Loader(data, 30, num_workers=2)
        return len(images) == 30 and any(calls)

    with hosting(small_zip.parent) as host:
        assert finishes(work)


def test_closing_what_only_the_parent_has_read_from_afar(small_zip):
    def work():
        other = sk.ImageDataset(small_zip)
        leave_to_the_collector(Closing(remote))
        calls = collect_within(Store, "put")
        other[0]
        return any(calls)

    with hosting(small_zip.parent) as host:
        remote = sk.ImageDataset(f"{host.url}/{small_zip.name}")
        assert finishes(work)


def test_a_release_that_had_to_wait_is_made(small_zip):
    def work():
        other, before = sk.ImageDataset(small_zip, size=8), ledger().total(CACHE)
        leave_to_the_collector(begun(sk.folds(other, 2, keep_cache=False)))
        collect_within(Store, "put")
        other[0]
        return ledger().total(CACHE) - before

    assert finishes(work) <= 0


def test_a_failed_batch_does_not_store_its_samples_after_an_edit(tmp_path):
    def save(shade):
        for name in "12":
            Image.new("RGB", (8, 8), (shade,) * 3).save(tmp_path / "a" / f"{name}.png")

    def shades():
        return [images.max().item() for images, _ in sk.Loader(data, 1, num_workers=0)]

    def fail_at_first(image):
        if np.max(image) == 0:
            raise ZeroDivisionError
        return np.array(image)

    (tmp_path / "a").mkdir()
    save(0)
    data = sk.ImageDataset(tmp_path, fail_at_first)
    with pytest.raises(ZeroDivisionError) as traceback:
        list(sk.Loader(data, 2, num_workers=0))
    save(200)
    assert shades() == [200, 200]
    sk.release()
    del traceback
    gc.collect()
    assert shades() == [200, 200]
