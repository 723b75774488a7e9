"""Random access to an archive's bytes. The zip and tar code reads through nothing else."""

import contextlib
import copy
import errno
import hashlib
import io
import mmap
import os
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, BinaryIO, Protocol

import numpy as np

from streamkit.errors import SampleError, SourceError, StorageError
from streamkit.util import files

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LARGEST_PREAD = 1 << 30  # systems cut a single read short at about 2 GiB


class Storage(Protocol):
    """Bytes that can be read at any offset, from any thread or process. Picklable."""

    location: str  # for messages
    address: str  # the same however the location was spelt, and whatever it holds now
    size: int
    is_remote: bool

    def identity(self) -> str:
        """Text that changes whenever the bytes could have."""

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes, fewer only at the end.

        Follow it with `verify`, unless a checksum vouches for them.
        """

    def verify(self) -> None:
        """Raise if the bytes have changed since this was opened."""

    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        """Start fetching these (offset, count) ranges, if they are far away."""

    def close(self) -> None:
        """Let go of the system's resources until the next read."""


class _Descriptor:
    """Closed when the last reference goes, so no thread can read from a recycled number."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | files.BINARY)

    def __del__(
        self, close: Callable[[int], None] = os.close, failure: type[OSError] = OSError
    ) -> None:
        try:  # noqa: SIM105 (globals may be gone when the interpreter exits)
            close(self.fd)
        except failure:
            pass


class LocalFile:
    """The `Storage` for a file on a disk or mount. Raises OSError if it cannot be opened."""

    is_remote = False

    def __init__(self, path: str, location: str) -> None:
        self.address, self.location = path, location
        self._held: _Descriptor | None = _Descriptor(path)
        status = os.fstat(self._held.fd)
        self.size = status.st_size
        # A network mount numbers and dates its files anew each time that it is mounted.
        self._on_network = files.is_network(path)
        self._stamp = self._stamp_of(status)
        # Not in the stamp: it also moves on chmod or rename, which should not stop a run.
        self._changed = 0 if self._on_network else status.st_ctime_ns

    def identity(self) -> str:
        # Clocks can be too coarse to tell two quick writes apart; the ends usually differ.
        ends = self.read(0, 4096) + self.read(max(self.size - 4096, 0), 4096)
        return digest(self.address, self._stamp, self._changed, ends)

    def read(self, offset: int, count: int) -> bytes:
        try:
            held = self._held or self._reopen()
            if offset + count > self.size:
                count = self.size - offset
            if count <= 0:
                return b""
            if count <= _LARGEST_PREAD and hasattr(os, "pread"):
                data = os.pread(held.fd, count, offset)
                if len(data) == count:
                    return data
                del data
            # BytesIO hands over its buffer without a copy, which a bytearray cannot.
            buffer = io.BytesIO(bytes(count))
            with buffer.getbuffer() as view:
                done = files.read_into(held.fd, view, offset)
        except OSError as error:
            raise failed(self.location, error) from error
        if done < count:
            self.verify()
            raise failed(self.location, OSError("it gave fewer bytes than it holds"))
        return buffer.getvalue()

    def verify(self) -> None:
        held = self._held
        try:
            self._compare(os.fstat(held.fd) if held else os.stat(self.address))
        except OSError as error:
            raise failed(self.location, error) from error

    def mapped(self) -> mmap.mmap:
        """The file that was opened, even if its path now leads to another."""
        self.verify()
        try:
            held = self._held or self._reopen()
            return mmap.mmap(held.fd, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise failed(self.location, error) from error

    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        return []

    def close(self) -> None:
        self._held = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_held": None}

    def _reopen(self) -> _Descriptor:
        held = _Descriptor(self.address)
        self._compare(os.fstat(held.fd))
        self._held = held
        return held

    def _compare(self, status: os.stat_result) -> None:
        if self._stamp_of(status) != self._stamp:
            raise changed(self.location)

    def _stamp_of(self, status: os.stat_result) -> tuple[int, int, int]:
        return status.st_size, status.st_mtime_ns, 0 if self._on_network else status.st_ino


class ScratchCopy(LocalFile):
    """An unpacked copy of `original`, which may be deleted but not changed."""

    def __init__(self, path: str, original: Storage) -> None:
        super().__init__(path, original.location)
        # A twin has no descriptor, which would keep a deleted file's room on the disk.
        self._original = None if original.is_remote else copy.deepcopy(original)

    def read(self, offset: int, count: int) -> bytes:
        self.verify()  # a checksum in the copy cannot vouch for the original
        return super().read(offset, count)

    def verify(self) -> None:
        if self._original is not None:
            verify_unless_gone(self._original)


class Slice:
    """The `Storage` for `size` bytes of `outer`, from `start` on.

    It needs an `address` and an `identity` only if something about it is kept in scratch.
    """

    def __init__(
        self,
        outer: Storage,
        start: int,
        size: int,
        location: str,
        address: str = "",
        identity: str = "",
    ) -> None:
        self._outer, self._start, self._identity = outer, start, identity
        self.size, self.location, self.address = size, location, address
        self.is_remote = outer.is_remote

    def identity(self) -> str:
        return self._identity

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        return self._outer.read(self._start + offset, count) if count > 0 else b""

    def verify(self) -> None:
        self._outer.verify()

    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        return self._outer.ahead(((self._start + at, count) for at, count in extents), now)

    def close(self) -> None:
        self._outer.close()


class StorageFile(io.RawIOBase):
    """A `Storage` as a file, with a position of its own.

    Given `crc`, it checks it whenever the file has been read through from start to end.
    """

    def __init__(self, storage: Storage, crc: int | None = None) -> None:
        self._storage, self._crc = storage, crc
        self._position = self._summed = self._sum = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._storage.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to before the start of {self._storage.location}.")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._take(self._storage.size)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._take(min(len(view), 1 << 22))
        view[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        at = self._position
        data = self._storage.read(at, count)
        self._storage.verify()
        end = at + len(data)
        if self._crc is not None and at <= self._summed <= end:
            self._sum = zlib.crc32(memoryview(data)[self._summed - at :], self._sum)
            self._summed = end
            if end == self._storage.size and self._sum != self._crc:
                raise damaged_member(self._storage.location, "its checksum does not match")
        self._position = end
        return data


def as_file(storage: Storage) -> BinaryIO:
    """A file for a library that seeks a lot, so it reads little more than is asked for."""
    return files.buffered(StorageFile(storage), 512)


def read_exactly(storage: Storage, offset: int, count: int) -> bytes:
    data = storage.read(offset, count)
    storage.verify()
    if len(data) < count:
        raise damaged_archive(storage.location, "it ends before its data does")
    return data


def verify_unless_gone(storage: Storage) -> None:
    with contextlib.suppress(StorageError):
        storage.verify()


def digest(*parts: object) -> str:
    """A short hash of plain values and arrays, the same in every process."""
    return hashlib.sha256(ascii(_in_full(parts)).encode()).hexdigest()[:32]


def _in_full(value: object) -> object:
    """The value with a hash in place of each array, whose own text would leave most of it out."""
    if type(value) in (tuple, list):
        return type(value)(map(_in_full, value))  # type: ignore[call-arg, call-overload]
    if isinstance(value, dict):
        return {key: _in_full(one) for key, one in value.items()}
    if isinstance(value, str) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.hasobject:
        return _in_full(array.tolist())
    return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def failed(name: str, error: OSError) -> StorageError:
    return StorageError(
        f"Could not read {name}: {fault_of(name, error)}. Check that it is still there and "
        "that its disk or mount is working, then open it again."
    )


def fault_of(path: str, error: OSError) -> str:
    fault = error.strerror or str(error)
    if error.errno == errno.EIO and files.mount_type(path) == "fuse.drive":
        fault += (
            " (on Google Drive this can mean that a quota has run out, which takes up to a day to "
            "pass; a copy on the local disk is not affected)"
        )
    return fault


def changed(location: str) -> SourceError:
    return SourceError(
        f"{location} has changed since it was opened. Once nothing is writing to it, "
        "open it again and make new datasets from it."
    )


def damaged_member(name: str, fault: str) -> SampleError:
    return SampleError(
        f"{name} is damaged: {fault}. Download or copy the archive again, "
        "or pass on_error='skip' to the dataset."
    )


def damaged_archive(name: str, fault: str) -> SourceError:
    return SourceError(f"{name} is truncated or damaged: {fault}. Download or copy it again.")


def wrong_encoding(location: str, raw: bytes, encoding: str) -> SourceError:
    return SourceError(
        f"{location} holds the name {raw!r}, which is not {encoding}. "
        "Pass another encoding=, or none."
    )
