"""The planned form of a pipeline against the pipeline as written."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

import streamkit as sk
from streamkit.transforms.adapters.torchvision.step import RANDOM
from streamkit.transforms.plan import Plan, PlanOptions
from streamkit.transforms.randomness import ThreadDraws
from tests.data import class_images, encoded, picture, write_zip

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

ARGUMENTS = {
    "ColorJitter": (0.4, 0.4, 0.4, 0.1),
    "GaussianBlur": (3,),
    "RandomAdjustSharpness": (2,),
    "RandomAffine": (20, (0.1, 0.1)),
    "RandomCrop": (12, 2),
    "RandomPosterize": (3,),
    "RandomResize": (10, 20),
    "RandomResizedCrop": (16,),
    "RandomRotation": (30,),
    "RandomShortestSize": ([10, 14],),
    "RandomSolarize": (100,),
    "ScaleJitter": ((20, 20),),
}


def random_pipeline(rng, flip_chances):
    def lib():
        return rng.choice([v1, v2])

    def geometry(count):
        makers = [
            lambda: lib().Resize(rng.choice([17, 24, (20, 26)]), rng.choice([0, 2, 3])),
            lambda: lib().CenterCrop(rng.choice([14, 16, 45])),
            lambda: lib().Pad(rng.randint(1, 3), rng.choice([0, 90])),
            lambda: lib().Grayscale(rng.choice([1, 3])),
            lambda: lib().RandomHorizontalFlip(rng.choice(flip_chances)),
            lambda: lib().RandomVerticalFlip(rng.choice(flip_chances)),
            lambda: lib().RandomCrop(12),
            lambda: lib().RandomResizedCrop(16),
            lambda: lib().ColorJitter(0.3, 0.3),
            lambda: v1.Lambda(lambda image: image),
        ]
        return [rng.choices(makers, [4, 3, 1, 1, 3, 2, 1, 1, 1, 0.5])[0]() for _ in range(count)]

    to_float = [v2.ToDtype(torch.float32, rng.random() < 0.8), lib().ConvertImageDtype(torch.float)]
    normalize = [lib().Normalize([0.4], [rng.uniform(0.2, 2)], rng.random() < 0.5)]
    parts = geometry(rng.randint(0, 3))
    if rng.random() < 0.5:
        parts += [lib().ToTensor(), *normalize * rng.randint(0, 2)]
    else:
        parts += [rng.choice([lib().PILToTensor(), v2.ToImage()]), *geometry(rng.randint(0, 2))]
        parts += [rng.choice(to_float), *normalize * rng.randint(0, 1)] * rng.randint(0, 1)
    parts += geometry(rng.random() < 0.2) + [v2.ToPureTensor()] * (rng.random() < 0.2)
    split = rng.randint(1, len(parts))
    return v1.Compose([lib().Compose(parts[:split]), *parts[split:]])


def assert_same(got, expected, pipeline):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), pipeline
    assert torch.allclose(got.float(), expected.float(), rtol=1e-6, atol=1e-5), pipeline


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return write_zip(tmp_path_factory.mktemp("plan") / "a.zip", class_images(4, classes=1))


@pytest.mark.parametrize("block", range(4))
def test_indexing_equals_the_pipeline_draw_for_draw(four, block):
    for seed in range(60 * block, 60 * block + 60):
        pipeline = random_pipeline(random.Random(seed), [0.3, 0.5])
        data = sk.ImageDataset(four, pipeline)
        torch.manual_seed(seed)
        expected = [pipeline(picture(i)) for i in range(4)]
        in_one_call = torch.utils.data.Subset(data, range(len(data))).__getitems__
        for read in (in_one_call, in_one_call, lambda ids, d=data: [d[i] for i in ids]):
            torch.manual_seed(seed)
            for (got, _), wanted in zip(read(range(4)), expected, strict=True):
                assert type(got) is type(wanted), pipeline
                assert_same(got, wanted, pipeline)


@pytest.mark.parametrize("block", range(4))
def test_loader_equals_the_pipeline_given_each_samples_seed(four, block):
    telling = sk.ImageDataset(four, lambda image: torch.initial_seed())
    ((sample_seeds, _),) = sk.Loader(telling, 4, seed=block, num_workers=0)
    for seed in range(60 * block, 60 * block + 60):
        # The tail draws its flips another way, so here they are certain.
        pipeline = random_pipeline(random.Random(seed), [0.0, 1.0])
        data = sk.ImageDataset(four, pipeline)
        # So do lone crops, which test_crops.py compares.
        data.__streamkit_pipeline__().plan.crop = None
        loader = sk.Loader(data, 4, seed=block, num_workers=0)
        for _ in ("cold", "cached"):
            loader.set_epoch(0)
            ((batch, _),) = loader
            for i, sample_seed in enumerate(sample_seeds.tolist()):
                torch.manual_seed(sample_seed)
                assert_same(batch[i], pipeline(picture(i)), pipeline)


@pytest.mark.parametrize(
    "kind",
    [getattr(m, name) for name in sorted(RANDOM) for m in (v1, v2) if hasattr(m, name)],
)
def test_every_recognised_random_step_draws_only_from_the_private_generator(kind):
    step = kind(*ARGUMENTS.get(kind.__name__, ()))
    image = v1.PILToTensor()(picture(0))
    for seed in range(8):
        torch.manual_seed(seed)
        expected = step(image)
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
        (draws := ThreadDraws(torch.Generator())).seed(seed)
        with draws.redirected():
            assert torch.equal(step(image), expected)
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
        assert before[2][1] == np.random.get_state()[2]


def test_tail_flips_keep_their_chances_and_change_with_the_epoch(tmp_path):
    corner = np.zeros((2, 2), np.uint8)
    corner[0, 0] = 255
    data = encoded(v1.ToPILImage()(corner))
    path = write_zip(tmp_path / "a.zip", {f"{i}.png": data for i in range(2000)})
    flips = [v1.RandomHorizontalFlip(0.3), v2.RandomVerticalFlip(0.6), v1.ToTensor()]
    loader = sk.Loader(sk.ImageDataset(path, v1.Compose(flips)), 2000, seed=0)
    first, second = (next(iter(loader))[0][:, 0] for _ in range(2))
    chances = torch.outer(torch.tensor([0.4, 0.6]), torch.tensor([0.7, 0.3]))
    for epoch in (first, second):
        assert (epoch.mean(0) - chances).abs().max() < 0.035
    assert abs((first * second).sum() / 2000 - chances.square().sum()) < 0.035


def test_random_crops_differ_between_samples_and_epochs(tmp_path):
    path = write_zip(tmp_path / "a.zip", {f"{i}.png": encoded(picture(0)) for i in range(8)})
    pipeline = v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])
    loader = sk.Loader(sk.ImageDataset(path, pipeline), 4, seed=0)
    seen = {image.numpy().tobytes() for _ in range(3) for batch, _ in loader for image in batch}
    assert len(seen) == 24


@pytest.mark.parametrize("head", [[], [v1.Grayscale()], [v2.ToImage(), v2.CenterCrop(20)]])
def test_an_in_place_transform_cannot_damage_the_cache(four, head):
    def wipe(image):
        if isinstance(image, torch.Tensor):
            return image.zero_()
        image.paste(0, (0, 0, *image.size))
        return v1.PILToTensor()(image)

    clean = sk.ImageDataset(four, v2.Compose([*head, v2.ToImage()]))
    wiping = clean.with_transform(v2.Compose([*head, wipe]))
    for loader in (sk.Loader(wiping, 2), DataLoader(wiping, 2), sk.Loader(clean, 2), clean):
        for batch, _ in loader:
            batch.zero_()
    assert clean.stats.misses == 4
    assert torch.equal(clean[1][0], clean.transform(picture(1)))


def test_a_subclass_of_a_known_step_is_not_cached(four):
    class Shaky(v1.Resize):
        def forward(self, image):
            return torch.rand(())

    data = sk.ImageDataset(four, Shaky(4))
    assert data[0][0] != data[0][0]


def test_a_setting_of_nan_is_no_edit():
    transform = v1.Normalize(np.array([np.nan]), np.array([1.0]))
    plan = Plan(transform, PlanOptions())
    assert plan.is_current()
    transform.mean[0] = 0.5
    assert not plan.is_current()
