"""Getting batches to a device.

For CUDA, a loader thread sends each batch from pinned memory on a side stream as soon as it is
made, so it crosses while earlier steps run. Images cross as 8 bits, and get their tail there.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from streamkit.loading.collate import map_tensors
from streamkit.pipeline.batching import PixelBatch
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
    host_cost = 1  # the host's bytes for each byte of a batch that is on its way

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, batch: object) -> object:
        """In the thread that made the batch."""
        return batch

    def deliver(self, sent: object) -> object:
        """In the training thread."""
        return map_tensors(sent, self._moved)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.device.type == "mps" and tensor.dtype is torch.float64:  # which it does not have
            tensor = tensor.float()
        return tensor.to(self.device)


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
    host_cost = 2  # pinned buffers are rounded up to a power of two

    def __init__(self, device: torch.device) -> None:
        # Loader threads do not inherit the current device.
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = _side_stream(self.device)

    def send(self, batch: object) -> object:
        """Torch's allocator keeps a pinned buffer from being reused until its copy has finished."""
        tensors, unfinished = [], None

        def send_one(tensor: torch.Tensor) -> torch.Tensor:
            can_be_pinned = tensor.is_cpu and tensor.layout is torch.strided
            source = _pinned(tensor) if can_be_pinned else tensor
            tensors.append(_start_copy(source, self.device))
            return tensors[-1]

        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            if isinstance(batch, PixelBatch):
                # Without the host's copies, which the budget no longer counts.
                unfinished = replace(batch, pixels=np.empty(0), rest=None, patches=())
                batch = _gathered(batch)
            moved = map_tensors(batch, send_one)
            return _Crossing(moved, unfinished, tensors, self._stream.record_event())

    def deliver(self, sent: object) -> object:
        assert isinstance(sent, _Crossing)
        current = torch.cuda.current_stream(self.device)
        current.wait_event(sent.arrival)
        for tensor in sent.tensors:
            _keep_for(tensor, current)
        if sent.unfinished is None:
            return sent.batch
        there = sent.batch
        assert isinstance(there, _PixelsOnDevice)
        batch = replace(sent.unfinished, rest=there.rest, patches=there.patches)
        return batch.with_images(batch.tail.on_tensor(there.pixels, there.flips, there.factors))


class Pinner(DeviceMover):
    """Leaves batches on the CPU, in memory from which the user can copy without blocking."""

    host_cost = CudaMover.host_cost

    def __init__(self) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device()))

    def send(self, batch: object) -> object:
        with torch.cuda.device(self.device):  # or every rank's threads would start on GPU 0
            if callable(pin_itself := getattr(batch, "pin_memory", None)):
                return pin_itself()
            return map_tensors(batch, lambda tensor: _pinned(tensor) if tensor.is_cpu else tensor)

    def deliver(self, sent: object) -> object:
        return sent


def mover_for(device: torch.device | None, pin: bool) -> DeviceMover | None:
    if device is None or device.type == "cpu":
        if pin and torch.cuda.device_count():
            return Pinner()
        return None if device is None else DeviceMover(device)
    return CudaMover(device) if device.type == "cuda" else DeviceMover(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the life of the process: each stream has a pool of GPU memory that no other uses."""
    return torch.cuda.Stream(device)


def _gathered(batch: PixelBatch) -> _PixelsOnDevice:
    pixels = _pinned_bytes(batch.pixels.shape)
    copy_into(pixels.numpy(), batch.pixels)
    flips = None if batch.flips is None else torch.from_numpy(batch.flips)
    return _PixelsOnDevice(pixels, flips, batch.tail.factors, batch.patches, batch.rest)


def _pinned_bytes(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_pinned() else tensor.pin_memory()


def _start_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


def _keep_for(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """Or the side stream could be given its memory again while this one still reads it."""
    if tensor.layout is torch.strided:
        tensor.record_stream(stream)
