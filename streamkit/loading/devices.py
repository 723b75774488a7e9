"""Getting batches to a device. For CUDA, images cross as 8 bits and get their tail there."""

import numpy as np
import torch

from streamkit.loading.collate import map_tensors
from streamkit.pipeline.batching import PixelBatch


def usable(device: torch.device | str | int) -> torch.device:
    """Check for a GPU without starting CUDA, which would break a later fork."""
    wants_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    if wants_cuda and not torch.cuda.device_count():
        raise ValueError(
            f"device={device!r} needs a GPU, and torch sees none. In Colab, choose one under "
            "Runtime > Change runtime type; or leave out device=."
        )
    return torch.device(device)


class DeviceMover:
    """Moves one pass's batches to a device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.takes_pixels = device, device.type == "cuda"
        if self.takes_pixels and self.device.index is None:
            # Loader threads do not inherit the current device.
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._side: torch.cuda.Stream | None = None

    def stage(self, batch: PixelBatch) -> "StagedBatch":
        """In a loader thread: gather the pixels into pinned memory.

        Torch's allocator keeps such a buffer from being reused until its copy has finished.
        """
        with torch.cuda.device(self.device):
            pixels = torch.empty(batch.pixels.shape, dtype=torch.uint8, pin_memory=True)
        np.copyto(pixels.numpy(), batch.pixels[:])
        batch.pixels = pixels.numpy()
        return StagedBatch(batch, pixels)

    def deliver(self, batch: object) -> object:
        """In the training thread. The copy overlaps whatever the GPU still has queued."""
        if not isinstance(batch, StagedBatch):
            return map_tensors(batch, lambda tensor: tensor.to(self.device))
        self._side = self._side or torch.cuda.Stream(self.device)
        current, moved = torch.cuda.current_stream(self.device), []

        def send(tensor: torch.Tensor) -> torch.Tensor:
            pinned = tensor if tensor.is_pinned() else tensor.pin_memory()
            moved.append(pinned.to(self.device, non_blocking=True))
            return moved[-1]

        tail, flips = batch.rest.tail, batch.rest.flips
        with torch.cuda.stream(self._side):
            pixels = send(batch.pixels)
            batch.rest.rest = map_tensors(batch.rest.rest, send)
            chosen = None if flips is None else send(torch.from_numpy(flips))
            factors = [send(factor) for factor in tail.factors]
        current.wait_stream(self._side)
        for tensor in moved:
            tensor.record_stream(current)  # or the side stream could reuse it too early
        return batch.rest.with_images(tail.on_tensor(pixels, chosen, factors))


class StagedBatch:
    """Pinned 8-bit pixels, with the tail and labels that go with them."""

    def __init__(self, rest: PixelBatch, pixels: torch.Tensor) -> None:
        self.rest, self.pixels = rest, pixels
