"""Memory that worker processes share, however they were started.

A *slab* is a huge, sparse file in RAM. Caches are stretches of it, and so need no descriptors.
"""

import contextlib
import functools
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamkit.memory.budget import system
from streamkit.util import files
from streamkit.util.concurrency.forking import finalize_here

# A cache may grow to the size of RAM. A slab has addresses for this many, but no more than a
# small part of what a process has.
_CACHES = 64
_LARGEST = 4 << 40

_open_files: "weakref.WeakValueDictionary[tuple[int, int], MappedFile]" = (
    weakref.WeakValueDictionary()
)

_open_shared: "weakref.WeakValueDictionary[object, SharedFile]" = weakref.WeakValueDictionary()


class Address(NamedTuple):
    """What another process needs to open the same file."""

    path: str
    identity: tuple[int, int]
    size: int


class MappedFile:
    """An open file, whose first `size` bytes are in `map`."""

    def __init__(self, fd: int, size: int, path: str | None) -> None:
        self.fd = fd
        self.path = path  # None for a file in RAM, which has no name
        weakref.finalize(self, os.close, fd).atexit = False
        status = os.fstat(fd)
        self.identity = (status.st_dev, status.st_ino)
        self.map = mmap.mmap(fd, size)

    @classmethod
    def create(cls, size: int) -> "MappedFile":
        """A new file of zeros: in RAM, or else a temporary file."""
        with contextlib.suppress(AttributeError, OSError):
            return cls.in_ram(size)
        _sweep()
        fd, path = tempfile.mkstemp(".shared", f"streamkit-{os.getpid()}-")
        file = cls._of_size(fd, size, path)
        finalize_here(file, functools.partial(_remove, path))
        return file

    @classmethod
    def in_ram(cls, size: int) -> "MappedFile":
        """A memfd, which the size of /dev/shm does not limit."""
        os.stat("/proc/self/fd")  # other processes reach it through there
        return cls._of_size(os.memfd_create("streamkit"), size, None)

    @classmethod
    def _of_size(cls, fd: int, size: int, path: str | None) -> "MappedFile":
        try:
            os.ftruncate(fd, size)
        except OSError:
            os.close(fd)
            raise
        file = cls(fd, size, path)
        return _open_files.setdefault(file.identity, file)

    @classmethod
    def attach(cls, address: Address) -> "MappedFile | None":
        """Open the file at `address`, or give None if its owner has gone."""
        if (file := _open_files.get(address.identity)) is not None:
            return file
        try:
            status = os.stat(address.path)
            if (status.st_dev, status.st_ino) != address.identity:
                return None
            fd = os.open(address.path, os.O_RDWR | files.BINARY)
        except OSError:
            return None
        path = None if address.path.startswith("/proc/") else address.path
        file = _open_files[address.identity] = cls(fd, address.size, path)
        return file

    @property
    def address(self) -> Address:
        path = self.path or f"/proc/{os.getpid()}/fd/{self.fd}"
        return Address(path, self.identity, len(self.map))

    @property
    def allocated(self) -> int:
        """The bytes behind it, by the system's count."""
        return os.fstat(self.fd).st_blocks * 512

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return files.locked(self.path or f"/proc/self/fd/{self.fd}")

    def punch(self, start: int, stop: int) -> None:
        """Free the whole pages in between, whoever maps them. They then read as zeros."""
        if (first := whole_pages(start)) < stop:
            self.map.madvise(mmap.MADV_REMOVE, first, stop - first)


def whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


@functools.cache
def _sweep() -> None:
    """Delete the files of processes that were killed, or that Windows did not let delete them."""
    for path in Path(tempfile.gettempdir()).glob("streamkit-*-*.shared*"):
        with contextlib.suppress(OSError, ValueError):
            if not files.is_running(int(path.name.split("-")[1])):
                path.unlink()


def _remove(path: str) -> None:
    for name in (path, f"{path}.lock"):
        with contextlib.suppress(OSError):
            os.unlink(name)


class _Slab:
    """A stretch is never used twice, for another process may still be looking at it."""

    def __init__(self, size: int) -> None:
        self.owner = os.getpid()
        self._size = size
        self._used = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> int | None:
        with self._lock:
            if self._used + size > self._size:
                return None
            self._used += size
            return self._used - size


_slabs: "weakref.WeakKeyDictionary[MappedFile, _Slab]" = weakref.WeakKeyDictionary()


def _room_in_a_slab(size: int) -> tuple[MappedFile, int] | None:
    """A file, and where `size` unused bytes start in it. None on a system without such files."""
    for file in _slab_files():
        slab = _slabs[file]
        if slab.owner == os.getpid() and (start := slab.take(size)) is not None:
            return file, start
    roomy = max(size, min(_CACHES * system.ram().limit, _LARGEST))
    for total in (roomy, size):  # `ulimit -v` may allow only the second
        with contextlib.suppress(AttributeError, OSError):
            file, slab = MappedFile.in_ram(total), _Slab(total)
            file.punch(0, mmap.PAGESIZE)
            file.map.madvise(mmap.MADV_DONTDUMP)
            slab.take(size)
            _slabs[file] = slab
            return file, 0
    return None


def bytes_in_slabs() -> int:
    """The RAM behind all slabs, which a process's own counters miss."""
    return sum(file.allocated for file in _slab_files())


def _slab_files() -> list[MappedFile]:
    return [file for reference in _slabs.keyrefs() if (file := reference()) is not None]


class Handle(NamedTuple):
    """What another process needs to see the same memory."""

    address: Address
    start: int
    words: int
    capacity: int

    @property
    def identity(self) -> object:
        return self.address.identity, self.start


class SharedFile:
    """A file, or a stretch of one, that starts with `words` 64-bit integers: `numbers`.

    Other bytes follow them from the offset `end`. The first `capacity` are mapped, as `data`.
    """

    def __init__(self, file: MappedFile, words: int, start: int = 0, capacity: int = 0) -> None:
        self._file = file
        self._start = start
        self.fd, self.path, self.locked = file.fd, file.path, file.locked
        self.end = start + 8 * words
        self.numbers = np.frombuffer(file.map, np.int64, words, start)
        self.data = np.frombuffer(file.map, np.uint8, capacity, self.end)
        self.data.flags.writeable = False

    @classmethod
    def create(cls, words: int) -> "SharedFile":
        """Zeros in a file of their own, and so with a lock of their own."""
        return _enrolled(cls(MappedFile.create(8 * words), words))

    @classmethod
    def carve(cls, words: int, capacity: int = 0) -> "SharedFile":
        """Zeros in a slab. Where there are none it has its own file, and no capacity."""
        size = whole_pages(8 * words + capacity)
        if (place := _room_in_a_slab(size)) is None:
            return cls.create(words)
        file, start = place
        stretch = cls(file, words, start, capacity)
        # A store's first page tells other processes that it was closed, and so it stays.
        kept = mmap.PAGESIZE if capacity else 0
        finalize_here(stretch, lambda: file.punch(start + kept, start + size), at_exit=False)
        return _enrolled(stretch)

    @classmethod
    def attach(cls, handle: Handle) -> "SharedFile | None":
        """What `handle` stands for, or None if its owner has gone."""
        if (known := _open_shared.get(handle.identity)) is not None:
            return known
        if (file := MappedFile.attach(handle.address)) is None:
            return None
        return _enrolled(cls(file, handle.words, handle.start, handle.capacity))

    @property
    def handle(self) -> Handle:
        return Handle(self._file.address, self._start, len(self.numbers), len(self.data))

    def cut_at(self, size: int) -> None:
        """Give back all but the first `size` of the bytes that follow the numbers."""
        if len(self.data):  # shortening the file would crash whoever maps it
            self._file.punch(self.end + size, whole_pages(self.end + len(self.data)))
        else:
            with contextlib.suppress(OSError):  # Windows refuses while the numbers are mapped
                os.ftruncate(self.fd, self.end + size)

    def __reduce__(self) -> tuple[object, ...]:
        return _attach_or_create, (self.handle,)


def _enrolled(file: SharedFile) -> SharedFile:
    return _open_shared.setdefault(file.handle.identity, file)


def _attach_or_create(handle: Handle) -> SharedFile:
    return SharedFile.attach(handle) or SharedFile.create(handle.words)
