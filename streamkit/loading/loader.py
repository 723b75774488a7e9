"""The loader."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_convert

from streamkit import settings
from streamkit.datasets.pipelines import pipeline_of
from streamkit.display.printed import printed
from streamkit.loading import accelerate, advice, refusals
from streamkit.loading.batches import BatchMaker
from streamkit.loading.collate import Collate, Unbatched, stack
from streamkit.loading.devices import mover_for, usable
from streamkit.loading.engine import Engine
from streamkit.loading.facts import DatasetFacts
from streamkit.loading.identity import WorkerInit
from streamkit.loading.lightning import rebuildable
from streamkit.loading.options import LoadOptions
from streamkit.loading.passes import Batches, Passes, PassIterator
from streamkit.loading.stream import StreamEngine, StreamMaker
from streamkit.loading.workers import context_for
from streamkit.memory import system
from streamkit.pipeline.pipeline import Pipeline
from streamkit.records.foreign import require_map_style
from streamkit.records.foreign_labels import MapDataset
from streamkit.sampling.facts import GivenLengths
from streamkit.sampling.given import GivenOrder
from streamkit.sampling.plan import EpochPlan
from streamkit.sampling.schedule import Schedule, integer
from streamkit.sampling.state import State
from streamkit.sampling.views import OwnBatches, OwnIndices
from streamkit.util.text import examples

# More threads than this only wait for the GIL.
_MOST_WORKERS = 8
_USUAL_PREFETCH = 2
# The schedule is made from these once. Torch refuses to have them set too.
_FIXED = frozenset(("dataset", "batch_size", "sampler", "batch_sampler", "drop_last"))


# Of torch's class it uses only the name, by which frameworks know a loader.
class Loader(DataLoader[Any]):
    """Batches like those of torch's ``DataLoader``, made ahead within the memory budget.

    Each pass is the next epoch. Order and augmentation follow from the seed and the epoch,
    whatever the number of workers. It takes every keyword of ``DataLoader``.

    Args:
        dataset: Any dataset that ``DataLoader`` takes. Streamkit's own take the fast path.
        order: In place of `shuffle`: ``"default"``, ``"reverse"``, ``"random"``, ``"sorted"``,
            ``"sorted_reverse"``, ``"laplace:B"``, ``"laplace:.M"``, ``"bucketed"`` or
            ``"balanced"``.
        seed: None draws one number from `generator`, or else from torch's own.
        sampler: Gives this rank's indices for each epoch, in place of `shuffle` and `order`.
        num_workers: Threads, or processes if the dataset runs your own code. 0 loads in the
            calling thread, and ``"auto"`` uses one for each core, or 0 for an ``IterableDataset``.
        device: Where to put the batch's tensors.
        max_length: Fill each batch until its longest sample times its count would pass this. A
            `batch_size` over 1 also limits the count.
        progress: Show a bar for each pass.
        lengths: An array, or what ``dataset.lengths`` takes. Default: ``dataset.lengths()``.
        partition_epoch: Spread each cycle through the data over this many passes.
        shard: False gives this rank every batch, even under ``torch.distributed``.
        even_batches: False never repeats a sample to keep ranks in step, as evaluation needs.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``. Default: Python's.
        batch_sampler: Gives this rank's batches of indices for each epoch.
        pin_memory: With a GPU and no `device`, give batches in pinned memory.
        persistent_workers: Keep worker processes until `close` or ``sk.release``.
        prefetch_factor: How many batches each worker may be ahead, within the budget. Default: 2.
        timeout: Raise if a worker takes more seconds than this over a batch. 0 waits for ever.
        worker_init_fn: Called with its number in each worker, which is then always a process.
        in_order: Batches come in order either way.

    Example::

        for images, labels in sk.Loader(data, batch_size=64, shuffle=True):
            ...
    """

    dataset: Any
    sampler: Any
    prefetch_factor: int | None
    multiprocessing_context: Any = None  # in place of torch's property

    @rebuildable
    def __init__(
        self,
        dataset: MapDataset | IterableDataset[Any],
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        order: str | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Iterable[object] | None = None,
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
        batch_sampler: Iterable[Iterable[object]] | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: WorkerInit | None = None,
        generator: torch.Generator | None = None,
        in_order: bool = True,
        pin_memory_device: str = "",
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        ordering = refusals.Ordering(
            batch_size,
            shuffle,
            order,
            sampler,
            batch_sampler,
            drop_last,
            max_length,
            partition_epoch,
        )
        ordering.check(self._is_stream)
        if self._is_stream and type(self) is Loader:
            self.__class__ = _LoaderOfStream
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}.")
        self._is_unbatched = batch_size is None and batch_sampler is None
        self.dataset = dataset
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self.drop_last = drop_last
        self.collate_fn = collate_fn or (default_convert if self._is_unbatched else stack)
        self.num_workers = self._count_workers(num_workers)
        self._device = None if device is None else usable(device)
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.persistent_workers = persistent_workers
        self.prefetch_factor = (
            None if prefetch_factor is None else integer("prefetch_factor", prefetch_factor, 1)
        )
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.generator = generator
        self.in_order = in_order
        self.multiprocessing_context = multiprocessing_context and context_for(
            multiprocessing_context
        )
        given = self._given_order(sampler, batch_sampler)
        self._schedule = Schedule(
            DatasetFacts(dataset if self._has_positions(given) else ()),  # type: ignore[arg-type]
            ("random" if shuffle else "default") if order is None else order,
            seed=_draw_seed(generator) if seed is None else seed,
            batch_size=None if max_length is not None and batch_size == 1 else batch_size or 1,
            max_length=max_length,
            drop_last=drop_last,
            lengths=lengths,
            partition_epoch=partition_epoch,
            shard=shard,
            even_batches=even_batches,
            given=given,
        )
        self._show_samplers(sampler, batch_sampler, has_one_size=max_length is None)
        self._progress = progress
        self._reported = 0
        self._passes = Passes()
        self._accelerate = accelerate.Preparation()

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and "_passes" in vars(self):
            raise ValueError(f"{name} cannot be set once a loader is made. Make another sk.Loader.")
        super().__setattr__(name, value)

    def _count_workers(self, asked: int | str) -> int:
        if asked != "auto":
            return integer("num_workers", asked, 0)
        if self._is_stream:  # each worker would give all its samples, unless it shares them out
            return 0
        return min(max(1, system.cpus() // settings.ranks()), _MOST_WORKERS)

    def _given_order(
        self, sampler: Iterable[object] | None, batches: Iterable[Iterable[object]] | None
    ) -> GivenOrder | None:
        given = sampler if batches is None else batches
        as_keys = not isinstance(self.dataset, Sized)
        return None if given is None else GivenOrder(given, batches is not None, as_keys)

    def _has_positions(self, given: GivenOrder | None) -> bool:
        """Whether its samples are numbered from 0 to its length."""
        is_unsized = hasattr(self.dataset, "__getitem__") and not isinstance(self.dataset, Sized)
        if self._is_stream or (is_unsized and given is not None):
            return False
        require_map_style(self.dataset, "sk.Loader")
        return True

    def _show_samplers(self, sampler: Any, batches: Any, has_one_size: bool) -> None:
        """The two attributes through which frameworks set the epoch, or skip batches."""
        own = None if self._is_stream else OwnIndices(self._schedule)
        self.sampler = own if sampler is None else sampler
        if batches is not None:
            self.batch_size = None
        elif own is not None and self.batch_size is not None:
            if sampler is None:
                batches = OwnBatches(own, self.batch_size, self.drop_last, as_it_is=True)
            elif has_one_size:
                batches = BatchSampler(sampler, self.batch_size, self.drop_last)
        self.batch_sampler = batches

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this in ``prepare``, and replaces a loader that says no with its own."""
        return not self._is_stream and self._accelerate.accept(self, self._schedule)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        """It says so again afterwards."""

    def __len__(self) -> int:
        if not self._is_stream:
            return self._accelerate.count_batches(self._schedule)
        whole, rest = divmod(len(self.dataset), self.batch_size or 1)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing happens until a batch is asked for: Lightning makes iterators that it drops.
        self._accelerate.begin_pass()
        if self._is_stream:
            return PassIterator.over(self, lambda _: self._over_stream(), goes_on=False)
        return PassIterator.over(self, functools.partial(self._over_indices, []), goes_on=True)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. Example: ``loader.set_epoch(3)``."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> State:
        """The place after the last batch delivered, as a small dict that JSON can hold.

        Its ``"epoch"`` is the one that the next batch belongs to.

        Example: ``torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)``.
        """
        if self._is_stream:
            raise refusals.CannotResume("state_dict")
        return self._schedule.save()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass go on from `state`, with the same samples and augmentation.

        Example: ``loader.load_state_dict(torch.load(path)["loader"])``.
        """
        if self._is_stream:
            raise refusals.CannotResume("load_state_dict")
        self._schedule.load(state)

    def explain(self) -> str:
        """Say where the last pass's time went, stage by stage, and what would help most.

        The text is printed, and also returned. Example: ``loader.explain()`` after an epoch.
        """
        return printed(advice.explain(self._passes.latest))

    def close(self) -> None:
        """Stop the workers and free the prefetch memory. Iterating starts them again.

        Example: ``with sk.Loader(data) as loader: ...`` closes it at the end.
        """
        self._passes.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loader of {self.dataset!r}: batch_size={self.batch_size}>"

    def _over_indices(self, begun: list[EpochPlan], bad_batches: int) -> Batches:
        """`begun` keeps this iterator's plan, so that it can go on after an exception."""
        if bad_batches and not begun:
            return
        plan: EpochPlan | None = begun[0] if begun else self._schedule.begin()
        while plan is not None:
            begun[:] = [plan]
            plan.delivered, bad_batches = min(len(plan), plan.delivered + bad_batches), 0
            pipeline = pipeline_of(self.dataset, plan.keys)
            maker = BatchMaker(self.dataset, pipeline, self._collate(), self._schedule.keeps_step)
            engine = functools.partial(Engine, maker, plan)
            yield from self._passes.run(engine, self._options(), len(plan), pipeline)
            self._report_skips(pipeline)
            plan = self._schedule.go_on()

    def _over_stream(self) -> Batches:
        maker = StreamMaker(self.dataset, self.batch_size or 1, self.drop_last, self._collate())
        engine = functools.partial(StreamEngine, maker, self._schedule.begin().worker_seed)
        length = len(self) if self._progress and isinstance(self.dataset, Sized) else None
        yield from self._passes.run(engine, self._options(), length, None)

    def _collate(self) -> Collate | None:
        if self._is_unbatched:
            return Unbatched(self.collate_fn)
        return None if self.collate_fn is stack else self.collate_fn

    def _options(self) -> LoadOptions:
        return LoadOptions(
            workers=self.num_workers,
            context=context_for(self.multiprocessing_context),
            worker_init=self.worker_init_fn,
            persistent=self.persistent_workers,
            prefetch_factor=self.prefetch_factor or _USUAL_PREFETCH,
            timeout=self.timeout or None,
            mover=mover_for(self._device or self._accelerate.device, self.pin_memory),
            progress=self._progress,
        )

    def _report_skips(self, pipeline: Pipeline) -> None:
        skipped = pipeline.skipped()
        if len(skipped) > self._reported:
            self._reported = len(skipped)
            message = f"Skipped {len(skipped):,} bad samples: {examples(skipped)}."
            warnings.warn(f"{message} dataset.check() gives each one's fault.", stacklevel=3)


class _LoaderOfStream(Loader):
    """Lightning saves the state of any loader that has these methods, so this one has none."""

    state_dict = load_state_dict = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise refusals.CannotResume(name)
        return super().__getattribute__(name)


def _draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
