"""Streamkit beside a plain DataLoader, on the pipelines that notebooks really use.

Usage: make speed [PHOTOS=FOLDER_OF_PHOTOGRAPHS]. It prints tables in Markdown.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import streamkit as sk
from benchmarks.notebook_pipelines import CASES, SIZE
from benchmarks.workloads import BATCH, STD, WORKLOADS, crops, mixed_sizes, photographs

COUNT = 1024
EVALUATION = "torchvision's `weights.transforms()`"


def images_of(batch):
    images = batch["image"] if isinstance(batch, Mapping) else batch[0]
    return images["pixel_values"][0] if isinstance(images, Mapping) else images


def epoch(loader):
    start, count = time.perf_counter(), 0
    for batch in loader:
        images = images_of(batch)
        assert images.shape[1:] == (3, SIZE, SIZE) and images.dtype is torch.float32
        assert 0 < images.numpy().max() < 6  # reads every value
        count += len(images)
    assert count == len(loader.dataset)
    return time.perf_counter() - start


def make_loader(name, way, root):
    case = CASES[name]
    if way == "plain":
        data = case.theirs(f"{root}/images", case.transform())
        return DataLoader(data, BATCH, True, num_workers=2, persistent_workers=True)
    if case.ours is None:  # own code gets its peer's workers
        data = sk.CachedDataset(case.theirs(f"{root}/images", case.transform()), fast=way == "fast")
        return sk.Loader(data, BATCH, True, seed=0, num_workers=2)
    return sk.Loader(case.ours(root, case.transform(), way == "fast"), BATCH, True, seed=0)


def speeds(name, way, root, later_seconds=1.5, pause=0):
    """Images a second in the first epoch, set-up included, and in later ones."""
    start = time.perf_counter()
    loader = make_loader(name, way, root)
    epoch(loader)
    first, later = time.perf_counter() - start, []
    while sum(later) < later_seconds:
        later.append(epoch(loader))
    time.sleep(pause)
    count = len(loader.dataset)
    return count / first, count / statistics.mean(later) if later else None


def closeness(name, root):
    """The median PSNR of `fast=True` against the default, over 128 images."""
    loaders = (iter(make_loader(name, way, root)) for way in ("default", "fast"))
    exact, fast = (torch.cat([images_of(next(one)) for _ in range(2)]) for one in loaders)
    deviations = torch.tensor((0.5,) * 3 if "Hugging" in name else STD)[:, None, None]
    errors = ((exact - fast) * deviations).square().flatten(1).mean(1)
    return float(-10 * errors.median().log10())


def apart(function, *arguments, home=None, **options):
    """The function's result, from a process that has an empty cache unless `home` is given."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work(folder):
        sk.configure(home=folder, progress=False)
        try:
            results.put(function(*arguments, **options))
        except BaseException as error:
            results.put(RuntimeError(repr(error)))
            raise

    with tempfile.TemporaryDirectory() as fresh:
        process = context.Process(target=work, args=(home or fresh,))
        process.start()
        result = results.get()
        process.join()
    if isinstance(result, Exception):
        raise result
    return result


def in_turns(name, root, rounds, **options):
    """For each way, its speeds over the plain loader's in each round. And the plain loader's."""
    found = {"plain": [], "default": [], "fast": []}
    for turn in range(rounds):
        for way in ["default", "plain", "fast"][:: -1 if turn % 2 else 1]:
            found[way].append(apart(speeds, name, way, root, **options))
    plain = np.array(found.pop("plain"), float)
    return {way: np.array(ours, float) / plain for way, ours in found.items()}, plain


def spread(ratios):
    form = ".1f" if np.median(ratios) >= 2 else ".2f"
    return f"{np.median(ratios):{form}} ({min(ratios):{form}}–{max(ratios):{form}})"


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main_table(names, root, rounds):
    later, first = ["Later epochs", "`fast=True`"], ["First epoch", "`fast=True`"]
    row("Pipeline", "`DataLoader`, images/s", *later, *first, "PSNR, dB")
    row(*["---"] * 7)
    firsts = {"default": [], "fast": []}
    for name in names:
        ratios, plain = in_turns(name, root, rounds)
        cells = [spread(ratios[way][:, column]) for column in (1, 0) for way in ratios]
        psnr = apart(closeness, name, root)
        row(name, f"{np.median(plain[:, 1]):.0f}", *cells, "same" if psnr > 99 else f"{psnr:.0f}")
        for way in firsts:
            firsts[way].append(np.median(ratios[way][:, 0]))
    row(
        "Geometric mean",
        "",
        "",
        "",
        *(f"{statistics.geometric_mean(r):.2f}" for r in firsts.values()),
        "",
    )


def after_a_restart(root, rounds):
    ratios = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as home:
            apart(speeds, EVALUATION, "default", root, 0, pause=2, home=home)
            ours, _ = apart(speeds, EVALUATION, "default", root, 0, home=home)
        ratios.append(ours / apart(speeds, EVALUATION, "plain", root, 0)[0])
    print(f"\nFirst epoch after a restart, {EVALUATION}: {spread(ratios)}", flush=True)


def on_mosaics(photos, folder, rounds):
    job, root = WORKLOADS["mosaic"], folder / "mosaic"
    crops(photos, job.count, job.shape, f"{root}.zip", job.tiles, prefix="images/")
    zipfile.ZipFile(f"{root}.zip").extractall(root)
    ratios, _ = in_turns(EVALUATION, root, rounds, later_seconds=0)
    shown = "; ".join(f"{way} {spread(values[:, 0])}" for way, values in ratios.items())
    psnr = apart(closeness, EVALUATION, root)
    print(f"First epoch on mosaics, {EVALUATION}: {shown}; PSNR {psnr:.0f} dB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", help="default: scikit-image's sample photographs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="words from the names of the rows to measure")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    def wanted(name):
        return not args.only or any(word in name for word in args.only)

    sk.Loader, sk.ImageDataset, sk.StreamDataset, sk.CachedDataset  # noqa: B018 (imports, untimed)
    photos = photographs(args.photos)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "photos")
        zipfile.ZipFile(mixed_sizes(photos, COUNT, f"{root}.zip")).extractall(root)
        if names := list(filter(wanted, CASES)):
            main_table(names, root, args.rounds)
        if wanted("restart"):
            after_a_restart(root, args.rounds)
        if wanted("mosaic"):
            on_mosaics(photos, Path(folder), args.rounds)


if __name__ == "__main__":
    main()
