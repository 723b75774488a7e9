"""Images and measures for comparing a transform with itself, run another way."""

import functools

import numpy as np
import torch
from PIL import Image, ImageFilter

import streamkit as sk
from tests.data import encoded, picture, write_zip


@functools.cache
def photograph(seed, size=(200, 150)):
    """Smooth colours with fine detail on top, so that a shift of one pixel shows."""
    noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0]), np.uint8)
    detail = Image.fromarray(noise).filter(ImageFilter.GaussianBlur(1.2)).convert("RGB")
    sharp = np.array(picture(seed, size)) + 2.5 * (np.array(detail, float) - 128)
    return Image.fromarray(sharp.clip(0, 255).astype(np.uint8))


def write_photographs(path, count=8, size=(200, 150), **options):
    members = {
        f"{i}.jpg": encoded(photograph(i, size), "JPEG", quality=92, **options)
        for i in range(count)
    }
    return write_zip(path, members)


def one_epoch(data, field=0):
    (batch,) = sk.Loader(data, len(data), seed=3, num_workers=0)
    return batch[field]


def two_epochs(data, field=0, **options):
    """The cold epoch, which must equal the same one from the cache."""
    loader = sk.Loader(data, len(data), seed=3, **{"num_workers": 0, **options})
    ((cold,),) = ([batch[field]] for batch in loader)
    loader.set_epoch(0)
    ((cached,),) = ([batch[field]] for batch in loader)
    torch.testing.assert_close(cold, cached, rtol=0, atol=0)
    return cold


def as_written(data, field=0):
    """Every step run by its own library, on each sample, from the same seeds."""
    transform = data.transform
    return one_epoch(data.with_transform(lambda image: transform(image)), field)


def psnr(one, other, peak=1.0):
    """For each image of two batches."""
    assert (one.shape, one.dtype) == (other.shape, other.dtype)
    errors = ((one.float() - other.float()) / peak).square().flatten(1).mean(1)
    return -10 * errors.clamp(min=1e-10).log10()
