import collections
import copy
import functools
import gc
import itertools
import json
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import streamkit as sk
from tests.data import Made, encoded, write_zip
from tests.transforms import released_draws

NOISE = np.random.default_rng(1).integers(0, 256, (128, 128, 3), np.uint8)
GLOBALS = types.SimpleNamespace(crop=None)


def cropper(library):
    """A function from nothing to one of 12,000 crops, and the library's object behind it."""
    if library == "monai":
        M = pytest.importorskip("monai.transforms")
        pipeline = M.Compose([M.RandSpatialCrop(16)])
        return lambda: np.array(pipeline(NOISE.transpose(2, 0, 1)).tolist(), np.uint8), pipeline
    A = pytest.importorskip("albumentations")
    pipeline = {
        "albumentations": lambda: A.Compose([A.RandomCrop(16, 16)]),
        "seeded": lambda: A.Compose([A.OneOf([A.RandomCrop(16, 16)], p=1)], seed=42),
        "bare": lambda: A.RandomCrop(16, 16),
    }[library]()
    return lambda: pipeline(image=NOISE)["image"], pipeline


def crops(loader, epochs=3):
    return [crop.numpy().tobytes() for _ in range(epochs) for batch in loader for crop in batch[0]]


@pytest.fixture
def blanks(tmp_path):
    return write_zip(
        tmp_path / "a.zip", {f"{i}.png": encoded(released_draws.GRID) for i in range(16)}
    )


def test_torchvisions_draws_are_those_of_the_first_release(tmp_path):
    pinned = json.loads(Path(__file__).with_name("released_draws.json").read_text())
    found = released_draws.record(tmp_path)
    if torch.__version__ < "2.11":  # whose own multinomial may draw otherwise
        pinned |= {name: places for name, places in found.items() if name.startswith("v2 choice")}
    assert found == pinned


ROUTES = ["closure", "global", "partial", "wrapper", "collate", "label"]


@pytest.mark.parametrize(
    "library, route",
    [
        *itertools.product(["albumentations", "monai"], ROUTES),
        ("seeded", "closure"),
        ("bare", "wrapper"),
    ],
)
def test_a_pipeline_draws_from_the_seed_however_it_is_reached(blanks, monkeypatch, library, route):
    def loader(workers):
        crop, _ = cropper(library)
        monkeypatch.setattr(GLOBALS, "crop", crop)
        options = {"batch_size": 4, "seed": 5, "num_workers": workers}
        if route == "collate":
            stack = lambda rows: [torch.tensor(np.stack([crop() for _ in rows]))]  # noqa: E731
            return sk.Loader(range(16), collate_fn=stack, **options)
        if route == "label":
            data = sk.ImageDataset(blanks, None, lambda label: crop())
            return sk.Loader(
                data, collate_fn=lambda b: DataLoader([0]).collate_fn(b)[1:], **options
            )
        data = {
            "closure": lambda: sk.ImageDataset(blanks, lambda image: crop()),
            "global": lambda: Made(16, lambda i: (GLOBALS.crop(), 0)),
            "partial": lambda: Made(16, functools.partial(lambda f, i: (f["a"](), 0), {"a": crop})),
            "wrapper": lambda: ConcatDataset([sk.ImageDataset(blanks, lambda image: crop())]),
        }[route]()
        return sk.Loader(data, **options)

    in_workers = crops(loader(2))
    assert len(set(in_workers)) > 44 and in_workers == crops(loader(0))


@pytest.mark.parametrize("library", ["albumentations", "monai"])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_plain_dataloader_draws_afresh_in_each_worker_and_epoch(blanks, library, persistent):
    crop, _ = cropper(library)
    data = sk.ImageDataset(blanks, lambda image: crop())
    loader = DataLoader(data, 4, num_workers=2, persistent_workers=persistent)
    assert len(set(crops(loader))) > 44


@pytest.mark.parametrize("library", ["albumentations", "monai"])
def test_a_plain_dataloaders_workers_do_not_search_the_heap(blanks, monkeypatch, library):
    def get_objects(real=gc.get_objects):
        assert torch.utils.data.get_worker_info() is None
        return real()

    monkeypatch.setattr(gc, "get_objects", get_objects)
    for _fold in range(2):
        crop, _ = cropper(library)
        data = sk.ImageDataset(blanks, lambda image, crop=crop: crop())
        gc.collect()  # a transform that died in a worker would have it search again
        assert len(set(crops(DataLoader(data, 4, num_workers=2)))) > 44


def test_a_spawned_worker_draws_what_a_forked_one_does():
    crop, _ = cropper("albumentations")
    data = Made(8, lambda i: (crop(), 0))
    forked, spawned = (
        crops(sk.Loader(data, 4, seed=1, num_workers=1, multiprocessing_context=method), 1)
        for method in ("fork", "spawn")
    )
    assert forked == spawned


def test_no_two_generators_agree():
    A, M = pytest.importorskip("albumentations"), pytest.importorskip("monai.transforms")
    theirs, monai = A.NoOp(), M.RandFlip()

    def coins(index):
        pythons = random, theirs.py_random
        numpys = np.random, theirs.random_generator, monai.R
        halves = [one.random() < 0.5 for one in (*pythons, *numpys)] + [bool(torch.rand(()) < 0.5)]
        bits = [np.random.randint(2), monai.R.randint(2), int(torch.randint(2, ()))]
        return np.array(halves + bits, int)

    (tosses,) = sk.Loader(Made(600, coins), 600, seed=0)
    for one, other in itertools.combinations(tosses.T, 2):
        assert 240 < (one == other).sum() < 360  # 300 +- 12


def test_steps_of_a_seeded_pipeline_are_independent_and_twins_stay_aligned():
    A = pytest.importorskip("albumentations")
    first, second = (A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=7) for _ in range(2))
    pair = Made(400, lambda i: [twin(image=NOISE[:2, :2])["image"] for twin in (first, second)])
    ((images, masks),) = sk.Loader(pair, 400, seed=0)
    counts = collections.Counter(image.numpy().tobytes() for image in images)
    assert torch.equal(images, masks) and len(counts) == 4 and min(counts.values()) > 60


@pytest.mark.parametrize("library", ["albumentations", "monai"])
def test_the_users_own_generators_are_left_as_they_were(library):
    crop, pipeline = cropper(library)
    step = pipeline.transforms[0]
    before = copy.deepcopy(step)
    list(sk.Loader(Made(4, lambda i: crop()), 2, num_workers=0))
    name = "R" if library == "monai" else "py_random"
    assert getattr(step, name).random() == getattr(before, name).random()


def test_uncached_random_code_draws_afresh_and_apart_from_the_transform():
    inner = Made(8, lambda i: torch.rand(()))
    data = sk.CachedDataset(inner, lambda first: torch.stack([first, torch.rand(())]), cache=False)
    loader = sk.Loader(data, 2, num_workers=2)
    assert len(torch.cat([*loader, *loader]).unique()) == 32


def test_a_function_inside_some_albumentations_pipeline_stops_no_loader():
    A = pytest.importorskip("albumentations")
    elsewhere = A.OneOf([A.HorizontalFlip()])
    elsewhere.transforms.append(lambda **data: data)
    (batch,) = sk.Loader(Made(4, lambda index: index), 4, num_workers=0)
    assert batch.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("library", ["albumentations", "monai"])
def test_transforms_are_found_after_gc_freeze(library):
    crop, _ = cropper(library)
    gc.freeze()
    try:
        loader = sk.Loader(Made(8, lambda i: crop()), num_workers=2, seed=0)
        crops = {batch.numpy().tobytes() for _ in range(3) for batch in loader}
    finally:
        gc.unfreeze()
    assert len(crops) > 20
