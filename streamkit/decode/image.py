"""Images from bytes. The format is taken from the content, never from the name."""

import contextlib
import io
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image

from streamkit.decode import depth, dicom, jpeg
from streamkit.decode.opening import blaming, check_pixels, open_image, without_huge_metadata
from streamkit.decode.pixels import Pixels, Reduction, from_planes, to_planes
from streamkit.decode.resize import central_squares
from streamkit.memory.budget.making import expect

EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"),  # torchvision's
    *(".gif", ".avif", ".avifs", ".jfif", ".jpe", ".mpo", ".apng", ".pbm", ".jp2", ".heic"),
    *(".pnm", ".tga", ".pcx", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".qoi", ".dib", ".sgi"),
    *(".ras", ".dds", ".pfm", ".heif"),
)

# Part of cache keys. Raise the number when a file decodes to other values than before.
VERSION = (6, PIL.__version__)

# Pillow's four bytes, and as many again to turn or convert it, or to copy it into an array.
_BYTES_PER_PIXEL = 8
# Images of more pixels gain nothing from being resized together.
_MOST_TOGETHER = 50_000
# A reduced image keeps this many times the pixels across that will be used, or detail would suffer.
_HEADROOM = 1.3
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Whether each turn reverses the stored rows, and the stored columns.
_MIRRORED: dict[Image.Transpose | None, tuple[bool, bool]] = {
    turn: (tag in (3, 4, 6, 7), tag in (2, 3, 7, 8)) for tag, turn in _TURNS.items()
}

# From a height and a width, how many times more pixels across an image has than will be used.
SpareResolution = Callable[[int, int], float]
Colour = str | tuple[int, ...]


class ImageOptions(NamedTuple):
    """Everything that decides the pixels a file decodes to."""

    size: int | None = None
    exif: bool = True
    keep_depth: bool = False
    background: Colour | None = None

    def checked(self) -> "ImageOptions":
        size = self.size
        if size is not None and not (isinstance(size, numbers.Integral) and size > 0):
            raise ValueError(
                f"size= takes one positive integer, not {size!r}. For another shape, put Resize "
                "in the transform."
            )
        return self._replace(size=size and int(size))


def decode_for(
    data: bytes, name: str, options: ImageOptions, spare: SpareResolution | None
) -> object:
    """One sample's image, in the form that costs least. `spare` is as for `decode_pixels`."""
    if options.keep_depth:
        return torch.from_numpy(decode_deep(data, name, options))
    if options.size:
        return Pixels.from_planes(decode_square(data, name, options), "pil")
    if spare is not None:
        return decode_pixels(data, name, options, spare)
    return decode_image(data, name, options)


def decode_image(data: bytes, name: str, options: ImageOptions) -> Image.Image:
    """An upright RGB image. With `options.size`, its central square at that size."""
    if options.size:
        return from_planes(decode_square(data, name, options))
    if size := jpeg.plain_size(data, options.exif):
        _make_room(size, 1, name)
        if plain := jpeg.decode_plain(data, size):
            return plain
    with blaming(name, "an image"):
        image = _open(data, name, options.exif)
        turn = _load(image, name, options.exif)
        return _turned(_to_rgb(image, name, options.background), turn)


def decode_pixels(data: bytes, name: str, options: ImageOptions, spare: SpareResolution) -> Pixels:
    """`decode_image` as an array. A JPEG is decoded as much smaller as `spare` allows."""
    if size := jpeg.plain_size(data, options.exif):
        shrink = shrink_for(spare, *size[::-1])
        _make_room(size, shrink, name)
        if (padded := jpeg.decode_reduced([data], size, shrink, coarse=False)) is not None:
            reduction = Reduction(size[1], size[0], shrink) if shrink > 1 else None
            return Pixels(padded[0, ..., :3], "pil", reduction)
    with blaming(name, "an image"):
        image = _open(data, name, options.exif)
        tag = _orientation(image) if options.exif and image.format in ("JPEG", "MPO") else 1
        is_turned, sideways = tag in _TURNS, 4 < tag <= 8
        height, width = image.size if sideways else image.size[::-1]
        shrink = shrink_for(spare, height, width)
        while is_turned and (height % shrink or width % shrink):
            shrink //= 2  # a partial last pixel could end up first, and shift all the others
        stored_width = image.width
        drafted = image.draft(None, (image.width // shrink, image.height // shrink))
        turn = _load(image, name, options.exif)
        pixels = Pixels.of(_turned(_to_rgb(image, name, options.background), turn))
    assert pixels is not None
    if drafted and (shrink := round(stored_width / drafted[1][2])) > 1:
        pixels.reduction = Reduction(height, width, shrink)
    return pixels


def shrink_for(spare: SpareResolution, height: int, width: int) -> int:
    """How many times smaller libjpeg may decode an image."""
    most = min(spare(height, width) / _HEADROOM, height, width)
    return next(shrink for shrink in (8, 4, 2, 1) if shrink <= most or shrink == 1)


def decode_square(data: bytes, name: str, options: ImageOptions) -> np.ndarray:
    """The central square at `options.size`, as planes. A JPEG is decoded as small as will do."""
    assert options.size
    if (squares := decode_squares([data], name, options)) is not None:
        return squares[0]
    with blaming(name, "an image"):
        image: Image.Image = _open(data, name, options.exif)
        size = image.size
        reduced = image.draft(None, (options.size, options.size))
        turn = _load(image, name, options.exif)
        image = _to_rgb(image, name, options.background)
    size, shrink = (size, round(size[0] / reduced[1][2])) if reduced else (image.size, 1)
    # Turned last, so that a partial reduced pixel is still at the far edge.
    pixels = np.array(image)[None]
    (square,) = central_squares(pixels, size, shrink, options.size, *_MIRRORED.get(turn, ()))
    return square if turn is None else to_planes(from_planes(square).transpose(turn))


def decode_squares(files: Sequence[bytes], name: str, options: ImageOptions) -> np.ndarray | None:
    """`decode_square` for sound, plain JPEGs of one size, in one go. None for any others."""
    assert options.size
    sizes = {jpeg.plain_size(data, options.exif) for data in files}
    if len(sizes) != 1 or (size := sizes.pop()) is None:
        return None
    shrink = next(n for n in (8, 4, 2, 1) if n * options.size <= min(size) or n == 1)
    if len(files) > 1 and size[0] * size[1] > _MOST_TOGETHER * shrink**2:
        return None
    _make_room(size, shrink, name)
    pixels = jpeg.decode_reduced(files, size, shrink, coarse=True)
    return None if pixels is None else central_squares(pixels, size, shrink, options.size)


def decode_deep(data: bytes, name: str, options: ImageOptions) -> np.ndarray:
    """Three float32 planes, or a TIFF's many, with all the file's depth."""
    with blaming(name, "an image"):
        if dicom.is_dicom(data, name):
            planes = np.atleast_3d(dicom.as_shown(data, name, keep_depth=True)).transpose(2, 0, 1)
            return np.ascontiguousarray(planes.repeat(3 // len(planes), axis=0))
        if depth.needs_tifffile(data, name, keep_depth=True):
            bands = depth.tiff_bands(data, name, options.exif)
            planes = depth.in_unit_range(bands).transpose(2, 0, 1)
            return np.ascontiguousarray(planes.repeat(3, axis=0) if len(planes) == 1 else planes)
        data = without_huge_metadata(data)
        image = _open(data, name, options.exif)
        turn = _load(image, name, options.exif)
        expect(image.width * image.height * 24, name)
        if depth.is_deep(image):
            grey = _turned(Image.fromarray(depth.in_unit_range(depth.stored_values(image))), turn)
            return np.stack([np.asarray(grey)] * 3)
        high = to_planes(_turned(_to_rgb(image, name, None), turn)).astype(np.float32)
        if (low := depth.low_bytes(data, name)) is None:
            return high / np.float32(255)
        return (high * 256 + to_planes(_turned(_to_rgb(low, name, None), turn))) / np.float32(65535)


def decode_stored(data: bytes, name: str, exif: bool, in_colour: bool) -> tuple[np.ndarray, bool]:
    """The stored numbers, as RGB if `in_colour`, and whether compression has altered them."""
    if depth.needs_tifffile(data, name, keep_depth=True):
        values = depth.tiff_bands(data, name, exif, as_stored=True)
        return values[..., 0] if values.shape[2] == 1 else values, False
    stored = open_image(io.BytesIO(without_huge_metadata(data)), name)
    is_lossy = stored.format in ("JPEG", "MPO") or data[12:16] == b"VP8 "
    unpacking = stored.tile[0].args if stored.format == "TIFF" else None  # loading forgets it
    image = _turned(stored, _load(stored, name, exif))
    if in_colour:
        return np.asarray(image.convert("RGB")), is_lossy
    return depth.before_display(np.asarray(image), unpacking[0] if unpacking else ""), is_lossy


def decode_as_stored(data: bytes, name: str) -> tuple[Image.Image, Image.Transpose | None]:
    """An RGB image that has not been turned, and the turn that would make it upright."""
    with blaming(name, "an image"):
        image = _open(data, name, exif=False)
        upright = _TURNS.get(_orientation(image))
        turn = _load(image, name, exif=False)
        return _turned(_to_rgb(image, name, None), turn), upright


class Turn(NamedTuple):
    """A file's EXIF orientation, which is 1 if it needs no turning."""

    tag: int = 1
    changes_size: bool = False


def turn_of(data: bytes) -> Turn:
    if not jpeg.plain_size(data, exif=True):
        with contextlib.suppress(Exception):  # which decoding reports
            image = open_image(io.BytesIO(data), "")
            if (tag := _orientation(image)) in _TURNS:
                return Turn(tag, tag >= 5 and image.width != image.height)
    return Turn()


def _open(data: bytes, name: str, exif: bool) -> Image.Image:
    if dicom.is_dicom(data, name):
        return Image.fromarray(np.rint(dicom.as_shown(data, name, False) * 255).astype(np.uint8))
    if depth.needs_tifffile(data, name, keep_depth=False):
        return depth.bands_as_image(depth.tiff_bands(data, name, exif), name)
    return open_image(io.BytesIO(without_huge_metadata(data)), name)


def _make_room(size: tuple[int, int], shrink: int, name: str) -> None:
    check_pixels(size, name)
    expect(size[0] * size[1] * _BYTES_PER_PIXEL // shrink**2, name)


def _load(image: Image.Image, name: str, exif: bool) -> Image.Transpose | None:
    """Read the pixels, and say how they must be turned."""
    expect(image.width * image.height * _BYTES_PER_PIXEL, name)
    # Pillow turns a TIFF as it loads it, so exif=False has to turn it back.
    turned = _orientation(image) if image.format == "TIFF" and not exif else 1
    image.load()
    return _TURNS.get(_orientation(image) if exif else {6: 8, 8: 6}.get(turned, turned))


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(0x0112, 1))
    except Exception:  # broken EXIF is common, and the pixels are still good
        return 1


def _turned(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image, name: str, background: Colour | None) -> Image.Image:
    if depth.is_deep(image):
        image = Image.fromarray(depth.eight_bits(depth.stored_values(image), name))
    elif image.has_transparency_data and (background is not None or image.mode == "P"):
        image = image.convert("RGBA")
        if background is not None:
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == "RGB" else image.convert("RGB")
