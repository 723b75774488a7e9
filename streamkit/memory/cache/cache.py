"""A cache of numbered entries: RAM under the budget first, then disk.

It fills until the budget is reached and keeps what it has. Under a fresh shuffle each epoch that
hits as often as the cached share, which LRU does not.
"""

import contextlib
import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamkit.memory.budget import pressure, registry, system
from streamkit.memory.budget.ledger import CACHE, SPARE_ROW, Ledger, join, ledger
from streamkit.memory.budget.shared import Handle, SharedFile
from streamkit.memory.cache import disk
from streamkit.memory.cache.saving import IdleSaver
from streamkit.memory.cache.store import Cut, Entry, Store, words_for
from streamkit.util.concurrency.forking import finalize_here
from streamkit.util.concurrency.interrupts import shielded

# What a cache must save a restarted process, beyond reading it, to be copied to disk when idle.
_LEAST_SECONDS_SAVED = 0.05

# Shrinking goes through a cache's whole table, so it takes this share of the budget at least.
_STEPS = 64

_live = registry.WeakRoll["Cache"]()


class CacheCap(NamedTuple):
    """A limit on the RAM of all the caches that carry the same `group` number."""

    size: int
    group: int


class CacheSpec(NamedTuple):
    """What a cache holds. Equal specs mean equal entries, and share one cache."""

    key: str
    slots: int
    label: str
    cap: CacheCap | None = None
    # Whether `key` stands for the content in another process too, so disk entries can be kept.
    lasting: bool = True
    # Whether to write entries to disk even when they fit in RAM.
    write_through: bool = False


class Cache:
    """Use `open_cache` to get one. It can be pickled for a worker, which then shares it."""

    kind = CACHE

    def __init__(
        self,
        spec: CacheSpec,
        book: Ledger,
        row: int,
        file: SharedFile,
        spill: disk.DiskCache,
    ) -> None:
        self.spec, self.disk = spec, spill
        self._ledger, self._row = book, row
        self.ram = Store(file, spec.slots)
        self.samples = spec.slots  # how many entries a pass asks for
        self.is_full = False  # whether the last `put` left an entry out
        self._saved: object = None
        self._last_room = 0  # as of `has_disk`, for it takes too long to work out for each read
        _live.add(self)
        registry.holders.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        handles = self._ledger.file.handle, self.ram.file.handle
        return _rejoin, (self.spec, self._row, *handles, self.disk)

    @property
    def held(self) -> int:
        return self.ram.size

    @property
    def last_used(self) -> int:
        return int(self._ledger.used[self._row])

    def touch(self, samples: int) -> None:
        """Record that samples were asked for, so that this cache does not count as idle."""
        self._ledger.touch(self._row, samples)

    def has(self, slots: np.ndarray) -> np.ndarray:
        return self.ram.has(slots) | self.disk.has(slots)

    @property
    def ram_capacity(self) -> int:
        """What it could hold in RAM if it were the only cache."""
        cap = self.spec.cap
        return min(self._ledger.allowed, cap.size) if cap else self._ledger.allowed

    @property
    def capacity(self) -> int:
        """What it could hold in RAM and on disk if it were the only cache."""
        return self.ram_capacity + self._ledger.disk_budget

    def mean_entry_size(self) -> int:
        """Of the entries in RAM, or 0."""
        return self.ram.size // max(1, self.ram.count)

    def has_disk(self) -> bool:
        """Whether anything was spilled. It asks the system, so ask once for a batch."""
        if is_there := bool(self._ledger.disk_budget) and self.disk.exists():
            self._last_room = self.room()
        return is_there

    def is_disk_worth_reading(self) -> bool:
        """Whether that beats making entries again. Those that the user named are always read."""
        return self.spec.write_through or self.disk.is_worth_reading()

    def get(self, slot: int, on_disk: bool, cut: Cut | None = None) -> Entry | None:
        """A private copy of an entry. `on_disk` is from `has_disk`."""
        found = self.ram.get(slot, cut)
        if found is None and on_disk:
            found = self.disk.get(slot, cut, self.ram.marks.item(slot))
            if found is not None and self._last_room >= found.size:
                self._put_in_ram([found])
                self._last_room = self.room()
        return found

    def read_ahead(self, slots: np.ndarray) -> None:
        """Have the system start reading those of these entries that are only on disk."""
        self.disk.read_ahead(slots[~self.ram.has(slots)])

    def wants(self, slot: int, size: int, count: int) -> bool:
        """Whether an entry is missing, and `count` entries of about this size might fit in RAM."""
        fits = count * size <= 2 * self._ledger.allowed and self.room() > 0
        return fits and not self.ram.has(slot)

    def put(self, entries: Sequence[Entry], seconds: float) -> None:
        """Keep entries, each of which took `seconds` to make, wherever there is room."""
        refused = self._put_in_ram(entries)
        self._ledger.spent[self._row] += int(1e6 * seconds * (len(entries) - len(refused)))
        # Of data that outgrows the budget, prefetch may yet evict what is in RAM. User code is
        # taken to be too slow to run again.
        at_risk = not self.spec.lasting and entries[0].size * self.samples > self._ledger.allowed
        spilled = entries
        if not self.spec.write_through:
            candidates = entries if at_risk else refused
            spilled = [one for one in candidates if self.disk.reads.seconds_for(one.size) < seconds]
        idle = [other.disk.path for other in self._idle_caches()] if spilled else []
        is_on_disk = self._put_on_disk(spilled, idle)
        self.is_full = bool(refused) and not is_on_disk
        self.disk.note_cost(entries, seconds)

    def forget_edited(self, slots: np.ndarray, edits: np.ndarray) -> None:
        """`edits` has a number for each slot, which changes with what its entry is made from."""
        if (edited := edits != self.ram.marks[slots]).any():
            self.disk.forget(slots[edited])
            self.ram.forget(slots[edited])
            self.ram.marks[slots] = edits

    def wants_saving(self) -> bool:
        return bool(self.ram.size) and self._state() != self._saved and self._is_worth_saving()

    def save(self, size: int) -> bool:
        """Copy about `size` bytes from RAM to disk. Says whether there is more to copy."""
        state = self._state()
        everything = np.arange(self.spec.slots)
        unsaved = np.flatnonzero(self.ram.has(everything) & ~np.array(self.disk.has(everything)))
        some = unsaved[: 1 + size // max(1, self.mean_entry_size())].tolist()
        entries = [entry for slot in some if (entry := self.ram.get(slot))]
        all_fitted = self._put_on_disk(entries)
        self.disk.note_cost(entries, self._seconds_spent() / max(1, self.ram.count))
        if all_fitted and len(some) < len(unsaved):
            return True
        self._saved = state  # or the disk is full: either way, until something changes
        return False

    def _state(self) -> tuple[int, int, int]:
        return self.ram.generation, self.ram.size, self._ledger.disk_budget

    def _is_worth_saving(self) -> bool:
        if not (self.spec.lasting and self._ledger.disk_budget):
            return False
        if self.mean_entry_size() * self.samples > max(self.ram_capacity, self._ledger.disk_budget):
            return False  # copies would take the disk's room from entries that RAM has refused
        saved = self._seconds_spent() - self.disk.reads.seconds_for(self.ram.size)
        return saved > _LEAST_SECONDS_SAVED

    def _seconds_spent(self) -> float:
        return int(self._ledger.spent[self._row]) / 1e6

    def release(self) -> None:
        self.shrink(0)

    def clear(self) -> None:
        """Forget every entry, on disk too."""
        self.release()
        self.disk.remove()

    def close(self) -> None:
        if self.spec.lasting:
            self.release()
        else:  # nothing vouches for what it has on disk
            self.clear()
        self.disk.let_go()

    def shrink(self, size: int) -> None:
        self._ledger.run_locked(functools.partial(self._truncate, size))

    def _truncate(self, size: int) -> None:
        self.ram.truncate(size)
        self.is_full = False
        self._account()

    def _put_in_ram(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        sizes = [entry.size for entry in entries]
        if self.room() < sum(sizes):
            self._take_from_idle_caches(sum(sizes))
        if self.room() < min(sizes):
            return entries
        with self._ledger.locked():
            try:
                with contextlib.suppress(OSError):  # no RAM, or no disk behind the fallback file
                    return self.ram.put(entries, self.room())
                return entries
            finally:
                self._account()

    def _put_on_disk(self, entries: Sequence[Entry], idle: Collection[Path | None] = ()) -> bool:
        """Whether there were some, and all fitted."""
        marked = [one._replace(edit=self.ram.marks.item(one.slot)) for one in entries]
        return bool(marked) and self.disk.put(marked, self._ledger.disk_budget, idle)

    def _account(self) -> None:
        if not self.ram.closed:
            self._ledger.held[self._row] = self.ram.size

    def room(self) -> int:
        if self._row == SPARE_ROW:
            return 0
        book, cap = self._ledger, self.spec.cap
        if cap is None:
            return book.room()
        return min(book.room(), cap.size - int(book.held[book.group == cap.group].sum()))

    def _take_from_idle_caches(self, size: int) -> None:
        book = self._ledger
        if book.room() > self.room():  # our own cap is what is full
            return
        for other in self._idle_caches():
            if other.ram.size and book.room() < size:
                other.shrink(other.held - max(size - book.room(), book.allowed // _STEPS))

    def _idle_caches(self) -> list["Cache"]:
        """Those unused since this one was made, or for over a pass of either, oldest first.

        Training and validation sets take turns within that time, so they do not evict each other.
        """
        book, row = self._ledger, self._row
        return [
            other
            for other in sorted(_live, key=lambda cache: cache.last_used)
            if other is not self
            and (
                other.ram.closed  # a worker's copy of one that its parent has dropped
                or other.last_used <= book.born[row]
                or book.clock - other.last_used > max(self.samples, other.samples) * 1.25
            )
        ]


@shielded()
def open_cache(spec: CacheSpec) -> Cache:
    """The live cache with this spec, or a new one. It is freed with its last user."""
    spill = disk.DiskCache(spec.key, spec.slots, spec.label, 0 if spec.lasting else os.getpid())
    for cache in _live:
        # A worker finds its parent's, whose temporary file is named after that process.
        is_at_home = cache.disk.path == spill.path or not spec.lasting
        if cache.spec == spec and is_at_home and not cache.ram.closed:
            return cache
    book = ledger()
    book.read_settings(disk.budget)
    row = book.claim(CACHE, spec.cap.group if spec.cap else 0)
    file = SharedFile.carve(words_for(spec.slots), capacity=system.ram().limit)
    cache = Cache(spec, book, row, file, spill)
    finalize_here(cache, functools.partial(_discard, book, row, cache.ram, spill, spec.lasting))
    _saver().start()
    pressure.watch()
    return cache


@functools.cache
def _saver() -> IdleSaver:
    """Made after the first cache's finalizer, so that at exit it runs before that does."""
    return IdleSaver(lambda: list(_live))


@shielded()
def _discard(book: Ledger, row: int, ram: Store, spill: disk.DiskCache, lasting: bool) -> None:
    ram.close()  # for the workers too
    book.free_own(row)
    if lasting:
        spill.let_go()
    else:
        spill.remove()


def _rejoin(
    spec: CacheSpec, row: int, book_at: Handle, ram_at: Handle, spill: disk.DiskCache
) -> Cache:
    for cache in _live:
        if cache.ram.file.handle.identity == ram_at.identity:
            return cache
    file = SharedFile.attach(ram_at)
    if file is None or Store(file, spec.slots).closed or (book := join(book_at)) is None:
        return open_cache(spec)
    return Cache(spec, book, row, file, spill)
