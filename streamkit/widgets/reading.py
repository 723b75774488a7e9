"""One look at everything that the panel shows. It holds no dataset or loader."""

import time
from typing import NamedTuple

from streamkit.budgets.usage import Usage, usage
from streamkit.memory import registry


class Loading(NamedTuple):
    rate: float  # samples a second
    waiting: float  # the share of the time spent waiting for a batch
    running: bool


class Reading(NamedTuple):
    time: float
    usage: Usage
    datasets: list[registry.CacheReport]
    loading: Loading | None


def read() -> Reading:
    return Reading(time.time(), usage(), _datasets(), _loading())


def _datasets() -> list[registry.CacheReport]:
    """Each cache, as seen through the largest live view that uses it."""
    largest: dict[int, registry.Reporter] = {}
    for view in registry.datasets:
        if view.family not in largest or len(view) > len(largest[view.family]):
            largest[view.family] = view
    return [view.report() for view in largest.values()]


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
        bool(list(registry.running)),
    )
