"""Listing a zip from its central directory, a chunk at a time."""

import re
import stat
import struct
import zlib
from collections.abc import Iterator
from itertools import compress

import numpy as np

from streamkit import progress
from streamkit.errors import SampleError, SourceError
from streamkit.sources import zips
from streamkit.sources.index import Builder, Index, tidy
from streamkit.sources.names import decode, encode
from streamkit.sources.storage import Storage, damaged_archive, wrong_encoding

_CHUNK = 1 << 19  # more than the longest possible entry
_WIDE = 0xFFFFFFFF  # stands for a number that is in the ZIP64 field
_END = struct.Struct("<4xH4xHIIH")
_END64 = struct.Struct("<16xI12xQQQ")
_LENGTHS = struct.Struct("<28xHHH")
_ENTRY = np.dtype(
    {
        "names": ["mark", "system", "flags", "method", "crc", "packed", "size", "mode", "offset"],
        "formats": ["<u4", "u1", "<u2", "<u2", "<u4", "<u4", "<u4", "<u2", "<u4"],
        "offsets": [0, 5, 8, 10, 16, 20, 24, 40, 42],
    }
)
_COLUMNS = ("size", "packed", "offset", "crc", "method")
_UNICODE_FIELD = re.compile(
    rb"\x75\x70..\x01", re.DOTALL
)  # a quick test, which may match by chance
_UNIX = 3
_LONGEST_LINK = 4096
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_REPACK = "Extract it, with 7-Zip for example, and open the folder."


def find_end(storage: Storage) -> int:
    """The offset of the record that ends a zip, or -1."""
    start = max(storage.size - (1 << 17), 0)
    tail = storage.read(start, storage.size - start)
    at = len(tail)
    while (at := tail.rfind(b"PK\x05\x06", 0, at)) >= 0:
        if at + _END.size > len(tail):
            continue
        # The four bytes may be chance, or part of a comment.
        disk, _, size, offset, comment = _END.unpack_from(tail, at)
        end = start + at
        if (
            (end >= 20 and storage.read(end - 20, 4) == b"PK\x06\x07")
            or (0 < size <= end and storage.read(end - size, 4) == b"PK\x01\x02")
            or (disk and end + _END.size + comment == storage.size)
            or end == size == offset == 0
        ):
            return end
    return -1


def build(storage: Storage, encoding: str | None) -> Index:
    start, size, count, shift = _directory(storage)
    builder, seen = Builder(*_COLUMNS), 0
    for chunk, starts, names in _chunks(storage, start, size):
        seen += len(starts)
        _add(builder, storage, chunk, starts, names, encoding, shift, start)
    # Writers without ZIP64 let the count wrap round, or stop it at its largest value.
    if (seen - count) % 0x10000 and not seen > count == 0xFFFF:
        raise damaged_archive(storage.location, f"it lists {seen:,} of its {count:,} entries")
    return builder.finish()


def split_error(location: str) -> SourceError:
    return SourceError(
        f"{location} is one part of a split zip, which is not supported. "
        "Join the parts with `zip -s 0 data.zip --out whole.zip` and open the result."
    )


def _directory(storage: Storage) -> tuple[int, int, int, int]:
    """Its offset, size and count of entries, and the number of bytes that precede the zip."""
    location, end = storage.location, find_end(storage)
    if end < 0:
        raise damaged_archive(location, "the list of files at the end of the zip is missing")
    disk, count, size, offset, _ = _END.unpack(storage.read(end, _END.size))
    if end >= 76 and (locator := storage.read(end - 20, 16)).startswith(b"PK\x06\x07"):
        # The stated offset is wrong if bytes were put in front of the zip.
        for at in (end - 76, min(int.from_bytes(locator[8:], "little"), end - 76)):
            if (record := storage.read(at, _END64.size)).startswith(b"PK\x06\x06"):
                end, (disk, count, size, offset) = at, _END64.unpack(record)
                break
        else:
            raise damaged_archive(location, "its ZIP64 record is missing")
    elif end - size - offset > _WIDE:
        raise SourceError(
            f"{location} is over 4 GB but has no ZIP64 records, as macOS sometimes writes, and "
            "that is not supported. Extract it with `ditto -x -k` on a Mac and open the folder."
        )
    if disk:
        raise split_error(location)
    shift = end - size - offset
    # A zip that was cut short can end with a whole zip that it stores.
    if shift < 0 or (shift and storage.read(0, 4) == zips.MARK):
        raise damaged_archive(location, "its list of files is not where it should be")
    return end - size, size, count, shift


def _chunks(storage: Storage, at: int, size: int) -> Iterator[tuple[bytes, list[int], list[bytes]]]:
    """Runs of whole entries: the bytes, where each entry starts, and its undecoded name."""
    end, lengths = at + size, _LENGTHS.unpack_from
    with progress.bar(f"Listing {storage.location}", size, show=size > _CHUNK) as bar:
        while at < end:
            chunk = storage.read(at, min(_CHUNK, end - at))
            starts, names, start, limit = [], [], 0, len(chunk)
            while (name := start + 46) <= limit:
                length, extra, comment = lengths(chunk, start)
                if (after := name + length + extra + comment) > limit:
                    break
                starts.append(start)
                names.append(chunk[name : name + length])
                start = after
            if not starts:
                raise damaged_archive(storage.location, "its list of files is cut short")
            yield chunk, starts, names
            at += start
            bar.update(start)


def _add(
    builder: Builder,
    storage: Storage,
    chunk: bytes,
    starts: list[int],
    names: list[bytes],
    encoding: str | None,
    shift: int,
    data_end: int,
) -> None:
    """Check a run of entries and add its files. Only unusual entries are handled one by one."""
    location = storage.location
    headers = np.lib.stride_tricks.sliding_window_view(np.frombuffer(chunk, np.uint8), 46)
    entries = headers[starts].view(_ENTRY)[:, 0]
    if (entries["mark"] != 0x02014B50).any():
        raise damaged_archive(location, "its list of files is garbled")
    table = np.stack([entries[key] for key in _COLUMNS], axis=1).astype(np.uint64)
    for i in np.flatnonzero((table[:, :3] == _WIDE).any(axis=1)).tolist():
        field = _extra(chunk, starts[i], 0x0001)
        wide = [column for column, value in enumerate(table[i, :3].tolist()) if value == _WIDE]
        if len(field) < 8 * len(wide):
            raise damaged_archive(location, "an entry lacks its ZIP64 sizes")
        for column, value in zip(wide, struct.unpack_from(f"<{len(wide)}Q", field), strict=True):
            table[i, column] = value
    if table.max() >> np.uint64(62) or int((table[:, 1] + table[:, 2]).max()) + shift > data_end:
        raise damaged_archive(location, "it lists files that lie beyond its end")
    table[:, 2] += np.uint64(shift)

    joined = b"".join(names)
    if not joined.isascii() or b"\\" in joined or _UNICODE_FIELD.search(chunk) or encoding:
        for i, (raw, flags) in enumerate(zip(names, entries["flags"].tolist(), strict=True)):
            field = _extra(chunk, starts[i], 0x7075)
            names[i] = _name(raw, flags, field, encoding, location, builder.warnings)

    kind = np.where(entries["system"] == _UNIX, entries["mode"] & 0o170000, 0)
    keep = np.array([not name.endswith(b"/") for name in names])
    keep &= (kind != stat.S_IFDIR) | (table[:, 0] > 0)
    locked = entries["flags"] & 0x41 != 0
    for i in np.flatnonzero(keep & (locked | ~np.isin(entries["method"], zips.METHODS))).tolist():
        if tidy(names[i]):
            raise _unsupported(location, decode(names[i]), locked[i], int(entries["method"][i]))

    # Links split the run, so that of two entries with one name the later still wins.
    done, linked = 0, keep & (kind == stat.S_IFLNK) & (table[:, 0] <= _LONGEST_LINK)
    for i in [*np.flatnonzero(linked).tolist(), len(names)]:
        wanted = keep[done:i]
        builder.extend(list(compress(names[done:i], wanted.tolist())), table[done:i][wanted])
        if i < len(names) and tidy(names[i]):
            builder.add_link(decode(names[i]), _link_target(storage, table[i].tolist()))
        done = i + 1


def _extra(chunk: bytes, start: int, wanted: int) -> bytes:
    """One of an entry's extra fields, or nothing."""
    length, extra, _ = _LENGTHS.unpack_from(chunk, start)
    at = start + 46 + length
    end = at + extra
    while at + 4 <= end:
        kind, size = struct.unpack_from("<HH", chunk, at)
        at += 4 + size
        if kind == wanted and at <= end:
            return chunk[at - size : at]
    return b""


def _name(
    raw: bytes, flags: int, field: bytes, encoding: str | None, location: str, warnings: list[str]
) -> bytes:
    """A name in UTF-8. Backslashes go last: in Shift-JIS one can be half of a character."""
    if field[:1] == b"\x01" and field[5:] and field[1:5] == zlib.crc32(raw).to_bytes(4, "little"):
        raw, flags = field[5:], 0x800
    for codec in ["utf-8"] * bool(flags & 0x800) + [encoding or "utf-8"]:
        try:
            return encode(raw.decode(codec).replace("\\", "/"))
        except UnicodeError:
            continue
    if encoding:
        raise wrong_encoding(location, raw, encoding)
    name = raw.decode("cp437")
    if not warnings:
        warnings.append(
            f"its names are not UTF-8 and were read as cp437, giving {name!r}. If that looks "
            "wrong, pass encoding= to sk.open: 'gbk', 'cp932', 'cp949' or 'cp866', for example."
        )
    return encode(name if "/" in name else name.replace("\\", "/"))


def _link_target(storage: Storage, row: list[int]) -> str:
    try:
        target = zips.extract(storage, lambda: storage.location, *row)
    except SampleError:
        raise damaged_archive(storage.location, "a link in it cannot be read") from None
    return target.decode("utf-8", "surrogateescape")


def _unsupported(location: str, name: str, locked: bool, method: int) -> SourceError:
    if locked:
        return SourceError(f"{location} is encrypted ({name!r} needs a password). {_REPACK}")
    called = _OTHER_METHODS.get(method, f"method {method}")
    return SourceError(
        f"{location} compresses {name!r} with {called}, which is not supported. {_REPACK}"
    )
