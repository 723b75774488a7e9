import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import streamkit as sk
from streamkit.memory.budget import registry
from tests.data import Made, picture, write_folder, write_zip

SIDE = 8


@pytest.fixture
def paths(tmp_path):
    for number in range(6):
        picture(number).save(tmp_path / f"{number}.png")
    return sorted(tmp_path.glob("*.png"))


def reader():
    @sk.cached
    def read(path, mode="RGB"):
        """Its own words."""
        return np.array(Image.open(path).convert(mode).resize((SIDE, SIDE)))

    return read


@pytest.mark.parametrize("kind", [sk.Loader, DataLoader])
def test_each_file_is_read_once_for_all_workers_and_datasets(paths, kind):
    read = reader()
    for path in paths[:2]:
        read(path)
    list(kind(Made(6, lambda i: read(paths[i])), 3, num_workers=2))
    pairs = Made(6, lambda i: (read(paths[i]), read(random.choice(paths))))
    images = torch.cat([first for first, _ in kind(pairs, 3, num_workers=2)])
    assert np.array_equal(images, [read.__wrapped__(path) for path in paths])
    assert (read.stats.misses, read.stats.hits) == (6, 2 + 12)
    assert read.__doc__ == "Its own words."


def test_a_spawned_worker_fills_the_same_cache(paths):
    read = reader()
    list(
        sk.Loader(Made(6, lambda i: read(paths[i])), num_workers=1, multiprocessing_context="spawn")
    )
    read(paths[0])
    assert (read.stats.misses, read.stats.hits) == (6, 1)


def test_results_are_copies_of_their_own_types(paths):
    kept = {"x": torch.zeros(3), "name": "a"}
    get, opened = sk.cached(lambda key: kept), sk.cached(Image.open)
    for _ in range(3):
        assert get((1, "a"))["x"].add_(1).tolist() == [1, 1, 1]
        assert opened(paths[0]).tobytes() == picture(0).tobytes()
    assert get.stats.misses == opened.stats.misses == 1


def test_another_file_argument_or_setting_gives_another_result(paths, monkeypatch):
    read = reader()
    before = read(paths[0])
    assert read(paths[0], mode="L").ndim == 2
    picture(9, (50, 50)).save(paths[0])
    assert not np.array_equal(read(paths[0]), before)
    monkeypatch.setitem(globals(), "SIDE", 5)
    assert read(paths[0]).shape == (5, 5, 3)


def test_an_edit_below_a_folder_gives_another_result(tmp_path):
    root = write_folder(tmp_path / "case", {"a": b"1", "slices/b": b"2"})
    whole = sk.cached(lambda folder, _: b"".join(map(Path.read_bytes, sorted(folder.glob("*/*")))))
    assert whole(root, "a") == whole(root, "a") == whole(root, 0) == b"2"
    write_folder(root, {"slices/b": b"22"})
    assert whole(root, "a") == whole(root, 0) == b"22"
    write_folder(root, {"slices/c": b"3"})
    assert whole(root, 0) == b"223"
    assert whole.stats.hits == 1


@pytest.mark.parametrize("parts", [("val/7",), ("val", "7"), ("case",)])
def test_what_is_named_in_a_large_folder_counts_without_listing_that(tmp_path, parts, monkeypatch):
    members = {f"val/{number}": b"1" for number in range(30)} | {"case/7": b"1"}
    root = write_folder(tmp_path / "root", members)

    @sk.cached
    def read(*parts, root):
        path = root.joinpath(*parts)
        return (path / "7" if path.is_dir() else path).read_bytes()

    assert read(*parts, root=root) == b"1"
    listed, scandir = set(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.add(Path(path).name) or scandir(path))
    write_folder(root, {"val/8": b"22"})
    assert read(*parts, root=root) == b"1" and read.stats.hits == 1
    write_folder(root, {"val/7": b"22", "case/7": b"22"})
    assert read(*parts, root=root) == b"22"
    assert listed <= {"case"}


@pytest.mark.parametrize("other", ["{}/masks", "{}/masks/0", ".", "/", "../masks", "./../scan"])
def test_a_path_outside_a_folder_is_not_a_name_in_it(tmp_path, other):
    write_folder(tmp_path, {f"{kind}/{n}": b"1" for kind in ("scan", "masks") for n in range(30)})
    read = sk.cached(lambda folder, _: (folder / "7").read_bytes())
    assert read(tmp_path / "scan", other.format(tmp_path)) == b"1"
    write_folder(tmp_path, {"scan/7": b"22"})
    assert read(tmp_path / "scan", other.format(tmp_path)) == b"22"


def test_a_name_may_begin_like_its_large_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_folder(tmp_path, {f"train/train/{n}": b"1" for n in range(1001)}))
    read = sk.cached(lambda folder, name: Path(folder, name).read_bytes())
    for data in (b"1", b"22"):
        write_folder(tmp_path, {"train/train/7": data})
        assert read("train", "train/7") == data


def test_a_path_into_an_archive_counts_with_the_archive(tmp_path):
    size = sk.cached(lambda path: len(path.parent.read_bytes()))
    for data in (b"1", b"22"):
        archive = write_zip(tmp_path / "a.zip", {"in": data})
        assert size(archive / "in") == size(archive / "in") == archive.stat().st_size
    assert size.stats.hits == 2


def test_a_random_function_is_not_cached():
    noisy = sk.cached(lambda index: np.random.rand() if index else 0.0)
    assert len({noisy(index) for index in (0, 1) * 4}) == 5
    assert noisy.stats.hits == 3


def test_it_is_a_holder_like_any_other():
    sk.configure(memory="3MB", disk=0)
    block = sk.cached(lambda index: np.full(1_000_000, index, np.uint8))
    assert [block(index % 5)[0] for index in range(10)] == [0, 1, 2, 3, 4] * 2
    assert 2_000_000 <= sk.usage().cache <= 3_000_000
    (report,) = (
        one.report()
        for one in registry.datasets
        if one.report().name == "<lambda>()" and one.report().size
    )
    assert (report.samples, report.share) == (5, 0.4)
    sk.release()
    assert sk.usage().cache == 0
    assert block(1)[0] == 1


def test_results_come_back_from_disk_into_a_budget_that_has_grown():
    sk.configure(memory="3MB")
    block = sk.cached(lambda index: time.sleep(0.02) or np.full(1_000_000, index, np.uint8))
    assert [block(index)[0] for index in range(5)] == [0, 1, 2, 3, 4]
    sk.configure(memory="30MB")
    assert [block(index)[0] for index in range(5)] == [0, 1, 2, 3, 4]
    assert block.stats.hits == 5 and sk.usage().cache >= 5_000_000


def test_other_arguments_are_refused_with_the_way_out():
    class Photos:
        @sk.cached
        def read(self, path):
            return path

    with pytest.raises(TypeError, match="not a Photos.*@staticmethod"):
        Photos().read("a.png")


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_a_draw_on_a_fake_gpu_is_seen(monkeypatch, starts_cuda):
    # In the place of CUDA's own state, which no survey of the function can see.
    monkeypatch.setattr(torch.cuda, "started", not starts_cuda, raising=False)
    monkeypatch.setattr(torch.cuda, "offset", 0, raising=False)
    states = lambda: [torch.tensor([torch.cuda.offset], dtype=torch.uint8)]  # noqa: E731
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: torch.cuda.started)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", states)

    @sk.cached
    def feature(with_dropout):
        torch.cuda.started = True
        torch.cuda.offset += with_dropout
        return torch.cuda.offset

    assert [feature(True), feature(True), feature(False), feature(False)] == [1, 2, 2, 2]
    assert feature.stats.hits == 1
