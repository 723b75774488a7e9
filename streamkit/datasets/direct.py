"""The Pillow calls that torchvision's commonest steps come down to.

Torchvision's dispatch costs a tenth as much as decoding a small photograph, all under the GIL.
"""

import functools
from collections.abc import Callable
from typing import Any

from PIL import Image

from streamkit.datasets import steps

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def direct(step: Any) -> Callable[[Image.Image], Any]:
    """A faster equivalent of `step` for PIL images, or the step itself."""
    if steps.kind(step) == "CenterCrop":
        return functools.partial(_center_crop, step, int(step.size[0]), int(step.size[1]))
    if steps.kind(step) == "Resize" and step.max_size is None:
        size = (step.size,) if isinstance(step.size, int) else tuple(step.size)
        if (name := filter_of(step)) in FILTERS:
            return functools.partial(_resize, size, FILTERS[name])
    return step


def filter_of(step: Any) -> str:
    return str(getattr(step.interpolation, "value", step.interpolation))


def _resize(size: tuple[int, ...], resample: Image.Resampling, image: Image.Image) -> Image.Image:
    if len(size) == 2:
        return image.resize((size[1], size[0]), resample)
    width, height = image.size
    short = min(width, height)
    return image.resize((int(size[0] * width / short), int(size[0] * height / short)), resample)


def _center_crop(step: Any, height: int, width: int, image: Image.Image) -> Any:
    if width > image.width or height > image.height:
        return step(image)  # it pads
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
