"""Reading a remote file through a bounded cache of blocks on disk, and a buffer in RAM."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from streamkit.downloads.http import fetcher
from streamkit.downloads.http.fetcher import CONNECTIONS
from streamkit.downloads.http.retry import persist
from streamkit.memory.budget import pressure, registry
from streamkit.memory.budget.ledger import ledger
from streamkit.memory.cache import disk
from streamkit.memory.cache.store import Entry
from streamkit.sources.remote import MountedFile, Remote
from streamkit.sources.storage import LocalFile, Storage, digest
from streamkit.util import files
from streamkit.util.concurrency import forking, stopping
from streamkit.util.concurrency.interrupts import shielded

# A file's identity, and a block's number in it.
Key = tuple[str, int]

# Waiting blocks take this share of the budget, within these bounds. Requests take as much again.
_SHARE, _LEAST, _MOST = 8, 4 << 20, 32 << 20
_SHORTEST_REQUEST, _LONGEST_REQUEST = 256 << 10, 4 << 20

_MOST_BLOCKS = 1 << 20  # keeps the table of a huge file small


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
        self._stream = (-1, 0)  # where the last read that missed ended, and how far it read ahead
        self._disk_is_full = False
        ledger().read_settings(disk.budget)

    def identity(self) -> str:
        return self._identity

    def verify(self) -> None:
        self.remote.verify()

    @shielded()
    def close(self) -> None:
        if buffer := _buffer.if_made():  # making one takes a lock, and a finalizer may call this
            buffer.forget(self._identity)
        self._disk.close()
        self.remote.close()

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        blocks = self._span(offset, count)
        pieces: list[bytes | memoryview] = []
        with shielded():
            self._read_on(blocks)
            step = max(1, _buffer().capacity // 2 // self._block)
            for first in blocks[::step]:
                some = range(first, min(first + step, blocks.stop))
                for future in self._start(some):
                    stopping.result_of(future)
                pieces += map(self._block_at, some)
        skip = offset - blocks.start * self._block
        pieces[-1] = pieces[-1][: offset + count - (blocks.stop - 1) * self._block]
        pieces[0] = pieces[0][skip:]
        return b"".join(pieces)

    @shielded()
    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        """Start fetching these (offset, count) ranges. They are needed `now`, or later."""
        blocks = list(dict.fromkeys(b for extent in extents for b in self._span(*extent)))
        if self._disk_is_full or not ledger().disk_budget:
            # Blocks now stay in this process alone, and only so many can wait there.
            room = max(0, _buffer().capacity // 2 - _buffer().coming) if now else 0
            blocks = blocks[: room // self._block]
        return self._start(sorted(blocks))

    def _span(self, offset: int, count: int) -> range:
        return range(offset // self._block, min(self._count, -(-(offset + count) // self._block)))

    def _read_on(self, blocks: range) -> None:
        """Read further ahead each time that misses follow one another, as in listing a tar."""
        if not self._has(blocks[-1]) and (self._identity, blocks[-1]) not in _buffer().pending:
            end, extra = self._stream
            follows = blocks.start <= end < blocks.stop
            extra = min(2 * extra + 1, _buffer().longest_request // self._block) if follows else 0
            stop = min(self._count, blocks.stop + extra)
            self._stream = stop, extra
            self._start(range(blocks[-1] if len(blocks) > 8 else blocks.start, stop))

    def _has(self, block: int) -> bool:
        return bool(_buffer().get((self._identity, block)) or self._disk.has(block))

    def _block_at(self, block: int) -> bytes | memoryview:
        if data := _buffer().get((self._identity, block)):
            return data
        if entry := self._disk.get(block, None):
            return entry.parts[0]
        return fetcher.run(functools.partial(self._fetch, range(block, block + 1)))

    def _start(self, blocks: Iterable[int]) -> list[Future[None]]:
        """Fetch the missing ones among sorted `blocks`. Gives all that must be waited for."""
        buffer = _buffer()
        with buffer.lock:
            keys = [(self._identity, block) for block in blocks]
            keys = [key for key in keys if key in buffer.pending or not self._has(key[1])]
            missing = [key[1] for key in keys if key not in buffer.pending]
            for run in _runs(missing, max(1, buffer.longest_request // self._block)):
                future = fetcher.submit(functools.partial(self._receive, run))
                buffer.pending.update({(self._identity, block): future for block in run})
                buffer.coming += len(run) * self._block
            futures = list(dict.fromkeys(buffer.pending[key] for key in keys))
        if missing:
            buffer.claim()
        return futures

    def _receive(self, run: range) -> None:
        buffer = _buffer()
        try:
            # Whoever still wants the blocks of a thread that was stopped fetches them itself.
            with contextlib.suppress(stopping.Stopped):
                stopping.check()
                self._store(run, memoryview(self._fetch(run)))
        finally:
            with buffer.lock:
                buffer.coming -= len(run) * self._block
                for block in run:
                    del buffer.pending[self._identity, block]

    def _store(self, run: range, data: memoryview) -> None:
        size = self._block
        entries = [Entry(block, [data[i * size :][:size]]) for i, block in enumerate(run)]
        self._disk_is_full = not self._disk.put(entries, ledger().disk_budget)
        if self._disk_is_full:
            _buffer().keep(((self._identity, one.slot), bytes(one.parts[0])) for one in entries)

    def _fetch(self, run: range) -> bytes:
        start, stop = run.start * self._block, min(self.size, run.stop * self._block)
        pieces = []

        def more() -> bytes:
            return self.remote.fetch(start, stop - start)

        while start < stop:  # a reply may hold less than was asked for
            pieces.append(persist(more, self.location))
            start += len(pieces[-1])
        return b"".join(pieces)


class BlockBuffer(registry.PrefetchHolder):
    """One process's remote blocks in RAM: those on their way, and those the disk had no room for.

    It counts the most that it has held, so that caches do not fill what it will need again.
    Change `pending` and `coming` only under `lock`. Dropping blocks takes no lock, since a
    finalizer may ask for that at any moment.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pending: dict[Key, Future[None]] = {}
        self.coming = 0  # the bytes of `pending`
        self._waiting = collections.OrderedDict[Key, bytes]()
        super().__init__()

    @property
    def capacity(self) -> int:
        """The bytes that may wait here. The oldest go first."""
        return min(max(ledger().allowed // _SHARE, _LEAST), _MOST)

    @property
    def longest_request(self) -> int:
        share = ledger().allowed // _SHARE // CONNECTIONS
        return min(max(share, _SHORTEST_REQUEST), _LONGEST_REQUEST)

    @property
    def _waiting_bytes(self) -> int:
        return sum(map(len, list(self._waiting.values())))

    def get(self, key: Key) -> bytes | None:
        return self._waiting.get(key)

    def keep(self, blocks: Iterable[tuple[Key, bytes]]) -> None:
        self._waiting.update(blocks)
        self._drop_down_to(self.capacity)
        self.claim()

    def claim(self) -> None:
        """Count what is here and on its way against the budget, at the caches' expense."""
        size = self._waiting_bytes + min(self.coming, CONNECTIONS * self.longest_request)
        if size > self.held:
            self._hold(size)
            pressure.take_from_caches(-ledger().room())

    def shrink(self, size: int) -> None:
        """Drop blocks down to `size`, except what a pass under way may keep by the budget."""
        self._settle_at(self.capacity if any(registry.running) else size)

    def release(self) -> None:
        self._settle_at(0)

    def forget(self, identity: str) -> None:
        for key in list(self._waiting):
            if key[0] == identity:
                self._waiting.pop(key, None)
        self._settle_at(self._waiting_bytes)

    def _settle_at(self, size: int) -> None:
        if self.is_ours:
            self._drop_down_to(size)
            self._hold(self._waiting_bytes)

    def _drop_down_to(self, size: int) -> None:
        excess = self._waiting_bytes - size
        with contextlib.suppress(KeyError):  # none is left
            while excess > 0:
                excess -= len(self._waiting.popitem(last=False)[1])


_buffer = forking.PerProcess(BlockBuffer)


def stored(file: LocalFile) -> Storage:
    """The file, behind a cache of blocks if it is on Drive."""
    on_drive = files.mount_type(file.address) == "fuse.drive"
    return BlockCache(MountedFile(file)) if on_drive else file


def _runs(blocks: list[int], longest: int) -> Iterator[range]:
    start = 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or blocks[end] != blocks[end - 1] + 1 or end - start == longest:
            yield range(blocks[start], blocks[end - 1] + 1)
            start = end
