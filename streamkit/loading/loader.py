"""The loader."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_convert

from streamkit.datasets.base import as_ours, look_for_changes, pipeline_of
from streamkit.datasets.cards import printed
from streamkit.datasets.pipeline.pipeline import Pipeline
from streamkit.loading import accelerate, advice
from streamkit.loading.advice import PassTimes
from streamkit.loading.batches import PipelineMaker
from streamkit.loading.collate import Collate, Unbatched, stack, stack_with_gaps
from streamkit.loading.devices import mover_for, usable
from streamkit.loading.engine import IndexedEngine, StreamEngine
from streamkit.loading.makers import DirectMaker, Maker, StreamMaker
from streamkit.loading.order.orders import GivenLengths, Order
from streamkit.loading.order.requests import PassRequests, Reseeding
from streamkit.loading.order.schedule import Schedule, integer
from streamkit.loading.order.state import CannotResume, State
from streamkit.loading.passes import Batches, Passes, PassIterator
from streamkit.loading.prefetch import LoadOptions
from streamkit.loading.samplers import ShownSamplers, rebuildable
from streamkit.loading.worker import WorkerInit, context_for
from streamkit.records.foreign import MapDataset, require_map_style
from streamkit.util.text import examples

_USUAL_PREFETCH = 2
# The schedule is made from these once. Torch refuses to have them set too.
_FIXED = frozenset(("dataset", "batch_size", "sampler", "batch_sampler", "drop_last"))
# Arguments that are no attributes, so that assigning one would do nothing.
_ONLY_ARGUMENTS = frozenset(
    ("shuffle", "order", "seed", "max_length", "lengths", "partition_epoch", "shard", "progress")
) | {"even_batches"}


class _Auto(int):
    """``num_workers="auto"``. It reads as 0, so a framework that copies it starts no workers."""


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
        seed: None follows `generator`, or else ``torch.manual_seed``.
        sampler: Gives this rank's indices for each epoch, in place of `shuffle` and `order`.
        num_workers: With ``"auto"``, streamkit's own work runs ahead on every core, and your code
            in the calling thread. A number runs your code in that many processes, as in torch.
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
        worker_init_fn: Called with its number in each of `num_workers` processes.
        in_order: Batches come in order either way.

    Example::

        for images, labels in sk.Loader(data, batch_size=64, shuffle=True):
            ...
    """

    dataset: Any
    prefetch_factor: int | None
    multiprocessing_context: Any = None  # in place of torch's property

    @rebuildable
    def __init__(
        self,
        dataset: MapDataset | IterableDataset[Any],
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[Iterable[object]] | None = None,
        num_workers: int | str = "auto",
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: WorkerInit | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        order: str | None = None,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        max_length: float | None = None,
        progress: bool = False,
        lengths: GivenLengths = None,
        partition_epoch: int = 1,
        shard: bool = True,
        even_batches: bool = True,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        in_order: bool = True,
        pin_memory_device: str = "",
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        is_given = {
            "batch_size": batch_size not in (1, None),
            "shuffle": bool(shuffle),
            "order": order is not None,
            "sampler": sampler is not None,
            "batch_sampler": batch_sampler is not None,
            "drop_last": bool(drop_last),
            "max_length": max_length is not None,
            "partition_epoch": partition_epoch not in (1, None),
        }
        _refuse_contradictions(is_given, self._is_stream, one_by_one=batch_size is None)
        if shuffle and order is not None and not Order.parse(order).is_random:
            raise ValueError(f"shuffle=True contradicts order={order!r}. Leave one out.")
        if self._is_stream and type(self) is Loader:
            self.__class__ = _LoaderOfStream
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}.")
        self._is_unbatched = batch_size is None and batch_sampler is None
        self.dataset = dataset
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self.drop_last = drop_last
        self.collate_fn = collate_fn or self._default_collate()
        self.num_workers = num_workers  # type: ignore[assignment]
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
        has_order = sampler is not None or batch_sampler is not None
        self._schedule = Schedule(
            dataset if self._has_positions(has_order) else (),  # type: ignore[arg-type]
            ("random" if shuffle else "default") if order is None else order,
            seed=Reseeding(generator) if seed is None else seed,
            batch_size=None if max_length is not None and batch_size == 1 else batch_size or 1,
            max_length=max_length,
            drop_last=drop_last,
            lengths=lengths,
            partition_epoch=partition_epoch,
            shard=shard,
            even_batches=even_batches,
            adjust_shard=accelerate.shard_under_its_wrappers,
        )
        self._samplers = ShownSamplers(self._schedule, dataset, sampler, batch_sampler)
        if batch_sampler is not None:
            self.batch_size = None
        elif batch_size and not self._is_stream:
            if sampler is None:
                self._samplers.show_own_batches(batch_size, drop_last)
            elif max_length is None:
                self._samplers.show(BatchSampler(sampler, int(batch_size), bool(drop_last)))  # type: ignore[arg-type]
        self._progress = progress
        self._reported = 0
        self._passes = Passes()
        self._accelerate = accelerate.Preparation()

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = type(self).__module__.startswith("streamkit.")  # a subclass may use these names
        if "_passes" in vars(self) and (name in _FIXED or (name in _ONLY_ARGUMENTS and is_ours)):
            raise ValueError(f"{name} cannot be set once a loader is made. Make another sk.Loader.")
        if name == "num_workers" and not isinstance(value, _Auto):
            value = _Auto() if value == "auto" else integer("num_workers", value, 0)
        super().__setattr__(name, value)

    @property
    def sampler(self) -> Any:  # type: ignore[override]
        """The sampler that was given, or one that tells the loader's own order."""
        return self._samplers.sampler

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        """The batch sampler that was given, or one that tells the loader's own batches.

        Example: ``loader.batch_sampler.batch_size = 128``.
        """
        return self._samplers.batch_sampler

    def _has_positions(self, has_order: bool) -> bool:
        """Whether the dataset's samples are numbered from 0 to its length."""
        is_unsized = hasattr(self.dataset, "__getitem__") and not isinstance(self.dataset, Sized)
        if self._is_stream or (is_unsized and has_order):
            return False
        require_map_style(self.dataset, "sk.Loader")
        return True

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this in ``prepare``, and replaces a loader that says no with its own."""
        if self._is_stream or not self._accelerate.accept(self, self._schedule):
            return False
        self._samplers.show_own_batches(self.batch_size, self.drop_last)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        """Ignore what Accelerate assigns here after ``prepare``."""

    def __len__(self) -> int:
        if not self._is_stream:
            self._samplers.obey()
            return self._accelerate.count_batches(self._schedule)
        whole, rest = divmod(len(self.dataset), self.batch_size or 1)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # No pass begins until a batch is asked for: Lightning makes iterators that it drops.
        self._accelerate.begin_pass()
        self._samplers.obey()
        self._schedule.follow(self.generator)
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
            raise CannotResume("state_dict")
        return self._schedule.save()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass go on from `state`, with the same samples and augmentation.

        Example: ``loader.load_state_dict(torch.load(path)["loader"])``.
        """
        if self._is_stream:
            raise CannotResume("load_state_dict")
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

    def _over_indices(self, begun: list[PassRequests], bad_batches: int) -> Batches:
        """One pass. `begun` keeps its requests, so that it can go on after an exception."""
        if bad_batches and not begun:
            return
        if not begun:
            look_for_changes(self.dataset)
            begun.append(self._schedule.begin())
        (requests,) = begun
        if bad_batches and requests.at(requests.delivered) is not None:
            requests.delivered += 1
        pipeline = pipeline_of(self.dataset) if requests.is_numbered else None
        maker: Maker = DirectMaker(self.dataset, self._collate())
        if pipeline is not None:
            keeps_step = self._schedule.keeps_step
            maker = PipelineMaker(self.dataset, pipeline, self._collate(), keeps_step)
        engine = functools.partial(IndexedEngine, requests, maker)
        yield from self._passes.run(engine, self._options(), requests.count, self._times(pipeline))
        if pipeline is not None:
            self._report_skips(pipeline)

    def _over_stream(self) -> Batches:
        maker = StreamMaker(self.dataset, self._collate(), self.batch_size or 1, self.drop_last)
        engine = functools.partial(StreamEngine, self._schedule.begin().worker_seed, maker)
        length = len(self) if self._progress and isinstance(self.dataset, Sized) else None
        yield from self._passes.run(engine, self._options(), length, self._times(None))

    def _times(self, pipeline: Pipeline | None) -> PassTimes:
        name, is_auto = type(self.dataset).__name__, isinstance(self.num_workers, _Auto)
        return PassTimes(pipeline, name, self._is_stream, may_have_workers=is_auto)

    def _default_collate(self) -> Collate:
        if self._is_unbatched:
            return default_convert
        ours = as_ours(self.dataset)
        has_own_fields = ours is not None and ours.__streamkit_pipeline__().records.owns_values
        return stack_with_gaps if has_own_fields else stack

    def _collate(self) -> Collate:
        return Unbatched(self.collate_fn) if self._is_unbatched else self.collate_fn

    def _options(self) -> LoadOptions:
        is_auto = isinstance(self.num_workers, _Auto)
        return LoadOptions(
            num_workers=None if is_auto else self.num_workers,
            context=context_for(self.multiprocessing_context),
            worker_init=None if is_auto else self.worker_init_fn,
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
            raise CannotResume(name)
        return super().__getattribute__(name)


def _refuse_contradictions(is_given: Mapping[str, bool], is_stream: bool, one_by_one: bool) -> None:
    """Raise if arguments of a loader contradict one another, or its dataset."""

    def refuse(why: str, *names: str) -> None:
        if given := [f"{name}=" for name in names if is_given[name]]:
            raise ValueError(f"{why}: leave out {' and '.join(given)}.")

    orders = "shuffle", "order", "partition_epoch"
    if is_stream:
        why = "An IterableDataset gives its samples in its own order"
        refuse(why, *orders, "sampler", "batch_sampler", "max_length")
    if is_given["batch_sampler"]:
        why = "batch_sampler= decides the batches"
        refuse(why, *orders, "sampler", "batch_size", "drop_last", "max_length")
    if is_given["sampler"]:
        refuse("sampler= decides the order", *orders)
    if one_by_one:
        refuse("batch_size=None gives the samples one by one", "drop_last", "max_length")
