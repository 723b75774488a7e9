"""What has been edited is not served from the cache."""

import os
import pickle
import time

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from streamkit.util import files
from tests.data import cache_of, encoded, write_zip

DATASETS = {
    "images": sk.ImageDataset,
    "on disk": lambda folder: sk.ImageDataset(folder, cache_key="kept"),
    "merged": lambda folder: sk.ImageDataset([folder / "a", folder / "b"]),
    "fields": lambda folder: sk.StreamDataset(folder, {"x": "{key}.bmp"}),
}


def paint(path, grey):
    """Size and time stay as they were, as when a tool keeps them."""
    Image.new("RGB", (4, 4), (grey,) * 3).save(path)
    os.utime(path, (0, 0))


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        paint(tmp_path / name / f"{name}.bmp", 1)
    return tmp_path


def greys(loader):
    return [
        int(np.asarray(batch[0] if isinstance(batch, list) else batch["x"]).max())
        for batch in loader
    ]


@pytest.mark.parametrize("make", [sk.Loader, DataLoader])
@pytest.mark.parametrize("kind", DATASETS)
def test_the_next_epoch_has_the_new_pixels_and_decodes_only_those(folder, kind, make):
    loader = make(data := DATASETS[kind](folder))
    assert greys(loader) == [1, 1]
    for grey in (2, 3):
        time.sleep(0.02)  # the system's clock for files is that coarse
        paint(folder / "b/b.bmp", grey)
        assert greys(loader) == greys(loader) == [1, grey]
    assert data.stats.misses == 4


def test_a_network_mount_gives_them_too(folder, monkeypatch):
    monkeypatch.setattr(files, "mount_type", lambda path: "nfs4" if path == str(folder) else "ext4")
    assert greys(loader := sk.Loader(sk.ImageDataset(folder))) == [1, 1]
    time.sleep(0.02)
    paint(folder / "b/b.bmp", 2)
    assert greys(loader) == [1, 2]


def test_a_folder_that_stood_in_for_a_while_leaves_nothing_on_disk(tmp_path):
    for name, grey in {"data": 1, "other": 2}.items():
        (tmp_path / name).mkdir()
        paint(tmp_path / name / "a.bmp", grey)

    def swap():
        for old, new in ("data", "aside"), ("other", "data"), ("aside", "other"):
            os.rename(tmp_path / old, tmp_path / new)

    def opened():
        return sk.ImageDataset(tmp_path / "data", labels=None, cache_key="kept")

    time.sleep(0.02)
    paint(tmp_path / "other/a.bmp", 2)
    data = opened()
    swap()
    assert greys(sk.Loader(data)) == [2]
    cache_of(data).save(1 << 20)
    swap()
    del data
    assert greys(sk.Loader(opened())) == [1]


def write_archive(path, grey):
    write_zip(path, {"a.bmp": encoded(Image.new("RGB", (4, 4), (grey,) * 3), "BMP")})


def write_array(path, grey):
    np.save(path, np.full((1, 8, 8), grey, np.uint8))


@pytest.mark.parametrize("make", [sk.Loader, DataLoader])
@pytest.mark.parametrize(("name", "write"), [("a.zip", write_archive), ("a.npy", write_array)])
def test_a_rewritten_file_is_refused_though_all_of_it_is_cached(tmp_path, name, write, make):
    write(tmp_path / name, 1)
    loader = make(sk.ImageDataset(tmp_path / name, labels=None))
    assert greys(loader) == [1]
    time.sleep(0.02)
    write(tmp_path / name, 2)
    with pytest.raises(sk.SourceError, match=name):
        greys(loader)


@pytest.mark.parametrize("cache", [True, False])
def test_arrays_that_are_shuffled_together_are_never_paired_wrongly(cache):
    labels = np.arange(4)
    pixels = np.stack([np.full((8, 8), label, np.uint8) for label in labels])
    pairs = sk.ImageDataset(pixels, labels=labels, cache=cache)
    fields = sk.StreamDataset({"x": pixels, "y": labels}, cache=cache)
    assert greys(sk.Loader(pairs)) == greys(sk.Loader(fields)) == [0, 1, 2, 3]
    pixels[:], labels[:] = pixels[::-1].copy(), labels[::-1].copy()
    assert greys(sk.Loader(fields)) == [sample["y"] for sample in fields] == [3, 2, 1, 0]
    with pytest.raises(sk.LabelError, match="edited in place.*Make the dataset again"):
        greys(sk.Loader(pairs))


def test_an_edit_that_is_undone_within_an_epoch_does_not_stay():
    pixels = np.zeros((6, 8, 8), np.uint8)
    loader = sk.Loader(sk.ImageDataset(pixels, labels=None), num_workers=0)
    for _ in loader:
        pixels[:] = 9
    pixels[:] = 0
    assert greys(loader) == [0] * 6


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"group_rows": "each"}], ids=str)
def test_an_edit_of_prepare_is_followed(folder, options):
    prepare, table = T.Compose([T.Resize(8), T.PILToTensor()]), pd.DataFrame({"id": ["a/a", "b/b"]})
    data = sk.StreamDataset(folder, {"x": "{key}.bmp"}, table=table, prepare=prepare, **options)
    assert [sample["x"].shape[-1] for sample in data] == [8, 8]
    prepare.transforms.append(T.CenterCrop(2))
    assert [batch["x"].shape[-1] for batch in sk.Loader(data)] == [2, 2]


def test_arrays_in_a_dataframe_are_copied_like_its_other_cells(folder):
    soft = np.zeros((2, 3))
    table = pd.DataFrame({"id": ["a/a", "b/b"], "soft": list(soft)})
    data = sk.StreamDataset(folder, {"x": "{key}.bmp"}, table=table)
    assert not data[0]["soft"].any()
    soft += 1
    assert not any(sample["soft"].any() for sample in data)


def test_files_whose_mode_has_changed_still_reach_the_disk_cache(folder):
    data = sk.ImageDataset(folder, cache_key="kept")
    time.sleep(0.02)
    for path in folder.glob("*/*.bmp"):
        path.chmod(0o600)
    greys(sk.Loader(data))
    sk.release()
    assert greys(sk.Loader(data)) == [1, 1]
    assert data.stats.misses == 2


def test_a_cached_archive_may_be_deleted_before_a_worker_gets_the_dataset(tmp_path):
    write_archive(path := tmp_path / "a.zip", 1)
    greys(sk.Loader(data := sk.ImageDataset(path, labels=None)))
    path.unlink()
    assert greys(DataLoader(pickle.loads(pickle.dumps(data)))) == [1]


def test_any_of_several_shards_is_noticed_by_a_lone_read(tmp_path):
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", np.ones((1, 8, 8), np.uint8))
    greys(sk.Loader(data := sk.ImageDataset(tmp_path / "*.npy", labels=None)))
    time.sleep(0.02)
    write_array(tmp_path / "c.npy", 2)
    with pytest.raises(sk.SourceError, match="c.npy"):
        data[2]


def test_labels_that_are_objects_do_not_seem_edited_after_pickling():
    arrays = {"image": np.zeros((2, 8, 8), np.uint8), "label": np.array([0.5, 1.5], object)}
    data = pickle.loads(pickle.dumps(sk.ImageDataset(arrays)))
    assert [float(label) for _, label in data] == [0.5, 1.5]
