"""Parquet, CIFAR and COCO, each beside the usual way to load it.

Usage: python -m benchmarks.formats [parquet PHOTOS | memory | cifar | coco]
"""

import contextlib
import io
import json
import os
import pickle
import random
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from benchmarks.pipelines import apart, spread
from benchmarks.workloads import crops, photographs
from streamkit.memory.budget.system import trim_heap
from tests.data import encoded, picture
from tests.memory.probe import MIB, Peak, resident

ROUNDS = 3
NORMALIZE = [T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]


def timed(make_loader, images_of, epochs=3):
    """The seconds for set-up and all epochs, and for each later one."""
    start, ends = time.perf_counter(), []
    loader = make_loader()
    for _ in range(epochs):
        assert sum(len(images_of(batch)) for batch in loader) == len(loader.dataset)
        ends.append(time.perf_counter())
    return ends[-1] - start, (ends[-1] - ends[0]) / (epochs - 1)


def compare(name, theirs, ours):
    whole, later = np.array([np.divide(apart(theirs), apart(ours)) for _ in range(ROUNDS)]).T
    print(f"{name}: set-up and three epochs {spread(whole)}, later epochs {spread(later)}")


def parquet(folder, photos=None):
    import datasets

    datasets.disable_progress_bars()
    path, transform = f"{folder}/train.parquet", T.Compose([T.Resize((224, 224)), *NORMALIZE])
    with sk.open(crops(photographs(photos), 4000, (500, 375), f"{folder}/photos.zip")) as source:
        files = [{"bytes": source.read(name)} for name in source.names]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)}
    cells = {"image": files, "label": [n % 10 for n in range(len(files))]}
    apart(lambda: datasets.Dataset.from_dict(cells, datasets.Features(features)).to_parquet(path))

    def transformed(batch):
        return {**batch, "image": [transform(one.convert("RGB")) for one in batch["image"]]}

    def usual():
        with tempfile.TemporaryDirectory() as cache:

            def make():
                data = datasets.load_dataset("parquet", data_files=path, cache_dir=cache)["train"]
                return DataLoader(data.with_transform(transformed), 64, True, num_workers=2)

            return timed(make, lambda batch: batch["image"])

    datasets.config.HF_HUB_OFFLINE = True
    compare(
        "Parquet",
        usual,
        lambda: timed(lambda: sk.Loader(sk.ImageDataset(path, transform), 64, True), first),
    )


def first(batch):
    return batch[0]


def memory(folder):
    """Ten groups of 100 MB under a budget of 100 MB, with images whose pixels outgrow it."""
    import pyarrow.parquet as pq

    from tests.records.columns.tables import table_of

    path, jpeg = Path(folder, "large.parquet"), encoded(picture(0, (224, 224)), "JPEG")

    def write(options):
        with pq.ParquetWriter(path, table_of(1).schema, **options) as writer:
            for group in range(10):
                files = [jpeg + os.urandom(100_000 - len(jpeg)) for _ in range(1000)]
                writer.write_table(table_of(1000, 1000 * group, files))

    def epoch():
        sk.configure(memory="100MB", disk=0)
        start = psutil.Process().io_counters().read_chars
        data = sk.ImageDataset(path, T.Compose(NORMALIZE))
        with Peak() as peak:
            assert sum(len(labels) for _, labels in sk.Loader(data, 16, True)) == 10_000
        return peak.rise * MIB, psutil.Process().io_counters().read_chars - start

    for name, options in {
        "plain": {"compression": "none", "use_dictionary": False},
        "Snappy": {},
    }.items():
        apart(write, options)
        rise, read = apart(epoch)
        times = read / path.stat().st_size
        print(f"{name}: RAM rose by {rise / 1e6:.0f} MB; {times:.2f} times the file was read")


def cifar(folder):
    """Torchvision's own class, on generated files of CIFAR-10's size."""
    (root := Path(folder, "cifar-10-batches-py")).mkdir()
    for name, _ in torchvision.datasets.CIFAR10.train_list:
        pixels = np.random.default_rng(0).integers(0, 256, (10_000, 3072), np.uint8)
        (root / name).write_bytes(pickle.dumps({"data": pixels, "labels": list(range(10)) * 1000}))
    (root / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    transform = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *NORMALIZE])

    def theirs():
        return DataLoader(
            torchvision.datasets.CIFAR10(folder, transform=transform), 128, True, num_workers=2
        )

    def ours():
        return sk.Loader(
            sk.CachedDataset(torchvision.datasets.CIFAR10(folder), transform), 128, True
        )

    with mock.patch("torchvision.datasets.cifar.check_integrity", return_value=True):
        compare("CIFAR", lambda: timed(theirs, first), lambda: timed(ours, first))


def coco(folder, images=118_000, polygons=860_000):
    """Generated, with as many images, polygons and points as train2017 has."""
    (root := Path(folder, "train2017")).mkdir()
    notes, jpeg = Path(folder, "instances_train2017.json"), encoded(picture(0, (64, 48)), "JPEG")

    def write():
        rng = random.Random(0)
        outlines = [[[round(rng.uniform(0, 480), 2) for _ in range(54)]] for _ in range(1000)]
        boxes = [[round(rng.uniform(10, 24), 2) for _ in range(4)] for _ in range(1000)]
        listed = [
            {"id": n, "file_name": f"{n:012}.jpg", "width": 64, "height": 48} for n in range(images)
        ]
        for image in listed:
            (root / image["file_name"]).write_bytes(jpeg)
        objects = [
            {"id": n, "image_id": n % images, "category_id": 1 + n % 80, "iscrowd": 0, "area": 9.5}
            | {"bbox": boxes[n % 1000], "segmentation": outlines[n % 1000]}
            for n in range(polygons)
        ]
        categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
        content = {"images": listed, "annotations": objects, "categories": categories}
        notes.write_text(json.dumps(content, separators=(",", ":")))

    def opened(make):
        before, start = resident(), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            data = make()
        seconds = time.perf_counter() - start
        trim_heap()
        assert len(data) == images
        return np.array([seconds, resident() - before])

    apart(write)
    theirs = apart(opened, lambda: torchvision.datasets.CocoDetection(root, notes))
    print(f"CocoDetection: {theirs[0]:.1f} s, {theirs[1] / 1e6:.0f} MB")
    kind = sk.DetectionDataset
    for masks in (False, True):
        with tempfile.TemporaryDirectory() as home:
            runs = [
                apart(opened, lambda m=masks: kind(folder, masks=m), home=home) / theirs
                for _ in "12"
            ]
        (cold, again), held = np.transpose(runs)
        print(f"masks={masks}: time {cold:.2f} of that, again {again:.3f}; RAM {max(held):.3f}")


if __name__ == "__main__":
    loaded = sk.ImageDataset, sk.Loader  # importing is timed for neither side
    with tempfile.TemporaryDirectory() as scratch:
        {job.__name__: job for job in (parquet, memory, cifar, coco)}[sys.argv[1]](
            scratch, *sys.argv[2:]
        )
