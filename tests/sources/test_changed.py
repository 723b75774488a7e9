"""A file that changes under an open dataset, where a copy in scratch is what is read."""

import contextlib
import io
import os
import pickle
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image
from torch.utils.data import DataLoader

import streamkit as sk
from tests.data import encoded, npy, write_zip


def bitmap(grey):
    return encoded(Image.new("L", (8, 8), grey), "BMP")


def pixels(grey):
    return np.full((2, 8, 8), grey, np.uint8)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def as_tar(members, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def as_zip(members):
    return written(lambda file: write_zip(file, members, zipfile.ZIP_DEFLATED))


def files(grey):
    return {"a.bmp": bitmap(grey), "b.bmp": bitmap(grey)}


def table(grey):
    return pa.table({"image": [bitmap(grey)] * 2})


def parquet(grey):
    return written(lambda file: pa.parquet.write_table(table(grey), file, compression="snappy"))


def feather(grey):
    return written(lambda file: pa.feather.write_feather(table(grey), file, "uncompressed"))


def hdf5(grey):
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.create_dataset("x", data=pixels(grey), chunks=(2, 8, 8), compression="gzip")
    return file.getvalue()


ARCHIVES = {
    "a.tar.gz": lambda grey: as_tar(files(grey)),
    "a.zip/b.tar.gz": lambda grey: as_zip({"b.tar.gz": as_tar(files(grey))}),
    "a.zip/b.zip": lambda grey: as_zip({"b.zip": as_zip(files(grey))}),
    "a.tar.gz/b.zip": lambda grey: as_tar({"b.zip": as_zip(files(grey))}),
}
ROWS_IN_ARCHIVES = {
    "a.zip/b.npy": lambda grey: as_zip({"b.npy": npy(pixels(grey))}),
    "a.zip/b.arrow": lambda grey: as_zip({"b.arrow": feather(grey)}),
    "a.tar.gz/b.parquet": lambda grey: as_tar({"b.parquet": parquet(grey)}),
}
SOURCES = {
    **ARCHIVES,
    **ROWS_IN_ARCHIVES,
    "a.npz": lambda grey: written(lambda file: np.savez_compressed(file, x=pixels(grey))),
    "a.parquet": parquet,
    "a.h5": hdf5,
}


def put(folder, name, grey):
    """Write the outermost file, in place if it is there."""
    (path := folder / name.partition("/")[0]).write_bytes(SOURCES[name](grey))
    os.utime(path, (grey, grey))
    return path


def greys(data):
    return [int(np.max(np.asarray(data[at][0]))) for at in range(len(data))]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", SOURCES)
def test_an_overwritten_original_is_refused_until_it_is_opened_again(tmp_path, name, cache):
    path = put(tmp_path, name, 1)
    data = sk.ImageDataset(tmp_path / name, labels=None, cache=cache)
    assert greys(data) == [1, 1]
    put(tmp_path, name, 2)
    for stale in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(sk.SourceError, match=f"{path.name} has changed.*open it again"):
            stale[0]
    assert greys(sk.ImageDataset(tmp_path / name, labels=None, cache=cache)) == [2, 2]


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_source_refuses_an_overwritten_original_too(tmp_path, name):
    put(tmp_path, name, 1)
    source = sk.open(tmp_path / name)
    put(tmp_path, name, 2)
    with pytest.raises(sk.SourceError, match="has changed"):
        source.read("a.bmp")


@pytest.mark.parametrize("name", [*ARCHIVES, *ROWS_IN_ARCHIVES])
def test_an_unpacked_original_may_be_deleted(tmp_path, name):
    path = put(tmp_path, name, 1)
    data = sk.ImageDataset(tmp_path / name, labels=None, cache=False)
    path.unlink()
    assert greys(data) == greys(pickle.loads(pickle.dumps(data))) == [1, 1]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists descriptors")
def test_a_compressed_tar_is_not_held_open_so_deleting_it_frees_its_room(tmp_path):
    path = put(tmp_path, "a.tar.gz", 1)
    assert greys(data := sk.ImageDataset(path, labels=None)) == [1, 1]
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            assert os.readlink(entry.path) != str(path), data


@pytest.mark.parametrize("fate", ["replaced", "deleted"])
def test_an_open_parquet_file_never_gives_the_rows_of_its_successor(tmp_path, fate):
    def write(path, first):
        cells = pa.table({"image": [bitmap(first + at) for at in range(20)]})
        pa.parquet.write_table(cells, path, row_group_size=1, use_dictionary=False)
        return path

    data = sk.ImageDataset(path := write(tmp_path / "a.parquet", 10), labels=None)
    data[0]
    write(tmp_path / "new", 40).replace(path) if fate == "replaced" else path.unlink()
    assert greys(data) == list(range(10, 30))


@pytest.mark.parametrize("make", [sk.Loader, DataLoader])
def test_the_last_of_many_cached_shards_is_noticed(tmp_path, make):
    for number in range(70):
        np.save(path := tmp_path / f"{number:02}.npy", pixels(1))
    data = sk.ImageDataset(tmp_path / "*.npy", np.array, labels=None)
    list(loader := make(data, 10, num_workers=0))
    os.utime(path, (2, 2))
    with pytest.raises(sk.SourceError, match="69.npy has changed"):
        list(loader)


def test_an_archive_within_a_merged_source_is_noticed(tmp_path):
    paths = [write_zip(tmp_path / f"{one}.zip", {f"{one}.bmp": bitmap(1)}) for one in "abc"]
    data = sk.ImageDataset([sk.open(paths[:2]), paths[2]], labels=None)
    assert greys(data) == [1, 1, 1]
    os.utime(write_zip(paths[0], {"a.bmp": bitmap(2)}), (2, 2))
    with pytest.raises(sk.SourceError, match="a.zip has changed"):
        data[0]
