"""One look at everything that the panel shows. It holds no dataset or loader."""

import time
import weakref
from typing import Any, NamedTuple

from streamkit.memory import registry
from streamkit.memory.usage import Usage, usage


class Cached(NamedTuple):
    """One cache, as seen through the largest live view that uses it."""

    name: str
    samples: int
    share: float
    hit_rate: float | None
    size: int
    cache: "weakref.ref[Any] | None"


class Loading(NamedTuple):
    rate: float  # samples a second
    waiting: float  # the share of the time spent waiting for a batch
    running: bool


class Reading(NamedTuple):
    time: float
    usage: Usage
    datasets: list[Cached]
    loading: Loading | None


def read() -> Reading:
    return Reading(time.time(), usage(), _datasets(), _loading())


def _datasets() -> list[Cached]:
    largest: dict[int, Any] = {}
    for dataset in registry.datasets:
        family = id(dataset._cache or dataset._tally)
        if family not in largest or len(dataset) > len(largest[family]):
            largest[family] = dataset
    found = []
    for dataset in largest.values():
        stats, cache = dataset.stats, dataset._cache
        found.append(
            Cached(
                dataset._title(),
                len(dataset),
                dataset._cached_share(),
                stats.hit_rate if stats.hits + stats.misses else None,
                cache.ram.size if cache else 0,
                weakref.ref(cache) if cache else None,
            )
        )
    return found


def _loading() -> Loading | None:
    """The pass that is running, or else the latest."""
    meters = [loader._meter for loader in registry.loaders if loader._meter]
    meters = [meter for meter in meters if meter.samples]
    if not meters:
        return None
    meter = max(meters, key=lambda meter: meter.delivered)
    seconds = max(meter.delivered - meter.started, 1e-9)
    return Loading(meter.samples / seconds, min(1, meter.waited / seconds), meter.running)
