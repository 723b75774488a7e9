"""An 8-bit image as an array, which stands for it in the form that a transform expects."""

import math
import sys
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image

# How an image is held: by Pillow, as a plain tensor, as torchvision's subclass, or by NumPy.
Form = Literal["pil", "tensor", "image", "array"]
AnyImage: TypeAlias = Image.Image | torch.Tensor | np.ndarray

_MOST_CHANNELS = 4
_STRIP = 1 << 19  # pixels


class Reduction(NamedTuple):
    """An image is held `factor` times smaller. The rest is the box that is meant, at full size."""

    height: int
    width: int
    factor: float
    top: int = 0
    left: int = 0


class Pixels:
    """`array` is height by width by channels, with any strides. Nothing ever writes to it.

    With a `reduction`, it is good only for cropping and then resizing.
    """

    __slots__ = ("array", "form", "reduction")

    def __init__(self, array: np.ndarray, form: Form, reduction: Reduction | None = None) -> None:
        self.array = array
        self.form = form
        self.reduction = reduction

    @classmethod
    def of(cls, image: object, planar: bool = False) -> "Pixels | None":
        """None for anything that `restore` could not give back as it was.

        `planar` is the layout to choose if the pixels have to be copied anyway.
        """
        if isinstance(image, Pixels):
            return image
        if isinstance(image, Image.Image):
            if image.mode not in ("RGB", "L"):
                return None
            return cls(to_planes(image).transpose(1, 2, 0) if planar else _unpacked(image), "pil")
        form: Form
        if type(image) is np.ndarray and image.dtype == np.uint8 and image.ndim == 3:
            array, form = image, "array"
        elif isinstance(image, torch.Tensor) and (held_as := _tensor_form(image)):
            array, form = image.as_subclass(torch.Tensor).numpy().transpose(1, 2, 0), held_as
        else:
            return None
        return cls(array, form) if array.size and array.shape[2] <= _MOST_CHANNELS else None

    @classmethod
    def from_planes(
        cls, planes: np.ndarray, form: Form, reduction: Reduction | None = None
    ) -> "Pixels":
        return cls(planes.transpose(1, 2, 0), form, reduction)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the image that it stands for."""
        height, width = self.array.shape[:2] if self.reduction is None else self.reduction[:2]
        return height, width

    @property
    def planes(self) -> np.ndarray:
        """A view with the channels first."""
        return self.array.transpose(2, 0, 1)

    @property
    def is_planar(self) -> bool:
        """Whether each channel lies together in memory."""
        return abs(self.array.strides[2]) > abs(self.array.strides[1])

    def copy(self) -> "Pixels":
        """The same image in memory of its own."""
        return Pixels(self.array.copy(order="K"), self.form, self.reduction)

    def cropped(self, top: int, left: int, height: int, width: int) -> "Pixels":
        if self.reduction is None:
            return Pixels(self.array[top : top + height, left : left + width], self.form)
        _, _, factor, above, before = self.reduction
        part = Reduction(height, width, factor, above + top, before + left)
        return Pixels(self.array, self.form, part)

    def interleaved(self) -> np.ndarray:
        """A contiguous array with the channels last, which may be this one's own."""
        array = self.array
        if array.flags.c_contiguous:
            return array
        if (padded := self.padded()) is not None and (cv2 := _loaded_opencv()) is not None:
            return cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB)
        if not self.is_planar:
            return np.ascontiguousarray(array)
        if array.shape[2] == 3 and (cv2 := _loaded_opencv()) is not None:
            return cv2.merge(list(self.planes))
        result = np.empty(array.shape, np.uint8)
        for channel, plane in enumerate(self.planes):  # four times as fast as one assignment
            result[..., channel] = plane
        return result

    def write_planes(self, target: np.ndarray, mirrored: bool = False) -> None:
        """Copy the image into a contiguous channels-first array of any type."""
        cv2 = _loaded_opencv()
        if cv2 is None or self.is_planar or self.array.shape[2] != 3:
            target[...] = mirror(self.planes) if mirrored else self.planes
            return
        array = self.interleaved()
        planes = target if target.dtype == np.uint8 else np.empty(target.shape, np.uint8)
        cv2.split(cv2.flip(array, 1) if mirrored else array, list(planes))
        if planes is not target:
            target[...] = planes

    def planar(self) -> np.ndarray:
        """A contiguous array with the channels first, which may be this one's own."""
        if (planes := self.planes).flags.c_contiguous:
            return planes
        self.write_planes(planes := np.empty(planes.shape, np.uint8))
        return planes

    def padded(self) -> np.ndarray | None:
        """The pixels with their fourth byte, if they lie as the JPEG decoder writes them."""
        array, whole = self.array, self.array.base
        if not isinstance(whole, np.ndarray) or whole.shape[-1] != 4 or array.shape[2] != 3:
            return None
        if array.strides[1:] != (4, 1) or whole.size != array.size // 3 * 4:
            return None
        return (
            whole.reshape(*array.shape[:2], 4) if array.ctypes.data == whole.ctypes.data else None
        )

    def restore(self) -> AnyImage:
        """The image in its form, in memory that a transform may overwrite."""
        if self.form == "pil":
            return self.to_pillow()
        if self.reduction is not None:
            return Pixels(_unpacked(self.to_pillow()), self.form).restore()
        if self.form == "array":
            array = self.interleaved()
            return array.copy() if np.may_share_memory(array, self.array) else array
        self.write_planes(planes := np.empty(self.planes.shape, np.uint8))
        tensor = torch.from_numpy(planes)
        if self.form == "tensor":
            return tensor
        from torchvision import tv_tensors

        return tv_tensors.Image(tensor)

    def to_pillow(self) -> Image.Image:
        height, width, channels = self.array.shape
        if self.is_planar or channels == 1:
            image = from_planes(self.planar())
        else:
            image = Image.frombytes("RGB", (width, height), self.interleaved().data)
        if self.reduction is None:
            return image
        high, wide, factor, top, left = self.reduction
        box = left / factor, top / factor, (left + wide) / factor, (top + high) / factor
        return image.resize((wide, high), box=box)


def restored(value: object) -> object:
    return value.restore() if isinstance(value, Pixels) else value


def to_planes(image: Image.Image) -> np.ndarray:
    """An RGB or grey image as a channels-first array."""
    (width, height), channels = image.size, len(image.mode)
    if _is_large(image):
        planes = np.empty((channels, height, width), np.uint8)
        _copy_in_strips(image, planes.transpose(1, 2, 0))
        return planes
    # In this mode, each row comes as its red, then its green, then its blue.
    data = image.tobytes("raw", "RGB;L" if channels == 3 else "L")
    rows = np.ndarray((height, channels, width), np.uint8, data)
    # NumPy would let go of the GIL to copy, and winning it back takes longer than the copy.
    return np.ndarray((channels, height, width), np.uint8, bytearray(rows.swapaxes(0, 1).data))


def mirror(planes: np.ndarray) -> np.ndarray:
    """8-bit planes with left and right exchanged."""
    if planes.strides[-1] != 1 or (word := math.gcd(planes.shape[-1], 8)) == 1:
        return planes[..., ::-1]
    # Reversing words and swapping their bytes is three times as fast as reversing bytes.
    return planes.view(f">u{word}")[..., ::-1].astype(f"<u{word}", order="C").view(np.uint8)


def from_planes(planes: np.ndarray) -> Image.Image:
    """The inverse of `to_planes`. The image has its own memory."""
    bands = [Image.frombuffer("L", plane.shape[::-1], plane, "raw", "L", 0, 1) for plane in planes]
    return Image.merge("RGB", bands) if len(bands) == 3 else bands[0].copy()


def _loaded_opencv() -> ModuleType | None:
    """OpenCV rearranges bytes several times as fast, which alone is not worth importing it for."""
    cv2 = sys.modules.get("cv2")
    return cv2 if hasattr(cv2, "split") else None


def _unpacked(image: Image.Image) -> np.ndarray:
    """An array with the channels last, which may be read-only."""
    if _is_large(image):
        array = np.empty((image.height, image.width, len(image.mode)), np.uint8)
        _copy_in_strips(image, array)
        return array
    data = image.tobytes("raw", "L" if image.mode == "L" else "RGB")
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


def _is_large(image: Image.Image) -> bool:
    width, height = image.size
    return width * height > 8 * _STRIP and height > 1 and image.mode in ("L", "RGB")


def _copy_in_strips(image: Image.Image, target: np.ndarray) -> None:
    """Pillow holds the bytes that it hands over twice, for a moment."""
    rows = max(1, _STRIP // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        is_planar = target.strides[2] > target.strides[1]
        target[top : top + rows] = (
            to_planes(strip).transpose(1, 2, 0) if is_planar else _unpacked(strip)
        )


def _tensor_form(tensor: torch.Tensor) -> Form | None:
    # Importing torchvision costs seconds and 150 MB, which data without images should not pay.
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    form: Form
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        form = "tensor"
    elif tv_tensors is not None and type(tensor) is tv_tensors.Image:
        form = "image"
    else:
        return None
    plain = tensor.as_subclass(torch.Tensor)
    return form if plain.dtype is torch.uint8 and plain.ndim == 3 and plain.is_cpu else None
