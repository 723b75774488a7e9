"""How lower layers reach upper ones: weak sets that caches, loaders and panels enrol in."""

import collections
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple


class Roll:
    """A weak set, in order of enrolment, that any thread can walk while others add to it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, member: Any) -> None:
        self._members[id(member)] = member

    def discard(self, member: Any) -> None:
        self._members.pop(id(member), None)

    def __iter__(self) -> Iterator[Any]:
        return (member for ref in self._members.valuerefs() if (member := ref()) is not None)


caches = Roll()
datasets = Roll()
loaders = Roll()  # each has `close()`, `_fit()` and `_allowance`
panels = Roll()  # each has `_tick()`

# (time, "fold" or "release", label), for the timeline
events: collections.deque[tuple[float, str, str]] = collections.deque(maxlen=256)


class Delivery(NamedTuple):
    """One batch: when it came, the seconds since the one before, and how many were a wait."""

    time: float
    samples: int
    seconds: float
    waited: float


deliveries: collections.deque[Delivery] = collections.deque(maxlen=256)


def mark(kind: str, label: str) -> None:
    events.append((time.time(), kind, label))


def tick() -> None:
    """Give live panels a turn. Loaders call this between batches."""
    for panel in panels:
        panel._tick()
