import os
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import streamkit as sk
from streamkit.memory.budget import pressure, system
from streamkit.memory.budget.ledger import PREFETCH, SPARE_ROW, ledger
from tests.data import cache_of, class_images, encoded, npy, write_zip
from tests.kernels import run_script
from tests.memory.probe import allocated
from tests.waiting import until

MIB = 1 << 20


class Blocks:
    def __init__(self, count, size=MIB):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.size, index, np.uint8)


@pytest.fixture(autouse=True)
def fresh():
    sk.configure(disk=0)
    sk.release()


def test_one_budget_covers_datasets_workers_and_prefetch():
    sk.configure(memory="24MiB")
    a, b = sk.CachedDataset(Blocks(20)), sk.CachedDataset(Blocks(20))
    seen = []
    for x, y in zip(sk.Loader(a, num_workers=2), sk.Loader(b, num_workers=2), strict=True):
        assert torch.equal(x, y)
        seen.append(sk.usage())
    assert all(now.cache + now.prefetch <= now.budget == 24 * MIB for now in seen)
    assert max(now.prefetch for now in seen) > 0 and seen[-1].cache > 4 * MIB
    assert allocated(cache_of(a).ram) + allocated(cache_of(b).ram) <= 24 * MIB


def test_lowering_the_budget_takes_effect_at_once_even_mid_pass():
    data = sk.CachedDataset(Blocks(40))
    list(data)
    batches = iter(sk.Loader(data, 2))
    first = [next(batches), next(batches)]
    sk.configure(memory="8MiB")
    now = sk.usage()
    assert now.cache + now.prefetch <= 8 * MIB and allocated(cache_of(data).ram) <= 8 * MIB
    assert torch.cat([*first, *batches])[:, -1].tolist() == list(range(40))


def test_the_environment_sets_the_budget(monkeypatch):
    monkeypatch.setenv("STREAMKIT_MEMORY", "10%")
    assert sk.usage().budget == sk.usage().limit // 10
    monkeypatch.setenv("STREAMKIT_MEMORY", "much")
    with pytest.raises(ValueError, match="STREAMKIT_MEMORY"):
        sk.usage()


def test_a_full_cache_hits_as_often_as_its_share():
    sk.configure(memory=int(10.5 * MIB))
    data = sk.CachedDataset(Blocks(40))
    for seed in range(3):
        for index in np.random.default_rng(seed).permutation(40):
            data[index]
    assert data.stats.hits == 20


def test_an_idle_dataset_gives_way_but_a_validation_set_does_not_evict():
    sk.configure(memory=int(10.5 * MIB))
    old = sk.CachedDataset(Blocks(10))
    list(old)
    train, val = sk.CachedDataset(Blocks(10)), sk.CachedDataset(Blocks(3))
    for _ in range(3):
        list(train), list(val)
    assert (cache_of(old).ram.size, train.stats.misses) == (0, 10)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_larger_than_the_budget_passes_alone(tmp_path, workers):
    sk.configure(memory="4MiB")
    sizes = [10, 16 * MIB, 10, 16 * MIB]
    members = {f"{i}.npy": npy(np.full(size, i, np.uint8)) for i, size in enumerate(sizes)}
    data = sk.StreamDataset(write_zip(tmp_path / "a.zip", members), {"x": "{key}.npy"})
    batches = [batch["x"][0] for batch in sk.Loader(data, num_workers=workers)]
    assert [(len(x), int(x[-1])) for x in batches] == [(size, i) for i, size in enumerate(sizes)]


def test_a_sample_that_cannot_fit_in_ram_gives_the_numbers(tmp_path, monkeypatch):
    members = {
        "a.npy": npy(np.zeros(64 * MIB, "u1")),
        "a.png": encoded(Image.new("1", (5000,) * 2)),
    }
    path = write_zip(tmp_path / "a.zip", members)
    monkeypatch.setattr(system, "ram", lambda: system.Ram(1024 * MIB, 100 * MIB))
    for data in (
        sk.StreamDataset(path, {"x": "{key}.npy"}),
        sk.ImageDataset(path, on_error="skip"),
    ):
        with pytest.raises(sk.MemoryBudgetError, match=r"a\.zip/a\..* needs \d+ MiB.*100 MiB of 1"):
            list(sk.Loader(data))


def test_caches_give_way_as_free_memory_runs_low(monkeypatch):
    data = sk.CachedDataset(Blocks(64))
    list(data)

    def ram():  # 40 MiB short of the reserve with the cache full
        return system.Ram(1000 * MIB, 124 * MIB - cache_of(data).ram.size)

    with monkeypatch.context() as patch:
        patch.setattr(system, "ram", ram)
        until(lambda: allocated(cache_of(data).ram) <= 25 * MIB)
        list(data)
        assert 0 < allocated(cache_of(data).ram) <= 25 * MIB
    pressure.look()
    list(data)
    assert cache_of(data).ram.size >= 64 * MIB


def test_a_worker_killed_while_holding_the_lock_is_explained_and_blocks_nobody(tmp_path):
    flag = tmp_path / "die"
    flag.touch()

    def deadly(image):
        if flag.exists():
            with ledger().locked():
                os.kill(os.getpid(), signal.SIGKILL)
        return T.ToTensor()(image)

    loader = sk.Loader(
        sk.ImageDataset(write_zip(tmp_path / "a.zip", class_images()), deadly), 4, num_workers=2
    )
    with pytest.raises(sk.MemoryBudgetError, match=r"killed.*iB is free.*batch_size"):
        list(loader)
    flag.unlink()
    assert len(list(loader)) == 8


def test_a_worker_that_exits_is_explained():
    with pytest.raises(sk.StreamkitError, match="exited with code 3.*num_workers=0"):
        list(sk.Loader(range(4), collate_fn=lambda batch: os._exit(3), num_workers=1))


FOLDS = """
    import json, sys, streamkit as sk
    from tests.memory.probe import MIB, Peak, resident
    sk.configure(memory="128MiB", disk=0)
    sk.Loader, sk.folds, sk.ImageDataset  # imported before measuring
    ends = []
    with Peak() as peak:
        data = sk.ImageDataset(sys.argv[1])
        for fold in sk.folds(data):
            for part in (fold.train, fold.val):
                for images, _ in sk.Loader(part, 32, shuffle=True):
                    pass
            ends.append(resident() / MIB)
    print(json.dumps({"peak": peak.rise, "growth": ends[-1] - ends[0], "cache": sk.usage().cache}))
"""


@pytest.mark.slow
def test_five_folds_stay_flat_however_many_files(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)  # it packs badly
    image = encoded(Image.fromarray(coarse).resize((256, 256)), "JPEG")
    peaks = []
    for count in (683, 6830):  # once and ten times the budget, decoded
        path = write_zip(tmp_path / "a.zip", {f"{i % 5}/{i}.jpg": image for i in range(count)})
        result = run_script(FOLDS, path)
        print(count, result)
        assert result["peak"] <= 128 + 64 and abs(result["growth"]) <= 24
        assert result["cache"] > 48 * MIB
        peaks.append(result["peak"])
    assert abs(peaks[1] - peaks[0]) <= 16


@pytest.mark.slow
def test_435_mb_samples_pack_and_load_with_no_tuning(tmp_path):
    code = """
        import json, sys, numpy as np, streamkit as sk
        from tests.memory.probe import MIB, Peak
        shapes = {k: (*s, 600, 600) for k, s in zip("abcd", [(2,), (100, 1), (100, 1), (100,)])}
        class Huge:
            def __len__(self): return 4
            def __getitem__(self, i): return {k: np.full(s, i, "f4") for k, s in shapes.items()}
        sk.configure(memory="1GiB")
        sk.Loader, sk.StreamDataset, sk.pack
        with Peak() as packing:
            path = sk.pack(Huge(), sys.argv[1])
        data = sk.StreamDataset(path, {name: "{key}.%s.npy" % name for name in shapes})
        result = {"pack": packing.rise}
        for size in (1, 2):
            loader = sk.Loader(data, size, shuffle=True)
            with Peak() as peak:
                for epoch in range(2):
                    keys = []
                    for batch in loader:
                        keys += map(int, batch["key"])
                        for name, shape in shapes.items():
                            assert batch[name].shape == (size, *shape)
                            assert batch[name].flatten(1)[:, -1].tolist() == keys[-size:]
                    assert sorted(keys) == [0, 1, 2, 3]
            result[size] = peak.rise
            del batch
            sk.release()
        print(json.dumps(result))
    """
    result, sample = run_script(code, tmp_path / "huge.zip"), 434_880_000 / MIB
    (tmp_path / "huge.zip").unlink()
    print(result)
    assert result["pack"] <= sample + 128
    assert result["1"] <= 1024 + sample + 128 and result["2"] <= 1024 + 2 * sample + 128


@pytest.mark.parametrize("count", [10, 40])
def test_a_new_validation_set_takes_only_the_room_that_it_needs(count):
    sk.configure(memory="11MB", disk=0)

    def cached(count):
        return sk.CachedDataset([np.full(100_000, n, np.uint8) for n in range(count)])

    def hits(data):
        before = data.stats.hits
        assert len(list(data)) == len(data)
        return data.stats.hits - before

    hits(train := cached(105))
    hits(val := cached(count))
    for _ in range(2):
        assert 106 - count <= hits(train) <= 110 - count and hits(val) == count


def test_caches_beyond_the_ledgers_rows_work_and_hold_nothing(small_zip):
    book, taken = ledger(), []
    try:
        while (row := book.claim(PREFETCH)) != SPARE_ROW:
            taken.append(row)
        before, data = book.all_held(), sk.ImageDataset(small_zip)
        assert sum(len(images) for images, _ in sk.Loader(data, 8)) == len(data)
        assert book.all_held() <= before
    finally:
        for row in taken:
            book.free_own(row)
