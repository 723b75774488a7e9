"""Pillow's change of hue, to the last bit, in two thirds of the time.

Its way back from HSV is the slow part. There each channel is the value times a factor that depends
only on hue and saturation, so one table holds all the factors.
"""

import functools

import numpy as np
from PIL import Image

# For each sixth of the colour circle, whether each channel is full, falling, least or rising.
_SECTORS = np.array([(0, 3, 2), (1, 0, 2), (2, 0, 3), (2, 1, 0), (3, 2, 0), (0, 2, 1), (0, 3, 2)])


def shift_hue(image: Image.Image, turn: float) -> Image.Image:
    """`turn` is a share of the colour circle."""
    hsv = image.convert("HSV")
    hue, saturation, value = (
        np.frombuffer(hsv.tobytes("raw", band), np.uint8) for band in hsv.getbands()
    )
    planes = from_hsv(hue + np.uint8(int(turn * 255) % 256), saturation, value)
    bands = [Image.frombuffer("L", image.size, plane, "raw", "L", 0, 1) for plane in planes]
    return Image.merge("RGB", bands)


def from_hsv(hue: np.ndarray, saturation: np.ndarray, value: np.ndarray) -> list[np.ndarray]:
    index = (hue.astype(np.uint16) << 8 | saturation).astype(np.intp)
    levels, planes = value.astype(np.float64), []
    for factors in _factors():
        channel = factors.take(index, mode="wrap")  # the mode that checks least
        channel *= levels
        channel += 0.5
        planes.append(channel.astype(np.uint8))
    return planes


@functools.cache
def agrees_with_pillow() -> bool:
    """Whether this build of Pillow rounds as `from_hsv` does."""
    hue, saturation = np.indices((256, 256), np.uint8).reshape(2, -1)
    for value in (np.full_like(hue, 254), hue * np.uint8(7) + saturation * np.uint8(13)):
        triples = np.stack([hue, saturation, value], axis=1).tobytes()
        theirs = np.asarray(Image.frombytes("HSV", (len(hue), 1), triples).convert("RGB"))[0]
        if not np.array_equal(theirs.T, from_hsv(hue, saturation, value)):
            return False
    return True


@functools.cache
def _factors() -> np.ndarray:
    """By channel, and by hue times 256 plus saturation. The types are those of Pillow's C code."""
    sector, within = np.divmod(np.arange(256) * 6.0 / 255.0, 1)
    part = within.astype(np.float32)[:, None]
    strength = (np.arange(256) / 255.0).astype(np.float32)
    falling = 1.0 - (strength * part).astype(np.float64)
    rising = 1.0 - strength * (1.0 - part.astype(np.float64))
    least = 1.0 - strength.astype(np.float64)
    kinds = np.stack(np.broadcast_arrays(1.0, falling, least, rising))
    return kinds[_SECTORS[sector.astype(int)].T, np.arange(256)].reshape(3, -1)
