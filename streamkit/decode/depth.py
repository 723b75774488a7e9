"""Images of more than 8 bits, which Pillow would clip at 255."""

import io
import re
import sys

import numpy as np
from PIL import Image

from streamkit.decode.opening import open_image

_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2
_WIDE = re.compile(r";16([BLN])$")
_OTHER_END = {"B": ";16L", "L": ";16B", "N": ";16B" if sys.byteorder == "little" else ";16L"}


def is_deep(image: Image.Image) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def to_unit(image: Image.Image, stretch: bool) -> np.ndarray:
    """A deep grey image as float32. 16-bit types have their whole range mapped to 0..1.

    Floats and 32-bit integers have no natural range. They stay as they are, or with `stretch` have
    their own least and greatest values mapped to 0..1, unless they lie within that already.
    """
    values = np.asarray(image).astype(np.float32)
    tags = getattr(image, "tag_v2", {})
    if image.mode != "F" and tags.get(_BITS_PER_SAMPLE, (16,))[0] <= 16:
        return (values + 32768 * (tags.get(_SAMPLE_FORMAT, (1,))[0] == _SIGNED)) / np.float32(65535)
    return stretched(values) if stretch else values


def stretched(values: np.ndarray) -> np.ndarray:
    """With the least and greatest mapped to 0..1, unless all lie within that already."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    return (np.nan_to_num(values, nan=low, neginf=low, posinf=high) - low) / ((high - low) or 1)


def low_bytes(data: bytes, name: str) -> Image.Image | None:
    """For 16-bit colour, an image of each value's low byte. None for other files.

    Pillow keeps only the high bytes. Told the opposite byte order, it keeps the others.
    """
    image, tiles = open_image(io.BytesIO(data), name), []
    if image.format == "PNG" and image.tile[0].args == "LA;16B":
        image.tile = [image.tile[0]._replace(args="RGBA")]  # so that green is grey's low byte
        return image.getchannel("G")
    for tile in image.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if not isinstance(layout, str) or not layout.startswith("RGB") or not _WIDE.search(layout):
            return None
        layout = _WIDE.sub(lambda end: _OTHER_END[end[1]], layout)
        tiles.append(tile._replace(args=(layout, *rest) if rest else layout))
    if not tiles:
        return None
    image.tile = tiles
    image.load()
    return image
