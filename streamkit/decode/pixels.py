"""An 8-bit image as an array, which stands for it in the form that a transform expects."""

import sys
from typing import Literal, TypeAlias

import numpy as np
import torch
from PIL import Image

# How an image is held: by Pillow, as a plain tensor, as torchvision's subclass, or by NumPy.
Form = Literal["pil", "tensor", "image", "array"]
AnyImage: TypeAlias = Image.Image | torch.Tensor | np.ndarray

_MOST_CHANNELS = 4


class Pixels:
    """`array` is height by width by channels, with any strides. Nothing ever writes to it."""

    __slots__ = ("array", "form")

    def __init__(self, array: np.ndarray, form: Form) -> None:
        self.array = array
        self.form = form

    @classmethod
    def of(cls, image: object) -> "Pixels | None":
        """None for anything that `restore` could not give back as it was."""
        if isinstance(image, Pixels):
            return image
        if isinstance(image, Image.Image):
            return cls(interleaved_from(image), "pil") if image.mode in ("RGB", "L") else None
        form: Form
        if type(image) is np.ndarray and image.dtype == np.uint8 and image.ndim == 3:
            array, form = image, "array"
        elif isinstance(image, torch.Tensor) and (held_as := _tensor_form(image)):
            array, form = image.as_subclass(torch.Tensor).numpy().transpose(1, 2, 0), held_as
        else:
            return None
        return cls(array, form) if array.size and array.shape[2] <= _MOST_CHANNELS else None

    @classmethod
    def from_planes(cls, planes: np.ndarray, form: Form) -> "Pixels":
        return cls(planes.transpose(1, 2, 0), form)

    @property
    def planes(self) -> np.ndarray:
        """A view with the channels first."""
        return self.array.transpose(2, 0, 1)

    @property
    def is_planar(self) -> bool:
        """Whether each channel lies together in memory."""
        return abs(self.array.strides[2]) > abs(self.array.strides[1])

    def interleaved(self) -> np.ndarray:
        """A contiguous array with the channels last, which may be this one's own."""
        if not self.is_planar:
            return np.ascontiguousarray(self.array)
        result = np.empty(self.array.shape, np.uint8)
        for channel, plane in enumerate(self.planes):  # four times as fast as one assignment
            result[..., channel] = plane
        return result

    def restore(self) -> AnyImage:
        """The image in its form, in memory that a transform may overwrite."""
        if self.form == "pil":
            return self.to_pillow()
        if self.form == "array":
            array = self.interleaved()
            return array.copy() if np.may_share_memory(array, self.array) else array
        tensor = torch.from_numpy(self.planes.copy())
        if self.form == "tensor":
            return tensor
        from torchvision import tv_tensors

        return tv_tensors.Image(tensor)

    def to_pillow(self) -> Image.Image:
        height, width, channels = self.array.shape
        if self.is_planar or channels == 1:
            return from_planes(np.ascontiguousarray(self.planes))
        return Image.frombytes("RGB", (width, height), self.interleaved().data)


def restored(value: object) -> object:
    return value.restore() if isinstance(value, Pixels) else value


def interleaved_from(image: Image.Image) -> np.ndarray:
    """An RGB or grey image as a read-only array with the channels last."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def to_planes(image: Image.Image) -> np.ndarray:
    """An RGB or grey image as a channels-first array."""
    return np.ascontiguousarray(interleaved_from(image).transpose(2, 0, 1))


def from_planes(planes: np.ndarray) -> Image.Image:
    """The inverse of `to_planes`. The image has its own memory."""
    bands = [Image.frombuffer("L", plane.shape[::-1], plane, "raw", "L", 0, 1) for plane in planes]
    return Image.merge("RGB", bands) if len(bands) == 3 else bands[0].copy()


def _tensor_form(tensor: torch.Tensor) -> Form | None:
    # Importing torchvision costs seconds and 150 MB, which data without images should not pay.
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    form: Form
    if type(tensor) is torch.Tensor:
        form = "tensor"
    elif tv_tensors is not None and type(tensor) is tv_tensors.Image:
        form = "image"
    else:
        return None
    plain = tensor.as_subclass(torch.Tensor)
    return form if plain.dtype is torch.uint8 and plain.ndim == 3 and plain.is_cpu else None
