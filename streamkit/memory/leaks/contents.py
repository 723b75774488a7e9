"""What one object holds directly, and the buffers that many arrays and tensors may share.

Only the garbage collector and methods written in C are asked, so no property, ``__repr__`` or
``__sizeof__`` of the user's can run.
"""

import bisect
import contextlib
import gc
import mmap
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Owner = TypeVar("Owner")

# From this size a buffer is known by its address, so that NumPy's and torch's views of it agree.
LARGE = 64 << 10

# What each takes beside its data, with the allocator's own share.
_ARRAY_BYTES, _TENSOR_BYTES, _MODULE_BYTES, _COLLECTOR_BYTES = 150, 450, 2500, 16
# These belong to the program or the kernel, and would stay if a variable were deleted.
_SHARED = type, types.ModuleType, types.CodeType, types.BuiltinFunctionType, bool, type(None)
_KERNEL = {"IPython", "ipykernel", "ipywidgets", "traitlets", "logging", "asyncio", "threading"}
_MOST_NAMED = 32


class Buffer(NamedTuple):
    """`sharers` is about how many arrays or tensors look at it."""

    address: int
    size: int
    on_gpu: bool = False
    sharers: int = 1


def of_array(array: np.ndarray) -> tuple[Buffer | None, object]:
    """Its buffer, or else the object that owns its memory. A file's pages count as neither."""
    root: Any = array
    while issubclass(type(base := np.ndarray.base.__get__(root)), np.ndarray):
        root = base
    base = base.obj if type(base) is memoryview else base
    if type(base) is mmap.mmap:
        return None, None
    if issubclass(type(base), bytes | bytearray) or is_tensor(type(base)):
        return None, base
    size = np.ndarray.nbytes.__get__(root)
    address = np.asarray(root).ctypes.data if size >= LARGE else id(root)
    sharers = 1 if root is array else max(1, sys.getrefcount(root) - 2)
    return Buffer(address, size, False, sharers), None


def of_tensor(tensor: Any) -> list[Buffer]:
    """Call this within `no_overrides`."""
    torch = sys.modules["torch"]
    plain = torch.Tensor
    layout = plain.layout.__get__(tensor)
    if layout is torch.sparse_coo and hasattr(plain, "_values"):  # the public one may copy
        return [*of_tensor(plain._indices(tensor)), *of_tensor(plain._values(tensor))]  # noqa: SLF001
    if layout is not torch.strided:
        parts = [plain.values]
        if layout in (torch.sparse_csr, torch.sparse_bsr):
            parts += [plain.crow_indices, plain.col_indices]
        elif layout in (torch.sparse_csc, torch.sparse_bsc):
            parts += [plain.ccol_indices, plain.row_indices]
        return [buffer for part in parts for buffer in of_tensor(part(tensor))]
    storage = plain.untyped_storage(tensor)
    if (device := storage.device.type) == "meta":
        return []
    users = 1
    with contextlib.suppress(AttributeError):
        # Torch counts a storage's users, and tells only in private. One is `storage` itself.
        users = torch._C._storage_Use_Count(storage._cdata) - 1  # noqa: SLF001
        users -= plain._base.__get__(tensor) is not None  # noqa: SLF001
    return [Buffer(storage.data_ptr(), storage.nbytes(), device != "cpu", max(1, users))]


def of_arrow(column: Any) -> list[Buffer]:
    """Those that can be written to: the rest lie in a mapped file."""
    chunks = getattr(column, "chunks", [column])
    dictionaries = [chunk.dictionary for chunk in chunks if hasattr(chunk, "dictionary")]
    parts = [part for array in (*chunks, *dictionaries) for part in array.buffers()]
    return [Buffer(part.address, part.size) for part in parts if part and part.is_mutable]


def is_tensor(kind: type) -> bool:
    return is_subclass(kind, "torch", "Tensor")


def is_subclass(kind: type, module: str, name: str) -> bool:
    """Of a class whose module may not have been imported."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and type.__subclasscheck__(base, kind)


def no_overrides() -> contextlib.AbstractContextManager[object]:
    """A context in which no ``__torch_function__`` runs. Torch documents no other way."""
    return getattr(sys.modules.get("torch._C"), "DisableTorchFunction", contextlib.nullcontext)()


class Claims(Generic[Owner]):
    """Who was first to reach each buffer."""

    def __init__(self) -> None:
        self._owners: dict[tuple[bool, int], Owner] = {}
        self._large: list[tuple[bool, int, int]] = []  # in order: on the GPU, start, end

    def claim(self, buffer: Buffer, claimant: Owner) -> Owner | None:
        """None if `claimant` is the first. Otherwise, who was."""
        key = buffer.on_gpu, buffer.address
        if key in self._owners:
            return self._owners[key]
        if buffer.size >= LARGE:
            end = buffer.address + buffer.size
            at = bisect.bisect(self._large, (*key, end))
            for on_gpu, start, stop in self._large[max(0, at - 1) : at]:
                if on_gpu == buffer.on_gpu and end <= stop:
                    return self._owners[on_gpu, start]
            self._large.insert(at, (*key, end))
        self._owners[key] = claimant
        return None


class Contents(NamedTuple):
    """`graph` is the autograd node that a tensor keeps."""

    size: int = 0
    children: Sequence[object] = ()
    buffers: Sequence[Buffer] = ()
    graph: object = None


Reader = Callable[[Any], Contents]
NOTHING = Contents()


def reader_for(kind: type) -> Reader | None:
    """None for what no variable holds."""
    package = _package_of(kind)
    if issubclass(kind, _SHARED) or package in _KERNEL:
        return None
    if issubclass(kind, np.ndarray):
        return _array
    if is_tensor(kind):
        return _tensor
    if is_subclass(kind, "torch.nn", "Module"):
        return _module
    if kind is types.FunctionType:
        return lambda function: Contents(0, list(function.__closure__ or ()))
    if package == "pyarrow":
        return _arrow
    if kind.__name__ in ("ImagingCore", "RendererAgg") and not kind.__dictoffset__:
        return _picture
    return _plain_reader(kind)


def named_parts(value: object) -> dict[str, tuple[object, object]]:
    """The few items or public attributes of a value: each one's key and value, by its spelling."""
    kind = type(value)
    if (items := mapping_of(value)) is None or dict.__len__(items) > _MOST_NAMED:
        return {}
    pairs = [(key, part) for key, part in dict.items(items) if type(key) in (str, int)]
    if issubclass(kind, dict):
        return {f"[{_spelled(key)}]": (key, part) for key, part in pairs}
    return {f".{key}": (key, part) for key, part in pairs if not str(key).startswith("_")}


def mapping_of(value: object) -> dict[Any, Any] | None:
    """Where a dict or an ordinary object keeps its parts. None for what is best seen whole."""
    kind = type(value)
    if issubclass(kind, dict):
        return value  # type: ignore[return-value]
    is_whole = is_tensor(kind) or any(is_subclass(kind, *where) for where in _WHOLE)
    return None if is_whole or _package_of(kind) in _WHOLE_PACKAGES else _attributes(value)


_WHOLE = ("torch.nn", "Module"), ("torch.optim", "Optimizer")
_WHOLE_PACKAGES = {"builtins", "matplotlib", "numpy", "pandas", "PIL", "streamkit"}


def _attributes(value: object) -> dict[str, object] | None:
    getter: Any = None
    for kind in type(value).__mro__:
        if (getter := vars(kind).get("__dict__")) is not None:
            break
    is_plain = type(getter) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return getter.__get__(value) if is_plain else None


def _package_of(kind: type) -> str:
    module = type.__dict__["__module__"].__get__(kind)
    return module.partition(".")[0] if type(module) is str else ""


def _spelled(key: object) -> str:
    return f'"{key}"' if type(key) is str and key.isprintable() and '"' not in key else repr(key)


def _plain_reader(kind: type) -> Reader:
    sizers = (vars(base).get("__sizeof__") for base in kind.__mro__)
    size_of = next(one for one in sizers if type(one) is types.MethodDescriptorType)

    def read(value: Any) -> Contents:
        if kind is dict and "__builtins__" in value:  # a module's globals
            return NOTHING
        # A long list is not copied: RAM may be short.
        children = value if kind is list or kind is tuple else gc.get_referents(value)
        size = size_of(value) + (_COLLECTOR_BYTES if children else 0)
        return Contents(size + -size % 16, children)

    return read


def _array(array: np.ndarray) -> Contents:
    buffer, owner = of_array(array)
    children: list[object] = [] if owner is None else [owner]
    if np.ndarray.dtype.__get__(array).kind == "O":
        children = np.asarray(array).ravel("K").tolist()
    if type(array) is not np.ndarray:
        children += gc.get_referents(array)
    return Contents(_ARRAY_BYTES, children, [buffer] if buffer else ())


def _tensor(tensor: Any) -> Contents:
    plain = sys.modules["torch"].Tensor
    graph = plain.grad_fn.__get__(tensor)
    gradient = plain.grad.__get__(tensor) if graph is None else None
    children = [] if gradient is None else [gradient]
    return Contents(_TENSOR_BYTES, children, of_tensor(tensor), graph)


def _module(module: object) -> Contents:
    """Without its dozen empty dicts of hooks, so that a large model need not be sampled."""
    values: list[Any] = list((_attributes(module) or {}).values())
    kept = [one for one in values if not issubclass(type(one), dict) or dict.__len__(one)]
    return Contents(_MODULE_BYTES, kept)


def _arrow(value: Any) -> Contents:
    kind = type(value)
    if is_subclass(kind, "pyarrow", "Table") or is_subclass(kind, "pyarrow", "RecordBatch"):
        return Contents(0, list(value.columns))
    if is_subclass(kind, "pyarrow", "Array") or is_subclass(kind, "pyarrow", "ChunkedArray"):
        return Contents(0, (), of_arrow(value))
    return NOTHING


def _picture(core: Any) -> Contents:
    """Pillow's pixels, or matplotlib's."""
    if type(core).__name__ == "RendererAgg":
        return Contents(memoryview(core).nbytes)
    depth = 1 if core.mode in ("1", "L", "P") else 2 if core.mode.startswith("I;16") else 4
    return Contents(core.size[0] * core.size[1] * depth)
