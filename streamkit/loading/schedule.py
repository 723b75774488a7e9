"""Which samples make up which batch of which epoch."""

from typing import Any, NamedTuple

import numpy as np

from streamkit.datasets.randomness import mix


class Job(NamedTuple):
    """One batch: positions in the dataset, and a seed for each."""

    indices: np.ndarray
    seeds: np.ndarray


class Schedule:
    """The batches of each epoch, which follow from the seed and the epoch alone."""

    def __init__(
        self, count: int, batch_size: int, shuffle: bool, seed: int, drop_last: bool, sampler: Any
    ) -> None:
        self._count, self._batch_size, self._shuffle = count, batch_size, shuffle
        self._seed, self._drop_last, self._sampler = seed % 2**64, drop_last, sampler
        self.epoch = 0

    def __len__(self) -> int:
        count = self._count if self._sampler is None else len(self._sampler)
        return count // self._batch_size if self._drop_last else -(-count // self._batch_size)

    def begin(self) -> list[Job]:
        """Start the next epoch."""
        epoch, self.epoch = self.epoch, self.epoch + 1
        words = [self._seed & 0xFFFFFFFF, self._seed >> 32, epoch]
        random = np.random.RandomState(words)
        if self._sampler is not None:
            order = np.fromiter(self._sampler, np.int64)
        else:
            order = random.permutation(self._count) if self._shuffle else np.arange(self._count)
        base = mix(mix(np.array([self._seed], np.uint64)) + np.uint64(epoch))
        seeds = mix(mix(base + order.astype(np.uint64)) + np.arange(len(order), dtype=np.uint64))
        size = self._batch_size
        stop = len(order) - len(order) % size if self._drop_last else len(order)
        return [Job(order[at : at + size], seeds[at : at + size]) for at in range(0, stop, size)]
