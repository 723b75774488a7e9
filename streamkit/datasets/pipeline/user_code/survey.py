"""A digest of all that the user's code can read, part by part, to notice when any of it changes.

The parts are a dataset's attributes, and the globals, closures and class attributes that its code
names. Each is pickled into a hash. On the way, transforms and random generators are collected.
"""

import collections
import copy
import functools
import io
import os
import pickle
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from streamkit.datasets.pipeline.user_code.bytecode import read_code
from streamkit.transforms.adapters import is_library_transform
from streamkit.transforms.step import Transform
from streamkit.util import generators
from streamkit.util.objects import is_library_file, is_the_users_class, is_the_users_module

_CALLED_BY_PYTHON = frozenset(("__getitem__", "__len__", "__call__", "__getattr__", "forward"))
_ABSENT = object()
# A write to a mapped array need not change its file's time, so a small one is read all the same.
_MOST_MAPPED_BYTES = 16 << 20
# Putting a transposed array in order takes forty times as long as hashing it, so that is done once.
_SLOW_TO_REORDER = 1 << 20
_reordered: dict[Hashable, bytes] = {}

Namespace: TypeAlias = "dict[str, object] | _Cell | _Members"


class Survey:
    """One look at `roots`, which leaves out the parts whose names are `ignored`.

    Attributes:
        parts: The digest of each part, by a name such as ``"Pets.paths"``.
        transforms: The transform libraries' objects. A digest has only their place in this list.
        generators: The random generators, whose states are in no digest.
        owners: The objects whose attributes are parts.
        read: The names with which the user's code does more than count.
        catches: Whether that code has a ``try``.
        reads_a_clock: Whether it may ask for the time.
    """

    def __init__(self, roots: Mapping[str, object], ignored: Collection[str] = ()) -> None:
        self.parts: dict[str, bytes] = {}
        self.transforms: list[Transform] = []
        self.generators: list[generators.Generator] = []
        self.owners: list[object] = []
        self.read: set[str] = set()
        self.catches = self.reads_a_clock = False
        self._roots = list(roots.values())
        self._ignored = ignored
        self._bound: dict[str, tuple[Namespace, str, object]] = {}
        self._waiting = list(roots.items())
        self._named = set(_CALLED_BY_PYTHON)  # the attributes that the code reads
        self._namespaces: list[tuple[str, dict[str, object] | _Members, set[str]]] = []
        self._met: dict[int, tuple[str, object]] = {}
        self._titles: dict[str, int] = {}
        while self._waiting:
            name, value = self._waiting.pop(0)
            self.parts[name] = self._digest(value)
            if not self._waiting:
                self._add_named_members()
        if not self._named.isdisjoint(("environ", "getenv")):
            variables = sorted(item for item in os.environ.items() if item[0] in self._named)
            self.parts["os.environ"] = self._digest(variables)
        self._met, self._namespaces = {}, []

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_bound": {}}  # which holds views of classes and whole globals

    def differences(self, other: "Survey") -> set[str]:
        """The names of the parts that are not the same in both."""
        return {name for name, _ in self.parts.items() ^ other.parts.items()}

    def is_read(self, part: str) -> bool:
        """Whether the user's code may take something from this part."""
        name = part.rpartition(".")[2]
        return name in self.read or part not in self._bound

    def iterators_read(self) -> list[str]:
        """The parts that reading uses up, such as a ``csv.reader``. A file can be read again."""
        values = self.values_read().items()
        iterators = {part: value for part, value in values if isinstance(value, Iterator)}
        return [part for part, value in iterators.items() if not isinstance(value, io.IOBase)]

    def values_read(self) -> dict[str, object]:
        return {part: value for part, (_, _, value) in self._bound.items() if self.is_read(part)}

    def rebind(self, parts: Collection[str]) -> None:
        """Have the names of these parts stand for the objects that they stood for."""
        for part in self._bound.keys() & parts:
            space, name, value = self._bound[part]
            space[name] = value

    def has_been_rebound(self) -> bool:
        """Whether a name now stands for another object, which takes no time to tell."""
        bound = self._bound.values()
        return any(space.get(name, _ABSENT) is not value for space, name, value in bound)

    def forget(self, parts: Collection[str]) -> None:
        """Have `has_been_rebound` pass over these."""
        self._bound = {part: one for part, one in self._bound.items() if part not in parts}

    def _add(self, title: str, space: Namespace, name: str) -> None:
        if (part := f"{title}.{name}") not in self._ignored:
            self._bound[part] = space, name, space[name]
            self._waiting.append((part, space[name]))

    def _add_named_members(self) -> None:
        for title, space, added in self._namespaces:
            for name in sorted((self._named & space.keys()) - added):
                added.add(name)
                self._add(title, space, name)

    def _digest(self, value: object) -> bytes:
        if isinstance(value, set | frozenset):  # whose order differs between processes
            value = sorted(value, key=repr)
        for may_hold_itself in False, True:
            hasher = _Hasher(self._reduce, may_hold_itself)
            try:
                hasher.dump(value)
                return hasher.digest.digest()
            except (ValueError, RuntimeError):  # it holds itself, or is being changed
                met = self._met.items()  # the objects among which must be hashed again
                self._met = {key: one for key, one in met if not one[0].startswith("object ")}
        return b"%d" % id(value)

    def _reduce(self, value: Any) -> object:
        """What stands for a value that is no number, text or plain container."""
        if id(value) in self._met:
            return _standing_for(self._met[id(value)][0])
        if isinstance(value, np.ndarray | torch.Tensor):
            return _reduce_array(value)
        if (title := self._explore(value)) is not None:
            self._met[id(value)] = title, value
            return _standing_for(title)
        if hasattr(value, "__dict__"):  # it may refer to itself
            self._met[id(value)] = f"object {len(self._met)}", value
        if contents := getattr(type(value), "__streamkit_contents__", None):
            return _standing_for(type(value), contents(value))
        if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            return _standing_for(
                *(getattr(value, one, None) for one in ("__func__", "fget", "func"))
            )
        if isinstance(value, SynchronizedBase):  # such as an epoch that workers share
            return _standing_for(bytes(value.get_obj()))
        if isinstance(value, BaseProxy):  # whose deep copy is what its manager holds
            return _standing_for(copy.deepcopy(value))
        if isinstance(value, types.MethodType):
            return _standing_for(value.__func__, value.__self__)
        try:
            reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # an open file, a lock or a connection
            return _standing_for(type(value), str(getattr(value, "name", "")))
        if isinstance(reduced, str):
            return _standing_for(reduced, getattr(value, "__wrapped__", None))
        return _standing_for(*reduced[:3], *(part and list(part) for part in reduced[3:5]))

    def _explore(self, value: Any) -> str | None:
        """A title for a value that is collected, or has parts of its own. None for any other."""
        if isinstance(value, types.ModuleType):
            if is_the_users_module(value):
                self._namespaces.append((value.__name__, vars(value), set()))
            return value.__name__
        if isinstance(value, type):
            return self._explore_class(value)
        if isinstance(value, types.FunctionType):
            return self._explore_function(value)
        if isinstance(value, generators.KINDS):
            self.generators.append(value)
            return "generator"
        if is_library_transform(value):
            self.transforms.append(value)
            return f"transform {len(self.transforms)}"
        is_owner = isinstance(value, Dataset) or any(value is root for root in self._roots)
        has_own_way = hasattr(type(value), "__streamkit_contents__")
        if is_owner and getattr(value, "__dict__", None) and not has_own_way:
            title = self._title(type(value).__name__)
            self.owners.append(value)
            self._waiting.append((f"{title}'s class", type(value)))
            for name in list(vars(value)):
                self._add(title, vars(value), name)
            return title
        return None

    def _explore_class(self, kind: type) -> str:
        for base in filter(is_the_users_class, kind.__mro__):
            self._namespaces.append((self._title(f"class {base.__name__}"), _Members(base), set()))
        return kind.__qualname__

    def _explore_function(self, function: types.FunctionType) -> str:
        is_installed = is_library_file(function.__code__.co_filename)
        if is_installed and not function.__closure__:
            return f"{function.__module__}.{function.__qualname__}"
        title = self._title(function.__qualname__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add(title, _Cell(cell), name)
        if not is_installed:
            code = read_code(function.__code__)
            defaults = function.__defaults__, function.__kwdefaults__
            self._waiting.append((f"{title}'s code", (code.text, defaults)))
            self._named |= code.names
            self.read |= code.read
            self.catches |= code.catches
            self.reads_a_clock |= code.reads_a_clock
            for name in sorted(code.global_names & function.__globals__.keys()):
                self._add(title, function.__globals__, name)
        return title

    def _title(self, name: str) -> str:
        self._titles[name] = count = self._titles.get(name, 0) + 1
        return name if count == 1 else f"{name} {count}"


class _Hasher(pickle.Pickler):
    """Pickles into a hash, with no copy of an array. Sharing counts only if it `tracks_sharing`."""

    def __init__(self, reduce: Callable[[object], object], tracks_sharing: bool) -> None:
        self.digest = digest = xxhash.xxh3_128()
        sink = types.SimpleNamespace(write=digest.update)
        super().__init__(sink, 5, buffer_callback=lambda buffer: digest.update(buffer.raw()))
        self.fast = not tracks_sharing
        self._reduce = reduce

    def reducer_override(self, value: object) -> Any:
        return NotImplemented if value is tuple else self._reduce(value)


class _Cell:
    """A variable of a closure, as a namespace in which any name finds it."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, name: str) -> object:
        try:
            return self._cell.cell_contents
        except ValueError:  # not assigned yet
            return None

    def __setitem__(self, name: str, value: object) -> None:
        self._cell.cell_contents = value

    def get(self, name: str, default: object) -> object:
        return self[name]


class _Members(collections.ChainMap[str, object]):
    """A class's own attributes, as a namespace in which they can be set."""

    def __init__(self, kind: type) -> None:
        super().__init__(vars(kind))  # type: ignore[arg-type]
        self._kind = kind

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._kind, name, value)


def _standing_for(*values: object) -> tuple[object, ...]:
    return tuple, (values,)


def _reduce_array(array: np.ndarray | torch.Tensor) -> object:
    if isinstance(array, torch.Tensor):
        plain = array.as_subclass(torch.Tensor).detach()
        # A forked worker cannot read its parent's GPU, so nothing that it makes depends on that.
        if plain.is_meta or (plain.is_cuda and not torch.cuda.is_initialized()):
            return _standing_for(tuple(plain.shape))
        flat = plain.cpu().to_dense().contiguous().view(-1)
        flat = flat.as_strided(flat.shape, (1,))
        return _standing_for(str(plain.dtype), tuple(plain.shape), flat.view(torch.uint8).numpy())
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_mapped = isinstance(root, np.memmap) and root.filename and os.path.exists(root.filename)
    if is_mapped and (root.mode == "r" or root.nbytes > _MOST_MAPPED_BYTES):
        # Reading it all would take as long as an epoch.
        where = root.offset, array.ctypes.data - root.ctypes.data, array.strides
        contents: object = str(root.filename), os.stat(root.filename).st_mtime_ns, where
    elif array.dtype.hasobject or array.dtype.kind == "T":
        contents = array.tolist()
    else:
        contents = _digest_of_values(array)
    return _standing_for(str(array.dtype), array.shape, contents)


def _digest_of_values(array: np.ndarray) -> bytes:
    """The same however the values lie in memory, which changes on the way to a spawned worker."""
    if array.flags.c_contiguous or array.nbytes < _SLOW_TO_REORDER:
        return _digest_in_order(array, "C")
    as_it_lies = _digest_in_order(array, "K"), array.shape, array.strides, array.itemsize
    if as_it_lies not in _reordered:
        _reordered[as_it_lies] = _digest_in_order(array, "C")
    return _reordered[as_it_lies]


def _digest_in_order(array: np.ndarray, order: Literal["C", "K"]) -> bytes:
    return xxhash.xxh3_128_digest(np.ravel(np.asarray(array), order).view(np.uint8).data)
