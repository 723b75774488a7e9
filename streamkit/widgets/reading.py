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
    recent = list(registry.deliveries)
    if not recent:
        return None
    # Over the last few seconds, whichever loaders and passes they belong to.
    recent = [one for one in recent if one.time > recent[-1].time - 5]
    seconds = max(sum(one.seconds for one in recent), 1e-9)
    return Loading(
        sum(one.samples for one in recent) / seconds,
        sum(one.waited for one in recent) / seconds,
        any(loader._allowance.running for loader in registry.loaders),
    )
