"""Having caches give way when the machine runs short of RAM."""

import logging
import threading
import time
from collections.abc import Collection
from typing import Protocol

from streamkit.errors import MemoryBudgetError
from streamkit.memory.budget import registry, system
from streamkit.memory.budget.ledger import CACHE, ledger
from streamkit.memory.budget.registry import Holder
from streamkit.util.concurrency import forking
from streamkit.util.concurrency.interrupts import shielded
from streamkit.util.text import format_size

# Caches leave this share of the limit free: room for what a fast allocator takes between looks.
_RESERVE = 0.10
_INTERVAL = 0.1
# The ceiling moves in steps, so that loaders do not plan their prefetch anew at every look.
_STEP = 16 << 20
# Smaller allocations are not worth a look at the system's counters.
_WORTH_CHECKING = 32 << 20


class Limiter(Protocol):
    """The guard, as the watching thread sees it."""

    def headroom(self) -> int:
        """How much more may be allocated before it raises."""

    def judge(self) -> None:
        """Raise in the main thread if there is none. The caches have given way already."""


guard: Limiter | None = None
_watcher: threading.Thread | None = None


@shielded()
def watch() -> None:
    """Keep an eye on free RAM for as long as there is a cache or a guard."""
    global _watcher
    if _needed() and not (_watcher and _watcher.is_alive()):
        _watcher = threading.Thread(target=_watch, name="streamkit-memory", daemon=True)
        _watcher.start()


@shielded()
def fit(sparing: Collection[Holder] = ()) -> None:
    """Shrink prefetch, then the least recently used caches, until the budget holds."""
    book = ledger()
    for holder in sorted(registry.holders, key=lambda one: (one.kind == CACHE, one.last_used)):
        if (room := book.room()) < 0 and holder.held and holder not in sparing:
            holder.shrink(holder.held + room)


def require(size: int, what: str) -> None:
    """Make sure that `size` more bytes fit in RAM, at the caches' expense, or say why not."""
    if size < _WORTH_CHECKING:
        return
    ram = system.ram()
    short = size + _WORTH_CHECKING - ram.available
    cached = ledger().total(CACHE)
    if short > cached:
        raise MemoryBudgetError(
            f"{what} needs {format_size(size)} of RAM, but only "
            f"{format_size(ram.available + cached)} of {format_size(ram.limit)} can be had, even "
            "without the caches. Use smaller samples or batches, or free memory: sk.release() "
            "names the variables that hold it."
        )
    take_from_caches(short)


def take_from_caches(size: int) -> None:
    for cache in sorted(registry.caches(), key=lambda cache: cache.last_used):
        if size > 0 and (before := cache.held):
            cache.shrink(before - size)
            size -= before - cache.held


def look() -> None:
    """Set the ceiling from free RAM, enforce it, and let the guard judge what is left."""
    book, ram, active = ledger(), system.ram(), guard
    spare = ram.available - int(_RESERVE * ram.limit)
    if active is not None:
        spare = min(spare, active.headroom() - _STEP)
    book.reap()
    if book.is_ours:
        book.set_ceiling((book.all_held() + spare) // _STEP * _STEP)
        if book.room() < 0:
            fit()
    else:  # a child with a guard of its own, which is no limit for its parent
        take_from_caches(-spare)
    if active is not None:
        active.judge()


def _watch() -> None:
    global _watcher
    has_failed = False
    while _needed():
        start = time.thread_time()
        try:
            look()
        except Exception:  # such as a moment without a free descriptor
            if not has_failed:
                logging.getLogger("streamkit").exception("Could not read memory use. Trying again.")
            has_failed = True
        cost = time.thread_time() - start
        time.sleep(min(0.5, max(10 * cost, _INTERVAL if guard is None else _INTERVAL / 5)))
    if ledger().is_ours:
        ledger().set_ceiling(None)
    _watcher = None
    watch()  # for one that was made just now, and saw this thread still alive


def _needed() -> bool:
    return guard is not None or (ledger().is_ours and bool(registry.caches()))


def _leave_the_guard_behind() -> None:
    global guard
    guard = None


forking.in_children(_leave_the_guard_behind)
