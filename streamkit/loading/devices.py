"""Getting batches to a device.

For CUDA, a loader thread sends each batch from pinned memory on a side stream as soon as it is
made, so it crosses while earlier steps run. Images cross as 8 bits, and get their tail there.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from streamkit.datasets.pipeline.batching import PixelBatch
from streamkit.memory.budget import gpu, registry
from streamkit.transforms.tail import Patch, copy_into


def usable(device: torch.device | str | int) -> torch.device:
    """Check for a GPU without starting CUDA, which would break a later fork."""
    wants_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    if wants_cuda and not torch.cuda.device_count():
        raise ValueError(
            f"device={device!r} needs a GPU, and torch sees none. In Colab, choose one under "
            "Runtime > Change runtime type; or leave out device=."
        )
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def on_the_cpu() -> contextlib.AbstractContextManager[object]:
    """A context in which new tensors are on the CPU, whatever ``set_default_device`` says."""
    is_usual = torch.empty(0).is_cpu  # torch 2.6 cannot get a default device that was set to None
    return contextlib.nullcontext() if is_usual else torch.device("cpu")


class DeviceMover:
    """Moves batches with a plain copy, when they are asked for."""

    takes_pixels = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, batch: object) -> object:
        """Start on a batch, in the thread that made it."""
        return batch

    def deliver(self, sent: object) -> object:
        """The batch on the device, in the training thread."""
        return map_tensors(sent, self._moved, method="to")

    def _moved(self, value: Any) -> object:
        """A tensor, or anything else that has a method ``to``, on the device."""
        if self.device.type == "mps" and getattr(value, "dtype", None) is torch.float64:
            value = value.float()  # it has no doubles
        return value.to(self.device)


@dataclass
class _PixelsOnDevice:
    """The tensors that a `PixelBatch` needs for its tail."""

    pixels: torch.Tensor
    flips: torch.Tensor | None
    factors: list[torch.Tensor]
    patches: Sequence[Sequence[Patch]]
    rest: object


@dataclass
class _Crossing:
    """A batch whose `tensors` are complete once `arrival` has happened."""

    batch: object
    unfinished: PixelBatch | None
    tensors: list[torch.Tensor]
    arrival: torch.cuda.Event


class CudaMover(DeviceMover):
    takes_pixels = True

    def __init__(self, device: torch.device) -> None:
        # Loader threads do not inherit the current device.
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = _side_stream(self.device)

    def send(self, batch: object) -> object:
        """Start the copies. Torch does not reuse a pinned buffer until its copy has finished."""
        tensors, unfinished, staged = [], None, None

        def send_one(tensor: torch.Tensor) -> torch.Tensor:
            if not is_plain(tensor):  # its own ``to`` knows best, and is called on delivery
                return tensor
            if tensor is not staged and tensor.is_pinned():
                tensor = tensor.clone()  # its owner may fill it again while it crosses
            tensors.append(_start_copy(_pinned(tensor), self.device))
            return tensors[-1]

        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            if isinstance(batch, PixelBatch):
                # Without the host's copies, which the budget no longer counts.
                unfinished = replace(batch, pixels=np.empty(0), rest=None, patches=())
                batch = _gathered(batch)
                staged = batch.pixels
            moved = map_tensors(batch, send_one)
            return _Crossing(moved, unfinished, tensors, self._stream.record_event())

    def deliver(self, sent: object) -> object:
        assert isinstance(sent, _Crossing)
        current = torch.cuda.current_stream(self.device)
        current.wait_event(sent.arrival)
        for tensor in sent.tensors:
            _keep_for(tensor, current)
        arrived = set(map(id, sent.tensors))
        there = map_tensors(
            sent.batch, lambda one: one if id(one) in arrived else self._moved(one), method="to"
        )
        if sent.unfinished is None:
            return there
        assert isinstance(there, _PixelsOnDevice)
        batch = replace(sent.unfinished, rest=there.rest, patches=there.patches)
        return batch.with_images(batch.tail.on_tensor(there.pixels, there.flips, there.factors))


class Pinner(DeviceMover):
    """Leaves batches on the CPU, in memory from which the user can copy without blocking."""

    def __init__(self) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device()))

    def send(self, batch: object) -> object:
        with torch.cuda.device(self.device):  # or every rank's threads would start on GPU 0
            return map_tensors(batch, lambda one: _pinned(one) if is_plain(one) else one)

    def deliver(self, sent: object) -> object:
        with torch.cuda.device(self.device):
            return map_tensors(sent, _pinned_by_itself, method="pin_memory")


class PinnedBlocks(registry.PrefetchHolder):
    """The `Holder` of the blocks that loaders have had torch pin.

    Torch rounds each block up to a power of two, and keeps it for reuse after its tensor has gone.
    So of each size it holds as many blocks as were ever in use at once.
    """

    def __init__(self) -> None:
        # By the size of a block. Appending and popping are safe in any thread, and in a finalizer.
        self._in_use: dict[int, list[None]] = collections.defaultdict(list)
        self._kept: dict[int, int] = {}
        super().__init__()

    def count(self, tensor: torch.Tensor) -> torch.Tensor:
        """Note a tensor that has just been pinned, and give it back."""
        size = 1 << max(0, tensor.nbytes - 1).bit_length()
        blocks = self._in_use[size]
        blocks.append(None)
        weakref.finalize(tensor.untyped_storage(), blocks.pop).atexit = False
        self._kept[size] = max(self._kept.get(size, 0), len(blocks))
        self._publish()
        return tensor

    def shrink(self, size: int) -> None:
        """A pass under way would only pin them again, which is slow."""
        if not any(registry.running):
            self.release()

    def release(self) -> None:
        if self._kept and gpu.empty_pinned_cache():
            self._kept = {size: len(blocks) for size, blocks in list(self._in_use.items())}
            self._publish()

    def _publish(self) -> None:
        self._hold(sum(size * count for size, count in list(self._kept.items())))


@functools.cache
def pinned_blocks() -> PinnedBlocks:
    """One for the process, as torch's allocator is."""
    return PinnedBlocks()


def mover_for(device: torch.device | None, pin: bool) -> DeviceMover | None:
    if device is None or device.type == "cpu":
        if pin and torch.cuda.is_available():
            return Pinner()
        return None if device is None else DeviceMover(device)
    return CudaMover(device) if device.type == "cuda" else DeviceMover(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """A device's one stream for copies: each further stream would keep GPU memory of its own."""
    return torch.cuda.Stream(device)


def _gathered(batch: PixelBatch) -> _PixelsOnDevice:
    pixels = _pinned_bytes(batch.pixels.shape)
    copy_into(pixels.numpy(), batch.pixels)
    flips = None if batch.flips is None else torch.from_numpy(batch.flips)
    return _PixelsOnDevice(pixels, flips, batch.tail.factors, batch.patches, batch.rest)


def _pinned_bytes(shape: tuple[int, ...]) -> torch.Tensor:
    return pinned_blocks().count(
        torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
    )


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_pinned():
        return tensor
    is_expanded = 0 in tensor.stride()  # pinning keeps the strides, and could not write to those
    return pinned_blocks().count((tensor.contiguous() if is_expanded else tensor).pin_memory())


def _pinned_by_itself(value: Any) -> object:
    """Pin what `Pinner.send` has left: an object of the user's, or a subclass of tensor."""
    if not isinstance(value, torch.Tensor):
        return value.pin_memory()
    if type(value) is torch.Tensor or not value.is_cpu:
        return value
    pinned = value.contiguous().pin_memory()
    return pinned if type(pinned) is type(value) else value  # its type says what it is


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one block of CPU memory, with no type or history for a copy to lose."""
    is_one_block = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return (
        type(tensor) is torch.Tensor and tensor.is_cpu and is_one_block and not tensor.requires_grad
    )


def _start_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


def _keep_for(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """Keep the side stream from being given a tensor's memory again while `stream` reads it."""
    tensor.record_stream(stream)


def map_tensors(value: Any, change: Callable[[Any], object], method: str = "") -> Any:
    """A batch with `change` applied to every tensor in it, and every object that has `method`."""
    change_inside = functools.partial(map_tensors, change=change, method=method)
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(change_inside(data), sizes, *change_inside(orders))
    if callable(getattr(type(value), method, None)):
        return change(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        moved = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(moved, field.name, change_inside(getattr(value, field.name)))
        return moved
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = change_inside(item)
        return result
    if isinstance(value, Mapping):
        fields = {key: change_inside(item) for key, item in value.items()}
        with contextlib.suppress(TypeError):
            return type(value)(fields)  # type: ignore[call-arg]
        return fields
    if isinstance(value, tuple | list):
        items = [change_inside(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
