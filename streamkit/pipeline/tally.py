"""Counts that a dataset shares with its views and its workers."""

import os
import threading
from dataclasses import dataclass

import numpy as np

from streamkit.memory.shared import SharedFile

# Hits and misses of the process that made the tally, then those of its workers.
_COUNTS = 4
_FREEZE_CHECKS, _HEADER = _COUNTS, _COUNTS + 1
_counting = threading.Lock()


@dataclass(frozen=True)
class Stats:
    """How many reads the cache served, and how many had to be decoded."""

    hits: int
    misses: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Tally:
    """Hits, misses, and a flag for each row that was skipped."""

    def __init__(self, rows: int) -> None:
        self._file = SharedFile.carve(_HEADER + rows // 8 + 1)
        self._owner = os.getpid()

    @property
    def stats(self) -> Stats:
        return Stats(*self._file.numbers[:_COUNTS].reshape(2, 2).sum(0).tolist())

    @property
    def skipped(self) -> np.ndarray:
        return self._file.numbers[_HEADER:].view(bool)

    @property
    def freeze_checks(self) -> int:
        """How many times the cached side has been watched for randomness."""
        return int(self._file.numbers[_FREEZE_CHECKS])

    @freeze_checks.setter
    def freeze_checks(self, count: int) -> None:
        self._file.numbers[_FREEZE_CHECKS] = count

    def count(self, hits: int, misses: int) -> None:
        # A file lock lets go of the GIL three times, which costs a thread more than a batch does.
        own = os.getpid() == self._owner
        with _counting if own else self._file.locked():
            self._file.numbers[0 if own else 2] += hits
            self._file.numbers[1 if own else 3] += misses
