"""Resizing for ``fast=True``."""

from streamkit.decode.pixels import Pixels
from streamkit.decode.resize import resized
from streamkit.util.opencv import opencv

# OpenCV is three times as fast as torch, but does not smooth, so it may shrink only this much.
_MOST_SHRINKING = 1.15


def quickly_resized(pixels: Pixels, size: tuple[int, int], mode: str) -> Pixels:
    height, width, channels = pixels.array.shape
    cv2 = opencv()
    if cv2 is None or pixels.reduction or max(height / size[0], width / size[1]) > _MOST_SHRINKING:
        return resized(pixels, size, mode)
    array = pixels.array if pixels.array.strides[1:] == (3, 1) else pixels.interleaved()
    interpolation = cv2.INTER_LINEAR if mode == "bilinear" else cv2.INTER_CUBIC
    result = cv2.resize(array, size[::-1], interpolation=interpolation)
    return Pixels(result.reshape(*size, channels), pixels.form)  # OpenCV drops an axis of one
