"""Decoded images with their deterministic steps applied, from the cache or made for it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torchvision

from streamkit.datasets.plan import Plan
from streamkit.decode.image import (
    DECODERS,
    ImageOptions,
    decode_deep,
    decode_image,
    decode_square,
    decode_squares,
)
from streamkit.errors import SampleError
from streamkit.memory.cache import Cache, Cap, Spec, open_cache
from streamkit.memory.store import Entry
from streamkit.sources.source import Source

# New entries are stored together, to take the lock less often.
_FLUSH_BYTES = 1 << 20
_TOGETHER, _SMALL = 16, 48 << 10
_SIDE_BITS = 28


class Heads:
    """The head of one plan over one source. Slots are positions in the source."""

    def __init__(
        self, source: Source, options: ImageOptions, plan: Plan, cached: bool, cap: Cap | None
    ) -> None:
        self.source, self.options, self.plan = source, options, plan
        versions = DECODERS, torchvision.__version__
        key = f"image {versions} {source._identity} {options} {plan.key}"
        spec = Spec(key, len(source), source._location, cap)
        self.cache: Cache | None = open_cache(spec) if cached else None
        self._alike = 4  # falls to 0 if decoding files together keeps failing

    def in_place(self, slots: np.ndarray) -> "CachedPixels | None":
        """A whole batch straight from RAM, if it is all there and of one size."""
        if self.cache is None:
            return None
        generation = self.cache.ram.generation
        if (view := self.cache.ram.view(slots)) is None:
            return None
        self.cache.touch(len(slots))
        return CachedPixels(self, slots, generation, *view)

    def each(
        self, slots: list[int], partner: "Heads | None" = None, count: int = 0
    ) -> Iterator[tuple[np.ndarray | Exception, bool]]:
        """For each slot, its planes or what went wrong, and whether the cache had it.

        A `partner` with other steps, and `count` samples, is filled from the same decoding.
        """
        cache = self.cache
        fresh: list[Entry] = []
        size, seconds = 0, 0.0
        on_disk = cache is not None and cache.has_disk()
        if cache:
            cache.touch(len(slots))
        squares: dict[int, np.ndarray] = {}
        for position, slot in enumerate(slots, 1):
            result: np.ndarray | Exception
            if found := cache and cache.get(slot, on_disk):
                result = np.frombuffer(found.parts[0], np.uint8).reshape(_shape(found.tag))
            else:
                start = time.perf_counter()
                try:
                    if position % _TOGETHER == 1:
                        squares = self._squares(slots[position - 1 : position - 1 + _TOGETHER])
                    result = self.make(slot, partner, count, squares.pop(slot, None))
                    fresh.append(_entry(slot, result))
                    size, seconds = size + result.nbytes, seconds + time.perf_counter() - start
                except Exception as error:
                    result = error
            if fresh and (size >= _FLUSH_BYTES or position == len(slots)):
                if cache:
                    cache.put(fresh, seconds / len(fresh))
                fresh, size, seconds = [], 0, 0.0
            yield result, bool(found)

    def make(
        self, slot: int, partner: "Heads | None" = None, count: int = 0, image: Any = None
    ) -> np.ndarray:
        if image is None:
            data, name = self.source._read_at(slot), self.source._describe(slot)
            if self.options.keep_depth:
                return decode_deep(data, name, self.options).view(np.uint8)
            image = (decode_square if self.options.size else decode_image)(data, name, self.options)
        planes = self.plan.run_head(image)
        other = partner.cache if partner and partner.cache is not self.cache else None
        if partner and other and other.wants(slot, planes.nbytes, count):
            other.put([_entry(slot, partner.plan.run_head(image))], seconds=0)
        return planes

    def _squares(self, slots: list[int]) -> dict[int, np.ndarray]:
        """Decode small JPEGs together: each call that lets go of the GIL costs a tenth of one."""
        if not self.options.size or not self._alike or self.source._sizes[slots].max() > _SMALL:
            return {}
        if self.cache:
            slots = [
                s for s, has in zip(slots, self.cache.has(np.array(slots)), strict=True) if not has
            ]
        squares = None
        with contextlib.suppress(SampleError):  # one at a time, the right file gets the blame
            squares = decode_squares([self.source._read_at(s) for s in slots], "", self.options)
        self._alike = self._alike + 1 if squares is not None else self._alike // 2
        return {} if squares is None else dict(zip(slots, squares, strict=True))


class CachedPixels:
    """A batch that is still in the cache. Each slice is copied out when it is asked for."""

    def __init__(
        self,
        heads: Heads,
        slots: np.ndarray,
        generation: int,
        window: np.ndarray,
        rows: np.ndarray,
        tag: int,
    ) -> None:
        self._heads, self._slots, self._generation = heads, slots, generation
        self._window, self._rows = window, rows
        self.shape = (len(slots), *_shape(tag))

    def peek(self) -> list[np.ndarray]:
        """The cache's own memory, read-only. What is made from it counts only if `intact` after."""
        return [self._window[row].reshape(self.shape[1:]) for row in self._rows.tolist()]

    @property
    def intact(self) -> bool:
        cache = self._heads.cache
        return cache is not None and cache.ram.generation == self._generation

    def __getitem__(self, rows: slice) -> np.ndarray:
        copied = self._window[self._rows[rows]]
        if self.intact:
            return copied.reshape(-1, *self.shape[1:])
        # A release got there first, and the copy may be zeros.
        again = []
        for planes, _ in self._heads.each(self._slots[rows].tolist()):
            if isinstance(planes, Exception):
                raise planes
            again.append(planes)
        return np.stack(again)


def _entry(slot: int, planes: np.ndarray) -> Entry:
    channels, height, width = planes.shape
    return Entry(
        slot, [planes.reshape(-1).data], (channels << _SIDE_BITS | height) << _SIDE_BITS | width
    )


def _shape(tag: int) -> tuple[int, int, int]:
    mask = (1 << _SIDE_BITS) - 1
    return tag >> 2 * _SIDE_BITS, tag >> _SIDE_BITS & mask, tag & mask
