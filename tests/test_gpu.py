"""Datasets that use the GPU themselves. `make test-gpu` runs these."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from tests.data import Made, picture

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_a_rare_draw_on_the_gpu_is_not_frozen():
    data = sk.CachedDataset(
        Made(40, lambda i: torch.rand(3, device="cuda").cpu() if i == 7 else torch.zeros(3))
    )
    _, second, third = (next(iter(sk.Loader(data, 40)))[7] for _ in range(3))
    assert not torch.equal(second, third)


def test_a_function_with_dropout_on_the_gpu_is_not_frozen():
    feature = sk.cached(lambda size: torch.dropout(torch.ones(size, device="cuda"), 0.5, True))
    feature(64)
    assert not torch.equal(feature(64), feature(64))


def test_a_row_of_a_tensor_on_the_gpu_is_kept_without_the_rest():
    table = torch.arange(1 << 20, device="cuda").view(256, -1)
    row = sk.cached(lambda index: table[index])
    for index in (3, 3):
        torch.testing.assert_close(row(index), table[index])
    assert row.stats.hits == 1
    assert sk.usage().cache < 2 * table[0].nbytes


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_class_that_moves_its_samples_to_the_gpu(device):
    transform = T.Compose([T.Resize(16), T.ToTensor()])
    own = Made(64, lambda i: (transform(picture(i)).to("cuda"), torch.tensor(i, device="cuda")))
    data = sk.CachedDataset(own)
    for _ in range(3):
        found = list(sk.Loader(data, 8, device=device))
        torch.testing.assert_close(found, list(DataLoader(own, 8)))


def test_a_pinned_buffer_may_be_filled_again_at_once():
    buffer = torch.zeros(1 << 24).pin_memory()
    batches = list(sk.Loader(Made(20, buffer.fill_), None, device="cuda"))
    assert [one.unique().tolist() for one in batches] == [[number] for number in range(20)]
