"""Finding the user's variables that hold large tensors, arrays and models."""

import collections
import contextlib
import itertools
import mmap
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit.memory import ipython
from streamkit.util.units import format_size

SMALLEST = 8 << 20
# Bounds the time spent on a variable that holds millions of small objects.
_OBJECTS_PER_VARIABLE = 50_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, int, float, type(None))


@dataclass(frozen=True)
class Variable:
    """A variable, and the bytes that can be reached from it."""

    name: str
    kind: str
    ram: int
    gpu: int

    def __str__(self) -> str:
        places = ((self.ram, ""), (self.gpu, " on GPU"))
        sizes = " + ".join(format_size(size) + where for size, where in places if size)
        return f"{self.name} ({self.kind}, {sizes})"


def find_variables(frames: Iterable[types.FrameType] = ()) -> list[Variable]:
    """The large variables of the notebook or script, and of `frames`, largest first."""
    variables = ipython.user_variables()
    for frame in frames:
        if frame.f_locals is not frame.f_globals:
            where = frame.f_code.co_name
            variables.update({f"{name} in {where}()": v for name, v in frame.f_locals.items()})
    found = [Variable(name, type(v).__name__, *measure(v)) for name, v in variables.items()]
    large = [holder for holder in found if holder.ram + holder.gpu >= SMALLEST]
    return sorted(large, key=lambda holder: -holder.ram - holder.gpu)


def measure(value: object) -> tuple[int, int]:
    """Bytes of RAM and of GPU memory in the buffers that `value` refers to."""
    buffers: dict[tuple[bool, int], int] = {}
    seen: dict[int, object] = {}  # holds the objects, so that an id is not reused meanwhile
    queue = collections.deque([value])
    while queue and len(seen) < _OBJECTS_PER_VARIABLE:
        item = queue.popleft()
        if id(item) not in seen and not issubclass(type(item), _OPAQUE):
            seen[id(item)] = item
            with contextlib.suppress(Exception):  # user objects can raise anything
                room = max(0, _OBJECTS_PER_VARIABLE - len(queue))
                queue.extend(itertools.islice(_visit(item, buffers), room))
    on_gpu = sum(size for (gpu, _), size in buffers.items() if gpu)
    return sum(buffers.values()) - on_gpu, on_gpu


def _visit(item: Any, buffers: dict[tuple[bool, int], int]) -> Iterable[object]:
    """Record the buffer that `item` owns, if any, and give the objects that it refers to."""
    torch, pillow, kind = sys.modules.get("torch"), sys.modules.get("PIL.Image"), type(item)
    if torch is not None and issubclass(kind, torch.Tensor):
        if not item.is_meta:
            storage = item.untyped_storage()
            buffers[not item.is_cpu, storage.data_ptr()] = storage.nbytes()
        return [item.grad] if item.is_leaf else []
    if issubclass(kind, np.ndarray):
        if isinstance(item.base, np.ndarray):
            return [item.base]
        if isinstance(item.base, mmap.mmap):  # a view of a file
            return []
        buffers[False, item.ctypes.data] = item.nbytes
        return item.flat if item.dtype == object else []
    if issubclass(kind, (bytes, bytearray, str)):
        buffers[False, id(item)] = len(item)
    elif pillow is not None and issubclass(kind, pillow.Image):
        buffers[False, id(item)] = item.width * item.height * len(item.getbands())
    elif issubclass(kind, dict):
        return dict.values(item)
    elif issubclass(kind, (list, tuple, set, frozenset, collections.deque)):
        return item
    elif kind.__module__.startswith("pandas") and hasattr(item, "memory_usage"):
        buffers[False, id(item)] = int(np.sum(item.memory_usage()))
    elif not kind.__module__.startswith(("streamkit", "IPython", "ipykernel", "ipywidgets")):
        return object.__getattribute__(item, "__dict__").values()
    return []
