"""Listing and reading a tar: plain, compressed, or holding one tar for each class."""

import importlib
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import numpy as np

from streamkit.errors import SourceError
from streamkit.sources import limits, saved
from streamkit.sources.fileset import ArchiveReader, join
from streamkit.sources.index import Index, IndexBuilder, left_out
from streamkit.sources.storage import (
    LocalFile,
    Slice,
    Storage,
    StorageFile,
    damaged_archive,
    wrong_encoding,
)
from streamkit.sources.tar_headers import (
    BLOCK,
    RECORD,
    Fields,
    Runs,
    is_empty,
    is_header,
    members,
    members_of_one,
    shown,
)
from streamkit.util import progress
from streamkit.util.files import buffered
from streamkit.util.names import encode

if TYPE_CHECKING:
    from tqdm import tqdm

_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x5d\0\0": "lzma"}
_COLUMNS = ("offset", "size", "sparse")

_NOT_FILES = b"346AEINV"  # the letters are GNU's and Solaris's notes about other members


class TarReader(ArchiveReader):
    def read(self, row: int) -> bytes:
        columns = self.index.columns
        size = columns["size"].item(row)
        if columns["sparse"].item(row):
            data = self.member(row).read(0, size)
        else:
            data = self.storage.read(columns["offset"].item(row), size)
        self.storage.verify()  # tar has no checksum that would show a change
        return data

    def open(self, row: int) -> BinaryIO:
        return buffered(StorageFile(self.member(row)))

    def member(self, row: int) -> Storage:
        offset, size = self._extent(row)
        if not self.index.columns["sparse"].item(row):
            return self._slice(row, self.storage, offset, size)
        # The index has no room for the map of holes, so it points at the headers.
        found = next(members(self.storage, offset), None)
        self.storage.verify()
        if found is None or found.runs is None:
            raise damaged_archive(self.describe(row), "its map of holes is missing")
        stored = self._slice(row, self.storage, found.offset, found.stored)
        return _Sparse(stored, found.runs, found.size)

    def _extent(self, row: int) -> tuple[int, int]:
        columns = self.index.columns
        count = BLOCK if columns["sparse"].item(row) else columns["size"].item(row)
        return columns["offset"].item(row), count


class _Sparse(Slice):
    """A file that is zeros except in `runs`, whose bytes lie end to end in `stored`."""

    def __init__(self, stored: Slice, runs: Runs, size: int) -> None:
        super().__init__(stored, 0, size, stored.location, stored.address, stored.identity())
        self._starts, lengths = np.array(runs, np.int64).reshape(-1, 2).T
        self._ends, self._stored = self._starts + lengths, lengths.cumsum() - lengths

    def read(self, offset: int, count: int) -> bytes:
        end, pieces = min(offset + count, self.size), []
        for i in range(self._ends.searchsorted(offset, "right"), self._starts.searchsorted(end)):
            first, last = max(self._starts.item(i), offset), min(self._ends.item(i), end)
            at = self._stored.item(i) + first - self._starts.item(i)
            pieces += [bytes(first - offset), self._outer.read(at, last - first)]
            offset = last
        return b"".join([*pieces, bytes(max(end - offset, 0))])

    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        return []


def build(storage: Storage, encoding: str | None, depth: int) -> Index:
    """The index of a plain tar that lies `depth` archives deep, counting itself."""
    return _flatten(storage, _list(storage, encoding), encoding, depth)


def _list(storage: Storage, encoding: str | None) -> Index:
    builder = IndexBuilder(storage.location, *_COLUMNS)

    def text(fields: Fields, key: bytes, plain: bytes) -> str:
        if fields.get(key) and fields.get(b"hdrcharset") != b"BINARY":
            return fields[key].decode("utf-8", "surrogateescape")
        raw = fields.get(key) or fields[plain]
        try:
            return raw.decode(encoding) if encoding else raw.decode("utf-8", "surrogateescape")
        except UnicodeError:
            raise wrong_encoding(storage.location, raw, str(encoding)) from None

    with progress.bar(f"Listing {storage.location}", storage.size) as bar:
        done = 0
        for kind, fields, first, offset, _, size, runs in members(storage):
            name = text(
                fields, b"GNU.sparse.name" if fields.get(b"GNU.sparse.name") else b"path", b"name"
            )
            if kind in b"12":
                builder.add_link(name, text(fields, b"linkpath", b"link"), hard=kind == b"1")
            elif kind in b"5D" or name.endswith("/"):
                builder.folders.append(name)
            elif kind not in _NOT_FILES:
                builder.add(name, offset if runs is None else first, size, runs is not None)
            bar.update(offset - done)
            done = offset
    return builder.finish()


def _flatten(storage: Storage, outer: Index, encoding: str | None, depth: int) -> Index:
    """`outer` with each inner tar listed as a folder, if it is mostly tars, as ImageNet's is."""
    named = [row for row, name in enumerate(outer.names) if name[-4:].lower() == ".tar"]
    if 2 * len(named) < len(outer.names) or not named:
        return outer
    builder = IndexBuilder(storage.location, *_COLUMNS)
    kept = np.ones(len(outer.names), bool)  # which of the outer files stay files
    inner_files = 0
    builder.warnings += outer.warnings
    builder.folders += outer.empty_folders
    for row in named:
        name = outer.names[row]
        start, size, sparse = (outer.columns[key].item(row) for key in _COLUMNS)
        member = Slice(storage, start, size, join(storage.location, name))
        if sparse or not is_header(member.read(0, BLOCK)):
            continue  # such as PyTorch's checkpoint.pth.tar
        limits.check_depth(member.location, depth + 1)
        inner = _list(member, encoding)
        offsets, *others = (inner.columns[key] for key in _COLUMNS)
        offsets = offsets.astype(np.uint64) + np.uint64(start)
        builder.include(encode(f"{name[:-4]}/"), inner.names, offsets, *others)
        builder.warnings += [
            f"{name}: {text}" for text in inner.warnings if len(builder.warnings) < 5
        ]
        kept[row] = False
        inner_files += len(inner.names)
    if (plain := [outer.names[row] for row in named if kept[row]]) and not kept.all():
        builder.warnings.append(left_out(plain, "the contents of files that are not plain tars"))
    builder.include(b"", outer.names.take(kept), *(outer.columns[key][kept] for key in _COLUMNS))
    index = builder.finish()
    if len(index.names) == inner_files + kept.sum():
        return index
    outer.warnings.append(
        "its inner tars are listed as files, because their names clash with the folders beside "
        "them. Open one by adding its name to the path."
    )
    return outer


def compression(head: bytes) -> str | None:
    """The standard module that decompresses a file that starts with `head`."""
    return next((module for mark, module in _MODULES.items() if head.startswith(mark)), None)


def unpacked(storage: Storage, module: str) -> LocalFile:
    """The plain tar inside `storage`, written now unless it has been before."""
    return saved.once(storage, "tar", lambda out: _write_tar(storage, module, out))


class _Unpacking(Slice):
    """The plain tar, written to `out` only as far as it is read. Reads may not go far back."""

    def __init__(self, packed: Storage, module: str, out: BinaryIO, bar: "tqdm[NoReturn]") -> None:
        super().__init__(packed, 0, 1 << 62, packed.location)
        self._pieces, self._out, self._bar = _pieces(packed, module), out, bar
        self._held, self._at, self._used = b"", 0, 0

    def read(self, offset: int, count: int) -> bytes:
        while self._at + len(self._held) < offset + count and (piece := self.more()):
            drop = min(max(offset - self._at, 0), len(self._held))
            self._held, self._at = self._held[drop:] + piece, self._at + drop
        if offset < self._at:  # a sparse member's headers are read twice
            self._out.flush()
            with open(self._out.name, "rb") as file:
                file.seek(offset)
                return file.read(count)
        return self._held[offset - self._at : offset - self._at + count]

    def more(self) -> bytes:
        piece, used = next(self._pieces, (b"", self._used))
        # The true size is known only at the end, but it is hardly less than the packed one.
        saved.require_room(self.location, self._out, len(piece) + self._outer.size - used)
        self._out.write(piece)
        self._bar.update(used - self._used)
        self._used = used
        return piece


def _write_tar(storage: Storage, module: str, out: BinaryIO) -> None:
    """Follow the headers on the way, so that a tar past a limit is refused before it is written."""
    location = storage.location
    with progress.bar(f"Unpacking {location}", storage.size) as bar:
        tar = _Unpacking(storage, module, out, bar)
        head = tar.read(0, RECORD + 1)
        if not is_header(head[:BLOCK]) and not is_empty(head, len(head)):
            raise SourceError(
                f"{location} is a compressed file, but not a compressed tar. "
                "Decompress it, or open the folder that holds it."
            )
        for count, member in enumerate(members_of_one(tar), 1):
            limits.check_members(location, count)
            limits.check_size(f"{shown(member.fields)} in {location}", member.stored)
        end = out.tell()
        while tar.more():  # the checksum comes last
            limits.check_size(f"What follows the end of {location}", out.tell() - end)


def _pieces(storage: Storage, module: str) -> Iterator[tuple[bytes, int]]:
    """Decompressed bytes, each piece with how much of `storage` has been used."""
    try:
        codec = importlib.import_module(module)
    except ImportError:
        raise SourceError(
            f"{storage.location} needs the {module} module, which this Python was built without. "
            "Extract it with `tar -xf` and open the folder."
        ) from None
    packed = buffered(StorageFile(storage), saved.PIECE)
    try:
        with codec.open(packed) as stream:
            while piece := stream.read(saved.PIECE):
                yield piece, packed.tell()
    except (OSError, EOFError, zlib.error, getattr(codec, "LZMAError", OSError)) as error:
        raise damaged_archive(storage.location, f"it does not decompress ({error})") from None
