"""A cache around a function, for datasets whose samples cannot be cached whole."""

import contextlib
import functools
import hashlib
import itertools
import os
import pickle
import stat
import time
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast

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
from streamkit.util.concurrency.interrupts import exposed

_WORDS = 2  # of a key

P = ParamSpec("P")
R = TypeVar("R")

# Further results are not kept.
_MOST_RESULTS = 1 << 19
# A folder is listed on every call, so only up to so many entries. Where another argument names
# one of them, it is likely to hold the whole dataset and not one sample.
_MOST_LISTED, _MOST_LISTED_AROUND_A_NAME = 1000, 16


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
    size and time of change, as do the files of a small folder, and `name` in ``f(folder, name)``.
    Results are copies, and a call that draws random numbers is not kept.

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
        self._too_large: set[object] = set()  # folders, each with its state and limit
        self._row = _PanelRow(self._name, self._cache, self._numbering, self._tally)
        registry.datasets.add(self._row)

    @property
    def stats(self) -> Stats:
        """Its ``hits``, ``misses`` and ``hit_rate``, in all workers. Example: ``read.stats``."""
        return self._tally.stats

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        texts: list[str] = []
        named = sorted(kwargs)
        values = self._described((*args, *map(kwargs.get, named)), texts)
        arguments = values, named, list(self._states_of_files(texts))
        watch, cache = self._current_watch(), self._cache
        cache.touch(1)
        slot = None if watch.obstacle else self._numbering.find(self._key(arguments))
        entry = None if slot is None else cache.get(slot, cache.has_disk(), entries.cut)
        self._tally.count(entry is not None, entry is None)
        if entry is not None:
            return _result_in(entry)
        start = time.perf_counter()
        result, obstacle = watch.make(lambda: self._run(*args, **kwargs))
        self._digest = watch.digest  # without what the call has shown itself to change
        if obstacle or (slot := self._numbering.add(self._key(arguments))) is None:
            return cast(R, result)
        entry = self._as_entry(slot, result)
        cache.samples = len(self._numbering)
        cache.put([entry], time.perf_counter() - start)
        return _result_in(entry)

    def _run(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with exposed():
            return self._function(*args, **kwargs)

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

    def _described(self, value: object, texts: list[str]) -> object:
        """The value as plain data. Whatever in it may be a path is added to `texts`."""
        if isinstance(value, tuple):
            return tuple(self._described(one, texts) for one in value)
        if isinstance(value, str | os.PathLike):
            texts.append(str(os.fspath(value)))
            return isinstance(value, str), texts[-1]
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | bytes):
            return value
        raise TypeError(
            f"{self._name} is cached by its arguments, which must be text, paths, numbers or "
            f"tuples of those, not a {type(value).__name__}. Pass it the file's path. In a class, "
            "leave out self and put @staticmethod above @sk.cached."
        )

    def _states_of_files(self, texts: list[str]) -> Iterator[object]:
        """The state of each file or folder that the texts name, alone or joined to a folder."""
        states = {text: _state_of(text) for text in texts}
        limits = {text: _MOST_LISTED for text, state in states.items() if state.is_folder}
        for text in [one for one in texts if one.strip("./")]:
            for folder in [one for one in limits if one != text]:
                path = os.path.join(folder, text)
                states[path] = state = _state_of(path)
                if state.marks and _lies_in(path, folder):
                    limits[folder] = _MOST_LISTED_AROUND_A_NAME
                if state.is_folder:
                    limits.setdefault(path, _MOST_LISTED)
        yield from (state.marks for state in states.values())
        for folder, most in limits.items():
            if (known := (states[folder], most)) in self._too_large:
                continue
            if len(paths := list(itertools.islice(_paths_in(folder), most + 1))) > most:
                self._too_large.add(known)
            else:
                yield hash(tuple(_state_of(path) for path in sorted(paths)))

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


class _State(NamedTuple):
    marks: tuple[int, ...] = ()  # none if nothing is at the path
    is_folder: bool = False


def _state_of(path: str) -> _State:
    try:
        status = os.stat(path)
    except NotADirectoryError:  # it leads into an archive
        return _state_of(os.path.dirname(path))
    except (OSError, ValueError):
        return _State()
    return _State((status.st_dev, status.st_ino, stamp_of(status)), stat.S_ISDIR(status.st_mode))


def _lies_in(path: str, folder: str) -> bool:
    return os.path.abspath(path).startswith(os.path.join(os.path.abspath(folder), ""))


def _paths_in(folder: str) -> Iterator[str]:
    """All that lies below a folder. Unlike `os.walk`, it lists no more than is taken."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            yield entry.path
            if entry.is_dir():
                yield from _paths_in(entry.path)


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
