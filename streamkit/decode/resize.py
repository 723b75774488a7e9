"""Resizing with torch, which is four times as fast as Pillow and differs by a level in 255.

Pixels here are arrays with their channels last, which is the layout that torch's kernel wants.
"""

import numpy as np
import torch
from torch.nn.functional import interpolate

from streamkit.decode.pixels import Pixels, Reduction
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
    scale = _scale((height, width), full[::-1], shrink)
    whole = interpolate(_tensor(pixels), scale_factor=scale, mode="bilinear", antialias=True)
    top, left = round((height - size) / 2), round((width - size) / 2)
    top, left = height - size - top if upended else top, width - size - left if mirrored else left
    return np.ascontiguousarray(whole.numpy()[:, :3, top : top + size, left : left + size])


def resized(pixels: Pixels, size: tuple[int, int], mode: str) -> Pixels:
    """One image at this height and width."""
    reduction = pixels.reduction
    if reduction is None or not reduction.factor:
        return Pixels(
            _as_array(interpolate(_of(pixels), size, mode=mode, antialias=True)), pixels.form
        )
    scale = _scale(size, pixels.size, reduction.factor)
    result = interpolate(_of(pixels), scale_factor=scale, mode=mode, antialias=True)
    return Pixels(_as_array(result)[: size[0], : size[1]], pixels.form)


def reduced(pixels: Pixels, factor: float) -> Pixels:
    """The same image, held about `factor` times smaller than its true size."""
    further = factor / (pixels.reduction.factor if pixels.reduction else 1)
    result = interpolate(_of(pixels), scale_factor=1 / further, mode="bicubic", antialias=True)
    return Pixels(_as_array(result), pixels.form, Reduction(*pixels.size, factor))


def _scale(new: tuple[int, int], full: tuple[int, int], shrink: float) -> list[float]:
    # The last reduced pixel may be partial, so the scale does not follow from the array's shape.
    return [(side + 1e-6) * shrink / old for side, old in zip(new, full, strict=True)]


def _of(pixels: Pixels) -> torch.Tensor:
    array = pixels.padded()
    if array is None:
        # Torch warns of memory that it may not write to, though this only reads it.
        array = np.require(pixels.interleaved(), requirements="W")
    return _tensor(array[None])


def _as_array(image: torch.Tensor) -> np.ndarray:
    return image.numpy()[0, :3].transpose(1, 2, 0)


def _tensor(pixels: np.ndarray) -> torch.Tensor:
    # Torch looks at every stride to tell the layout, even that of an axis of one.
    return torch.from_numpy(pixels.reshape(-1).reshape(pixels.shape).transpose(0, 3, 1, 2))
