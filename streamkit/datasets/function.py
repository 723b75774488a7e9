"""A cache around a function, for datasets whose samples cannot be cached whole."""

import functools
import hashlib
import os
import pickle
import time
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast

import cloudpickle
import numpy as np
from PIL import Image

from streamkit.datasets.pipeline import entries
from streamkit.datasets.pipeline.sample_loader import Stats, Tally
from streamkit.datasets.pipeline.user_code.watch import Watch
from streamkit.memory.budget import registry
from streamkit.memory.budget.shared import SharedFile
from streamkit.memory.cache.cache import Cache, CacheSpec, open_cache
from streamkit.memory.cache.store import Entry
from streamkit.sources.folders import stamp_of
from streamkit.transforms.sample import Sample

_WORDS = 2  # of a key

P = ParamSpec("P")
R = TypeVar("R")

# Further results are not kept.
_MOST_RESULTS = 1 << 19


class _Numbering:
    """A shared list of up to `most` keys that only grows. Each process has its own index of it."""

    KEY_SIZE = 8 * _WORDS

    def __init__(self, most: int) -> None:
        self._file = SharedFile.carve(1 + _WORDS * most)
        self._most = most
        self._numbers: dict[bytes, int] = {}

    def __len__(self) -> int:
        return int(self._file.numbers[0])

    def find(self, key: bytes) -> int | None:
        if key not in self._numbers:
            for number in range(len(self._numbers), len(self)):
                self._numbers[self._place(number).tobytes()] = number
        return self._numbers.get(key)

    def add(self, key: bytes) -> int | None:
        """The key's number, which may be new. None if there is no room for another."""
        with self._file.locked():
            if self.find(key) is None and len(self) < self._most:
                self._place(len(self))[:] = np.frombuffer(key, np.int64)
                self._file.numbers[0] += 1
        return self.find(key)

    def _place(self, number: int) -> np.ndarray:
        return self._file.numbers[1 + _WORDS * number :][:_WORDS]


def cached(function: Callable[P, R]) -> "CachedFunction[P, R]":
    """Keep a function's results under the memory budget, for all workers, datasets and folds.

    Arguments are text, paths, numbers and tuples of those. One that names a file counts with its
    size and time of change. Results are copies, and a call that draws random numbers is not kept.

    Example::

        @sk.cached
        def read(path):
            return cv2.resize(cv2.imread(path), (256, 256))
    """
    if not callable(function):
        raise TypeError(f"sk.cached takes a function, not {function!r}. Write @sk.cached.")
    return CachedFunction(function)


class CachedFunction(Generic[P, R]):
    """What `cached` gives."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._numbering = _Numbering(_MOST_RESULTS)
        self._tally = Tally(0)
        spec = CacheSpec(os.urandom(16).hex(), _MOST_RESULTS, self._name, lasting=False)
        self._cache = open_cache(spec)
        self._cache.samples = 0
        self._watch: Watch | None = None  # until the first call, when its globals all exist
        self._digest, self._process = "", 0
        self._row = _PanelRow(self._name, self._cache, self._numbering, self._tally)
        registry.datasets.add(self._row)

    @property
    def stats(self) -> Stats:
        """Its ``hits``, ``misses`` and ``hit_rate``, in all workers. Example: ``read.stats``."""
        return self._tally.stats

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = self._described((args, tuple(sorted(kwargs.items()))))
        watch, cache = self._current_watch(), self._cache
        cache.touch(1)
        slot = None if watch.obstacle else self._numbering.find(self._key(arguments))
        entry = None if slot is None else cache.get(slot, cache.has_disk(), entries.cut)
        self._tally.count(entry is not None, entry is None)
        if entry is not None:
            return _result_in(entry)
        start = time.perf_counter()
        result, obstacle = watch.make(lambda: self._function(*args, **kwargs))
        self._digest = watch.digest  # without what the call has shown itself to change
        if obstacle or (slot := self._numbering.add(self._key(arguments))) is None:
            return cast(R, result)
        entry = self._as_entry(slot, result)
        cache.samples = len(self._numbering)
        cache.put([entry], time.perf_counter() - start)
        return _result_in(entry)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __streamkit_contents__(self) -> object:
        return self._function

    def __reduce__(self) -> tuple[object, ...]:
        # By value, for the function's own name now stands for this object.
        state = {**vars(self), "_watch": None}
        return _rebuilt, (cloudpickle.dumps(state),)

    def __repr__(self) -> str:
        return f"<cached {self._name}: {len(self._numbering):,} results>"

    def _current_watch(self) -> Watch:
        watch = self._watch
        if watch is not None and watch.obstacle:
            return watch
        is_new_process = self._process != os.getpid()
        if watch is None or watch.has_changed(is_new_process or watch.can_afford_a_survey):
            volatile = watch.volatile if watch else set()
            self._watch = watch = Watch({self._name: self._function}, False, volatile)
            self._digest = watch.digest
        self._process = os.getpid()
        return watch

    def _key(self, arguments: object) -> bytes:
        text = ascii((self._digest, arguments))
        return hashlib.blake2b(text.encode(), digest_size=_Numbering.KEY_SIZE).digest()

    def _described(self, value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(self._described, value))
        if isinstance(value, str | os.PathLike):
            return isinstance(value, str), str(os.fspath(value)), _state_of_file(value)
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | bytes):
            return value
        raise TypeError(
            f"{self._name} is cached by its arguments, which must be text, paths, numbers or "
            f"tuples of those, not a {type(value).__name__}. Pass it the file's path. In a class, "
            "leave out self and put @staticmethod above @sk.cached."
        )

    def _as_entry(self, slot: int, result: object) -> Entry:
        """The result as bytes that share no memory with it."""
        sample = Sample(result, {}, lone=True)
        if isinstance(result, Image.Image):
            sample.info = result.info
        try:
            entry = entries.encode(slot, sample, planar=False)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"What {self._name} gives cannot be cached: {error}.") from error
        return entries.joined(entry)


def _result_in(entry: Entry) -> Any:
    sample = entries.decode(entry, {})
    result = sample.whole()
    if sample.info and isinstance(result, Image.Image):
        result.info = dict(sample.info)
    return result


def _state_of_file(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino, stamp_of(status)


def _rebuilt(state: bytes) -> CachedFunction[..., object]:
    function: CachedFunction[..., object] = object.__new__(CachedFunction)
    vars(function).update(pickle.loads(state))
    return function


@dataclass(eq=False)
class _PanelRow:
    """A cached function, as the panel sees a dataset."""

    name: str
    cache: Cache
    numbering: _Numbering
    tally: Tally

    @property
    def family(self) -> int:
        return id(self.cache)

    def __len__(self) -> int:
        return len(self.numbering)

    def report(self) -> registry.CacheReport:
        stats, count = self.tally.stats, len(self)
        share = float(self.cache.ram.has(slice(count)).mean()) if count else 0.0
        hit_rate = stats.hit_rate if stats.hits + stats.misses else None
        cache = self.cache
        return registry.CacheReport(
            f"{self.name}()", count, share, hit_rate, cache.held, weakref.ref(cache)
        )
