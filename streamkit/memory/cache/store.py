"""A file of numbered entries that many processes read without a lock.

Layout: a header, a table with a row for each slot, then the entries in the order they came.
Writers hold a lock that the caller provides. An entry exists once its length is in the table,
which is written last, so a writer that dies leaves nothing half-made.
"""

import itertools
import math
import mmap
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from streamkit.memory.budget.shared import SharedFile
from streamkit.util import files

ALIGN = 64
_GENERATION, _SIZE, _CLOSED, _COUNT, _BYTES_MADE, _NANOSECONDS, _HEADER = range(7)
_COLUMNS = 4
_WORTH_CUTTING = 4 << 20
_ZEROS = memoryview(bytes(ALIGN))

# From an entry's first bytes, its length and its tag, the sizes of its parts.
Cut = Callable[[bytearray, int, int], list[int]]


class Entry(NamedTuple):
    """Bytes to store, in parts, with a `tag` that means what the owner likes.

    A checked store gives it back only to a reader who knows its `edit`: the state of its source.
    """

    slot: int
    parts: Sequence[memoryview]
    tag: int = 0
    edit: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class InPlace(NamedTuple):
    """Entries in a store's own memory, read-only.

    Whatever is made from them counts only if the store still has this `generation` afterwards.
    """

    data: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    tags: np.ndarray
    generation: int


def words_for(slots: int) -> int:
    """The length of the header and table, padded so that entries start on a page."""
    page = mmap.ALLOCATIONGRANULARITY // 8
    return -(-(_HEADER + _COLUMNS * slots) // page) * page


class Store:
    """Entries in a `SharedFile`.

    With `checked`, each entry's *mark* is its checksum: after a crash a disk may hold the table
    without the data. Otherwise the marks are the owner's to use.
    """

    def __init__(self, file: SharedFile, slots: int, checked: bool = False) -> None:
        self.file = file
        self._checked = checked
        self._header = file.numbers[:_HEADER]
        self._table = file.numbers[_HEADER : _HEADER + _COLUMNS * slots].reshape(slots, _COLUMNS)
        self._lengths, self._offsets, self._tags, self.marks = self._table.T
        self._start = file.end
        self._data = file.data if len(file.data) else None

    @property
    def size(self) -> int:
        return int(self._header[_SIZE])

    @property
    def generation(self) -> int:
        """Changes before any entry is destroyed. What was read across a change is void."""
        return int(self._header[_GENERATION])

    @property
    def closed(self) -> bool:
        return bool(self._header[_CLOSED])

    @property
    def count(self) -> int:
        """How many entries make up `size`, with those that were forgotten."""
        return int(self._header[_COUNT])

    @property
    def cost(self) -> float:
        """The seconds that a byte took to make, or infinity if none was noted."""
        made = int(self._header[_BYTES_MADE])
        return int(self._header[_NANOSECONDS]) / 1e9 / made if made > 0 else math.inf

    def note_cost(self, size: int, seconds: float) -> None:
        """It needs no lock: an addition that is lost hardly moves the mean."""
        self._header[[_BYTES_MADE, _NANOSECONDS]] += size, int(1e9 * seconds)

    def has(self, slots: np.ndarray | slice | int) -> np.ndarray:
        return self._lengths[slots] > 0

    def are_tagged(self, slots: np.ndarray) -> bool:
        """Whether all are present, and none has the tag 0."""
        return np.count_nonzero(np.minimum(self._lengths[slots], self._tags[slots])) == len(slots)

    def get(self, slot: int, cut: Cut | None = None, edit: int = 0) -> Entry | None:
        """A private copy of an entry. `cut` chooses its parts, which are then freed one by one."""
        generation = self.generation
        length, offset, tag, mark = self._table[slot].tolist()
        if length <= 0 or offset < 0 or offset + length > self.size:
            return None
        sizes = [length]
        if cut and length > _WORTH_CUTTING:
            head = bytearray(4096)
            files.read_into(self.file.fd, memoryview(head), self._start + offset)
            sizes = cut(head, length, tag)
        entry, done = Entry(slot, [np.empty(size, np.uint8).data for size in sizes], tag, edit), 0
        for part in entry.parts:
            done += files.read_into(self.file.fd, part, self._start + offset + done)
        if generation != self.generation:
            return None
        if done < length or (self._checked and _checksum(entry) != mark):
            self._lengths[slot] = 0  # so that it can be stored again
            return None
        return entry

    def read_ahead(self, slots: np.ndarray) -> None:
        """Ask for these entries all at once, which a disk serves sooner than one by one."""
        if hasattr(os, "posix_fadvise"):
            for length, offset, _, _ in self._table[slots[self.has(slots)]].tolist():
                os.posix_fadvise(self.file.fd, self._start + offset, length, os.POSIX_FADV_WILLNEED)

    def forget(self, slots: np.ndarray) -> None:
        """Let these be stored again. Their bytes stay until the store is truncated."""
        self._lengths[slots] = 0

    def view(self, slots: np.ndarray) -> InPlace | None:
        """These entries where they lie, or None unless all are present."""
        if self._data is None:
            return None
        generation = self.generation
        lengths = self._lengths[slots]
        if np.count_nonzero(lengths) < len(slots):
            return None
        return InPlace(self._data, self._offsets[slots], lengths, self._tags[slots], generation)

    def put(self, entries: Sequence[Entry], room: int) -> list[Entry]:
        """Add what fits in `room` bytes, and return the rest."""
        if self.closed:
            return list(entries)
        if self._data is not None:
            room = min(room, len(self._data) - self.size)
        accepted, refused = {}, []
        for entry in entries:
            if self._holds(entry.slot):
                continue
            if (size := padded(entry.size)) > room:
                refused.append(entry)
            elif entry.slot not in accepted:
                accepted[entry.slot] = entry
                room -= size
        if accepted:
            self._append(list(accepted.values()))
        return refused

    def _holds(self, slot: int) -> bool:
        """A damaged table may list an entry that lies outside the store."""
        length, offset = int(self._lengths[slot]), int(self._offsets[slot])
        return length > 0 and offset >= 0 and offset + length <= self.size

    def _append(self, entries: list[Entry]) -> None:
        slots = [entry.slot for entry in entries]
        sizes = [entry.size for entry in entries]
        *offsets, end = itertools.accumulate(map(padded, sizes), initial=self.size)
        self._lengths[slots] = 0
        parts: list[memoryview] = []
        for entry, size in zip(entries, sizes, strict=True):
            parts += [*entry.parts, _ZEROS[: -size % ALIGN]]
        files.write_parts_at(self.file.fd, list(filter(len, parts)), self._start + offsets[0])
        self._header[_SIZE] = end
        self._header[_COUNT] += len(entries)
        self._offsets[slots] = offsets
        self._tags[slots] = [entry.tag for entry in entries]
        if self._checked:
            self.marks[slots] = list(map(_checksum, entries))
        self._lengths[slots] = sizes

    def truncate(self, size: int) -> None:
        """Drop the newest entries until `size` bytes remain, and give their memory back."""
        doomed = (self._lengths != 0) & (self._offsets + self._lengths > size)
        size = max(0, min(self.size, int(self._offsets[doomed].min(initial=max(size, 0)))))
        self._lengths[doomed] = 0
        self._header[_COUNT] = np.count_nonzero(self._lengths)
        self._header[_GENERATION] += 1
        self._header[_SIZE] = size = padded(size)
        self.file.cut_at(size)

    def close(self) -> None:
        """Empty the store for good, in every process that has it open."""
        self._header[_CLOSED] = 1
        self.truncate(0)


def padded(size: int) -> int:
    return size + -size % ALIGN


def _checksum(entry: Entry) -> int:
    total = xxhash.xxh3_64(b"%d %d" % (entry.slot, entry.tag), entry.edit % 2**64)
    for part in entry.parts:
        total.update(part)
    return total.intdigest() >> 1  # a mark is a signed word
