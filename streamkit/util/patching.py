"""Changing what the whole process shares for a moment: attributes, and the warning filters."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

from streamkit.util.concurrency.forking import PerProcess
from streamkit.util.concurrency.interrupts import exposed, shielded

P = ParamSpec("P")
T = TypeVar("T")

_INHERITED = object()


class Patch(NamedTuple):
    """`wrap` makes the replacement from the original, and must act as that for other threads."""

    owner: object
    name: str
    wrap: Callable[[Any], object]


@dataclass
class _Applied:
    original: object
    users: int = 0


_applied: dict[tuple[int, str], _Applied] = {}
_lock = PerProcess(threading.RLock)


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Apply the patches for the block. The last thread to leave puts the originals back."""
    applied: list[Patch] = []
    try:
        with _lock():
            for patch in patches:
                _apply(patch)
                applied.append(patch)
        yield
    finally:
        with _lock():
            for patch in applied:
                _withdraw(patch)


def without_warnings(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    with shielded(), warnings.catch_warnings(), exposed():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def _apply(patch: Patch) -> None:
    owner, name, wrap = patch
    if (id(owner), name) not in _applied:
        _applied[id(owner), name] = _Applied(vars(owner).get(name, _INHERITED))
        setattr(owner, name, _wrapped(wrap, getattr(owner, name)))
    _applied[id(owner), name].users += 1


@functools.lru_cache(64)
def _wrapped(wrap: Callable[[Any], object], original: Hashable) -> object:
    return wrap(original)


def _withdraw(patch: Patch) -> None:
    owner, name, _ = patch
    applied = _applied[id(owner), name]
    applied.users -= 1
    if not applied.users:
        del _applied[id(owner), name]
        if applied.original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, applied.original)
