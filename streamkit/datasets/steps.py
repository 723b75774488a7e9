"""What is known about each torchvision transform.

Steps are recognised by exact type: a subclass may do anything.
"""

import copy
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2


def _both(names: str) -> frozenset[type]:
    """The classes of these names in v1 and v2, where this torchvision has them."""
    return frozenset(
        getattr(m, name) for m in (v1, v2) for name in names.split() if hasattr(m, name)
    )


SEQUENCES = _both("Compose") | {torch.nn.Sequential}
# These change an image's type and none of its values.
CONVERSIONS = _both("PILToTensor ToImage ToPureTensor")
FLIPS = _both("RandomHorizontalFlip RandomVerticalFlip")
TO_FLOAT = _both("ToTensor ToDtype ConvertImageDtype")
BATCHABLE = CONVERSIONS | FLIPS | TO_FLOAT | _both("Normalize")

_CACHEABLE = CONVERSIONS | _both("Resize CenterCrop Pad Grayscale RGB Identity")
_DETERMINISTIC = _CACHEABLE | (BATCHABLE - FLIPS) | _both("ToPILImage FiveCrop TenCrop")
# These draw only from torch, by the calls that `PrivateDraws` redirects.
RANDOM = FLIPS | _both(
    """AugMix AutoAugment ColorJitter ElasticTransform GaussianBlur RandAugment
    RandomAdjustSharpness RandomAffine RandomAutocontrast RandomChannelPermutation RandomCrop
    RandomEqualize RandomErasing RandomGrayscale RandomInvert RandomPerspective
    RandomPhotometricDistort RandomPosterize RandomResize RandomResizedCrop RandomRotation
    RandomShortestSize RandomSolarize RandomZoomOut ScaleJitter TrivialAugmentWide"""
)
# v1's RandomChoice and RandomOrder draw from Python's generator, so they count as user code.
_CONTAINERS = SEQUENCES | _both("RandomApply") | {v2.RandomChoice, v2.RandomOrder}

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def flatten(transform: Any) -> list[Any]:
    """The steps of a transform, with nested ``Compose`` opened up."""
    if type(transform) not in SEQUENCES:
        return [transform]
    return [step for child in _children(transform) for step in flatten(child)]


def is_recognised(step: Any) -> bool:
    if type(step) in _CONTAINERS:
        return all(is_recognised(child) for child in _children(step))
    return type(step) in _DETERMINISTIC or type(step) in RANDOM


def is_deterministic(step: Any) -> bool:
    return type(step) in _DETERMINISTIC


def is_cacheable(step: Any) -> bool:
    """Whether a step is deterministic and keeps 8-bit pixels."""
    return type(step) in _CACHEABLE or (type(step) is v2.ToDtype and step.dtype is torch.uint8)


def is_albumentations(step: Any) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(step).__mro__)


def arguments(step: Any) -> dict[str, Any]:
    """A copy of a step's settings. Its repr leaves some out."""
    fields = vars(step).items()
    return {name: copy.copy(value) for name, value in fields if name not in _MODULE_FIELDS}


def signature(step: Any) -> str:
    """Text that is equal for two cacheable steps only if they do the same."""
    return f"{type(step).__module__}.{type(step).__name__}{sorted(arguments(step).items())}"


def describe(step: Any) -> str:
    name = getattr(step, "__name__", type(step).__name__)
    size = getattr(step, "size", None) if is_recognised(step) else None
    return name if size is None else f"{name}({size})"


def _children(step: Any) -> list[Any]:
    return list(step if type(step) is torch.nn.Sequential else step.transforms)
