"""The running machinery of one pass: threads, worker processes and the last step of each batch."""

import functools
import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from streamkit.datasets.randomness import globals_kept
from streamkit.datasets.tail import PixelBatch
from streamkit.loading.batches import Made, Maker
from streamkit.loading.buffers import Buffers
from streamkit.loading.prefetch import Allowance, Crew, Ready
from streamkit.loading.schedule import Job, Pass
from streamkit.loading.workers import Worker, pickled
from streamkit.memory.holders import measure


class Engine:
    """Gives the batches of `jobs` in order.

    It can be stopped between any two batches, from any thread. Batches follow from their seeds,
    so what was made ahead is simply made again when the next one is asked for.
    """

    def __init__(
        self, maker: Maker, jobs: Pass, workers: int, context: Any, allowance: Allowance
    ) -> None:
        self._maker, self._jobs, self._context, self._allowance = maker, jobs, context, allowance
        self._user_code = maker.has_user_code()
        if self._user_code and multiprocessing.current_process().daemon:
            workers = 0  # a daemon may not have children
        self._count = min(workers, len(jobs))
        self._taken = 0
        self._crew: Crew | None = None
        self._workers: list[Worker] = []
        self._started = False
        self._busy = threading.Lock()
        self._owner = os.getpid()

    def take(self) -> Ready:
        with self._busy:
            if self._crew and self._crew.ahead > self._allowance.depth() + self._count:
                self._stop()  # the budget has shrunk under what was made ahead
            if not self._started:
                self._start()
            if self._crew is None:
                ready = self._make_here(self._jobs[self._taken])
            else:
                self._crew.submit(self._allowance.depth())
                ready = self._crew.take()
            self._taken += 1
            if self._allowance.observe(ready.size, ready.scratch):
                self._maker.weight = ready.size // ready.samples, ready.scratch // ready.samples
            if self._crew:
                self._crew.submit(self._allowance.depth())
            return ready

    @property
    def overdrawn(self) -> bool:
        """Whether more is under way than the budget now allows."""
        crew = self._crew
        return crew is not None and crew.ahead > self._allowance.depth()

    def stop(self) -> None:
        """End the threads and processes, unless someone is waiting on them right now."""
        if os.getpid() == self._owner and self._busy.acquire(blocking=False):
            try:
                self._stop()
            finally:
                self._busy.release()

    def _start(self) -> None:
        self._started = True
        samples = len(self._jobs[self._taken].indices)
        self._allowance.observe(*(samples * size for size in self._maker.weight))
        self._allowance.start(self._count)
        makers: Sequence[Callable[[Job], Made]] = [self._maker] * self._count
        if self._user_code and self._count:
            forks = self._context.get_start_method() == "fork"
            payload = self._maker if forks else pickled(self._maker)
            for _ in range(self._count):
                self._workers.append(Worker(self._context, payload))
            makers = self._workers
        if makers:
            buffers = self._allowance.buffers
            finishers = [functools.partial(_finish, make, buffers) for make in makers]
            self._crew = Crew(finishers, self._maker.fetch, self._jobs, self._taken)

    def _stop(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.stop()
        while self._workers:
            self._workers.pop().kill()
        if crew:
            crew.join()
        if self._started:
            self._started = False
            self._allowance.stop()

    def _make_here(self, job: Job) -> Ready:
        if not self._user_code:
            return _finish(self._maker, self._allowance.buffers, job)
        with globals_kept():
            return _finish(self._maker, self._allowance.buffers, job)


def _finish(make: Callable[[Job], Made], buffers: Buffers, job: Job) -> Ready:
    batch, count = make(job)
    copies = 2 if isinstance(make, Worker) else 1
    if not isinstance(batch, PixelBatch):
        size = measure(batch)[0]
        return Ready(batch, count, size, copies * size)
    images = batch.tail.apply(batch.pixels, batch.flips, buffers.allocate)
    scratch = 2 * copies * math.prod(batch.pixels.shape)
    return Ready([torch.from_numpy(images), batch.labels], count, images.nbytes, scratch)
