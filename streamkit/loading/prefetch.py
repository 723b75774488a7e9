"""Making batches ahead, in order, within the budget."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

from streamkit.loading.buffers import Buffers
from streamkit.loading.schedule import Job, Pass
from streamkit.memory import pressure, registry
from streamkit.memory.ledger import PREFETCH, ledger


class Ready(NamedTuple):
    """A finished batch of `size` bytes, which took `scratch` more to make."""

    batch: Any
    samples: int
    size: int
    scratch: int


class Allowance:
    """One loader's share of the budget, and the buffers that live in it."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._ledger = book = ledger()
        self._row = row = book.claim(PREFETCH)
        self._size = self._scratch = self._workers = 0
        self.running = False
        self._allowed = -1
        self._depth = 0
        if row is not None:
            weakref.finalize(self, book.free_own, row).atexit = False

    def depth(self) -> int:
        """How many batches may be under way while the user works on one."""
        if self._allowed != self._ledger.allowed:
            self.fit()
        return self._depth

    def start(self, workers: int) -> None:
        self._workers, self.running = workers, True
        self.fit()

    def stop(self) -> None:
        self.running = False
        self.fit()

    def observe(self, size: int, scratch: int) -> bool:
        """Plan for the largest batch seen so far. Says whether this is it."""
        if larger := size > self._size or scratch > self._scratch:
            self._size, self._scratch = max(self._size, size), max(self._scratch, scratch)
            self.fit()
        return larger

    def give_up_buffers(self) -> None:
        if not self.running:
            self.buffers.trim(0)
            self._hold(0)

    def fit(self) -> None:
        """Choose the depth, claim its bytes, and have the caches make way."""
        book = self._ledger
        self._allowed = allowed = book.allowed
        if not self.running:
            if book.room() < 0:
                self.buffers.trim(0)
            self._hold(min(allowed, self.buffers.keep * self._size))
            return
        running = (loader for loader in registry.loaders if loader._allowance.running)
        others = sum(one._allowance._held() for one in running if one._allowance is not self)
        depth = 2 * self._workers if self._size else 0
        # A batch for each worker is worth most of the budget. More only smooths out hiccups.
        while depth and self._cost(depth) > (allowed - others) * (
            0.75 if depth <= self._workers else 0.125
        ):
            depth -= 1
        self._depth = depth
        cost = self._cost(depth)
        self.buffers.trim(depth + 1 if cost <= allowed - others else 0)
        self._hold(min(cost, max(0, allowed - others)))
        if book.room() < 0:
            for loader in registry.loaders:
                loader._allowance.give_up_buffers()
            pressure.fit_caches()

    def _cost(self, depth: int) -> int:
        # One more than the depth: a for loop lets go of a batch only after it has the next.
        return (depth + 1) * self._size + max(1, min(depth, self._workers)) * self._scratch

    def _held(self) -> int:
        return 0 if self._row is None else int(self._ledger.held[self._row])

    def _hold(self, size: int) -> None:
        if self._row is not None:
            self._ledger.held[self._row] = size


class Crew:
    """Threads that take jobs in turn, from position `first`. Results come out in job order.

    With `share`, a job gets the threads that no other job can use: at the first and the last batch,
    and when the budget allows few at once.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[Job], Ready]],
        fetch: Callable[[Job], list[Future[None]]],
        jobs: Pass,
        first: int,
        share: bool,
    ) -> None:
        self._fetch, self._share = fetch, share
        self._jobs, self._submitted, self._taken = jobs, first, first
        self._stopping = threading.Event()
        self._queues: list[tuple[SimpleQueue[Any], SimpleQueue[Any]]] = [
            (SimpleQueue(), SimpleQueue()) for _ in makers
        ]
        self._threads = [
            threading.Thread(
                target=_work,
                args=(make, *queues, self._stopping),
                name="streamkit-loader",
                daemon=True,
            )
            for make, queues in zip(makers, self._queues, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def ahead(self) -> int:
        return self._submitted - self._taken

    def submit(self, depth: int) -> None:
        while self.ahead < depth and self._submitted < len(self._jobs):
            job = self._jobs[self._submitted]
            at_once = min(depth, len(self._jobs) - self._submitted)
            if self._share and at_once < len(self._threads):
                job = job._replace(threads=len(self._threads) // at_once)
            self._queues[self._submitted % len(self._queues)][0].put((job, self._fetch(job)))
            self._submitted += 1

    def take(self) -> Ready:
        self.submit(1)
        result = self._queues[self._taken % len(self._queues)][1].get()
        self._taken += 1
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # or the traceback would hold itself, and its frames, in a cycle
        return result

    def stop(self) -> None:
        self._stopping.set()
        for inbox, _ in self._queues:
            inbox.put(None)

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(10)  # one stuck on a dead mount must not hang the notebook
        self._queues.clear()


def _work(
    make: Callable[[Job], Ready],
    inbox: SimpleQueue[Any],
    outbox: SimpleQueue[Any],
    stopping: threading.Event,
) -> None:
    while (item := inbox.get()) is not None and not stopping.is_set():
        try:
            job, fetches = item
            for fetch in fetches:  # first, or a worker process would fetch the same blocks again
                fetch.result()
            outbox.put(make(job))
        except BaseException as error:
            outbox.put(error)
