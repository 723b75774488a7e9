"""Pillow's colour changes, by OpenCV. Images are contiguous RGB arrays with their channels last."""

from types import ModuleType

import numpy as np

_LUMA = np.array([0.299, 0.587, 0.114])
# Pillow rounds a blend down, and OpenCV to the nearest.
_DOWN = -0.499


def brightness(cv2: ModuleType, image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=factor, beta=_DOWN)


def contrast(cv2: ModuleType, image: np.ndarray, factor: float) -> np.ndarray:
    grey = int(_LUMA @ cv2.mean(image)[:3] + 0.5)
    return cv2.addWeighted(image, factor, image, 0, grey * (1 - factor) + _DOWN)


def saturation(cv2: ModuleType, image: np.ndarray, factor: float) -> np.ndarray:
    matrix = np.full((3, 4), _DOWN, np.float32)
    matrix[:, :3] = factor * np.eye(3) + (1 - factor) * _LUMA
    return cv2.transform(image, matrix)


def hue(cv2: ModuleType, image: np.ndarray, turn: float) -> np.ndarray:
    """`turn` is a share of the colour circle."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    rows = hsv.reshape(len(hsv), -1)
    shift = np.zeros(rows.shape[1], np.uint8)
    shift[::3] = int(turn * 255) % 256
    rows += shift  # it wraps round, and is quicker than adding to every third byte
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, hsv)


def look_up(cv2: ModuleType, image: np.ndarray, table: list[int]) -> np.ndarray:
    """`table` has 256 new levels for each channel in turn."""
    levels = np.frombuffer(bytes(table), np.uint8).reshape(3, 256)
    if table[:256] == table[256:512] == table[512:]:
        return cv2.LUT(image, levels[0])
    return cv2.LUT(image, np.ascontiguousarray(levels.T)[None])


def blur(cv2: ModuleType, image: np.ndarray, size: tuple[int, int], sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, size, sigma, borderType=cv2.BORDER_REFLECT_101)


def smooth(cv2: ModuleType, image: np.ndarray) -> np.ndarray:
    """Pillow's ``SMOOTH`` filter, which leaves the outermost pixels as they are."""
    weights = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
    result = cv2.filter2D(image, -1, weights)
    result[[0, -1]] = image[[0, -1]]
    result[:, [0, -1]] = image[:, [0, -1]]
    return result
