"""One look at everything that the panel shows. It holds no dataset or loader."""

import collections
import time
from collections.abc import Callable
from typing import NamedTuple

from streamkit.memory.budget import registry
from streamkit.memory.usage import Usage
from streamkit.ui.widgets.turns import turns

# The seconds without a batch after which a loader counts as idle.
_PAUSE = 3.0


class Loading(NamedTuple):
    rate: float  # samples a second
    waiting: float  # the share of the time spent waiting for a batch
    running: bool
    advice: str


class Reading(NamedTuple):
    time: float
    usage: Usage
    datasets: list[registry.CacheReport]
    loading: Loading | None
    folds: list[registry.FoldMemory]
    verdict: str  # on memory that keeps growing


def read(use: Usage, verdict: str = "") -> Reading:
    """Complete a reading. The latest fold's verdict, if it has one, replaces `verdict`."""
    folds = list(registry.folds)
    if folds and folds[-1].verdict:
        verdict = folds[-1].verdict
    return Reading(time.time(), use, _datasets(), _loading(), folds, verdict)


def _datasets() -> list[registry.CacheReport]:
    """Each cache, as seen through the largest live view that uses it."""
    largest: dict[int, registry.Reporter] = {}
    for view in registry.datasets:
        if view.family not in largest or len(view) > len(largest[view.family]):
            largest[view.family] = view
    reports = [view.report() for view in largest.values()]
    # Those of one name are told apart by their steps, and if need be by a number too.
    reports = _renamed(reports, lambda report, _: report.steps and f" · {report.steps}")
    return _renamed(reports, lambda _, number: f" · {number}")


def _renamed(
    reports: list[registry.CacheReport], suffix: Callable[[registry.CacheReport, int], str]
) -> list[registry.CacheReport]:
    counts = collections.Counter(report.name for report in reports)
    return [
        one._replace(name=one.name + suffix(one, number)) if counts[one.name] > 1 else one
        for number, one in enumerate(reports, 1)
    ]


def _loading() -> Loading | None:
    recent = list(registry.deliveries)
    if not recent:
        return None
    # Over the last few seconds, whichever loaders and passes they belong to.
    recent = [one for one in recent if one.time > recent[-1].time - 5]
    seconds = max(sum(one.seconds for one in recent), 1e-9)
    # The next batch is not late until a few times the last step have passed.
    due = recent[-1].time + max(_PAUSE, 3 * recent[-1].seconds)
    if turns.last_optimiser_step > due:  # something else has fed the training since
        return None
    return Loading(
        sum(one.samples for one in recent) / seconds,
        sum(one.waited for one in recent) / seconds,
        turns.cell_is_running and time.perf_counter() < due,
        "".join(registry.advice),
    )
