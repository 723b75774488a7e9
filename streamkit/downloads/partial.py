"""A file being downloaded: its bytes, and a log of which blocks are there.

Each block is logged with its CRC and checked on resume, so neither file has to reach the disk
before the other. Later releases must still read the format, which is given in
docs/reference/downloads.md.
"""

import bisect
import contextlib
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from streamkit.errors import DownloadError
from streamkit.util import files

VERSION = 1
BLOCK = 1 << 20
# The largest block that a log may name.
LARGEST = 1 << 24
# On a virtual machine, a whole block in one call is written at 0.7 times this size's speed.
_WRITE = 1 << 16
# The bytes that are copied to Drive in one file.
CHUNK = 64 << 20

Record = dict[str, Any]


def encode(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def records(file: BinaryIO) -> Iterator[Record]:
    """Read a log, passing over lines that a crash tore."""
    while line := file.readline(1 << 20):
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if not isinstance(record, dict):
            continue
        if record.get("version", VERSION) != VERSION:
            raise DownloadError(
                f"{file.name} was written by a newer streamkit. "
                "Upgrade streamkit, or delete that file to start again."
            )
        yield record


def block_of(record: Record) -> tuple[int, int, int] | None:
    """The offset, length and CRC in a record, if it describes a block."""
    match record.get("block"):
        case [int(offset), int(length), int(crc)] if offset >= 0 and 0 < length <= LARGEST:
            return offset, length, crc
    return None


def holds(fd: int, offset: int, length: int, crc: int) -> bool:
    data = files.read_at(fd, offset, length)
    return len(data) == length and zlib.crc32(data) == crc


class Ranges:
    """A set of byte positions, as the sorted edges of its runs."""

    def __init__(self) -> None:
        self._edges: list[int] = []
        self.size = 0

    def add(self, start: int, stop: int) -> None:
        edges = self._edges
        left, right = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
        # An end that falls within a run is no edge.
        edges[left:right] = [end for end, at in ((start, left), (stop, right)) if at % 2 == 0]
        self.size = sum(edges[1::2]) - sum(edges[::2])

    def run_before(self, position: int) -> int:
        """How many bytes in a row are present just before `position`."""
        index = bisect.bisect_left(self._edges, position)
        return position - self._edges[index - 1] if index % 2 else 0

    def gaps(self, total: int) -> list[tuple[int, int]]:
        edges = [0, *self._edges, total]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


class Partial:
    """The open files of one download. Threads hold `lock`; the caller keeps out other processes."""

    def __init__(self, folder: Path, key: str) -> None:
        self.path, self.log_path = folder / f"{key}.part", folder / f"{key}.log"
        self.lock = threading.RLock()
        self.header: Record = {}
        self.held = Ranges()
        self.total: int | None = None

    def __enter__(self) -> "Partial":
        self._data = open(self.path, "r+b" if self.path.exists() else "w+b", buffering=0)
        try:
            self._log = open(self.log_path, "ab", buffering=0)
        except BaseException:
            self._data.close()
            raise
        self.fd = self._data.fileno()
        return self

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.close()
            if not self.log_path.stat().st_size:
                self.path.unlink(missing_ok=True)
                self.log_path.unlink()

    def close(self) -> None:
        self._data.close()
        self._log.close()

    def load(self, tick: Callable[[], None]) -> None:
        """Take up what an earlier run left, as far as its bytes are intact."""
        with open(self.log_path, "rb") as log:
            for record in records(log):
                if "version" in record:
                    self.header = record
                if not self.header:
                    break
                block = block_of(record)
                if block is None or holds(self.fd, *block):
                    self.apply(record)
                tick()
        if self.header:
            self._log.write(b"\n")  # Ends a torn line.

    def apply(self, record: Record) -> None:
        if block := block_of(record):
            self.held.add(block[0], block[0] + block[1])
        self.total = record.get("total", self.total)

    def note(self, record: Record) -> None:
        with self.lock:
            line = encode(record)
            while line:
                line = line[self._log.write(line) :]
            self.apply(record)

    def clear(self) -> None:
        with self.lock:
            os.truncate(self.log_path, 0)
            self.header, self.held, self.total = {}, Ranges(), None
            # ext4 flushes a file on closing if it was ever emptied, so do not empty it idly.
            if not self._data.closed and os.fstat(self.fd).st_size:
                self._data.truncate(0)

    def begin(self, header: Record) -> None:
        """Start an empty file."""
        with self.lock:
            self.clear()
            self.header = {"version": VERSION, "id": os.urandom(8).hex(), **header}
            self.note(self.header)

    def write(self, data: bytes, offset: int, crc: int) -> None:
        with self.lock:
            view = memoryview(data)
            for start in range(0, len(data), _WRITE):
                files.write_at(self.fd, view[start : start + _WRITE], offset + start)
            self.note({"block": [offset, len(data), crc]})

    def checkpoint(self, last: bool = False) -> None:
        """Save what has arrived elsewhere too, if need be. The owning thread calls it often."""

    @property
    def complete(self) -> bool:
        return self.total is not None and not self.held.gaps(self.total)


class DrivePartial(Partial):
    """A partial download that outlives its machine.

    Drive uploads a file only once it is closed, in no known order. So the download runs on the
    local disk, and its blocks are copied to Drive in closed chunks that each make sense alone.
    """

    def __init__(self, folder: Path, key: str, chunks: Path) -> None:
        super().__init__(folder, key)
        self._chunks = chunks
        self._unsaved: dict[int, Record] = {}
        self._restored = False

    def load(self, tick: Callable[[], None]) -> None:
        super().load(tick)
        if not self._restored:
            self._restore(tick)

    def begin(self, header: Record) -> None:
        super().begin(header)
        self.note({"restored": True})

    def _restore(self, tick: Callable[[], None]) -> None:
        # Newest first: chunks of an older version of the file may have escaped deletion.
        paths = sorted(self._chunks.glob("*.chunk"), key=os.path.getmtime, reverse=True)
        for path in paths:
            with open(path, "rb") as chunk:
                lines = records(chunk)
                header = next(lines, {})
                if "version" not in header:
                    continue
                if not self.header:
                    super().clear()
                    self.header = header
                    self.note(self.header)
                if header["id"] != self.header["id"]:
                    continue
                for record in lines:
                    if not (block := block_of(record)):
                        break
                    offset, length, crc = block
                    data = chunk.read(length)
                    if len(data) != length or zlib.crc32(data) != crc:
                        break
                    self.write(data, offset, crc)
                    self.note({"saved": [offset]})
                    tick()
        if self.header:
            self.note({"restored": True})

    def apply(self, record: Record) -> None:
        super().apply(record)
        if block := block_of(record):
            self._unsaved[block[0]] = record
        for offset in record.get("saved", ()):
            self._unsaved.pop(offset, None)
        self._restored |= "restored" in record

    def clear(self) -> None:
        with self.lock:
            super().clear()
            self._unsaved = {}
            for path in self._chunks.glob("*.chunk"):
                # Deleted files keep using the user's storage from the Trash; empty ones do not.
                os.truncate(path, 0)
                path.unlink()
            with contextlib.suppress(OSError):
                self._chunks.rmdir()

    def checkpoint(self, last: bool = False) -> None:
        with self.lock:
            header, waiting = self.header, list(self._unsaved.values())
        batch, size = [], 0
        for record in waiting:
            batch.append(record)
            size += record["block"][1]
            if size >= CHUNK or (last and record is waiting[-1]):
                self._save(header, batch)
                batch, size = [], 0

    def _save(self, header: Record, batch: list[Record]) -> None:
        self._chunks.mkdir(parents=True, exist_ok=True)
        with open(self._chunks / f"{os.urandom(8).hex()}.chunk", "wb") as chunk:
            chunk.write(encode(header))
            for record in batch:
                chunk.write(encode(record))
                chunk.write(files.read_at(self.fd, *record["block"][:2]))
        with self.lock:
            if header is self.header:
                self.note({"saved": [record["block"][0] for record in batch]})
