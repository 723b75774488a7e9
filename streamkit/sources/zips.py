"""Reading a zip's members."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from streamkit.errors import SourceError
from streamkit.sources.reader import ArchiveReader
from streamkit.sources.storage import Storage, Window, damaged_member

MARK = b"PK\x03\x04"
METHODS = STORED, DEFLATED, BZIP2, LZMA = 0, 8, 12, 14

_HEADER = struct.Struct("<4s22xHH")
_HEADER_ROOM = 320  # the local header's length is not listed; this holds nearly all
_PIECE = 1 << 20


class _Damage(Exception):
    pass


class ZipReader(ArchiveReader):
    def read(self, row: int) -> bytes:
        columns = self.index.columns
        return extract(
            self.storage,
            lambda: self.describe(row),
            columns["size"].item(row),
            columns["packed"].item(row),
            columns["offset"].item(row),
            columns["crc"].item(row),
            columns["method"].item(row),
        )

    def open(self, row: int) -> BinaryIO:
        entry = {key: column.item(row) for key, column in self.index.columns.items()}
        offset, size = entry["offset"], entry["size"]
        if entry["method"] == STORED and size == entry["packed"]:
            start = offset + _header_length(self.storage.read(offset, _HEADER.size))
            if offset < start <= self.storage.size - size:
                window = Window(self.storage, start, size, self.describe(row), entry["crc"])
                return io.BufferedReader(window)
        return io.BytesIO(self.read(row))

    def _extent(self, row: int) -> tuple[int, int]:
        columns = self.index.columns
        return columns["offset"].item(row), _HEADER_ROOM + columns["packed"].item(row)


def extract(
    storage: Storage,
    describe: Callable[[], str],
    size: int,
    packed: int,
    offset: int,
    crc: int,
    method: int,
) -> bytes:
    """One member's bytes, checked. A small member takes one read; a large one is held once."""
    try:
        head = storage.read(offset, _HEADER_ROOM + packed if packed <= _PIECE else _HEADER.size)
        start = _header_length(head)
        if not start:
            raise _Damage("its header is missing")
        data = head[start : start + packed]
        if method == STORED:
            if len(data) < packed:
                data = storage.read(offset + start, packed)
        elif method == DEFLATED and len(data) == packed and size <= 4 * _PIECE:
            data = zlib.decompressobj(-15).decompress(data, size + 1)
        else:
            data = _expand(storage, offset + start, packed, size, method)
        if len(data) == size and zlib.crc32(data) == crc:
            return data
        fault = "its checksum does not match"
    except (_Damage, zlib.error) as error:
        fault = str(error)
    except ImportError as error:
        raise SourceError(
            f"{describe()} needs the {error.name} module, which this Python was built without. "
            "Extract the archive and open the folder."
        ) from None
    storage.verify()  # if the whole file has changed, the member is not to blame
    raise damaged_member(describe(), fault)


def _header_length(head: bytes) -> int:
    """The length of the local header that `head` starts with, or 0."""
    if len(head) < _HEADER.size:
        return 0
    mark, name, extra = _HEADER.unpack_from(head)
    return _HEADER.size + name + extra if mark == MARK else 0


def _expand(storage: Storage, at: int, packed: int, size: int, method: int) -> bytes:
    """Decompress piece by piece, stopping once the output is longer than was promised."""
    end, out = at + packed, io.BytesIO()
    decoder: Any
    errors: tuple[type[Exception], ...] = (OSError, EOFError)
    if method == DEFLATED:
        decoder = zlib.decompressobj(-15)
    elif method == BZIP2:
        import bz2

        decoder = bz2.BZ2Decompressor()
    else:
        import lzma

        # After a version and a length, the settings that start a .lzma file, but no size.
        decoder, errors = lzma.LZMADecompressor(lzma.FORMAT_ALONE), (lzma.LZMAError, EOFError)
    try:
        if method == LZMA:
            decoder.decompress(storage.read(at + 4, 5) + b"\xff" * 8)
            at += 9
        # LZMA need not mark its end, so it is never asked for more than the size.
        limit = size if method == LZMA else size + 1
        while not decoder.eof and out.tell() < limit:
            data = getattr(decoder, "unconsumed_tail", b"")
            if not data and getattr(decoder, "needs_input", True) and at < end:
                data = storage.read(at, min(_PIECE, end - at))
                at += _PIECE
            if not out.write(decoder.decompress(data, min(_PIECE, limit - out.tell()))) + len(data):
                break
    except errors as error:
        raise _Damage(f"it does not decompress ({error})") from None
    return out.getvalue()
