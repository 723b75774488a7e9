"""Sorting and searching `Names` by code point, in little memory."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streamkit.util.names import Names, encode

_BATCH = 1 << 12
_ROW = np.uint64(0xFFFFFFFF)
_DEEPEST = 1024


def sorted_rows(names: Names) -> np.ndarray:
    """The positions of the names in sorted order. Of equal names, only the last is kept."""
    order = np.arange(len(names), dtype=np.uint32)
    blob, done = names.blob, 0
    for rows in _batches(names, order, 0):
        starts = names.starts[rows]
        spans = zip(starts.tolist(), (starts + names.lengths[rows]).tolist(), strict=True)
        last = dict(zip([blob[a:b] for a, b in spans], rows.tolist(), strict=True))
        order[done : done + len(last)] = [last[name] for name in sorted(last)]
        done += len(last)
    return order[:done]


def find(names: Names, name: str) -> int:
    """The position of `name` among sorted names, or -1."""
    at = _bisect(names, name)
    return at if at < len(names) and names[at] == name else -1


def span(names: Names, folder: str) -> range:
    """The positions of everything below `folder` among sorted names."""
    if not folder:
        return range(len(names))
    return range(_bisect(names, folder + "/"), _bisect(names, folder + chr(ord("/") + 1)))


def spelling(names: Names, path: str) -> str:
    """`path` with its accents composed or not as they are in `names`: macOS takes them apart."""
    if path.isascii():
        return path
    spelt = [""]
    for part in path.split("/"):
        forms = dict.fromkeys([part, *(unicodedata.normalize(f, part) for f in ("NFC", "NFD"))])
        tries = [f"{above}/{form}" if above else form for above in spelt for form in forms]
        spelt = [name for name in tries if find(names, name) >= 0 or span(names, name)]
    return spelt[0] if spelt else path


def _bisect(names: Names, name: str) -> int:
    return bisect_left(range(len(names)), encode(name), key=names.raw)


def _batches(names: Names, rows: np.ndarray, depth: int) -> Iterator[np.ndarray]:
    """Split `rows`, whose names share `depth` bytes, into small groups that come in order."""
    if len(rows) <= _BATCH or depth >= min(_DEEPEST, int(names.lengths[rows].max())):
        yield rows
        return
    keys = _keys(names, rows, depth)
    keys.sort()
    rows[:] = keys  # keeps the low half
    # Between two cuts lie either a few rows or rows that share four more bytes.
    marks = keys[::_BATCH]
    firsts, lasts = keys.searchsorted(marks & ~_ROW), keys.searchsorted(marks | _ROW, "right")
    cuts = {len(rows), *firsts.tolist(), *lasts.tolist()}
    del keys, marks
    for start, end in pairwise(sorted(cuts)):
        yield from _batches(names, rows[start:end], depth + 4)


def _keys(names: Names, rows: np.ndarray, depth: int) -> np.ndarray:
    """Numbers that sort as the names do: four bytes of each from `depth` on, then its row."""
    blob, keys = np.frombuffer(names.blob, np.uint8), np.empty(len(rows), np.uint64)
    for at in range(0, len(rows), _BATCH):
        some = rows[at : at + _BATCH]
        starts, lengths = names.starts[some].astype(np.int64), names.lengths[some]
        key = some.astype(np.uint64)
        for i in range(4):
            byte = blob.take(starts + depth + i, mode="clip") * (lengths > depth + i)
            key |= byte.astype(np.uint64) << np.uint64(56 - 8 * i)
        keys[at : at + _BATCH] = key
    return keys
