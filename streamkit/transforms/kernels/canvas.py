"""A PIL image that is really an array, so that a library's own transform can run on our kernels.

The library draws its numbers and calls Pillow's methods as it always does, which is why the random
choices cannot differ. A method with no kernel here loads the pixels, and is then Pillow's own.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageFilter

from streamkit.decode.pixels import Pixels
from streamkit.transforms.kernels import colour
from streamkit.transforms.kernels.resize import quickly_resized
from streamkit.transforms.kernels.warp import warp
from streamkit.util.opencv import opencv

_FILTERS: dict[int | None, str] = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}
_COEFFICIENTS: dict[object, int] = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}
_FLIP_CODES = {Image.Transpose.FLIP_LEFT_RIGHT: 1, Image.Transpose.FLIP_TOP_BOTTOM: 0}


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
        if not self._fast or more or named or resample not in _FILTERS:
            return super().resize(size, resample, *more, **named)
        return self._with(quickly_resized(self.pixels, (size[1], size[0]), _FILTERS[resample]))

    def transpose(self, method: Image.Transpose) -> Image.Image:
        if self._cv2 is None or method not in _FLIP_CODES:
            return super().transpose(method)
        flipped = self._cv2.flip(self.pixels.interleaved(), _FLIP_CODES[method])
        return self._with(Pixels(flipped, self.pixels.form))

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
        moved = warp(self._cv2, self.pixels.interleaved(), size, data[:count], resample, colours)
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
