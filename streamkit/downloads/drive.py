"""A partial download that outlives its machine.

Drive uploads a file only once it is closed, in no known order. So the download runs on the local
disk, and its blocks are copied to Drive in closed chunks that each make sense alone.
"""

import contextlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from streamkit.downloads.partial import Partial, Record, block_of, encode, read_at, records

CHUNK = 64 << 20


class DrivePartial(Partial):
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
                chunk.write(read_at(self.fd, *record["block"][:2]))
        with self.lock:
            if header is self.header:
                self.note({"saved": [record["block"][0] for record in batch]})
