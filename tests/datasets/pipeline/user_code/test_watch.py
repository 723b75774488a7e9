"""Nothing is frozen, and nothing is stale."""

import itertools
import multiprocessing
import os
import random
import secrets
import time

import albumentations as A
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from tests.data import Made, class_images, write_zip
from tests.datasets.pipeline.user_code.classes import Own, photo, read
from tests.kernels import run_script

NOISE = np.random.default_rng(1).integers(0, 256, (32, 32, 3), np.uint8)
SHIFTS = np.zeros(16, int)


def drawing(source):
    """A function whose result is random."""
    own = {
        "numpy": np.random.default_rng(0),
        "python": random.Random(0),
        "torch": torch.Generator(),
    }
    crop = A.Compose([A.RandomCrop(1, 1)])
    return {
        "python": lambda: random.random(),
        "numpy": lambda: np.random.rand(),
        "torch": lambda: float(torch.empty(()).normal_()),
        "own python": lambda: own["python"].random(),
        "own numpy": lambda: own["numpy"].random(),
        "own torch": lambda: float(torch.rand((), generator=own["torch"])),
        "new python": lambda: random.Random().random(),
        "new numpy": lambda: np.random.default_rng().random(),
        "new RandomState": lambda: np.random.RandomState().rand(),
        "the system": lambda: secrets.randbits(40) + os.urandom(1)[0],
        "albumentations": lambda: int(crop(image=NOISE)["image"].astype(int).prod()),
        "new albumentations": lambda: int(
            A.RandomCrop(2, 2)(image=NOISE)["image"].astype(int).prod()
        ),
    }[source]


SOURCES = [
    *("python", "numpy", "torch", "own python", "own numpy", "own torch", "new python"),
    *("new numpy", "new RandomState", "the system", "albumentations", "new albumentations"),
]


@pytest.mark.parametrize("source", SOURCES)
def test_one_random_sample_among_many_is_never_kept(source):
    draw = drawing(source)
    data = sk.CachedDataset(Made(60, lambda index: float(draw()) if index == 41 else 0.0))
    loader = sk.Loader(data, 60)
    assert len({next(iter(loader))[41].item() for _ in range(4)}) > 2
    assert data.stats.hits == 3 * 59


def test_what_changes_with_no_draw_that_can_be_seen_is_not_kept_either():
    data = sk.CachedDataset(Made(4, lambda index: time.perf_counter_ns()))
    assert data[0] != data[0]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(time.time_ns()).random(),
        lambda: random.Random(time.perf_counter()).random(),
    ],
)
def test_a_generator_seeded_from_the_clock_is_a_draw(draw):
    data = sk.CachedDataset(Made(60, lambda index: draw() if index == 41 else 0.0))
    assert len({next(iter(sk.Loader(data, 60)))[41].item() for _ in range(3)}) == 3


def test_sleeping_is_no_look_at_the_clock():
    data = sk.CachedDataset(Made(4, lambda i: time.sleep(0) or np.random.default_rng(i).random()))
    assert list(data) == list(data)
    assert data.stats.hits == 4


@pytest.mark.parametrize("counter", [itertools.count, lambda: (one for one in range(99))])
def test_an_iterator_loses_nothing_to_the_trial(counter):
    data = sk.CachedDataset(Own(lambda self, _: next(self.rows), count=5, rows=counter()))
    assert [*data, *data] == list(range(10))
    assert "Own.rows, which is an iterator" in data.explain()


def test_the_environment_and_a_managers_values_take_effect(monkeypatch):
    def get(self, index):
        return (int(os.getenv("SHIFT", "0")) + self.shared["shift"]) * (index == 41)

    with multiprocessing.Manager() as manager:
        plain = Own(get, count=60, shared=manager.dict(shift=0))
        loader = sk.Loader(sk.CachedDataset(plain), 60)
        list(loader)
        monkeypatch.setenv("SHIFT", "1")
        assert next(iter(loader))[41] == 1
        plain.shared["shift"] = 10
        assert next(iter(loader))[41] == 11


@pytest.mark.parametrize("kind", [sk.Loader, DataLoader])
@pytest.mark.parametrize(
    "prepare", [T.RandomRotation(90), lambda x: x.rotate(random.random() * 90)]
)
def test_a_random_prepare_is_not_kept_or_advised(small_zip, prepare, kind):
    data = sk.ImageDataset(small_zip, prepare=prepare)
    first, second = (next(iter(kind(data, 30)))[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert "30 of 30 samples so far, because prepare draws" in data.explain()
    assert "prepare=" not in sk.ImageDataset(small_zip, T.Compose([prepare])).explain()


def test_fixed_code_that_calls_albumentations_is_kept(small_zip):
    resize = A.Compose([A.Resize(8, 8)])
    data = sk.ImageDataset(
        small_zip, A.ToTensorV2(), prepare=lambda x: resize(image=np.array(x))["image"]
    )
    list(data), list(data)
    assert data.stats.misses == 30


class Settings:
    offset = 0
    unrelated = 0


def changeable():
    def get(self, index):
        label = self.frame["label"].iloc[index] + self.rows[index] + self.weights[index].item()
        return self.transform(photo(index)), label + SHIFTS[index] + Settings.offset * (index == 9)

    frame = pd.DataFrame({"label": np.zeros(16, int), "name": list("abcdefghijklmnop")})
    steps = T.Compose([T.Resize(8), T.ToTensor()])
    return Own(get, frame=frame, rows=[0] * 16, weights=torch.zeros(16, dtype=int), transform=steps)


CHANGES = {
    "another transform": lambda own, _: setattr(own, "transform", T.ToTensor()),
    "a cached step": lambda own, _: setattr(own.transform.transforms[0], "size", 5),
    "a step added": lambda own, _: own.transform.transforms.append(T.Normalize(0.5, 0.5)),
    "fewer samples": lambda own, _: setattr(own, "count", 9),
    "one in a list": lambda own, _: own.rows.__setitem__(7, 1),
    "one in a tensor": lambda own, _: own.weights[3].add_(1),
    "one in a frame": lambda own, _: own.frame.loc.__setitem__((11, "label"), 2),
    "a global": lambda _, patch: patch.setitem(globals(), "SHIFTS", np.eye(16, dtype=int)[2]),
    "a class's setting": lambda _, patch: patch.setattr(Settings, "offset", 4),
}
READERS = {
    "sk.Loader": lambda data: list(sk.Loader(data, 16)),
    "DataLoader": lambda data: list(DataLoader(data, 16)),
    "its workers": lambda data: list(DataLoader(data, 16, num_workers=1)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_in_the_next_epoch(change, reader, monkeypatch):
    plain, epoch = changeable(), READERS[reader]
    data = sk.CachedDataset(plain)
    epoch(data)
    CHANGES[change](plain, monkeypatch)
    for _ in range(3):
        torch.testing.assert_close(epoch(data), list(DataLoader(plain, 16)))
    assert data.stats.hits >= len(plain)


def test_what_the_samples_do_not_depend_on_outdates_nothing(monkeypatch):
    def counting(self, index):
        self.calls += 1
        return self.transform(photo(index)), Settings.offset

    plain = Own(
        counting, calls=0, transform=T.Compose([T.Resize(8), T.RandomInvert(0), T.ToTensor()])
    )
    loader = sk.Loader(data := sk.CachedDataset(plain), 16)
    ((before, _),) = loader
    monkeypatch.setattr(Settings, "unrelated", 1)
    plain.transform.transforms[1].p = 1
    ((after, _),) = loader
    torch.testing.assert_close(after, 1 - before)
    assert data.stats.misses == 16


@pytest.mark.parametrize("in_workers", [False, True])
def test_seeding_a_transform_keeps_the_cache(in_workers):
    transform = A.Compose([A.Resize(8, 8), A.RandomBrightnessContrast(p=1), A.Normalize()])
    plain = Own(lambda _, index: transform(image=np.asarray(photo(index)))["image"], 16)
    data = sk.CachedDataset(plain)
    options = {"num_workers": 2, "worker_init_fn": lambda n: transform.set_random_seed(n)}
    loader = sk.Loader(data, 4, **options if in_workers else {})
    first = torch.cat(list(loader))
    transform.set_random_seed(7)
    assert not torch.equal(torch.cat(list(loader)), first)
    assert data.stats.hits == 16


class SlowToLookAt:
    """As a large table is."""

    def __reduce__(self):
        time.sleep(0.06)
        return SlowToLookAt, ()


@pytest.mark.parametrize("table", [None, SlowToLookAt()], ids=["small", "large"])
def test_files_that_were_all_rewritten_are_noticed(tmp_path, table):
    (path := tmp_path / "number").write_text("1")
    plain = Own(lambda _, index: int(path.read_text()), 8, table=table)
    loader = sk.Loader(sk.CachedDataset(plain), 8)
    list(loader)
    path.write_text("2")
    assert next(iter(loader)).tolist() == [2] * 8


def test_a_setting_of_prepare_takes_effect(tmp_path):
    sides = {"side": 8}
    path = write_zip(tmp_path / "a.zip", class_images())
    data = sk.ImageDataset(path, prepare=lambda image: image.resize((sides["side"],) * 2))
    loader = sk.Loader(data, 30)
    list(loader)
    sides["side"] = 5
    assert next(iter(loader))[0].shape == (30, 3, 5, 5)


def test_one_key_on_other_rows_or_code_gives_other_samples():
    getters = [lambda self, i: read(self.rows[i]), lambda self, i: read(self.rows[i]) // 2]
    for get in getters:
        for rows in (range(16), range(16, 32), range(16)):
            plain = Own(get, rows=np.array(rows))
            assert np.array_equal(
                list(sk.CachedDataset(plain, cache_key="v1")), [plain[i] for i in range(16)]
            )


def test_a_key_keeps_the_samples_across_restarts(tmp_path):
    photo(0).save(path := tmp_path / "a.png")
    code = """
        import json, sys, streamkit as sk
        from monai import data, transforms as M
        from tests.datasets.pipeline.user_code.classes import RECORDED
        found = [sk.CachedDataset(RECORDED[name](), cache_key="v1") for name in ("v1", "two views")]
        steps = M.Compose([M.LoadImaged("x", ensure_channel_first=True), M.ScaleIntensityd("x")])
        found.append(sk.CachedDataset(data.Dataset([{"x": sys.argv[1]}], steps), cache_key="v1"))
        print(json.dumps([len(list(data)) and data.stats.misses for data in found]))
    """
    assert [run_script(code, path) for _ in range(2)] == [[16, 16, 1], [0, 0, 0]]
