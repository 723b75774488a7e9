"""What makes a pass's batches, and the makers for somebody else's dataset and for a stream."""

import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset, default_collate, default_convert, get_worker_info

from streamkit.datasets.pipeline.pipeline import Weight
from streamkit.datasets.pipeline.placement import Work
from streamkit.datasets.pipeline.sample_loader import with_sample_name
from streamkit.datasets.pipeline.values import size_of
from streamkit.loading.collate import (
    Collate,
    Unbatched,
    collate,
    pad_collate,
    stack,
    stack_with_gaps,
)
from streamkit.loading.order.requests import BatchRequest
from streamkit.memory.budget.making import current_account
from streamkit.records.foreign import is_catalogued, is_lookup
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.randomness import Draws, Randomness
from streamkit.util import stopwatch
from streamkit.util.concurrency import stopping

Fetches = list[Future[None]]

_FOR_COLLATING = 0xC011A7E
_KNOWN_COLLATES = stack, stack_with_gaps, pad_collate, default_collate, default_convert


class MadeBatch(NamedTuple):
    """A batch and the number of samples in it. It may be a `PixelBatch` or a `HeadStart`."""

    batch: object
    samples: int
    is_skipped: bool = False


SKIPPED = MadeBatch(None, 0, is_skipped=True)


class Maker(ABC):
    """Turns requests into batches for one pass. A worker process gets a copy of it."""

    weight = Weight()

    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.randomness = Randomness(ADAPTERS)
        function = collate_fn.convert if isinstance(collate_fn, Unbatched) else collate_fn
        self.user_collates = getattr(function, "func", function) not in _KNOWN_COLLATES

    @abstractmethod
    def __call__(self, request: BatchRequest) -> MadeBatch: ...

    @abstractmethod
    def work(self, coming: np.ndarray | None) -> Work:
        """Get ready to make these samples, or any if None, and say what that involves."""

    @property
    def has_state(self) -> bool:
        """Whether a worker from an earlier pass might make other batches than a new one."""
        return True

    def serves_like(self, other: "Maker") -> bool:
        """Whether a worker that was given `other` can stand in for one with this."""
        return other.dataset is self.dataset and other.collate_fn == self.collate_fn

    def after_edits(self) -> "Maker":
        """The maker for its dataset as that is now, since ``worker_init_fn`` may change it."""
        return self

    def ready_to_fork(self) -> None:
        """Find the process's generators once, which each worker would take long over."""
        self.randomness.of_process()

    def fetch(self, indices: np.ndarray) -> Fetches:
        """Start fetching what a later batch needs from afar."""
        return []

    def _collated_by_user(self, samples: Iterable[object], request: BatchRequest) -> object:
        with self.randomness.of_process().borrowed() as draws:
            draws.seed(_seed_of_batch(request) ^ _FOR_COLLATING)
            with stopping.stoppable():
                return self.collate_fn(list(samples))


class DirectMaker(Maker):
    """Asks somebody else's dataset for its samples, as a ``DataLoader`` does."""

    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        super().__init__(dataset, collate_fn)
        self._name = type(dataset).__name__
        self.length = len(dataset) if isinstance(dataset, Sized) else None
        self._reads_batches = _reads_batches(dataset) and not isinstance(collate_fn, Unbatched)

    def work(self, coming: np.ndarray | None) -> Work:
        return Work(self.length or 0, user_code=[self._name], has_work_ahead=False)

    def serves_like(self, other: Maker) -> bool:
        is_as_long = isinstance(other, DirectMaker) and other.length == self.length
        return is_as_long and super().serves_like(other)

    def __call__(self, request: BatchRequest) -> MadeBatch:
        keys = request.listed()
        if self._reads_batches:
            return MadeBatch(self._read_at_once(keys, request), len(keys))
        samples = self._read_each(keys, request.seeds.tolist())
        if self.user_collates:
            batch = self._collated_by_user(samples, request)
        elif self.collate_fn is stack:
            batch = collate(samples, lambda position: self._describe(keys[position]))
        else:
            batch = self.collate_fn(samples)
        return MadeBatch(batch, len(keys))

    def _read_each(self, keys: list[Any], seeds: list[int]) -> list[object]:
        samples, account = [], current_account()
        with self._generators() as draws, stopping.stoppable():
            for key, seed in zip(keys, seeds, strict=True):
                draws.seed(seed)
                try:
                    samples.append(self.dataset[key])
                except Exception as error:
                    with_sample_name(error, self._describe(key))
                    raise
                if account is not None:
                    account.keep(size_of(samples[-1]))
        stopwatch.lap(stopwatch.READ)
        return samples

    def _read_at_once(self, keys: list[Any], request: BatchRequest) -> object:
        """Collate what ``__getitems__`` gives, untouched, since it may be a batch already."""
        with self._generators() as draws, stopping.stoppable():
            draws.seed(_seed_of_batch(request))
            try:
                samples = self.dataset.__getitems__(keys)
            except Exception as error:
                with_sample_name(error, f"a batch of {self._name}, with the keys {keys[:8]}")
                raise
            stopwatch.lap(stopwatch.READ)
            return self.collate_fn(samples)

    def _generators(self) -> contextlib.AbstractContextManager[Draws]:
        if is_lookup(self.dataset):  # seeding would take longer than the rest
            return contextlib.nullcontext(Draws())
        return self.randomness.of_process().borrowed()

    def _describe(self, key: object) -> str:
        return f"sample {key} of {self._name}"


class StreamMaker(Maker):
    """Gives the next batch of its own iterator, and skipped batches once that has ended."""

    def __init__(
        self, dataset: Iterable[object], collate_fn: Collate, size: int, drop_last: bool
    ) -> None:
        super().__init__(dataset, collate_fn)
        self._size = size
        self._fewest = size if drop_last else 1
        self._samples: Iterator[object] | None = None
        self._seeded_in = os.getpid()

    def work(self, coming: np.ndarray | None) -> Work:
        return Work(0, user_code=[type(self.dataset).__name__], has_work_ahead=False)

    def __call__(self, request: BatchRequest) -> MadeBatch:
        with stopping.stoppable():
            if request.indices[0] == 0:
                self._begin()
            samples, account = [], current_account()
            for sample in itertools.islice(self._samples or (), self._size):
                samples.append(sample)
                if account is not None:
                    account.keep(size_of(sample))
            stopwatch.lap(stopwatch.READ)
            if (count := len(samples)) < self._size:
                self._samples = None
            return MadeBatch(self.collate_fn(samples), count) if count >= self._fewest else SKIPPED

    def _begin(self) -> None:
        if self._seeded_in != os.getpid() and (worker := get_worker_info()):
            self._seeded_in = os.getpid()
            self.randomness.of_process().bind_for_good(worker.seed)
        # In a chain, since an iterator with a length of 0 would count as false.
        self._samples = itertools.chain(iter(self.dataset))


def _reads_batches(dataset: object) -> bool:
    """Whether a dataset has a ``__getitems__`` that would not bypass its ``__getitem__``."""
    if type(dataset) is Subset:  # which always has one
        return _reads_batches(dataset.dataset)
    if is_catalogued(dataset):  # ours would only go through the samples one by one
        return False
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return vars(kind).get("__getitems__") is not None
    return False


def _seed_of_batch(request: BatchRequest) -> int:
    return int(np.bitwise_xor.reduce(request.seeds))
