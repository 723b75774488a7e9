import itertools
import os
import random

import albumentations as A
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import streamkit as sk
from tests.waiting import until


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def uneven_shares():
    info = get_worker_info()
    return range(11) if info is None else range(100 * info.id, 100 * info.id + 3 + 7 * info.id)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options", [{"batch_size": 3}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}]
)
def test_batches_are_dataloaders(workers, options):
    data, options = Stream(uneven_shares), {"num_workers": workers, **options}
    loader = sk.Loader(data, persistent_workers=bool(workers), **options)
    for _ in range(2):
        torch.testing.assert_close(list(loader), list(DataLoader(data, **options)))
        next(iter(loader), None)


def test_by_default_no_sample_comes_twice_and_a_length_is_passed_on():
    class Sized(Stream):
        def __len__(self):
            return 7

    loader = sk.Loader(Sized(lambda: range(7)), 2)
    assert torch.cat(list(loader)).tolist() == list(range(7)) and len(loader) == 4
    with pytest.raises(TypeError, match="len"):
        len(sk.Loader(Stream(uneven_shares)))


def test_workers_and_epochs_draw_differently_and_a_seed_repeats_them():
    noise = A.Compose([A.GaussNoise(p=1)])

    def draws():
        noisy = noise(image=np.full((8, 8, 3), 0.5, np.float32))["image"].sum()
        yield torch.tensor([random.random(), np.random.rand(), torch.rand(()), noisy])

    def two_epochs():
        loader = sk.Loader(Stream(draws), num_workers=2, seed=3)
        return torch.cat([*loader, *loader])

    assert len(two_epochs().unique()) == 16 and torch.equal(two_epochs(), two_epochs())


def test_an_endless_one_stays_within_the_budget_and_loses_nothing_to_a_release(tmp_path):
    def samples():
        for number in itertools.count():
            (tmp_path / str(number)).touch()
            yield np.full(250_000, number, np.int32)

    sk.configure(memory="8MB")
    loader = sk.Loader(Stream(samples), num_workers=1, prefetch_factor=50)
    for step, batch in enumerate(itertools.islice(loader, 12)):
        until((tmp_path / str(step + 1)).exists)
        assert batch[0, 0] == step and not (tmp_path / str(step + 5)).exists()
        if step == 5:
            sk.release()


def test_closing_ends_its_workers_and_the_pass():
    loader = sk.Loader(Stream(lambda: itertools.repeat(os.getpid())), num_workers=1)
    worker = next(batches := iter(loader)).item()
    loader.close()
    assert not psutil.pid_exists(worker)
    with pytest.raises(sk.StreamkitError, match="closed"):
        next(batches)


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"order": "sorted"}, {"sampler": [0]}, {"max_length": 9}],
    ids=lambda options: next(iter(options)),
)
def test_orders_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"IterableDataset.*{next(iter(options))}="):
        sk.Loader(Stream(uneven_shares), **options)


def test_resuming_is_refused_by_name():
    class Mine(sk.Loader):
        pass

    for loader in (kind(Stream(uneven_shares)) for kind in (sk.Loader, Mine)):
        with pytest.raises(TypeError, match="state_dict.*resuming.*IterableDataset"):
            loader.state_dict()
        with pytest.raises(TypeError, match="load_state_dict"):
            loader.load_state_dict({})
