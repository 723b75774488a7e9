"""Giving a whole sample to one transform, in the form that its library expects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from streamkit.datasets import steps


def check(transform: Any) -> None:
    for step in [] if transform is None else steps.flatten(transform):
        if steps.kind(step) not in ("", "Lambda") and not steps.is_v2(step):
            raise TypeError(
                f"A StreamDataset's transform gets a dict, which torchvision's v1 "
                f"{steps.kind(step)} cannot take. Import it from torchvision.transforms.v2."
            )


def apply(transform: Any, sample: Any) -> Any:
    if isinstance(sample, Mapping):
        if steps.is_from("albumentations", transform):
            return _albumentations(transform, sample)
        if steps.is_from("monai", transform):
            return transform(_for_monai(sample))
    return transform(sample)


def kind(value: Any) -> str:
    """ "image" or "mask" for what those decoders give, and otherwise ""."""
    cls = type(value)
    return cls.__name__.lower() if cls.__module__.startswith("torchvision.tv_tensors.") else ""


def _albumentations(transform: Any, sample: Mapping[str, Any]) -> dict[str, Any]:
    """It knows one image and one mask by name. Others have to be declared to it."""
    arguments, fields, extra = {}, {}, {}
    for field, value in sample.items():
        if (role := kind(value)) in ("image", "mask"):
            name = role if role not in arguments else f"streamkit_{field}"
            array = value.numpy()
            arguments[name] = array.transpose(1, 2, 0).copy() if role == "image" else array
            fields[name] = field
            if name != role:
                extra[name] = role
    for field in set(getattr(transform, "available_keys", ())) & sample.keys():
        if field not in (*arguments, *fields.values()) and sample[field] is not None:
            arguments[field], fields[field] = sample[field], field
    if extra:
        transform.add_targets(extra)
    result = transform(**arguments)
    return {**sample, **{field: result[name] for name, field in fields.items()}}


def _for_monai(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Images, masks and volumes as channel-first MetaTensors, which carry their own affine."""
    from monai.data import MetaTensor

    result = dict(sample)
    for field, value in sample.items():
        if kind(value) in ("image", "mask"):
            data, affine = value.as_subclass(torch.Tensor), None
            data = data[None] if data.ndim == 2 else data
        elif isinstance(value, np.ndarray) and f"{field}_affine" in sample:
            # Torch can do little with unsigned types wider than a byte.
            wide = value.dtype.kind == "u" and value.itemsize > 1
            data = torch.from_numpy(
                value.astype(np.int64 if value.itemsize > 2 else np.int32) if wide else value
            )
            data = data.movedim(-1, 0) if data.ndim == 4 else data[None]
            affine = torch.from_numpy(result.pop(f"{field}_affine"))
        else:
            continue
        result[field] = MetaTensor(data, affine, {"original_channel_dim": 0})
    return result
