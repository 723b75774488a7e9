import collections
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder

import streamkit as sk
from tests.data import cache_of, class_images, picture, write_folder

Pair = collections.namedtuple("Pair", "a b")


def assert_identical(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_identical(list(got.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, torch.Tensor):
        assert got.dtype == expected.dtype and torch.equal(got, expected)
    elif isinstance(expected, np.ndarray):
        assert got.dtype == expected.dtype and np.array_equal(got, expected)
    else:
        assert got == expected


def sample(i):
    return {
        "tensors": [
            torch.arange(3000.0 * (i + 1)).reshape(-1, 30).T[::2],
            torch.ones(i, 3, dtype=torch.bfloat16),
            torch.tensor(i > 0),
            torch.arange(9)[::9],
            tv_tensors.Mask(torch.eye(i + 2)),
        ],
        "arrays": Pair(np.asfortranarray(np.eye(40 + i, dtype=">f4")), np.array(["a", "bc"])),
        "images": (picture(i), picture(i).convert("P"), Image.new("I;16", (3, 3), 999)),
        "scalars": (i, 0.5, np.float16(2), "text", b"bytes", None, True),
    }


def test_types_come_back_as_they_went_in():
    data = sk.CachedDataset([sample(i) for i in range(3)])
    list(sk.Loader(data, collate_fn=len, num_workers=2))
    for i, got in enumerate(sk.Loader(data, collate_fn=lambda batch: batch[0], num_workers=2)):
        assert_identical(got, sample(i))
        assert_identical(data[i], sample(i))
    assert (data.stats.hits, data.stats.misses) == (6, 3)


def test_the_arrays_of_a_large_sample_are_freed_one_by_one():
    data = sk.CachedDataset([[np.full(3_000_001, i, np.uint8) for i in range(3)]])
    data[0]
    arrays = data[0]
    assert [(len(a), a[0], a[-1]) for a in arrays] == [(3_000_001, i, i) for i in range(3)]
    owner = arrays[1]
    while not (isinstance(owner, np.ndarray) and owner.base is None):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    assert owner.nbytes < 3_001_000


def test_a_transform_damages_neither_the_cache_nor_the_dataset():
    inner = [torch.ones(5000)]
    data = sk.CachedDataset(inner, lambda x: x.mul_(2))
    assert [int(data[0][0]) for _ in range(3)] == [2, 2, 2] and inner[0][0] == 1


def test_a_crop_does_not_drag_its_volume_into_the_cache():
    data = sk.CachedDataset([torch.zeros(1000, 1000)[:2, :2]])
    data[0]
    assert 0 < cache_of(data).ram.size < 2000


def test_a_monai_dataset(tmp_path):
    monai = pytest.importorskip("monai")
    M = monai.transforms
    files = [{"image": tmp_path / f"{i}.npy"} for i in range(4)]
    for i, item in enumerate(files):
        np.save(item["image"], np.random.default_rng(i).random((8, 8, 8)))
    steps = [M.LoadImaged("image"), M.EnsureChannelFirstd("image"), M.Flipd("image", 0)]
    inner = monai.data.Dataset(files, M.Compose(steps))
    data = sk.CachedDataset(inner)
    list(sk.Loader(data, 2))
    assert_identical(data[1], inner[1])
    assert data.stats.hits == 1 and torch.equal(data[1]["image"].affine, inner[1]["image"].affine)
    assert len(data[1]["image"].applied_operations) == 1


def test_labels_are_taken_over_for_folds(tmp_path):
    folder = ImageFolder(write_folder(tmp_path, class_images()))
    data = sk.CachedDataset(torch.utils.data.Subset(folder, range(5, 20)))
    assert data.classes == folder.classes and data.targets.tolist() == folder.targets[5:20]
    assert sorted(next(sk.folds(data)).val.targets) == [0, 1, 1]
    assert data.show(4).width > 200


def test_a_sample_that_cannot_be_stored_is_still_delivered():
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot be cached"):
        assert sk.CachedDataset([lock])[0] is lock


def test_subsets_under_one_key_do_not_share_samples():
    halves = [torch.utils.data.Subset(range(4), half) for half in ([0, 1], [2, 3])]
    first, second = (sk.CachedDataset(half, cache_key="v1") for half in halves)
    assert list(first) + list(second) == [0, 1, 2, 3]


def test_views_with_any_kind_of_transform_share_what_the_dataset_made():
    data = sk.CachedDataset([(picture(0), 3)])
    flip = T.Compose([T.RandomHorizontalFlip(1), T.PILToTensor()])
    assert data.with_transform(flip)[0][0].shape == (3, 30, 40)
    assert data.with_transform(lambda sample: sample[::-1])[0] == (3, picture(0))
    assert data[0] == (picture(0), 3) and data.stats.misses == 1


def test_samples_of_unlike_structure_are_refused_from_the_cache_too():
    image = picture(0, (8, 8))
    data = sk.CachedDataset([(image, 0), (1, image)], T.ToTensor())
    for _ in range(3):
        with pytest.raises((TypeError, AttributeError, RuntimeError, ValueError)):
            list(sk.Loader(data, 2, num_workers=0))
    assert data.stats.hits


def test_a_part_follows_a_dataset_that_is_changed_until_its_rows_are_gone():
    data = sk.CachedDataset(rows := list(range(6)))
    part = data.subset([4])
    assert part[0] == 4
    rows.insert(0, -1)
    assert len(data) == 7 and part[0] == 3
    del rows[3:]
    with pytest.raises(sk.StreamkitError, match="has shrunk to 3"):
        part[0]
