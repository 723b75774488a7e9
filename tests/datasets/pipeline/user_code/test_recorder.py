"""A class in `CachedDataset` gives what it gives by itself, draw for draw."""

import builtins
import copy
import itertools
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import streamkit as sk
from streamkit.datasets.pipeline.user_code import recorder
from streamkit.datasets.pipeline.values import are_equal
from tests.data import class_images, write_folder
from tests.datasets.pipeline.user_code.classes import (
    AS_WRITTEN,
    RECORDED,
    Box,
    Own,
    album,
    pair,
    photo,
    read,
    reads,
    v1,
)


def unboxed(samples):
    return [one[0].image if type(one) is list and type(one[0]) is Box else one for one in samples]


def epochs(data, count=2, **options):
    loader = sk.Loader(data, 4, True, seed=1, collate_fn=unboxed, **options)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("name", RECORDED)
def test_a_class_is_read_once_and_augmented_as_it_is_written(name):
    plain = RECORDED[name]()
    expected, data = epochs(plain), sk.CachedDataset(plain)
    assert not are_equal(*expected)
    assert are_equal(epochs(data), expected, 1e-5)
    reads.clear()
    assert are_equal(epochs(data, num_workers=0), expected, 1e-5)
    assert len(reads) <= 4
    assert data.stats.misses == 16


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_what_cannot_be_recorded_runs_as_it_is_written(name):
    plain = AS_WRITTEN[name]()
    expected, data = epochs(plain, 3), sk.CachedDataset(plain)
    assert are_equal(epochs(data, 3), expected, 1e-5)
    assert "not kept:" in data.explain()


@pytest.mark.parametrize("name", ["a draw for a few", "an error that is caught"])
def test_each_sample_is_judged_by_itself(name):
    plain = AS_WRITTEN[name]()
    expected, data = list(sk.Loader(plain, 4, seed=0)), sk.CachedDataset(plain)
    for workers in ("auto", "auto", 2):
        torch.testing.assert_close(list(sk.Loader(data, 4, seed=0, num_workers=workers)), expected)
    assert data.stats.hits >= 2 * 14


NEVER = 0.0
RARE_DRAWS = {
    "numpy": lambda self: np.random.rand(),
    "python": lambda self: random.random(),
    "torch": lambda self: torch.rand(1).item(),
    "the transform's": lambda self: self.aug.transforms[1].py_random.random(),
}


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("name", RARE_DRAWS)
def test_a_draw_that_no_sample_made_before_follows_the_seed(name, is_first):
    def get(self, index):
        number = draw(self) if index == 13 and is_first else 0.0
        image = self.aug(image=read(index))["image"]
        return image / 255, draw(self) if index == 13 and not is_first else number

    draw = RARE_DRAWS[name]
    plain = Own(get, aug=album())
    expected, data = list(sk.Loader(plain, 8, seed=0)), sk.CachedDataset(plain)
    reads.clear()
    torch.testing.assert_close(list(sk.Loader(data, 8, seed=0, num_workers=0)), expected)
    assert sorted(reads) == sorted([*range(16), 13])


def test_an_error_that_follows_a_rare_draw_follows_the_seed():
    def get(self, index):
        if index == 13:
            raise ValueError(random.random())
        return self.transform(photo(index)) * 2

    plain, errors = Own(get, transform=v1()), []
    for data in plain, sk.CachedDataset(plain):
        with pytest.raises(ValueError) as caught:
            list(sk.Loader(data, 8, seed=0, num_workers=0))
        errors.append(caught.value.args[0])
    assert errors[0] == errors[1]


def test_a_setting_for_one_rare_row_reaches_no_other_and_is_made_once():
    def get(self, index):
        self.aug.transforms[2].p = 1.0 if index == 13 else NEVER
        return self.aug(image=read(index))["image"] / 255

    def dataset():
        steps = album()
        steps.transforms[2].p = NEVER
        return Own(get, aug=steps)

    expected, data = list(sk.Loader(dataset(), 8, seed=0)), sk.CachedDataset(dataset())
    reads.clear()
    torch.testing.assert_close(list(sk.Loader(data, 8, seed=0, num_workers=0)), expected)
    assert reads.count(13) == 1


def test_a_recording_that_its_first_steps_make_large_is_stored_before_the_next_is_made():
    def get(self, index):
        cached.append(sk.usage().cache)
        return self.steps(photo(index)) * 2

    sk.configure(memory="100MB")
    cached, steps = [], T.Compose([T.Resize((900, 900)), T.RandomCrop(8), T.ToTensor()])
    list(sk.Loader(sk.CachedDataset(Own(get, steps=steps)), 8, num_workers=0))
    assert len(set(cached[-16:])) == 16


def test_tensors_at_other_addresses_are_of_one_kind():
    tensors = [torch.zeros(3, 4, 4, dtype=torch.uint8) for _ in range(2)]
    assert len({repr(recorder._outline(one)) for one in tensors}) == 1


@pytest.mark.parametrize(
    "name",
    [
        "v1",
        "albumentations",
        "work on an image and a mask",
        "two views",
        "a tensor made afterwards",
        "a mask made a tensor by the transform",
        "a scale for each sample",
    ],
)
def test_batches_workers_resuming_and_a_plain_data_loader(name):
    plain = RECORDED[name]()
    expected, data = list(sk.Loader(plain, 4, True, seed=2)), sk.CachedDataset(plain)
    loader = sk.Loader(data, 4, True, seed=2, num_workers=2)
    first = list(itertools.islice(loader, 2))
    resumed = sk.Loader(sk.CachedDataset(plain), 4, True)
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close([*first, *resumed], expected, atol=1e-5, rtol=0)
    passes = [list(DataLoader(data, 4, num_workers=2)) for _ in range(3)]
    assert not any(are_equal(*two) for two in itertools.combinations(passes, 2))
    assert data.stats.misses <= 16 + 4


def test_a_spawned_worker_shares_the_cache():
    data = sk.CachedDataset(plain := RECORDED["two views"]())
    found = list(sk.Loader(data, 4, seed=0, num_workers=1, multiprocessing_context="spawn"))
    torch.testing.assert_close(found, list(sk.Loader(plain, 4, seed=0)))
    list(data)
    assert (data.stats.misses, data.stats.hits) == (16, 16)


@pytest.mark.parametrize("name", ["v1", "two views"])
def test_fast_makes_the_same_choices(name):
    exact, fast = (epochs(sk.CachedDataset(RECORDED[name](), fast=fast)) for fast in (False, True))
    images = (torch.stack([one[0][0] for one in sum(sum(run, []), [])]) for run in (exact, fast))
    assert 0 < torch.sub(*images).abs().mean() < 0.01


def test_torchvisions_datasets_inside_torchs_wrappers(tmp_path):
    folder = write_folder(tmp_path, class_images())
    train, _ = random_split(ImageFolder(folder, v1()), [20, 10])
    other = ImageFolder(folder, v1(T.Grayscale(3)), lambda label: label + 5)
    for plain in (train, ConcatDataset([train, Subset(other, range(8))])):
        data = sk.CachedDataset(plain)
        assert are_equal(epochs(data), epochs(plain), 1e-5)
        assert data.stats.misses == len(plain)
        assert len(next(sk.folds(data, 4)).val) == len(plain) // 4


def test_a_hugging_face_dataset_with_a_transform():
    datasets = pytest.importorskip("datasets")
    images = [{"bytes": data, "path": None} for data in class_images(12).values()]
    plain = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    steps = v1()
    plain.set_transform(lambda rows: {"x": [steps(image) for image in rows["image"]]})
    data = sk.CachedDataset(plain)
    for seed in (1, 2):
        expected, found = ((torch.manual_seed(seed), list(one))[1] for one in (plain, data))
        torch.testing.assert_close(found, expected)
    assert data.stats.hits == 12


def test_the_users_objects_and_other_threads_are_left_as_they_were():
    def opens_on_first_use(self, index):
        self.file = self.file or open(__file__)  # noqa: SIM115
        image = self.transform(self.photo)
        thread = threading.Thread(
            target=lambda: beside.append(np.array(self.transform(self.photo)))
        )
        thread.start(), thread.join()
        return image

    beside, steps = [], T.Compose([T.Resize(8), T.ToTensor()])
    plain = Own(
        opens_on_first_use, transform=steps, file=None, photo=T.ToPILImage()(torch.ones(3, 9, 9))
    )
    before = dict(vars(plain)), dict(vars(T.Compose)), np.array, builtins.isinstance
    data = sk.CachedDataset(plain)
    assert (vars(plain), vars(T.Compose), np.array, builtins.isinstance) == before
    assert len(list(data)) == 16
    assert all(type(one) is np.ndarray and one.shape == (3, 8, 8) for one in beside)
    plain.file.close()


def test_a_class_that_keeps_its_own_samples_is_left_to():
    def remembering(self, index):
        if index not in self.kept:
            self.kept[index] = pair(self, index)
        return self.kept[index]

    data = sk.CachedDataset(Own(remembering, transform=v1(), kept={}))
    assert are_equal(list(data), list(data))
    assert "keeps its own samples" in data.explain()


def test_attributes_are_read_and_set_through_it():
    plain = Own(pair, transform=v1(), ages=list(range(16)), name="pets")
    data = sk.CachedDataset(plain)
    data.name, data.transform = "cats", T.ToTensor()
    assert (plain.name, data.ages, data.transform) == ("cats", plain.ages, plain.transform)
    assert data[0][0].shape == (3, 30, 40)
    assert pickle.loads(pickle.dumps(data)).name == copy.copy(data).name == "cats"
    with pytest.raises(AttributeError, match="ages has a value for each sample"):
        data.subset([3, 4]).ages  # noqa: B018


def test_folds_do_not_augment_on_top_of_its_augmentation():
    with pytest.raises(ValueError, match="would come on top"):
        sk.folds(sk.CachedDataset(RECORDED["v1"]()), stratify=False, train_transform=v1())
