"""A loader in Accelerate's ``prepare``.

Accelerate would put one of torch's loaders in its place. So it answers that it is prepared already,
and from then on does what Accelerate's own would. Nothing here imports Accelerate first.
"""

import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler

from streamkit.loading.order.ranks import Shard
from streamkit.loading.order.schedule import Schedule
from streamkit.util.objects import Census, live_instances

_wrappers = Census()


class Preparation:
    """Where one loader stands with Accelerate."""

    def __init__(self) -> None:
        self.device: torch.device | None = None  # where Accelerate wants the batches
        self._is_prepared = False
        self._awaits: bool | None = None  # None until there is a reason to find out

    def count_batches(self, schedule: Schedule) -> int:
        """This rank's batches, or before ``prepare`` those of all, as its scheduler expects."""
        shard = schedule.current_shard()
        if self._awaits is None and shard.shards > 1:
            self._awaits = _accelerator_runs_the_loop()
        return schedule.count_batches(Shard() if self._awaits else shard)

    def begin_pass(self) -> None:
        if self._awaits:
            raise ValueError(
                "len(loader) counted the batches of all ranks, as Accelerate expects before "
                "accelerator.prepare(loader). This loader was never prepared, and would give each "
                "rank its share, so a scheduler built on that length would be too slow. Prepare "
                "both, or pass shard=False to give this rank every batch."
            )
        self._awaits = False

    def accept(self, loader: Any, schedule: Schedule) -> bool:
        """Become prepared, unless the ``Accelerator`` deals batches in a way that only it can."""
        library = sys.modules.get("accelerate")
        if self._is_prepared or library is None or not library.state.is_initialized():
            return self._is_prepared
        self._awaits = False
        if not _can_be_imitated():
            return False
        state = library.PartialState()
        accelerators: list[Any] = live_instances([library.Accelerator])
        given = schedule.given
        cannot_divide = given is not None and (given.batched or not given.has_an_end)
        is_dealt_by_it = state.num_processes > 1 and cannot_divide
        if is_dealt_by_it or any(map(_deals_its_own_way, accelerators)):
            return False
        if state.device.type != "cpu" and any(one.device_placement for one in accelerators):
            self.device = state.device
        vars(loader).setdefault("device", self.device)
        stateful = (getattr(one, "use_stateful_dataloader", False) for one in accelerators)
        loader.use_stateful_dataloader = any(stateful)  # so that ``save_state`` keeps our place
        if any(not one.even_batches for one in accelerators):
            schedule.allow_uneven_rounds()
        if (seed := _seed_asked_for()) is not None:
            schedule.fix_seed(seed)
        schedule.divide_any_order()
        loader.__class__ = _prepared(loader.__class__)
        self._is_prepared = True
        return True


def shard_under_its_wrappers(schedule: object, shard: Shard) -> Shard:
    """`shard`, or no division at all if Accelerate is dividing this schedule among the ranks.

    Preparing a ``DataLoader`` tells its sampler nothing, so this looks for what it was wrapped in.
    """
    library = sys.modules.get("accelerate.data_loader")
    if library is None or shard.shards == 1:
        return shard
    for wrapper in _wrappers.instances([BatchSampler, library.DataLoaderAdapter]):
        divides = isinstance(wrapper, library.BatchSamplerShard)
        dispatches = isinstance(wrapper, library.DataLoaderDispatcher)  # it reads on rank 0 alone
        if (divides or dispatches) and _leads_to(wrapper, schedule):
            return Shard(agrees=divides)
    return shard


def _leads_to(wrapper: object, schedule: object) -> bool:
    while wrapper is not None and getattr(wrapper, "schedule", None) is not schedule:
        batches = getattr(wrapper, "batch_sampler", None)
        wrapper = getattr(wrapper, "sampler", None) if batches is None else batches
    return wrapper is not None


def _can_be_imitated() -> bool:
    """Whether Accelerate still has all that `_prepared` builds on."""
    loaders, states = (sys.modules.get(f"accelerate.{name}") for name in ("data_loader", "state"))
    mixin = getattr(loaders, "DataLoaderStateMixin", None)
    needed = (
        (loaders, "DataLoaderShard"),
        (mixin, "begin"),
        (mixin, "end"),
        (states, "GradientState"),
    )
    return all(hasattr(owner, name) for owner, name in needed)


def _accelerator_runs_the_loop() -> bool:
    """Whether Accelerate runs without a ``Trainer``, whose scheduler needs a divided length."""
    library, trainers = sys.modules.get("accelerate"), sys.modules.get("transformers.trainer")
    if library is None or not library.state.is_initialized():
        return False
    return trainers is None or not live_instances([trainers.Trainer])


def _seed_asked_for() -> int | None:
    """The seed of the order, if the ``Accelerator`` that is preparing fixes one.

    A ``Trainer``'s does, since it makes its loader anew to resume. Those of earlier cells may still
    be alive, so this looks among the callers.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "accelerate.accelerator":
            config = getattr(frame.f_locals.get("self"), "dataloader_config", None)
            if getattr(config, "use_seedable_sampler", False):
                seed = getattr(config, "data_seed", None)
                return torch.initial_seed() if seed is None else int(seed)
    return None


def _deals_its_own_way(accelerator: Any) -> bool:
    is_on_tpu = accelerator.device.type == "xla"
    shares_a_model = getattr(accelerator, "torch_device_mesh", None) is not None
    splits = accelerator.split_batches or accelerator.dispatch_batches
    return is_on_tpu or (accelerator.num_processes > 1 and bool(splits or shares_a_model))


@functools.cache
def _prepared(kind: Any) -> type:
    from accelerate.data_loader import DataLoaderShard, DataLoaderStateMixin
    from accelerate.state import GradientState

    class Prepared(kind, DataLoaderStateMixin):
        # What ``skip_first_batches`` copies from a DataLoaderShard into the one that it makes.
        rng_types = synchronized_generator = torch_device_mesh = None
        _non_blocking = False

        @property  # type: ignore[misc]
        def __class__(self) -> type:
            return DataLoaderShard

        def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
            return _blank, (kind,), vars(self)

        @property
        def _drop_last(self) -> bool:
            return bool(self.drop_last)

        @property
        def iteration(self) -> int:
            return int(self._schedule.epoch)

        @property
        def gradient_state(self) -> object:
            return GradientState()

        @property
        def total_batch_size(self) -> int:
            return int((self.batch_size or 1) * self.batch_sampler.num_processes)

        @property
        def total_dataset_length(self) -> int:
            return len(self.dataset)

        def __iter__(self) -> Iterator[Any]:
            """``gather_for_metrics`` and gradient accumulation ask whether a batch is the last."""
            self.begin()
            batches = kind.__iter__(self)
            try:
                for batch in batches:
                    requests = self._schedule.latest
                    if requests is not None:
                        self.remainder = requests.remainder
                        self.end_of_dataloader = requests.at(requests.delivered) is None
                    yield batch
                    del batch
            finally:
                batches.close()
                self.end()

    Prepared.__name__ = Prepared.__qualname__ = kind.__name__
    return Prepared


def _blank(kind: type) -> object:
    return object.__new__(_prepared(kind))
