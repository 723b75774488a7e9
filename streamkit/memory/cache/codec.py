"""Samples to bytes and back, for the cache and for worker pipes. Array data is not copied."""

import io
import itertools
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from streamkit.memory.cache import packing
from streamkit.memory.cache.store import ALIGN

if TYPE_CHECKING:
    import torch


def encode(value: object, pack: bool = False) -> list[memoryview]:
    """A pickle, followed by the array buffers that it refers to. `pack` makes images smaller."""
    try:
        return _dump(_PackingPickler if pack else _Pickler, value)
    except (pickle.PicklingError, AttributeError):  # a class that cannot be found by its name
        return _dump(_CloudPickler, value)


def decode(parts: Sequence[memoryview]) -> Any:
    """The inverse of `encode`. Arrays in the result use the memory of `parts`."""
    return pickle.loads(parts[0], buffers=parts[1:])


def frame(parts: Sequence[memoryview]) -> list[memoryview]:
    """Put the parts' lengths in front, and pad each so that the next is aligned."""
    lengths = memoryview(struct.pack(f"<{len(parts) + 1}q", len(parts), *map(len, parts)))
    framed = []
    for part in (lengths, *parts):
        framed += [part, memoryview(bytes(-len(part) % ALIGN))]
    return framed


def cut(head: bytearray | memoryview, length: int) -> list[int]:
    """The padded sizes in a `frame` of `length` bytes, or just `length` if `head` does not tell."""
    try:
        sizes = [size + -size % ALIGN for size in _lengths(head)]
    except (struct.error, OverflowError):  # too many parts, or bytes that a release has zeroed
        return [length]
    return sizes if sum(sizes) == length and min(sizes) >= 0 else [length]


def unframe(pieces: Sequence[memoryview]) -> list[memoryview]:
    """The parts of a `frame`, which was read whole or as `cut` said."""
    lengths = _lengths(pieces[0])
    if len(pieces) == 1:
        starts = itertools.accumulate(cut(pieces[0], len(pieces[0]))[:-1], initial=0)
        pieces = [pieces[0][start:] for start in starts]
    return [piece[:length] for piece, length in zip(pieces, lengths, strict=True)][1:]


def _lengths(head: bytearray | memoryview) -> list[int]:
    (count,) = struct.unpack_from("<q", head)
    return [8 * (count + 1), *struct.unpack_from(f"<{count}q", head, 8)]


def _dump(pickler: type[pickle.Pickler], value: object) -> list[memoryview]:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []

    def copy_if_small(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < 4096
        if not small:
            buffers.append(buffer)
        return small

    pickler(stream, protocol=5, buffer_callback=copy_if_small).dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


def _reduce_tensor(value: object) -> object:
    """Torch's own pickle copies the data twice, and saves all of a storage that a crop views."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return NotImplemented
    kind = type(value)
    if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__:
        return NotImplemented
    data = value if kind is torch.Tensor else value.as_subclass(torch.Tensor)
    unusual = data.requires_grad or data.is_quantized or data.is_nested
    if unusual or data.is_meta or data.layout != torch.strided:
        return NotImplemented
    # An image that was decoded for albumentations stays as that can crop it without a copy.
    is_image = kind is not torch.Tensor and data.ndim == 3 and data.dtype is torch.uint8
    if channels_last := is_image and data.stride(0) == 1 < len(data):
        data = data.permute(1, 2, 0)
    try:
        array = data.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16, say
        array = data.view(getattr(torch, f"int{8 * data.itemsize}")).numpy(force=True)
    array = np.asarray(array, order="C")
    device = None if data.is_cpu else data.device
    return _rebuild_tensor, (array, data.dtype, device, kind, vars(value), channels_last)


def _rebuild_tensor(
    array: np.ndarray,
    dtype: "torch.dtype",
    device: "torch.device | None",
    kind: type,
    state: dict[str, object],
    channels_last: bool,
) -> "torch.Tensor":
    import torch

    tensor = torch.from_numpy(array.transpose(2, 0, 1) if channels_last else array)
    if tensor.dtype is not dtype:
        tensor = tensor.view(dtype)
    if device is not None:
        tensor = tensor.to(device)
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(state)
    return tensor


def _local_class(base: type, address: int, name: str, by_value: bytes) -> type:
    """A class defined in a function: the very one, if a forked worker inherited it from us."""
    known: type
    for known in type.__subclasses__(base):
        if id(known) == address and known.__qualname__ == name:
            return known
    return pickle.loads(by_value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return _reduce_tensor(value)


class _PackingPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return packing.packed(value) or _reduce_tensor(value)


class _CloudPickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            where = value.__base__, id(value), value.__qualname__
            return _local_class, (*where, cloudpickle.dumps(value))
        reduced = _reduce_tensor(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced
