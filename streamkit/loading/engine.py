"""The running machinery of one pass: threads, worker processes and the last step of each batch."""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch

from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.batches import BatchMaker, MadeBatch
from streamkit.loading.crew import Crew
from streamkit.loading.devices import on_the_cpu
from streamkit.loading.options import LoadOptions
from streamkit.loading.prefetch import Prefetcher, ReadyBatch
from streamkit.loading.quick import QuickBatches
from streamkit.loading.workers import Worker
from streamkit.memory.making import current_tab
from streamkit.memory.sizing.walk import ram_held_by
from streamkit.memory.system import reuse_heap
from streamkit.pipeline.batching import NotCached, PixelBatch
from streamkit.pipeline.pipeline import Weight
from streamkit.pipeline.weighing import size_of
from streamkit.sampling.plan import BatchRequest, EpochPlan
from streamkit.util import stopwatch
from streamkit.util.interrupts import shielded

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
        options: LoadOptions,
        allowance: PrefetchAllowance,
        crew: Crew,
    ) -> None:
        self._maker = maker
        self._plan = plan
        self._options = options
        self._allowance = allowance
        self._crew = crew
        self._mover = options.mover
        self._trusts_the_cache = True
        self._may_be_quick = True
        self._quick: QuickBatches | None = None
        self._taken = plan.delivered
        self._started = False
        self._busy = threading.Lock()
        self._owner = os.getpid()

    @property
    def ahead(self) -> int:
        return self._crew.ahead

    @shielded()
    def take(self) -> ReadyBatch | None:
        if self._taken == len(self._plan):
            return None
        with self._busy:
            crew = self._crew
            if crew.prefetcher and self.ahead > self._allowance.depth() + self._options.workers:
                self._stop()  # the budget has shrunk under what was made ahead
            try:
                ready = self._next()
            except NotCached:  # released since the pass began, so the user's code must run again
                self._stop()
                self._trusts_the_cache = False
                ready = self._next()
            self._taken += 1
            if self._allowance.observe(ready.size, ready.scratch, ready.decode):
                each = ready.size // ready.samples, ready.scratch // ready.samples
                self._maker.pipeline.weight = Weight(*each)
                reuse_heap(ready.scratch)
            if crew.prefetcher:
                crew.prefetcher.submit(self._allowance.depth())
            return ready

    def count_delivery(self) -> None:
        self._plan.delivered += 1

    @shielded()
    def stop(self) -> None:
        """End the threads and processes, unless someone is waiting on them right now."""
        if os.getpid() == self._owner and self._busy.acquire(blocking=False):
            try:
                self._stop()
            finally:
                self._busy.release()

    close = stop

    @shielded()
    def spare_workers(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._busy:
            if self._options.persistent:
                self._crew.put_by(self._maker.pipeline, None)
            elif self._taken == len(self._plan) and self._can_reuse_workers:
                self._crew.put_by(self._maker.pipeline, _WAIT)

    @property
    def _can_reuse_workers(self) -> bool:
        return self._maker.has_no_state and self._options.worker_init is None

    def _next(self) -> ReadyBatch:
        if not self._started:
            self._start()
        if self._quick:
            if made := self._quick.take():
                return _with_tail_done(*made, copies=1).sent_by(self._mover)
            self._stop()  # the cache has shrunk, so there is work for threads again
            self._may_be_quick = False
            self._start()
        if (prefetcher := self._crew.prefetcher) is None:
            return self._finish(self._maker, self._plan[self._taken])
        prefetcher.submit(self._allowance.depth())
        return prefetcher.take(self._options.timeout)

    def _start(self) -> None:
        self._started = True
        options, coming = self._options, self._plan.rest(self._taken)
        in_processes = self._maker.plan_for(coming, self._trusts_the_cache)
        samples, weight = len(self._plan[self._taken].indices), self._maker.pipeline.weight
        is_quick = not in_processes and self._is_quick(samples * weight.size, coming)
        if options.processes and self._wants_processes(0 if is_quick else len(coming)):
            in_processes = True
        count = options.processes if in_processes else options.workers
        if in_processes and options.worker_init is None and not options.persistent:
            count = min(count, len(self._plan))
        self._allowance.observe(samples * weight.size, samples * weight.scratch)
        if is_quick and not in_processes:
            buffers = self._allowance.buffers
            self._quick = QuickBatches(self._maker, self._plan, self._taken, buffers)
            count = 0
        self._allowance.start(self, count, options.prefetch_factor)
        if count:
            self._start_prefetching(count, in_processes)

    def _wants_processes(self, samples: int) -> bool:
        """For known steps, which give the same in threads. Other start methods cost seconds."""
        pays = self._options.forks and samples >= _WORTH_FORKING
        is_asked_for = self._options.worker_init is not None
        return is_asked_for or (pays and self._maker.pipeline.steps_hold_the_gil)

    def _is_quick(self, size: int, coming: np.ndarray) -> bool:
        sends_ahead = self._mover is not None and self._mover.takes_pixels
        if sends_ahead or not (self._may_be_quick and 0 < size <= _QUICK):
            return False
        return self._maker.needs_only_tail(coming)

    def _start_prefetching(self, count: int, in_processes: bool) -> None:
        pipeline = self._maker.pipeline
        makers: Sequence[Callable[[BatchRequest], MadeBatch]] = [self._maker] * count
        if in_processes:
            self._crew.hire(count, self._maker, self._plan.worker_seed, pipeline.gives_the_same_as)
            makers = self._crew.workers
        self._crew.prefetcher = Prefetcher(
            [functools.partial(self._finish, make) for make in makers],
            pipeline.fetch,
            self._plan,
            self._taken,
            self._allowance.meter(self._taken),
            share=not in_processes,
        )

    def _stop(self) -> None:
        self._quick = None
        self._crew.dismiss()
        if self._started:
            self._started = False
            self._allowance.stop()

    def _finish(
        self, make: Callable[[BatchRequest], MadeBatch], request: BatchRequest
    ) -> ReadyBatch:
        with on_the_cpu():
            stopwatch.start()
            made = make(request)
            stopwatch.lap(stopwatch.COLLATE)
            copies = 2 if isinstance(make, Worker) else 1
            ready = self._weighed(made, request.threads, copies)
            return ready.sent_by(self._mover).timed()

    def _weighed(self, made: MadeBatch, threads: int, copies: int) -> ReadyBatch:
        """And with its tail run, unless the device will do that."""
        batch, count = made
        if not isinstance(batch, PixelBatch):
            size = ram_held_by(batch)
            return ReadyBatch(batch, count, size, copies * size)
        if self._mover and self._mover.takes_pixels:
            size = math.prod(batch.pixels.shape) + _size_of_rest(batch)
            return ReadyBatch(batch, count, size, copies * size)
        if tab := current_tab():
            tab.keep(math.prod(batch.pixels.shape) * (4 if batch.tail.factors else 1))
        images = batch.tail.apply(
            batch.pixels, batch.flips, self._allowance.buffers.allocate, threads
        )
        stopwatch.lap(self._maker.pipeline.plan.tail_name)
        return _with_tail_done(batch, torch.from_numpy(images), copies)


def _with_tail_done(batch: PixelBatch, images: torch.Tensor, copies: int) -> ReadyBatch:
    rest = _size_of_rest(batch)
    size, scratch = images.nbytes + rest, copies * (images.numel() + rest)
    return ReadyBatch(batch.with_images(images), images.shape[0], size, scratch)


def _size_of_rest(batch: PixelBatch) -> int:
    return 0 if batch.collated else size_of(batch.rest)  # labels alone weigh nothing
