"""Splitting an image transform into a cached head, a per-sample middle and a per-batch tail."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2 import Identity

from streamkit.datasets import steps
from streamkit.datasets.crops import Crop
from streamkit.datasets.direct import direct
from streamkit.datasets.tail import Form, Tail, compile_tail, form_after
from streamkit.decode.image import ImageOptions, from_planes, to_planes


class Plan:
    """The three parts of one transform. Running them in order equals running it as written.

    With ``keep_depth``, images are floats, cached as their bytes, and every step is in the middle.
    """

    def __init__(self, transform: Any, options: ImageOptions) -> None:
        written = steps.flatten(transform)
        for step in written:
            if not callable(step):
                hint = "Put a list of steps in torchvision.transforms.Compose"
                hint = hint if isinstance(step, list | tuple) else "A table goes in labels="
                raise TypeError(f"A transform must be callable, not {type(step).__name__}. {hint}.")
            if isinstance(step, type):
                raise TypeError(f"{step.__name__} is a class. Write {step.__name__}().")
        self._transform = transform
        self._written = [
            (
                step,
                steps.arguments(step)
                if steps.is_cacheable(step)
                or steps.is_batchable(step)
                or steps.kind(step) in steps.CROPS
                else {},
            )
            for step in written
        ]
        head = list(itertools.takewhile(steps.is_cacheable, written))
        while head and steps.kind(head[-1]) in steps.CONVERSIONS:
            head.pop()  # so that pipelines that differ only in these share a cache
        rest = written[len(head) :]
        split = len(rest) - len(list(itertools.takewhile(steps.is_batchable, reversed(rest))))
        if options.keep_depth:
            head, rest, split = [], [Identity(), *written], len(written) + 1
        self._deep = options.keep_depth
        # Copied, so that editing a step cannot put other pixels under this plan's key.
        self.head, self.middle, self.tail = copy.deepcopy(head), rest[:split], rest[split:]
        self.key = repr([steps.signature(step) for step in head])
        self.user_steps = [step for step in self.middle if not steps.is_recognised(step)]
        self.draws_in_middle = not all(map(steps.is_deterministic, self.middle))
        self.form: Form = "pil"
        self._head_calls = []
        for step in self.head:
            self._head_calls.append(direct(step) if self.form == "pil" else step)
            self.form = form_after(step, self.form)
        self.crop = Crop.of(self.middle, self.form, approximate=bool(options.size))
        self._tails: dict[tuple[Form, int], Tail | None] = {}

    def is_current(self) -> bool:
        """Whether the transform is as it was, for people edit a ``Compose`` between epochs."""
        now = steps.flatten(self._transform)
        return len(now) == len(self._written) and all(
            step is old and all(_same(vars(step)[name], value) for name, value in settings.items())
            for step, (old, settings) in zip(now, self._written, strict=True)
        )

    def run_head(self, image: Image.Image | np.ndarray) -> np.ndarray:
        """From an image, or its planes, to planes."""
        if isinstance(image, np.ndarray):
            if not self.head:
                return image
            image = from_planes(image)
        for step in self._head_calls:
            image = step(image)
        planes = as_planes(image)
        assert planes is not None
        return planes[0]

    def restore(self, planes: np.ndarray, form: Form | None = None) -> Any:
        """An image in `form`, or as the head gave it, in memory that later steps may overwrite."""
        if self._deep and form is None:
            return torch.from_numpy(planes.view(np.float32).copy())
        if (form := form or self.form) == "pil":
            return from_planes(np.ascontiguousarray(planes))
        tensor = torch.from_numpy(planes.copy())
        return tv_tensors.Image(tensor) if form == "image" else tensor

    def batch_tail(self, form: Form, channels: int) -> Tail | None:
        if (form, channels) not in self._tails:
            self._tails[form, channels] = compile_tail(self.tail, form, channels)
        return self._tails[form, channels]

    def explain(self) -> list[str]:
        def listed(part: Sequence[Any]) -> str:
            return ", ".join(map(steps.describe, part)) or "nothing"

        lines = [f"cached as uint8: decoding{', ' + listed(self.head) if self.head else ''}"]
        if self.middle:
            first = self.middle[0]
            why = "is random" if steps.is_recognised(first) else "is not a known torchvision step"
            why = "ends the 8-bit part" if steps.is_deterministic(first) else why
            lines.append(f"each sample:     {listed(self.middle)}")
            lines.append(f"                 (caching stops because {steps.describe(first)} {why})")
        return [*lines, f"each batch:      {listed(self.tail)}"]


def run(part: Sequence[Any], image: Any) -> Any:
    """Run steps as written. An albumentations pipeline gets and gives an array."""
    for step in part:
        if steps.is_from("albumentations", step):
            array = image.permute(1, 2, 0).numpy() if isinstance(image, torch.Tensor) else image
            image = step(image=np.array(array))["image"]
        else:
            image = step(image)
    return image


def as_planes(image: Any) -> tuple[np.ndarray, Form] | None:
    """An 8-bit image as a contiguous channels-first array, with its form. None for all else."""
    if isinstance(image, Image.Image):
        return (to_planes(image), "pil") if image.mode in ("RGB", "L") else None
    if type(image) in (torch.Tensor, tv_tensors.Image):
        tensor = image.as_subclass(torch.Tensor)
        if tensor.dtype is torch.uint8 and tensor.ndim == 3 and tensor.is_cpu and tensor.numel():
            form: Form = "tensor" if type(image) is torch.Tensor else "image"
            return np.ascontiguousarray(tensor.numpy()), form
    return None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, (np.ndarray, torch.Tensor)) or isinstance(b, (np.ndarray, torch.Tensor)):
        return np.array_equal(a, b)
    return bool(a == b)
