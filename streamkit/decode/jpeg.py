"""A short way to Pillow's JPEG decoder for plain files.

``Image.open`` parses every table in Python, which takes a quarter as long as decoding a small
photograph, and holds the GIL meanwhile. The pixels are the same.
"""

import struct

from PIL import Image

_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN, _EXIF_OR_XMP = 0xDA, 0xE1
_TABLES_AND_NOTES = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")


def plain_size(data: bytes, exif: bool) -> tuple[int, int] | None:
    """The size of an 8-bit colour JPEG that needs no turning. None for anything else."""
    if data[:2] != b"\xff\xd8":
        return None
    at, size = 2, None
    try:
        while True:
            lead, marker, length = _SEGMENT.unpack_from(data, at)
            if lead != 0xFF or length < 2 or (exif and marker == _EXIF_OR_XMP):
                return None
            if marker == _SCAN:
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


def decode_plain(data: bytes, size: tuple[int, int], scale: int) -> Image.Image | None:
    """Decode at 1/`scale` of `size`. None if it fails, which ``Image.open`` can then explain."""
    image = Image.new("RGB", (-(-size[0] // scale), -(-size[1] // scale)), None)
    try:
        image.frombytes(data, "jpeg", ("RGB", "", scale, 0))
    except (ValueError, TypeError, OSError):
        return None
    return image
