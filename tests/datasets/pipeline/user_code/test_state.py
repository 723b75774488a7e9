"""A class that has state, or catches errors, gives in `CachedDataset` what it gives by itself."""

import multiprocessing
import random

import albumentations as A
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import get_worker_info
from torchvision import transforms as T

import streamkit as sk
from streamkit.datasets.pipeline.user_code import watch
from streamkit.datasets.pipeline.user_code.bytecode import read_code
from streamkit.datasets.pipeline.values import are_equal
from tests.datasets.pipeline.user_code.classes import Own, album, pair, photo, read, v1

HANDLE = None


def epochs(data, between=lambda: None, **options):
    loader = sk.Loader(data, 16, seed=1, collate_fn=list, **options)
    return [(list(loader), between())[0] for _ in range(4)]


def warms_up(self, index):
    self.seen += 1
    return self.seen > 30


def takes_turns(self, index):
    self.turns[index] += 1
    return self.turns[index] // 3


def makes_its_generator(self, index):
    self.rng = self.rng or random.Random(0)
    return self.rng.random() < 0.05


def makes_its_transform(self, index):
    self.aug = self.aug or A.Compose([A.HorizontalFlip(p=0.1)], seed=2)
    return self.aug(image=read(index))["image"]


def by_the_seed(self, index):
    return index == 5 and torch.initial_seed()


def tries_the_next(self, index):
    try:
        with photo(index) as image:
            return self.crop(image.resize((4, 4)) if index == 5 else image)
    except ValueError:
        return self[index + 1]


def by_the_dtype(self, index):
    image = self.aug(image=read(index))["image"]
    return image / 255 if image.dtype == np.uint8 else image


def erases_in_place(self, index):
    self.erase(image := torch.ones(3, 9, 9))
    return image


UNSTEADY = {
    "a warm-up": lambda: Own(warms_up, seen=0),
    "captions in turn": lambda: Own(takes_turns, turns=[0] * 16),
    "a generator on first use": lambda: Own(makes_its_generator, rng=None),
    "a transform on first use": lambda: Own(makes_its_transform, aug=None),
    "torch's seed": lambda: Own(by_the_seed),
    "a transform that fails": lambda: Own(tries_the_next, crop=T.RandomCrop(8)),
    "a dtype by chance": lambda: Own(by_the_dtype, aug=album(A.Normalize(p=0.9))),
    "a result that is not used": lambda: Own(
        erases_in_place, erase=T.RandomErasing(0.05, inplace=True)
    ),
    "a generator as an argument": lambda: Own(
        lambda s, i: torch.bernoulli(pair(s, i)[0], generator=s.own),
        transform=v1(),
        own=torch.Generator(),
    ),
}


@pytest.mark.parametrize("name", UNSTEADY)
def test_what_a_replay_would_get_wrong_runs_as_it_is_written(name):
    data = sk.CachedDataset(UNSTEADY[name]())
    assert are_equal(epochs(data), epochs(UNSTEADY[name]()), 1e-5)
    assert "not kept:" in data.explain()


def test_a_workers_seed_is_not_frozen():
    data = sk.CachedDataset(Own(lambda _, i: i == 5 and getattr(get_worker_info(), "seed", 0)))
    assert len({batch[5] for (batch,) in epochs(data, num_workers=1)}) == 4


def halves_a_row(self, index):
    row = self.rows[index]
    row /= 2
    return row * 1


def halves_a_cell(self, index):
    self.rows.iloc[index, 0] /= 2
    return self.rows.iloc[index, 0]


EDITS = {
    "an array": lambda: Own(halves_a_row, rows=np.ones((16, 2))),
    "a tensor": lambda: Own(halves_a_row, rows=torch.ones(16, 2)),
    "arrays in a list": lambda: Own(halves_a_row, rows=[np.ones(2) for _ in range(16)]),
    "dicts": lambda: Own(lambda s, i: s.rows[i].pop("y", 0), rows=[{"y": 1} for _ in range(16)]),
    "a frame": lambda: Own(halves_a_cell, rows=pd.DataFrame(np.ones((16, 2)))),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_trial_leaves_no_edit_behind(name):
    assert are_equal(epochs(sk.CachedDataset(EDITS[name]())), epochs(EDITS[name]()))


def test_an_edit_that_cannot_be_undone_is_an_error_unless_it_is_harmless(monkeypatch):
    monkeypatch.setattr(watch, "_MOST_BYTES", 100)
    with pytest.raises(sk.StreamkitError, match="edits Own.rows in place"):
        sk.CachedDataset(EDITS["an array"]())
    fills = Own(lambda s, i: np.nan_to_num(s.rows[i], False), rows=np.full((16, 2), np.nan))
    assert not sk.CachedDataset(fills)[3].any()


@pytest.mark.parametrize("edit", [np.square, np.abs])
def test_a_rare_edit_is_never_made_twice_for_one_sample(edit):
    def edits_first(self, index):
        if index == 5:
            edit(self.rows[index], out=self.rows[index])
        image = self.transform(photo(index))
        return image / float(image.max()) if index == 5 else image, self.rows[index].copy()

    data = sk.CachedDataset(Own(edits_first, transform=v1(), rows=np.full((16, 2), -3)))
    if edit is np.abs:
        assert data[5][1].tolist() == [3, 3]
    else:
        with pytest.raises(sk.StreamkitError, match="edits Own.rows in place"):
            [data[index] for index in range(16)]


def test_a_note_that_rare_samples_take_of_their_result_is_no_error():
    def get(self, index):
        image = self.transform(photo(index))
        if index in (3, 5, 9):
            self.peaks[index] = float(image.max())
        return image

    plain, own = (Own(get, transform=v1(), peaks=np.zeros(16)) for _ in range(2))
    assert are_equal(epochs(sk.CachedDataset(own)), epochs(plain), 1e-5)


def test_a_file_that_is_opened_on_first_use_is_not_left_open_for_workers():
    class Reader(Own):
        shared = None

    def opens(self, index):
        global HANDLE
        HANDLE = HANDLE or "open"
        Reader.shared = Reader.shared or "open"
        return self.files.setdefault("a", "open")

    data = sk.CachedDataset(plain := Reader(opens, files={}))
    assert (HANDLE, Reader.shared, plain.files) == (None, None, {})
    epochs(data)
    assert data.stats.misses == 16


def test_labels_that_are_loaded_on_first_use_can_be_edited():
    def get(self, index):
        self.labels = self.labels or [0] * 16
        return self.labels[index]

    plain = Own(get, labels=None)
    found = epochs(sk.CachedDataset(plain), lambda: plain.labels.insert(5, plain.labels.pop(5) + 1))
    assert [batch[5] for (batch,) in found] == [0, 1, 2, 3]


def test_an_epoch_that_workers_share_takes_effect():
    plain = Own(lambda s, i: s.epoch.value * (i == 5), epoch=multiprocessing.Value("i", 0))
    found = epochs(
        sk.CachedDataset(plain), lambda: setattr(plain.epoch, "value", plain.epoch.value + 1)
    )
    assert [batch[5] for (batch,) in found] == [0, 1, 2, 3]


def test_a_setting_that_is_changed_during_a_pass_and_put_back_leaves_nothing():
    plain = Own(lambda s, i: s.mode if i == 13 else "train", mode="train")
    loader = sk.Loader(sk.CachedDataset(plain), 8, collate_fn=list)
    for _ in loader:
        plain.mode = "test"
    plain.mode = "train"
    assert list(loader) == [["train"] * 8] * 2


def test_what_stands_in_for_a_failed_read_is_not_kept(tmp_path):
    def get(self, index):
        try:
            return (tmp_path / "late").read_text() if index == 5 else "there"
        except OSError:
            return "blank"

    data = sk.CachedDataset(Own(get))
    found = epochs(data, lambda: (tmp_path / "late").write_text("there"))
    assert [batch[5] for (batch,) in found] == ["blank", "there", "there", "there"]
    assert data.stats.hits == 3 * 15


def test_a_cached_function_with_state_is_not_cached():
    state = {"rng": None, "calls": 0}

    def draws(key):
        state["rng"] = state["rng"] or random.Random(0)
        return state["rng"].random()

    def counts(key):
        state["calls"] += 1
        return state["calls"] + key

    assert len(set(map(sk.cached(draws), [0] * 4))) == 4
    state["rng"] = None
    assert list(map(sk.cached(counts), [0, 10, 0, 0])) == [1, 12, 3, 4]


def test_counting_is_told_from_reading():
    total = 0

    def counts(self, index):
        nonlocal total
        total += 1
        self.calls += 1
        self.stats.seconds += self.step
        self.visits[index] += 1
        self.log.append(self.names[index])
        self.last = index
        with self.shared.get_lock():
            self.shared.value += 1
        index += self.offset

    assert read_code(counts.__code__).read == {"step", "names", "offset"}


def test_the_trial_leaves_no_edit_behind_in_tuples_or_closures():
    def in_tuples():
        return Own(halves_a_row, rows=tuple(np.ones(2) for _ in range(16)))

    def in_a_closure():
        seen = 0

        def get(_, index):
            nonlocal seen
            seen = seen + 1
            return seen

        return Own(get)

    for make in in_tuples, in_a_closure:
        assert are_equal(epochs(sk.CachedDataset(make())), epochs(make()))
