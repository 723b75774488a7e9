"""Every ```python example runs, on generated files of the names that it uses."""

import gzip
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.boxes.exports import export
from tests.celeba import write_celeba
from tests.data import archive_of, encoded, images, nifti, sound, write_folder, write_zip
from tests.decode.test_dicom import slice_at
from tests.hosting import hosting
from tests.kernels import ROOT
from tests.rows.tables import parquet, table_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def write_inputs(folder):
    photos = images([f"photos/{'ab'[i % 2]}/{i}.jpg" for i in range(20)], (90, 80))
    write_zip(folder / "photos.zip", photos)

    pairs = images([f"images/{i}.jpg" for i in range(10)])
    pairs |= {f"masks/{i}_mask.png": encoded(Image.new("L", (40, 30), 255)) for i in range(10)}
    write_zip(folder / "pairs.zip", pairs)

    rows = "".join(f"{i:03},{'ab'[i % 2]},{i // 2}\n" for i in range(20))
    members = {
        "train.csv": f"id,label,patient\n{rows}",
        "sample_submission.csv": "id,label\n000,a\n",
    }
    for name, count in (("train_images.zip", 20), ("test_images.zip", 1)):
        inner = images([f"{i:03}.jpg" for i in range(count)])
        members[name] = write_zip(folder / "inner", inner).read_bytes()
    write_zip(folder / "competition.zip", members)

    volume = gzip.compress(
        nifti(np.arange(24**3, dtype=np.int16).reshape(24, 24, 24), np.diag([2.0, 2, 2, 1]))
    )
    task = {f"{kind}Tr/{i}.nii.gz": volume for kind in ("images", "labels") for i in range(5)}
    archive_of(write_folder(folder / "Task09_Spleen", task), "tar", folder)

    clips = {f"{i}.wav": sound(np.zeros(800 * (i + 1)), 8000) for i in range(8)}
    table = "id,fold,class\n" + "".join(f"{i}.wav,{i % 2 + 1},{'ab'[i // 4]}\n" for i in range(8))
    write_zip(folder / "clips.zip", clips | {"clips.csv": table})
    urban = {f"audio/fold1/{name}": data for name, data in clips.items()}
    urban["metadata/UrbanSound8K.csv"] = table.encode()
    archive_of(write_folder(folder / "UrbanSound8K", urban), "gztar", folder)
    write_celeba(folder / "data/celeba", 200)
    (folder / "train-0.parquet").write_bytes(parquet(table_of(12)))
    write_zip(folder / "export.zip", export("roboflow yolo"))
    write_zip(folder / "scans.zip", {f"one/{x}.dcm": slice_at(x) for x in range(4)})
    return folder


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, inputs, tmp_path, monkeypatch, hub):
    hub.push({"data/train-00000-of-00001.parquet": (inputs / "train-0.parquet").read_bytes()})
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "content"))
    with hosting(inputs) as host:
        for code in examples(page):
            code = code.replace("https://example.org", host.url)
            assert "https://" not in code
            exec(compile(code, page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        assert (linked := page.parent / (target or page.name)).exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
