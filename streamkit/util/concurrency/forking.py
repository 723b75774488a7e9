"""Forking safely beside threads, and keeping apart what a parent and its child own.

A child has only the thread that forked. A lock that another held, such as that of a module being
imported, stays locked in it for ever. So a fork waits until loader threads hold none.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from streamkit.util.concurrency import interrupts

T = TypeVar("T")

# Long enough for a thread to import torchvision.
_MOST_SECONDS = 10.0
_GLANCE = 0.001

_at_work: set[int] = set()
_forks: list[None] = []  # that are under way


class PerProcess(Generic[T]):
    """Gives each process its own result of `make`, such as a lock or sockets. A pickle has none."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}  # a child must not let go of its parent's either

    def __call__(self) -> T:
        pid = os.getpid()
        return self._made.get(pid) or self._made.setdefault(pid, self._make())

    def if_made(self) -> T | None:
        return self._made.get(os.getpid())

    def forget(self) -> None:
        self._made.pop(os.getpid(), None)

    def __reduce__(self) -> tuple[object, ...]:
        return PerProcess, (self._make,)


def finalize_here(owner: object, action: Callable[[], object], at_exit: bool = True) -> None:
    """Call `action` once `owner` has gone, unless it was only a forked child's copy."""
    pid = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == pid and action()).atexit = at_exit


def in_children(action: Callable[[], object]) -> None:
    """Call `action` in each child, as soon as it has been forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


@contextlib.contextmanager
def at_work() -> Iterator[None]:
    """Have forks wait for this thread to leave the block, or to call `give_way`."""
    me = threading.get_ident()
    _at_work.add(me)
    try:
        give_way()
        yield
    finally:
        _at_work.discard(me)


def give_way() -> None:
    """Stand still while another thread forks. The caller must hold no lock."""
    while _forks and (me := threading.get_ident()) in _at_work:
        _at_work.discard(me)
        while _forks:
            time.sleep(_GLANCE)
        _at_work.add(me)


def use_one_thread() -> None:
    """In a child, torch would wait for ever for threads that stayed with the parent."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setNumThreads(0)


@functools.cache
def use_one_thread_in_children() -> None:
    in_children(use_one_thread)


def _before_a_fork() -> None:
    _forks.append(None)
    me, deadline = {threading.get_ident()}, time.monotonic() + _MOST_SECONDS
    while _at_work - me and time.monotonic() < deadline and not interrupts.is_waiting():
        time.sleep(_GLANCE)


if hasattr(os, "register_at_fork"):
    # Those that follow a fork are built-in methods, which no interrupt can cut short.
    os.register_at_fork(
        before=_before_a_fork, after_in_parent=_forks.clear, after_in_child=_forks.clear
    )
    os.register_at_fork(after_in_child=_at_work.clear)
