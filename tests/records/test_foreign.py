import functools
import hashlib
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T
from torchvision.datasets import CIFAR10, MNIST, ImageFolder

import streamkit as sk
from tests.data import Made, class_images, picture, write_folder

LABELS = [0, 0, 2, 1, 0] * 4


def own(make, **attributes):
    data = Made(len(LABELS), make)
    vars(data).update(attributes)
    return data


def targets_of(dataset):
    return sk.CachedDataset(dataset).targets.tolist()


@pytest.mark.parametrize(
    "make, labels",
    [
        (lambda i: (np.zeros((2, 2)), LABELS[i]), LABELS),
        (lambda i: {"id": i, "y": torch.tensor(LABELS[i])}, np.array(LABELS)),
        (lambda i: (None, np.eye(3)[LABELS[i]]), LABELS),
        (lambda i: (None, 5 - LABELS[i]), ["abc"[label] for label in LABELS]),
    ],
)
def test_labels_that_the_samples_bear_out_are_believed(make, labels):
    assert targets_of(own(make, labels=labels)) == LABELS


@pytest.mark.parametrize(
    "make, labels",
    [
        (lambda i: (np.zeros((2, 2)), np.ones((2, 2))), [f"{i}.png" for i in range(20)]),
        (lambda i: (np.zeros((2, 2)), i), [f"{i}.png" for i in range(20)]),
        (lambda i: (np.zeros((2, 2)), LABELS[i]), LABELS[::-1]),
        (lambda i: (np.zeros((2, 2)), LABELS[i]), ["cat", "dog", "fox"]),
        (lambda i: np.zeros((2, 2)), LABELS),
    ],
)
def test_other_things_called_labels_are_not(make, labels):
    data = sk.CachedDataset(own(make, labels=labels))
    assert data.targets.tolist() == [-1] * 20 and data.classes == []


def test_a_stored_state_still_fits_a_dataset_whose_labels_are_now_read_otherwise():
    paths = own(lambda i: i, labels=[f"{i:02}.png" for i in range(20)])
    joined = ConcatDataset([own(lambda i: i, targets=LABELS)])
    for data, digest in ((paths, "e1106ff2116527e6"), (joined, "ee24fcf803da1be2")):
        for one in (data, sk.CachedDataset(data)):
            assert sk.Loader(one).state_dict()["dataset"] == digest


def test_subsets_and_concatenations_keep_their_labels(tmp_path):
    folder = write_folder(tmp_path, class_images(6))
    theirs, ours = ImageFolder(folder), sk.ImageDataset(folder)
    data = sk.CachedDataset(Subset(ConcatDataset([Subset(theirs, [5, 0]), ours]), [0, 1, 4]))
    assert data.targets.tolist() == [2, 0, 1] and data.classes == theirs.classes
    named = [own(int, targets=[name] * 20) for name in "ba"]
    assert targets_of(ConcatDataset(named)) == [1] * 20 + [0] * 20
    assert set(targets_of(ConcatDataset([theirs, own(int)]))) == {-1}


def test_a_hugging_face_dataset_gives_labels_without_decoding_and_takes_a_transform():
    datasets = pytest.importorskip("datasets")
    pictures = [picture(n, (8, 8)) for n in range(20)]
    table = datasets.Dataset.from_dict({"image": pictures, "kind": LABELS})
    table = table.cast_column("kind", datasets.ClassLabel(names=["a", "b", "c"])).select([3, 2, 0])
    assert targets_of(table.with_transform(lambda rows: 1 / 0)) == [1, 2, 0]
    assert targets_of(table.add_column("label", [0, 0, 1])) == [0, 0, 1]
    data = sk.CachedDataset(table, T.ToTensor())
    assert data.classes == ["a", "b", "c"]
    for _ in range(2):
        (batch,) = sk.Loader(data, 3)
        expected = torch.stack([T.ToTensor()(pictures[n]) for n in (3, 2, 0)])
        torch.testing.assert_close(batch, {"image": expected, "kind": torch.tensor([1, 2, 0])})


def test_mnist_from_its_own_files(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    files = {}
    for part in ("train", "t10k"):
        for kind, values in (("images-idx3", pixels), ("labels-idx1", np.uint8(LABELS))):
            header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
            files[f"MNIST/raw/{part}-{kind}-ubyte"] = header + values.tobytes()
    write_folder(tmp_path, files)
    steps = T.Compose([T.Pad(2), T.ToTensor(), T.Normalize([0.1], [0.3])])
    data = sk.CachedDataset(MNIST(tmp_path), steps)
    assert data.targets.tolist() == LABELS and data.classes == MNIST.classes
    expected = list(torch.utils.data.DataLoader(MNIST(tmp_path, transform=steps), 8))
    for _ in range(3):
        torch.testing.assert_close(list(sk.Loader(data, 8)), expected, rtol=0, atol=1e-5)


class Unchecked(CIFAR10):
    train_list = [["batch", None]]
    meta = {**CIFAR10.meta, "md5": None}
    test_list = []


@pytest.fixture
def cifar(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 3072), np.uint8)
    contents = {
        "batch": {"data": pixels, "labels": LABELS},
        "batches.meta": {"label_names": [*"abc"]},
    }
    write_folder(tmp_path / CIFAR10.base_folder, {k: pickle.dumps(v) for k, v in contents.items()})
    return Unchecked(tmp_path)


def test_cifar_from_its_own_files(cifar, tmp_path):
    data = sk.CachedDataset(cifar, T.ToTensor())
    assert data.targets.tolist() == LABELS and data.classes == [*"abc"]
    expected = list(torch.utils.data.DataLoader(Unchecked(tmp_path, transform=T.ToTensor()), 8))
    for _ in range(3):
        torch.testing.assert_close(list(sk.Loader(data, 8)), expected, rtol=0, atol=1e-5)


def noisy(value):
    return float(torch.rand(()))


@pytest.mark.parametrize("name", ["transform", "target_transform"])
def test_cifar_keeps_no_draw_of_a_transform_that_it_had_for_a_while(cifar, name):
    data = sk.CachedDataset(cifar)
    batches = iter(sk.Loader(data, 4, collate_fn=list, num_workers=0))
    next(batches)
    setattr(cifar, name, noisy)
    list(batches)
    setattr(cifar, name, None)
    assert [data[index] for index in range(20)] == list(cifar)


def test_cifar_with_another_getitem_draws_anew(cifar, monkeypatch):
    method = functools.wraps(CIFAR10.__getitem__)(lambda _, index: noisy(index))
    monkeypatch.setattr(CIFAR10, "__getitem__", method)
    loader = sk.Loader(sk.CachedDataset(cifar), 20)
    (first,), (second,) = loader, loader
    assert (first != second).all()


def test_cifar_with_getitems_follows_the_seed(cifar, monkeypatch):
    monkeypatch.setattr(Unchecked, "__getitems__", lambda _, at: [*map(noisy, at)], raising=False)
    first, second = (list(sk.Loader(cifar, 20, seed=1)) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_cifar_whose_labels_are_a_property_draws_anew(cifar, monkeypatch):
    del cifar.targets
    monkeypatch.setattr(Unchecked, "targets", property(lambda _: torch.rand(20)), raising=False)
    loader = sk.Loader(sk.CachedDataset(cifar, T.ToTensor()), 20)
    ((_, first),), ((_, second),) = loader, loader
    assert (first != second).all()


class Pairs:
    """Its ``labels`` are not those of its samples, so they are no targets."""

    labels = [5, 6, 7, 8]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.zeros(2), 0


@pytest.mark.parametrize("wrap", [lambda data: data, sk.CachedDataset], ids=["plain", "cached"])
def test_states_keep_the_digest_of_an_attribute_that_is_not_believed(wrap):
    stored = hashlib.sha256(b"3\x001" + np.array([8, 6], "<f8").tobytes()).hexdigest()[:16]
    loader = sk.Loader(Subset(wrap(Pairs()), [3, 1]), num_workers=0)
    assert stored in loader.state_dict().values()
