"""The last steps of a pipeline, applied to a whole batch of 8-bit images at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import torch

from streamkit.datasets import steps
from streamkit.datasets.spread import spread

# How an image is held: by Pillow, as a plain tensor, or as torchvision's tensor subclass.
Form = Literal["pil", "tensor", "image"]
Allocate = Callable[[tuple[int, ...], Any], np.ndarray]

# Values converted at a time: few enough to stay in the processor's cache between passes, and enough
# that threads seldom meet at the GIL.
_CHUNK = 800_000
# Images of this many values are converted one by one, which saves stacking them.
_LARGE = 50_000


class Pixels(Protocol):
    """Channels-first 8-bit images of one size, handed out a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class Separate:
    """Images of one shape and any strides, which are stacked only when a slice is asked for."""

    def __init__(self, images: list[np.ndarray]) -> None:
        self.images, self.shape = images, (len(images), *images[0].shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.array(self.images[rows], order="C")


@dataclass
class Tail:
    """Flips, then with any `factors` a conversion to float: times the first, plus the second."""

    form: Form
    flips: list[tuple[bool, float]] = field(default_factory=list)  # (is vertical, probability)
    factors: list[torch.Tensor] = field(default_factory=list)  # one value for each channel

    def choose_flips(self, draws: np.ndarray) -> np.ndarray:
        """From one draw for each flip step: whether each image is mirrored, and upended."""
        chosen = np.zeros((len(draws), 2), bool)
        for column, (vertical, probability) in enumerate(self.flips):
            chosen[:, int(vertical)] ^= draws[:, column] < probability
        return chosen

    def apply(
        self, pixels: Pixels, flips: np.ndarray | None, allocate: Allocate, threads: int = 1
    ) -> np.ndarray:
        count, *shape = pixels.shape
        out = allocate(pixels.shape, np.float32 if self.factors else np.uint8)
        step = max(1, _CHUNK // math.prod(shape))

        def convert(chunks: range) -> None:
            # NumPy copies planes that are smaller than its buffer, which takes half as long again.
            before = np.setbufsize(1024)
            try:
                for rows in (slice(at * step, (at + 1) * step) for at in chunks):
                    _fill(target := out[rows], pixels, rows, flips)
                    for operation, factor in zip((np.multiply, np.add), self.factors, strict=False):
                        operation(target, factor.numpy(), out=target)
            finally:
                np.setbufsize(before)

        spread(convert, -(-count // step), threads)
        return out

    def on_tensor(
        self,
        pixels: torch.Tensor,
        flips: torch.Tensor | None,
        factors: Sequence[torch.Tensor],
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`apply` in torch, with the same result. All arguments are on one device."""
        if flips is not None:
            for column in {int(vertical) for vertical, _ in self.flips}:
                chosen = flips[:, column, None, None, None]
                pixels = torch.where(chosen, pixels.flip(3 - column), pixels)
        if not factors:
            return pixels
        out = pixels.float() if out is None else out.copy_(pixels)
        for operation, factor in zip((out.mul_, out.add_), factors, strict=False):
            operation(factor)
        return out


@dataclass
class PixelBatch:
    """8-bit images that still need their tail, which the loader runs where it is cheapest."""

    pixels: Pixels
    tail: Tail
    flips: np.ndarray | None
    labels: Any
    collated: bool = False  # whether `labels` is a batch already, or a list


def compile_tail(tail: Sequence[Any], form: Form, channels: int) -> Tail | None:
    """Fold steps into one `Tail`. None if they would fail, or give no tensor."""
    result = Tail(form)
    scale: np.ndarray | None = None
    shift = np.zeros(channels)
    for step in tail:
        kind = steps.kind(step)
        if kind in steps.FLIPS:
            result.flips.append(("Vertical" in kind, step.p))
        elif kind in steps.CONVERSIONS:
            if kind == "PILToTensor" and not steps.is_v2(step) and result.form != "pil":
                return None
        elif kind == "ToTensor":
            if result.form != "pil":
                return None
            scale, result.form = np.full(channels, 1 / 255), "tensor"
        elif result.form == "pil":
            return None
        elif kind != "Normalize":
            if step.dtype is not torch.float32:
                return None
            if scale is None:
                scale = np.full(channels, 1 / 255 if getattr(step, "scale", True) else 1.0)
        else:
            mean, std = (np.array(torch.as_tensor(v).tolist()) for v in (step.mean, step.std))
            fits = all(v.ndim <= 1 and v.size in (1, channels) for v in (mean, std))
            if scale is None or not fits or not std.all():
                return None
            scale, shift = scale / std, (shift - mean) / std
        result.form = form_after(step, result.form)
    if scale is not None:
        if torch.get_default_dtype() is not torch.float32:
            return None
        needed = [scale, shift] if shift.any() else [scale]
        result.factors = [torch.from_numpy(v.astype(np.float32).reshape(-1, 1, 1)) for v in needed]
    return None if result.form == "pil" else result


def form_after(step: Any, form: Form) -> Form:
    """How the image is held after a cacheable or batchable step."""
    kind = steps.kind(step)
    if kind == "ToImage":
        return "image"
    if form == "pil":
        return "tensor" if kind == "PILToTensor" else form
    return "tensor" if kind == "ToPureTensor" or not steps.is_v2(step) else form


def _fill(target: np.ndarray, pixels: Pixels, rows: slice, flips: np.ndarray | None) -> None:
    flips = None if flips is None else flips[rows]
    if not isinstance(pixels, Separate) or target[0].size < _LARGE:
        target[...] = flip(pixels[rows], flips)
        return
    for at, image in enumerate(pixels.images[rows]):
        mirrored, upended = (False, False) if flips is None else flips[at]
        target[at] = image[:, :: -1 if upended else 1, :: -1 if mirrored else 1]


def flip(images: np.ndarray, flips: np.ndarray | None) -> np.ndarray:
    """A copy with the chosen images mirrored (column 0 of `flips`) and upended (column 1)."""
    if flips is None or not flips.any():
        return images
    images = images.copy()
    if (mirrored := flips[:, 0]).any():
        # Reversing words and swapping their bytes is three times as fast as reversing bytes.
        word = math.gcd(images.shape[-1], 8)
        images.view(f"<u{word}")[mirrored] = images[mirrored].view(f">u{word}")[..., ::-1]
    if (upended := flips[:, 1]).any():
        images[upended] = images[upended][:, :, ::-1]
    return images
