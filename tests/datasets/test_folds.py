import numpy as np
import pytest
import torch
from torchvision import transforms as T

import streamkit as sk
from streamkit.decode import image
from tests.data import images, write_zip


@pytest.fixture
def data(tmp_path):
    """Ten patients of 20 slices. One slice in 20 is rare."""
    names = [f"{'common' if i % 20 else 'rare'}/p{i // 20}_{i}.png" for i in range(200)]
    return sk.ImageDataset(write_zip(tmp_path / "a.zip", images(names, (12, 12))))


@pytest.fixture(autouse=True)
def no_release(monkeypatch):
    # Each release collects garbage, which is slow and has tests of its own.
    monkeypatch.setattr("streamkit.datasets.folds.release", lambda **_: None)


def patient(key):
    return key.split("/")[1].split("_")[0]


def val_keys(*args, **options):
    return [list(fold.val.keys) for fold in sk.folds(*args, **options)]


@pytest.mark.parametrize("options", [{}, {"groups": patient}, {"stratify": False}])
def test_each_sample_is_validated_once(data, options):
    folds = list(sk.folds(data, **options))
    assert [fold.index for fold in folds] == [0, 1, 2, 3, 4]
    assert sorted(key for fold in folds for key in fold.val.keys) == sorted(data.keys)
    for fold in folds:
        assert sorted([*fold.train.keys, *fold.val.keys]) == sorted(data.keys)
        if "stratify" not in options:
            assert np.bincount(fold.val.targets).tolist() == [38, 2]
        if "groups" in options:
            assert not set(map(patient, fold.train.keys)) & set(map(patient, fold.val.keys))


def test_groups_with_a_rare_class_are_spread_out(data):
    sick = np.array([patient(key) < "p5" for key in data.keys])
    for keys in val_keys(data, groups=[patient(key) for key in data.keys], stratify=sick):
        assert sorted(name < "p5" for name in set(map(patient, keys))) == [False, True]


def test_the_seed_decides_the_splits(data):
    assert val_keys(data, seed=1) == val_keys(data, seed=1) != val_keys(data, seed=2)


def test_given_folds_are_used_in_numeric_order(data):
    column = ["10"] * 5 + ["2"] * 7 + ["-1"] * 188
    assert val_keys(data, column=column) == [list(data.keys[5:12]), list(data.keys[:5])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, "2 values for 200"),
        ({"groups": [1, 2] * 100}, "5 folds from 2 groups"),
        ({"column": [0] * 200}, "one fold"),
        ({"column": [0, None] * 100}, "no value"),
        ({"column": [0, 1] * 100, "groups": patient}, "splits a group"),
    ],
)
def test_mistakes_are_reported_at_the_call(data, options, message):
    with pytest.raises(sk.LabelError, match=message):
        sk.folds(data, **options)


@pytest.mark.parametrize(
    "train",
    [
        [T.Resize(8), T.RandomHorizontalFlip()],
        [T.RandomResizedCrop(8)],
        [T.Resize(10), T.RandomCrop(8)],
    ],
)
def test_five_folds_decode_each_image_once(data, train, monkeypatch):
    decoded, decode = [], image.decode_image
    monkeypatch.setattr(image, "decode_image", lambda *a: decoded.append(a[1]) or decode(*a))
    train, val = T.Compose([*train, T.ToTensor()]), T.Compose([T.Resize(8), T.ToTensor()])
    for fold in sk.folds(data, train_transform=train, val_transform=val):
        list(sk.Loader(fold.train, 32, shuffle=True))
        first, second = (next(iter(sk.Loader(fold.val, 40)))[0] for _ in range(2))
        assert torch.equal(first, second)
    assert len(decoded) == len(set(decoded)) == data.stats.misses == 200
    assert torch.allclose(first[0], fold.val.with_transform(lambda picture: val(picture))[0][0])
