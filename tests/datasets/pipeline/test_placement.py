"""The user's code runs in the calling thread unless they give a number, and ours runs ahead."""

import logging
import multiprocessing
import os
import random
import threading
import time

import albumentations as A
import numpy as np
import pytest
import timm.data
import torch
from torch.utils.data import default_collate
from torchvision import transforms as T

import streamkit as sk
from tests.data import Made, class_images, write_zip
from tests.waiting import until


class Spy:
    """Code of the user's that notes where it is called."""

    def __init__(self, then=lambda value: value):
        self.places, self.then = [], then

    def __call__(self, value):
        self.places.append((os.getpid(), threading.get_ident()))
        return self.then(value)


def with_user_code(where, path, spy):
    """A dataset, and the loader's keywords."""
    steps = [T.Resize(16), T.RandomRotation(20), T.ToTensor()]
    if where == "step":
        steps.insert(2, spy)
    options = {where: spy} if where in ("prepare", "target_transform") else {}
    data = sk.ImageDataset(path, T.Compose(steps), **options)
    return data, {"collate_fn": spy} if where == "collate_fn" else {}


@pytest.mark.parametrize("where", ["step", "prepare", "target_transform", "collate_fn"])
def test_user_code_runs_when_asked_for_while_decoding_runs_ahead(small_zip, where, monkeypatch):
    spy = Spy(default_collate) if where == "collate_fn" else Spy()
    data, options = with_user_code(where, small_zip, spy)
    records, decoded = type(data.__streamkit_pipeline__().records), set()
    read = records.read
    monkeypatch.setattr(records, "read", lambda self, row: decoded.add(row) or read(self, row))
    monkeypatch.setattr(records, "loads_together", False)
    batches = iter(sk.Loader(data, 5, **options))
    next(batches)
    until(lambda: len(decoded) >= 15)
    assert len(spy.places) == (1 if where == "collate_fn" else 5)
    assert len(list(batches)) == 5
    assert set(spy.places) == {(os.getpid(), threading.get_ident())}


def noisy(image):
    return T.functional.to_tensor(image) + random.random() + np.random.rand() + torch.rand(())


def shifted(image, **_):
    return image + np.uint8(np.random.randint(9))


class OwnFlip(A.HorizontalFlip):
    pass


PIPELINES = {
    "v1": lambda: T.Compose([T.RandomRotation(20), T.RandomCrop(9), noisy, T.RandomErasing()]),
    "crop": lambda: T.Compose([T.RandomResizedCrop(9), T.RandomHorizontalFlip(), T.ToTensor()]),
    "timm": lambda: T.Compose([*timm.data.create_transform(16, True).transforms[:2], noisy]),
    "albumentations": lambda: A.Compose(
        [A.RandomCrop(9, 9), A.Lambda(shifted), OwnFlip(), A.GaussNoise(), A.ToTensorV2()], seed=3
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("budget", ["1GB", "60kB"])
def test_the_batches_are_the_same_wherever_they_are_made(small_zip, name, budget):
    sk.configure(memory=budget)
    data = sk.ImageDataset(small_zip, PIPELINES[name](), lambda label: label + random.random())
    alone, *others = (
        list(sk.Loader(data, 8, True, seed=1, num_workers=workers)) for workers in (0, "auto", 2)
    )
    for other in others:
        torch.testing.assert_close(other, alone, rtol=0, atol=0)


def test_large_images_do_not_pile_up_before_the_users_first_step(tmp_path):
    sk.configure(memory="24MB")
    path = write_zip(tmp_path / "a.zip", class_images(12, size=(1000, 700)))
    waiting = []

    def shrink(image):
        waiting.append(data.stats.misses)
        return T.functional.to_tensor(image.resize((8, 8)))

    data = sk.ImageDataset(path, shrink, cache=False)
    assert len(next(iter(sk.Loader(data, 12)))[0]) == 12
    assert waiting[0] == 2  # of 2.1 MB each, in an eighth of the budget


def test_no_interpreter_is_started_unasked_where_python_spawns(small_zip, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    monkeypatch.setattr(multiprocessing.get_context("spawn").Process, "start", None)
    for data in (Made(30, float), sk.ImageDataset(small_zip, timm.data.create_transform(16, True))):
        assert len(list(sk.Loader(data, 10))) == 3


@pytest.mark.usefixtures("no_collector")
def test_workers_are_advised_when_the_users_code_is_the_limit(small_zip):
    slowly = Spy(lambda batch: time.sleep(0.1) or batch)
    for workers, is_advised in (("auto", True), (2, False)):
        loader = sk.Loader(sk.ImageDataset(small_zip), 10, collate_fn=slowly, num_workers=workers)
        list(loader)
        assert ("help most: num_workers=2" in loader.explain()) == is_advised


def test_a_silent_worker_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr("streamkit.loading.prefetch._SILENT_SECONDS", 0.2)
    with caplog.at_level(logging.WARNING, "streamkit"):
        list(sk.Loader(Made(1, lambda index: time.sleep(1) or index), num_workers=1))
    (message,) = caplog.messages
    assert "does not survive a fork" in message


def test_gradients_and_processes_work_inside_a_dataset():
    weight = torch.ones((), requires_grad=True)

    def sample(index):
        process = multiprocessing.Process(target=int)
        process.start()
        process.join()
        return weight * index

    (batch,) = sk.Loader(Made(3, sample), 3)
    batch.sum().backward()
    assert weight.grad == 3
    assert batch.detach().clone().resize_(9).shape == (9,)
