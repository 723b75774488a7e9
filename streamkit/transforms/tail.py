"""The last steps of a transform, applied to a whole batch of 8-bit images at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike

from streamkit.decode.pixels import Form, Pixels, mirror
from streamkit.util.concurrency.threads import split_over_threads
from streamkit.util.optional import opencv

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]

# Values converted at a time: few enough to stay in the processor's cache between passes, and enough
# that threads seldom meet at the GIL.
_CHUNK = 800_000
# Images of this many values are worth a call each, to OpenCV or to save stacking them.
_LARGE = 50_000
# OpenCV converts up to this many values at once, and rounds those that are left over another way.
_VECTOR = 64


class ImageStack(Protocol):
    """Channels-first 8-bit images of one size, handed out a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class SeparateImages:
    """Images of one shape and any strides, which are stacked only when a slice is asked for."""

    def __init__(self, images: list[np.ndarray]) -> None:
        self.images = images
        self.shape = (len(images), *images[0].shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        stack = np.empty((len(images := self.images[rows]), *self.shape[1:]), np.uint8)
        if math.prod(self.shape[1:]) < _LARGE:
            return np.stack(images, out=stack)
        for image, target in zip(images, stack, strict=True):
            Pixels.from_planes(image, "tensor").write_planes(target)
        return stack


class Flip(NamedTuple):
    is_vertical: bool
    probability: float


class Patch(NamedTuple):
    """A box of one image to overwrite. `values` are channels first, and broadcast over it."""

    rows: slice
    columns: slice
    values: torch.Tensor


@dataclass
class Tail:
    """Flips, then with a `scale` a conversion to float: each channel times that, plus `shift`.

    Steps fold themselves into it in order. `form` is how the images would be held by then.
    """

    form: Form
    channels: int
    flips: list[Flip] = field(default_factory=list)
    scale: np.ndarray | None = None
    shift: np.ndarray | float = 0.0
    # For each erasing step, the scale and shift that had been reached by then.
    erasers: list[tuple[np.ndarray, np.ndarray | float]] = field(default_factory=list)
    wrap: Callable[[torch.Tensor], object] | None = None  # gives what the last step would return
    may_use_opencv: bool = False
    name: str = ""  # of its stage, for timing

    def to_float(self, scale: float) -> None:
        if self.scale is None:
            self.scale = np.full(self.channels, scale)

    def normalize(self, mean: object, std: object) -> bool:
        """Add a normalising step. False for images that are not floats, or have other channels."""
        means, deviations = (
            np.array(torch.as_tensor(v, device="cpu").tolist()) for v in (mean, std)
        )
        fits = all(v.ndim <= 1 and v.size in (1, self.channels) for v in (means, deviations))
        if self.scale is None or not fits or not deviations.all():
            return False
        self.scale = self.scale / deviations
        self.shift = (self.shift - means) / deviations
        return True

    def add_eraser(self) -> bool:
        if self.scale is None or self.form == "array":
            return False
        self.erasers.append((self.scale, self.shift))
        return True

    def carried_to_the_end(self, eraser: int, patch: Patch) -> Patch:
        """A patch as the steps after its eraser would leave it."""
        scale, shift = self.erasers[eraser]
        if scale is self.scale:
            return patch
        gain = self.scale / scale
        times = torch.tensor(gain, device="cpu").view(-1, 1, 1)
        plus = torch.tensor(self.shift - shift * gain, device="cpu").view(-1, 1, 1)
        return patch._replace(values=(patch.values * times + plus).float())

    @property
    def gives_tensors(self) -> bool:
        usual_floats = self.scale is None or torch.get_default_dtype() is torch.float32
        return self.form in ("tensor", "image") and usual_floats

    @cached_property
    def factors(self) -> list[torch.Tensor]:
        """What to multiply by and then what to add, as far as either is needed."""
        if self.scale is None:
            return []
        needed = [self.scale, self.shift] if np.any(self.shift) else [self.scale]
        each = (np.broadcast_to(values, self.channels).astype(np.float32) for values in needed)
        return [torch.from_numpy(values.reshape(-1, 1, 1)) for values in each]

    def apply(
        self, pixels: ImageStack, flips: np.ndarray | None, allocate: Allocate, threads: int = 1
    ) -> np.ndarray:
        count, channels, height, width = pixels.shape
        out = allocate(pixels.shape, np.float32 if self.factors else np.uint8)
        on_opencv = self.uses_opencv(pixels.shape)
        convert = self._in_one_pass if on_opencv else self._in_numpy
        step = max(1, _CHUNK // (channels * height * width))
        if on_opencv and height * width % _VECTOR:
            step = 1  # or an image's last bits would depend on its place in the batch
        chunks = [slice(start, start + step) for start in range(0, count, step)]

        def convert_each(numbers: range) -> None:
            for number in numbers:
                convert(out[chunks[number]], pixels, chunks[number], flips)

        split_over_threads(convert_each, len(chunks), threads)
        return out

    def uses_opencv(self, shape: tuple[int, ...]) -> bool:
        """Whether `apply` uses OpenCV. Its last bit may differ, so `on_tensor` cannot stand in."""
        return self.may_use_opencv and bool(self.factors) and math.prod(shape[1:]) >= _LARGE

    def _in_numpy(
        self, target: np.ndarray, pixels: ImageStack, rows: slice, flips: np.ndarray | None
    ) -> None:
        _fill(target, pixels, rows, flips)
        # NumPy copies planes that are smaller than its buffer, which takes half as long again.
        before = np.setbufsize(1024)
        try:
            for operation, factor in zip((np.multiply, np.add), self.factors, strict=False):
                operation(target, factor.numpy(), out=target)
        finally:
            np.setbufsize(before)

    def _in_one_pass(
        self, target: np.ndarray, pixels: ImageStack, rows: slice, flips: np.ndarray | None
    ) -> None:
        cv2 = opencv()
        assert cv2 is not None and self.scale is not None
        # One call does a channel of every image, since threads queue for the GIL after each call.
        shape = (*target.shape[:2], -1)
        sources = flip(pixels[rows], None if flips is None else flips[rows]).reshape(shape)
        for channel, (scale, shift) in enumerate(np.broadcast(self.scale, self.shift)):
            source, out = sources[:, channel], target.reshape(shape)[:, channel]
            cv2.addWeighted(source, scale, source, 0, shift, out, cv2.CV_32F)

    def on_tensor(
        self,
        pixels: torch.Tensor,
        flips: torch.Tensor | None,
        factors: Sequence[torch.Tensor],
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`apply` in torch, with the same result. All arguments are on one device."""
        if flips is not None:
            for column in {int(step.is_vertical) for step in self.flips}:
                chosen = flips[:, column, None, None, None]
                pixels = torch.where(chosen, pixels.flip(3 - column), pixels)
        if not factors:
            return pixels
        out = pixels.float() if out is None else out.copy_(pixels)
        for operation, factor in zip((out.mul_, out.add_), factors, strict=False):
            operation(factor)
        return out


def erase(images: torch.Tensor, patches: Sequence[Sequence[Patch]]) -> None:
    for position, own in enumerate(patches):
        for rows, columns, values in own:
            if images.is_cpu:  # where NumPy fills a box several times as fast
                images.numpy()[position, :, rows, columns] = values.numpy()
            else:
                images[position, :, rows, columns] = values


def copy_into(target: np.ndarray, pixels: ImageStack) -> None:
    _fill(target, pixels, slice(None), None)


def _fill(target: np.ndarray, pixels: ImageStack, rows: slice, flips: np.ndarray | None) -> None:
    flips = None if flips is None else flips[rows]
    if isinstance(pixels, SeparateImages) and target[0].size >= _LARGE:
        for at, image in enumerate(pixels.images[rows]):
            mirrored, upended = (False, False) if flips is None else flips[at]
            upright = Pixels.from_planes(image[:, ::-1] if upended else image, "tensor")
            upright.write_planes(target[at], mirrored)
    else:
        target[...] = flip(pixels[rows], flips)


def choose_flips(steps: Sequence[Flip], draws: np.ndarray) -> np.ndarray:
    """From one draw for each step: whether each image is mirrored, and upended."""
    chosen = np.zeros((len(draws), 2), bool)
    for column, step in enumerate(steps):
        chosen[:, int(step.is_vertical)] ^= draws[:, column] < step.probability
    return chosen


def flip(images: np.ndarray, flips: np.ndarray | None) -> np.ndarray:
    """A copy with the chosen images mirrored (column 0 of `flips`) and upended (column 1)."""
    if flips is None or not flips.any():
        return images
    images = images.copy()
    if (mirrored := flips[:, 0]).any():
        images[mirrored] = mirror(images[mirrored])
    if (upended := flips[:, 1]).any():
        images[upended] = images[upended][:, :, ::-1]
    return images
