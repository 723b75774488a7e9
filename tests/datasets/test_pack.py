import os
import re
import shutil
import signal
import subprocess
import zipfile

import numpy as np
import pytest
import torch

import streamkit as sk
from tests.data import Made, class_images, images, picture, write_folder
from tests.forks import in_a_child


def test_a_folder_packs_to_a_plain_zip_even_twice_into_itself(tmp_path):
    members = {**class_images(6), "ünï/empty.txt": b""}
    root = write_folder(tmp_path / "d", {**members, ".DS_Store": b"x"})
    for _ in range(2):
        path = sk.pack(root, root / "d.zip")
    with zipfile.ZipFile(path) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == members
    if shutil.which("unzip"):
        subprocess.run(["unzip", "-tq", path], check=True)


def test_samples_read_back(tmp_path):
    samples = [
        {
            "x": torch.full((i + 1, 2), 0.5),
            "img": picture(i),
            "meta": {"n": np.int8(i)},
            "raw": b"r",
        }
        for i in range(12)
    ]
    fields = {"x": "{key}.x.npy", "img": "{key}.img.png", "meta": "{key}.meta.json"}
    data = sk.StreamDataset(
        sk.pack(samples, tmp_path / "a.zip"), {**fields, "raw": "{key}.raw.bin"}
    )
    assert len(data) == 12
    for i, got in enumerate(data):
        assert np.array_equal(got["x"], samples[i]["x"]) and got["x"].dtype == np.float32
        assert np.array_equal(got["img"].permute(1, 2, 0), picture(i))
        assert (got["meta"], got["raw"], got["key"]) == ({"n": i}, b"r", f"{i:06}")


@pytest.mark.parametrize("transform", [None, np.array])
def test_a_packed_image_dataset_names_the_line_that_reads_it(tmp_path, transform):
    data = sk.ImageDataset(write_folder(tmp_path / "in", images(["a/1.png", "b/2.png"])), transform)
    with pytest.raises(sk.SourceError) as caught:
        sk.ImageDataset(sk.pack(data, tmp_path / "data.zip"))
    packed = eval(re.search(r"sk\.StreamDataset\(.*\}\)", str(caught.value))[0])
    assert [sample["label"] for sample in packed] == [0, 1]
    assert np.array_equal(packed[1]["image"], data[1][0])


def test_member_names(tmp_path):
    samples = [(np.zeros(1), 3), {"key": "p/7", "views": [np.zeros(1)] * 2}, np.zeros(1)]
    names = [
        "000000.0.npy",
        "000000.1.json",
        "000002.data.npy",
        "p/7.views.0.npy",
        "p/7.views.1.npy",
    ]
    assert sk.open(sk.pack(samples, tmp_path / "a.zip")).names == names


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"key": "a", "x": 1}, sk.LabelError),
        ({"key": "../b", "x": 1}, sk.LabelError),
        ({"key": "/b", "x": 1}, sk.LabelError),
        ({"x": np.array([object()])}, TypeError),
    ],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, bad, error):
    (dest := tmp_path / "a.zip").write_bytes(b"old")
    with pytest.raises(error):
        sk.pack([{"key": "a", "x": 1}, bad], dest)
    assert list(tmp_path.iterdir()) == [dest] and dest.read_bytes() == b"old"


def test_the_next_pack_clears_up_after_a_killed_one(tmp_path):
    def die_at_the_third(index):
        return os.kill(os.getpid(), signal.SIGKILL) if index == 2 else index

    dest = tmp_path / "data[1].zip"
    with pytest.raises(EOFError):
        in_a_child(lambda: sk.pack(Made(4, die_at_the_third), dest))
    (abandoned,) = tmp_path.iterdir()
    (in_use := tmp_path / f"{dest.name}.{os.getpid()}-0123abcd.tmp").touch()
    sk.pack([1], dest)
    assert not abandoned.exists() and set(tmp_path.iterdir()) == {dest, in_use}


def test_an_error_says_whether_reading_or_writing_failed(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.png"):
        sk.pack(Made(2, lambda _: (tmp_path / "absent.png").read_bytes()), tmp_path / "a.zip")
    assert not os.listdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(sk.StorageError, match="Could not write"):
        sk.pack([1], tmp_path / "file/a.zip")
