"""What v1 and v2 share: a step on one image, as written, on a kernel or in a batch's tail."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import TypeGuard, cast

import numpy as np
import torch
from PIL import Image

from streamkit.decode.pixels import Form, Pixels, restored
from streamkit.decode.resize import resized
from streamkit.transforms.adapters.torchvision.kernels import (
    KERNELS,
    erased_patches,
    exact_colour_jitter,
    quicker_policy,
)
from streamkit.transforms.kernels.canvas import (
    FILTERS,
    Canvas,
    off_canvas,
    on_canvas,
    pillow_center_crop,
    pillow_resize,
    quickly_resized,
    rgb_pixels,
)
from streamkit.transforms.kernels.colour import hue_agrees_with_pillow
from streamkit.transforms.kernels.crops import BatchCrop, CroppingStep, PaddedCrop, RandomBox
from streamkit.transforms.kernels.shrink import ShrinkForCrop, ShrinkingStep
from streamkit.transforms.randomness import Draws, can_redirect_all_draws
from streamkit.transforms.sample import has_channels_last
from streamkit.transforms.step import Step, StepOptions, TailStep, Transform
from streamkit.transforms.tail import Flip, Patch, Tail
from streamkit.util.nesting import leaves, replaced
from streamkit.util.objects import class_in
from streamkit.util.optional import opencv

PACKAGE = "torchvision.transforms"

# What is known about each transform, by the name of its class.
# These change an image's type and none of its values.
_CONVERSIONS = {"PILToTensor", "ToImage", "ToPureTensor"}
_FLIPS = {"RandomHorizontalFlip", "RandomVerticalFlip"}
_BATCHABLE = _CONVERSIONS | _FLIPS | {"ToTensor", "ToDtype", "ConvertImageDtype", "Normalize"}
# These draw the same, and do nearly the same, to an image and to a smaller copy of it.
_OF_ANY_SIZE = _CONVERSIONS | _FLIPS | {"ColorJitter", "RandomGrayscale"}
_CACHEABLE = _CONVERSIONS | {
    *("Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "Identity", "ToPILImage")
}
_DETERMINISTIC = _CACHEABLE | (_BATCHABLE - _FLIPS) | {"FiveCrop", "TenCrop"}
_RANDOM_COLOUR = {
    *("ColorJitter", "GaussianBlur", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomChannelPermutation", "RandomEqualize", "RandomErasing", "RandomGrayscale"),
    *("RandomInvert", "RandomPhotometricDistort", "RandomPosterize", "RandomSolarize"),
}
# These draw only from torch, by the calls that `Draws.redirected` catches.
RANDOM = {
    *_FLIPS,
    *_RANDOM_COLOUR,
    *("AugMix", "AutoAugment", "ElasticTransform", "RandAugment", "RandomAffine", "RandomCrop"),
    *("RandomPerspective", "RandomResize", "RandomResizedCrop", "RandomRotation"),
    *("RandomShortestSize", "RandomZoomOut", "ScaleJitter", "TrivialAugmentWide"),
}
_STILL = (_BATCHABLE - _FLIPS) | _RANDOM_COLOUR | {"Grayscale", "RGB", "Identity", "ToPILImage"}
_CROPS = {"CenterCrop", "RandomCrop", "RandomResizedCrop"}
_POLICIES = {"AutoAugment", "RandAugment", "TrivialAugmentWide"}
# These come down to methods of a PIL image, for some of which a `Canvas` has a kernel.
_ON_CANVAS = {
    *_FLIPS,
    *_CROPS,
    *("Resize", "RandomRotation", "RandomAffine", "RandomPerspective", "RandomAdjustSharpness"),
    *_POLICIES,
}
CHOOSERS = {"RandomApply", "RandomChoice", "RandomOrder"}
# These take an array with its channels last. The others of v2 would pass it by.
TAKE_ARRAYS = {"ToImage", "ToTensor", "ToPILImage"}


class TorchvisionStep(CroppingStep, ShrinkingStep, TailStep):
    """A transform of v1 or v2. If it chooses among others, `members` has the steps of each."""

    is_v2 = False

    def __init__(self, transform: Transform, members: Sequence[Sequence[Step]] = ()) -> None:
        super().__init__(transform)
        self.kind = kind = class_in(PACKAGE, transform)
        self._members = members
        self._parts = parts = [step for steps in members for step in steps]
        # Any other member must get the image as it is: it may draw on it, or expect a tensor.
        self._knows_its_members = bool(parts) and all(map(_is_known_here, parts))
        self.known = kind in _DETERMINISTIC or kind in RANDOM
        self.moves = kind not in _STILL
        self.draws_globally = kind == "AugMix" and not can_redirect_all_draws()
        if kind in CHOOSERS:
            # v1's RandomChoice and RandomOrder draw from Python's generator.
            from_python = kind != "RandomApply" and not self.is_v2
            self.draws_globally = from_python or any(part.draws_globally for part in parts)
            self.known = all(map(_is_known_here, parts))
            self.moves = any(part.moves or not part.known for part in parts)
        if self.known or kind in CHOOSERS:
            self.random = kind not in _DETERMINISTIC
        self.cacheable = kind in _CACHEABLE or (
            kind == "ToDtype" and transform.dtype is torch.uint8
        )
        self.converts = kind in _CONVERSIONS
        self.crops = kind in _CROPS
        self.batchable = kind in _BATCHABLE
        self.erases = kind == "RandomErasing"
        self.has_kernel = self._could_use_kernels()
        if self.known and (size := getattr(transform, "size", None)) is not None:
            self.name = f"{self.name}({size})"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_quicker"}

    def configure(self, options: StepOptions) -> None:
        super().configure(options)
        for step in self._parts:
            step.configure(StepOptions(fast=options.fast))  # they only ever get a lone image

    def spare_resolution(self, height: int, width: int) -> float:
        if self.kind != "Resize" or not self.has_kernel or self.transform.max_size is not None:
            return 1
        sides = np.atleast_1d(self.transform.size).tolist()
        return min(height / sides[0], width / sides[-1])

    def shrinker(self) -> Step | None:
        crop = self.transform
        if self.kind != "RandomResizedCrop" or not self.has_kernel:
            return None
        return ShrinkForCrop(tuple(crop.size), crop.scale[0], tuple(crop.ratio))

    def may_overtake(self, step: Step, exactly: bool) -> bool:
        if self.kind != "Resize" or not self.has_kernel or not isinstance(step, TorchvisionStep):
            return False
        if exactly:
            # Pillow sums integers, and its bilinear weights are fractions too simple to round
            # differently from the other side. Other filters' weights are not, and floats are not.
            return self._filter == "bilinear" and step.kind in _FLIPS
        return step.kind in _OF_ANY_SIZE

    def patches(self, shape: tuple[int, int, int], draws: Draws) -> list[Patch]:
        with draws.redirected():
            return erased_patches(self.transform, shape)

    def frozen(self) -> Step:
        return type(self)(copy.deepcopy(self.transform))

    def fold(self, tail: Tail) -> bool:
        if not self._fold_values(tail):
            return False
        tail.form = self.form_after(tail.form)
        return True

    def batch_crop(self, before: Sequence[Step], approximate: bool) -> BatchCrop | None:
        forms = self._forms_after(before)
        crop, box = self.transform, None
        if self.kind == "RandomResizedCrop" and self._filter in FILTERS:
            resize = resized if approximate else None
            if self.options.fast:
                resize = quickly_resized
            box = RandomBox(tuple(crop.scale), tuple(crop.ratio), self._filter, resize)
            if not (approximate and crop.antialias is True):  # tensors are resized another way
                forms = {start: form for start, form in forms.items() if form == "pil"}
        elif self.kind != "RandomCrop" or crop.padding or crop.pad_if_needed:
            return None
        forms = {start: self.form_after(form) for start, form in forms.items()}
        return BatchCrop((int(crop.size[0]), int(crop.size[1])), box, forms) if forms else None

    def padded_crop(self, after: Sequence[Step]) -> PaddedCrop | None:
        crop = self.transform
        flips = [
            _as_flip(one)
            for one in after
            if isinstance(one, TorchvisionStep) and one.kind in _FLIPS
        ]
        if self.kind != "RandomCrop" or len(flips) < len(after) or crop.pad_if_needed:
            return None
        sides, fill = set(np.ravel(crop.padding).tolist()), crop.fill
        padding = sides.pop()
        is_even = not sides and isinstance(padding, int) and padding > 0
        is_one_level = crop.padding_mode == "constant" and type(fill) is int and 0 <= fill < 256
        if not (is_even and is_one_level):
            return None
        return PaddedCrop((int(crop.size[0]), int(crop.size[1])), padding, fill, flips)

    def form_after(self, form: Form) -> Form:
        """How an image is held after a step that is cacheable or batchable."""
        if self.kind == "ToImage":
            return "image"
        if self.kind in ("PILToTensor", "ToTensor") and form in ("pil", "array"):
            return "tensor"
        if form == "image" and (self.kind == "ToPureTensor" or not self.is_v2):
            return "tensor"
        return form

    def on_image(self, image: object, draws: Draws) -> object:
        """The step on an image alone, by the quickest way that is allowed."""
        if self.converts and isinstance(image, Pixels) and self._fold_values(Tail(image.form, 0)):
            return Pixels(image.array, self.form_after(image.form), image.reduction)
        if self._knows_its_members:
            return self._choose(image, draws)
        if isinstance(image, Pixels) and self._only_cuts(image):
            whole = Canvas(Pixels(image.array, self.form_after(image.form), image.reduction), False)
            return off_canvas(self.run(whole, draws), whole)
        has_own_kernel = self.options.fast and self.has_kernel and self.kind in KERNELS
        if has_own_kernel and (cv2 := opencv()) and (pixels := rgb_pixels(image)):
            with draws.redirected():
                return KERNELS[self.kind](cv2, pixels, self.transform)
        canvas = on_canvas(image, self.options.fast) if self._takes_canvas() else None
        if canvas is None:
            return self._as_written(image, draws)
        return off_canvas(self.run(canvas, draws), canvas)

    def _only_cuts(self, image: Pixels) -> bool:
        """Whether it neither pads nor resizes this image, so that a canvas suits any form."""
        if self.kind != "CenterCrop" and (self.kind != "RandomCrop" or self.transform.padding):
            return False
        (height, width), (high, wide) = image.size, self.transform.size
        return image.form != "array" and high <= height and wide <= width

    def _as_written(self, image: object, draws: Draws) -> object:
        return self.run(restored(image), draws)

    def _choose(self, image: object, draws: Draws) -> object:
        """Have the library's own chooser call our steps in place of its members."""
        images = [image]

        def member(steps: Sequence[Step]) -> Callable[..., None]:
            def call(_: object) -> None:
                for step in steps:
                    assert isinstance(step, TorchvisionStep)
                    images[0] = step.on_image(images[0], draws)

            return call

        chooser = copy.copy(self.transform)
        vars(chooser)["transforms"] = [member(steps) for steps in self._members]
        with draws.redirected():
            chooser(None)
        return images[0]

    def _takes_canvas(self) -> bool:
        """Whether a canvas gains. Without `fast`, it only saves copying what a crop leaves out."""
        return self.has_kernel if self.options.fast else self.kind in _CROPS

    def run(self, value: object, draws: Draws) -> object:
        """Call the transform, or the Pillow call that it comes down to."""
        if self._in_pillow and isinstance(value, Image.Image):
            return self._in_pillow(value) or self.transform(value)
        if not self.random:
            return self.transform(value)
        with draws.redirected():
            if self._has_exact_hue(value):
                return exact_colour_jitter(value, self.transform)
            if self.kind == "RandomHorizontalFlip":
                return _mirrored(self._quicker, value)
            return self._quicker(value)

    def _could_use_kernels(self) -> bool:
        if self._knows_its_members:
            return any(part.has_kernel for part in self._parts)
        if self.kind in ("Resize", "RandomResizedCrop"):
            # Pillow always smooths, so a tensor that is not to be smoothed must stay one.
            return self._filter in FILTERS and self.transform.antialias is True
        fill = getattr(self.transform, "fill", None)
        return (self.kind in _ON_CANVAS or self.kind in KERNELS) and not isinstance(fill, dict)

    @functools.cached_property
    def _quicker(self) -> Transform:
        if self.kind in _POLICIES:
            return quicker_policy(self.transform, self.options.fast)
        return self.transform

    @property
    def _filter(self) -> str:
        mode = self.transform.interpolation
        return str(getattr(mode, "value", mode))

    def _has_exact_hue(self, image: object) -> TypeGuard[Image.Image]:
        is_rgb = isinstance(image, Image.Image) and image.mode == "RGB"
        return self.kind == "ColorJitter" and is_rgb and hue_agrees_with_pillow()

    @functools.cached_property
    def _in_pillow(self) -> Callable[[Image.Image], Image.Image | None] | None:
        """The Pillow call that it comes down to, if any."""
        size = getattr(self.transform, "size", None)
        if self.kind == "CenterCrop" and size is not None:
            return functools.partial(pillow_center_crop, int(size[0]), int(size[1]))
        if self.kind == "Resize" and size is not None and self.transform.max_size is None:
            sides = (size,) if isinstance(size, int) else tuple(size)
            if self._filter in FILTERS:
                return functools.partial(pillow_resize, sides, self._filter)
        return None

    @staticmethod
    def _forms_after(before: Sequence[Step]) -> dict[Form, Form]:
        """For each form that an image may start in, its form after at most one conversion."""
        if not before:
            return {"pil": "pil", "tensor": "tensor", "image": "image"}
        (first, *others) = before
        if isinstance(first, TorchvisionStep) and first.kind in ("ToImage", "PILToTensor"):
            return {} if others else {"pil": first.form_after("pil")}
        return {}

    def _fold_values(self, tail: Tail) -> bool:
        kind, step = self.kind, self.transform
        if tail.form == "array" and kind not in TAKE_ARRAYS:
            return False
        if self.erases:
            return tail.add_eraser()
        if kind in _FLIPS:
            tail.flips.append(_as_flip(self))
            return True
        if kind in _CONVERSIONS:
            return kind != "PILToTensor" or tail.form == "pil" or self.is_v2
        if kind == "ToTensor":
            if tail.scale is not None or not self._converts_to_tensor(tail.form):
                return False
            tail.to_float(1 / 255)
            tail.form = "tensor"
            return True
        if tail.form == "pil":
            return False
        if kind == "Normalize":
            return tail.normalize(step.mean, step.std)
        tail.to_float(1 / 255 if getattr(step, "scale", True) else 1.0)
        return step.dtype is torch.float32

    def _converts_to_tensor(self, form: Form) -> bool:
        return form in ("pil", "array")


def _as_flip(step: TorchvisionStep) -> Flip:
    return Flip("Vertical" in step.kind, step.transform.p)


def _is_known_here(step: Step) -> bool:
    return step.known and isinstance(step, TorchvisionStep)


def _mirrored(flip: Transform, value: object) -> object:
    """What `flip` gives. Colab's torch cannot mirror ``uint16``, so that goes through ``int32``."""
    deep = {at: one for at, one in leaves(value) if getattr(one, "dtype", None) is torch.uint16}
    if not deep:
        return flip(value)
    for path, image in deep.items():
        value = replaced(value, path, cast(torch.Tensor, image).int())
    value = flip(value)
    results = dict(leaves(value))
    for path in deep:
        value = replaced(value, path, cast(torch.Tensor, results[path]).to(torch.uint16))
    return value


def as_planes(array: object) -> torch.Tensor:
    """An array as a tensor with its channels first, if it has any."""
    assert isinstance(array, np.ndarray)
    if array.ndim == 3 and has_channels_last(array, usual=False):
        array = array.transpose(2, 0, 1)
    if array.dtype.kind == "u" and array.itemsize > 2:  # torch can do little with these
        array = array.astype(np.int64)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
