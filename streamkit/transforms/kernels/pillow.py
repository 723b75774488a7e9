"""The Pillow calls that torchvision's commonest steps come down to.

Torchvision's dispatch costs a tenth as much as decoding a small photograph, all under the GIL.
"""

import numpy as np
from PIL import Image

from streamkit.decode.pixels import Pixels

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def resize(size: tuple[int, ...], filter: str, image: Image.Image) -> Image.Image:
    """`size` is a height and a width, or the short side alone."""
    if len(size) == 2:
        return image.resize((size[1], size[0]), FILTERS[filter])
    width, height = image.size
    short = min(width, height)
    return image.resize(
        (int(size[0] * width / short), int(size[0] * height / short)), FILTERS[filter]
    )


def center_crop(height: int, width: int, image: Image.Image) -> Image.Image | None:
    """None if the image would have to be padded."""
    full_width, full_height = image.size
    if width > full_width or height > full_height:
        return None
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def as_pillow(image: object, arrays: bool, tensors: bool) -> object:
    """An 8-bit image marked to be handed on as a PIL image, if it is of a kind asked for."""
    is_array = isinstance(image, np.ndarray) or getattr(image, "form", "") == "array"
    if not (arrays if is_array else tensors):
        return image
    pixels = Pixels.of(np.atleast_3d(image) if isinstance(image, np.ndarray) else image)
    if pixels is None or pixels.array.shape[2] not in (1, 3):
        return image
    return Pixels(pixels.array, "pil", pixels.reduction)
