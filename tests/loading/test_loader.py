import collections
import dataclasses
import gc
import pickle
import random
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T

import streamkit as sk
from tests.data import class_images, images, write_zip
from tests.kernels import kernel

Point = collections.namedtuple("Point", "x y")


def order(loader):
    return [int(index) for batch in loader for index in batch]


def children():
    return set(psutil.Process().children())


def noisy(image):
    return T.ToTensor()(image) + random.random() + np.random.rand() + torch.rand(())


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_sample_comes_once_and_the_length_is_exact(workers, drop_last):
    loader = sk.Loader(range(101), 10, True, drop_last=drop_last, num_workers=workers)
    batches = list(loader)
    assert len(batches) == len(loader) == 11 - drop_last
    assert len(set(order(batches))) == len(order(batches)) == 101 - drop_last


def test_each_pass_is_the_next_epoch():
    loader = sk.Loader(range(50), 10, True, seed=3, num_workers=0)
    first, second = order(loader), order(loader)
    loader.set_epoch(1)
    assert first != second == order(loader)


def test_no_seed_follows_torch():
    orders = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        orders.append([order(sk.Loader(range(50), 50, True, num_workers=0)) for _ in range(2)])
    assert orders[0] == orders[1] != orders[2] and orders[0][0] != orders[0][1]


def test_batches_look_like_data_loaders():
    samples = [
        {"p": Point(i, 0.5), "t": (np.full(3, i), "s", True), "big": np.full(1 << 20, i, "f4")}
        for i in range(3)
    ]
    (got,), (expected,) = sk.Loader(samples, 3), DataLoader(samples, 3)
    assert torch.equal(got.pop("big"), expected.pop("big"))
    assert list(got["t"].pop(1)) == list(expected["t"].pop(1))
    assert repr(got) == repr(expected)
    assert samples[0]["big"] is not None


def test_sampler_collate_fn_and_device(small_zip):
    data = sk.ImageDataset(small_zip)
    labels = sk.Loader(data, 2, sampler=[29, 0, 10], collate_fn=lambda b: [y for _, y in b])
    assert list(labels) == [[2, 0], [1]] and len(labels) == 2
    assert all(part.is_meta for part in next(iter(sk.Loader(data, 2, device="meta"))))


def test_torch_subsets_stay_on_the_fast_path(small_zip):
    loader = sk.Loader(Subset(Subset(sk.ImageDataset(small_zip), [0, 29, 10]), [2, 1]), 2)
    before = children()
    assert next(batches := iter(loader))[1].tolist() == [1, 2]
    assert children() <= before
    batches.close()


@pytest.mark.parametrize(
    "transform", [noisy, T.Compose([T.RandomCrop(9), T.RandomHorizontalFlip(), T.ToTensor()])]
)
def test_workers_do_not_change_the_result_or_the_global_generators(small_zip, transform):
    data = sk.ImageDataset(small_zip, transform)
    states = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    runs = [
        torch.cat([x for x, _ in sk.Loader(data, 4, True, seed=1, num_workers=workers)])
        for workers in (0, 1, 3)
    ]
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    assert states[0] == random.getstate() and torch.equal(states[2], torch.get_rng_state())
    assert np.array_equal(states[1], np.random.get_state()[1])


def test_a_kept_batch_is_never_overwritten(tmp_path):
    path = write_zip(tmp_path / "a.zip", class_images(64, size=(96, 96)))
    loader = sk.Loader(sk.ImageDataset(path, T.ToTensor()), 4, shuffle=True)
    keepers = [lambda x: x, lambda x: x[1, :, 3], lambda x: x.numpy()[2:], lambda x: x.detach()]
    kept, addresses = [], []
    for _ in range(4):
        for step, (batch, _) in enumerate(loader):
            addresses.append(batch.data_ptr())
            if step < 4:
                kept.append((view := keepers[step](batch), torch.as_tensor(view).clone()))
    assert all(torch.equal(torch.as_tensor(view), copy) for view, copy in kept)
    assert len(set(addresses)) < 32


@pytest.mark.parametrize("transform", [None, noisy])
def test_abandoned_loaders_leave_nothing_behind(small_zip, transform):
    data = sk.ImageDataset(small_zip, transform)
    me = psutil.Process()

    def census():
        gc.collect()
        files = min(time.sleep(0.01) or me.num_fds() for _ in range(5))  # the watcher opens some
        return len(me.children()), threading.active_count(), files, sk.usage().prefetch

    next(iter(sk.Loader(data, 2)))
    before = census()
    for _ in range(3):
        for _ in sk.Loader(data, 2):
            break
    assert (np.array(census()) <= before).all()


def test_closing_mid_pass_loses_nothing():
    loader = sk.Loader(range(20), 2, num_workers=2)
    seen, before = [], children()
    for batch in loader:
        seen += batch.tolist()
        if len(seen) == 6:
            assert children() - before
            loader.close()
            assert children() <= before
    assert seen == list(range(20))


def test_mixed_sizes_name_two_files(tmp_path):
    path = write_zip(tmp_path / "a.zip", {**images(["a.png"]), **images(["b.png"], (9, 9))})
    with pytest.raises(ValueError, match=r"a\.png.*\(3, 30, 40\).*b\.png.*\(3, 9, 9\).*size="):
        list(sk.Loader(sk.ImageDataset(path), 2))


def test_a_forgotten_to_tensor_is_explained(small_zip):
    with pytest.raises(TypeError, match="ToTensor"):
        list(sk.Loader(sk.ImageDataset(small_zip, T.Resize(8)), 2))


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"num_workers": "two"}, {"batch_size": 2.5}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sk.Loader(range(3), **options)


@pytest.mark.slow
def test_notebook_code_works_under_every_start_method(small_zip):
    with kernel() as notebook:
        notebook.run(f"""
            import torch, streamkit as sk
            from torchvision import transforms as T
            sk.configure(disk=0)
            offset = 100
            class Mean:
                def __call__(self, image):
                    return image.mean()
            steps = T.Compose([T.Resize(8), T.ToTensor(), lambda x: x + offset, Mean()])
            data = sk.ImageDataset({str(small_zip)!r}, steps)
            expected = torch.stack([x for x, _ in data])
        """)
        for method in ("fork", "spawn", "forkserver"):
            printed = notebook.run(f"""
                for make in (sk.Loader, torch.utils.data.DataLoader):
                    data.close()
                    misses = data.stats.misses
                    loader = make(data, 8, num_workers=1, multiprocessing_context={method!r})
                    print(torch.equal(torch.cat([x for x, _ in loader]), expected), end=" ")
                    list(data)  # the worker filled our cache
                    print(data.stats.misses - misses)
            """)
            assert printed == "True 30\nTrue 30", method


def test_a_dataset_that_grows_between_epochs(small_zip):
    some = Subset(sk.ImageDataset(small_zip), [0, 1])
    loader = sk.Loader(some, 2, order="balanced")
    assert len(list(loader)) == 1
    some.indices += [10, 11]
    assert len(loader) == 2 and sorted(int(y) for _, ys in loader for y in ys) == [0, 0, 1, 1]


def test_a_pickled_loader_goes_on_alike():
    list(loader := sk.Loader(range(20), 5, True, num_workers=0))
    assert order(pickle.loads(pickle.dumps(loader))) == order(loader)


def test_only_an_optional_field_of_our_own_may_be_none(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.txt": b"", "b.txt": b"", "a.json": b'{"a": 1}'})
    fields = {"text": "{key}.txt", "meta": sk.Field("{key}.json", optional=True)}
    assert next(iter(sk.Loader(sk.StreamDataset(path, fields), 2)))["meta"] == [{"a": 1}, None]
    with pytest.raises(TypeError, match="sample 1 of list is None or holds None"):
        list(sk.Loader([{"meta": 1}, {"meta": None}], 2))


def test_device_reaches_into_dataclasses():
    Batch = dataclasses.make_dataclass("Batch", ["x"], frozen=True)
    options = {"collate_fn": lambda b: Batch(torch.tensor(b)), "num_workers": 0}
    assert next(iter(sk.Loader(range(2), 2, device="meta", **options))).x.is_meta


def test_busy_workers_die_with_a_killed_parent():
    code = """
import os, time, numpy as np, psutil, streamkit as sk
slowly = lambda batch: time.sleep(0.3) or batch
batches = iter(sk.Loader([np.ones(1 << 20)] * 9, num_workers=2, collate_fn=slowly))
next(batches)
print(*(child.pid for child in psutil.Process().children()), flush=True)
os.kill(os.getpid(), 9)
"""
    # Its output closes only once the workers, which share it, have gone.
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, timeout=60)
    assert len(done.stdout.split()) == 2


class Grumbling(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            warnings.warn("an odd sample", stacklevel=1)
        return index


def test_a_workers_warning_reaches_the_notebook_and_a_with_block_ends_the_worker():
    before = children()
    with sk.Loader(Grumbling(), 2, num_workers=1, persistent_workers=True) as loader:
        with pytest.warns(UserWarning, match="an odd sample"):
            assert order(loader) == [0, 1]
        assert children() - before
    assert not children() - before
