import io

import numpy as np
import pytest
from PIL import Image

from streamkit.decode.png import plain_indices
from tests.data import encoded


def mask(seed, mode):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 256, rng.integers(1, 400, 2), np.uint8)
    image = Image.frombytes(mode, values.shape[::-1], values.tobytes())
    if mode == "P":
        image.putpalette(rng.integers(0, 256, 768).tolist())
    return image


@pytest.mark.parametrize("mode", ["L", "P"])
def test_plain_masks_equal_what_pillow_opens(mode):
    for seed in range(10):
        data = encoded(mask(seed, mode), optimize=seed % 2, dpi=(72, 72))
        assert np.array_equal(plain_indices(data, ""), Image.open(io.BytesIO(data)))


def test_anything_else_is_left_to_pillow():
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(grey := mask(0, "L"))
    others = [encoded(grey.convert(mode)) for mode in ("1", "RGB", "LA", "I;16")]
    others += [encoded(grey, exif=exif), data[:-30], data[:20], data[:200] + b"xx" + data[202:]]
    assert [plain_indices(one, "") for one in others] == [None] * 8
