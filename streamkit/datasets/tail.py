"""The last steps of a pipeline, applied to a whole batch of 8-bit images at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import torch

from streamkit.datasets import steps

# How an image is held: by Pillow, as a plain tensor, or as torchvision's tensor subclass.
Form = Literal["pil", "tensor", "image"]
Allocate = Callable[[tuple[int, ...], Any], np.ndarray]

# Values converted at a time: as floats they stay in a core's own cache between passes.
_CHUNK = 200_000


class Pixels(Protocol):
    """Channels-first 8-bit images of one size, handed out a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass
class Tail:
    """Flips, then ``pixels * scale + shift`` for each channel unless `scale` is None."""

    form: Form
    flips: list[tuple[bool, float]] = field(default_factory=list)  # (is vertical, probability)
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None

    def choose_flips(self, draws: np.ndarray) -> np.ndarray:
        """From one draw for each flip step: whether each image is mirrored, and upended."""
        chosen = np.zeros((len(draws), 2), bool)
        for column, (vertical, probability) in enumerate(self.flips):
            chosen[:, int(vertical)] ^= draws[:, column] < probability
        return chosen

    def apply(self, pixels: Pixels, flips: np.ndarray | None, allocate: Allocate) -> np.ndarray:
        count, *shape = pixels.shape
        out = allocate(pixels.shape, np.uint8 if self.scale is None else np.float32)
        step = max(1, _CHUNK // math.prod(shape))
        for start in range(0, count, step):
            rows = slice(start, start + step)
            chunk, target = pixels[rows], out[rows]
            target[...] = chunk if flips is None else flip(chunk, flips[rows])
            if self.scale is not None and self.shift is not None:
                for channel, plane in enumerate(target.swapaxes(0, 1)):
                    plane *= self.scale[channel]
                    if self.shift[channel]:
                        plane += self.shift[channel]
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
        result.scale, result.shift = scale.astype(np.float32), shift.astype(np.float32)
    return None if result.form == "pil" else result


def form_after(step: Any, form: Form) -> Form:
    """How the image is held after a cacheable or batchable step."""
    kind = steps.kind(step)
    if kind == "ToImage":
        return "image"
    if form == "pil":
        return "tensor" if kind == "PILToTensor" else form
    return "tensor" if kind == "ToPureTensor" or not steps.is_v2(step) else form


def flip(images: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """A copy with the chosen images mirrored (column 0 of `flips`) and upended (column 1)."""
    if not flips.any():
        return images
    images = images.copy()
    if (mirrored := flips[:, 0]).any():
        # Reversing words and swapping their bytes is three times as fast as reversing bytes.
        word = math.gcd(images.shape[-1], 8)
        images.view(f"<u{word}")[mirrored] = images[mirrored].view(f">u{word}")[..., ::-1]
    if (upended := flips[:, 1]).any():
        images[upended] = images[upended][:, :, ::-1]
    return images
