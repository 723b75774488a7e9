"""What is known about each torchvision transform.

Steps are recognised by exact type, since a subclass may do anything, but through its name:
importing torchvision costs seconds and 150 MB, which data without images should not pay.
"""

import copy
from typing import Any

import torch

# These change an image's type and none of its values.
CONVERSIONS = {"PILToTensor", "ToImage", "ToPureTensor"}
FLIPS = {"RandomHorizontalFlip", "RandomVerticalFlip"}
CROPS = {"RandomCrop", "RandomResizedCrop"}
BATCHABLE = CONVERSIONS | FLIPS | {"ToTensor", "ToDtype", "ConvertImageDtype", "Normalize"}

_CACHEABLE = CONVERSIONS | {"Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "Identity"}
_DETERMINISTIC = _CACHEABLE | (BATCHABLE - FLIPS) | {"ToPILImage", "FiveCrop", "TenCrop"}
# These draw only from torch, by the calls that `PrivateDraws` redirects.
RANDOM = FLIPS | {
    *("AugMix", "AutoAugment", "ColorJitter", "ElasticTransform", "GaussianBlur", "RandAugment"),
    *("RandomAdjustSharpness", "RandomAffine", "RandomAutocontrast", "RandomChannelPermutation"),
    *("RandomCrop", "RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomInvert"),
    *("RandomPerspective", "RandomPhotometricDistort", "RandomPosterize", "RandomResize"),
    *("RandomResizedCrop", "RandomRotation", "RandomShortestSize", "RandomSolarize"),
    *("RandomZoomOut", "ScaleJitter", "TrivialAugmentWide"),
}

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def kind(step: Any) -> str:
    """The name of a step's class if it is torchvision's own, and otherwise ""."""
    cls = type(step)
    return cls.__name__ if cls.__module__.startswith("torchvision.transforms.") else ""


def is_v2(step: Any) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2.")


def flatten(transform: Any) -> list[Any]:
    """The steps of a transform, with nested ``Compose`` opened up."""
    if not _is_sequence(transform):
        return [transform]
    return [step for child in _children(transform) for step in flatten(child)]


def held_by(dataset: Any) -> list[Any]:
    """The steps of every transform that a dataset holds, looking through wrappers."""
    found = []
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name in ("dataset", "datasets"):
            inner = value if isinstance(value, list | tuple) and name == "datasets" else [value]
            found += [step for one in inner for step in held_by(one)]
        elif callable(value):
            found += flatten(value)
    return found


def is_recognised(step: Any) -> bool:
    # v1's RandomChoice and RandomOrder draw from Python's generator, so they count as user code.
    chooses = kind(step) in ("RandomChoice", "RandomOrder") and is_v2(step)
    if _is_sequence(step) or chooses or kind(step) == "RandomApply":
        return all(is_recognised(child) for child in _children(step))
    return is_deterministic(step) or kind(step) in RANDOM


def is_deterministic(step: Any) -> bool:
    return kind(step) in _DETERMINISTIC


def is_batchable(step: Any) -> bool:
    return kind(step) in BATCHABLE


def is_cacheable(step: Any) -> bool:
    """Whether a step is deterministic and keeps 8-bit pixels."""
    return kind(step) in _CACHEABLE or (kind(step) == "ToDtype" and step.dtype is torch.uint8)


def is_from(library: str, value: Any) -> bool:
    """Whether `value` is of a class of `library`, or of a subclass."""
    return any(cls.__module__.startswith(f"{library}.") for cls in type(value).__mro__)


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


def _is_sequence(step: Any) -> bool:
    return kind(step) == "Compose" or type(step) is torch.nn.Sequential
