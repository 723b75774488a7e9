"""Counts that a dataset shares with its views and its workers."""

from dataclasses import dataclass

import numpy as np

from streamkit.memory.shared import SharedFile

_HITS, _MISSES, _HEADER = range(3)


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
        self._file = SharedFile.create(_HEADER + rows // 8 + 1)

    @property
    def stats(self) -> Stats:
        return Stats(*self._file.numbers[:_HEADER].tolist())

    @property
    def skipped(self) -> np.ndarray:
        return self._file.numbers[_HEADER:].view(bool)

    def count(self, hits: int, misses: int) -> None:
        with self._file.locked():
            self._file.numbers[_HITS] += hits
            self._file.numbers[_MISSES] += misses
