"""Making batches ahead, in order."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

import numpy as np

from streamkit.loading.devices import DeviceMover
from streamkit.sampling.plan import BatchRequest
from streamkit.util import stopwatch

Fetches = list[Future[None]]


class ReadyBatch(NamedTuple):
    """A finished batch of `size` bytes, which took `scratch` more to make."""

    batch: object
    samples: int
    size: int
    scratch: int
    laps: stopwatch.Laps = {}

    def sent_by(self, mover: DeviceMover | None) -> "ReadyBatch":
        if mover is None or not self.samples:
            return self
        sent = self._replace(batch=mover.send(self.batch), size=self.size * mover.host_cost)
        stopwatch.lap(stopwatch.TRANSFER)
        return sent

    def timed(self) -> "ReadyBatch":
        """With the laps of this thread, which has just made it."""
        return self._replace(laps=stopwatch.laps())


class Requests(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, step: int, /) -> BatchRequest: ...


class Prefetcher:
    """Threads that take requests in turn, from position `first`. Results come out in order.

    With `share`, a request gets the threads that no other can use: at the first and the last
    batch, and when the budget allows few at once.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[BatchRequest], ReadyBatch]],
        fetch: Callable[[np.ndarray], Fetches],
        plan: Requests,
        first: int,
        share: bool,
    ) -> None:
        self._fetch = fetch
        self._plan = plan
        self._share = share
        self._submitted = self._taken = first
        self._lanes = [_Lane(make) for make in makers]

    @property
    def ahead(self) -> int:
        return self._submitted - self._taken

    def submit(self, depth: int) -> None:
        while self.ahead < depth and self._submitted < len(self._plan):
            request = self._plan[self._submitted]
            at_once = min(depth, len(self._plan) - self._submitted)
            if self._share and at_once < len(self._lanes):
                request = request._replace(threads=len(self._lanes) // at_once)
            lane = self._lanes[self._submitted % len(self._lanes)]
            lane.inbox.put((request, self._fetch(request.indices)))
            self._submitted += 1

    def take(self, timeout: float | None) -> ReadyBatch:
        self.submit(1)
        try:
            result = self._lanes[self._taken % len(self._lanes)].outbox.get(timeout=timeout)
        except Empty:
            raise RuntimeError(
                f"The loader timed out after {timeout} seconds without a batch. Raise timeout=, or "
                "pass num_workers=0 and interrupt it to see where loading is stuck."
            ) from None
        self._taken += 1
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # or the traceback would hold itself, and its frames, in a cycle
        return result

    def stop(self) -> None:
        for lane in self._lanes:
            lane.stopping.set()
            lane.inbox.put(None)

    def join(self, seconds: float = 10) -> bool:
        """Says whether all threads have ended. One on a dead mount must not hang the notebook."""
        threads = [lane.thread for lane in self._lanes]
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(seconds)
        return not any(thread.is_alive() for thread in threads)


class _Lane:
    """One thread, with the requests that wait for it and the batches that it has made."""

    def __init__(self, make: Callable[[BatchRequest], ReadyBatch]) -> None:
        self.inbox: SimpleQueue[tuple[BatchRequest, Fetches] | None] = SimpleQueue()
        self.outbox: SimpleQueue[ReadyBatch | BaseException] = SimpleQueue()
        self.stopping = threading.Event()
        self.thread = threading.Thread(
            target=self._work, args=(make,), name="streamkit-loader", daemon=True
        )
        self.thread.start()

    def _work(self, make: Callable[[BatchRequest], ReadyBatch]) -> None:
        while (item := self.inbox.get()) is not None and not self.stopping.is_set():
            try:
                self.outbox.put(_fetched_and_made(make, *item))
            except BaseException as error:
                self.outbox.put(error)


def _fetched_and_made(
    make: Callable[[BatchRequest], ReadyBatch], request: BatchRequest, fetches: Fetches
) -> ReadyBatch:
    if not fetches:
        return make(request)
    start = time.perf_counter()
    for fetch in fetches:  # first, or a worker would fetch the same blocks again
        fetch.result()
    waited = time.perf_counter() - start
    ready = make(request)
    read = waited + ready.laps.get(stopwatch.READ, 0)
    return ready._replace(laps={**ready.laps, stopwatch.READ: read})
