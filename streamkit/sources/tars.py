"""Listing and reading a plain tar.

`tarfile` is several times slower, and takes a damaged header for the end of the archive.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO

from streamkit import progress
from streamkit.errors import SourceError
from streamkit.sources.index import Builder, Index
from streamkit.sources.reader import ArchiveReader
from streamkit.sources.storage import Storage, Window, damaged_archive, wrong_encoding

BLOCK = 512
RECORD = 20 * BLOCK

_LONGEST_RECORD = 1 << 24
_LONG_NAMES = {b"L": b"name", b"K": b"link"}
_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes
_NOT_FILES = b"3456ADEINV"  # the letters are GNU's and Solaris's notes about other members


class TarReader(ArchiveReader):
    def read(self, row: int) -> bytes:
        data = self.storage.read(*self._extent(row))
        self.storage.verify()  # tar has no checksum that would show a change
        return data

    def open(self, row: int) -> BinaryIO:
        return io.BufferedReader(Window(self.storage, *self._extent(row), self.describe(row)))

    def _extent(self, row: int) -> tuple[int, int]:
        return self.index.columns["offset"].item(row), self.index.columns["size"].item(row)


def is_header(block: bytes) -> bool:
    """Whether `block` is a member's header, going by its checksum."""
    if len(block) != BLOCK:
        return False
    rest = (block[:148] + block[156:]).replace(b"\0", b"")
    total, stated = sum(rest) + 8 * ord(" "), _number(block[148:156])
    # Some old programs summed signed bytes.
    return stated == total or 0 < stated == total - 256 * sum(byte > 127 for byte in rest)


def is_empty(head: bytes, size: int) -> bool:
    """Whether a file of `size` bytes that starts with `head` is a tar with no members."""
    return size in (2 * BLOCK, RECORD) and len(head) == size and not head.strip(b"\0")


def build(storage: Storage, encoding: str | None) -> Index:
    builder = Builder("offset", "size")

    def text(fields: dict[bytes, bytes], pax: bytes, plain: bytes) -> str:
        if fields.get(pax) and fields.get(b"hdrcharset") != b"BINARY":
            return fields[pax].decode("utf-8", "surrogateescape")
        raw = fields.get(pax) or fields[plain]
        try:
            return raw.decode(encoding) if encoding else raw.decode("utf-8", "surrogateescape")
        except UnicodeError:
            raise wrong_encoding(storage.location, raw, str(encoding)) from None

    for kind, fields, offset, size in _members(storage, builder.warnings):
        name = text(fields, b"path", b"name")
        if kind in b"12":
            builder.add_link(name, text(fields, b"linkpath", b"link"), hard=kind == b"1")
        elif kind not in _NOT_FILES and not name.endswith("/"):
            builder.add(name, offset, size)
    return builder.finish()


def _members(
    storage: Storage, warnings: list[str]
) -> Iterator[tuple[bytes, dict[bytes, bytes], int, int]]:
    """Each member's type, text fields, and the offset and size of its data."""
    location, at = storage.location, 0
    shared: dict[bytes, bytes] = {}
    pending: dict[bytes, bytes] = {}
    with progress.bar(f"Listing {location}", storage.size) as bar:
        while (block := storage.read(at, BLOCK)).strip(b"\0"):
            if not is_header(block):
                raise damaged_archive(location, f"there is no whole header at byte {at:,}")
            kind, size, start = block[156:157], _number(block[124:136]), at + BLOCK
            is_record = kind in b"LKxXg"
            if not is_record:
                fields, pending = {**_names(block), **shared, **pending}, {}
                if stated := fields.get(b"size"):
                    size = _decimal(stated)
                if kind in b"SM" or any(key.startswith(b"GNU.sparse.") for key in fields):
                    raise _unsupported(location, kind, fields)
                if kind in _WITHOUT_DATA:
                    size = 0
            if size < 0 or (is_record and size > _LONGEST_RECORD):
                raise damaged_archive(location, f"the header at byte {at:,} is garbled")
            if start + size > storage.size:
                raise damaged_archive(location, f"it ends inside {_shown(_names(block))}")
            if not is_record:
                yield kind, fields, start, size
            elif kind in _LONG_NAMES:
                pending[_LONG_NAMES[kind]] = _string(storage.read(start, size))
            else:
                records = _pax(storage.read(start, size), location)
                (shared if kind == b"g" else pending).update(records)
            step = BLOCK + size + -size % BLOCK
            at += step
            bar.update(step)
    if pending:
        raise damaged_archive(location, "its last member is missing")
    _check_end(storage, at, warnings)


def _check_end(storage: Storage, at: int, warnings: list[str]) -> None:
    """Look for signs that the listing stopped early."""
    rest = storage.read(at, 1 << 20)
    padding = (len(rest) - len(rest.lstrip(b"\0"))) // BLOCK * BLOCK
    ends_well = rest.endswith(bytes(2 * BLOCK))
    if len(rest) < BLOCK:
        warnings.append(
            "it has no end marker, so it may have been cut short. Check its size against the "
            "original's."
        )
    elif padding == BLOCK and rest[BLOCK : 2 * BLOCK].strip(b"\0"):
        raise damaged_archive(storage.location, f"the header at byte {at:,} is blank")
    # Ant pads the last record with stale headers, but a further tar would end in zeros.
    elif is_header(rest[padding : padding + BLOCK]) and (len(rest) > RECORD or ends_well):
        warnings.append(
            "more members follow its end marker, and were left out. If it is several tars joined "
            "together, extract it with `tar --ignore-zeros -xf` and open the folder."
        )


def _names(block: bytes) -> dict[bytes, bytes]:
    name = _string(block[:100])
    # GNU headers keep times where POSIX ones keep the start of a long name.
    if block[257:263] == b"ustar\0" and block[345]:
        name = _string(block[345 : 476 if block[508:] == b"tar\0" else 500]) + b"/" + name
    return {b"name": name, b"link": _string(block[157:257])}


def _pax(data: bytes, location: str) -> Iterator[tuple[bytes, bytes]]:
    """Parse records of the form ``"<length> <key>=<value>\\n"``."""
    at = 0
    while at < len(data) and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + _decimal(digits)
        key, equals, value = data[at + len(digits) + 1 : max(end, 0)].partition(b"=")
        if end <= at or end > len(data) or not equals or not value.endswith(b"\n"):
            raise damaged_archive(location, "an extended header is garbled")
        if key not in (b"name", b"link"):
            yield key, value[:-1]
        at = end


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _decimal(digits: bytes) -> int:
    return int(digits) if digits.isdigit() and len(digits) < 200 else -1


def _number(field: bytes) -> int:
    """An octal or base-256 field. Negative if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        return int(_string(field).strip() or b"0", 8)
    except ValueError:
        return -1


def _shown(fields: dict[bytes, bytes]) -> str:
    name = fields.get(b"GNU.sparse.name") or fields.get(b"path") or fields[b"name"]
    return repr(name.decode(errors="replace"))


def _unsupported(location: str, kind: bytes, fields: dict[bytes, bytes]) -> SourceError:
    what = "continued from another volume" if kind == b"M" else "stored as a sparse file"
    return SourceError(
        f"{location} holds {_shown(fields)} {what}, which is not supported. "
        "Extract it with `tar -xf` and open the folder."
    )
