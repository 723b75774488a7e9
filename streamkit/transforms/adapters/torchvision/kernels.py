"""The torchvision steps that a `Canvas` cannot speed up. Each draws as it would as written."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from PIL import Image

from streamkit.transforms.kernels import colour
from streamkit.transforms.kernels.exact_hue import shift_hue
from streamkit.transforms.step import Transform
from streamkit.transforms.tail import Patch

_ADJUSTMENTS = colour.brightness, colour.contrast, colour.saturation, colour.hue


def colour_jitter(cv2: ModuleType, image: np.ndarray, jitter: Transform) -> np.ndarray:
    for which, amount in _jitter_draws(jitter):
        image = _ADJUSTMENTS[which](cv2, image, amount)
    return image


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


def gaussian_blur(cv2: ModuleType, image: np.ndarray, blur: Transform) -> np.ndarray:
    return colour.blur(cv2, image, tuple(blur.kernel_size), blur.get_params(*blur.sigma))


KERNELS: dict[str, Callable[[ModuleType, np.ndarray, Transform], np.ndarray]] = {
    "ColorJitter": colour_jitter,
    "GaussianBlur": gaussian_blur,
}


def erased_patches(eraser: Transform, shape: tuple[int, int, int]) -> list[Patch]:
    """What ``RandomErasing`` would do to an image of this shape."""
    if torch.rand(1) >= eraser.p:
        return []
    values = eraser.value
    if values is not None and not isinstance(values, str):
        values = np.atleast_1d(values).astype(float).tolist()
        if len(values) not in (1, shape[0]):
            raise ValueError(f"RandomErasing has {len(values)} values for {shape[0]} channels.")
    image = torch.empty(1).expand(shape)
    top, left, height, width, fill = eraser.get_params(
        image, eraser.scale, eraser.ratio, values if isinstance(values, list) else None
    )
    if fill is image:  # no box fitted
        return []
    return [Patch(slice(top, top + height), slice(left, left + width), fill)]
