"""Torchvision's containers and presets, opened up into steps."""

from collections.abc import Callable

import torch

from streamkit.transforms.adapters.torchvision.kinds import CHOOSERS, PACKAGE
from streamkit.transforms.adapters.torchvision.v1 import V1Step
from streamkit.transforms.adapters.torchvision.v2 import V2Step
from streamkit.transforms.step import Adapter, Step, Transform
from streamkit.util.objects import class_in, is_from


class TorchvisionAdapter(Adapter):
    package = PACKAGE

    def steps(self, transform: Transform, expand: Callable[[Transform], list[Step]]) -> list[Step]:
        kind = class_in(PACKAGE, transform)
        if kind == "ImageClassification":
            return expand(_preset_as_steps(transform))
        members = []
        if kind == "Compose" or kind in CHOOSERS:
            members = [expand(child) for child in transform.transforms]
        if kind == "Compose":
            return [step for steps in members for step in steps]
        version = V2Step if is_from(f"{PACKAGE}.v2", transform) else V1Step
        return [version(transform, members)]


def _preset_as_steps(preset: Transform) -> Transform:
    """What ``weights.transforms()`` does."""
    from torchvision import transforms
    from torchvision.transforms import v2

    return transforms.Compose(
        [
            transforms.Resize(preset.resize_size, preset.interpolation, None, preset.antialias),
            transforms.CenterCrop(preset.crop_size),
            v2.PILToTensor(),  # which passes a tensor by
            transforms.ConvertImageDtype(torch.float32),
            transforms.Normalize(preset.mean, preset.std),
        ]
    )
