"""What users stored with a release must open in every later one. Never change tests/formats."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamkit as sk
from streamkit.util import files
from tests.downloads.server import Host

STORED = Path(__file__).with_name("formats")
# The stored names follow from the URL, so it is fixed, and a proxy on loopback answers for it.
URL, DATA = "http://files.invalid/data.bin", bytes(range(251)) * 160
FIELDS = {"x": "{key}.x.npy", "y": "{key}.y.json", "picture": "{key}.p.png", "raw": "{key}.r.bin"}


@pytest.fixture
def host(monkeypatch):
    with Host(DATA) as host:
        monkeypatch.setenv("http_proxy", host.base)
        monkeypatch.setenv("no_proxy", "")
        yield host


def test_a_packed_zip_of_version_1():
    data = sk.StreamDataset(STORED / "pack-1.zip", FIELDS)
    assert len(data) == 12 and data[7]["key"] == "000007" and data[7]["y"] == {"label": 1}
    assert np.array_equal(data[7]["x"], np.arange(8, dtype=np.float32))
    assert data[7]["picture"].flatten().tolist() == [7, 8, 9] and data[7]["raw"] == b"\7"


def test_loader_states_of_version_1():
    data = sk.StreamDataset(STORED / "pack-1.zip", FIELDS)
    for case in json.loads((STORED / "states-1.json").read_text()):
        loader = sk.Loader(data, collate_fn=sk.pad_collate, **case["arguments"])
        loader.load_state_dict(case["state"])
        assert [list(batch["key"]) for batch in loader] == case["rest"]


@pytest.mark.parametrize("kind", ["partial", "drive"])
def test_partial_downloads_of_version_1(host, tmp_path, monkeypatch, kind):
    if kind == "drive":
        monkeypatch.setattr(files, "mount_type", lambda path: "fuse.drive")
    shutil.copytree(STORED / f"{kind}-1", tmp_path / ".streamkit")
    host.data = bytes(1000) + DATA[1000:]  # only the stored bytes can make the start right
    assert sk.download(URL, tmp_path).read_bytes() == DATA


def test_a_receipt_of_version_1(host, tmp_path):
    shutil.copytree(STORED / "finished-1", tmp_path / ".streamkit")
    (tmp_path / "data.bin").write_bytes(DATA)
    assert sk.download(URL, tmp_path) == tmp_path / "data.bin" and not host.requests
