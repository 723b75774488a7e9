"""Images from bytes. The format is taken from the content, never from the name."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import PIL
from PIL import Image, UnidentifiedImageError

from streamkit.decode import jpeg
from streamkit.errors import SampleError, StreamkitError
from streamkit.memory.pressure import require

EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"),  # torchvision's
    *(".gif", ".avif", ".avifs", ".jfif", ".jpe", ".mpo", ".apng", ".pbm", ".jp2"),
)

# Part of cache keys. Raise the number when a file decodes to other values than before.
DECODERS = (1, PIL.__version__)

# Pillow's four bytes, and the two copies made on the way to planes.
_BYTES_PER_PIXEL = 10
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageOptions(NamedTuple):
    """Everything that decides the pixels a file decodes to."""

    size: int | None = None
    exif: bool = True


def decode_image(data: bytes, name: str, options: ImageOptions) -> Image.Image:
    """An upright RGB image. With `options.size`, its central square at that size."""
    size = jpeg.plain_size(data, options.exif)
    if size and size[0] * size[1] <= (Image.MAX_IMAGE_PIXELS or 1 << 32):
        most = min(size) // options.size if options.size else 1
        shrink = next(n for n in (8, 4, 2, 1) if n <= most or n == 1)
        require(size[0] * size[1] * _BYTES_PER_PIXEL // shrink**2, name)
        if plain := jpeg.decode_plain(data, size, shrink):
            return _central_square(plain, *size, shrink, options.size) if options.size else plain
    with _blaming(name, data):
        image: Image.Image = Image.open(io.BytesIO(data))
        width, height = image.size
        reduced = image.draft(None, (options.size, options.size)) if options.size else None
        scale = width / reduced[1][2] if reduced else 1
        require(image.width * image.height * _BYTES_PER_PIXEL, name)
        image.load()
        if not reduced:
            width, height = image.size  # Pillow turns a TIFF as it loads it
        turn = _turn(image) if options.exif else None
        image = _to_rgb(image)
    if turn is not None:
        before, image = image.size, image.transpose(turn)
        width, height = (width, height) if image.size == before else (height, width)
    return _central_square(image, width, height, scale, options.size) if options.size else image


def image_area(file: BinaryIO, name: str) -> int:
    """Width times height, from the header alone."""
    with _blaming(name):
        width, height = Image.open(file).size
    return width * height


def to_planes(image: Image.Image) -> np.ndarray:
    """An RGB or grey image as a channels-first array."""
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def from_planes(planes: np.ndarray) -> Image.Image:
    """The inverse of `to_planes`. The image has its own memory."""
    bands = [Image.frombuffer("L", plane.shape[::-1], plane, "raw", "L", 0, 1) for plane in planes]
    return Image.merge("RGB", bands) if len(bands) == 3 else bands[0].copy()


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(0x0112, 1))
    except Exception:  # broken EXIF is common, and the pixels are still good
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def _central_square(
    image: Image.Image, width: int, height: int, scale: float, size: int
) -> Image.Image:
    """``Resize(size)`` then ``CenterCrop(size)`` in one step, on an image `scale` times reduced."""
    short = min(width, height)
    box = []
    for side in (width, height):
        resized = int(size * side / short)
        start = round((resized - size) / 2)
        box.append([edge * side / resized / scale for edge in (start, start + size)])
    (left, right), (top, bottom) = box
    right, bottom = min(right, image.width), min(bottom, image.height)
    return image.resize((size, size), Image.Resampling.BILINEAR, (left, top, right, bottom))


@contextlib.contextmanager
def _blaming(name: str, data: bytes | None = None) -> Iterator[None]:
    """Turn whatever Pillow raises about a file into a `SampleError`."""
    try:
        yield
    except (StreamkitError, MemoryError):
        raise
    except Exception as error:
        fault = str(error)
        if isinstance(error, UnidentifiedImageError):
            start = "" if data is None else f"; it starts {bytes(data[:16])!r}"
            fault = "it is empty" if data == b"" else f"the format is not known{start}"
        raise SampleError(
            f"{name} cannot be decoded as an image ({fault}). Replace the file, or pass "
            'on_error="skip"; dataset.check() lists all bad files.'
        ) from error
