"""Resizing with torch, which is four times as fast as Pillow and differs by a level in 255.

Pixels here are arrays with their channels last, which is the layout that torch's kernel wants.
"""

import numpy as np
import torch
from torch.nn.functional import interpolate

from streamkit.memory.pressure import require


def central_squares(
    pixels: np.ndarray,
    full: tuple[int, int],
    shrink: int,
    size: int,
    upended: bool = False,
    mirrored: bool = False,
) -> np.ndarray:
    """``Resize(size)`` then ``CenterCrop(size)``, as planes.

    `pixels` are those of images of `full` width and height, decoded `shrink` times smaller. If
    they will be `upended` or `mirrored`, an odd margin is split as it would be afterwards.
    """
    width, height = (int(size * side / min(full)) for side in full)
    require(4 * len(pixels) * width * height, f"An image of {full[0]:,} by {full[1]:,} pixels")
    # The last reduced pixel may be partial, so the scale does not follow from the array's shape.
    scale = [(new + 1e-6) * shrink / old for new, old in ((height, full[1]), (width, full[0]))]
    resized = interpolate(_tensor(pixels), scale_factor=scale, mode="bilinear", antialias=True)
    top, left = round((height - size) / 2), round((width - size) / 2)
    top, left = height - size - top if upended else top, width - size - left if mirrored else left
    return np.ascontiguousarray(resized.numpy()[:, :3, top : top + size, left : left + size])


def resize_pixels(pixels: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
    """One image to this height and width."""
    resized = interpolate(_tensor(pixels[None]), size, mode=mode, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def _tensor(pixels: np.ndarray) -> torch.Tensor:
    # Torch looks at every stride to tell the layout, even that of an axis of one.
    return torch.from_numpy(pixels.reshape(-1).reshape(pixels.shape).transpose(0, 3, 1, 2))
