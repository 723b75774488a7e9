"""The torchvision steps that a `Canvas` cannot speed up. Each draws as it would as written."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch

from streamkit.transforms.kernels import colour
from streamkit.transforms.step import Transform
from streamkit.transforms.tail import Patch

_ADJUSTMENTS = colour.brightness, colour.contrast, colour.saturation, colour.hue


def colour_jitter(cv2: ModuleType, image: np.ndarray, jitter: Transform) -> np.ndarray:
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    order, *amounts = jitter.get_params(*ranges)
    for which in order.tolist():
        if amounts[which] is not None:
            image = _ADJUSTMENTS[which](cv2, image, amounts[which])
    return image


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
