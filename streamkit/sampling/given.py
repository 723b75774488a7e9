"""An order that the user gives, as ``sampler=`` or ``batch_sampler=``."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, cast

import numpy as np
from torch.utils.data import DistributedSampler

# A sampler may never end, so it is read about this many samples at a time.
_MOST_AT_ONCE = 1 << 20
# Or whole, if its length is at most this many times the dataset's.
_MOST_CYCLES = 16


class Drawn(NamedTuple):
    """Samples in order. With `keys`, `order` holds positions in it."""

    order: np.ndarray
    bounds: np.ndarray | None = None  # of the batches, if the sampler made them
    keys: list[object] | None = None


class GivenOrder:
    """With `as_keys`, even integers are not taken for positions in the dataset."""

    def __init__(self, sampler: Iterable[Any], batched: bool, as_keys: bool) -> None:
        self.batched = batched
        self._sampler = sampler
        self._as_keys = as_keys
        inner = getattr(sampler, "sampler", sampler) if batched else sampler
        self._follower = sampler if hasattr(sampler, "set_epoch") else inner
        sharded = [one for one in (sampler, inner) if isinstance(one, DistributedSampler)]
        self.is_sharded = bool(sharded)
        self.has_peers = any(getattr(one, "num_replicas", 1) > 1 for one in sharded)
        self._epoch = 0
        self._counters = _counters_of(self._follower)
        self._unread: Iterator[Any] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_unread": None}

    def __len__(self) -> int:
        return len(cast(Sized, self._sampler))

    @property
    def has_more(self) -> bool:
        """Whether the last `draw` stopped before the sampler did."""
        return self._unread is not None

    def moved_epoch(self) -> int | None:
        """The sampler's epoch, if the user has set it since the last pass."""
        theirs = _epoch_of(self._follower)
        return theirs if hasattr(self._follower, "set_epoch") and theirs != self._epoch else None

    def restart(self, epoch: int) -> None:
        self._unread = None
        # One that keeps its epoch under another name has been set by the user if it has changed.
        is_set = (
            not hasattr(self._follower, "epoch") and _counters_of(self._follower) != self._counters
        )
        if hasattr(self._follower, "set_epoch") and not is_set:
            self._follower.set_epoch(epoch)

    def draw(self, multiple: int, dataset_length: int) -> Drawn:
        """The next pass, or the next stretch of a very long one: a `multiple` of samples."""
        # In a generator, since some samplers start again whenever their iterator meets ``iter``.
        items = (item for item in self._sampler) if self._unread is None else self._unread
        stated = len(self._sampler) if isinstance(self._sampler, Sized) else 0
        stated = min(stated, _MOST_CYCLES * dataset_length)  # an endless one may claim any length
        sizes: list[int] = []
        if self.batched:
            samples = _flattened(items, sizes, stated)
        else:
            most = max(_MOST_AT_ONCE, stated)
            samples = itertools.islice(items, most + -most % multiple)
        order, keys = self._numbered(samples)
        following = list(itertools.islice(items, 1))
        self._unread = itertools.chain(following, items) if following else None
        self._epoch = _epoch_of(self._follower)
        self._counters = _counters_of(self._follower)
        return Drawn(order, np.cumsum([0, *sizes]) if self.batched else None, keys)

    def _numbered(self, samples: Iterator[Any]) -> tuple[np.ndarray, list[object] | None]:
        first = list(itertools.islice(samples, 1))
        samples = itertools.chain(first, samples)
        if not self._as_keys and all(map(_is_position, first)):
            return np.fromiter(map(operator.index, samples), np.int64), None
        keys = list(samples)
        return np.arange(len(keys)), keys


def _flattened(batches: Iterator[Iterable[object]], sizes: list[int], stated: int) -> Iterator[Any]:
    """The samples of `batches`, whose lengths are added to `sizes`."""
    total = 0
    for batch in map(list, batches):
        sizes.append(len(batch))
        total += len(batch)
        yield from batch
        if total >= _MOST_AT_ONCE and len(sizes) >= stated:
            return


def _epoch_of(sampler: object) -> int:
    """Our own samplers keep it in their schedule."""
    keeper = sampler if hasattr(sampler, "epoch") else getattr(sampler, "schedule", None)
    return getattr(keeper, "epoch", 0)


def _counters_of(sampler: object) -> dict[str, int]:
    attributes = getattr(sampler, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, int)}


def _is_position(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return not getattr(value, "ndim", 0)
