"""The running machinery of one pass: threads, worker processes and the last step of each batch."""

import contextlib
import functools
import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from streamkit.datasets.randomness import globals_kept
from streamkit.datasets.tail import PixelBatch, flip
from streamkit.loading.batches import Made, Maker
from streamkit.loading.devices import Transfer
from streamkit.loading.prefetch import Allowance, Crew, Ready
from streamkit.loading.schedule import Job, Pass
from streamkit.loading.workers import Worker, pickled
from streamkit.memory.holders import measure

# A cached batch of up to this many bytes is made in less time than it takes to change threads.
_QUICK = 4 << 20


class Engine:
    """Gives the batches of `jobs` in order.

    It can be stopped between any two batches, from any thread. Batches follow from their seeds,
    so what was made ahead is simply made again when the next one is asked for.
    """

    def __init__(
        self,
        maker: Maker,
        jobs: Pass,
        workers: int,
        context: Any,
        allowance: Allowance,
        transfer: Transfer | None,
    ) -> None:
        self._maker, self._jobs, self._context, self._allowance = maker, jobs, context, allowance
        self._user_code = maker.has_user_code()
        if self._user_code and multiprocessing.current_process().daemon:
            workers = 0  # a daemon may not have children
        self._count = min(workers, len(jobs)) if self._user_code else workers
        self._transfer, self._quick = transfer, False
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
            job = self._jobs[self._taken]
            if self._quick and not self._maker.is_in_ram(job.indices):
                self._stop()  # the cache has shrunk, so there is work for threads again
            if not self._started:
                self._start()
            if self._crew is None:
                ready = self._make_here(job)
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
        small = 0 < samples * self._maker.weight[0] <= _QUICK and not self._user_code
        self._quick = small and self._maker.is_in_ram(self._jobs.rest(self._taken))
        self._allowance.start(count := 0 if self._quick else self._count)
        makers: Sequence[Callable[[Job], Made]] = [self._maker] * count
        if self._user_code and self._count:
            forks = self._context.get_start_method() == "fork"
            payload = self._maker if forks else pickled(self._maker)
            for _ in range(self._count):
                self._workers.append(Worker(self._context, payload))
            makers = self._workers
        if makers:
            finishers = [functools.partial(self._finish, make) for make in makers]
            self._crew = Crew(
                finishers, self._maker.fetch, self._jobs, self._taken, not self._workers
            )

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
        with globals_kept() if self._user_code else contextlib.nullcontext():
            return self._finish(self._maker, job)

    def _finish(self, make: Callable[[Job], Made], job: Job) -> Ready:
        batch, count = make(job)
        copies = 2 if isinstance(make, Worker) else 1
        if not isinstance(batch, PixelBatch):
            size = measure(batch)[0]
            return Ready(batch, count, size, copies * size)
        scratch = copies * math.prod(batch.pixels.shape)
        if self._transfer and self._transfer.takes_pixels:
            # Pinned buffers are rounded up to a power of two.
            return Ready(self._transfer.stage(batch), count, 2 * scratch // copies, scratch)
        tail, allocate = batch.tail, self._allowance.buffers.allocate
        if self._quick and tail.factors:
            # In the training thread, torch's own threads are free to help.
            pixels = flip(batch.pixels[:], batch.flips)
            images = torch.from_numpy(allocate(pixels.shape, np.float32))
            tail.on_tensor(torch.from_numpy(pixels), None, tail.factors, images)
        else:
            images = torch.from_numpy(tail.apply(batch.pixels, batch.flips, allocate, job.threads))
        return Ready([images, batch.labels], count, images.nbytes, scratch)
