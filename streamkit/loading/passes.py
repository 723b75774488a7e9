"""Running a loader's passes, and what it keeps from one to the next."""

import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from streamkit.cache import disk
from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.crew import Crew
from streamkit.loading.options import LoadOptions
from streamkit.loading.pool import WaitingWorkers
from streamkit.loading.prefetch import ReadyBatch
from streamkit.memory import registry
from streamkit.memory.ledger import ledger
from streamkit.util import progress


class BatchSource(Protocol):
    """The engine of one pass."""

    def take(self) -> ReadyBatch | None:
        """None at the end."""

    def count_delivery(self) -> None: ...

    def spare_workers(self) -> None:
        """The pass has ended without a fault, so its workers may wait for the next."""

    def close(self) -> None: ...


class Passes:
    """Several may be under way at once, and then each has an allowance of its own."""

    def __init__(self) -> None:
        self.engines = registry.WeakRoll[BatchSource]()
        self._waiting = WaitingWorkers()
        self._allowances = registry.WeakRoll[PrefetchAllowance]()
        self._spare: list[PrefetchAllowance] = []  # the last pass's, for its buffers
        # At exit, a thread that is still inside torch would abort the interpreter.
        weakref.finalize(self, _stop, self.engines, self._waiting)

    def __reduce__(self) -> tuple[object, ...]:
        return Passes, ()

    def run(
        self,
        make_engine: Callable[[LoadOptions, PrefetchAllowance, Crew], BatchSource],
        options: LoadOptions,
        length: int | None,
    ) -> Iterator[Any]:
        ledger().read_settings(disk.budget)
        allowance = self._spare.pop() if self._spare else PrefetchAllowance()
        self._allowances.add(allowance)
        engine = make_engine(options, allowance, Crew(options, self._waiting))
        self.engines.add(engine)
        try:
            yield from _delivered(engine, options, length)
            engine.spare_workers()
        except GeneratorExit:  # the user's loop has ended early
            engine.spare_workers()
            raise
        finally:
            engine.close()
            self._spare[:] = [allowance]

    def close(self) -> None:
        _stop(self.engines, self._waiting)
        for allowance in self._allowances:
            allowance.release()


def _delivered(engine: BatchSource, options: LoadOptions, length: int | None) -> Iterator[Any]:
    last, mover = time.perf_counter(), options.mover
    bar = progress.bar("Loading", length, "batches") if options.progress else None
    try:
        while True:
            registry.tick()
            asked = time.perf_counter()
            if (ready := engine.take()) is None:
                return
            # In a list, so that this frame does not keep the batch once the user drops it.
            batch = [mover.deliver(ready.batch) if mover and ready.samples else ready.batch]
            count = ready.samples
            del ready
            now = time.perf_counter()
            registry.deliveries.append(registry.Delivery(now, count, now - last, now - asked))
            last = now
            if bar is not None:
                bar.update()
            engine.count_delivery()
            if count:
                yield batch.pop()
    finally:
        if bar is not None:
            bar.close()


def _stop(engines: registry.WeakRoll[BatchSource], waiting: WaitingWorkers) -> None:
    for engine in engines:
        engine.close()
    waiting.release()
