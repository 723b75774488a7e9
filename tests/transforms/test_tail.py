"""The batch's tail."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import streamkit as sk
from tests.data import images, write_zip
from tests.transforms.comparing import as_written, two_epochs, write_photographs

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


def endings(m):
    normalize, floats = m.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]), m.ToTensor()
    return [
        [floats, normalize, m.RandomErasing()],
        [floats, m.RandomErasing(0.9, value=(0.1, 0.5, 1)), normalize],
        [floats, m.RandomErasing(value="random"), normalize, m.RandomErasing(1, value=2)],
        [floats, m.RandomErasing(1, (0.99, 1), (9, 9))],  # no box fits
        [m.PILToTensor(), m.RandomErasing(1, value=7), m.ConvertImageDtype(torch.float32)],
    ]


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("ending", range(5))
@pytest.mark.parametrize("workers", [0, 2])
def test_erasing_is_batched_and_equals_the_pipeline(tmp_path, module, ending, workers):
    steps = [module.Resize((20, 24)), module.RandomHorizontalFlip(), *endings(module)[ending]]
    data = sk.ImageDataset(write_photographs(tmp_path / "a.zip"), module.Compose(steps))
    torch.testing.assert_close(
        two_epochs(data, num_workers=workers), as_written(data), rtol=0, atol=1e-5
    )
    assert "RandomErasing" in data.explain().split("each batch:")[1].splitlines()[0]


def test_images_of_different_sizes_are_still_told_apart(tmp_path):
    path = write_zip(tmp_path / "a.zip", {**images(["a.png"]), **images(["b.png"], (9, 9))})
    data = sk.ImageDataset(path, v1.Compose([v1.ToTensor(), v1.RandomErasing()]))
    with pytest.raises(ValueError, match=r"a\.png.*\(3, 30, 40\).*b\.png.*\(3, 9, 9\)"):
        list(sk.Loader(data, 2))


def test_large_images_of_a_given_size_are_normalised_as_torchvision_does(tmp_path):
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (3, 150, 170, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{n}.png")
    normalise = v1.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    transform = v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor(), normalise])
    plain = sk.ImageDataset(tmp_path, v1.PILToTensor(), labels=None, size=144)
    expected = normalise(torch.stack([image for image, _ in plain]).flip(3) / 255)
    loader = sk.Loader(sk.ImageDataset(tmp_path, transform, labels=None, size=144), 3)
    first, later = (next(iter(loader))[0] for _ in range(2))
    assert torch.equal(first, later) and torch.allclose(first, expected, atol=1e-5)


@pytest.mark.parametrize("size", [232, 233, 301])
def test_a_large_image_has_the_same_bits_wherever_it_lies_in_its_batch(tmp_path, size):
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (7, size, size, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{n}.png")
    transform = v1.Compose([v1.ToTensor(), v1.Normalize([0.485], [0.229])])
    data = sk.ImageDataset(tmp_path, transform, labels=None, size=size)
    ((together, _),) = sk.Loader(data, 7)
    assert torch.equal(together, torch.cat([image for image, _ in sk.Loader(data, 1)]))
