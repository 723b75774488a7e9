"""Passes over an ``IterableDataset``, whose batches come in the order that ``DataLoader`` gives."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator

import numpy as np
from torch.utils.data import get_worker_info

from streamkit.errors import StreamkitError
from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.batches import MadeBatch
from streamkit.loading.collate import Collate, stack
from streamkit.loading.crew import Crew
from streamkit.loading.devices import on_the_cpu
from streamkit.loading.options import LoadOptions
from streamkit.loading.prefetch import Prefetcher, ReadyBatch
from streamkit.loading.workers import Maker, Worker
from streamkit.memory.making import current_tab
from streamkit.memory.sizing.walk import ram_held_by
from streamkit.pipeline.stacking import RoomFor
from streamkit.pipeline.weighing import size_of
from streamkit.sampling.plan import BatchRequest
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.randomness import Randomness
from streamkit.util import stopping, stopwatch
from streamkit.util.interrupts import shielded


class StreamMaker:
    """Gives the next batch of its own iterator, and batches of 0 samples once that has ended."""

    def __init__(
        self, dataset: Iterable[object], size: int, drop_last: bool, collate_fn: Collate | None
    ) -> None:
        self.dataset = dataset
        self._size = size
        self._fewest = size if drop_last else 1
        self._collate_fn = collate_fn or stack
        self._randomness = Randomness(ADAPTERS)
        self._samples: Iterator[object] | None = None
        self._is_bound = False

    def ready_to_fork(self) -> None:
        self._randomness.of_process()

    def __call__(self, request: BatchRequest, room_for: RoomFor | None = None) -> MadeBatch:
        with stopping.stoppable():
            return self._make(request, in_our_worker=room_for is not None)

    def _make(self, request: BatchRequest, in_our_worker: bool) -> MadeBatch:
        if request.indices[0] == 0:
            self._begin(in_our_worker)
        samples, tab = [], current_tab()
        for sample in itertools.islice(self._samples or (), self._size):
            samples.append(sample)
            if tab is not None:
                tab.keep(size_of(sample))
        stopwatch.lap(stopwatch.READ)
        if (count := len(samples)) < self._size:
            self._samples = None
        if count < self._fewest:
            return MadeBatch(None, 0)
        return MadeBatch(self._collate_fn(samples), count)

    def _begin(self, in_our_worker: bool) -> None:
        if in_our_worker and not self._is_bound and (worker := get_worker_info()):
            self._is_bound = True
            self._randomness.of_process().bind_for_good(worker.seed)
        # In a chain, since an iterator with a length of 0 would count as false.
        self._samples = itertools.chain(iter(self.dataset))


class _Turns:
    """Requests without end. Each says how many its worker has had before."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, step: int) -> BatchRequest:
        return BatchRequest(np.array([step // self._workers]), np.empty(0))


class StreamEngine:
    """What was made ahead cannot be made again, so a smaller budget only slows the making."""

    def __init__(
        self,
        maker: StreamMaker,
        seed: int,
        options: LoadOptions,
        allowance: PrefetchAllowance,
        crew: Crew,
    ) -> None:
        self._maker = maker
        self._seed = seed
        self._options = options
        self._allowance = allowance
        self._crew = crew
        self._lanes = max(1, options.processes)
        self._turns = _Turns(self._lanes)
        self._taken = self._empty_in_a_row = 0
        self._is_closed = False
        self._owner = os.getpid()

    @property
    def ahead(self) -> int:
        return self._crew.ahead

    @shielded()
    def take(self) -> ReadyBatch | None:
        if self._is_closed:
            raise StreamkitError(
                "The loader was closed, and a pass over an IterableDataset cannot go on from "
                "where it was. Iterate again."
            )
        if not self._taken:
            self._start()
        while self._empty_in_a_row < self._lanes:
            ready = self._next()
            self._taken += 1
            self._empty_in_a_row = 0 if ready.samples else self._empty_in_a_row + 1
            if ready.samples:
                return ready
        return None

    def count_delivery(self) -> None:
        """There is no place to keep."""

    def stop(self) -> None:
        """Its workers hold its place, so they stay until it is closed."""

    @shielded()
    def close(self) -> None:
        if os.getpid() == self._owner and not self._is_closed:
            self._is_closed = True
            self._crew.dismiss()
            self._allowance.stop()

    @shielded()
    def spare_workers(self) -> None:
        if self._options.persistent and os.getpid() == self._owner:
            self._crew.put_by(self._maker.dataset, None)

    def _start(self) -> None:
        count, dataset = self._options.processes, self._maker.dataset
        self._allowance.start(self, count, self._options.prefetch_factor)
        if count:
            self._crew.hire(count, self._maker, self._seed, lambda served: served is dataset)
            makers = [functools.partial(self._finish, worker) for worker in self._crew.workers]
            meter = self._allowance.meter(0)
            self._crew.prefetcher = Prefetcher(
                makers, fetch=lambda _: [], plan=self._turns, first=0, meter=meter, share=False
            )

    def _next(self) -> ReadyBatch:
        if (prefetcher := self._crew.prefetcher) is None:
            ready = self._finish(self._maker, self._turns[self._taken])
        else:
            ready = prefetcher.take(self._options.timeout)
        self._allowance.observe(ready.size, ready.scratch, ready.decode)
        if prefetcher:
            prefetcher.submit(self._allowance.depth())
        return ready

    def _finish(self, make: Maker | Worker, request: BatchRequest) -> ReadyBatch:
        with on_the_cpu():
            stopwatch.start()
            batch, count = make(request)
            stopwatch.lap(stopwatch.COLLATE)
            size = ram_held_by(batch)
            return ReadyBatch(batch, count, size, 2 * size).sent_by(self._options.mover).timed()
