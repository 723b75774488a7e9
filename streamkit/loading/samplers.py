"""A schedule in the shape of torch's samplers, through which users and frameworks steer it."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from streamkit.loading import accelerate
from streamkit.loading.order.given import GivenOrder
from streamkit.loading.order.orders import GivenLengths
from streamkit.loading.order.requests import PassRequests
from streamkit.loading.order.schedule import Schedule
from streamkit.loading.order.state import State
from streamkit.records.foreign import MapDataset, require_map_style

Init = TypeVar("Init", bound=Callable[..., None])

_ORDERING = "order", "max_length", "lengths", "partition_epoch"


# Lightning divides among the ranks any sampler that is not of this class.
class Sampler(DistributedSampler[Any]):
    """The orders of `Loader`, sharded and resumable, for torch's ``DataLoader``.

    It gives indices, for ``sampler=``. With `batch_size` or `max_length` it gives lists of them,
    for ``batch_sampler=``. Each pass is the next epoch. The arguments are those of `Loader`.

    Example::

        loader = DataLoader(data, batch_size=64, sampler=sk.Sampler(data, "balanced"))
    """

    def __init__(
        self,
        dataset: MapDataset,
        order: str = "random",
        *,
        seed: int = 0,
        batch_size: int | None = None,
        max_length: float | None = None,
        drop_last: bool = False,
        lengths: GivenLengths = None,
        partition_epoch: int = 1,
        shard: bool = True,
        even_batches: bool = True,
    ) -> None:
        require_map_style(dataset, "sk.Sampler")
        self._batched = batch_size is not None or max_length is not None
        if order == "bucketed" and not self._batched:
            raise ValueError(
                'order="bucketed" makes batches. Give batch_size= or max_length=, and pass the '
                "sampler to DataLoader as batch_sampler=."
            )
        self.schedule = Schedule(
            dataset,
            order,
            seed=seed,
            batch_size=batch_size if self._batched else 1,
            max_length=max_length,
            drop_last=drop_last,
            lengths=lengths,
            partition_epoch=partition_epoch,
            shard=shard,
            even_batches=even_batches,
            adjust_shard=accelerate.shard_under_its_wrappers,
        )

    def __len__(self) -> int:
        return len(self.schedule)

    def __iter__(self) -> Iterator[Any]:
        return PassOfIndices(self.schedule, self._batched)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. Example: ``sampler.set_epoch(3)``."""
        self.schedule.set_epoch(epoch)

    def state_dict(self) -> State:
        """The place after the last index given. A ``DataLoader`` with workers takes indices ahead,
        so use torchdata's ``StatefulDataLoader``, which calls this at the right moment.

        Example: ``state = sampler.state_dict()``.
        """
        return self.schedule.save()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass go on from `state`. Example: ``sampler.load_state_dict(state)``."""
        self.schedule.load(state)


class OwnIndices(torch.utils.data.Sampler[Any]):
    """A loader's ``sampler``. A pass over it counts as one of the loader's."""

    schedule: Schedule
    data_source: Any

    def __init__(self, schedule: Schedule, dataset: object) -> None:
        vars(self).update(schedule=schedule, data_source=dataset, dataset=dataset)

    @staticmethod
    def of(schedule: Schedule, dataset: object) -> "OwnIndices":
        """A sampler that is also of the class of torch's sampler for the same order."""
        if dist.is_available() and dist.is_initialized():
            return _Distributed(schedule, dataset)
        kind = {"default": _Sequential, "random": _Random}.get(schedule.order_name, OwnIndices)
        return kind(schedule, dataset)

    def __setattr__(self, name: str, value: object) -> None:
        raise ValueError(f"sampler.{name} cannot be set. Make another sk.Loader.")

    def __len__(self) -> int:
        return self.schedule.count_samples()

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(PassOfIndices(self.schedule, batched=True))

    def set_epoch(self, epoch: int) -> None:
        self.schedule.set_epoch(epoch)


class _Sequential(OwnIndices, SequentialSampler):
    pass


class _Random(OwnIndices, RandomSampler):
    replacement = False
    generator = _num_samples = None


# Lightning divides among the ranks any sampler that is not of this class.
class _Distributed(OwnIndices, DistributedSampler[Any]):
    pass


class OwnBatches(BatchSampler):
    """A loader's ``batch_sampler``. The loader obeys what is assigned to its attributes.

    To predict, Lightning makes another from the first three arguments. That one leaves out and
    repeats nothing. Given a sampler of Lightning's own, it is torch's ``BatchSampler``.
    """

    schedule: Schedule
    sampler: Any

    def __new__(cls, sampler: Any = None, *more: Any, **named: Any) -> Any:
        is_ours = sampler is None or isinstance(sampler, OwnIndices)
        return super().__new__(cls) if is_ours else BatchSampler(sampler, *more, **named)

    def __init__(self, sampler: OwnIndices, batch_size: Any, drop_last: bool) -> None:
        schedule = sampler.schedule.with_each_sample_once()
        vars(self).update(vars(self.of(schedule, sampler.data_source, batch_size, drop_last)))

    @classmethod
    def of(
        cls, schedule: Schedule, dataset: object, batch_size: int | None, drop_last: bool
    ) -> "OwnBatches":
        """Show `schedule`, bypassing ``__init__``, which Lightning would record and repeat."""
        batches = object.__new__(cls)
        vars(batches).update(schedule=schedule, sampler=OwnIndices.of(schedule, dataset))
        vars(batches).update(batch_size=batch_size, drop_last=drop_last)
        return batches

    def __len__(self) -> int:
        return len(self.schedule)

    def __iter__(self) -> Iterator[Any]:
        return PassOfIndices(self.schedule, batched=True)

    @property
    def num_processes(self) -> int:
        """The number of ranks, as on Accelerate's own batch samplers."""
        return self.schedule.current_shard().shards

    def set_epoch(self, epoch: int) -> None:
        self.schedule.set_epoch(epoch)


class ShownSamplers:
    """Gives the schedule the user's sampler, and shows the schedule where there is none."""

    def __init__(self, schedule: Schedule, dataset: object, sampler: Any, batches: Any) -> None:
        self._schedule = schedule
        self._dataset = dataset
        self._sampler = sampler
        self._batches = batches
        self._obeyed: tuple[object, ...] | None = None  # None if `_batches` is not ours to read
        if batches is not None:
            schedule.given = GivenOrder(batches, batched=True)
        elif sampler is not None:
            schedule.given = GivenOrder(sampler, batched=False)

    @property
    def sampler(self) -> Any:
        if self._sampler is not None or isinstance(self._dataset, IterableDataset):
            return self._sampler
        return OwnIndices.of(self._schedule, self._dataset)

    @property
    def batch_sampler(self) -> Any:
        batches = self._batches
        if self._obeyed and isinstance(batches.sampler, OwnIndices):
            # Its class depends on whether there are ranks, which may have met since.
            vars(batches)["sampler"] = OwnIndices.of(self._schedule, self._dataset)
        return batches

    def show_own_batches(self, batch_size: int | None, drop_last: bool) -> None:
        """Have ``batch_sampler`` tell this rank's batches, even of a sampler that we divide."""
        if not (self._obeyed and isinstance(self._batches, OwnBatches)):
            self.show(OwnBatches.of(self._schedule, self._dataset, batch_size, drop_last))

    def obey(self) -> None:
        """Pass on to the schedule what has been assigned to the attributes of ``batch_sampler``."""
        if self._obeyed is None:
            return
        sampler, batch_size, drop_last = self._obeyed
        batches = self._batches
        if (batches.batch_size, batches.drop_last) != (batch_size, drop_last):
            self._schedule.resize(batches.batch_size, batches.drop_last)
        if batches.sampler is not sampler:
            is_ours = isinstance(batches.sampler, OwnIndices)
            if not (is_ours and batches.sampler.schedule is self._schedule):
                self._schedule.given = GivenOrder(batches.sampler, batched=False)
        self.show(batches)

    def show(self, batches: BatchSampler) -> None:
        """Make this the ``batch_sampler``, and obey what is later assigned to it."""
        self._batches = batches
        self._obeyed = batches.sampler, batches.batch_size, batches.drop_last


class PassOfIndices:
    """One pass. It begins at its first index, since ``DataLoader`` makes iterators that it drops.

    Torchdata restores an iterator after its sampler. That tells the end of an epoch, where this
    pass has nothing left, from the start of the next.
    """

    def __init__(self, schedule: Schedule, batched: bool) -> None:
        self._schedule, self._batched = schedule, batched
        self._requests: PassRequests | None = None

    def __iter__(self) -> "PassOfIndices":
        return self

    def __next__(self) -> Any:
        requests = self._begin() if self._requests is None else self._requests
        if (request := requests.at(requests.delivered)) is None:
            raise StopIteration
        batch = request.listed()
        requests.delivered += 1
        return batch if self._batched else batch[0]

    def state_dict(self) -> State:
        return self._schedule.save(self._requests)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._schedule.load(state)
        self._begin()

    def _begin(self) -> PassRequests:
        self._requests = self._schedule.begin()
        return self._requests


def rebuildable(init: Init) -> Init:
    """Let Lightning make a loader again with its own sampler: to predict, or to divide a user's.

    It repeats the user's arguments, and adds keywords that must win over them.
    """

    @functools.wraps(init)
    def tolerant(loader: object, *given: object, **named: Any) -> None:
        if {"sampler", "batch_sampler", "shuffle"} <= named.keys():
            _, *names = inspect.signature(init).parameters
            named, given = dict(zip(names, given, strict=False)) | named, ()
            if isinstance(getattr(named["batch_sampler"], "sampler", None), OwnIndices):
                named = {name: value for name, value in named.items() if name not in _ORDERING}
        init(loader, *given, **named)

    return cast(Init, tolerant)
