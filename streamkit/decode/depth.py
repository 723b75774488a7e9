"""Images of more than 8 bits, which Pillow would clip, and TIFFs that it refuses or scrambles."""

import io
import re
import sys

import numpy as np
from PIL import Image, TiffImagePlugin

from streamkit.decode.opening import check_pixels, open_image
from streamkit.errors import SampleError
from streamkit.memory.budget.making import expect
from streamkit.util.optional import require_package

_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_BY_BAND, _UNCOMPRESSED = 2, 1
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_ALPHAS = 1, 2
_ORIENTATION = 274

# How far rounding may have taken a value beyond black or white.
SLACK = 0.001
# An image that uses less than one part in this many of its range is all but black.
_DIM = 16
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2
_WIDE = re.compile(r";16([BLN])$")
_NARROW_GREY = re.compile(r"[1L];(?P<bits>[24])?(?P<inverted>I)?")
_OTHER_END = {"B": ";16L", "L": ";16B", "N": ";16B" if sys.byteorder == "little" else ";16L"}


def is_deep(image: Image.Image) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def stored_values(image: Image.Image) -> np.ndarray:
    """A deep grey image's levels, in its file's type. Pillow widens 16 bits and inverts none."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F" or tags.get(_BITS_PER_SAMPLE, (16,))[0] > 16:
        return values
    if tags.get(_SAMPLE_FORMAT, (1,))[0] == _SIGNED:
        return values.astype(np.int16)
    is_negative = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return (~values if is_negative else values).astype(np.uint16)


def before_display(values: np.ndarray, layout: str) -> np.ndarray:
    """A TIFF's own numbers. Pillow's `layout` says if it has inverted them, or stretched them."""
    if not (grey := _NARROW_GREY.match(layout)):
        return values
    values = ~values if grey["inverted"] else values
    return values >> (8 - int(grey["bits"])) if grey["bits"] else values


def in_unit_range(values: np.ndarray) -> np.ndarray:
    """The values as float32. Types of up to 16 bits have their whole range mapped to 0..1."""
    if values.dtype.kind not in "iu" or values.itemsize > 2:
        return values.astype(np.float32)
    limits = np.iinfo(values.dtype)
    return (values.astype(np.float32) - limits.min) / np.float32(limits.max - limits.min)


def eight_bits(values: np.ndarray, name: str) -> np.ndarray:
    """Levels from 0 to 255, on a scale that does not depend on the image's own brightness."""
    if values.dtype.kind in "iu" and values.itemsize <= 2:
        require_visible(values, 1 << 8 * values.itemsize, name)
        return np.rint(in_unit_range(values) * 255).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float64) if values.dtype.kind == "f" else values)
    low, high = values.min(), values.max()
    if low < -SLACK or high > 255 * (1 + SLACK):
        raise SampleError(
            f"{name} has values from {low:g} to {high:g}, where pixels go from 0 to 1 or to 255. "
            "Pass keep_depth=True to get them as they are, as floats, and scale them yourself."
        )
    are_fractions = values.dtype.kind in "fb" and high <= 1 + SLACK
    return np.clip(np.rint(values * 255) if are_fractions else values, 0, 255).astype(np.uint8)


def require_visible(values: np.ndarray, levels: int, name: str) -> None:
    """Refuse numbers that use so few of their type's `levels` that 8 bits would show nothing."""
    largest = max(int(values.max()), -int(values.min()))
    if levels > 256 and 0 < largest < levels // _DIM:
        raise SampleError(
            f"{name} is {values.dtype} with {levels:,} levels, and reaches only {largest:,}, so it "
            "would be blank in 8 bits. Pass keep_depth=True and scale it yourself."
        )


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


def needs_tifffile(data: bytes, name: str, keep_depth: bool) -> bool:
    """Whether Pillow would get a TIFF wrong. It keeps the rest, as it knows more compressions."""
    if not data.startswith(_TIFF_STARTS):
        return False
    try:
        image = open_image(io.BytesIO(data), name)
    except ValueError:
        return True
    tags = getattr(image, "tag_v2", {})
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands == 1 or tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) != _BY_BAND:
        return False
    is_raw = tags.get(TiffImagePlugin.COMPRESSION, _UNCOMPRESSED) == _UNCOMPRESSED
    is_wide = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) > 8
    if is_wide and (is_raw or keep_depth):
        return True
    kept = len(image.getbands())
    return kept < bands and (is_raw or kept < 3 or not _loads(image))


def _loads(image: Image.Image) -> bool:
    """Whether Pillow can load it. Colab's fails on compressed bands that it leaves out."""
    try:
        image.load()
    except OSError:
        return False
    return True


def tiff_bands(data: bytes, name: str, exif: bool, as_stored: bool = False) -> np.ndarray:
    """The first page's values, bands last and without alpha. Zero is black, unless `as_stored`."""
    with require_package("tifffile").TiffFile(io.BytesIO(data)) as file:
        page = file.pages[0]
        check_pixels((page.imagewidth, page.imagelength), name)
        expect(6 * page.nbytes, name)
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.imagedepth > 1:
            raise ValueError("its bands are neither grey nor RGB")
        values = page.asarray()
        values = (
            np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
        )
        orientation = int(page.tags.valueof(_ORIENTATION, 1)) if exif else 1
        if page.photometric == _RGB:
            values = values[..., :3]
        elif values.shape[2] == 2 and page.extrasamples and page.extrasamples[0] in _ALPHAS:
            values = values[..., :1]
        if page.photometric == _WHITE_IS_ZERO and values.dtype.kind in "ub" and not as_stored:
            values = ~values
    return _upright(values, orientation)


def bands_as_image(values: np.ndarray, name: str) -> Image.Image:
    """A TIFF's bands in 8 bits. As in Pillow, 16-bit colour keeps its high bytes."""
    if (bands := values.shape[2]) not in (1, 3):
        raise SampleError(
            f"{name} has {bands} bands, and an 8-bit image has one or three. Pass keep_depth=True "
            "to get all the bands as a tensor."
        )
    levels = eight_bits(values, name)
    if bands == 3 and values.dtype == np.uint16:
        levels = (values >> 8).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if bands == 1 else levels)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (3, 4, 6, 7):
        values = values[::-1]
    if orientation in (2, 3, 7, 8):
        values = values[:, ::-1]
    return values.swapaxes(0, 1) if 5 <= orientation <= 8 else values
