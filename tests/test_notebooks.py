"""Every notebook runs in a real kernel, on generated data from loopback."""

import importlib.machinery
import importlib.util
import re
import subprocess
import sys
import types
import zipfile

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from tests.celeba import write_celeba
from tests.data import archive_of, encoded, picture, write_folder, write_zip
from tests.hosting import hosting
from tests.hub import ADDRESS
from tests.kernels import ROOT
from tests.rows.tables import parquet, table_of

NOTEBOOKS = {path.stem: path for path in (ROOT / "notebooks").glob("*.ipynb")}
WIDGET = "application/vnd.jupyter.widget-view+json"


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


def execute(name, folder, **parameters):
    """The text that the notebook shows, and the MIME types of its other outputs."""
    notebook = nbformat.read(NOTEBOOKS[name], 4)
    cell = tagged(notebook, "parameters")
    for key, value in parameters.items():
        assert f"\n{key} = " in f"\n{cell.source}"
        cell.source += f"\n{key} = {value!r}"
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "\n".join(one.get("text") or one.data.get("text/plain", "") for one in outputs)
    assert "Traceback" not in text
    return text, [kind for one in outputs for kind in one.get("data", ())]


def mebibytes(text, before):
    return float(re.search(rf"{before} ([\d.]+) MiB", text)[1])


@pytest.fixture
def host(tmp_path_factory):
    with hosting(tmp_path_factory.mktemp("host")) as host:
        yield host


@pytest.fixture
def flowers(host):
    """Laid out as the real archive is. Each class has its own tint, so it can be learnt."""
    members = {"LICENSE.txt": b"generated"}
    for seed in range(150):
        tint = np.eye(3)[seed % 3] * 0.7 + 0.3
        image = picture(seed, (80, 64))
        image.frombytes((np.asarray(image) * tint).astype(np.uint8).tobytes())
        members[f"{('roses', 'ferns', 'irises')[seed % 3]}/{seed}.jpg"] = encoded(image, "JPEG")
    archive_of(write_folder(host.root / "flower_photos", members), "gztar", host.root)
    return f"{host.url}/flower_photos.tar.gz"


def test_each_is_tested_has_no_outputs_and_installs_alike():
    assert all(f"test_{name}" in globals() for name in NOTEBOOKS)
    notebooks = [nbformat.read(path, 4) for path in NOTEBOOKS.values()]
    for notebook in notebooks:
        nbformat.validate(notebook)
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )
    assert len({tagged(notebook, "install").source for notebook in notebooks}) == 1


@pytest.mark.slow
def test_quickstart(flowers, tmp_path):
    text, kinds = execute("quickstart", tmp_path, URL=flowers, EPOCHS=4)
    assert "150 images of ferns, irises, roses" in text
    scores = [int(score) for score in re.findall(r"fold \d: accuracy (\d+)%", text)]
    assert len(scores) == 5 and np.mean(scores) > 60
    assert "150 decoded" in text and "Released" in text
    assert kinds.count(WIDGET) >= 2 and "image/png" in kinds


def test_celeba(host, tmp_path):
    home = write_celeba(host.root / "celeba", 600)
    with zipfile.ZipFile(home / "img_align_celeba.zip") as images:
        members = {name: images.read(name) for name in images.namelist()}
    members |= {path.name: path.read_bytes() for path in home.glob("*.txt")}
    write_zip(host.root / "celeba.zip", members)
    url = f"{host.url}/celeba.zip"
    text, kinds = execute("celeba", tmp_path, URL=url, ATTRIBUTE="Attribute_31", MEMORY="16MiB")
    assert "480 faces to train on, 60 to validate" in text and "Attribute_31: accuracy" in text
    assert 0 < mebibytes(text, "Budget: cache") <= 16 and "of 16.0 MiB" in text
    assert WIDGET in kinds and "image/png" in kinds and not list(tmp_path.rglob("*.jpg"))


def test_hub(hub, tmp_path):
    splits = {"train": table_of(12), "validation": table_of(6)}
    hub.push({f"data/{name}-00000-of-00001.parquet": parquet(one) for name, one in splits.items()})
    small = {"MODEL": "test_resnet", "PRETRAINED": False, "SIZE": 32, "EPOCHS": 2}
    text, kinds = execute("hub", tmp_path, DATASET=ADDRESS, **small)
    assert "12 images of zebra, ant, moth" in text and "epoch 1: accuracy" in text
    assert "12 decoded, 12 from the cache" in text and "image/png" in kinds


@pytest.mark.slow
def test_memory(flowers, tmp_path):
    text, kinds = execute("memory", tmp_path, URL=flowers)
    (warning,) = re.findall(r"UserWarning: RAM grows.*", text)
    assert (
        re.search(r'mostly in history\["val"\].*loss.item.*will fit', warning) and WIDGET in kinds
    )
    assert 'history["val"] (list' in re.search("Leaking:.*", text)[0]
    assert mebibytes(text, "Deleting gave back") > 100
    assert "history" not in re.search("Fixed:.*", text)[0] and "What would help most" in text
    assert mebibytes(text, "From Out: Released") > 150
    assert re.search(r"Caught:.*history \(list", text, re.DOTALL)


def test_the_install_cell_never_asks_pip_for_the_bare_name(tmp_path, monkeypatch):
    code = tagged(nbformat.read(NOTEBOOKS["quickstart"], 4), "install").source

    def installs(source=""):
        asked = []

        def pip(command, **options):
            asked.append(command[-1])
            return subprocess.CompletedProcess(command, 0)

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            exec(code.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return asked

    (here := tmp_path / "content").mkdir()
    monkeypatch.chdir(here)
    assert installs() == []
    outer_folder = importlib.machinery.ModuleSpec("streamkit", None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: outer_folder)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        installs()
    with pytest.raises(FileNotFoundError):
        installs("streamkit")
    assert installs("git+https://example.com/a.git") == ["git+https://example.com/a.git"]

    wheel = here / "streamkit-0.1.0-py3-none-any.whl"
    files = types.SimpleNamespace(upload=lambda: {wheel.name: b""})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "google.colab", types.SimpleNamespace(files=files))
        assert installs() == [str(wheel)]
    wheel.touch()
    assert installs() == [str(wheel)]
    monkeypatch.chdir(ROOT / "notebooks")
    assert installs() == [str(ROOT)]
