"""Zips over 4 GB without ZIP64 records, as macOS writes: offsets keep only their low 32 bits."""

import numpy as np

from streamkit.sources.storage import Storage, damaged_archive
from streamkit.sources.zip import reader as zip_reader

WRAP = 1 << 32
_LONGEST_HEADER = 1 << 18


class Unwrapper:
    """Restores offsets, given the entries in their listed order.

    Members nearly always lie in that order, so each is at the first place after the one before
    that fits. After a gap, or always with `probe`, the place is confirmed by its header's name.
    """

    def __init__(self, storage: Storage, data_end: int, probe: bool) -> None:
        self._storage, self._data_end, self._probe = storage, data_end, probe
        self._end = 0

    def restore(self, offsets: np.ndarray, packed: np.ndarray, names: list[bytes]) -> None:
        for i, (low, length) in enumerate(zip(offsets.tolist(), packed.tolist(), strict=True)):
            at = self._end + (low - self._end) % WRAP
            if self._probe or at - self._end > _LONGEST_HEADER:
                places = [*range(at, self._data_end, WRAP), *range(at % WRAP, at, WRAP)]
                found = (p for p in places if zip_reader.is_header_of(self._storage, p, names[i]))
                if (at := next(found, -1)) < 0:
                    raise damaged_archive(self._storage.location, f"{names[i]!r} is not in it")
            offsets[i], self._end = at, at + length

    def adds_up(self) -> bool:
        """Whether the members end where the list starts, so that no 4 GB were missed."""
        return 0 <= self._data_end - self._end < WRAP
