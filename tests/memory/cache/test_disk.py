import contextlib
import errno
import gc
import os
import shutil
import tarfile
import time
import types

import numpy as np
import pytest
import torch
from torchvision import transforms as T

import streamkit as sk
from streamkit.memory.cache import disk
from streamkit.memory.cache.cache import CacheSpec, open_cache
from streamkit.memory.cache.store import Entry
from streamkit.ui.cli.commands import main
from streamkit.util import files
from tests.data import class_images, picture, write_zip
from tests.kernels import run_script
from tests.waiting import until


class Slow:
    def __init__(self, count=10, size=10_000, seconds=0.003):
        self.count, self.size, self.seconds = count, size, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return np.full(self.size, index + 1, np.uint8)


def epoch(data):
    """How many samples had to be made, after checking them all."""
    before = data.stats.misses
    assert [set(sample.tolist()) for sample in data] == [{i + 1} for i in range(len(data))]
    return data.stats.misses - before


@pytest.fixture(autouse=True)
def no_ram():
    sk.configure(memory=0)


@pytest.mark.usefixtures("no_collector")
def test_only_what_is_dear_to_make_is_spilled():
    dear = sk.CachedDataset(Slow())
    assert (epoch(dear), epoch(dear)) == (10, 0)
    cheap = sk.CachedDataset([np.ones(50_000_000, np.uint8)])
    cheap[0], cheap[0]
    assert cheap.stats.hits == 0 and 100_000 <= sk.usage().disk < 1e6


def test_the_disk_budget_holds_and_lowering_it_frees_space():
    sk.configure(disk=150_000)
    data = sk.CachedDataset(Slow(30))
    epoch(data)
    assert 15 <= epoch(data) <= 17 and 130_000 < sk.usage().disk <= 150_000
    sk.configure(disk=50_000)
    assert 0 < sk.usage().disk <= 50_000 and epoch(data) >= 25
    sk.configure(disk=0)
    assert (epoch(data), sk.usage().disk) == (30, 0)


def test_an_unused_store_makes_way_for_a_new_one():
    sk.configure(disk=150_000)
    epoch(sk.CachedDataset(Slow(), cache_key="old"))
    new = sk.CachedDataset(Slow(), cache_key="new")
    assert (epoch(new), epoch(new)) == (10, 0)
    assert [file.label for file in disk.listing(disk.folder())] == ["new"]


@pytest.mark.parametrize("end", ["closed", "dropped", "idle"])
def test_a_store_makes_way_for_one_that_was_made_before_it_was_used(end):
    sk.configure(disk=150_000)
    old, new = (sk.CachedDataset(Slow(), cache_key=key) for key in ("old", "new"))
    time.sleep(0.02)
    epoch(old), epoch(new)
    if end == "closed":
        old.close()
    elif end == "dropped":
        del old
        gc.collect()
    else:
        epoch(new)
    assert epoch(new) > 0 or end == "idle"
    assert epoch(new) == 0 and sk.usage().disk <= 150_000


def test_datasets_that_take_turns_keep_their_stores():
    sk.configure(disk=150_000)
    train, valid = (sk.CachedDataset(Slow(), cache_key=key) for key in ("train", "valid"))
    assert [(epoch(train), epoch(valid))[0] for _ in range(4)] == [10, 0, 0, 0]


@pytest.fixture
def small_disk(home, monkeypatch):
    """Its `size` holds `home` alone."""
    usage, small = shutil.disk_usage(home), types.SimpleNamespace(size=1 << 30)

    def disk_usage(path):
        with contextlib.suppress(FileNotFoundError):  # deleted by another thread
            taken = sum(file.stat().st_size for file in home.rglob("*") if file.is_file())
            return usage._replace(free=small.size - taken)
        return disk_usage(path)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    return small


def test_a_disk_that_fills_is_given_room_while_nothing_is_read(small_disk):
    epoch(data := sk.CachedDataset(Slow(), cache_key="k"))
    assert sk.usage().disk > 100_000
    small_disk.size = 100 << 20
    until(lambda: not sk.usage().disk)
    assert epoch(data) == 10


@pytest.mark.parametrize("fits", [True, False])
def test_unpacking_takes_the_caches_room_only_if_that_is_enough(fits, small_disk, tmp_path):
    store = disk.DiskCache("k", 1, "k")
    assert store.put([Entry(0, [memoryview(bytes(2 << 20))])], 1 << 30)
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        (tmp_path / "a.bin").write_bytes(bytes(1 << 20))
        tar.add(tmp_path / "a.bin", "a.bin")
    small_disk.size = (34 if fits else 20) << 20
    with contextlib.nullcontext() if fits else pytest.raises(sk.StorageError, match="needs"):
        sk.open(tmp_path / "a.tgz")
    assert bool(store.has(0)) != fits


def slow_down_reads(monkeypatch, seconds):
    read = files.read_into
    monkeypatch.setattr(files, "read_into", lambda *given: time.sleep(seconds) or read(*given))


def test_a_disk_is_not_read_while_it_is_slower_than_making_the_samples(monkeypatch):
    epoch(data := sk.CachedDataset(Slow(40)))
    with monkeypatch.context() as patch:
        slow_down_reads(patch, 0.03)
        assert epoch(data) >= 28
    until(lambda: epoch(data) == 0)


def test_a_slow_disk_is_read_for_what_is_slower_still_or_has_a_key(monkeypatch):
    sets = (
        sk.CachedDataset(Slow(12, seconds=0.06)),
        sk.CachedDataset(Slow(12, 99, 0), cache_key="k"),
    )
    slow_down_reads(monkeypatch, 0.01)
    assert [(epoch(data), epoch(data)) for data in sets] == [(12, 0), (12, 0)]


def test_a_later_process_knows_what_the_entries_cost(monkeypatch):
    entries = [Entry(slot, [memoryview(bytes(100))]) for slot in range(8)]
    first, later = disk.DiskCache("k", 8, "k"), disk.DiskCache("k", 8, "k")
    first.put(entries, 1 << 20)
    first.note_cost(entries, 0.001)
    slow_down_reads(monkeypatch, 0.02)
    assert all(later.is_worth_reading() and later.get(slot, None) for slot in range(8))
    assert not later.is_worth_reading()


def test_the_mean_entry_size_is_known_without_a_look_at_the_table(monkeypatch):
    sk.configure(memory="1MB")
    cache = open_cache(CacheSpec("k", 100, "k"))
    cache.put([Entry(slot, [memoryview(bytes(64 << slot))]) for slot in range(4)], 0)
    monkeypatch.setattr(cache.ram, "has", None)
    assert cache.mean_entry_size() == (64 + 128 + 256 + 512) // 4
    cache.shrink(200)
    assert cache.mean_entry_size() == (64 + 128) // 2


def misses_and_sums(paths):
    steps = T.Compose([T.Resize(8), T.ToTensor()])
    sets = [sk.ImageDataset(path, steps) for path in paths]
    sets += [sk.CachedDataset(Slow(), cache_key="v1"), sk.CachedDataset(Slow())]
    sums = [sum(float(sample[0].sum()) for sample in data) for data in sets]
    return [data.stats.misses for data in sets], sums


def test_what_survives_a_restart(tmp_path):
    code = """
        import json, sys, streamkit as sk
        from tests.memory.cache.test_disk import misses_and_sums
        sk.configure(memory=0)
        print(json.dumps(misses_and_sums(sys.argv[1:])))
    """
    paths = [write_zip(tmp_path / name, class_images(6, size=(300, 300))) for name in "ab"]
    misses, sums = run_script(code, *paths)
    assert misses == [6, 6, 10, 10] and len(disk.listing(disk.folder())) == 3
    write_zip(paths[1], class_images(6, size=(300, 600)))
    misses, again = misses_and_sums(paths)
    assert misses == [0, 6, 0, 10] and again[0] == sums[0] and again[1] > 1.5 * sums[1]


def test_other_steps_are_not_served_the_same_entries(tmp_path):
    path = write_zip(tmp_path / "a.zip", class_images(2, size=(300, 300)))
    for step in (T.Resize(8), T.Resize(8, 0), T.Resize(9)):
        data = sk.ImageDataset(path, T.Compose([step, T.ToTensor()]))
        assert (
            torch.equal(data[0][0], data.transform(picture(0, (300, 300)))) and not data.stats.hits
        )


@pytest.mark.parametrize("damage", ["zeros", "cut", "table", "stub"])
def test_a_damaged_store_is_never_served(damage):
    epoch(sk.CachedDataset(Slow(), cache_key="k"))
    (stored,) = disk.listing(disk.folder())
    with open(stored.path, "r+b") as file:
        if damage in ("cut", "stub"):
            file.truncate(50_000 if damage == "cut" else 10)
        else:
            file.seek(30_000 if damage == "zeros" else 64)
            file.write(bytes(5000) if damage == "zeros" else np.random.default_rng(0).bytes(100))
    data = sk.CachedDataset(Slow(), cache_key="k")
    assert epoch(data) > 0 and epoch(data) == 0


def test_a_full_disk_costs_only_speed(monkeypatch):
    def write_half(fd, parts, offset):
        data = b"".join(parts)
        os.pwrite(fd, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    data = sk.CachedDataset(Slow())
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_parts_at", write_half)
        assert (epoch(data), epoch(data)) == (10, 10)
    assert (epoch(data), epoch(data)) == (10, 0)


@pytest.mark.parametrize("exposed", ["file", "folder", "owner"])
def test_nothing_is_unpickled_from_where_another_user_can_write(exposed, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    epoch(sk.CachedDataset(Slow(), cache_key="k"))
    (stored,) = disk.listing(disk.folder())
    if exposed == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        (stored.path if exposed == "file" else stored.path.parent).chmod(0o777)
    assert epoch(sk.CachedDataset(Slow(), cache_key="k")) == 10


def test_the_command_lists_and_clears_under_a_live_dataset(capsys, small_zip):
    data = sk.CachedDataset(Slow(), cache_key="my scans")
    epoch(data), sk.open(small_zip)
    main(["cache"])
    assert "KiB  my_scans" in (listed := capsys.readouterr().out) and "(index)" in listed
    main(["cache", "clear"]), main(["cache"])
    assert "0 B  in" in capsys.readouterr().out
    assert (epoch(data), epoch(data)) == (10, 0)


def test_the_default_fits_a_kaggle_notebook(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert sk.usage().disk_budget == 250 << 30
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert sk.usage().disk_budget / 2**30 == pytest.approx(14.4)
