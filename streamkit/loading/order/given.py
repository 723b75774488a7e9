"""An order that the user gives, as ``sampler=`` or ``batch_sampler=``."""

import contextlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data

from streamkit.loading.order.state import SamplerState
from streamkit.util import generators
from streamkit.util.concurrency.interrupts import exposed, shielded

# These decide their whole order when a pass begins, so reading them at once changes nothing.
_SETTLED: tuple[type, ...] = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
    *(list, tuple, range, np.ndarray, torch.Tensor, type(iter([])), type(iter(range(0)))),
)
# A longer order is taken for one without an end.
_LONGEST = 1 << 27
_END = object()


class _OurEpoch(int):
    """An epoch that we gave a sampler. The user's ``set_epoch`` shows by replacing it."""

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)  # it may end up in a checkpoint


class GivenOrder:
    """Reads the user's sampler, keeps its epoch, and notes what it draws from for resuming."""

    def __init__(self, sampler: Iterable[Any], batched: bool) -> None:
        self.sampler = sampler
        self.batched = batched
        self._inner = getattr(sampler, "sampler", sampler) if batched else sampler
        self._follower: Any = sampler if hasattr(sampler, "set_epoch") else self._inner
        sharded = [
            one for one in (sampler, self._inner) if isinstance(one, data.DistributedSampler)
        ]
        self.is_sharded = bool(sharded)
        self.has_peers = any(getattr(one, "num_replicas", 1) > 1 for one in sharded)
        self._last_epoch = 0
        self._at_start: dict[str, str] = {}  # of the generators that the latest pass drew from
        self._loaded: dict[str, str] = {}
        if hasattr(self._follower, "set_epoch") and _attributes(self._follower).get("epoch") == 0:
            vars(self._follower)["epoch"] = _OurEpoch(0)

    def __len__(self) -> int:
        return len(cast(Sized, self.sampler))

    @property
    def has_an_end(self) -> bool:
        try:
            return len(self) <= _LONGEST
        except (TypeError, NotImplementedError):
            return False

    # Its epoch

    def moved_epoch(self) -> int | None:
        """The sampler's epoch, if the user has changed it since the last pass."""
        theirs = self._epoch()
        is_ours = type(theirs) is _OurEpoch
        return None if is_ours or theirs == self._last_epoch else theirs

    def set_epoch(self, epoch: int) -> None:
        """Pass on the loader's ``set_epoch``."""
        if hasattr(self._follower, "set_epoch"):
            self._follower.set_epoch(_OurEpoch(epoch))
            self._last_epoch = epoch

    def advance_to(self, epoch: int) -> None:
        """Move on a sampler whose epoch the user has never set, which would repeat its order."""
        if type(self._epoch()) is _OurEpoch:
            self.set_epoch(epoch)

    def _epoch(self) -> int:
        """The sampler's epoch, which our own samplers keep in their schedule."""
        keeper = getattr(self._follower, "schedule", self._follower)
        epoch = getattr(keeper, "epoch", 0) if hasattr(self._follower, "set_epoch") else 0
        return epoch if isinstance(epoch, int) else 0

    # Resuming

    def save(self, within_a_pass: bool) -> SamplerState:
        if within_a_pass:
            states = self._at_start
        else:
            own = self._own_generators().items()
            states = {name: generators.as_json(generators.state_of(one)) for name, one in own}
        is_the_users = type(self._epoch()) is int and not hasattr(self._follower, "schedule")
        epoch = self._epoch() if is_the_users and self._epoch() else None
        return SamplerState(epoch, {**states, **self._loaded})

    def load(self, saved: SamplerState, epoch: int) -> None:
        """Have the next pass repeat `saved`, in `epoch` unless the user had set another."""
        if saved.epoch is not None:
            self._follower.set_epoch(saved.epoch)
        elif hasattr(self._follower, "epoch") or hasattr(self._follower, "schedule"):
            self.set_epoch(epoch)
        self._last_epoch = self._epoch()
        states = saved.generators
        self._loaded = {name: states[name] for name in self._generators() if name in states}

    # Reading

    def begin(self, torch_seed: int | None, whole: bool) -> list[Any] | Iterator[Any]:
        """One pass: a list if the order is settled or wanted `whole`, and otherwise an iterator.

        With `torch_seed`, what the sampler draws from torch's global generator follows from that.
        """
        private = self._private_states(torch_seed)
        drawn_from = self._generators()
        self._at_start = {}
        with shielded(), _swapped_in(private), exposed():
            before = {name: generators.state_of(one) for name, one in drawn_from.items()}
            items = iter(self.sampler)
            whole = whole or (self._is_settled(items) and self.has_an_end)
            # In a generator, since some samplers start again when their iterator meets ``iter``.
            items = _items_of(items)
            read = list(items) if whole else [next(items, _END)]
            for name, generator in drawn_from.items():
                state = generators.as_json(before[name])
                if state != generators.as_json(generators.state_of(generator)):
                    self._at_start[name] = state
        self._last_epoch = self._epoch()
        return read if whole else _read_on(read[0], items, private)

    def _private_states(self, torch_seed: int | None) -> dict[str, generators.GeneratorState]:
        """What the global generators are to be while the sampler is read. Sets its own ones."""
        private = {name: json.loads(state) for name, state in self._loaded.items()}
        self._loaded = {}
        for name, generator in self._own_generators().items():
            if name in private:
                generators.restore(generator, private.pop(name))
        if torch_seed is not None:
            seeded = torch.Generator().manual_seed(torch_seed)
            private.setdefault("torch", generators.state_of(seeded))
        return private

    def _is_settled(self, items: Iterator[Any]) -> bool:
        source = self._inner if type(self.sampler) is data.BatchSampler else self.sampler
        return type(source) in _SETTLED or type(items) in _SETTLED or hasattr(source, "schedule")

    def _generators(self) -> dict[str, generators.Generator]:
        return {**generators.GLOBALS, **self._own_generators()}

    def _own_generators(self) -> dict[str, generators.Generator]:
        attributes = {**_attributes(self._inner), **_attributes(self.sampler)}
        return {
            f"sampler.{name}": value
            for name, value in attributes.items()
            if isinstance(value, generators.KINDS) and value is not torch.default_generator
        }


def as_positions(keys: list[Any]) -> np.ndarray | None:
    """The keys as an array of integers, or None if one of them is no integer."""
    if any(getattr(key, "ndim", 0) for key in keys[:1]):  # a tensor of one would pass for an index
        return None
    try:
        return np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except (TypeError, OverflowError):
        return None


def _attributes(sampler: object) -> Mapping[str, object]:
    return getattr(sampler, "__dict__", {})


def _items_of(items: Iterator[Any]) -> Iterator[Any]:
    while (item := next(items, _END)) is not _END:
        yield item


def _read_on(
    first: object, items: Iterator[Any], private: dict[str, generators.GeneratorState]
) -> Iterator[Any]:
    item = first
    while item is not _END:
        yield item
        with shielded(), _swapped_in(private), exposed():
            item = next(items, _END)


@contextlib.contextmanager
def _swapped_in(private: dict[str, generators.GeneratorState]) -> Iterator[None]:
    """Give the global generators these states for the block, and keep what becomes of them."""
    theirs = {name: generators.state_of(generators.GLOBALS[name]) for name in private}
    try:
        for name, state in private.items():
            generators.restore(generators.GLOBALS[name], state)
        yield
    finally:
        for name, state in theirs.items():
            private[name] = generators.state_of(generators.GLOBALS[name])
            generators.restore(generators.GLOBALS[name], state)
