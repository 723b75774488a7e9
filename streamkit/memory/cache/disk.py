"""The disk tier: stores under `home`, bounded together by the disk budget."""

import collections
import contextlib
import functools
import hashlib
import os
import re
import shutil
import time
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamkit import settings
from streamkit.memory.budget.shared import MappedFile, SharedFile
from streamkit.memory.cache.store import Cut, Entry, Store, padded, words_for
from streamkit.util import files

# Until reads have been timed, the disk is taken to be as fast as a copy and a checksum allow.
_LEAST_SECONDS = 50e-6
_MOST_BYTES_PER_SECOND = 1e9
_FEWEST_READS, _MOST_READS = 8, 32
# The slowest read of every so many is left out: its thread may only have been kept waiting.
_ONE_IN = 8
# A disk that was too slow is tried again after this many times as long as its last read took.
_PATIENCE = 30

DEFAULT_DISK = "25%"

# Part of every file's name, so files of another layout are never read, and age out.
_VERSION = 3
_NAME = re.compile(r"(?P<label>.*)\.(?P<slots>\d+)\.(?P<pid>\d+)\.[0-9a-f]{32}\.v(?P<version>\d+)")
# A Kaggle notebook sees the free space of its host, and is ended if it uses more than this.
_KAGGLE_ALLOWANCE = int(57.6 * 2**30)
# A full disk breaks far more than a cache.
_KEEP_FREE = 256 << 20
# How far below that others may take the free space, so that stores do not grow and shrink in turn.
_LEEWAY = 16 << 20
# Shrinking goes through a store's whole table, so it takes this share of the budget at least.
_STEPS = 64
# Each open store takes two descriptors.
_MOST_OPEN = 64
# With more stores than this, a count of them is trusted for this many seconds for each.
_MANY, _SECONDS_FOR_EACH = 256, 2e-4

_opened: "collections.deque[weakref.ref[DiskCache]]" = collections.deque()
_live: "weakref.WeakValueDictionary[int, DiskCache]" = weakref.WeakValueDictionary()
# When this process closed or dropped the dataset of each store.
_let_go: dict[Path, float] = {}
_is_network = functools.lru_cache(16)(lambda path: files.is_network(path))  # the panel keeps asking


class ReadTimes:
    """How long a store on disk takes to read, by the reads that this process has made."""

    def __init__(self) -> None:
        self._reads: collections.deque[tuple[float, int]] = collections.deque(maxlen=_MOST_READS)
        self._seconds_per_byte: float | None = None
        self._next_try = 0.0
        self._count = 0

    def add(self, seconds: float, size: int) -> None:
        self._next_try = time.monotonic() + _PATIENCE * seconds
        self._reads.append((seconds, size))
        self._count += 1
        if self._count % _FEWEST_READS == 0:  # sorting takes as long as a small read
            count = len(self._reads)
            times, sizes = zip(*sorted(self._reads)[: count - count // _ONE_IN], strict=True)
            self._seconds_per_byte = sum(times) / sum(sizes)

    def seconds_for(self, size: int) -> float:
        if self._seconds_per_byte is None:
            return _LEAST_SECONDS + size / _MOST_BYTES_PER_SECOND
        return size * self._seconds_per_byte

    def is_worth_trying(self, seconds_per_byte: float) -> bool:
        """Whether to read what could be made again in this time."""
        is_slower = (self._seconds_per_byte or 0) > seconds_per_byte
        return not is_slower or time.monotonic() >= self._next_try


class CacheFile(NamedTuple):
    path: Path
    label: str
    size: int
    used: float


@dataclass
class _Count:
    """The bytes of all stores in a folder, with what this process has added since."""

    size: int
    good_until: float

    @classmethod
    def of(cls, root: Path, found: Sequence[CacheFile]) -> "_Count":
        seconds = len(found) * _SECONDS_FOR_EACH if len(found) > _MANY else 0
        count = _counts[root] = cls(sum(file.size for file in found), time.monotonic() + seconds)
        return count

    @classmethod
    def recent(cls, root: Path) -> "_Count | None":
        count = _counts.get(root)
        return count if count and time.monotonic() < count.good_until else None


_counts: dict[Path, _Count] = {}


def folder() -> Path | None:
    """Where the stores live, or None if there is no private, local place for them."""
    path = settings.scratch("cache")
    return None if path is None or _is_network(path) else path


def budget() -> int:
    """The disk budget. A percentage is of the space that is free or already ours."""
    if (root := folder()) is None:
        return 0
    count = _Count.recent(root) or _Count.of(root, listing(root))
    space = shutil.disk_usage(root).free + count.size
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):
        space = min(space, _KAGGLE_ALLOWANCE)
    return settings.size("disk", space, DEFAULT_DISK)


def used(root: Path | None) -> int:
    return sum(file.size for file in listing(root))


def listing(root: Path | None) -> list[CacheFile]:
    """The stores in `root`, least recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for item in os.scandir(root) if root else ():
            if match := _NAME.fullmatch(item.name):
                status = item.stat(follow_symlinks=False)
                found.append(CacheFile(Path(item), match["label"], status.st_size, status.st_mtime))
    return sorted(found, key=lambda file: file.used)


def trim(size: int) -> None:
    """Shrink the disk tier to `size` bytes, oldest store first."""
    if root := folder():
        _take_off(root, used(root) - size)


def give_way(place: Path, short: int) -> None:
    """Free `short` bytes on the disk of `place`, if the disk tier is there and has so many."""
    root = folder()
    if root and root.stat().st_dev == place.stat().st_dev and used(root) >= short:
        _take_off(root, short + _LEEWAY)


def keep_free(root: Path) -> int:
    """What the stores in `root` may still take of their disk. They shrink if it is filling."""
    try:
        spare = shutil.disk_usage(root).free - _KEEP_FREE
    except OSError:
        return 0
    if spare < -_LEEWAY:
        _take_off(root, -spare)
        return 0
    return spare


def _take_off(root: Path, excess: int) -> None:
    with contextlib.suppress(OSError), files.locked(root / "lock"):
        for file in listing(root):
            if excess > 0:
                _shrink(file.path, excess)
                excess -= file.size
        _counts.pop(root, None)


class DiskCache:
    """One store on disk, made when it is first written. A failing disk only makes it miss.

    With an `owner` (a process id) it is temporary, and is deleted once that process has gone.
    """

    def __init__(self, key: str, slots: int, label: str, owner: int = 0) -> None:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
        label = re.sub(r"[^A-Za-z0-9_-]+", "_", label)[-40:]
        root = folder()
        self.path = root / f"{label}.{slots}.{owner}.{digest}.v{_VERSION}" if root else None
        self._slots = slots
        self._born = time.time()
        self._touched = 0.0
        self.reads = ReadTimes()
        self._store: Store | None = None
        _live[id(self)] = self

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_store": None}

    def has(self, slots: np.ndarray | int) -> np.ndarray | bool:
        store = self._open()
        return store.has(slots) if store else False

    def exists(self) -> bool:
        return self._open() is not None

    def get(self, slot: int, cut: Cut | None, edit: int = 0) -> Entry | None:
        if (store := self._open()) is None:
            return None
        try:
            if time.time() - self._touched > 5:
                self._touched = time.time()
                os.utime(str(self.path))
            start = time.perf_counter()
            entry = store.get(slot, cut, edit)
        except OSError:
            return None
        if entry is not None:
            self.reads.add(time.perf_counter() - start, entry.size)
        return entry

    def read_ahead(self, slots: np.ndarray) -> None:
        if store := self._open():
            with contextlib.suppress(OSError):
                store.read_ahead(slots)

    def is_worth_reading(self) -> bool:
        """False while reading has been slower than making the entries was."""
        store = self._store
        return store is None or self.reads.is_worth_trying(store.cost)

    def note_cost(self, entries: Sequence[Entry], seconds: float) -> None:
        """Record, for later processes too, that each took `seconds` to make, if it is stored."""
        if store := self._store:
            sizes = [entry.size for entry in entries if store.has(entry.slot)]
            store.note_cost(sum(sizes), seconds * len(sizes))

    def put(self, entries: Sequence[Entry], limit: int, idle: Collection[Path | None] = ()) -> bool:
        """Store what fits under `limit` bytes for the whole tier. Says whether all of it did.

        The `idle` stores give way, although this process still has them.
        """
        if self.path is None or not limit:
            return False
        spare = keep_free(self.path.parent)
        with contextlib.suppress(OSError), files.locked(self.path.parent / "lock"):
            table = 0 if self._open() else words_for(self._slots) * 8
            wanted = table + sum(padded(entry.size) for entry in entries)
            room = self._make_room(wanted, limit, spare, idle) - table
            if table and room >= min(entry.size for entry in entries):
                # Real zeros: writing to a mapped hole on a full disk would kill the process.
                with files.atomic_write(self.path) as file:
                    os.chmod(file.name, 0o600)
                    file.write(bytes(table))
            if store := self._open():
                return not store.put(entries, room)
        return False

    def forget(self, slots: np.ndarray) -> None:
        if store := self._open():
            store.forget(slots)

    def close(self) -> None:
        """Let go of the file until it is next needed. A thread that is reading it can finish."""
        self._store = None

    def let_go(self) -> None:
        """Close the store, and let any other have its room until it is used again."""
        self.close()
        if self.path:
            _let_go[self.path] = time.time()

    def remove(self) -> None:
        """Delete the store. It takes no lock, because finalizers call it."""
        if self.path:
            _shrink(self.path, None)

    def _open(self) -> Store | None:
        store = self._store
        if (store is None or store.closed) and self.path is not None:
            store = self._store = _open_store(self.path, self._slots)
            if store is not None:
                _let_go.pop(self.path, None)
                _opened.append(weakref.ref(self))
                if len(_opened) > _MOST_OPEN and (oldest := _opened.popleft()()):
                    oldest.close()
        return store

    def _make_room(self, wanted: int, limit: int, spare: int, idle: Collection[Path | None]) -> int:
        """The room under `limit` and in the `spare` bytes of the disk, once others gave way."""
        assert self.path is not None
        root = self.path.parent
        count = _Count.recent(root)
        found = [] if count else listing(root)
        count = count or _Count.of(root, found)
        limit = min(limit, count.size + spare)
        if self._take_from(found, count.size + wanted - limit, limit // _STEPS, idle):
            count = _Count.of(root, listing(root))
        room = limit - count.size
        count.size += max(0, min(wanted, room))
        return room

    def _take_from(
        self, found: Sequence[CacheFile], short: int, least: int, idle: Collection[Path | None]
    ) -> bool:
        """Delete stale stores, then shrink `idle` ones, for `short` bytes. Says if any changed."""
        live = {cache.path for ref in _live.valuerefs() if (cache := ref())}
        others, has_changed = [file for file in found if file.path != self.path], False
        for file in others:
            is_old = file.used < self._born and file.path not in live
            is_stale = is_old or file.used <= _let_go.get(file.path, 0)
            if (short > 0 and is_stale) or _is_abandoned(file.path):
                _shrink(file.path, None)
                short, has_changed = short - file.size, True
        for file in others:
            if short > 0 and file.path in idle and file.path.exists():
                _shrink(file.path, max(short, least))
                short, has_changed = short - file.size, True
        return has_changed


def _open_store(path: Path, slots: int) -> Store | None:
    try:
        fd = os.open(path, os.O_RDWR | files.BINARY | getattr(os, "O_NOFOLLOW", 0))
    except OSError:
        return None
    status, words = os.fstat(fd), words_for(slots)
    # Entries may be pickles, so a file that another user could have written is never read.
    if not settings.is_private(status) or status.st_size < 8 * words:
        os.close(fd)
        return None
    store = Store(SharedFile(MappedFile(fd, 8 * words, str(path)), words), slots, checked=True)
    return None if store.closed else store


def _is_abandoned(path: Path) -> bool:
    match = _NAME.fullmatch(path.name)
    owner = int(match["pid"]) if match else 0
    return owner not in (0, os.getpid()) and not files.is_running(owner)


def _shrink(path: Path, excess: int | None) -> None:
    """Take `excess` bytes off a store, or delete it. Processes that have it open notice."""
    match = _NAME.fullmatch(path.name)
    with contextlib.suppress(OSError):
        if match and int(match["version"]) == _VERSION:
            store = _open_store(path, int(match["slots"]))
            if store and excess is not None and excess < store.size:
                before = path.stat()
                store.truncate(store.size - excess)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # this was no use
                return
            if store:
                store.close()
            del store  # Windows does not delete an open file
        path.unlink()
