"""Noticing that memory rises from fold to fold, and saying why."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from streamkit.memory.budget import gpu, registry, system
from streamkit.memory.budget.ledger import CACHE, ledger
from streamkit.memory.leaks.variables import Scan, Size
from streamkit.memory.release import bytes_outside_caches
from streamkit.util.text import format_size

# A smaller rise than this may be the allocator's, or a library's that is warming up.
LEAST_RISE = 16 << 20
# RAM that no variable explains must rise by this much twice running, or else this many times.
SURE_RISE, MOST_RISES = 100 << 20, 3
MEMORY = {"ram": "RAM", "gpu": "GPU memory"}
IN_NO_VARIABLE = "which no variable accounts for"


class _Reading(NamedTuple):
    used: Size
    scan: Scan


class FoldWatch:
    """Is shown the memory after each fold's release. The panel reads `registry.folds`."""

    def __init__(self) -> None:
        self._readings: list[_Reading] = []
        self._has_warned = False
        registry.folds.clear()

    def look(self, index: int, folds_left: int, found: Scan) -> str:
        """The verdict, the first time that there is one. Otherwise ""."""
        used = Size(bytes_outside_caches(), gpu.allocated())
        self._readings = [*self._readings[-MOST_RISES:], _Reading(used, found)]
        verdict = " ".join(filter(None, (self._judge(place, folds_left) for place in Size._fields)))
        registry.folds.append(registry.FoldMemory(index, *used, verdict))
        is_news = bool(verdict) and not self._has_warned
        self._has_warned |= is_news
        return verdict if is_news else ""

    def _judge(self, place: str, folds_left: int) -> str:
        in_use = _rises([getattr(reading.used, place) for reading in self._readings])
        in_variables = _rises([getattr(reading.scan.total, place) for reading in self._readings])
        # The allocator, or memory freed elsewhere, can hide some or all of the variables' rise.
        if not (rises := max(in_use, in_variables, key=lambda run: (len(run), sum(run)))):
            return ""
        rise, room = sum(rises) // len(rises), room_in(place)
        cause = self._cause(place, len(rises), sum(rises))
        is_exact = bool(cause) or place == "gpu"
        is_urgent = bool(cause) and rise * folds_left > room
        needed = 2 if is_exact or min(rises) >= SURE_RISE else MOST_RISES
        if len(rises) < needed and not is_urgent:
            return ""
        cause = cause or IN_NO_VARIABLE
        outlook = _outlook(folds_left, rise, room)
        return f"{MEMORY[place]} grows by {format_size(rise)} a fold, {cause}: {outlook}."

    def _cause(self, place: str, folds: int, rise: int) -> str:
        """The variable that has gained most, if that is much of the rise."""
        first, last = self._readings[-1 - folds].scan, self._readings[-1].scan
        gains = {
            name: getattr(size, place) - getattr(first.sizes.get(name, Size()), place)
            for name, size in last.sizes.items()
        }
        most = max(gains.values(), default=0)
        if most < rise / 4:
            return ""
        share = "mostly" if most > rise / 2 else "partly"
        return f"{share} in {with_advice(deepest_gainer(gains), last)}"


def deepest_gainer(gains: Mapping[str, int]) -> str:
    """The deepest path that has gained about as much as any."""
    most = max(gains.values())
    return max((name for name, gain in gains.items() if gain >= 0.9 * most), key=len)


def with_advice(name: str, found: Scan) -> str:
    advice = next((one.advice for one in found.holders if one.name == name), "")
    return f"{name} ({advice})" if advice else name


def _rises(levels: list[int]) -> list[int]:
    """The unbroken run of rises with which the levels end."""
    steps = [after - before for before, after in itertools.pairwise(levels)]
    return list(itertools.takewhile(lambda step: step >= LEAST_RISE, reversed(steps)))


def room_in(place: str) -> int:
    if place == "ram":
        return system.ram().available + ledger().total(CACHE)  # caches give way
    return min(((one.total or 0) - one.allocated for one in gpu.gpus() if one.allocated), default=0)


def _outlook(folds_left: int, rise: int, room: int) -> str:
    free = f"the {format_size(room)} that is free"
    if not folds_left:
        return f"no folds remain, and {room // rise:,} more would fit in {free}"
    remaining = f"the remaining {folds_left} folds" if folds_left > 1 else "the remaining fold"
    return f"{remaining} will {'fit' if rise * folds_left <= room else 'not fit'} in {free}"
