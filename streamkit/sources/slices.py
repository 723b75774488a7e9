"""A member of an archive as a `Storage` of its own."""

from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from streamkit.sources.storage import Storage


class Slice:
    """`size` bytes of `outer`, from `start` on."""

    def __init__(
        self, outer: Storage, start: int, size: int, location: str, address: str, identity: str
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


class Sparse(Slice):
    """A file that is zeros except in `runs`, whose bytes lie end to end in `stored`.

    `runs` holds the offset and the length of each in turn.
    """

    def __init__(self, stored: Slice, runs: list[int], size: int) -> None:
        super().__init__(stored, 0, size, stored.location, stored.address, stored.identity())
        self._starts, lengths = np.array(runs, np.int64).reshape(-1, 2).T
        self._ends, self._stored = self._starts + lengths, lengths.cumsum() - lengths

    def read(self, offset: int, count: int) -> bytes:
        end, pieces = min(offset + count, self.size), []
        for i in range(self._ends.searchsorted(offset, "right"), self._starts.searchsorted(end)):
            first, last = max(self._starts.item(i), offset), min(self._ends.item(i), end)
            at = self._stored.item(i) + first - self._starts.item(i)
            pieces += [bytes(first - offset), self._outer.read(at, last - first)]
            offset = last
        return b"".join([*pieces, bytes(max(end - offset, 0))])

    def ahead(self, extents: Iterable[tuple[int, int]], now: bool) -> list[Future[None]]:
        return []
