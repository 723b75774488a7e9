import numpy as np
import pytest
import torch
from torchvision import transforms as T

import streamkit as sk
from streamkit.transforms.plan import Plan, PlanOptions

FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
TAILS = [
    [T.PILToTensor()],
    [T.ToTensor()],
    [*FLIPS, T.PILToTensor()],
    [*FLIPS, T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])],
]


@pytest.mark.parametrize("steps", TAILS)
def test_the_tail_is_the_same_in_torch_and_numpy(steps):
    rng = np.random.default_rng(0)
    tail = Plan(T.Compose(steps), PlanOptions(draws_by_batch=True)).batch_tail("pil", 3)
    pixels = rng.integers(0, 256, (16, 3, 5, 7), np.uint8)
    flips = tail.choose_flips(rng.random((16, 2)))
    in_torch = tail.on_tensor(torch.from_numpy(pixels), torch.from_numpy(flips), tail.factors)
    assert np.array_equal(in_torch.numpy(), tail.apply(pixels, flips, np.empty))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_explained():
    with pytest.raises(ValueError, match="needs a GPU"):
        sk.Loader(range(3), device="cuda")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("steps", [*TAILS, [T.Lambda(lambda image: image), *TAILS[-1]]])
def test_batches_on_the_gpu_equal_those_on_the_cpu(small_zip, steps):
    data = sk.ImageDataset(small_zip, T.Compose(steps))
    here, there = (sk.Loader(data, 4, True, seed=1, device=name) for name in ("cpu", "cuda"))
    for _ in range(3):
        kept = []
        for batch in there:
            torch.cuda._sleep(10**7)  # a busy GPU is what would expose a buffer used too early
            kept.append(batch)
        for (images, labels), expected in zip(kept, here, strict=True):
            assert images.is_cuda and labels.is_cuda and torch.equal(labels.cpu(), expected[1])
            torch.testing.assert_close(images.cpu(), expected[0], atol=1e-6, rtol=0)
