"""The loader."""

import numbers
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from streamkit import progress as bars
from streamkit.datasets.base import BaseDataset
from streamkit.datasets.cached import require_map_style
from streamkit.datasets.labels import examples
from streamkit.loading.batches import Maker
from streamkit.loading.collate import map_tensors
from streamkit.loading.engine import Engine
from streamkit.loading.prefetch import Allowance
from streamkit.loading.schedule import Schedule
from streamkit.loading.workers import context_for
from streamkit.memory import disk, registry, system
from streamkit.memory.ledger import ledger

# More threads than this only wait for the GIL.
_MOST_WORKERS = 8


class Loader:
    """Batches like those of torch's ``DataLoader``, made ahead within the memory budget.

    Each pass is the next epoch. Order and augmentation follow from the seed and the epoch,
    whatever the number of workers.

    Args:
        dataset: Any map-style dataset. Streamkit's own take the fast path.
        seed: None draws one number from torch's generator, so it follows ``torch.manual_seed``.
        sampler: Gives the indices of each epoch, in place of `shuffle`.
        num_workers: Threads, or processes if the dataset runs your own code. 0 loads in the
            calling thread, and ``"auto"`` uses one for each core.
        device: Where to put the batch's tensors.
        progress: Show a bar for each pass.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``. Default: Python's.

    Example::

        for images, labels in sk.Loader(data, batch_size=64, shuffle=True):
            ...
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int | str = "auto",
        device: torch.device | str | int | None = None,
        progress: bool = False,
        multiprocessing_context: Any = None,
    ) -> None:
        require_map_style(dataset, "sk.Loader")
        if num_workers == "auto":
            num_workers = min(system.cpus(), _MOST_WORKERS)
        if shuffle and sampler is not None:
            raise ValueError("Give shuffle or sampler, not both.")
        self.dataset, self.sampler, self.drop_last = dataset, sampler, drop_last
        self.batch_size = _integer("batch_size", batch_size, 1)
        self.num_workers = _integer("num_workers", num_workers, 0)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        self._schedule = Schedule(len(dataset), batch_size, shuffle, seed, drop_last, sampler)
        self._collate_fn, self._progress = collate_fn, progress
        self._device = None if device is None else torch.device(device)
        self._context = context_for(multiprocessing_context)
        self._allowance = Allowance()
        self._reported = 0
        self._engines = registry.Roll()
        # At exit, a thread that is still inside torch would abort the interpreter.
        weakref.finalize(self, _stop, self._engines)
        registry.loaders.add(self)

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[Any]:
        ledger().read_settings(disk.budget)
        jobs = self._schedule.begin()
        maker = Maker(self.dataset, self._collate_fn)
        engine = Engine(maker, jobs, self.num_workers, self._context, self._allowance)
        self._engines.add(engine)
        return self._pass(engine, len(jobs))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. Example: ``loader.set_epoch(3)``."""
        self._schedule.epoch = _integer("epoch", epoch, 0)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def close(self) -> None:
        """Stop the workers and free the prefetch memory. Iterating starts them again.

        Example: ``with sk.Loader(data) as loader: ...`` closes it at the end.
        """
        _stop(self._engines)
        self._allowance.give_up_buffers()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loader of {self.dataset!r}: {len(self):,} batches of {self.batch_size}>"

    def _fit(self) -> None:
        """Obey a new budget now, rather than at the next batch."""
        self._allowance.fit()
        for engine in self._engines:
            if engine.overdrawn:
                engine.stop()

    def _pass(self, engine: Engine, batches: int) -> Iterator[Any]:
        last = time.perf_counter()
        bar = bars.bar("Loading", batches, "batches") if self._progress else None
        try:
            for _ in range(batches):
                registry.tick()
                asked = time.perf_counter()
                ready = engine.take()
                # In a list, so that this frame does not keep the batch once the user drops it.
                batch, count = [self._deliver(ready.batch)], ready.samples
                del ready
                now = time.perf_counter()
                registry.deliveries.append(registry.Delivery(now, count, now - last, now - asked))
                last = now
                if bar is not None:
                    bar.update()
                if count:
                    yield batch.pop()
            self._report_skips()
        finally:
            engine.stop()
            if bar is not None:
                bar.close()

    def _report_skips(self) -> None:
        skipped = self.dataset.skipped if isinstance(self.dataset, BaseDataset) else []
        if len(skipped) > self._reported:
            self._reported = len(skipped)
            message = f"Skipped {len(skipped):,} bad samples: {examples(skipped)}."
            warnings.warn(f"{message} dataset.check() gives each one's fault.", stacklevel=3)

    def _deliver(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        return map_tensors(batch, lambda tensor: tensor.to(self._device))


def _stop(engines: registry.Roll) -> None:
    for engine in engines:
        engine.stop()


def _integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)
