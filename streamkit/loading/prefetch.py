"""Making batches ahead and in order, in the threads and processes of a pass."""

import atexit
import contextlib
import functools
import logging
import math
import multiprocessing
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from streamkit import settings
from streamkit.datasets.pipeline.placement import Request
from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.devices import DeviceMover
from streamkit.loading.makers import Fetches, Maker
from streamkit.loading.order.requests import BatchRequest
from streamkit.loading.worker import (
    Context,
    Worker,
    WorkerIdentity,
    WorkerInit,
    can_tell_workers_apart,
    kill_all,
    pickled,
)
from streamkit.memory.budget import registry, system
from streamkit.memory.budget.ledger import PREFETCH
from streamkit.memory.budget.making import BatchAccount, BytesInFlight, charged_to
from streamkit.util import stopwatch
from streamkit.util.concurrency import forking, stopping
from streamkit.util.concurrency.interrupts import shielded

# More threads than this only wait for the GIL.
_MOST_WORKERS = 8

# The seconds for which threads are waited for. One on a dead mount must not hang the notebook.
_PATIENCE = 0.5

# The request of each batch by its number, or None past the last.
RequestAt = Callable[[int], BatchRequest | None]

_MOST_SECONDS_AT_EXIT = 10
_SILENT_SECONDS = 60
_SILENT_PROCESS = (
    "A worker has given no batch for a minute. Unless one batch takes that long, the likely "
    "cause is a library that does not survive a fork, such as PyAV, OpenMP or CUDA, or a lock or a "
    "file that the dataset opened earlier. Leave out num_workers= to run your code in this process."
)
_SILENT_THREAD = (
    "A loader thread has given no batch for a minute. Unless one batch takes that long, the likely "
    "cause is a network mount or a host that has stopped answering."
)


@dataclass(frozen=True)
class LoadOptions:
    """`Loader`'s arguments for one pass. `num_workers` is None for ``"auto"``."""

    num_workers: int | None
    context: Context
    worker_init: WorkerInit | None
    persistent: bool
    prefetch_factor: int
    timeout: float | None
    mover: DeviceMover | None
    progress: bool

    @property
    def workers(self) -> int:
        """How many threads or processes to start, where there are to be any."""
        if self.num_workers is not None:
            return self.num_workers
        return min(max(1, system.cpus() // settings.ranks()), _MOST_WORKERS)

    @property
    def forks(self) -> bool:
        return bool(self.context.get_start_method() == "fork")

    def request(self, follows_sampler: bool = False) -> Request:
        is_a_worker = multiprocessing.current_process().daemon
        return Request(
            self.num_workers,
            needs_processes=self.worker_init is not None,
            follows_sampler=follows_sampler,
            forks=self.forks,
            may_start_processes=not is_a_worker and can_tell_workers_apart(),
        )


class ReadyBatch(NamedTuple):
    """A finished batch of `size` bytes, which took `scratch` more to make."""

    batch: object
    samples: int
    size: int
    scratch: int
    laps: stopwatch.Laps = {}
    decode: int = 0  # the most that one sample of its pass has taken to decode
    is_skipped: bool = False

    def sent_by(self, mover: DeviceMover | None) -> "ReadyBatch":
        if mover is None or self.is_skipped:
            return self
        sent = self._replace(batch=mover.send(self.batch))
        stopwatch.lap(stopwatch.TRANSFER)
        return sent

    def timed(self) -> "ReadyBatch":
        """The batch with the laps of this thread, which has just made it."""
        return self._replace(laps=stopwatch.laps())


class Workers:
    """The threads and processes of a pass, and their share of the budget.

    The processes may wait for the loader's next pass. They keep all that they inherited, so this
    is a `Holder`, whose `release` ends them.
    """

    kind = PREFETCH
    held = last_used = 0

    def __init__(self) -> None:
        self.allowance = PrefetchAllowance()
        self.prefetcher: Prefetcher | None = None
        self.processes: list[Worker] = []
        self.need_the_gpu = False  # which a forked process cannot use
        self._idle: list[Worker] = []
        self._idle_maker: Maker | None = None
        self._timer: threading.Timer | None = None
        registry.holders.add(self)

    def start_processes(self, count: int, maker: Maker, options: LoadOptions, seed: int) -> None:
        """Take the idle ones if they will make the same batches, and otherwise start new ones."""
        self._stop_timer()
        will_do = self._idle_maker is not None and maker.serves_like(self._idle_maker)
        if will_do and len(self._idle) == count and all(one.is_alive() for one in self._idle):
            self.processes, self._idle = self._idle, []
        self.release()
        if self.processes:
            return
        if options.forks:
            maker.ready_to_fork()
        payload = maker if options.forks else pickled(maker)
        for number in range(count):
            identity = WorkerIdentity(number, count, seed + number, options.worker_init)
            # One by one, so that an interrupt leaves none unaccounted for.
            self.processes.append(Worker(options.context, payload, identity))

    def keep(self, maker: Maker, seconds: float | None) -> None:
        """Have the processes wait for another pass, for `seconds` or until they are released."""
        if not (self.prefetcher and self.processes):
            return
        self.prefetcher.stop()
        if self.prefetcher.join(_PATIENCE):
            self._idle, self._idle_maker, self.processes = self.processes, maker, []
            if seconds is not None:
                self._timer = threading.Timer(seconds, kill_all, [self._idle])
                self._timer.name, self._timer.daemon = "streamkit-workers", True
                self._timer.start()

    def stop(self) -> None:
        """End the threads, and the processes that were not kept."""
        prefetcher, self.prefetcher = self.prefetcher, None
        if prefetcher:
            prefetcher.stop()
        kill_all(self.processes)
        if prefetcher:
            prefetcher.join(_PATIENCE)

    def shrink(self, size: int) -> None:
        """Idle processes hold nothing that the budget counts."""

    @shielded()
    def release(self) -> None:
        if self.allowance.is_ours:
            self._stop_timer()
            kill_all(self._idle)
            self._idle_maker = None

    def _stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None and timer is not threading.current_thread():
            timer.cancel()
            timer.join()


class Prefetcher:
    """Threads that take requests in turn, from position `first`. Results come out in order.

    With `share`, a request gets the threads that no other can use: at the first and the last
    batch, and when the budget allows few at once.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[BatchRequest], ReadyBatch]],
        fetch: Callable[[np.ndarray], Fetches],
        request_at: RequestAt,
        first: int,
        meter: BytesInFlight,
        share: bool,
    ) -> None:
        self._fetch = fetch
        self._request_at = request_at
        self._share = share
        self._submitted = self._taken = first
        self._meter = meter
        self._stop = stopping.Stop()
        self._stop.when_set(meter.close)
        self._lanes = [_Lane(make, self._stop) for make in makers]

    @property
    def ahead(self) -> int:
        return self._submitted - self._taken

    def submit(self, depth: int) -> None:
        while self.ahead < depth and (request := self._request_at(self._submitted)):
            if self._share:
                request = request._replace(threads=len(self._lanes) // self._at_once(depth))
            lane = self._lanes[self._submitted % len(self._lanes)]
            with self._stop.applied():
                fetches = self._fetch(request.indices)
            lane.inbox.put(_Job(request, fetches, BatchAccount(self._meter, self._submitted)))
            self._submitted += 1

    def _at_once(self, depth: int) -> int:
        """How many batches the threads can work on, from the one that is being submitted."""
        numbers = range(self._submitted, self._submitted + min(depth, len(self._lanes)))
        return sum(self._request_at(number) is not None for number in numbers)

    def take(self, timeout: float | None) -> ReadyBatch:
        self.submit(1)
        lane = self._lanes[self._taken % len(self._lanes)]
        result = lane.next_result(timeout, _SILENT_THREAD if self._share else _SILENT_PROCESS)
        self._taken += 1
        self._meter.count_delivery()
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # or the traceback would hold itself, and its frames, in a cycle
        return result._replace(decode=self._meter.largest_decode)

    def stop(self) -> None:
        self._stop.set()

    def join(self, seconds: float) -> bool:
        """Wait, and return whether all threads have ended. The others will after their sample."""
        deadline = time.monotonic() + seconds
        threads = [lane.thread for lane in self._lanes]
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in threads)


class _Job(NamedTuple):
    request: BatchRequest
    fetches: Fetches
    account: BatchAccount


class _Lane:
    """One thread, with the requests that wait for it and the batches that it has made."""

    def __init__(self, make: Callable[[BatchRequest], ReadyBatch], stop: stopping.Stop) -> None:
        self.inbox: SimpleQueue[_Job | None] = SimpleQueue()
        self._outbox: SimpleQueue[ReadyBatch | BaseException] = SimpleQueue()
        self.stop = stop
        stop.when_set(functools.partial(self.inbox.put, None))
        self.thread = threading.Thread(
            target=self._work, args=(make,), name="streamkit-loader", daemon=True
        )
        self.thread.start()
        _lanes.add(self)

    def next_result(self, timeout: float | None, if_silent: str) -> ReadyBatch | BaseException:
        deadline = time.monotonic() + (timeout or math.inf)
        report_at = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            stopping.check()
            if time.monotonic() > report_at:
                # Not a warning, which most notebooks have turned off.
                logging.getLogger("streamkit").warning(if_silent)
                report_at = math.inf
            with contextlib.suppress(Empty):
                return self._outbox.get(timeout=stopping.GLANCE)
        raise RuntimeError(
            f"The loader timed out after {timeout} seconds without a batch. Raise timeout=, or "
            "pass num_workers=0 and interrupt it to see where loading is stuck."
        )

    def _work(self, make: Callable[[BatchRequest], ReadyBatch]) -> None:
        while (job := self.inbox.get()) is not None and not self.stop.is_set():
            with self.stop.applied(), forking.at_work(), charged_to(job.account):
                try:
                    self._outbox.put(_fetched_and_made(make, job))
                except stopping.Stopped:
                    return
                except BaseException as error:
                    self._outbox.put(error)


def _fetched_and_made(make: Callable[[BatchRequest], ReadyBatch], job: _Job) -> ReadyBatch:
    start = time.perf_counter()
    for fetch in job.fetches:  # first, or a worker would fetch the same blocks again
        stopping.result_of(fetch)
    waited = time.perf_counter() - start
    ready = make(job.request)
    job.account.settle(ready.size)
    if not job.fetches:
        return ready
    read = waited + ready.laps.get(stopwatch.READ, 0)
    return ready._replace(laps={**ready.laps, stopwatch.READ: read})


_lanes = registry.WeakRoll[_Lane]()


@atexit.register
def _end_all_lanes() -> None:
    """End all threads, since one that is inside torch at exit would abort the interpreter."""
    for lane in _lanes:
        if lane.thread.is_alive():
            lane.stop.set()
            lane.thread.join(_MOST_SECONDS_AT_EXIT)
