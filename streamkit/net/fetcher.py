"""The threads that ask remote hosts, for all of a process's files.

No request is made in the caller's own thread, where an interrupt could leave the locks of the
shared connections held.
"""

import collections
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from streamkit.util import stopping
from streamkit.util.interrupts import shielded

T = TypeVar("T")

CONNECTIONS = 16


class _Fetcher:
    """Threads start when there is work, and end when there is none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = collections.deque[tuple[Callable[[], object], stopping.Stop, Future[Any]]]()
        self._threads = 0

    def submit(self, action: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._jobs.append((action, stopping.current(), future))
            wants_a_thread = self._threads < CONNECTIONS
            self._threads += wants_a_thread
        if wants_a_thread:
            threading.Thread(target=self._work, name="streamkit-fetch", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            _run(*job)
            del job


def _run(action: Callable[[], T], stop: stopping.Stop, future: Future[T]) -> None:
    with stop.applied():
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)


_fetchers: dict[int, _Fetcher] = {}  # by process


@shielded()
def submit(action: Callable[[], T]) -> Future[T]:
    """Start `action`. It is stopped if the caller is."""
    fetcher = _fetchers.get(os.getpid()) or _fetchers.setdefault(os.getpid(), _Fetcher())
    return fetcher.submit(action)


@shielded()
def run(action: Callable[[], T]) -> T:
    while True:
        try:
            return stopping.result_of(submit(action))
        except stopping.Stopped:
            stopping.check()  # or it was another thread's interrupt, and we ask again
