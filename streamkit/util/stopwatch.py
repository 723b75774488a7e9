"""Where each thread's time goes while it makes a batch. A lap costs a quarter of a microsecond."""

import collections
import threading
import time
from collections.abc import Mapping

# The stages that are not steps of a transform.
READ, DECODE, CACHE, COLLATE, TRANSFER = "read", "decode", "cache", "collate", "transfer"

Laps = Mapping[str, float]


class _Watch(threading.local):
    def __init__(self) -> None:
        self.last = 0.0
        self.laps: collections.defaultdict[str, float] = collections.defaultdict(float)


_watch = _Watch()


def start(earlier: Laps | None = None) -> None:
    """Begin a batch, or go on with one on which a worker has spent `earlier`."""
    _watch.laps = collections.defaultdict(float, earlier or {})
    _watch.last = time.perf_counter()


def lap(stage: str) -> None:
    """The time since the last lap went on `stage`."""
    now = time.perf_counter()
    _watch.laps[stage] += now - _watch.last
    _watch.last = now


def skip() -> None:
    """The time since the last lap does not count."""
    _watch.last = time.perf_counter()


def laps() -> Laps:
    return dict(_watch.laps)
