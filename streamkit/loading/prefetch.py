"""Making batches ahead, in order."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from streamkit.sampling.schedule import BatchRequest, EpochPlan

Fetches = list[Future[None]]


class ReadyBatch(NamedTuple):
    """A finished batch of `size` bytes, which took `scratch` more to make."""

    batch: object
    samples: int
    size: int
    scratch: int


class Prefetcher:
    """Threads that take requests in turn, from position `first`. Results come out in order.

    With `share`, a request gets the threads that no other can use: at the first and the last
    batch, and when the budget allows few at once.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[BatchRequest], ReadyBatch]],
        fetch: Callable[[np.ndarray], Fetches],
        plan: EpochPlan,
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

    def take(self) -> ReadyBatch:
        self.submit(1)
        result = self._lanes[self._taken % len(self._lanes)].outbox.get()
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

    def join(self) -> None:
        while self._lanes:
            if (thread := self._lanes.pop().thread) is not threading.current_thread():
                thread.join(10)  # one stuck on a dead mount must not hang the notebook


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
                request, fetches = item
                for fetch in fetches:  # first, or a worker would fetch the same blocks again
                    fetch.result()
                self.outbox.put(make(request))
            except BaseException as error:
                self.outbox.put(error)
