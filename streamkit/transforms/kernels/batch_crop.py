"""The two commonest random steps, with a batch's numbers drawn at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streamkit.decode.pixels import Form, Pixels
from streamkit.transforms.kernels.pillow import FILTERS
from streamkit.util.hashing import uniforms

_TRIES = 10  # as in torchvision
_NOT_THE_FLIPS = np.uint64(0xC409 << 32)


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
class DrawnCrop:
    """``RandomCrop``, or with a `box` ``RandomResizedCrop``, with torchvision's distribution.

    `forms` gives, for each form of image that it takes, the form of the result.
    """

    size: tuple[int, int]
    box: RandomBox | None
    forms: dict[Form, Form]

    def draw(self, seeds: np.ndarray) -> list[list[float]]:
        return list(uniforms(seeds ^ _NOT_THE_FLIPS, 2 + 2 * _TRIES).tolist())

    def apply(self, pixels: Pixels, numbers: list[float]) -> Pixels | None:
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
