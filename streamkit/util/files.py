"""File operations that differ between systems, each with its fallback."""

import contextlib
import io
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, BinaryIO, NamedTuple

import psutil

from streamkit.util.concurrency import interrupts

PROC = Path("/proc")
BINARY = getattr(os, "O_BINARY", 0)

_NETWORK_TYPES = ("fuse.", "nfs", "cifs", "smb")
_MOST_PARTS = 1024  # that one system call takes
_CLOCK_SLACK = 5  # seconds
_seeking = threading.Lock()


class Mount(NamedTuple):
    root: str
    point: str
    type: str
    options: str


def mounts() -> list[Mount]:
    """List this process's mounts. Empty where there is no /proc."""
    try:
        lines = (PROC / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    found = []
    for line in lines:
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        root, point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), f) for f in before[3:5])
        found.append(Mount(root, point, after[0], after[-1]))
    return found


def mount_type(path: str | Path) -> str:
    """Name the file system that holds `path`, such as ``ext4`` or ``fuse.drive``."""
    real = Path(os.path.realpath(path))
    above = [mount for mount in reversed(mounts()) if real.is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point)).type if above else ""


def is_network(path: str | Path) -> bool:
    """Whether `path` is on a mount where calls are slow, can fail, and locks may not hold."""
    kind = mount_type(path)
    return kind.startswith(_NETWORK_TYPES) and "overlay" not in kind


def read_into(fd: int, buffer: memoryview, offset: int) -> int:
    """Fill `buffer` from `offset`. Returns the count, which is short only at the end of the file.

    Reads are positional because forked processes share one file position.
    """
    done = 0
    while done < len(buffer):
        if hasattr(os, "preadv"):
            count = os.preadv(fd, [buffer[done:]], offset + done)
        else:
            with _seeking:
                os.lseek(fd, offset + done, os.SEEK_SET)
                piece = os.read(fd, min(len(buffer) - done, 1 << 24))
            count = len(piece)
            buffer[done : done + count] = piece
        if not count:
            break
        done += count
    return done


def read_at(fd: int, offset: int, count: int) -> bytearray:
    """`count` bytes from `offset`, or fewer at the end of the file."""
    data = bytearray(count)
    del data[read_into(fd, memoryview(data), offset) :]
    return data


@interrupts.shielded()  # the reader asks `raw` for its position, and drops whatever that raises
def buffered(
    raw: io.RawIOBase | IO[bytes], size: int = io.DEFAULT_BUFFER_SIZE
) -> io.BufferedReader:
    return io.BufferedReader(raw, size)  # type: ignore[arg-type]


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data` at `offset`."""
    rest = memoryview(data)
    while len(rest):
        if hasattr(os, "pwrite"):
            count = os.pwrite(fd, rest, offset)
        else:
            with _seeking:
                os.lseek(fd, offset, os.SEEK_SET)
                count = os.write(fd, rest)
        rest, offset = rest[count:], offset + count


def write_parts_at(fd: int, parts: Sequence[memoryview], offset: int) -> None:
    """Write `parts` one after another, in few calls, since each lets go of the GIL."""
    for first in range(0, len(parts), _MOST_PARTS):
        some = parts[first : first + _MOST_PARTS]
        written = os.pwritev(fd, some, offset) if hasattr(os, "pwritev") else 0
        for part in some:
            if written < len(part):
                write_at(fd, part[written:], offset + written)
            written, offset = max(0, written - len(part)), offset + len(part)


@contextlib.contextmanager
def locked(path: str | Path) -> Iterator[None]:
    """Exclude other threads and processes, by a lock that the system frees if its holder dies.

    `path` is created if it is missing. The lock is not re-entrant, and the block is shielded from
    interrupts.
    """
    with interrupts.shielded(), _lock_for(path):
        yield


def _lock_for(path: str | Path) -> contextlib.AbstractContextManager[object]:
    try:
        import fcntl
    except ImportError:
        import filelock

        return filelock.FileLock(f"{path}.lock")
    return _flocked(path, fcntl)  # filelock truncates the file, and this one may hold data


@contextlib.contextmanager
def _flocked(path: str | Path, fcntl: ModuleType) -> Iterator[None]:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with interrupts.exposed():
                fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        # Closing is not enough: a child forked meanwhile holds a copy of the descriptor.
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears under its name only once it is whole."""
    partial = path.with_name(f"{path.name}.{os.getpid()}-{os.urandom(4).hex()}.tmp")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned_writes(path: Path) -> None:
    """Delete what processes that were killed in `atomic_write` have left beside `path`."""
    partial_name = re.compile(rf"{re.escape(path.name)}\.([0-9]+)-[0-9a-f]{{8}}\.tmp")
    with contextlib.suppress(OSError):
        for other in path.parent.iterdir():
            if (match := partial_name.fullmatch(other.name)) and not is_running(
                int(match[1]), since=other.stat().st_mtime
            ):
                other.unlink()


def is_running(pid: int, since: float = math.inf) -> bool:
    """One that was born after `since` has only been given the same number."""
    try:
        process = psutil.Process(pid)
        born_in_time = process.create_time() <= since + _CLOCK_SLACK
        return born_in_time and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True
