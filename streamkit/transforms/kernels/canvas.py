"""A PIL image that is really an array, so that a library's own transform can run on our kernels.

The library draws its numbers and calls Pillow's methods as it always does, which is why the random
choices cannot differ. A method with no kernel here loads the pixels, and is then Pillow's own.
"""

import contextlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from streamkit.decode.pixels import Pixels
from streamkit.decode.resize import resized
from streamkit.transforms.kernels import colour
from streamkit.util.optional import opencv

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}

# OpenCV is three times as fast as torch, but does not smooth, so it may shrink only this much.
_MOST_SHRINKING = 1.15

# Pillow puts a pixel's centre at one half, and OpenCV at zero.
_TO_PILLOW = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
# The small excess settles ties between two nearest pixels as Pillow does.
_FROM_PILLOW = np.array([[1, 0, -0.4999], [0, 1, -0.4999], [0, 0, 1]])

_FILTER_NAMES: dict[int | None, str] = {number: name for name, number in FILTERS.items()}
_COEFFICIENTS: dict[object, int] = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}


class Canvas(Image.Image):
    """RGB `pixels`. Without `fast`, every result is exactly Pillow's."""

    def __init__(self, pixels: Pixels, fast: bool) -> None:
        super().__init__()
        self.pixels = pixels
        self._fast = fast
        self._cv2 = opencv() if fast else None
        self._loaded = False
        # As Pillow's guide to writing an image plugin has them set.
        self._mode = "RGB"
        self._size = pixels.size[::-1]

    def load(self) -> Any:
        if not self._loaded:
            self._loaded = True
            self.im = self.pixels.to_pillow().im
        return super().load()

    def crop(self, box: tuple[float, float, float, float] | None = None) -> Image.Image:
        left, top, right, bottom = map(round, box or (0, 0, *self.size))
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            return super().crop(box)  # it pads, or complains
        return self._with(self.pixels.cropped(top, left, bottom - top, right - left))

    def resize(
        self, size: Any, resample: int | None = None, *more: Any, **named: Any
    ) -> Image.Image:
        if not self._fast or more or named or resample not in _FILTER_NAMES:
            return super().resize(size, resample, *more, **named)
        return self._with(quickly_resized(self.pixels, (size[1], size[0]), _FILTER_NAMES[resample]))

    def transform(
        self,
        size: tuple[int, int],
        method: Any,
        data: Sequence[Any] | None = None,
        resample: int = Image.Resampling.NEAREST,
        fill: int = 1,
        fillcolor: float | tuple[float, ...] | str | None = None,
    ) -> Image.Image:
        colours = (0, 0, 0) if fillcolor is None else fillcolor
        count = _COEFFICIENTS.get(method)
        if self._cv2 is None or not (count and data and isinstance(colours, tuple)):
            return super().transform(size, method, data, resample, fill, fillcolor)
        moved = _warped(self._cv2, self.pixels.interleaved(), size, data[:count], resample, colours)
        return self._with(Pixels(moved, self.pixels.form))

    def point(self, lut: Any, mode: str | None = None) -> Image.Image:
        if self._cv2 is not None and mode is None and isinstance(lut, list):
            with contextlib.suppress(TypeError, ValueError):  # not 768 levels from 0 to 255
                changed = colour.look_up(self._cv2, self.pixels.interleaved(), lut)
                return self._with(Pixels(changed, self.pixels.form))
        return super().point(lut, mode)

    def filter(self, filter: Any) -> Image.Image:
        if self._cv2 is None or filter is not ImageFilter.SMOOTH:
            return super().filter(filter)
        smoothed = colour.smooth(self._cv2, self.pixels.interleaved())
        return self._with(Pixels(smoothed, self.pixels.form))

    def _with(self, pixels: Pixels) -> "Canvas":
        return Canvas(pixels, self._fast)


def on_canvas(image: object, fast: bool) -> Canvas | None:
    """An 8-bit RGB image as a canvas. Without `fast`, only one that stands for a PIL image."""
    pixels = rgb_pixels(image) if fast or isinstance(image, Pixels) else None
    return Canvas(pixels, fast) if pixels and (fast or pixels.form == "pil") else None


def rgb_pixels(image: object) -> Pixels | None:
    """An 8-bit RGB image in a form that torchvision takes."""
    pixels = Pixels.of(image)
    return pixels if pixels and pixels.array.shape[2] == 3 and pixels.form != "array" else None


def off_canvas(result: object, canvas: Canvas) -> object:
    """What a step made of `canvas`, in the form that the canvas stood for."""
    if isinstance(result, Canvas):
        return Pixels(result.pixels.array, canvas.pixels.form, result.pixels.reduction)
    if canvas.pixels.form != "pil" and (pixels := Pixels.of(result)) is not None:
        return Pixels(pixels.array, canvas.pixels.form)
    return result


def pillow_resize(size: tuple[int, ...], filter: str, image: Image.Image) -> Image.Image:
    """Torchvision's ``Resize`` to a height and a width, or to a short side alone.

    Its own dispatch costs a tenth as much as decoding a small photograph, all under the GIL.
    """
    if len(size) == 2:
        return image.resize((size[1], size[0]), FILTERS[filter])
    width, height = image.size
    short = min(width, height)
    return image.resize(
        (int(size[0] * width / short), int(size[0] * height / short)), FILTERS[filter]
    )


def pillow_center_crop(height: int, width: int, image: Image.Image) -> Image.Image | None:
    """Torchvision's ``CenterCrop``. None if the image would have to be padded."""
    full_width, full_height = image.size
    if width > full_width or height > full_height:
        return None
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def as_pillow(image: object, arrays: bool, tensors: bool) -> object:
    """An 8-bit image marked to be handed on as a PIL image, if it is of a kind asked for."""
    is_array = isinstance(image, np.ndarray) or getattr(image, "form", "") == "array"
    if not (arrays if is_array else tensors):
        return image
    pixels = Pixels.of(np.atleast_3d(image) if isinstance(image, np.ndarray) else image)
    if pixels is None or pixels.array.shape[2] not in (1, 3):
        return image
    return Pixels(pixels.array, "pil", pixels.reduction)


def quickly_resized(pixels: Pixels, size: tuple[int, int], mode: str) -> Pixels:
    """The resize of ``fast=True``, to a height and a width."""
    height, width, channels = pixels.array.shape
    cv2 = opencv()
    if cv2 is None or pixels.reduction or max(height / size[0], width / size[1]) > _MOST_SHRINKING:
        return resized(pixels, size, mode)
    array = pixels.array if pixels.array.strides[1:] == (3, 1) else pixels.interleaved()
    interpolation = cv2.INTER_LINEAR if mode == "bilinear" else cv2.INTER_CUBIC
    result = cv2.resize(array, size[::-1], interpolation=interpolation)
    return Pixels(result.reshape(*size, channels), pixels.form)  # OpenCV drops an axis of one


def _warped(
    cv2: ModuleType,
    image: np.ndarray,
    size: tuple[int, int],
    coefficients: Sequence[float],
    resample: int,
    fill: tuple[float, ...],
) -> np.ndarray:
    """Pillow's affine or perspective warp, whose `coefficients` lead from result to `image`."""
    is_affine = len(coefficients) == 6
    last_row = [0, 0, 1] if is_affine else [1]
    matrix = _FROM_PILLOW.dot(np.array([*coefficients, *last_row]).reshape(3, 3)).dot(_TO_PILLOW)
    move, matrix = (cv2.warpAffine, matrix[:2]) if is_affine else (cv2.warpPerspective, matrix)
    nearest = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
    if resample == Image.Resampling.NEAREST:
        return move(image, matrix, size, flags=nearest, borderValue=fill)
    smoothly = cv2.INTER_LINEAR if resample == Image.Resampling.BILINEAR else cv2.INTER_CUBIC
    # Pillow never blends the fill into the edge.
    result = move(
        image, matrix, size, flags=cv2.WARP_INVERSE_MAP | smoothly, borderMode=cv2.BORDER_REPLICATE
    )
    outside = move(np.zeros(image.shape[:2], np.uint8), matrix, size, flags=nearest, borderValue=1)
    cv2.bitwise_and(result, (0, 0, 0, 0), result, outside)
    return cv2.bitwise_or(result, (*fill, 0), result, outside) if any(fill) else result
