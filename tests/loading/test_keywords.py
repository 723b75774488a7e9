"""DataLoader's keywords and dataset protocol, with DataLoader as the oracle."""

import inspect
import itertools
import os
import pickle
import subprocess
import sys
import time

import albumentations as A
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    SequentialSampler,
    Subset,
    get_worker_info,
)
from torchvision import transforms as T

import streamkit as sk
from tests.data import Made, class_images, encoded, picture, write_folder
from tests.datasets.pipeline.user_code.classes import Own, read
from tests.waiting import until

NUMBERS = list(range(23))


def same(data, **options):
    ours, theirs = sk.Loader(data, **options), DataLoader(data, **options)
    assert len(ours) == len(theirs) and ours.batch_size == theirs.batch_size
    for _ in range(2):
        torch.testing.assert_close(list(ours), list(theirs))


def test_every_keyword_is_taken():
    theirs = inspect.signature(DataLoader).parameters.values()
    defaults = {one.name: one.default for one in theirs if one.name != "dataset"}
    same(NUMBERS, **defaults)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "pin_memory": True, "prefetch_factor": 3, "timeout": 60},
        {"batch_size": 5, "persistent_workers": True, "drop_last": True},
        {"batch_sampler": [[3, 1], [20], [7, 8, 0]]},
        {"batch_sampler": BatchSampler(range(9), 4, True)},
        {"batch_size": None},
        {"batch_size": None, "collate_fn": lambda sample: sample * 2},
        {"batch_size": None, "sampler": BatchSampler(SequentialSampler(NUMBERS), 4, False)},
        {"batch_size": 2, "sampler": torch.tensor([4, 4, 9])},
    ],
    ids=lambda options: "-".join(options),
)
def test_batches_are_dataloaders(options):
    same(np.arange(46).reshape(23, 2), num_workers=2, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_keys_need_not_be_positions(workers):
    class Sums:
        def __getitem__(self, key):
            return int(np.sum(key))

    same({"a": 1, "b": 2, "7": 3}, sampler=["7", "a", "b"], batch_size=2, num_workers=workers)
    same(Sums(), batch_sampler=[[(1, 2), (3, 4)], [(5, 6)]], num_workers=workers)
    same(Sums(), sampler=[5, 900], num_workers=workers)


@pytest.mark.parametrize("key", ["7", 7.5])
def test_a_key_that_follows_positions_is_not_made_into_one(key):
    with pytest.raises(TypeError, match="integer"):
        list(sk.Loader(NUMBERS, sampler=[0, key], num_workers=0))


@pytest.mark.parametrize("batched", [False, True])
def test_a_sampler_may_never_end(batched):
    options = {"sampler": itertools.cycle(NUMBERS), "batch_size": 4}
    if batched:
        options = {"batch_sampler": iter(BatchSampler(options["sampler"], 4, False))}
    found = list(itertools.islice(sk.Loader(NUMBERS, num_workers=0, **options), 12))
    assert torch.stack(found).flatten().tolist() == (NUMBERS * 3)[:48]


def test_our_own_sampler_is_taken_too_and_its_epoch_and_place_are_followed():
    sampler, oracle = (sk.Sampler(NUMBERS, seed=4) for _ in range(2))
    loader = sk.Loader(NUMBERS, 23, sampler=sampler, num_workers=0)
    for epoch in (None, None, 7, None, 0):
        if epoch is not None:
            sampler.set_epoch(epoch), oracle.set_epoch(epoch)
        assert next(iter(loader)).tolist() == list(oracle)
    oracle.set_epoch(5)
    next(indices := iter(oracle))
    sampler.load_state_dict(oracle.state_dict())
    assert next(iter(loader)).tolist() == list(indices)


@pytest.mark.parametrize(
    "options", [{"batch_size": 2}, {"shuffle": True}, {"sampler": [0]}, {"drop_last": True}]
)
def test_what_contradicts_a_batch_sampler_is_named(options):
    with pytest.raises(ValueError, match=f"batch_sampler=.*leave out {next(iter(options))}="):
        sk.Loader(NUMBERS, batch_sampler=[[0]], **options)


def test_a_batch_sampler_makes_batches_also_with_no_batch_size():
    loader = sk.Loader(NUMBERS, None, batch_sampler=[[3, 1], [7, 8]], num_workers=0)
    assert [batch.tolist() for batch in loader] == [[3, 1], [7, 8]]


def test_its_samplers_tell_its_own_order():
    loader, twin = (sk.Loader(NUMBERS, 5, True, seed=1, num_workers=0) for _ in range(2))
    assert isinstance(loader, DataLoader)
    assert (len(loader.sampler), len(loader.batch_sampler)) == (23, 5)
    assert list(loader.batch_sampler) == [batch.tolist() for batch in twin]
    loader.sampler.set_epoch(7), twin.set_epoch(7)
    assert list(pickle.loads(pickle.dumps(loader)).sampler) == torch.cat(list(twin)).tolist()


def test_asking_for_the_number_of_samples_takes_no_batch():
    loader = sk.Loader(NUMBERS, batch_sampler=iter([[3, 1], [7]]), num_workers=0)
    count = len(loader.sampler)
    assert [batch.tolist() for batch in loader] == [[3, 1], [7]]
    assert count == len(DataLoader(NUMBERS, batch_sampler=[]).sampler)


def test_a_generator_decides_the_order_and_moves_on():
    def orders(global_seed):
        torch.manual_seed(global_seed)
        generator = torch.Generator().manual_seed(5)
        loaders = [sk.Loader(NUMBERS, 23, True, generator=generator) for _ in range(2)]
        return [next(iter(loader)).tolist() for loader in loaders]

    first, second = orders(0)
    assert first != second and orders(1) == [first, second]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_know_who_they_are_and_are_initialised_first(method):
    class Told(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            info = get_worker_info()
            return info.id, info.num_workers, info.seed, *self.mark

    def init(number):
        get_worker_info().dataset.mark = number, torch.initial_seed()

    options = {"worker_init_fn": init, "multiprocessing_context": method}
    loader = sk.Loader(Told(), num_workers=2, **options)
    passes = [torch.tensor(list(loader)) for _ in range(2 if method == "fork" else 1)]
    for ids, counts, seeds, marks, initial_seeds in (one.T for one in passes):
        assert ids.tolist() == marks.tolist() == [0, 1] * 4 and set(counts.tolist()) == {2}
        assert torch.equal(seeds, initial_seeds)
    assert len(torch.cat(passes)[:, 2].unique()) == 2 * len(passes)


def test_worker_init_fn_runs_for_our_own_datasets_and_its_error_is_shown(small_zip):
    loader = sk.Loader(
        sk.ImageDataset(small_zip), 8, num_workers=1, worker_init_fn=lambda number: 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        list(loader)


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "cached"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda data: setattr(data, "transform", lambda value: -value),
        lambda data: setattr(data, "scale", [3]),
        lambda data: data.scale.insert(0, 3),
    ],
    ids=["transform", "attribute", "in place"],
)
def test_what_worker_init_fn_changes_holds_in_the_workers_alone(edit, is_warm):
    plain = Own(lambda self, index: index * self.scale[0], 40, scale=[1])
    data = sk.CachedDataset(plain, abs)
    if is_warm:
        list(sk.Loader(data, 8))
    options = {"num_workers": 2, "worker_init_fn": lambda _: edit(get_worker_info().dataset)}
    found = torch.cat(list(sk.Loader(data, 8, **options)))
    assert found.tolist() in ([-n for n in range(40)], [3 * n for n in range(40)])
    assert [data[index] for index in range(40)] == list(range(40))


def test_worker_init_fn_gives_a_wrapped_dataset_a_new_attribute():
    plain = Own(lambda self, index: index * self.scale)
    options = {
        "num_workers": 1,
        "worker_init_fn": lambda _: setattr(get_worker_info().dataset, "scale", 3),
    }
    found = torch.cat(list(sk.Loader(sk.CachedDataset(plain), 8, **options)))
    assert torch.equal(found, torch.cat(list(DataLoader(plain, 8, **options))))


def test_explain_says_that_changed_workers_keep_nothing():
    def scale(_):
        get_worker_info().dataset.scale = 3

    data = sk.CachedDataset(Own(lambda self, index: index * self.scale, scale=1))
    list(sk.Loader(data, 8, num_workers=1, worker_init_fn=scale))
    assert "was changed in a worker" in data.explain()
    assert (data[5], data[5], data.stats.hits) == (5, 5, 1)


def test_rows_that_worker_init_fn_chooses_follow_an_edited_file(tmp_path):
    def move(_):
        get_worker_info().dataset.indices = [-1]

    data = sk.ImageDataset(write_folder(tmp_path, class_images(6)))
    list(sk.Loader(data))
    (tmp_path / data.keys[-1]).write_bytes(encoded(picture(99, (40, 30))))
    ((images, _),) = sk.Loader(Subset(data, [0]), num_workers=1, worker_init_fn=move)
    assert torch.equal(images[0], sk.ImageDataset(tmp_path, cache=False)[-1][0])


def test_worker_init_fn_changes_the_labels_and_the_rows(small_zip):
    def relabel(_):
        get_worker_info().dataset.dataset.target_transform = lambda label: label + 10

    def move(_):
        get_worker_info().dataset.indices = [-1]

    data = sk.ImageDataset(small_zip)
    for init, expected in (relabel, data.targets[0] + 10), (move, data.targets[-1]):
        ((_, labels),) = sk.Loader(Subset(data, [0]), num_workers=1, worker_init_fn=init)
        assert labels.item() == expected != data.targets[0]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["auto", "persistent"]
)
@pytest.mark.parametrize(
    "edit",
    [lambda steps: steps.set_random_seed(2), lambda steps: setattr(steps[0], "height", 6)],
    ids=["seed", "size"],
)
def test_waiting_workers_do_not_outlive_an_edit_to_the_datasets_transform(edit, options):
    steps = A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip()], seed=1)
    plain = Own(lambda self, index: self.steps(image=read(index))["image"] * 1, steps=steps)
    loader, resumed = (sk.Loader(sk.CachedDataset(plain), 4, seed=0, **options) for _ in range(2))
    for _ in range(2):
        list(loader)
    resumed.load_state_dict(loader.state_dict())
    edit(steps)
    with loader, resumed:
        assert torch.equal(torch.cat(list(loader)), torch.cat(list(resumed)))


def test_a_stuck_worker_times_out_and_is_ended():
    before = set(psutil.Process().children())
    loader = sk.Loader(
        Made(4, lambda i: time.sleep(60)), num_workers=1, timeout=0.2, persistent_workers=True
    )
    with pytest.raises(RuntimeError, match="timed out after 0.2"):
        list(loader)
    assert set(psutil.Process().children()) <= before


def test_persistent_workers_outlast_passes_and_breaks_but_not_a_release():
    loader = sk.Loader(
        Made(12, lambda i: (i, os.getpid())), 2, num_workers=2, persistent_workers=True
    )

    def workers():
        numbers, pids = map(torch.cat, zip(*loader, strict=True))
        assert numbers.tolist() == list(range(12))
        return set(pids.tolist())

    first = workers()
    for step, _ in enumerate(loader):
        if step == 1:
            break
    assert len(first) == 2 and workers() == first
    sk.release()
    assert not any(map(psutil.pid_exists, first)) and workers().isdisjoint(first)


def counted(folder, size):
    def make(index):
        (folder / os.urandom(8).hex()).touch()
        return np.zeros(size, np.uint8)

    return Made(16, make)


@pytest.mark.parametrize("factor", [1, 4])
def test_prefetch_factor_is_how_far_each_worker_goes_ahead(tmp_path, factor):
    batches = iter(sk.Loader(counted(tmp_path, 10), num_workers=2, prefetch_factor=factor))
    next(batches)
    until(lambda: len(os.listdir(tmp_path)) >= 1 + 2 * factor)
    batches.close()
    assert len(os.listdir(tmp_path)) == 1 + 2 * factor


def test_live_passes_share_the_budget(tmp_path):
    sk.configure(memory="10MB")
    loader = sk.Loader(counted(tmp_path, 1_000_000), num_workers=2)
    passes = [iter(loader) for _ in range(6)]
    for one in passes:
        next(one)
    until(lambda: len(os.listdir(tmp_path)) > 6)
    time.sleep(0.2)  # for any that go too far ahead
    assert len(os.listdir(tmp_path)) <= 6 + 6 and sk.usage().prefetch <= 10_000_000
    assert [1 + len(list(one)) for one in passes] == [16] * 6


class Batched(Dataset):
    def __len__(self):
        return 10

    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Whole(Batched):
    def __getitems__(self, indices):
        return {"x": torch.tensor(indices)}


@pytest.mark.parametrize("workers", [0, 2])
def test_getitems_gets_whole_batches(workers):
    same(Batched(), batch_size=4, num_workers=workers)
    same(Subset(Batched(), [9, 2, 4]), batch_size=2, num_workers=workers)
    same(Whole(), batch_size=4, collate_fn=lambda batch: batch, num_workers=workers)


@pytest.mark.parametrize("make", [sk.Loader, DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapper_that_passes_on_attributes_is_not_bypassed(small_zip, make, workers):
    class Shifted:
        def __init__(self, inner):
            self.inner = inner

        def from_inside(self, name):
            return getattr(vars(self)["inner"], name)

        def __getattr__(self, name):
            return self.from_inside(name)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index][1] + 50

    inner = sk.ImageDataset(small_zip, T.ToTensor())
    (found,) = make(Shifted(inner), 30, num_workers=workers)
    assert found.tolist() == (inner.targets + 50).tolist()


def test_a_script_without_a_guard_is_told_so(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import numpy, streamkit as sk\n"
        "data = numpy.zeros((4, 500_000))\n"
        "list(sk.Loader(data, num_workers=1, multiprocessing_context='spawn'))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert 'if __name__ == "__main__"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_goes_on_after_a_bad_batch(workers):
    def outcomes(kind):
        batches, found = iter(kind(Made(9, lambda i: 6 // (i % 5 - 3)), 2, num_workers=workers)), []
        for _ in range(len(batches)):
            try:
                found.append(next(batches).tolist())
            except ZeroDivisionError:
                found.append(None)
        return found, next(batches, "end")

    assert outcomes(sk.Loader) == outcomes(DataLoader)


class Rotating:
    """It keeps its epoch under a name of its own, never ends, and claims a vast length."""

    turn = 0

    def set_epoch(self, epoch):
        self.turn = epoch

    def __len__(self):
        return 2**40

    def __iter__(self):
        return itertools.cycle([self.turn])


def test_a_samplers_epoch_is_the_users_if_they_set_it():
    loader = sk.Loader(NUMBERS, sampler=Rotating(), num_workers=0)
    assert [next(iter(loader)).item() for _ in range(2)] == [0, 0]
    for epoch in (7, 8):
        loader.sampler.set_epoch(epoch)
        assert next(iter(loader)).item() == epoch


@pytest.mark.parametrize("name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last"])
def test_what_decides_the_batches_cannot_be_set_afterwards(name):
    for kind in (DataLoader, sk.Loader):
        with pytest.raises(ValueError, match=name):
            setattr(kind(NUMBERS), name, None)


def test_an_attribute_called_device_is_the_users_own():
    loader = sk.Loader(NUMBERS, 23)
    loader.device = "my own"
    assert next(iter(loader)).tolist() == NUMBERS


def test_arguments_are_taken_in_torchs_positions():
    arguments = NUMBERS, 2, False, [5, 3, 1], None, 0, sum, False, True
    assert list(sk.Loader(*arguments)) == list(DataLoader(*arguments)) == [8]


@pytest.mark.parametrize("sampler", [None, NUMBERS[::-1]])
def test_what_is_assigned_to_the_batch_sampler_takes_effect(sampler):
    def lengths_and_batches(kind):
        loader = kind(NUMBERS, 4, sampler=sampler)
        for name, value in (("batch_size", 10), ("drop_last", True), ("sampler", range(3, 20))):
            setattr(loader.batch_sampler, name, value)
            yield len(loader), [batch.tolist() for batch in loader]

    assert list(lengths_and_batches(sk.Loader)) == list(lengths_and_batches(DataLoader))


def test_what_could_take_no_effect_cannot_be_assigned():
    loader = sk.Loader(NUMBERS, shuffle=True)
    for owner, name in ((loader, "shuffle"), (loader, "seed"), (loader.sampler, "data_source")):
        with pytest.raises(ValueError, match=name):
            setattr(owner, name, None)


@pytest.mark.parametrize("shuffle", [False, True])
def test_its_samplers_are_of_torchs_classes(shuffle):
    ours, theirs = sk.Loader(NUMBERS, 2, shuffle), DataLoader(NUMBERS, 2, shuffle)
    assert isinstance(ours.sampler, type(theirs.sampler))
    assert not isinstance(ours.sampler, torch.utils.data.DistributedSampler)
    assert isinstance(ours.batch_sampler, BatchSampler)
    assert ours.sampler.data_source is NUMBERS
    assert ours.num_workers == theirs.num_workers


def test_a_sampler_that_follows_training_is_read_as_it_goes_on_our_own_dataset(small_zip):
    data, wanted = sk.ImageDataset(small_zip), [0]
    seen = []
    for _, labels in sk.Loader(data, sampler=(wanted[0] for _ in range(3))):
        seen += labels.tolist()
        wanted[0] += 10
    assert seen == [0, 1, 2]
