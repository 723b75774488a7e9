"""Choosing a few of many objects to stand for the rest."""

import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Sizes are asked of each item, at the speed of C, up to this many. One may dwarf all the others.
_MOST_SIZED = 100_000
_NBYTES = operator.attrgetter("nbytes")


def pick(importance: np.ndarray, count: int) -> tuple[list[int], list[float]]:
    """About `count` positions, the important ones more likely, and how many each stands for."""
    chances = np.minimum(1, importance * (count / importance.sum()))
    picked = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + 0.5), prepend=0))
    return picked.tolist(), (1 / chances[picked]).tolist()


def pick_among(items: Sequence[object], count: int) -> tuple[list[int], list[float]]:
    """`pick`, with every type represented, and large items preferred."""
    kinds = set(map(type, items))
    if len(items) > _MOST_SIZED or (len(kinds) == 1 and not _sizer(next(iter(kinds)))):
        return _pick_evenly(items, count, kinds)
    marks = np.fromiter(map(id, map(type, items)), np.int64, len(items))
    importance = np.ones(len(items))
    for kind in kinds if len(kinds) < 20 else ():
        (where,) = np.nonzero(marks == id(kind))
        shares = np.ones(len(where))
        if size_of := _sizer(kind):
            sizes = np.fromiter(map(size_of, map(items.__getitem__, where.tolist())), float)
            shares += sizes / max(sizes.mean(), 1)
        importance[where] = shares / shares.sum()
    return pick(importance, count)


def _pick_evenly(
    items: Sequence[object], count: int, kinds: set[type]
) -> tuple[list[int], list[float]]:
    """And then look for the types that chance has missed, such as one array among numbers."""
    jitter = np.random.default_rng(0).random(count) if len(kinds) > 1 else 0.5
    positions = ((np.arange(count) + jitter) * (len(items) / count)).astype(int).tolist()
    weights = [len(items) / count] * count
    if missed := kinds - {type(items[at]) for at in positions}:
        is_rare = map(missed.__contains__, map(type, items))
        rare = list(itertools.compress(range(len(items)), is_rare))
        step = 1 + len(rare) // count
        positions += rare[::step]
        weights += [step] * len(rare[::step])
    return positions, weights


def _sizer(kind: type) -> Callable[[Any], int] | None:
    """Only for these very classes: a subclass may have code of the user's."""
    if kind is np.ndarray:
        return _NBYTES
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return operator.methodcaller("numel")
    return len if any(kind is one for one in (list, tuple, dict, bytes, str)) else None
