"""A file that worker processes share, however they were started."""

import contextlib
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from streamkit.util import files

_open: "weakref.WeakValueDictionary[tuple[int, int], SharedFile]" = weakref.WeakValueDictionary()


class Handle(NamedTuple):
    """What another process needs to open the same file."""

    path: str
    identity: tuple[int, int]
    words: int


class SharedFile:
    """An open file whose first `words` 64-bit integers are mapped, as `numbers`."""

    def __init__(self, fd: int, words: int, path: str | None) -> None:
        self.fd = fd
        self.path = path  # None for a file in RAM, which has no name
        weakref.finalize(self, os.close, fd).atexit = False
        status = os.fstat(fd)
        self.identity = (status.st_dev, status.st_ino)
        self.numbers = np.frombuffer(mmap.mmap(fd, words * 8), np.int64)

    @classmethod
    def create(cls, words: int) -> "SharedFile":
        """A new file of zeros: a memfd, which /dev/shm does not limit, or a temporary file."""
        path = None
        try:
            os.stat("/proc/self/fd")  # other processes reach a memfd through it
            fd = os.memfd_create("streamkit")
        except (AttributeError, OSError):
            _sweep()
            fd, path = tempfile.mkstemp(".shared", f"streamkit-{os.getpid()}-")
        os.ftruncate(fd, words * 8)
        file = cls(fd, words, path)
        _open[file.identity] = file
        if path:
            weakref.finalize(file, _remove, path, os.getpid())
        return file

    @classmethod
    def attach(cls, handle: Handle) -> "SharedFile | None":
        """Open the file behind `handle`, or give None if its owner has gone."""
        if (file := _open.get(handle.identity)) is not None:
            return file
        try:
            status = os.stat(handle.path)
            if (status.st_dev, status.st_ino) != handle.identity:
                return None
            fd = os.open(handle.path, os.O_RDWR | files.BINARY)
        except OSError:
            return None
        path = None if handle.path.startswith("/proc/") else handle.path
        file = _open[handle.identity] = cls(fd, handle.words, path)
        return file

    @property
    def handle(self) -> Handle:
        path = self.path or f"/proc/{os.getpid()}/fd/{self.fd}"
        return Handle(path, self.identity, len(self.numbers))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with files.locked(self.path or f"/proc/self/fd/{self.fd}"):
            yield

    def __reduce__(self) -> tuple[object, ...]:
        return _attach_or_create, (self.handle,)


def _attach_or_create(handle: Handle) -> SharedFile:
    return SharedFile.attach(handle) or SharedFile.create(handle.words)


@functools.cache
def _sweep() -> None:
    """Delete the files of processes that were killed, or that Windows did not let delete them."""
    for path in Path(tempfile.gettempdir()).glob("streamkit-*-*.shared*"):
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(path.name.split("-")[1])):
                path.unlink()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        for name in (path, f"{path}.lock"):
            with contextlib.suppress(OSError):
                os.unlink(name)
