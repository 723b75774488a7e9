"""A short way to Pillow's PNG decoder for plain masks.

``Image.open`` walks the chunks in Python, which takes as long as decoding a mask does.
"""

import struct
import zlib

import numpy as np
from PIL import Image

from streamkit.decode.opening import check_pixels
from streamkit.memory.pressure import require

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">IIBBHB")
_CHUNK = struct.Struct(">I4s")
_GREY, _PALETTE = 0, 3
# These change no stored number. Text and EXIF may say that the image is turned.
_HARMLESS = {b"IHDR", b"PLTE", b"tRNS", b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"bKGD", b"tIME"}


def plain_indices(data: bytes, name: str) -> np.ndarray | None:
    """The stored numbers of a sound 8-bit grey or palette PNG. None for anything else."""
    if not data.startswith(_START) or (packed := _packed_pixels(data)) is None:
        return None
    width, height, bits, colour, methods, interlaced = _HEADER.unpack_from(data, len(_START))
    if bits != 8 or colour not in (_GREY, _PALETTE) or methods or interlaced or not width * height:
        return None
    check_pixels((width, height), name)
    require(3 * width * height, name)
    try:
        return np.array(Image.frombytes("L", (width, height), packed, "zip", "L"))
    except ValueError:  # which ``Image.open`` can then explain
        return None


def _packed_pixels(data: bytes) -> bytes | None:
    at = 8
    pieces: list[bytes] = []
    while at + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        end = at + _CHUNK.size + length
        if zlib.crc32(data[at + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            return None
        if kind == b"IEND":
            return b"".join(pieces)
        if kind == b"IDAT":
            pieces.append(data[at + _CHUNK.size : end])
        elif kind not in _HARMLESS:
            return None
        at = end + 4
    return None
