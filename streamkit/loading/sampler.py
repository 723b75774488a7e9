"""The loader's orders, for a plain DataLoader."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from streamkit.loading.facts import DatasetFacts
from streamkit.records.foreign import MapDataset, require_map_style
from streamkit.sampling.facts import GivenLengths
from streamkit.sampling.schedule import EpochPlan, Schedule
from streamkit.sampling.state import State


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
        self._schedule = Schedule(
            DatasetFacts(dataset),
            order,
            seed=seed,
            batch_size=batch_size if self._batched else 1,
            max_length=max_length,
            drop_last=drop_last,
            lengths=lengths,
            partition_epoch=partition_epoch,
            shard=shard,
            even_batches=even_batches,
        )

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[Any]:
        return _PassOfIndices(self._schedule, self._batched)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. Example: ``sampler.set_epoch(3)``."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> State:
        """The place after the last index given. A ``DataLoader`` with workers takes indices ahead,
        so use torchdata's ``StatefulDataLoader``, which calls this at the right moment.

        Example: ``state = sampler.state_dict()``.
        """
        return self._schedule.save()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass go on from `state`. Example: ``sampler.load_state_dict(state)``."""
        self._schedule.load(state)


class _PassOfIndices:
    """One pass. It begins at its first index, since ``DataLoader`` makes iterators that it drops.

    Torchdata restores an iterator after its sampler. That tells the end of an epoch, where this
    pass has nothing left, from the start of the next.
    """

    def __init__(self, schedule: Schedule, batched: bool) -> None:
        self._schedule, self._batched = schedule, batched
        self._pass: EpochPlan | None = None
        self._count = 0

    def __iter__(self) -> "_PassOfIndices":
        return self

    def __next__(self) -> int | list[int]:
        plan = self._begin() if self._pass is None else self._pass
        if plan.delivered >= self._count:
            raise StopIteration
        start, stop = plan.span(plan.delivered)
        plan.delivered += 1
        return plan.order[start:stop].tolist() if self._batched else plan.order.item(start)

    def state_dict(self) -> State:
        return self._schedule.save(self._pass)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._schedule.load(state)
        self._begin()

    def _begin(self) -> EpochPlan:
        self._pass = plan = self._schedule.begin()
        self._count = len(plan)
        return plan
