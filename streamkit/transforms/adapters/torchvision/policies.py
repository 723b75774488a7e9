"""``AutoAugment``, ``RandAugment`` and ``TrivialAugmentWide``, with their draws and our kernels.

Their colour changes are functions of Pillow's, which a `Canvas` cannot stand in for. So a copy of
the policy is given our version of the private function that applies one operation. A torchvision
without that function, or without the table, simply never calls ours.
"""

import copy
import functools
import types
from collections.abc import Callable
from types import ModuleType

import numpy as np

from streamkit.decode.pixels import Pixels
from streamkit.transforms.kernels import colour
from streamkit.transforms.kernels.canvas import Canvas
from streamkit.transforms.step import Transform
from streamkit.util.opencv import opencv

_V1_APPLY, _V2_APPLY, _V1_TABLE = (
    "_apply_op",
    "_apply_image_or_video_transform",
    "_augmentation_space",
)

_OPERATIONS: dict[str, Callable[[ModuleType, np.ndarray, float], np.ndarray]] = {
    "Brightness": lambda cv2, image, amount: colour.brightness(cv2, image, 1 + amount),
    "Color": lambda cv2, image, amount: colour.saturation(cv2, image, 1 + amount),
    "Contrast": lambda cv2, image, amount: colour.contrast(cv2, image, 1 + amount),
    "Sharpness": lambda cv2, image, amount: colour.sharpness(cv2, image, 1 + amount),
    "AutoContrast": lambda cv2, image, _: colour.autocontrast(cv2, image),
    "Equalize": lambda cv2, image, _: colour.equalize(cv2, image),
    "Posterize": lambda _, image, bits: colour.posterize(image, int(bits)),
    "Invert": lambda _, image, __: ~image,
}


def quicker(policy: Transform) -> Callable[[object], object]:
    """What gives the same as `policy`, or on a `Canvas` nearly the same."""
    own = copy.copy(policy)
    if table := getattr(policy, _V1_TABLE, None):
        # It builds a table of tensors for each image, and that never changes.
        vars(own)[_V1_TABLE] = functools.lru_cache(maxsize=1)(table)
    if apply := getattr(policy, _V2_APPLY, None):
        vars(own)[_V2_APPLY] = functools.partial(_apply, apply)
    forward = type(policy).forward
    if apply := forward.__globals__.get(_V1_APPLY):
        names = {**forward.__globals__, _V1_APPLY: functools.partial(_apply, apply)}
        vars(own)["forward"] = types.MethodType(types.FunctionType(forward.__code__, names), own)
    return own


def _apply(
    theirs: Callable[..., object], image: object, name: str, amount: float, **options: object
) -> object:
    if isinstance(image, Canvas) and name in _OPERATIONS and (cv2 := opencv()):
        changed = _OPERATIONS[name](cv2, image.pixels.interleaved(), amount)
        return Canvas(Pixels(changed, image.pixels.form), fast=True)
    return theirs(image, name, amount, **options)
