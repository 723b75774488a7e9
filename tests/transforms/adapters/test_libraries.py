"""Each library's usual pipelines are taken apart, and still give what the library does."""

import enum

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import models
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import streamkit as sk
from tests.data import Made, cache_of, encoded, write_folder
from tests.transforms.comparing import as_written, photograph, psnr, two_epochs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {f"c{i % 2}/{i}.jpg": encoded(photograph(i, (200 + i, 150)), "JPEG") for i in range(8)}
    return write_folder(tmp_path_factory.mktemp("libraries"), files)


def parts(data):
    """What `explain` lists as cached, for each sample and for each batch."""
    lines = dict(line.split(":", 1) for line in data.explain().splitlines() if ":" in line)
    return [lines.get(label, "").strip() for label in ("cached", "each sample", "each batch")]


def timm_transform(**options):
    return pytest.importorskip("timm.data").create_transform(64, **options)


EVALUATION = {
    "timm": timm_transform,
    "timm, squashed": lambda: timm_transform(crop_mode="squash", interpolation="bicubic"),
    "timm, 8 bits": lambda: timm_transform(normalize=False),
    "weights": lambda: models.ResNet50_Weights.DEFAULT.transforms(crop_size=64, resize_size=70),
    "bicubic weights": lambda: models.EfficientNet_B0_Weights.DEFAULT.transforms(),
}


@pytest.mark.parametrize("name", EVALUATION)
@pytest.mark.parametrize("own", [False, True], ids=["ImageDataset", "CachedDataset"])
def test_evaluation_has_no_step_for_each_sample(folder, name, own):
    transform = EVALUATION[name]()
    ((expected, labels),) = DataLoader(ImageFolder(folder, transform), 8)
    source, kind = (ImageFolder(folder), sk.CachedDataset) if own else (folder, sk.ImageDataset)
    data, fast = (kind(source, transform, fast=one) for one in (False, True))
    torch.testing.assert_close(two_epochs(data), expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(data[3], (expected[3], int(labels[3])), rtol=0, atol=1e-5)
    assert torch.equal(two_epochs(data, 1), labels) and parts(data)[1] == ""
    peak = 255 if expected.dtype is torch.uint8 else 1 / 0.225
    assert psnr(two_epochs(fast), expected, peak).median() >= 35


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.5},
        {"auto_augment": "original", "interpolation": "random", "re_prob": 1, "re_mode": "pixel"},
        {"auto_augment": "augmix-m3", "re_prob": 1, "re_mode": "rand", "re_count": 3},
    ],
)
def test_timm_for_training(folder, options):
    transform = timm_transform(is_training=True, **options)
    data, fast = (sk.ImageDataset(folder, transform, fast=one) for one in (False, True))
    expected = as_written(data)
    torch.testing.assert_close(two_epochs(data, num_workers=2), expected, rtol=0, atol=1e-5)
    assert psnr(two_epochs(fast), expected, 1 / 0.225).median() >= 35
    assert parts(data)[2].startswith("MaybeToTensor, Normalize")


@pytest.mark.parametrize("model", ["ViT", "ConvNext", "CLIP"])
def test_a_hugging_face_processor(folder, model):
    processor = getattr(pytest.importorskip("transformers"), f"{model}ImageProcessor")()
    ((expected, _),) = DataLoader(ImageFolder(folder, processor), 8)
    data, fast = (sk.ImageDataset(folder, processor, fast=one) for one in (False, True))
    for loader in (sk.Loader(data, 8), sk.Loader(data, 8), DataLoader(data, 8)):
        ((features, _),) = loader
        assert type(features) is type(expected)
        torch.testing.assert_close(dict(features), dict(expected), rtol=0, atol=1e-5)
    assert type(data[0][0]["pixel_values"][0]) is type(processor(photograph(0))["pixel_values"][0])
    assert parts(data)[1] == "" and "faster kernels" in data.explain()
    ((features, _),) = sk.Loader(fast, 8)
    assert psnr(features["pixel_values"][0], expected["pixel_values"][0], 2).median() >= 35
    processor.do_normalize = False
    assert data[0][0]["pixel_values"][0].min() >= 0


def test_a_processor_that_does_more_runs_as_written(folder):
    processor = pytest.importorskip("transformers").MobileViTImageProcessor(do_resize=False)
    data = sk.ImageDataset(folder, processor)
    expected = ImageFolder(folder, processor)[0][0]["pixel_values"][0]
    np.testing.assert_allclose(data[0][0]["pixel_values"][0], expected, atol=1e-5)


def test_albumentations_is_split_around_its_random_and_unknown_steps(folder):
    A = pytest.importorskip("albumentations")
    head = [A.LongestMaxSize(64), A.PadIfNeeded(64, 64)]
    middle = [A.OneOf([A.Blur(), A.GaussNoise()]), A.Affine(rotate=(-20, 20), p=0.7)]
    for extra in ([], [A.Lambda(image=lambda image, **_: 255 - image)]):
        transform = A.Compose([*head, *middle, *extra, A.Normalize(), A.ToTensorV2()])
        data = sk.ImageDataset(folder, transform)
        whole = data.with_transform(
            lambda image, t=transform: t(image=np.array(image), force_apply=True)["image"]
        )
        torch.testing.assert_close(two_epochs(data), two_epochs(whole), rtol=0, atol=1e-5)
        cached, _, batched = parts(data)
        assert (cached, batched) == (
            "decoding, LongestMaxSize, PadIfNeeded",
            "Normalize, ToTensorV2",
        )


@pytest.mark.parametrize(
    "step",
    [
        lambda A: A.Resize(20, 20, p=0.5),
        lambda A: A.LongestMaxSize([20, 30]),
        lambda A: A.PadIfNeeded(300, 300, position="random"),
        lambda A: A.Compose([A.Resize(20, 20)], p=0.5),
    ],
)
def test_a_resize_that_draws_is_not_cached(folder, step):
    A = pytest.importorskip("albumentations")
    data = sk.ImageDataset(folder, A.Compose([step(A)]))
    assert len({data[0][0].tobytes() for _ in range(40)}) > 1


def test_a_random_position_is_not_cached_where_it_is_an_enum(folder):
    pad = pytest.importorskip("albumentations").PadIfNeeded(300, 300)
    pad.position = enum.Enum("PositionType", {"RANDOM": "random"}).RANDOM
    assert parts(sk.ImageDataset(folder, pad))[:2] == ["decoding", "PadIfNeeded"]


def test_an_edit_to_an_albumentations_step_takes_effect(folder):
    A = pytest.importorskip("albumentations")
    data = sk.ImageDataset(folder, A.Compose([A.Resize(20, 20)]))
    assert data[0][0].shape == (20, 20, 3)
    data.transform[0].height = 9
    assert data[0][0].shape == (9, 20, 3)


def test_monais_leading_transforms_are_cached_and_can_be_inverted(tmp_path):
    monai = pytest.importorskip("monai")
    M = monai.transforms
    np.save(first := tmp_path / "v.npy", np.random.default_rng(0).random((8, 9, 10)))
    fixed = [M.LoadImaged("v"), M.EnsureChannelFirstd("v"), M.Spacingd("v", 0.5), M.Flipd("v", 0)]
    transform = M.Compose(
        [*fixed, M.RandFlipd("v", 1, 1), M.RandShiftIntensityd("v", (2, 2), prob=1)]
    )
    data = sk.CachedDataset(Made(1, lambda i: {"v": str(first)}), transform)
    expected = monai.data.CacheDataset([{"v": str(first)}], transform, progress=False)[0]
    assert torch.equal(data[0]["v"], expected["v"])
    first.unlink()
    assert torch.equal(data[0]["v"], expected["v"]) and data.stats.misses == 1
    assert transform.inverse(data[0])["v"].shape == (1, 8, 9, 10)


@pytest.mark.parametrize("is_composed", [True, False])
def test_a_monai_step_that_is_edited_during_an_epoch_does_not_spoil_the_cache(folder, is_composed):
    M = pytest.importorskip("monai").transforms
    shift = M.ShiftIntensity(1)
    transform = M.Compose([shift, M.RandFlip(0)]) if is_composed else shift
    expected = [image for image, _ in sk.ImageDataset(folder, transform, cache=False)]
    data = sk.ImageDataset(folder, transform)
    for _ in sk.Loader(data, 1, num_workers=0):
        shift.offset = 50
    shift.offset = 1
    assert all(torch.equal(image, one) for (image, _), one in zip(data, expected, strict=True))
    assert data.stats.misses == len(data)


def test_one_unknown_step_costs_only_its_own_time(folder):
    steps = [T.Resize((20, 20)), lambda image: image.rotate(90), T.ToTensor(), T.Normalize(0, 2)]
    data = sk.ImageDataset(folder, T.Compose(steps))
    assert parts(data) == ["decoding, Resize((20, 20))", "<lambda>", "ToTensor, Normalize"]
    assert "moving Resize((20, 20)), <lambda> there would cache it" in data.explain()


def test_prepare_is_cached_with_the_steps_after_it(folder):
    calls = []

    def trim(image):
        calls.append(type(image))
        return image.crop((10, 10, 90, 90))

    transform = T.Compose([T.Resize(16), T.ToTensor()])
    data = sk.ImageDataset(folder, transform, prepare=trim, cache_key="trimmed")
    cold = two_epochs(data)
    assert data.stats.misses == 8 and cache_of(data).held == 8 * 768
    assert issubclass(calls[0], Image.Image)
    data.close()
    again = sk.ImageDataset(folder, transform, prepare=trim, cache_key="trimmed")
    assert torch.equal(two_epochs(again), cold) and again.stats.misses == 0
    ((expected, _),) = DataLoader(ImageFolder(folder, T.Compose([trim, transform])), 8)
    torch.testing.assert_close(cold, expected, rtol=0, atol=1e-5)
    other = sk.ImageDataset(folder, transform, prepare=lambda image: image.crop((0, 0, 80, 80)))
    assert not torch.equal(two_epochs(other), cold)


@pytest.mark.parametrize("name", ["ToFloat", "Normalize"])
def test_other_ways_to_floats_in_albumentations(folder, name):
    A = pytest.importorskip("albumentations")
    step = A.ToFloat(100) if name == "ToFloat" else A.Normalize(normalization="min_max")
    steps = A.Compose([A.Resize(20, 20), step, A.ToTensorV2()])
    images = ImageFolder(folder, lambda image: steps(image=np.array(image))["image"])
    expected = torch.stack([image for image, _ in images])
    torch.testing.assert_close(two_epochs(sk.ImageDataset(folder, transform=steps)), expected)
