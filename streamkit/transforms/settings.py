"""A transform's settings as plain values: to notice an edit, and to name what a cache holds."""

import enum
from collections.abc import Mapping

import numpy as np
import torch

from streamkit.transforms.adapters import ADAPTERS
from streamkit.util.objects import class_in

_PACKAGES = (*(f"{adapter.package}." for adapter in ADAPTERS), "torch.nn.")
# What libraries change as they run, or when they are seeded.
_STATE = {"training", "params", "py_random", "random_generator", "seed", "R", "processors"}
_PLAIN = (int, float, str, bool, type(None), enum.Enum, torch.dtype)
# Anything longer or deeper is data rather than a setting, and stands for itself.
_LONGEST, _DEEPEST = 256, 12


def settings_of(value: object, depth: int = 0) -> object:
    """Something that is equal, and has an equal repr, for as long as `value` does the same."""
    if isinstance(value, _PLAIN):
        return value
    if depth > _DEEPEST:
        return id(value)
    if isinstance(value, np.ndarray | torch.Tensor):
        # As text, for an array may hold NaN, which equals nothing.
        return repr(value.tolist()) if np.prod(value.shape) <= _LONGEST else id(value)
    if isinstance(value, list | tuple | Mapping):
        if len(value) > _LONGEST:
            return id(value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(key, settings_of(item, depth + 1)) for key, item in items]
    kind = type(value)
    if not kind.__module__.startswith(_PACKAGES) or not hasattr(value, "__dict__"):
        return value
    if isinstance(value, torch.nn.Module) and class_in("torch.nn", value):
        return [settings_of(child, depth + 1) for child in value.children()] or value
    fields = {
        name: settings_of(item, depth + 1)
        for name, item in vars(value).items()
        if name[0] != "_" and name not in _STATE
    }
    if isinstance(value, torch.nn.Module):
        fields["children"] = [settings_of(child, depth + 1) for child in value.children()]
    return f"{kind.__module__}.{kind.__name__}", fields
