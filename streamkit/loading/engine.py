"""Getting the batches of one pass made, for a dataset with an index or for a stream."""

import collections
import dataclasses
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from streamkit.datasets.pipeline.batching import HeadStart, PixelBatch
from streamkit.datasets.pipeline.pipeline import Weight
from streamkit.datasets.pipeline.placement import Place, Placement, Work, choose_place
from streamkit.datasets.pipeline.values import size_of
from streamkit.errors import StreamkitError
from streamkit.loading.batches import PipelineMaker, QuickBatches
from streamkit.loading.devices import on_the_cpu
from streamkit.loading.makers import MadeBatch, Maker, StreamMaker
from streamkit.loading.order.requests import BatchRequest, PassRequests
from streamkit.loading.prefetch import LoadOptions, Prefetcher, ReadyBatch, RequestAt, Workers
from streamkit.loading.worker import WorkerTraceback
from streamkit.memory.budget.making import current_account
from streamkit.memory.budget.system import reuse_heap
from streamkit.memory.leaks.walk import ram_held_by
from streamkit.util import stopwatch
from streamkit.util.concurrency import stopping
from streamkit.util.concurrency.interrupts import shielded

# A cached batch of up to this many bytes is made in less time than it takes to change threads.
_QUICK = 4 << 20
# The seconds for which processes that hold none of the user's state wait for another pass.
_WAIT = 2.0

Make = Callable[[BatchRequest], MadeBatch]


class Engine(ABC):
    """Gives the batches of one pass in order, made where `placement` says."""

    placement = Placement(Place.CALLER, "")

    def __init__(self, maker: Maker, options: LoadOptions, workers: Workers) -> None:
        self._maker = maker
        self._options = options
        self._allowance = workers.allowance
        self._workers = workers
        self._taken = 0

    @abstractmethod
    def take(self) -> ReadyBatch | None:
        """The next batch, or None at the end."""

    @abstractmethod
    def count_delivery(self) -> None:
        """Note that the user has been given the batch that was taken last."""

    @abstractmethod
    def stop(self) -> None:
        """Free what was made ahead, if the pass can go on without it. Any thread may call this."""

    @abstractmethod
    def close(self) -> None:
        """End the pass's threads and processes."""

    @property
    def ahead(self) -> int:
        """How many batches are under way."""
        prefetcher = self._workers.prefetcher
        return prefetcher.ahead if prefetcher else 0

    @shielded()
    def spare_workers(self) -> None:
        """Let the processes wait for the next pass, after this one has ended without a fault."""
        if self._options.persistent and self._allowance.is_ours:
            self._workers.keep(self._maker, None)

    def _start_workers(self, count: int, request_at: RequestAt, seed: int) -> None:
        makers: Sequence[Make] = [self._maker] * count
        in_processes = self.placement.place is Place.PROCESSES
        if in_processes:
            self._workers.start_processes(count, self._maker, self._options, seed)
            allocate = self._allowance.buffers.allocate
            makers = [functools.partial(one.make, allocate) for one in self._workers.processes]
        self._workers.prefetcher = Prefetcher(
            [functools.partial(self._make_ahead, make) for make in makers],
            self._maker.fetch,
            request_at,
            self._taken,
            self._allowance.meter(self._taken),
            share=not in_processes,
        )

    def _make_ahead(self, make: Make, request: BatchRequest) -> ReadyBatch:
        with on_the_cpu():
            return self._make(make, request)

    def _make(self, make: Make, request: BatchRequest) -> ReadyBatch:
        """The batch with its tail run and its size known, on its way to the device."""
        stopwatch.start()
        batch, count, is_skipped = make(request)
        stopwatch.lap(stopwatch.COLLATE)
        in_a_process = self.placement.place is Place.PROCESSES and current_account() is not None
        copies = 2 if in_a_process else 1
        if isinstance(batch, HeadStart):
            return ReadyBatch(batch, count, batch.size, (copies - 1) * batch.size).timed()
        if isinstance(batch, PixelBatch):
            ready = self._with_tail(batch, request.threads, copies)
        else:
            is_made_ahead = self.placement.place is not Place.CALLER
            size = ram_held_by(batch) if is_made_ahead else size_of(batch)
            ready = ReadyBatch(batch, count, size, copies * size, is_skipped=is_skipped)
        return ready.sent_by(self._options.mover).timed()

    def _with_tail(self, batch: PixelBatch, threads: int, copies: int) -> ReadyBatch:
        """Run the tail, unless the device will do that."""
        values = math.prod(batch.pixels.shape)
        if self._options.mover and self._options.mover.takes_pixels:
            size = values + _size_of_rest(batch)
            return ReadyBatch(batch, batch.pixels.shape[0], size, copies * size)
        if account := current_account():
            account.keep(values * (4 if batch.tail.factors else 1))
        allocate = self._allowance.buffers.allocate
        images = batch.tail.apply(batch.pixels, batch.flips, allocate, threads)
        stopwatch.lap(batch.tail.name)
        return _with_tail_done(batch, torch.from_numpy(images), copies)


def _with_tail_done(batch: PixelBatch, images: torch.Tensor, copies: int) -> ReadyBatch:
    rest = _size_of_rest(batch)
    size, scratch = images.nbytes + rest, copies * (images.numel() + rest)
    return ReadyBatch(batch.with_images(images), images.shape[0], size, scratch)


def _size_of_rest(batch: PixelBatch) -> int:
    return 0 if batch.collated else size_of(batch.rest)  # labels alone weigh nothing


class IndexedEngine(Engine):
    """Gives the batches of `requests`.

    It can be stopped between any two batches, from any thread. Batches follow from their seeds,
    so what was made ahead is simply made again when the next one is asked for.
    """

    def __init__(
        self, requests: PassRequests, maker: Maker, options: LoadOptions, workers: Workers
    ) -> None:
        super().__init__(maker, options, workers)
        self._requests = requests
        self._taken = requests.delivered
        self._work = Work(0)
        self._quick: QuickBatches | None = None
        self._may_be_quick = True
        self._started = False
        self._busy = threading.Lock()
        self._stopping_threads: list[int] = []

    @shielded()
    def take(self) -> ReadyBatch | None:
        if (request := self._request(self._taken)) is None:
            return None
        with self._busy:
            if self.ahead and self.ahead > self._allowance.depth() + self._options.workers:
                self._stop()  # the budget has shrunk under what was made ahead
            ready = self._next(request)
            self._taken += 1
            is_largest = self._allowance.observe(ready.size, ready.scratch, ready.decode)
            if is_largest and (count := ready.samples):
                if not self._maker.weight.size and self.ahead > self._allowance.depth():
                    self._stop()  # what the others began before the size was known does not fit
                self._maker.weight = Weight(ready.size // count, ready.scratch // count)
                reuse_heap(ready.scratch)
            if prefetcher := self._workers.prefetcher:
                prefetcher.submit(self._allowance.depth())
            return ready

    def count_delivery(self) -> None:
        self._requests.delivered += 1

    @shielded()
    def stop(self) -> None:
        """End the threads and processes, unless someone is waiting on them right now."""
        self._stopping_threads.append(threading.get_ident())
        is_ours_to_stop = self._allowance.is_ours and self._busy.acquire(blocking=False)
        try:
            if is_ours_to_stop:
                self._stop()
        finally:
            if is_ours_to_stop:
                self._busy.release()
            self._stopping_threads.remove(threading.get_ident())

    close = stop

    @shielded()
    def spare_workers(self) -> None:
        # The collector may end a pass in the very thread that is stopping it.
        if not self._allowance.is_ours or threading.get_ident() in self._stopping_threads:
            return
        hold_no_state = self._options.num_workers is None or not (
            self._maker.has_state or self._options.worker_init
        )
        with self._busy:
            if hold_no_state and self._requests.is_over and not self._options.persistent:
                self._workers.keep(self._maker, _WAIT)
            super().spare_workers()

    def _request(self, number: int) -> BatchRequest | None:
        with stopping.stoppable():  # it may run the user's sampler
            request = self._requests.at(number)
        if isinstance(self._maker, PipelineMaker) and not self._requests.is_numbered:
            keys = request and request.keys
            raise TypeError(f"The sampler began with integers, and then gave {keys!r:.80}.")
        return request

    def _request_ahead(self, number: int) -> BatchRequest | None:
        in_users_workers = self._options.num_workers and self.placement.place is Place.PROCESSES
        request = self._request(number)
        return request and request._replace(may_run_user_code=bool(in_users_workers))

    def _next(self, request: BatchRequest) -> ReadyBatch:
        if not self._started:
            self._start(request)
        if self._quick:
            if made := self._quick.take():
                return _with_tail_done(*made, copies=1).sent_by(self._options.mover)
            self._stop()  # the cache has shrunk, so there is work for threads again
            self._may_be_quick = False
            return self._next(request)
        if (prefetcher := self._workers.prefetcher) is None:
            return self._make_here(request)
        prefetcher.submit(self._allowance.depth())
        try:
            ready = prefetcher.take(self._options.timeout)
        except RuntimeError as error:
            lacked_the_gpu = isinstance(error.__cause__, WorkerTraceback) and "CUDA" in str(error)
            if self._options.num_workers or not lacked_the_gpu:
                raise
            self._stop()
            self._workers.need_the_gpu = True
            return self._next(request)
        return self._finish(ready, request) if isinstance(ready.batch, HeadStart) else ready

    def _make_here(self, request: BatchRequest) -> ReadyBatch:
        if not isinstance(self._maker, PipelineMaker):  # with torch's default device, as in torch
            return self._make(self._maker, request)
        fits_threads = not (self._maker.pipeline.runs_user_code or self._work.global_steps)
        if fits_threads and self._options.num_workers is None:
            request = request._replace(threads=self._options.workers)
        return self._make_ahead(self._maker, request)

    def _finish(self, begun: ReadyBatch, request: BatchRequest) -> ReadyBatch:
        """Run the user's code on a batch that was made ahead as far as that."""
        maker, head_start = self._maker, begun.batch
        assert isinstance(maker, PipelineMaker) and isinstance(head_start, HeadStart)
        if self._options.num_workers:  # samples have left the cache, and are the workers' to make
            self._stop()
            maker.trusts_the_cache = False
            return self._next(request)
        ready = self._make_ahead(lambda one: maker.finish(one, head_start, may_load=True), request)
        laps = collections.Counter(begun.laps)
        laps.update(ready.laps)
        return ready._replace(size=max(begun.size, ready.size), laps=laps, decode=begun.decode)

    def _start(self, first: BatchRequest) -> None:
        self._started = True
        options, weight, samples = self._options, self._maker.weight, len(first.indices)
        coming = self._requests.rest(self._taken)
        work = self._maker.work(coming)
        self._work = dataclasses.replace(work, is_quick=self._is_quick(samples * weight.size))
        asked = options.request(follows_sampler=coming is None)
        if self._workers.need_the_gpu:
            asked = dataclasses.replace(asked, forks=False)
        self.placement = choose_place(self._work, asked)
        self._allowance.observe(samples * weight.size, samples * weight.scratch)
        if self.placement.is_quick:
            assert isinstance(self._maker, PipelineMaker)
            buffers = self._allowance.buffers
            self._quick = QuickBatches(self._maker, self._requests, self._taken, buffers)
        count = 0 if self.placement.place is Place.CALLER else options.workers
        keeps_processes = options.worker_init or options.persistent
        if self.placement.place is Place.PROCESSES and self._requests.count and not keeps_processes:
            count = min(count, self._requests.count)
        self._allowance.start(self, count, options.prefetch_factor)
        if count:
            self._start_workers(count, self._request_ahead, self._requests.worker_seed)
        prefetcher, is_metered = self._workers.prefetcher, isinstance(self._maker, PipelineMaker)
        if prefetcher and self._workers.processes and is_metered and not weight.size:
            # Processes cannot share the batch that will tell the size, so each starts on its own.
            prefetcher.submit(count)

    def _is_quick(self, batch_bytes: int) -> bool:
        mover, coming = self._options.mover, self._requests.rest(self._taken)
        sends_ahead = mover is not None and mover.takes_pixels
        if sends_ahead or coming is None or not self._may_be_quick:
            return False
        if not (isinstance(self._maker, PipelineMaker) and 0 < batch_bytes <= _QUICK):
            return False
        return self._maker.needs_only_tail(coming)

    def _stop(self) -> None:
        self._quick = None
        self._workers.stop()
        if self._started:
            self._started = False
            self._allowance.stop()


class StreamEngine(Engine):
    """Gives the batches of an ``IterableDataset``, in the order that ``DataLoader`` would.

    What was made ahead cannot be made again, so a smaller budget only slows the making.
    """

    def __init__(
        self, seed: int, maker: StreamMaker, options: LoadOptions, workers: Workers
    ) -> None:
        super().__init__(maker, options, workers)
        self.placement = choose_place(maker.work(None), options.request())
        self._seed = seed
        self._processes = 0 if self.placement.place is Place.CALLER else options.workers
        self._ended_in_a_row = 0
        self._is_closed = False

    @shielded()
    def take(self) -> ReadyBatch | None:
        if self._is_closed:
            raise StreamkitError(
                "The loader was closed, and a pass over an IterableDataset cannot go on from "
                "where it was. Iterate again."
            )
        if not self._taken:
            self._allowance.start(self, self._processes, self._options.prefetch_factor)
            if self._processes:
                self._start_workers(self._processes, self._request, self._seed)
        while self._ended_in_a_row < max(1, self._processes):
            ready = self._next()
            self._taken += 1
            self._ended_in_a_row = self._ended_in_a_row + 1 if ready.is_skipped else 0
            if not ready.is_skipped:
                return ready
        return None

    def count_delivery(self) -> None:
        """Do nothing: a stream has no place to keep."""

    def stop(self) -> None:
        """Do nothing: the workers hold the stream's place, so they stay until `close`."""

    @shielded()
    def close(self) -> None:
        if self._allowance.is_ours and not self._is_closed:
            self._is_closed = True
            self._workers.stop()
            self._allowance.stop()

    def _request(self, number: int) -> BatchRequest:
        """A request that says how many its worker has had before. There is always one more."""
        return BatchRequest(np.array([number // max(1, self._processes)]), np.empty(0))

    def _next(self) -> ReadyBatch:
        if (prefetcher := self._workers.prefetcher) is None:
            return self._make(self._maker, self._request(self._taken))
        ready = prefetcher.take(self._options.timeout)
        self._allowance.observe(ready.size, ready.scratch, ready.decode)
        prefetcher.submit(self._allowance.depth())
        return ready
