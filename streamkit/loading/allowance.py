"""A loader's share of the budget, which decides how far it may work ahead, and its buffers."""

import contextlib
import math
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from streamkit.memory.budget import pressure, registry
from streamkit.memory.budget.making import BytesInFlight
from streamkit.memory.budget.pressure import require

if TYPE_CHECKING:
    from streamkit.loading.engine import Engine

# Below this the C allocator reuses memory well enough.
_SMALLEST = 256 << 10
_HUGE_PAGE = 2 << 20

# A batch for each worker is worth most of the budget. More only smooths out hiccups.
_SHARE_FOR_ONE_EACH, _SHARE_FOR_MORE = 0.75, 0.125
# Large images are decoded side by side only as far as that takes no more than this.
_SHARE_FOR_DECODING = 0.25


class PrefetchAllowance(registry.PrefetchHolder):
    """The `Holder` for batches made ahead, and for the buffers that are kept between passes."""

    def __init__(self) -> None:
        self.buffers = BufferPool()
        self._size = self._scratch = self._decode = self._workers = self._wanted = 0
        self._engine: weakref.ref[Engine] | None = None
        self._allowed = -1
        self._depth = 0
        super().__init__()

    def depth(self) -> int:
        """How many batches may be under way while the user works on one."""
        if self._allowed != self._ledger.allowed:
            self._claim()
        return self._depth

    def start(self, engine: "Engine", workers: int, each: int) -> None:
        """Claim the budget for a pass, whose workers would like to be `each` batches ahead."""
        self._engine = weakref.ref(engine)
        self._workers = workers
        self._wanted = workers * each
        self._decode = 0
        registry.running.add(self)
        self._claim()

    def meter(self, first: int) -> BytesInFlight:
        """What keeps the batches from number `first` on within this allowance."""
        return BytesInFlight(self._row, first, max(1, self._wanted), self._workers)

    def stop(self) -> None:
        self._engine = None
        registry.running.discard(self)
        self._allot()

    def observe(self, size: int, scratch: int, decode: int = 0) -> bool:
        """Allow for the largest batch and decode so far. Returns whether this batch is largest."""
        larger = size > self._size or scratch > self._scratch
        if larger or decode > self._decode:
            self._decode = max(self._decode, decode)
            self._size = max(self._size, size)
            self._scratch = max(self._scratch, scratch)
            self._claim()
        return larger

    def shrink(self, size: int) -> None:
        """Give memory back. A pass under way does so only for a smaller budget, not for a cache."""
        if (engine := self._running()) is None:
            self._drop_buffers()
            return
        self._allot()
        if engine.ahead > self._depth:
            engine.stop()

    def release(self) -> None:
        if (engine := self._running()) is not None:
            engine.stop()
        if self._running() is None:
            self._drop_buffers()

    def _running(self) -> "Engine | None":
        return self._engine() if self._engine else None

    def _claim(self) -> None:
        """Take what is needed, and have the other holders make way."""
        self._allot()
        if self._running() is not None:
            pressure.fit(sparing=list(registry.running))

    def _allot(self) -> None:
        book = self._ledger
        self._allowed = book.allowed
        if self._running() is None:
            if book.room() < 0:
                self.buffers.trim(0)
            self._hold(min(self._allowed, self.buffers.keep))
            return
        free = self._allowed - sum(other.held for other in registry.running if other is not self)
        depth = self._wanted if self._size else 0
        while depth and self._cost(depth) > free * self._share_for(depth):
            depth -= 1
        self._depth = depth
        cost = self._cost(depth)
        self.buffers.trim((depth + 1) * self._size if cost <= free else 0)
        self._hold(min(cost + self._cost_of_decoding(free), max(0, free)))

    def _cost_of_decoding(self, free: int) -> int:
        """The bytes for decoding in all workers but one, which decodes beyond the budget."""
        fitting = int(free * _SHARE_FOR_DECODING) // max(1, self._decode)
        return max(0, min(self._workers - 1, fitting)) * self._decode

    def _share_for(self, depth: int) -> float:
        return _SHARE_FOR_ONE_EACH if depth <= self._workers else _SHARE_FOR_MORE

    def _cost(self, depth: int) -> int:
        # One more than the depth: a for loop lets go of a batch only after it has the next.
        return (depth + 1) * self._size + max(1, min(depth, self._workers)) * self._scratch

    def _drop_buffers(self) -> None:
        self.buffers.trim(0)
        self._hold(0)


class BufferPool:
    """Batch memory that is used again, since page faults on fresh memory cost more than filling it.

    An array is taken back only when nothing refers to it: users keep batches.
    """

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []
        self.keep = 0  # the bytes of free buffers that may wait here

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST:
            return np.empty(shape, dtype)
        buffer = None
        # The smallest that will do, and of those the latest, which may be in the CPU's cache.
        latest_first = self._free[::-1]
        for free in sorted(latest_first, key=len):
            # A short last batch must not pin a much larger buffer.
            if buffer is None and size <= len(free) <= 2 * size + _HUGE_PAGE:
                with contextlib.suppress(ValueError):  # another thread has taken it
                    self._free.remove(free)
                    buffer = free
        if buffer is None:
            require(size, f"A batch of shape {shape}")
            buffer = _anonymous(size)
        # Every view and tensor made from this array keeps it alive, and only it.
        array = np.ndarray(shape, dtype, buffer)
        weakref.finalize(
            array, _give_back, weakref.WeakMethod(self._take_back), buffer
        ).atexit = False
        return array

    def trim(self, keep: int) -> None:
        """Keep no more than `keep` bytes of free buffers, the oldest going first."""
        self.keep = keep
        with contextlib.suppress(IndexError):
            while sum(map(len, self._free[:])) > keep:
                del self._free[0]

    def _take_back(self, buffer: mmap.mmap) -> None:
        self._free.append(buffer)
        self.trim(self.keep)


def _give_back(to: "weakref.WeakMethod[Callable[[mmap.mmap], None]]", buffer: mmap.mmap) -> None:
    if (take_back := to()) is not None:
        take_back(buffer)


def _anonymous(size: int) -> mmap.mmap:
    """Memory straight from the system, so that dropping it gives it straight back."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer
