"""Weighing, copying and comparing the values in a sample."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.decode.pixels import Pixels, restored
from streamkit.decode.roles import Role, role_by_type
from streamkit.transforms.sample import Sample
from streamkit.util.nesting import leaves, replaced

# A crop is copied out of an image that is this many bytes larger, rather than keep it alive.
_WORTH_FREEING = 4 << 20
_EXACT = int, str, bytes, PurePath, np.dtype, torch.dtype


def size_of(value: object) -> int:
    """The bytes of a value's arrays, images and strings, quick enough to ask of every sample."""
    if isinstance(value, Pixels):
        return value.array.nbytes
    if type(value) is dict:  # a wide table's row has hundreds of numbers, which weigh nothing
        value = [one for one in value.values() if type(one) not in (int, float)]
    return sum(_size_of_leaf(leaf) for _, leaf in leaves(value))


def free_what_was_cropped(sample: Sample) -> None:
    pixels = sample.value
    if not isinstance(pixels, Pixels) or not isinstance(whole := pixels.array.base, np.ndarray):
        return
    if whole.nbytes > 2 * pixels.array.nbytes + _WORTH_FREEING:
        sample.value = pixels.copy()


def _size_of_leaf(leaf: object) -> int:
    if isinstance(leaf, np.ndarray):
        return leaf.nbytes
    if isinstance(leaf, Pixels):
        return leaf.array.nbytes
    if isinstance(leaf, torch.Tensor):
        return _size_of_tensor(leaf)
    if isinstance(leaf, Image.Image):
        return 4 * leaf.width * leaf.height
    return len(leaf) if isinstance(leaf, bytes | str) else 0


def _size_of_tensor(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return tensor.indices().nbytes + tensor.values().nbytes
    dense = tensor if tensor.layout is torch.strided else tensor.values()
    return dense.numel() * dense.element_size()


def detached(sample: object, everything: bool) -> object:
    """A sample whose arrays are all writable. With `everything`, it shares nothing with this."""
    if not everything:
        for path, value in list(leaves(sample)):
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                sample = replaced(sample, path, value.copy())
        return sample
    # A deep copy of a tensor would take along all of the storage that it is a view of.
    copies = {
        id(value): _cloned(value) if isinstance(value, torch.Tensor) else value.copy()
        for _, value in leaves(sample)
        if isinstance(value, torch.Tensor | Image.Image)
    }
    return copy.deepcopy(sample, copies)


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy. NumPy makes that of a picture, for on busy cores torch would wait for its threads."""
    is_picture = role_by_type(tensor) in (Role.IMAGE, Role.MASK) and tensor.is_cpu
    if not is_picture or tensor.is_floating_point() or vars(tensor):
        return tensor.clone()
    return torch.from_numpy(np.array(tensor.numpy())).as_subclass(type(tensor))


def are_equal(first: Any, second: Any, tolerance: float = 0) -> bool:
    """Whether two samples have the same types and values. Other objects count as equal."""
    if first is second:
        return True
    if isinstance(first, _EXACT):
        return type(first) is type(second) and bool(first == second)
    if isinstance(first, tuple | list) and type(first) is type(second):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(are_equal(*pair, tolerance) for pair in pairs)
    first, second = restored(first), restored(second)
    if isinstance(first, Image.Image) and isinstance(second, Image.Image):
        is_alike = (first.mode, first.size) == (second.mode, second.size)
        return is_alike and first.tobytes() == second.tobytes()
    if type(first) is not type(second):
        return False
    if isinstance(first, type):  # by name, since a class may have been pickled by value
        return first.__qualname__ == second.__qualname__
    if isinstance(first, Mapping):
        return list(first) == list(second) and are_equal(
            [*first.values()], [*second.values()], tolerance
        )
    if dataclasses.is_dataclass(first) and hasattr(first, "__dict__"):
        return are_equal(vars(first), vars(second), tolerance)
    if isinstance(first, torch.Tensor):
        is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        return is_alike and (first.is_meta or are_equal(_values(first), _values(second), tolerance))
    if isinstance(first, np.ndarray | np.generic | float):
        return _have_equal_values(np.asarray(first), np.asarray(second), tolerance)
    return True


def _values(tensor: torch.Tensor) -> np.ndarray:
    plain = tensor.as_subclass(torch.Tensor).detach().cpu().to_dense()
    return (plain.float() if plain.dtype is torch.bfloat16 else plain).numpy(force=True)


def _have_equal_values(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.dtype.hasobject:
        return are_equal(first.tolist(), second.tolist(), tolerance)
    if first.tobytes() == second.tobytes():
        return True
    return first.dtype.kind == "f" and np.allclose(first, second, tolerance, tolerance, True)
