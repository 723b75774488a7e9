"""Torchvision's containers and presets opened up into steps, and how v1 and v2 take a sample."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from PIL import Image

from streamkit.decode.pixels import Form, Pixels, restored
from streamkit.decode.roles import Role, role_by_type
from streamkit.transforms.adapters.torchvision.step import (
    CHOOSERS,
    PACKAGE,
    TAKE_ARRAYS,
    TorchvisionStep,
    as_planes,
)
from streamkit.transforms.kernels.canvas import as_pillow
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import (
    Sample,
    Spatial,
    for_each_object,
    has_channels_last,
    height_and_width,
)
from streamkit.transforms.step import Adapter, Step, StepOptions, Transform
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


class V1Step(TorchvisionStep):
    """A step of ``torchvision.transforms``, which takes one image and so cannot move a mask."""

    def __init__(self, transform: Transform, members: Sequence[Sequence[Step]] = ()) -> None:
        super().__init__(transform, members)
        self.takes = "image" if self.kind else "sample"  # a subclass may be for whole samples
        self.moves = self.moves and self.kind not in ("", "Lambda")

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.value = self.on_image(sample.value, draws)

    def receive(self, image: object, decoded_here: bool) -> object:
        """Make a PIL image of an array that the step cannot take, or of an image decoded here."""
        takes_arrays = self.kind in TAKE_ARRAYS or self.kind in ("", "Lambda")
        image = as_pillow(image, arrays=not takes_arrays, tensors=decoded_here)
        return as_planes(image) if isinstance(image, np.ndarray) and not takes_arrays else image


class V2Step(TorchvisionStep):
    """A step of ``transforms.v2``, which gets each value in the type that its role calls for."""

    is_v2 = True

    def __init__(self, transform: Transform, members: Sequence[Sequence[Step]] = ()) -> None:
        super().__init__(transform, members)
        self._goes_by_type = self.kind == "ToDtype" and isinstance(transform.dtype, dict)
        is_for_images = self.known or self.kind == "Lambda"
        self.takes = "either" if is_for_images and not self._goes_by_type else "sample"
        self.moves |= self.kind == "ToTensor"  # which changes a mask that it takes for an image
        self.casts_masks = self.kind == "ConvertImageDtype"

    def __call__(self, sample: Sample, draws: Draws) -> None:
        if sample.lone or (self.kind == "Lambda" and self.options.on_objects):
            sample.value = self.on_image(sample.value, draws)
        else:
            self._on_sample(sample, draws)

    def configure(self, options: StepOptions) -> None:
        super().configure(options)
        if options.on_objects and self.kind == "SanitizeBoundingBoxes":
            # By default it would filter only the labels.
            own = self.transform
            self.transform = type(own)(own.min_size, own.min_area, labels_getter=_of_each_object)

    def _as_written(self, image: object, draws: Draws) -> object:
        image = restored(image)
        if isinstance(image, np.ndarray) and self.known:
            image = self._array_as_image(image)
        return self.run(self._ready_for_to_tensor(image), draws)

    def _on_sample(self, sample: Sample, draws: Draws) -> None:
        values = sample.spatial(self.library.names)
        pictures = (value.data for value in values if value.role is Role.IMAGE)
        canvas = next(map(height_and_width, pictures), None)
        values = [self._reconsidered(sample, value) for value in values]
        typed = [self._typed(value, canvas) for value in values]
        # It may need the labels too, as SanitizeBoundingBoxes does.
        if self.takes == "sample" or not (values or self.moves):
            for value, data in zip(values, typed, strict=True):
                is_plain_image = value.role is Role.IMAGE and _was_typed(value, data)
                if not (self._goes_by_type and is_plain_image):
                    sample.put(value.path, data)
            sample.value = self.run(sample.value, draws)
        elif values:
            results = self.run(typed, draws)
            assert isinstance(results, list)
            for value, given, result in zip(values, typed, results, strict=True):
                unwrap = _was_typed(value, given) and self.kind != "ToImage"
                sample.put(value.path, _untyped(result) if unwrap else result)

    def _typed(self, value: Spatial, canvas: tuple[int, int] | None) -> object:
        from torchvision import tv_tensors

        data = value.data
        if value.role is Role.IMAGE:
            if isinstance(data, np.ndarray):
                data = self._array_as_image(data)
            if isinstance(data, torch.Tensor) and role_by_type(data) is None:
                data = tv_tensors.Image(data.as_subclass(torch.Tensor))
            return self._ready_for_to_tensor(data)
        if role_by_type(data) is not None:
            return data
        if value.role is Role.BOXES:
            boxes = torch.as_tensor(data).reshape(-1, 4)
            return tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=canvas or (0, 0))
        if isinstance(data, torch.Tensor):
            return tv_tensors.Mask(data.as_subclass(torch.Tensor))
        mask = as_planes(np.array(data) if isinstance(data, Image.Image) else data)
        # Torch can do little with uint16. An image keeps it only since it says what white is.
        return tv_tensors.Mask(mask.int() if mask.dtype is torch.uint16 else mask)

    def _reconsidered(self, sample: Sample, value: Spatial) -> Spatial:
        """A value of no stated role stays a second image if v2 on its own would take it for one."""
        data = value.data
        is_converted = isinstance(data, np.ndarray) and self.kind in TAKE_ARRAYS
        unlike_a_mask = isinstance(data, np.ndarray) and (data.ndim > 2 or data.dtype.kind == "f")
        if value.guessed and (isinstance(data, Image.Image) or (is_converted and unlike_a_mask)):
            sample.roles = {**sample.roles, value.path: Role.IMAGE}
            return value._replace(role=Role.IMAGE)
        return value

    def _array_as_image(self, array: np.ndarray) -> object:
        if self.kind not in TAKE_ARRAYS:
            return as_planes(array)
        if array.ndim == 3 and not has_channels_last(array, usual=True):
            return array.transpose(1, 2, 0)
        return array

    def _ready_for_to_tensor(self, image: object) -> object:
        """``ToTensor`` passes tensors by, where the user expects floats from 0 to 1."""
        if self.kind == "ToTensor" and (pixels := Pixels.of(image)) and pixels.form == "image":
            return pixels.array
        return image

    def _converts_to_tensor(self, form: Form) -> bool:
        return form != "tensor"


def _of_each_object(sample: tuple[object, Mapping[str, object]]) -> list[torch.Tensor]:
    return list(for_each_object(sample[1]).values())


def _was_typed(value: Spatial, given: object) -> bool:
    """Whether a plain tensor was wrapped only for this step."""
    return isinstance(value.data, torch.Tensor) and given is not value.data


def _untyped(result: object) -> object:
    return result.as_subclass(torch.Tensor) if isinstance(result, torch.Tensor) else result
