import albumentations as A
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as T
from torchvision.transforms import v2

import streamkit as sk
from streamkit.datasets.pipeline import routes
from tests.data import encoded, picture, write_zip


def unchanged(image):
    return image


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_worker_stacks_around_a_skipped_sample(tmp_path):
    files = {f"{n}.png": encoded(picture(n, (20, 12))) for n in range(9)} | {"4.png": b"broken"}
    transform = T.Compose([T.Lambda(unchanged), T.ToTensor()])
    data = sk.ImageDataset(write_zip(tmp_path / "a.zip", files), transform, on_error="skip")
    expected = torch.stack([T.ToTensor()(picture(n, (20, 12))) for n in range(9) if n != 4])
    for _ in range(2):
        found = torch.cat([images for images, _ in sk.Loader(data, 3, num_workers=2)])
        torch.testing.assert_close(found, expected)


def test_large_images_have_the_same_bits_however_their_batch_is_made(tmp_path):
    files = {f"{n}.png": encoded(picture(n, (150, 150))) for n in range(4)}
    transform = A.Compose([A.Resize(140, 140), A.Normalize(), A.ToTensorV2()])
    data = sk.ImageDataset(write_zip(tmp_path / "a.zip", files), transform)
    cold, *cached = (torch.cat([x for x, _ in sk.Loader(data, 2)]) for _ in range(3))
    assert all(torch.equal(cold, one) for one in cached)
    torch.testing.assert_close(cold, torch.stack([x for x, _ in data]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "target_transform", "route"),
    [
        ([], None, routes.from_cache),
        ([T.RandomCrop(8, padding=2)], None, routes.from_cache),
        ([T.RandomRotation(9)], None, routes.shared_tail),
        ([], float, routes.shared_tail),
    ],
)
def test_the_route_follows_from_the_steps(small_zip, steps, target_transform, route):
    data = sk.ImageDataset(small_zip, T.Compose([*steps, T.ToTensor()]), target_transform)
    pipeline = data.__streamkit_pipeline__()
    assert routes.choose_route(pipeline, by_batch=True) is route
    assert routes.choose_route(pipeline, by_batch=False) is routes.as_written


@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("sizes", [[(20, 12)], [(20, 12), (9, 15), (5, 4)]])
def test_a_padded_crop_is_the_same_on_every_route(library, mode, sizes):
    images = [(picture(n, sizes[n % len(sizes)]).convert(mode), n) for n in range(24)]
    flips = [library.RandomHorizontalFlip(), library.RandomVerticalFlip(0.3)]
    crop = library.RandomCrop((8, 7), padding=2, fill=9)
    data = sk.CachedDataset(images, library.Compose([crop, *flips, library.PILToTensor()]))
    cold, cached = (list(sk.Loader(data, 8, seed=1)) for _ in range(2))
    as_written = list(sk.Loader(data, 8, seed=1, collate_fn=lambda some: default_collate(some)))
    torch.testing.assert_close(cold, as_written)
    torch.testing.assert_close(cached, as_written)


def test_records_stack_plain_numbers_themselves(tmp_path):
    pq.write_table(pa.table({"x": np.arange(5.0)}), tmp_path / "a.parquet")
    pipeline = sk.StreamDataset(tmp_path / "a.parquet").__streamkit_pipeline__()
    made = routes.choose_route(pipeline, by_batch=True)(pipeline.run(np.array([3, 1])))
    assert made.batch["x"].tolist() == [3, 1]
