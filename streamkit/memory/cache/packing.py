"""Smaller forms of images and masks, for a cache whose entries would not all fit.

Each `packed` value is a recipe for pickle: a function that gives the value back, and its arguments.
"""

import io
from collections.abc import Callable

import numpy as np
import zstandard
from PIL import Image

from streamkit.util.optional import opencv

Recipe = tuple[Callable[..., object], tuple[object, ...]]

_LEAST_BYTES = 4096
# Packing holds a few copies for a moment, outside the budget.
_MOST_BYTES = 32 << 20
_MOST_CHANNELS = 4
_JPEG_QUALITY = 95
_JPEG_LONGEST_SIDE = 65_500
_LEAST_DECIBELS = 35
_FEW_COLOURS = 128
_BLOCK = 16  # rows
# Multiplying eight bytes by this, as one number, gives their running sums.
_ONES = np.uint64(0x0101_0101_0101_0101)


def packed(value: object) -> Recipe | None:
    """An image or array without loss, if it has no more than 8 bits of each value to keep."""
    if type(value) is Image.Image and value.mode in ("RGB", "L"):
        return _as_pillow, (np.asarray(value), value.info)
    if type(value) is not np.ndarray or value.ndim < 2:
        return None
    if not _LEAST_BYTES <= value.nbytes <= _MOST_BYTES:
        return None
    if (found := _in_eight_bits(value)) is None:
        return None
    pixels, divisor = found
    data = zstandard.compress(_differences(pixels).data, 1)
    return _unpacked, (data, value.shape, value.dtype, divisor)


class Lossy:
    """Stands for an RGB array in a pickle, from which it comes back with a little loss.

    If `half_will_do` it is kept as YUV 4:2:0 where that is close, and else with six bits of each
    value. Both come back far more quickly than JPEG.
    """

    def __init__(self, array: np.ndarray, half_will_do: bool) -> None:
        self._array = array
        self._half_will_do = half_will_do

    def __reduce__(self) -> Recipe:
        if self._half_will_do and (planes := _as_yuv(self._array)) is not None:
            # As a vector, which is not packed again.
            return _from_yuv, (planes.ravel(), *self._array.shape[:2])
        if self._half_will_do and self._array.nbytes <= _MOST_BYTES:
            return _from_six_bits, (_as_six_bits(self._array),)
        stream = io.BytesIO()
        Image.fromarray(self._array).save(stream, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        return _from_jpeg, (stream.getvalue(),)

    @staticmethod
    def takes(array: np.ndarray) -> bool:
        """Whether it is a photograph. One of few colours may be a mask, and packs well anyway."""
        is_large = array.nbytes >= _LEAST_BYTES
        fits = is_large and array.shape[2] == 3 and max(array.shape) <= _JPEG_LONGEST_SIDE
        return fits and Image.fromarray(array).getcolors(_FEW_COLOURS) is None


def _as_yuv(array: np.ndarray) -> np.ndarray | None:
    if (cv2 := opencv()) is None:
        return None
    height, width, _ = array.shape
    even = cv2.copyMakeBorder(array, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    planes = cv2.cvtColor(even, cv2.COLOR_RGB2YUV_I420)
    # OpenCV takes its colour from the first of four pixels, and their mean is nearer by 3 dB.
    means = cv2.blur(even, (2, 2), anchor=(0, 0))
    planes[len(even) :] = cv2.cvtColor(means, cv2.COLOR_RGB2YUV_I420)[len(even) :]
    return planes if cv2.PSNR(array, _from_yuv(planes, height, width)) >= _LEAST_DECIBELS else None


def _from_yuv(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    if (cv2 := opencv()) is None:
        raise ImportError("OpenCV, which packed this entry, is no longer installed")
    planes = planes.reshape(-1, width + width % 2)
    return cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_I420)[:height, :width]


def _as_six_bits(array: np.ndarray) -> np.ndarray:
    planes = array.transpose(2, 0, 1).astype(np.uint16)
    return ((planes * 63 + 127) // 255).astype(np.uint8)


def _from_six_bits(planes: np.ndarray) -> np.ndarray:
    return (planes * 4 + planes // 16).transpose(1, 2, 0)


def _from_jpeg(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data), formats=["JPEG"]))


def _as_pillow(array: np.ndarray, info: dict[str | tuple[int, int], object]) -> Image.Image:
    image = Image.fromarray(array).copy()  # or a grey one would be read-only
    image.info = info
    return image


def _in_eight_bits(array: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Bytes that give exactly this array once they are divided by the number, if there are any."""
    if array.dtype == np.uint8:
        return array, 1
    for divisor in {"b": [1], "i": [1], "u": [1], "f": [255, 1]}.get(array.dtype.kind, []):
        with np.errstate(all="ignore"):
            pixels = (array if divisor == 1 else np.rint(array * divisor)).astype(np.uint8)
        if _widened(pixels, array.dtype, divisor).tobytes() == array.tobytes():
            return pixels, divisor
    return None


def _widened(pixels: np.ndarray, dtype: np.dtype, divisor: int) -> np.ndarray:
    array = pixels.astype(dtype, copy=False)
    if divisor != 1:
        array /= divisor
    return array


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] <= _MOST_CHANNELS


def _differences(pixels: np.ndarray) -> np.ndarray:
    """Planes of small numbers, which compress well.

    Green is taken from red and blue, each row from the one below, and each byte from the next in
    its word.
    """
    planes = np.array(
        pixels.transpose(2, 0, 1) if _has_channels_last(pixels.shape) else pixels, order="C"
    )
    if planes.ndim == 3 and len(planes) == 3:
        planes[::2] -= planes[1]
    planes[..., 1:, :] -= planes[..., :-1, :].copy()
    words = _words_of(planes)
    words -= words << np.uint64(8)
    return planes


def _words_of(planes: np.ndarray) -> np.ndarray:
    """A view of contiguous bytes, eight at a time, without the few that are left over."""
    return np.frombuffer(planes, np.uint64, planes.size // 8)


def _summed(differences: np.ndarray) -> np.ndarray:
    """Running sums along each word, and then of rows. NumPy's own take ten times as long."""
    sums = differences.copy()
    words = _words_of(sums)
    words *= _ONES
    for row in range(1, _BLOCK):
        lower = sums[..., row::_BLOCK, :]
        lower += sums[..., row - 1 : -1 : _BLOCK, :]
    for top in range(_BLOCK, sums.shape[-2], _BLOCK):
        sums[..., top : top + _BLOCK, :] += sums[..., top - 1 : top, :]
    return sums


def _unpacked(data: bytes, shape: tuple[int, ...], dtype: np.dtype, divisor: int) -> np.ndarray:
    is_interleaved = _has_channels_last(shape)
    stored = (shape[2], *shape[:2]) if is_interleaved else shape
    differences = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(stored)
    planes = _summed(differences)
    if planes.ndim == 3 and len(planes) == 3:
        planes[::2] += planes[1]
    return _widened(np.stack(list(planes), axis=2) if is_interleaved else planes, dtype, divisor)
