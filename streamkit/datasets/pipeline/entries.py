"""Samples as cache entries, and whether to pack those.

An 8-bit image is stored as its bare pixels, so that a batch can be read where it lies. Its tag
says its shape, and the rest of its sample follows as a pickle. Anything else is all pickle,
and so is an entry that is packed.
"""

import math
import time
from typing import NamedTuple, cast, get_args

import numpy as np

from streamkit.decode.pixels import Form, Pixels, Reduction, restored
from streamkit.memory.cache import codec
from streamkit.memory.cache.cache import Cache
from streamkit.memory.cache.packing import Lossy, Recipe
from streamkit.memory.cache.store import Entry
from streamkit.transforms.sample import Frame, ImageInfo, Roles, Sample

# A packed entry is kept only if it has less than this share of the size.
_WORTH_PACKING = 0.8

# Part of every cache's key. Raise it when the layout changes, or a pickled class moves.
VERSION = 6

_PICKLE = 0
_FORMS = get_args(Form)
_SIDE_BITS = 27


class Extras(NamedTuple):
    """What follows an entry's pixels."""

    frame: Frame | None
    reduction: Reduction | None
    info: ImageInfo | None


NO_EXTRAS = Extras(None, None, None)


class PixelLayout(NamedTuple):
    """How an entry's pixels lie, and what they stand for."""

    form: Form
    planar: bool
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, tag: int) -> "PixelLayout | None":
        if tag == _PICKLE:
            return None
        tag, width = divmod(tag, 1 << _SIDE_BITS)
        tag, height = divmod(tag, 1 << _SIDE_BITS)
        return cls(_FORMS[tag >> 4], bool(tag & 8), tag & 7, height, width)

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    def planes(self, flat: np.ndarray) -> np.ndarray:
        """A channels-first view of the last axis of `flat`."""
        if self.planar:
            return flat.reshape(*flat.shape[:-1], self.channels, self.height, self.width)
        shaped = flat.reshape(*flat.shape[:-1], self.height, self.width, self.channels)
        return shaped.swapaxes(-1, -2).swapaxes(-2, -3)

    def pixels(self, data: np.ndarray, reduction: Reduction | None) -> Pixels:
        """A view of the image with which `data` starts."""
        if self.planar:
            planes = data[: self.size].reshape(self.channels, self.height, self.width)
            array = planes.transpose(1, 2, 0)
        else:
            array = data[: self.size].reshape(self.height, self.width, self.channels)
        return Pixels(array, self.form, reduction)


def encode(slot: int, sample: Sample, planar: bool) -> Entry:
    """An entry that shares the sample's memory. An image is left in `sample` as it is stored."""
    pixels = Pixels.of(sample.value, planar) if sample.lone else None
    if pixels is None:
        stored = restored(sample.value), dict(sample.roles), sample.lone, sample.frame, None
        return Entry(slot, codec.frame(codec.encode(stored)), _PICKLE)
    height, width, channels = pixels.array.shape
    array = pixels.planar() if planar else pixels.interleaved()
    sample.value = Pixels(
        array.transpose(1, 2, 0) if planar else array, pixels.form, pixels.reduction
    )
    rest = []
    if sample.frame or pixels.reduction or sample.info:
        # As plain tuples, which unpickle several times as fast.
        extras = [part and tuple(part) for part in (sample.frame, pixels.reduction)]
        rest = codec.frame(codec.encode([*extras, sample.info]))
    return Entry(
        slot, [array.data.cast("B"), *rest], _tag(pixels.form, planar, channels, height, width)
    )


def packed(slot: int, sample: Sample, with_loss: bool, half_will_do: bool) -> Entry:
    """A smaller entry for a sample that `encode` has had. Only a lone RGB image loses anything."""
    value = sample.value
    if not (sample.lone and isinstance(value, Pixels)):
        value = restored(value)
    elif with_loss and Lossy.takes(value.array):
        lossy = Lossy(value.interleaved(), half_will_do)
        value = Pixels(cast(np.ndarray, lossy), value.form, value.reduction)
    elif value.is_planar:
        value = _Planar(value)
    stored = value, dict(sample.roles), sample.lone, sample.frame, sample.info
    return Entry(slot, codec.frame(codec.encode(stored, pack=True)), _PICKLE)


class _Planar(NamedTuple):
    """Stands for `Pixels` in a pickle, so that they come back with each channel together."""

    pixels: Pixels

    def __reduce__(self) -> Recipe:
        return Pixels.from_planes, (self.pixels.planes, self.pixels.form, self.pixels.reduction)


def _tag(form: Form, planar: bool, channels: int, height: int, width: int) -> int:
    """The inverse of `PixelLayout.of`."""
    kind = _FORMS.index(form) << 4 | planar << 3 | channels
    return (kind << _SIDE_BITS | height) << _SIDE_BITS | width


def decode(entry: Entry, roles: Roles) -> Sample:
    """The inverse of `encode`. The sample uses the entry's memory."""
    if (layout := PixelLayout.of(entry.tag)) is None:
        value, own_roles, lone, frame, info = codec.decode(codec.unframe(entry.parts))
        sample = Sample(value, own_roles, lone, frame)
        sample.info = info
        return sample
    data = np.frombuffer(entry.parts[0], np.uint8)
    return from_pixels(data, layout, extras_from(data[layout.size :]), roles)


def from_pixels(data: np.ndarray, layout: PixelLayout, extras: Extras, roles: Roles) -> Sample:
    sample = Sample(layout.pixels(data, extras.reduction), roles, lone=True, frame=extras.frame)
    sample.info = extras.info
    return sample


def extras_from(data: np.ndarray) -> Extras:
    if not len(data):
        return NO_EXTRAS
    frame, reduction, info = codec.decode(codec.unframe([data.copy().data]))
    return Extras(frame and Frame(*frame), reduction and Reduction(*reduction), info)


def cut(head: bytearray, length: int, tag: int) -> list[int]:
    """The pieces in which to read a large entry, so that its arrays can be freed one by one."""
    return codec.cut(head, length) if tag == _PICKLE else [length]


def joined(entry: Entry) -> Entry:
    """The entry in one piece of memory of its own, as a cache would give it back."""
    return entry._replace(parts=[memoryview(bytearray().join(entry.parts))])


class Packer:
    """Packs entries if they would not all fit as they are, and later epochs gain by it."""

    def __init__(self, cache: Cache, with_loss: bool) -> None:
        self._cache = cache
        self._with_loss = with_loss
        self._count = self._bytes = 0  # of new entries, before any packing
        self._seconds = 0.0  # that those took to make
        self._tried = self._tried_packed = 0  # bytes
        self._unpacking = math.inf  # the seconds for each byte that it gives, at best

    def smaller(self, entry: Entry, sample: Sample, seconds: float) -> Entry:
        """What to store for `sample`, which took `seconds` to make and was encoded as `entry`."""
        self._count += 1
        self._bytes += entry.size
        self._seconds += seconds
        size = self._bytes / self._count
        fitting = self._cache.capacity / (size * self._cache.samples)
        is_trial = self._count.bit_count() == 1  # so ever more rarely
        if fitting >= 1 or self._cache.is_full:
            return entry
        if self._tried and not is_trial and not self._gains(size, fitting):
            return entry
        small = packed(entry.slot, sample, self._with_loss, half_will_do=fitting >= 0.5)
        if is_trial or not self._tried:
            self._unpacking = min(self._unpacking, _seconds_to_unpack(small) / entry.size)
            self._tried_packed += small.size
            self._tried += entry.size
        is_worth_it = small.size < _WORTH_PACKING * entry.size and self._gains(size, fitting)
        return small if is_worth_it else entry

    def _gains(self, size: float, fitting: float) -> bool:
        """Whether packed entries save more time than the share of plain ones that is `fitting`."""
        share, read = self._tried_packed / self._tried, self._cache.disk.reads.seconds_for
        making = self._seconds / self._count
        saved_if_packed = making - read(int(size * share)) - size * self._unpacking
        return min(1, fitting / share) * saved_if_packed > fitting * (making - read(int(size)))


def _seconds_to_unpack(entry: Entry) -> float:
    entry, start = joined(entry), time.perf_counter()
    decode(entry, {})
    return time.perf_counter() - start
