"""Sorting and searching `Names` by code point, in little memory."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streamkit.sources.names import Names, encode

_BATCH = 1 << 14
_DEEPEST = 1024


def sorted_rows(names: Names) -> np.ndarray:
    """The positions of the names in sorted order. Of equal names, only the last is kept."""
    order = np.empty(len(names), np.min_scalar_type(len(names)))
    blob, done = names.blob, 0
    for rows in _batches(names, np.arange(len(names), dtype=order.dtype), 0):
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


def _bisect(names: Names, name: str) -> int:
    return bisect_left(range(len(names)), encode(name), key=names.raw)


def _batches(names: Names, rows: np.ndarray, depth: int) -> Iterator[np.ndarray]:
    """Split `rows`, whose names share `depth` bytes, into small groups that come in order."""
    if len(rows) <= _BATCH or depth >= min(_DEEPEST, int(names.lengths[rows].max())):
        yield rows
        return
    keys = _keys(names, rows, depth)
    rows[:] = rows[np.argsort(keys, kind="stable")]
    keys.sort()
    # Between two cuts lie either a few rows or rows with one key.
    marks = keys[::_BATCH]
    cuts = {len(rows), *keys.searchsorted(marks, "left"), *keys.searchsorted(marks, "right")}
    del keys, marks
    for start, end in pairwise(sorted(cuts)):
        yield from _batches(names, rows[start:end], depth + 8)


def _keys(names: Names, rows: np.ndarray, depth: int) -> np.ndarray:
    """Eight bytes of each name from `depth` on, padded with zeros, as a number."""
    blob, columns = np.frombuffer(names.blob, np.uint8), np.arange(depth, depth + 8)
    keys = np.empty(len(rows), np.uint64)
    for at in range(0, len(rows), _BATCH):
        some = rows[at : at + _BATCH]
        word = blob.take(names.starts[some, None].astype(np.int64) + columns, mode="clip")
        word *= columns < names.lengths[some, None]
        keys[at : at + _BATCH] = word.view(">u8")[:, 0]
    return keys
