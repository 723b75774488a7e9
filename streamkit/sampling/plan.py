"""One rank's batches of one epoch."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamkit.sampling import ranks
from streamkit.util.hashing import mix


class BatchRequest(NamedTuple):
    """One batch: positions in the dataset, a seed for each, and how many threads may share it."""

    indices: np.ndarray
    seeds: np.ndarray
    threads: int = 1


class EpochPlan:
    """One rank's batches of one epoch. All ranks cut `order` at `bounds`, and take turns.

    Attributes:
        keys: What the dataset takes for each number in `order`, if not the number itself.
        remainder: The samples in the last step that are not repeats, if it was filled up.
    """

    keys: list[object] | None = None
    remainder = 0

    def __init__(
        self,
        seed: int,
        epoch: int,
        order: np.ndarray,
        bounds: np.ndarray,
        shard: ranks.Shard,
        even: bool,
    ) -> None:
        self.epoch, self.order, self.shard = epoch, order, shard
        self._bounds, self._batches = bounds, len(bounds) - 1
        self._seed = seed
        self.delivered = 0
        self.even = even  # whether a short last step is filled up with repeats

    def __len__(self) -> int:
        return len(range(0 if self.even else self.shard.rank, self._batches, self.shard.shards))

    def __getitem__(self, step: int) -> BatchRequest:
        if not 0 <= step < len(self):
            raise IndexError(step)
        start, stop = self.span(step)
        return BatchRequest(self.order[start:stop], self._seeds[start:stop])

    @property
    def _epoch_seed(self) -> np.ndarray:
        return mix(mix(np.array([self._seed], np.uint64)) + np.uint64(self.epoch))

    @cached_property
    def _seeds(self) -> np.ndarray:
        positions = np.arange(len(self.order), dtype=np.uint64)
        return mix(mix(self._epoch_seed + self.order.astype(np.uint64)) + positions)

    @property
    def worker_seed(self) -> int:
        """Of this rank's first worker. Any generator takes it, with room to count on."""
        return int(mix(self._epoch_seed ^ np.uint64(ranks.current_shard().rank))[0]) % 2**31

    def listed(self, step: int) -> list[object]:
        """One batch, as a batch sampler gives it."""
        indices = self.order[slice(*self.span(step))].tolist()
        return indices if self.keys is None else [self.keys[index] for index in indices]

    def rest(self, step: int) -> np.ndarray:
        """The samples that all ranks together have from this step on."""
        return self.order[self.span(step)[0] : self._bounds[-1]]

    def span(self, step: int) -> list[int]:
        at = (step * self.shard.shards + self.shard.rank) % self._batches
        return list(self._bounds[at : at + 2].tolist())

    @property
    def position(self) -> int:
        """How many samples of `order` all ranks together have been given."""
        if self.delivered >= len(self):
            return len(self.order)
        return int(self._bounds[self.delivered * self.shard.shards])
