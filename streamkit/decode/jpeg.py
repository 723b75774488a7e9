"""A short way to Pillow's JPEG decoder for plain files.

``Image.open`` parses every table in Python, which takes a quarter as long as decoding a small
photograph, and holds the GIL meanwhile. The pixels are the same.
"""

import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image

_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN, _EXIF_OR_XMP = 0xDA, 0xE1
_TABLES_AND_NOTES = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")

# A header and its size. Small files from one program mostly have the very same one.
_last_plain: tuple[bytes, tuple[int, int] | None] = b"", None


def plain_size(data: bytes, exif: bool) -> tuple[int, int] | None:
    """The size of an 8-bit colour JPEG that needs no turning. None for anything else."""
    global _last_plain
    header, size = _last_plain
    if size and data.startswith(header):
        return size
    if data[:2] != b"\xff\xd8":
        return None
    at, size = 2, None
    try:
        while True:
            lead, marker, length = _SEGMENT.unpack_from(data, at)
            if lead != 0xFF or length < 2 or (exif and marker == _EXIF_OR_XMP):
                return None
            if marker == _SCAN:
                if exif:  # so it is plain whichever way it is asked about
                    _last_plain = data[: at + _SEGMENT.size], size
                return size
            if marker in _FRAMES and size is None:
                bits, height, width, channels = _FRAME.unpack_from(data, at + 4)
                if (bits, channels) != (8, 3) or not height or not width:
                    return None
                size = width, height
            elif marker not in _TABLES_AND_NOTES:
                return None
            at += 2 + length
    except struct.error:
        return None


def decode_plain(data: bytes, size: tuple[int, int]) -> Image.Image | None:
    """None if it fails, which ``Image.open`` can then explain."""
    image = Image.new("RGB", size, None)
    return image if _decode_into(image, data, 1, coarse=False) else None


def decode_reduced(
    files: Sequence[bytes], size: tuple[int, int], shrink: int, coarse: bool
) -> np.ndarray | None:
    """Files of one `size` at 1/`shrink` of it, straight into an array of RGB and a spare byte."""
    width, height = -(-size[0] // shrink), -(-size[1] // shrink)
    batch = np.empty((len(files), height, width, 4), np.uint8)
    for data, pixels in zip(files, batch, strict=True):
        image = Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
        # Had Pillow made a copy to write to, the image would no longer be marked read-only.
        if not (_decode_into(image, data, shrink, coarse) and image.readonly):
            return None
    return batch


def _decode_into(image: Image.Image, data: bytes, shrink: int, coarse: bool) -> bool:
    """`coarse` takes libjpeg's quicker, less exact transform and colour upsampling."""
    try:
        image.frombytes(data, "jpeg", ("RGB", "", shrink, int(coarse)))
    except (ValueError, TypeError, OSError):
        return False
    return True
