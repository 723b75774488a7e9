import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

import streamkit as sk
from streamkit.datasets.pipeline import entries
from streamkit.memory.cache import cache, codec, packing
from streamkit.memory.cache.store import padded
from streamkit.transforms.sample import Sample
from tests.data import cache_of, encoded, write_folder


def photograph(seed, side=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


PIXELS = np.array(photograph(0))
PLANES = torch.from_numpy(PIXELS).permute(2, 0, 1)
PACKABLE = {
    "channels last": PIXELS,
    "a view": PIXELS[::-1, 5:, ::-1],
    "odd rows": PIXELS[:49],
    "few rows": np.tile(PIXELS[:3], (1, 8, 1)),
    "one channel": PIXELS[..., :1],
    "clip": np.stack([PIXELS[..., 0]] * 5)[None],
    "booleans": PIXELS[..., 0] > 99,
    "label map": PIXELS[..., 0].astype(np.int64) // 64,
    "doubles": PIXELS / 255,
    "whole floats": PIXELS.astype(np.float32),
    "tensor": PLANES,
    "ToTensor": T.ToTensor()(PIXELS),
    "mask": tv_tensors.Mask(PLANES[0].long() // 64),
    "colour": photograph(0),
    "grey": photograph(0).convert("L"),
}
OTHERS = {
    "ignored label": PIXELS[..., 0].astype(np.int64) - 100,
    "wide": PIXELS.astype(np.uint16) * 2,
    "normalised": PLANES / 255 - 0.4,
    "minus zero": -np.zeros((64, 64)),
    "not a number": np.full((64, 64), np.nan),
    "text": np.full((64, 64), "a"),
    "palette": photograph(0).convert("P"),
    "number": torch.tensor(3),
    "empty": torch.zeros(0, 4),
}


@pytest.mark.parametrize("name", [*PACKABLE, *OTHERS])
def test_packing_gives_back_every_bit(name):
    value = (PACKABLE | OTHERS)[name]
    parts = codec.encode({"x": value}, pack=True)
    back = codec.decode([memoryview(bytearray(part)) for part in parts])["x"]
    assert type(back) is type(value)
    ours, theirs = np.asarray(back), np.asarray(value)
    assert (ours.dtype, ours.shape, ours.tobytes()) == (
        theirs.dtype,
        theirs.shape,
        theirs.tobytes(),
    )
    if name in PACKABLE:
        assert sum(map(len, parts)) < 0.6 * theirs.nbytes
    if isinstance(back, np.ndarray):
        assert back.flags.writeable


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.bool, torch.cfloat])
def test_a_view_of_a_tensor_is_stored_without_the_rest(dtype, pack):
    view = (PLANES / 7).to(dtype).conj()[1, 2:9, ::2]
    parts = codec.encode(view, pack)
    back = codec.decode(parts)
    assert back.dtype is dtype and back.tolist() == view.tolist()
    assert sum(map(len, parts)) < view.nbytes + 500


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(entries.Packer, "_gains", lambda *_: True)  # so that timing decides nothing
    monkeypatch.setenv("STREAMKIT_DISK", "0")
    files = {f"{n}.png": encoded(photograph(n)) for n in range(12)}
    masks = {f"{n}.gif": encoded(photograph(n).convert("P"), "GIF") for n in range(12)}
    write_folder(tmp_path / "pairs", files | masks)
    return write_folder(tmp_path / "images", files)


def epoch(data):
    return torch.cat([batch[0] for batch in sk.Loader(data, 4, seed=0)]).float()


@pytest.mark.parametrize("middle", [[], [T.RandomRotation(20)]])
def test_what_would_not_fit_is_packed_and_gives_the_same(folder, middle):
    transform, raw = T.Compose([*middle, T.PILToTensor()]), 12 * PIXELS.nbytes
    tight = sk.ImageDataset(folder, transform, labels=None, cache=int(0.7 * raw))
    expected = epoch(sk.ImageDataset(folder, transform, labels=None, cache=False))
    assert torch.equal(epoch(tight), expected) and torch.equal(epoch(tight), expected)
    assert cache_of(tight).ram.has(np.arange(12)).all()


def test_what_fits_is_not_packed(folder):
    data = sk.ImageDataset(folder, labels=None, fast=True)
    assert torch.equal(epoch(data), epoch(data))
    assert cache_of(data).held == 12 * PIXELS.nbytes


def test_fast_packs_images_with_little_loss_and_masks_with_none(folder):
    data = sk.ImageDataset(folder, labels=None, fast=True, cache=4 * PIXELS.nbytes)
    error = (epoch(data) - epoch(data)).square().mean()
    assert 35 < 10 * torch.log10(255**2 / error) < 99
    assert cache_of(data).ram.has(np.arange(12)).all()
    fields = {"image": "{key}.png", "mask": "{key}.gif"}
    pairs = sk.StreamDataset(folder.parent / "pairs", fields, fast=True, cache=12 * PIXELS.nbytes)
    first, second = list(pairs), list(pairs)
    assert cache_of(pairs).ram.has(np.arange(12)).all()
    assert all(torch.equal(a["mask"], b["mask"]) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("is_noise", [False, True])
def test_half_size_planes_are_used_only_where_they_are_close(is_noise):
    pytest.importorskip("cv2")
    noise = np.random.default_rng(0).integers(0, 256, (201, 199, 3), np.uint8)
    array = noise if is_noise else np.array(photograph(0, 201))[:, :199]
    parts = codec.encode(packing.Lossy(array, half_will_do=True), pack=True)
    assert (b"_from_yuv" not in bytes(parts[0])) is is_noise
    error = np.square(codec.decode(parts) - array.astype(float)).mean()
    assert 10 * np.log10(255**2 / error) > 35


def test_six_bits_keep_black_and_white_and_are_within_two_levels(monkeypatch):
    monkeypatch.setattr(packing, "opencv", lambda: None)
    array = np.resize(np.arange(256, dtype=np.uint8), (65, 63, 3))
    back = codec.decode(codec.encode(packing.Lossy(array, half_will_do=True), pack=True))
    assert np.abs(back - array.astype(int)).max() == 2
    assert (back.dtype, back.min(), back.max()) == (np.uint8, 0, 255)


def test_nothing_is_packed_once_no_tier_has_room(folder, monkeypatch):
    data = sk.ImageDataset(folder, labels=None, cache=2 * PIXELS.nbytes)
    expected, calls = epoch(data), []
    monkeypatch.setattr(entries, "packed", lambda *args, **_: calls.append(args))
    assert torch.equal(epoch(data), expected) and not calls


@pytest.mark.parametrize(("unpacking", "packs"), [(0.1, True), (0.9, False)])
def test_entries_are_packed_only_if_their_timed_unpacking_gains(
    tmp_path, monkeypatch, unpacking, packs
):
    monkeypatch.setattr(entries, "_seconds_to_unpack", lambda entry: unpacking)
    sk.configure(disk=0)
    spec = cache.CacheSpec("k", 10, "k", cache.CacheCap(5 * PIXELS.nbytes, 1))
    judge, sample = entries.Packer(cache.open_cache(spec), False), Sample(PIXELS, {}, lone=True)
    entry = entries.encode(0, sample, planar=False)
    *_, third = (judge.smaller(entry, sample, seconds=1) for _ in range(3))
    assert (third.size < entry.size) is packs


FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]


@pytest.mark.parametrize(
    ("steps", "side"),
    [
        ([*FLIPS, T.Resize(37)], 37),
        ([v2.RandomHorizontalFlip(), v2.Resize((29, 29))], 29),
        ([*FLIPS, T.Resize(100)], 96),
        ([*FLIPS, T.Resize(32, T.InterpolationMode.NEAREST)], 96),
        ([*FLIPS, T.Resize(32, T.InterpolationMode.BICUBIC)], 96),
        ([T.ColorJitter(0.2), T.Resize(32)], 96),
        ([T.PILToTensor(), *FLIPS, T.Resize(32)], 96),
    ],
)
def test_a_resize_goes_first_by_default_only_if_it_shrinks_and_gives_the_same(folder, steps, side):
    transform = T.Compose([*steps, v2.PILToTensor()])
    data = sk.ImageDataset(folder, transform, labels=None)
    for row in [*range(12)] * 2:
        torch.manual_seed(row)
        image = data[row]
        torch.manual_seed(row)
        assert torch.equal(image[0], transform(Image.open(folder / data.keys[row]).convert("RGB")))
    assert cache_of(data).held == 12 * padded(3 * side * side)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "F"])
@pytest.mark.parametrize("holds_its_transform", [False, True])
def test_ones_own_images_are_the_same_with_an_early_resize(mode, holds_its_transform):
    transform = T.Compose([T.RandomHorizontalFlip(1), T.Resize((32, 64)), T.PILToTensor()])
    image = photograph(0).convert(mode)
    if holds_its_transform:
        data = sk.CachedDataset(Holder(image, transform))
    else:
        data = sk.CachedDataset([(image, 0)] * 4, transform)
    assert all(torch.equal(data[row][0], transform(image)) for row in [0, 1, 2, 3] * 2)
    assert (cache_of(data).held < 4 * len(mode) * 96 * 96 / 2) == (mode in ("RGB", "L"))


class Holder:
    def __init__(self, image, transform):
        self.image, self.transform = image, transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(self.image.copy()), 0


def albumentations_flipping_first():
    A = pytest.importorskip("albumentations")
    colours = A.RandomBrightnessContrast(), A.HueSaturationValue()
    return A.Compose([A.HorizontalFlip(), *colours, A.Resize(32, 32), A.pytorch.ToTensorV2()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Compose([*FLIPS, T.ColorJitter(0.2, 0.2), T.Resize(32), T.PILToTensor()]),
        lambda: v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.Resize(32)]),
        albumentations_flipping_first,
    ],
)
def test_fast_caches_the_resized_image_and_draws_the_same(folder, make):
    exact, fast = (sk.ImageDataset(folder, make(), labels=None, fast=f) for f in (False, True))
    assert (epoch(exact) - epoch(fast)).abs().mean() < 3
    assert cache_of(fast).held == 12 * 3 * 32 * 32 < cache_of(exact).held
    assert "would use a cached resize" in exact.explain()


def test_fast_does_not_resize_a_mask_before_it_is_flipped(folder):
    fields = {"image": "{key}.png", "mask": "{key}.gif"}
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((32, 64))])
    exact, fast = (
        sk.StreamDataset(folder.parent / "pairs", fields, transform=transform, fast=fast)[0]
        for fast in (False, True)
    )
    assert torch.equal(exact["mask"], fast["mask"])


def test_a_leading_conversion_to_pillow_does_not_keep_the_whole_image():
    transform = T.Compose([T.ToPILImage(), T.Resize(32), T.PILToTensor()])
    data = sk.CachedDataset([(PIXELS, 0)] * 4, transform)
    assert all(torch.equal(image, transform(PIXELS)) for _ in range(2) for image, _ in data)
    assert 0 < cache_of(data).held < PIXELS.nbytes


def test_explain_names_a_size_at_which_all_fits(folder):
    cap = 12 * 3 * 50 * 50
    text = str(sk.ImageDataset(folder, labels=None, cache=cap).explain())
    assert "at most 27% fits" in text and "All would fit in RAM with size=48" in text
    assert "fit" not in str(sk.ImageDataset(folder, labels=None, cache=cap, size=48).explain())


def test_copies_of_what_is_in_ram_never_crowd_the_disk(folder, monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_SECONDS_SAVED", -np.inf)
    for disk, is_saved in ((4 * PIXELS.nbytes, False), (40 * PIXELS.nbytes, True)):
        sk.configure(disk=disk)
        data = sk.ImageDataset(folder, labels=None, cache=(2 + is_saved) * PIXELS.nbytes)
        data[0]
        assert cache_of(data)._is_worth_saving() is is_saved


@pytest.mark.parametrize("source", ["pictures", "arrays"])
def test_fast_loses_nothing_of_a_colour_mask_that_nobody_calls_one(folder, source):
    masks = np.stack([np.array(photograph(n)) // 128 for n in range(12)])
    options = {"fast": True, "cache": 3 * PIXELS.nbytes}
    if source == "arrays":
        data = sk.StreamDataset({"y": masks}, transform=v2.CenterCrop(96), **options)
    else:
        files = {f"{n:02}.png": encoded(Image.fromarray(one)) for n, one in enumerate(masks)}
        data = sk.ImageDataset(write_folder(folder.parent / "masks", files), labels=None, **options)
    first, second = (
        [sample["y" if source == "arrays" else 0] for sample in data] for _ in range(2)
    )
    assert cache_of(data).ram.has(np.arange(12)).all()
    assert all(map(np.array_equal, first, second))
