"""Reading a zip's members."""

import importlib
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import BinaryIO

from streamkit.errors import SourceError
from streamkit.sources import saved
from streamkit.sources.fileset import ArchiveReader
from streamkit.sources.storage import Slice, Storage, StorageFile, damaged_archive, damaged_member
from streamkit.util.files import buffered

MARK = b"PK\x03\x04"
METHODS = STORED, DEFLATED, DEFLATE64, BZIP2, LZMA, XZ = 0, 8, 9, 12, 14, 95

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
        columns = self.index.columns
        if not (start := self._start(row)):
            return io.BytesIO(self.read(row))
        size, crc = columns["size"].item(row), columns["crc"].item(row)
        return buffered(StorageFile(Slice(self.storage, start, size, self.describe(row)), crc))

    def opens_whole(self, row: int) -> bool:
        size, packed, method = (
            self.index.columns[key].item(row) for key in ("size", "packed", "method")
        )
        return bool(method != STORED or size != packed)

    def member(self, row: int) -> Storage:
        size, start = self.index.columns["size"].item(row), self._start(row)
        if not start:
            raise damaged_archive(self.describe(row), "its header is missing")
        member = self._slice(row, self.storage, start, size)
        if self.opens_whole(row):
            return self._slice(row, saved.spooled(member, self._checked(row, start)), 0, size)
        return member

    def _start(self, row: int) -> int:
        """The offset of a member's data, or 0 if its header is damaged."""
        offset, packed = (self.index.columns[key].item(row) for key in ("offset", "packed"))
        start = offset + _header_length(self.storage.read(offset, _HEADER.size))
        return start if offset < start <= self.storage.size - packed else 0

    def _checked(self, row: int, start: int) -> Iterator[bytes]:
        entry = {key: column.item(row) for key, column in self.index.columns.items()}
        size, crc, fault = 0, 0, "its checksum does not match"
        try:
            for piece in _expand(
                self.storage, start, entry["packed"], entry["size"], entry["method"]
            ):
                size, crc = size + len(piece), zlib.crc32(piece, crc)
                yield piece
            if (size, crc) == (entry["size"], entry["crc"]):
                return
        except _Damage as error:
            fault = str(error)
        self.storage.verify()
        raise damaged_archive(self.describe(row), fault)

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
            out = io.BytesIO()
            out.writelines(_expand(storage, offset + start, packed, size, method))
            data = out.getvalue()
        if len(data) == size and zlib.crc32(data) == crc:
            return data
        fault = "its checksum does not match"
    except (_Damage, zlib.error) as error:
        fault = str(error)
    storage.verify()  # if the whole file has changed, the member is not to blame
    raise damaged_member(describe(), fault)


def _header_length(head: bytes) -> int:
    """The length of the local header that `head` starts with, or 0."""
    if len(head) < _HEADER.size:
        return 0
    mark, name, extra = _HEADER.unpack_from(head)
    return _HEADER.size + name + extra if mark == MARK else 0


def is_header_of(storage: Storage, offset: int, name: bytes) -> bool:
    head = storage.read(offset, _HEADER.size + len(name))
    return (
        bool(_header_length(head))
        and head[26:28] + head[30:] == len(name).to_bytes(2, "little") + name
    )


def codec(location: str, method: int) -> ModuleType:
    """The module that decompresses `method`, or an error that says how to get it."""
    name = {DEFLATE64: "inflate64", BZIP2: "bz2", LZMA: "lzma", XZ: "lzma"}.get(method, "zlib")
    try:
        return importlib.import_module(name)
    except ImportError:
        if method == DEFLATE64:
            raise SourceError(
                f"{location} is compressed with Deflate64, as Windows does for large zips. "
                "That needs another package: pip install inflate64"
            ) from None
        raise SourceError(
            f"{location} needs the {name} module, which this Python was built without. "
            "Extract the archive and open the folder."
        ) from None


class _Inflater64:
    """inflate64 with the interface of the standard decoders."""

    def __init__(self, module: ModuleType) -> None:
        self._inflater, self.unconsumed_tail, self.eof = module.Inflater(), memoryview(b""), False

    def decompress(self, data: bytes, most: int) -> bytes:
        # It cannot be told when to stop, and a byte can expand to 29 KB, so it gets few at once.
        self.unconsumed_tail = memoryview(data)[1024:]
        piece: bytes = self._inflater.inflate(bytes(data[:1024]))
        self.eof = self._inflater.eof
        return piece


def _expand(storage: Storage, at: int, packed: int, size: int, method: int) -> Iterator[bytes]:
    """Decompress piece by piece, stopping once the output is longer than was promised."""
    end, done, module = at + packed, 0, codec(storage.location, method)
    if method == DEFLATED:
        decoder = module.decompressobj(-15)
    elif method == DEFLATE64:
        decoder = _Inflater64(module)
    elif method == BZIP2:
        decoder = module.BZ2Decompressor()
    elif method == STORED:
        raise _Damage("its two sizes differ")
    else:
        kind = module.FORMAT_XZ if method == XZ else module.FORMAT_ALONE
        decoder = module.LZMADecompressor(kind, memlimit=2 << 30)
    try:
        if method == LZMA:
            # After a version and a length, the settings that start a .lzma file, but no size.
            decoder.decompress(storage.read(at + 4, 5) + b"\xff" * 8)
            at += 9
        # LZMA need not mark its end, so it is never asked for more than the size.
        limit = size if method == LZMA else size + 1
        while not decoder.eof and done < limit:
            data = getattr(decoder, "unconsumed_tail", b"")
            if not data and getattr(decoder, "needs_input", True) and at < end:
                data = storage.read(at, min(_PIECE, end - at))
                at += _PIECE
            piece = decoder.decompress(data, min(_PIECE, limit - done))
            if not piece and not data:
                break
            done += len(piece)
            yield piece
    except (OSError, EOFError, ValueError, getattr(module, "LZMAError", zlib.error)) as error:
        raise _Damage(f"it does not decompress ({error})") from None
