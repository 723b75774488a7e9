"""The loader."""

import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any

import torch

from streamkit import settings
from streamkit.cache import disk
from streamkit.datasets.pipelines import pipeline_of
from streamkit.loading.allowance import PrefetchAllowance
from streamkit.loading.batches import BatchMaker, Collate
from streamkit.loading.devices import DeviceMover, mover_for, usable
from streamkit.loading.engine import Engine
from streamkit.loading.facts import DatasetFacts
from streamkit.loading.pool import WaitingWorkers
from streamkit.loading.sampler import Sampler
from streamkit.loading.workers import context_for
from streamkit.memory import registry, system
from streamkit.memory.ledger import ledger
from streamkit.pipeline.pipeline import Pipeline
from streamkit.records.foreign import MapDataset, require_map_style
from streamkit.sampling.facts import GivenLengths
from streamkit.sampling.orders import Order
from streamkit.sampling.schedule import EpochPlan, Schedule, integer
from streamkit.sampling.state import State
from streamkit.util import progress as bars
from streamkit.util.text import examples

# More threads than this only wait for the GIL.
_MOST_WORKERS = 8


class Loader:
    """Batches like those of torch's ``DataLoader``, made ahead within the memory budget.

    Each pass is the next epoch. Order and augmentation follow from the seed and the epoch,
    whatever the number of workers.

    Args:
        dataset: Any map-style dataset. Streamkit's own take the fast path.
        order: In place of `shuffle`: ``"default"``, ``"reverse"``, ``"random"``, ``"sorted"``,
            ``"sorted_reverse"``, ``"laplace:B"``, ``"laplace:.M"``, ``"bucketed"`` or
            ``"balanced"``.
        seed: None draws one number from torch's generator, so it follows ``torch.manual_seed``.
        sampler: Gives this rank's indices for each epoch, in place of `shuffle` and `order`.
        num_workers: Threads, or processes if the dataset runs your own code. 0 loads in the
            calling thread, and ``"auto"`` uses one for each core.
        device: Where to put the batch's tensors.
        max_length: Fill each batch until its longest sample times its count would pass this. A
            `batch_size` over 1 also limits the count.
        progress: Show a bar for each pass.
        lengths: An array, or what ``dataset.lengths`` takes. Default: ``dataset.lengths()``.
        partition_epoch: Spread each cycle through the data over this many passes.
        shard: False gives this rank every batch, even under ``torch.distributed``.
        even_batches: False never repeats a sample to keep ranks in step, as evaluation needs.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``. Default: Python's.

    Example::

        for images, labels in sk.Loader(data, batch_size=64, shuffle=True):
            ...
    """

    def __init__(
        self,
        dataset: MapDataset,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        order: str | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        collate_fn: Collate | None = None,
        num_workers: int | str = "auto",
        device: torch.device | str | int | None = None,
        max_length: float | None = None,
        progress: bool = False,
        lengths: GivenLengths = None,
        partition_epoch: int = 1,
        shard: bool = True,
        even_batches: bool = True,
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        require_map_style(dataset, "sk.Loader")
        if num_workers == "auto":
            num_workers = min(max(1, system.cpus() // settings.ranks()), _MOST_WORKERS)
        if shuffle and order is not None and not Order.parse(order).is_random:
            raise ValueError(f"shuffle=True contradicts order={order!r}. Leave one out.")
        if sampler is not None and (shuffle or order is not None or partition_epoch != 1):
            raise ValueError("sampler= decides the order: leave out shuffle, order and partitions.")
        if isinstance(sampler, Sampler):
            raise ValueError(
                "sk.Sampler is for DataLoader. Pass its arguments to sk.Loader itself."
            )
        self.dataset, self.sampler, self.drop_last = dataset, sampler, drop_last
        self.batch_size = integer("batch_size", batch_size, 1)
        self.num_workers = integer("num_workers", num_workers, 0)
        self._schedule = Schedule(
            DatasetFacts(dataset),
            ("random" if shuffle else "default") if order is None else order,
            seed=int(torch.randint(2**62, (), device="cpu")) if seed is None else seed,
            batch_size=None if max_length is not None and batch_size == 1 else batch_size,
            max_length=max_length,
            drop_last=drop_last,
            lengths=lengths,
            partition_epoch=partition_epoch,
            shard=shard,
            even_batches=even_batches,
            sampler=sampler,
        )
        self._collate_fn, self._progress = collate_fn, progress
        self._device = None if device is None else usable(device)
        self._context = context_for(multiprocessing_context)
        self._reported = 0
        self._enrol()

    def _enrol(self) -> None:
        self._allowance = PrefetchAllowance()
        self._engines = registry.WeakRoll[Engine]()
        self._waiting = WaitingWorkers()
        # At exit, a thread that is still inside torch would abort the interpreter.
        weakref.finalize(self, _stop, self._engines, self._waiting)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_allowance": None, "_engines": None, "_waiting": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._enrol()

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[Any]:
        # Nothing happens until a batch is asked for: Lightning makes iterators that it drops.
        ledger().read_settings(disk.budget)
        plan = self._schedule.begin()
        pipeline = pipeline_of(self.dataset)
        maker = BatchMaker(pipeline, self._collate_fn, self._schedule.keeps_step)
        mover = None if self._device is None else mover_for(self._device)
        engine = Engine(
            maker, plan, self.num_workers, self._context, self._allowance, self._waiting, mover
        )
        self._engines.add(engine)
        yield from self._pass(engine, plan, mover)
        self._report_skips(pipeline)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. Example: ``loader.set_epoch(3)``."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> State:
        """The place after the last batch delivered, as a small dict that JSON can hold.

        Its ``"epoch"`` is the one that the next batch belongs to.

        Example: ``torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)``.
        """
        return self._schedule.save()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass go on from `state`, with the same samples and augmentation.

        Example: ``loader.load_state_dict(torch.load(path)["loader"])``.
        """
        self._schedule.load(state)

    def close(self) -> None:
        """Stop the workers and free the prefetch memory. Iterating starts them again.

        Example: ``with sk.Loader(data) as loader: ...`` closes it at the end.
        """
        _stop(self._engines, self._waiting)
        self._allowance.release()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loader of {self.dataset!r}: batch_size={self.batch_size}>"

    def _pass(self, engine: Engine, plan: EpochPlan, mover: DeviceMover | None) -> Iterator[Any]:
        last, batches = time.perf_counter(), len(plan)
        bar = bars.bar("Loading", batches, "batches") if self._progress else None
        try:
            for _ in range(batches):
                registry.tick()
                asked = time.perf_counter()
                ready = engine.take()
                # In a list, so that this frame does not keep the batch once the user drops it.
                batch = [mover.deliver(ready.batch) if mover and ready.samples else ready.batch]
                count = ready.samples
                del ready
                now = time.perf_counter()
                registry.deliveries.append(registry.Delivery(now, count, now - last, now - asked))
                last = now
                if bar is not None:
                    bar.update()
                plan.delivered += 1
                if count:
                    yield batch.pop()
        finally:
            engine.stop()
            if bar is not None:
                bar.close()

    def _report_skips(self, pipeline: Pipeline) -> None:
        skipped = pipeline.skipped()
        if len(skipped) > self._reported:
            self._reported = len(skipped)
            message = f"Skipped {len(skipped):,} bad samples: {examples(skipped)}."
            warnings.warn(f"{message} dataset.check() gives each one's fault.", stacklevel=3)


def _stop(engines: registry.WeakRoll[Engine], waiting: WaitingWorkers) -> None:
    for engine in engines:
        engine.stop()
    waiting.release()
