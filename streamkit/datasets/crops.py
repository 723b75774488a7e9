"""The two commonest random steps, run on cached planes with a batch's numbers drawn at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamkit.datasets import steps
from streamkit.datasets.direct import FILTERS, filter_of
from streamkit.datasets.randomness import uniforms
from streamkit.datasets.tail import Form, form_after
from streamkit.decode.image import from_planes, to_planes
from streamkit.decode.resize import resize_planes

_TRIES = 10  # as in torchvision


class Crop:
    """``RandomCrop`` or ``RandomResizedCrop``, with torchvision's distribution of boxes."""

    def __init__(self, step: Any, form: Form, approximate: bool) -> None:
        self._step, self.form, self._approximate = step, form, approximate
        self._size = int(step.size[0]), int(step.size[1])

    @classmethod
    def of(cls, middle: Sequence[Any], form: Form, approximate: bool) -> "Crop | None":
        """What stands for a whole middle, if anything does."""
        if not middle or any(
            steps.kind(step) not in ("ToImage", "PILToTensor") for step in middle[:-1]
        ):
            return None
        *conversions, step = middle
        if len(conversions) > (form == "pil"):
            return None
        form = form_after(conversions[0], form) if conversions else form
        if steps.kind(step) == "RandomCrop":
            fits = not step.padding and not step.pad_if_needed
        elif steps.kind(step) == "RandomResizedCrop" and filter_of(step) in FILTERS:
            fits = form == "pil" or (approximate and step.antialias is True)
        else:
            return None
        return cls(step, form_after(step, form), approximate) if fits else None

    def draws(self, seeds: np.ndarray) -> list[list[float]]:
        return list(uniforms(seeds ^ np.uint64(0xC409 << 32), 2 + 2 * _TRIES).tolist())

    def apply(self, planes: np.ndarray, draws: list[float]) -> np.ndarray:
        _, height, width = planes.shape
        resizes = steps.kind(self._step) == "RandomResizedCrop"
        box = self._box(height, width, draws) if resizes else self._size
        high, wide = box or self._fallback(height, width)
        if high > height or wide > width:
            raise ValueError(f"A crop of {self._size} is larger than the image, {(height, width)}")
        top = (height - high) // 2 if box is None else int(draws[0] * (height - high + 1))
        left = (width - wide) // 2 if box is None else int(draws[1] * (width - wide + 1))
        cropped = planes[:, top : top + high, left : left + wide]
        if (high, wide) == self._size:
            return cropped.copy()  # a view would keep the whole image
        if self._approximate:
            return resize_planes(cropped, self._size, filter_of(self._step))
        image = from_planes(np.ascontiguousarray(cropped))
        return to_planes(image.resize(self._size[::-1], FILTERS[filter_of(self._step)]))

    def _box(self, height: int, width: int, draws: list[float]) -> tuple[int, int] | None:
        (least, most), (narrowest, widest) = self._step.scale, self._step.ratio
        for at in range(2, len(draws), 2):
            area = height * width * (least + draws[at] * (most - least))
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            high, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < high <= height and 0 < wide <= width:
                return high, wide
        return None

    def _fallback(self, height: int, width: int) -> tuple[int, int]:
        """The largest box of an allowed shape."""
        ratio = min(max(width / height, min(self._step.ratio)), max(self._step.ratio))
        return min(height, round(width / ratio)), min(width, round(height * ratio))
