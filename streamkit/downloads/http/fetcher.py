"""The threads that ask remote hosts, for all of a process's files.

No request is made in the caller's own thread, where an interrupt could leave the locks of the
shared connections held.
"""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from streamkit.util.concurrency import forking, stopping, threads
from streamkit.util.concurrency.interrupts import shielded

T = TypeVar("T")

CONNECTIONS = 16


class _Fetcher:
    """A pool whose threads start when there is work, and end when there is none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = collections.deque[tuple[Future[Any], Callable[[], object], stopping.Stop]]()
        self._threads = 0

    def submit(self, action: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._jobs.append((future, action, stopping.current()))
            wants_a_thread = self._threads < CONNECTIONS
            if wants_a_thread:
                self._threads += 1
        if wants_a_thread:
            threads.Helper(self._work, "fetch")
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            threads.settle(*job)
            del job


_fetcher = forking.PerProcess(_Fetcher)


@shielded()
def submit(action: Callable[[], T]) -> Future[T]:
    """Start `action`. It is stopped if the caller is."""
    return _fetcher().submit(action)


@shielded()
def run(action: Callable[[], T]) -> T:
    """The result of `action`, which one of the threads runs."""
    while True:
        try:
            return stopping.result_of(submit(action))
        except stopping.Stopped:
            stopping.check()  # or it was another thread's interrupt, and we ask again
