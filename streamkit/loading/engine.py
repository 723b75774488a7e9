"""The running machinery of one pass: threads, worker processes and the last step of each batch."""

import functools
import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence

import torch

from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.batches import BatchMaker, MadeBatch
from streamkit.loading.devices import DeviceMover, on_the_cpu
from streamkit.loading.pool import WaitingWorkers
from streamkit.loading.prefetch import Prefetcher, ReadyBatch
from streamkit.loading.quick import QuickBatches
from streamkit.loading.workers import Context, Worker, kill_all, pickled
from streamkit.memory.variables import measure
from streamkit.pipeline.batching import NotCached, PixelBatch
from streamkit.pipeline.pipeline import Weight
from streamkit.sampling.schedule import BatchRequest, EpochPlan

# A cached batch of up to this many bytes is made in less time than it takes to change threads.
_QUICK = 4 << 20
# The samples in a pass from which forking pays, and the seconds for which idle workers are kept.
_WORTH_FORKING = 512
_WAIT = 2.0


class Engine:
    """Gives the batches of `plan` in order.

    It can be stopped between any two batches, from any thread. Batches follow from their seeds,
    so what was made ahead is simply made again when the next one is asked for.
    """

    def __init__(
        self,
        maker: BatchMaker,
        plan: EpochPlan,
        workers: int,
        context: Context,
        allowance: PrefetchAllowance,
        waiting: WaitingWorkers,
        mover: DeviceMover | None,
    ) -> None:
        self._maker = maker
        self._plan = plan
        self._context = context
        self._allowance = allowance
        self._waiting = waiting
        self._mover = mover
        self._most_workers = workers
        self._count = 0
        self._in_processes = False
        self._trusts_the_cache = True
        self._may_be_quick = True
        self._quick: QuickBatches | None = None
        self._taken = 0
        self._prefetcher: Prefetcher | None = None
        self._workers: list[Worker] = []
        self._started = False
        self._busy = threading.Lock()
        self._owner = os.getpid()

    @property
    def ahead(self) -> int:
        prefetcher = self._prefetcher
        return prefetcher.ahead if prefetcher else 0

    def take(self) -> ReadyBatch:
        with self._busy:
            if self._prefetcher and self.ahead > self._allowance.depth() + self._count:
                self._stop()  # the budget has shrunk under what was made ahead
            try:
                ready = self._next()
            except NotCached:  # released since the pass began, so the user's code must run again
                self._stop()
                self._trusts_the_cache = False
                ready = self._next()
            self._taken += 1
            if self._allowance.observe(ready.size, ready.scratch):
                each = ready.size // ready.samples, ready.scratch // ready.samples
                self._maker.pipeline.weight = Weight(*each)
            if self._prefetcher:
                self._prefetcher.submit(self._allowance.depth())
            return ready

    def stop(self) -> None:
        """End the threads and processes, unless someone is waiting on them right now."""
        if os.getpid() == self._owner and self._busy.acquire(blocking=False):
            try:
                self._stop()
            finally:
                self._busy.release()

    def _next(self) -> ReadyBatch:
        if not self._started:
            self._start()
        if self._quick:
            if made := self._quick.take():
                return self._with_tail_done(*made, copies=1)
            self._stop()  # the cache has shrunk, so there is work for threads again
            self._may_be_quick = False
            self._start()
        if self._prefetcher is None:
            return self._finish(self._maker, self._plan[self._taken])
        self._prefetcher.submit(self._allowance.depth())
        return self._prefetcher.take()

    def _start(self) -> None:
        self._started = True
        coming = self._plan.rest(self._taken)
        needs_processes = self._maker.plan_for(coming, self._trusts_the_cache)
        may_start = not multiprocessing.current_process().daemon
        self._in_processes = needs_processes or (may_start and self._processes_pay(len(coming)))
        self._count = self._most_workers
        if self._in_processes:
            self._count = min(self._count, len(self._plan)) if may_start else 0
        samples, weight = len(self._plan[self._taken].indices), self._maker.pipeline.weight
        self._allowance.observe(samples * weight.size, samples * weight.scratch)
        small = 0 < samples * weight.size <= _QUICK and not self._in_processes
        small &= not (self._mover and self._mover.takes_pixels)  # threads send batches ahead
        if small and self._may_be_quick and self._maker.needs_only_tail(coming):
            buffers = self._allowance.buffers
            self._quick = QuickBatches(self._maker, self._plan, self._taken, buffers)
        count = 0 if self._quick else self._count
        self._allowance.start(self, count)
        if not count:
            return
        makers: Sequence[Callable[[BatchRequest], MadeBatch]] = [self._maker] * count
        if self._in_processes:
            self._start_workers()
            makers = self._workers
        self._prefetcher = Prefetcher(
            [functools.partial(self._finish, make) for make in makers],
            self._maker.pipeline.fetch,
            self._plan,
            self._taken,
            share=not self._workers,
        )

    def _processes_pay(self, samples: int) -> bool:
        """For known steps, which give the same in threads. Other start methods cost seconds."""
        forks = self._context.get_start_method() == "fork"
        return forks and samples >= _WORTH_FORKING and self._maker.pipeline.steps_hold_the_gil

    def _start_workers(self) -> None:
        self._workers = self._waiting.take(self._maker.pipeline)
        if len(self._workers) == self._count:
            return
        kill_all(self._workers)
        payload: BatchMaker | bytes = self._maker
        if self._context.get_start_method() == "fork":
            self._maker.ready_to_fork()
        else:
            payload = pickled(self._maker)
        for _ in range(self._count):
            self._workers.append(Worker(self._context, payload))

    def _stop(self) -> None:
        self._quick = None
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop()
        if self._workers and self._taken == len(self._plan) and self._maker.has_no_state:
            self._waiting.keep(self._workers, self._maker.pipeline, _WAIT)
            self._workers = []
        kill_all(self._workers)
        if prefetcher:
            prefetcher.join()
        if self._started:
            self._started = False
            self._allowance.stop()

    def _finish(
        self, make: Callable[[BatchRequest], MadeBatch], request: BatchRequest
    ) -> ReadyBatch:
        copies = 2 if isinstance(make, Worker) else 1
        with on_the_cpu():
            batch, count = make(request)
            if not isinstance(batch, PixelBatch):
                size = measure(batch)[0]
                return self._sent(ReadyBatch(batch, count, size, copies * size))
            if self._mover and self._mover.takes_pixels:
                size = math.prod(batch.pixels.shape) + _size_of_rest(batch)
                return self._sent(ReadyBatch(batch, count, size, copies * size))
            allocate = self._allowance.buffers.allocate
            images = batch.tail.apply(batch.pixels, batch.flips, allocate, request.threads)
            return self._with_tail_done(batch, torch.from_numpy(images), copies)

    def _with_tail_done(self, batch: PixelBatch, images: torch.Tensor, copies: int) -> ReadyBatch:
        rest = _size_of_rest(batch)
        size, scratch = images.nbytes + rest, copies * (images.numel() + rest)
        return self._sent(ReadyBatch(batch.with_images(images), images.shape[0], size, scratch))

    def _sent(self, ready: ReadyBatch) -> ReadyBatch:
        if self._mover is None or not ready.samples:
            return ready
        size = ready.size * self._mover.host_cost
        return ready._replace(batch=self._mover.send(ready.batch), size=size)


def _size_of_rest(batch: PixelBatch) -> int:
    return 0 if batch.collated else measure(batch.rest)[0]  # labels alone weigh nothing
