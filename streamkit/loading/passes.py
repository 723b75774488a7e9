"""Running a loader's passes, and what it keeps from one to the next."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sized
from typing import Any, cast

from streamkit.loading.advice import PassTimes, advise
from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.devices import DeviceMover
from streamkit.loading.engine import Engine
from streamkit.loading.prefetch import LoadOptions, ReadyBatch, Workers
from streamkit.memory.budget import registry
from streamkit.memory.budget.ledger import ledger
from streamkit.memory.cache import disk
from streamkit.util import progress, stopwatch
from streamkit.util.concurrency import forking
from streamkit.util.concurrency.interrupts import shielded

Batches = Generator[Any, None, None]

# The seconds between two verdicts for the panel.
_ADVISING = 1.0


class PassIterator(itertools.chain[Any]):
    """A loader's iterator. As with torch's, after an exception it goes on past the bad batch.

    After an interrupt it gives the batch that was awaited. It has no ``__next__`` in Python, for an
    interrupt that landed there would leave the pass running for as long as its traceback is kept.
    """

    _loader: Sized
    _attempts: Generator[Batches, None, None]

    @classmethod
    def over(cls, loader: Sized, begin: Callable[[int], Batches], goes_on: bool) -> "PassIterator":
        """An iterator over what `begin` gives, which is told how many bad batches to pass over."""
        attempts = _attempts(begin, goes_on)
        iterator = cast(PassIterator, cls.from_iterable(attempts))
        vars(iterator).update(_loader=loader, _attempts=attempts)
        return iterator

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._attempts.close()


def _attempts(begin: Callable[[int], Batches], goes_on: bool) -> Generator[Batches, None, None]:
    bad_batches = [0]

    def attempt(count: int) -> Batches:
        try:
            yield from begin(count)
        except BaseException as error:
            if goes_on:
                bad_batches.append(int(isinstance(error, Exception)))
            raise

    while bad_batches:
        with contextlib.closing(attempt(bad_batches.pop())) as batches:
            yield batches


class Passes:
    """A loader's passes. Several may be under way at once, each with workers of its own."""

    def __init__(self) -> None:
        self._engines = registry.WeakRoll[Engine]()
        self.latest = PassTimes(None)
        self._allowances = registry.WeakRoll[PrefetchAllowance]()
        # The last pass's, for its buffers and its idle processes.
        self._spare: list[Workers] = []
        weakref.finalize(self, _stop, self._engines, self._spare)

    def __reduce__(self) -> tuple[object, ...]:
        return Passes, ()

    def run(
        self,
        make_engine: Callable[[LoadOptions, Workers], Engine],
        options: LoadOptions,
        length: int | None,
        times: PassTimes,
    ) -> Iterator[Any]:
        ledger().read_settings(disk.budget)
        forking.use_one_thread_in_children()
        workers = self._take_spare()
        engine = make_engine(options, workers)
        self._engines.add(engine)
        self.latest = times
        try:
            try:
                yield from _delivered(engine, options, length, times)
                engine.spare_workers()
            except GeneratorExit:  # the user's loop has ended early
                engine.spare_workers()
                raise
            finally:
                engine.close()
        finally:
            engine.close()  # again, for an interrupt that came just before the first
            for earlier in self._spare:
                earlier.release()
            self._spare[:] = [workers]

    @shielded()
    def _take_spare(self) -> Workers:
        if self._spare and (spare := self._spare.pop()).allowance.is_ours:
            return spare
        workers = Workers()
        self._allowances.add(workers.allowance)
        return workers

    @shielded()
    def close(self) -> None:
        _stop(self._engines, self._spare)
        for allowance in self._allowances:
            allowance.release()


def _delivered(
    engine: Engine, options: LoadOptions, length: int | None, times: PassTimes
) -> Iterator[Any]:
    last = advised = time.perf_counter()
    bar = progress.bar("Loading", length, "batches") if options.progress else None
    try:
        while True:
            registry.tick()
            asked = time.perf_counter()
            if (ready := engine.take()) is None:
                times.seconds += asked - last  # the step on the last batch
                return
            # In a list, so that this frame does not keep the batch once the user drops it.
            batch = [] if ready.is_skipped else [_arrived(ready, options.mover, times)]
            count, laps, times.placement = ready.samples, ready.laps, engine.placement
            del ready
            now = time.perf_counter()
            times.add(count, now - last, now - asked, laps)
            registry.deliveries.append(registry.Delivery(now, count, now - last, now - asked))
            last = now
            if now - advised > _ADVISING:
                advised = now
                _tell_the_panel(times)
            if bar is not None:
                bar.update()
            engine.count_delivery()
            if batch:
                yield batch.pop()
    finally:
        _tell_the_panel(times)
        if bar is not None:
            bar.close()


def _arrived(ready: ReadyBatch, mover: DeviceMover | None, times: PassTimes) -> object:
    if mover is None:
        return ready.batch
    start = time.perf_counter()
    batch = mover.deliver(ready.batch)
    times.stages[stopwatch.TRANSFER] += time.perf_counter() - start
    return batch


def _tell_the_panel(times: PassTimes) -> None:
    if times.samples and any(registry.panels):
        registry.advice.append(advise(times).brief)


@shielded()
def _stop(engines: registry.WeakRoll[Engine], spare: list[Workers]) -> None:
    for engine in engines:
        engine.close()
    for workers in spare:
        workers.release()
