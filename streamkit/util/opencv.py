"""OpenCV, where it is installed. Without it, ``fast=True`` keeps Pillow's warps and colours."""

import functools
import importlib
from types import ModuleType


@functools.cache
def opencv() -> ModuleType | None:
    try:
        return importlib.import_module("cv2")
    except ImportError:
        return None
