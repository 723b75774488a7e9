import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import streamkit as sk
from tests.data import Made, images, write_zip

NOISE = np.random.default_rng(1).integers(0, 256, (32, 32, 3), np.uint8)


def drawing(source):
    """A function whose result is random."""
    if source == "own numpy":
        return np.random.default_rng(0).random
    if source == "own torch":
        generator = torch.Generator()
        return lambda: torch.rand(3, generator=generator)
    if source.endswith("albumentations"):
        A = pytest.importorskip("albumentations")
        flip = lambda: A.Compose([A.HorizontalFlip()])  # noqa: E731
        kept = flip()
        return lambda: (flip() if source.startswith("new") else kept)(image=NOISE)["image"]
    if source == "monai":
        flip = pytest.importorskip("monai.transforms").RandFlip(0.5)
        return lambda: flip(NOISE)
    return {
        "python": lambda: random.choice("abc"),
        "numpy": lambda: np.random.rand(4),
        "torch": lambda: torch.empty(2).normal_(),
        "new numpy": lambda: np.random.default_rng().random(),
    }[source]


SOURCES = ["python", "numpy", "torch", "own numpy", "own torch", "new numpy", "monai"]


@pytest.mark.parametrize("source", [*SOURCES, "albumentations", "new albumentations"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_random_dataset_is_noticed(source, workers):
    draw = drawing(source)
    data = sk.CachedDataset(Made(6, lambda index: (draw(), index)))
    with pytest.warns(UserWarning, match="Made is random.*Move.*CachedDataset's transform="):
        list(sk.Loader(data, 3, collate_fn=len, num_workers=workers))


@pytest.mark.parametrize("read", [list, lambda data: list(DataLoader(data, 2))])
def test_a_random_prepare_is_noticed(tmp_path, read):
    path = write_zip(tmp_path / "a.zip", images(["a.png", "b.png"]))
    with pytest.warns(UserWarning, match=r"prepare has random steps \(RandomCrop.*transform="):
        sk.StreamDataset(path, {"x": "{key}.png"}, prepare=v2.Compose([v2.RandomCrop(4)]))
    hidden = sk.StreamDataset(path, {"x": "{key}.png"}, prepare=lambda s: v2.RandomCrop(4)(s))
    with pytest.warns(UserWarning, match="prepare is random"):
        read(hidden)


def test_deterministic_code_runs_once_and_in_silence():
    A = pytest.importorskip("albumentations")
    resize, calls = A.Compose([A.Resize(8, 8), A.Normalize()]), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(sk.CachedDataset(Made(50, lambda i: calls.append(i) or np.full(3, np.nan))))
        list(sk.CachedDataset(Made(50, lambda i: resize(image=NOISE)["image"], transform=resize)))
        list(sk.CachedDataset(Made(50, lambda i: np.random.default_rng(i).random(3))))
        list(sk.CachedDataset(Made(50, lambda i: random.random()), cache=False))
    assert calls == list(range(50))
