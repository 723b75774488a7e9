"""Random crops whose numbers are drawn for a whole batch at once.

For images as small as CIFAR's, the Python around each step takes ten times what its pixels do.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from streamkit.decode.pixels import Form, Pixels
from streamkit.transforms.kernels.canvas import FILTERS
from streamkit.transforms.step import Step
from streamkit.transforms.tail import Flip, ImageStack, choose_flips, flip
from streamkit.util.hashing import uniforms

_SHIFT = 397
_SEEDING, _TWIST = np.uint32(1812433253), np.uint32(0x9908B0DF)
_FRACTION = 1 << 24

_TRIES = 10  # as in torchvision
_NOT_THE_FLIPS = np.uint64(0xC409 << 32)


class CroppingStep(Step):
    """A step that may be a crop.

    If `crops`, it cuts out a part and writes to nothing, so it may read the cache itself.
    """

    crops = False

    def batch_crop(self, before: Sequence[Step], approximate: bool) -> "BatchCrop | None":
        """What stands for the steps `before` and this one, if anything does."""
        return None

    def padded_crop(self, after: Sequence[Step]) -> "PaddedCrop | None":
        """What stands for this step and those `after`, on a batch of PIL images of one size."""
        return None


@dataclass(frozen=True)
class PaddedCrop:
    """A crop of `size` from images with `padding` of `fill` all round, and then `flips`.

    It makes the draws that those steps make as written.
    """

    size: tuple[int, int]
    padding: int
    fill: int
    flips: Sequence[Flip]

    def takes(self, height: int, width: int) -> bool:
        """Whether it suits this size. With one place only, versions of torchvision draw apart."""
        draws_as_usual = _agrees_with_torch() and torch.get_default_dtype() is torch.float32
        return draws_as_usual and min(self._places(height, width)) > 1

    def over(self, images: ImageStack, seeds: np.ndarray) -> "_Cropped":
        words, flips = self._choose(seeds)
        return _Cropped(self, images, words % self._places(*images.shape[2:]), flips)

    def draw(self, seeds: np.ndarray) -> list[list[float]]:
        return list(np.hstack(self._choose(seeds)).tolist())

    def apply(self, pixels: Pixels, numbers: list[float]) -> Pixels | None:
        """The crop that one sample's `numbers` stand for. None for an image that it cannot take."""
        if pixels.form != "pil" or pixels.reduction or not self.takes(*pixels.size):
            return None
        for_top, for_left, mirrored, upended = map(int, numbers)
        tops, lefts = self._places(*pixels.size)
        whole = Pixels.from_planes(self.padded(pixels.planes), "pil")
        part = whole.cropped(for_top % tops, for_left % lefts, *self.size).array
        return Pixels(part[:: -1 if upended else 1, :: -1 if mirrored else 1], "pil").copy()

    def padded(self, planes: np.ndarray) -> np.ndarray:
        *others, height, width = planes.shape
        edge = self.padding
        padded = np.full((*others, height + 2 * edge, width + 2 * edge), self.fill, np.uint8)
        padded[..., edge:-edge, edge:-edge] = planes
        return padded

    def _choose(self, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each seed, the words whose remainders are the top and the left, and the flips."""
        words = _first_draws(seeds, 2 + len(self.flips))
        return words[:, :2].astype(np.int64), choose_flips(self.flips, _as_fractions(words[:, 2:]))

    def _places(self, height: int, width: int) -> tuple[int, int]:
        """How many tops, and how many lefts, the crop can have."""
        tops = height + 2 * self.padding - self.size[0] + 1
        lefts = width + 2 * self.padding - self.size[1] + 1
        return tops, lefts


@dataclass
class _Cropped:
    """An `ImageStack` that crops and flips each slice as it is asked for."""

    crop: PaddedCrop
    images: ImageStack
    corners: np.ndarray
    flips: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.images.shape[:2], *self.crop.size

    def __getitem__(self, rows: slice) -> np.ndarray:
        padded = self.crop.padded(self.images[rows])
        windows = sliding_window_view(padded, self.crop.size, axis=(2, 3))
        tops, lefts = self.corners[rows].T
        return flip(windows[np.arange(len(padded)), :, tops, lefts], self.flips[rows])


@dataclass(frozen=True)
class RandomBox:
    """The area and the shape that ``RandomResizedCrop`` draws, and how it then resizes."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    filter: str
    resize: Callable[[Pixels, tuple[int, int], str], Pixels] | None  # None for Pillow's own

    def choose(self, height: int, width: int, numbers: list[float]) -> tuple[int, int] | None:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for at in range(2, len(numbers), 2):
            area = height * width * (least + numbers[at] * (most - least))
            ratio = narrowest * (widest / narrowest) ** numbers[at + 1]
            high, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < high <= height and 0 < wide <= width:
                return high, wide
        return None

    def largest(self, height: int, width: int) -> tuple[int, int]:
        """The largest box of an allowed shape."""
        ratio = min(max(width / height, min(self.ratio)), max(self.ratio))
        return min(height, round(width / ratio)), min(width, round(height * ratio))


@dataclass(frozen=True)
class BatchCrop:
    """``RandomCrop``, or with a `box` ``RandomResizedCrop``, with torchvision's distribution.

    `forms` gives, for each form of image that it takes, the form of the result.
    """

    size: tuple[int, int]
    box: RandomBox | None
    forms: dict[Form, Form]

    def draw(self, seeds: np.ndarray) -> list[list[float]]:
        return list(uniforms(seeds ^ _NOT_THE_FLIPS, 2 + 2 * _TRIES).tolist())

    def apply(self, pixels: Pixels, numbers: list[float]) -> Pixels | None:
        """The crop that one sample's `numbers` stand for. None for an image that it cannot take."""
        if (form := self.forms.get(pixels.form)) is None:
            return None
        top, left, high, wide = self.place(*pixels.size, numbers)
        cropped = pixels.cropped(top, left, high, wide)
        cropped.form = form
        if self.box is None or (high, wide) == self.size:
            return cropped
        if self.box.resize is not None:
            return self.box.resize(cropped, self.size, self.box.filter)
        exact = cropped.to_pillow().resize(self.size[::-1], FILTERS[self.box.filter])
        return Pixels.of(exact, planar=True)

    def place(self, height: int, width: int, numbers: list[float]) -> tuple[int, int, int, int]:
        """The top, left, height and width of the part to keep."""
        chosen = self.size if self.box is None else self.box.choose(height, width, numbers)
        if chosen is None:
            assert self.box is not None
            high, wide = self.box.largest(height, width)
            return (height - high) // 2, (width - wide) // 2, high, wide
        high, wide = chosen
        if high > height or wide > width:
            raise ValueError(f"A crop of {self.size} is larger than the image, {(height, width)}")
        return int(numbers[0] * (height - high + 1)), int(numbers[1] * (width - wide + 1)), *chosen


def _first_draws(seeds: np.ndarray, count: int) -> np.ndarray:
    """The first `count` words that torch's generator gives after each seed, found all at once.

    It is the 32-bit Mersenne Twister, which takes 15 microseconds a sample to seed and draw from.
    Torch takes an integer as a word's remainder.
    """
    state = np.empty((_SHIFT + count, len(seeds)), np.uint32)
    state[0] = seeds.astype(np.uint32)
    for at in range(1, len(state)):
        state[at] = (state[at - 1] ^ (state[at - 1] >> 30)) * _SEEDING + np.uint32(at)
    joined = (state[:count] & np.uint32(1 << 31)) | (
        state[1 : count + 1] & np.uint32((1 << 31) - 1)
    )
    words = state[_SHIFT:] ^ (joined >> 1) ^ ((joined & 1) * _TWIST)
    words ^= words >> 11
    words ^= (words << 7) & np.uint32(0x9D2C5680)
    words ^= (words << 15) & np.uint32(0xEFC60000)
    return (words ^ (words >> 18)).T


def _as_fractions(words: np.ndarray) -> np.ndarray:
    """What ``torch.rand`` makes of the generator's words."""
    return (words % _FRACTION / _FRACTION).astype(np.float32)


@functools.cache
def _agrees_with_torch() -> bool:
    """Whether this torch draws as `_first_draws` says, which it does not promise."""
    seeds = np.array([0, 12345, 2**63 + 99], np.uint64)
    for seed, words in zip(seeds.tolist(), _first_draws(seeds, 3), strict=True):
        options: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(seed),
            "device": "cpu",
        }
        drawn = [torch.randint(1001, (1,), **options).item() for _ in range(2)]
        drawn.append(torch.rand(1, dtype=torch.float32, **options).item())
        if drawn != [*(words[:2] % 1001).tolist(), *_as_fractions(words[2:]).tolist()]:
            return False
    return True
