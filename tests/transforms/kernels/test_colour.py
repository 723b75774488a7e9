import colorsys

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import functional as F

from streamkit.transforms.kernels import colour
from tests.transforms.comparing import photograph


def pictures():
    photo = np.array(photograph(3, (90, 70)))
    return [photo, photo // 3 + 40, np.full_like(photo, 77), photo[:4, :5].copy()]


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "sharpness"])
def test_blends_are_within_a_level_or_two_of_pillows(name):
    for image in pictures():
        for factor in np.random.default_rng(0).uniform(0, 2, 8):
            theirs = np.array(getattr(F, f"adjust_{name}")(Image.fromarray(image), factor))
            assert np.abs(getattr(colour, name)(cv2, image, factor) - theirs.astype(int)).max() <= 2


@pytest.mark.parametrize("name, most", [("autocontrast", 1), ("equalize", 0)])
def test_histogram_changes_are_pillows_and_leave_their_input_alone(name, most):
    for image in pictures():
        before, theirs = image.copy(), np.array(getattr(F, name)(Image.fromarray(image)))
        assert np.abs(getattr(colour, name)(cv2, image) - theirs.astype(int)).max() <= most
        assert np.array_equal(image, before)


def test_posterizing_is_pillows():
    image = pictures()[0]
    for bits in range(1, 9):
        theirs = F.posterize(Image.fromarray(image), bits)
        assert np.array_equal(colour.posterize(image, bits), theirs)


@pytest.mark.parametrize("turn", [0, 0.02, -0.08, 0.1, -0.17, 1 / 3, -0.4, 0.5, -0.5])
def test_a_turn_of_hue_is_that_of_hsv(turn):
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    shift = int(turn * 255) / 255
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3).astype(float))
    expected = [colorsys.hsv_to_rgb((hue + shift) % 1, *rest) for hue, *rest in hsv]
    assert np.abs(colour.hue(cv2, image, turn).reshape(-1, 3) - expected).max() <= 1
