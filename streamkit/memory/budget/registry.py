"""How lower layers reach upper ones: weak sets that holders, datasets and panels enrol in."""

import collections
import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from streamkit.memory.budget.ledger import CACHE, PREFETCH, ledger

T = TypeVar("T")


class Holder(Protocol):
    """A cache, a loader's prefetch or remote blocks. It enrols in `registry.holders`."""

    @property
    def kind(self) -> int:
        """`ledger.CACHE` or `ledger.PREFETCH`."""

    @property
    def held(self) -> int:
        """The bytes that it counts against the budget."""

    @property
    def last_used(self) -> int:
        """When it was last asked for a sample, on the ledger's clock."""

    def shrink(self, size: int) -> None:
        """Go down to `size` bytes, or as near as it can while it keeps working."""

    def release(self) -> None:
        """Give everything back. It fills again when it is next used."""


class PrefetchHolder(ABC):
    """A `Holder` with a row of its own in the ledger, for bytes that are on their way to a batch.

    Any thread may shrink it once this constructor has run, so a subclass calls that last.
    """

    kind = PREFETCH
    last_used = 0

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._ledger = book = ledger()
        self._row = row = book.claim(PREFETCH)
        weakref.finalize(self, book.free_own, row).atexit = False
        holders.add(self)

    @property
    def is_ours(self) -> bool:
        """False for a forked child's copy, which must leave alone what its parent holds."""
        return self._owner == os.getpid()

    @property
    def held(self) -> int:
        return int(self._ledger.held[self._row])

    def _hold(self, size: int) -> None:
        if self.is_ours:
            self._ledger.held[self._row] = size

    @abstractmethod
    def shrink(self, size: int) -> None: ...

    @abstractmethod
    def release(self) -> None: ...


class WeakRoll(Generic[T]):
    """A weak set, in order of enrolment, that any thread can walk while others add to it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def discard(self, member: T) -> None:
        self._members.pop(id(member), None)

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._members.valuerefs() if (member := ref()) is not None)


class CacheReport(NamedTuple):
    """How much of a dataset is cached. `cache` is weak, so that a report keeps nothing alive."""

    name: str
    samples: int
    share: float
    hit_rate: float | None
    size: int
    cache: "weakref.ref[Holder] | None"
    steps: str = ""  # the transform in brief, which tells two datasets of one name apart


class Reporter(Protocol):
    """A view of a dataset, as the panel sees it."""

    @property
    def family(self) -> int:
        """Equal for the views that share one cache."""

    def __len__(self) -> int: ...

    def report(self) -> CacheReport: ...


class Ticking(Protocol):
    def tick(self) -> None:
        """Takes a turn between two batches. It must usually cost next to nothing."""


holders = WeakRoll[Holder]()
datasets = WeakRoll[Reporter]()
panels = WeakRoll[Ticking]()
# The prefetch of each pass that is under way.
running = WeakRoll[Holder]()

# (time, "fold" or "release", label), for the timeline
events: collections.deque[tuple[float, str, str]] = collections.deque(maxlen=256)


class Delivery(NamedTuple):
    """One batch: when it came, the seconds since the one before, and how many were a wait."""

    time: float
    samples: int
    seconds: float
    waited: float


deliveries: collections.deque[Delivery] = collections.deque(maxlen=256)


class FoldMemory(NamedTuple):
    """What was in use after a fold's release, without the caches, and what to make of that."""

    fold: int
    ram: int
    gpu: int
    verdict: str


folds: list[FoldMemory] = []
# What would most help the latest pass, in a few words.
advice: collections.deque[str] = collections.deque(maxlen=1)


def mark(kind: str, label: str) -> None:
    events.append((time.time(), kind, label))


def tick() -> None:
    """Give live panels a turn. Loaders call this between batches."""
    for panel in panels:
        panel.tick()


def caches() -> list[Holder]:
    return [holder for holder in holders if holder.kind == CACHE]
