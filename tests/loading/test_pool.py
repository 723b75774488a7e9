"""Which passes run in processes, and when those end."""

import os

import numpy as np
import psutil
import pytest
import torch
from torchvision import transforms as T

import streamkit as sk
from tests.data import Made, picture
from tests.waiting import until

TURNED = T.Compose([T.RandomRotation(30), T.RandomHorizontalFlip(), T.ToTensor()])


@pytest.fixture
def workers():
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@pytest.fixture
def long(small_zip):
    return sk.ImageDataset(small_zip, TURNED).subset(np.arange(600) % 30)


def everything(loader):
    return torch.cat([images for images, _ in loader])


@pytest.mark.usefixtures("no_collector")
def test_processes_give_what_one_thread_does_and_serve_the_next_pass(long, workers):
    loader, here = (sk.Loader(long, 64, True, seed=0, num_workers=count) for count in (2, 0))
    expected = everything(here), everything(here)
    first = everything(loader)
    waiting = workers()
    assert torch.equal(everything(loader), expected[1]) and torch.equal(first, expected[0])
    assert len(waiting) == 2 and workers() == waiting
    until(lambda: not workers())


@pytest.mark.parametrize("end", [sk.Loader.close, lambda loader: sk.release(), lambda loader: None])
def test_waiting_workers_end_with_a_release_or_their_loader(long, workers, end):
    everything(loader := sk.Loader(long, 64, num_workers=2))
    if end(loader) is None and workers():
        del loader
    assert not workers()


def test_waiting_workers_do_not_serve_an_edited_transform(small_zip):
    transform = T.Compose([T.RandomRotation(30), T.RandomCrop(20), T.ToTensor()])
    loader = sk.Loader(sk.ImageDataset(small_zip, transform).subset([0] * 600), 64, num_workers=2)
    assert everything(loader).shape[-1] == 20
    transform.transforms[1].size = (9, 9)
    assert everything(loader).shape[-1] == 9


def test_a_cached_dataset_needs_no_process_until_it_is_released(workers):
    main, read_here = os.getpid(), []
    sk.configure(disk=0)
    data = sk.CachedDataset(
        Made(40, lambda i: (picture(i), read_here.append(os.getpid() == main) or 0)), T.ToTensor()
    )
    loader, seen = sk.Loader(data, 2, num_workers=2), []
    expected = everything(loader)
    loader.close()
    for step, (images, _) in enumerate(loader):
        if step == 3:
            assert not workers()
            data.close()
            read_here.clear()
        seen.append(images)
    assert torch.equal(torch.cat(seen), expected) and data.stats.misses > 40
    assert not read_here
