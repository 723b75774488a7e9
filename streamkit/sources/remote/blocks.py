"""Reading a remote file through a bounded cache of blocks on disk."""

import collections
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from streamkit.cache import disk
from streamkit.cache.store import Entry
from streamkit.memory.ledger import ledger
from streamkit.sources.remote.files import Remote, persist
from streamkit.sources.storage import digest

_CONNECTIONS = 16
_MOST_BLOCKS = 1 << 20  # keeps the table of a huge file small
_LONGEST_REQUEST = 4 << 20
# Blocks that the disk had no room for wait in RAM, oldest out first, until they are read.
_OVERFLOW = 32 << 20


class _Fetches:
    """What one process is fetching. A forked child starts its own."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(_CONNECTIONS, "streamkit-fetch")
        self.pending: dict[int, Future[None]] = {}
        self.overflow: collections.OrderedDict[int, bytes] = collections.OrderedDict()
        self.stream = (-1, 0)  # where the last read that missed ended, and how far it read ahead


class BlockCache:
    """The `Storage` for a `Remote`."""

    is_remote = True

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.location, self.address, self.size = remote.location, remote.address, remote.size
        self._block = max(remote.block, -(-remote.size // _MOST_BLOCKS))
        self._count = -(-self.size // self._block)
        # Without a version, nothing shows that a later process would see the same file.
        self._identity = digest(self.address, self.size, remote.version or os.urandom(16))
        owner = 0 if remote.version else os.getpid()
        label = f"blocks of {self.location.rpartition('/')[2]}"
        self._disk = disk.DiskCache(f"{self._identity} {self._block}", self._count, label, owner)
        self._fetches: _Fetches | None = None
        ledger().read_settings(disk.budget)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fetches": None}

    def identity(self) -> str:
        return self._identity

    def verify(self) -> None:
        self.remote.verify()

    def close(self) -> None:
        self._fetches = None  # its threads end once no read is using it
        self.remote.close()

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        blocks = self._span(offset, count)
        self._read_on(blocks)
        pieces = []
        step = max(1, _OVERFLOW // 2 // self._block)
        for first in blocks[::step]:
            some = range(first, min(first + step, blocks.stop))
            for future in self._start(some):
                future.result()
            pieces += [self._held(block) or self._fetch(range(block, block + 1)) for block in some]
        skip = offset - blocks.start * self._block
        pieces[-1] = pieces[-1][: offset + count - (blocks.stop - 1) * self._block]
        pieces[0] = pieces[0][skip:]
        return b"".join(pieces)

    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        """Start fetching these (offset, count) ranges. They are needed `now`, or later."""
        blocks = list(dict.fromkeys(b for extent in extents for b in self._span(*extent)))
        if self._here().overflow or not ledger().disk_budget:
            # Blocks now land in this process alone, and only so many can wait there.
            blocks = blocks[: _OVERFLOW // 3 // self._block] if now else []
        return self._start(sorted(blocks))

    def _span(self, offset: int, count: int) -> range:
        return range(offset // self._block, min(self._count, -(-(offset + count) // self._block)))

    def _here(self) -> _Fetches:
        fetches = self._fetches
        if fetches is None or fetches.owner != os.getpid():
            fetches = self._fetches = _Fetches()
        return fetches

    def _read_on(self, blocks: range) -> None:
        """Read further ahead each time that misses follow one another, as in listing a tar."""
        fetches = self._here()
        if not self._has(blocks[-1]) and blocks[-1] not in fetches.pending:
            end, extra = fetches.stream
            follows = blocks.start <= end < blocks.stop
            extra = min(2 * extra + 1, _LONGEST_REQUEST // self._block) if follows else 0
            stop = min(self._count, blocks.stop + extra)
            fetches.stream = stop, extra
            self._start(range(blocks[-1] if len(blocks) > 8 else blocks.start, stop))

    def _has(self, block: int) -> bool:
        return block in self._here().overflow or bool(self._disk.has(block))

    def _held(self, block: int) -> bytes | memoryview | None:
        if data := self._here().overflow.get(block):
            return data
        entry = self._disk.get(block, None)
        return entry.parts[0] if entry else None

    def _start(self, blocks: Iterable[int]) -> list[Future[None]]:
        """Fetch the missing ones among sorted `blocks`. Gives all that must be waited for."""
        fetches = self._here()
        with fetches.lock:
            blocks = [block for block in blocks if block in fetches.pending or not self._has(block)]
            missing = [block for block in blocks if block not in fetches.pending]
            for run in _runs(missing, max(1, _LONGEST_REQUEST // self._block)):
                future = fetches.pool.submit(self._land, fetches, run)
                fetches.pending.update(dict.fromkeys(run, future))
            return list(dict.fromkeys(fetches.pending[block] for block in blocks))

    def _land(self, fetches: _Fetches, run: range) -> None:
        try:
            data, size = memoryview(self._fetch(run)), self._block
            entries = [Entry(block, [data[i * size :][:size]]) for i, block in enumerate(run)]
            stored = self._disk.put(entries, ledger().disk_budget)
            with fetches.lock:
                for entry in () if stored else entries:
                    fetches.overflow[entry.slot] = bytes(entry.parts[0])
                while len(fetches.overflow) * size > _OVERFLOW:
                    fetches.overflow.popitem(last=False)
        finally:
            with fetches.lock:
                for block in run:
                    fetches.pending.pop(block, None)

    def _fetch(self, run: range) -> bytes:
        start, stop = run.start * self._block, min(self.size, run.stop * self._block)
        pieces = []

        def more() -> bytes:
            return self.remote.fetch(start, stop - start)

        while start < stop:  # a reply may hold less than was asked for
            pieces.append(persist(more, self.location))
            start += len(pieces[-1])
        return b"".join(pieces)


def _runs(blocks: list[int], longest: int) -> Iterator[range]:
    start = 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or blocks[end] != blocks[end - 1] + 1 or end - start == longest:
            yield range(blocks[start], blocks[end - 1] + 1)
            start = end
