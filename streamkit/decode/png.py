"""PNG's chunks: a short way to the decoder for plain masks, and a way past huge metadata.

``Image.open`` walks the chunks in Python, which takes as long as decoding a mask does.
"""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image, PngImagePlugin

from streamkit.decode.opening import check_pixels
from streamkit.memory.making import expect

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">IIBBHB")
_CHUNK = struct.Struct(">I4s")
_GREY, _PALETTE = 0, 3
# These change no stored number. Text and EXIF may say that the image is turned.
_HARMLESS = {b"IHDR", b"PLTE", b"tRNS", b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"bKGD", b"tIME"}
_METADATA = {b"iCCP", b"zTXt", b"iTXt", b"tEXt"}
# Deflate makes nothing more than this many times smaller.
_MOST_SHRINKING = 1032


def without_huge_metadata(data: bytes) -> bytes:
    """Pillow refuses a file for it, by a limit that is the whole process's. No pixel needs it."""
    if not data.startswith(_START):
        return data
    kept, start = [], 0
    for kind, at, end in _chunks(data):
        if kind in _METADATA and _is_huge(kind, data[at + _CHUNK.size : end]):
            kept.append(data[start:at])
            start = end + 4
    return b"".join([*kept, data[start:]]) if kept else data


def _is_huge(kind: bytes, content: bytes) -> bool:
    most = PngImagePlugin.MAX_TEXT_CHUNK
    if len(content) > most or len(content) * _MOST_SHRINKING < most or kind == b"tEXt":
        return len(content) > most
    after_name = content.partition(b"\0")[2]
    packed = after_name[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else after_name[1:]
    try:
        return len(zlib.decompressobj().decompress(packed, most)) >= most
    except zlib.error:  # it is not compressed
        return False


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each one's kind, its start, and the end of its content, which a checksum follows."""
    at = 8
    while at + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        yield kind, at, (end := at + _CHUNK.size + length)
        at = end + 4


def plain_indices(data: bytes, name: str) -> np.ndarray | None:
    """The stored numbers of a sound 8-bit grey or palette PNG. None for anything else."""
    if not data.startswith(_START) or (packed := _packed_pixels(data)) is None:
        return None
    width, height, bits, colour, methods, interlaced = _HEADER.unpack_from(data, len(_START))
    if bits != 8 or colour not in (_GREY, _PALETTE) or methods or interlaced or not width * height:
        return None
    check_pixels((width, height), name)
    expect(3 * width * height, name)
    try:
        return np.array(Image.frombytes("L", (width, height), packed, "zip", "L"))
    except ValueError:  # which ``Image.open`` can then explain
        return None


def _packed_pixels(data: bytes) -> bytes | None:
    pieces: list[bytes] = []
    for kind, at, end in _chunks(data):
        if zlib.crc32(data[at + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            return None
        if kind == b"IEND":
            return b"".join(pieces)
        if kind == b"IDAT":
            pieces.append(data[at + _CHUNK.size : end])
        elif kind not in _HARMLESS:
            return None
    return None
