"""A schedule in the shape of torch's samplers, which is how frameworks reach into a loader."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from streamkit.sampling.plan import EpochPlan
from streamkit.sampling.schedule import Schedule
from streamkit.sampling.state import State


# Lightning divides among the ranks any sampler that is not of this class.
class OwnIndices(DistributedSampler[Any]):
    """A loader's ``sampler``. A pass over it counts as one of the loader's."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __len__(self) -> int:
        return self.schedule.count_samples()

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(iter(OwnBatches(self, None, False, as_it_is=True)))

    def set_epoch(self, epoch: int) -> None:
        self.schedule.set_epoch(epoch)


class OwnBatches:
    """A loader's ``batch_sampler``.

    To predict, Lightning makes another from the first three arguments. That one leaves out and
    repeats nothing. Given a sampler of Lightning's own, it is torch's ``BatchSampler``.
    """

    def __new__(cls, sampler: Any = None, *more: Any, **named: Any) -> Any:
        is_ours = sampler is None or isinstance(sampler, OwnIndices)
        return super().__new__(cls) if is_ours else BatchSampler(sampler, *more, **named)

    def __init__(
        self, sampler: OwnIndices, batch_size: int | None, drop_last: bool, as_it_is: bool = False
    ) -> None:
        self.sampler = sampler if as_it_is else OwnIndices(sampler.schedule.with_each_sample_once())
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __len__(self) -> int:
        return len(self.sampler.schedule)

    def __iter__(self) -> Iterator[Any]:
        return PassOfIndices(self.sampler.schedule, batched=True)

    @property
    def num_processes(self) -> int:
        """As on Accelerate's own batch samplers."""
        return self.sampler.schedule.current_shard().shards

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)


class PassOfIndices:
    """One pass. It begins at its first index, since ``DataLoader`` makes iterators that it drops.

    Torchdata restores an iterator after its sampler. That tells the end of an epoch, where this
    pass has nothing left, from the start of the next.
    """

    def __init__(self, schedule: Schedule, batched: bool) -> None:
        self._schedule, self._batched = schedule, batched
        self._pass: EpochPlan | None = None
        self._count = 0

    def __iter__(self) -> "PassOfIndices":
        return self

    def __next__(self) -> object:
        plan = self._begin() if self._pass is None else self._pass
        if plan.delivered >= self._count:
            raise StopIteration
        batch = plan.listed(plan.delivered)
        plan.delivered += 1
        return batch if self._batched else batch[0]

    def state_dict(self) -> State:
        return self._schedule.save(self._pass)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._schedule.load(state)
        self._begin()

    def _begin(self) -> EpochPlan:
        self._pass = plan = self._schedule.begin()
        self._count = len(plan)
        return plan
