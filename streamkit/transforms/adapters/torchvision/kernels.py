"""The torchvision steps that are quicker without a `Canvas`. Each draws as it would as written."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from PIL import Image

from streamkit.decode.pixels import Pixels
from streamkit.transforms.kernels import colour
from streamkit.transforms.kernels.exact_hue import shift_hue
from streamkit.transforms.step import Transform
from streamkit.transforms.tail import Patch

_ADJUSTMENTS = colour.brightness, colour.contrast, colour.saturation, colour.hue


def flip(cv2: ModuleType, pixels: Pixels, step: Transform) -> Pixels:
    if torch.rand(1).item() >= np.float32(step.p):
        return pixels
    is_vertical = "Vertical" in type(step).__name__
    return Pixels(cv2.flip(pixels.interleaved(), 0 if is_vertical else 1), pixels.form)


def colour_jitter(cv2: ModuleType, pixels: Pixels, jitter: Transform) -> Pixels:
    image = pixels.interleaved()
    for which, amount in _nearly_jitter_draws(jitter):
        image = _ADJUSTMENTS[which](cv2, image, amount)
    return Pixels(image, pixels.form)


def exact_colour_jitter(image: Image.Image, jitter: Transform) -> Image.Image:
    from torchvision.transforms import functional as F

    adjustments = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, shift_hue
    for which, amount in _jitter_draws(jitter):
        image = adjustments[which](image, amount)
    return image


def _jitter_draws(jitter: Transform) -> list[tuple[int, float]]:
    """Which adjustments to make, in order, and by how much."""
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    order, *amounts = jitter.get_params(*ranges)
    return [(which, amounts[which]) for which in order.tolist() if amounts[which] is not None]


def _nearly_jitter_draws(jitter: Transform) -> list[tuple[int, float]]:
    """The same to within rounding, in two calls to torch where the library makes thirteen."""
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    used = {which: bounds for which, bounds in enumerate(ranges) if bounds is not None}
    order, shares = torch.randperm(4).tolist(), torch.rand(len(used)).tolist()
    amounts = {
        which: low + share * (high - low)
        for (which, (low, high)), share in zip(used.items(), shares, strict=True)
    }
    return [(which, amounts[which]) for which in order if which in amounts]


def gaussian_blur(cv2: ModuleType, pixels: Pixels, blur: Transform) -> Pixels:
    size, sigma = tuple(blur.kernel_size), blur.get_params(*blur.sigma)
    return Pixels(colour.blur(cv2, pixels.interleaved(), size, sigma), pixels.form)


KERNELS: dict[str, Callable[[ModuleType, Pixels, Transform], Pixels]] = {
    "RandomHorizontalFlip": flip,
    "RandomVerticalFlip": flip,
    "ColorJitter": colour_jitter,
    "GaussianBlur": gaussian_blur,
}


def erased_patches(eraser: Transform, shape: tuple[int, int, int]) -> list[Patch]:
    """What ``RandomErasing`` would do to an image of this shape."""
    if torch.rand(1).item() >= np.float32(eraser.p):
        return []
    values = eraser.value
    if values is not None and not isinstance(values, str):
        values = np.atleast_1d(values).astype(float).tolist()
        if len(values) not in (1, shape[0]):
            raise ValueError(f"RandomErasing has {len(values)} values for {shape[0]} channels.")
    image = torch.empty_strided(shape, (0, 0, 0))
    top, left, height, width, fill = eraser.get_params(
        image, eraser.scale, eraser.ratio, values if isinstance(values, list) else None
    )
    if fill is image:  # no box fitted
        return []
    return [Patch(slice(top, top + height), slice(left, left + width), fill)]
