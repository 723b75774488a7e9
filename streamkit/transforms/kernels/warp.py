"""Pillow's affine and perspective warps, by OpenCV."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
from PIL import Image

# Pillow puts a pixel's centre at one half, and OpenCV at zero.
_TO_PILLOW = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
# The small excess settles ties between two nearest pixels as Pillow does.
_FROM_PILLOW = np.array([[1, 0, -0.4999], [0, 1, -0.4999], [0, 0, 1]])


def warp(
    cv2: ModuleType,
    image: np.ndarray,
    size: tuple[int, int],
    coefficients: Sequence[float],
    resample: int,
    fill: tuple[float, ...],
) -> np.ndarray:
    """Six or eight `coefficients` take each pixel of the result to its place in `image`."""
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
