import hashlib
import shutil
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from streamkit.records import celeba
from tests.celeba import ATTRIBUTES, write_celeba
from tests.hosting import hosting

KINDS = ["attr", "identity", "bbox", "landmarks"]


@pytest.fixture
def root(tmp_path):
    return write_celeba(tmp_path / "ours/celeba", 20).parent


@pytest.fixture
def theirs(root, tmp_path, monkeypatch):
    shutil.copytree(root, extracted := tmp_path / "theirs")
    zipfile.ZipFile(extracted / "celeba/img_align_celeba.zip").extractall(extracted / "celeba")
    (extracted / "celeba/img_align_celeba.zip").unlink()
    monkeypatch.setattr(torchvision.datasets.CelebA, "_check_integrity", lambda self: True)
    return lambda *args: torchvision.datasets.CelebA(extracted, *args)


@pytest.mark.parametrize("split", ["train", "Valid", "test", "all"])
def test_equals_torchvision(root, theirs, split):
    for kind in (*KINDS, ["identity"], KINDS[::-1], []):
        ours, expected = sk.CelebA(root, split, kind), theirs(split, kind)
        assert len(ours) == len(expected)
        for (image, target), (their_image, their_target) in zip(ours, expected, strict=True):
            assert np.array_equal(image, their_image) and repr(target) == repr(their_target)
        ours.transform = expected.transform = T.Compose([T.CenterCrop(64), T.ToTensor()])
        if kind:
            for make in (sk.Loader, DataLoader):
                torch.testing.assert_close(list(make(ours, 7)), list(DataLoader(expected, 7)))
    for name in ("attr", "identity", "bbox", "landmarks_align"):
        torch.testing.assert_close(getattr(ours, name), getattr(expected, name))
    assert ours.filename == expected.filename
    assert ours.attr_names == ATTRIBUTES == expected.attr_names[:40]
    assert torch.equal(sk.CelebA(expected.root, split).attr, ours.attr)


def test_target_transform_and_bad_arguments(root):
    assert sk.CelebA(root, "all", KINDS, target_transform=len)[0][1] == 4
    with pytest.raises(RuntimeError):
        sk.CelebA(root, target_type=[], target_transform=len)
    for options in ({"split": "val"}, {"target_type": "split"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            sk.CelebA(root, **options)


def test_kaggles_layout_as_a_folder_and_a_zip(root, tmp_path):
    kaggle = tmp_path / "kaggle"
    zipfile.ZipFile(root / "celeba/img_align_celeba.zip").extractall(kaggle / "img_align_celeba")
    for stem, header in (("list_attr_celeba", ATTRIBUTES), ("list_eval_partition", ["partition"])):
        rows = (root / f"celeba/{stem}.txt").read_text().splitlines()[-20:]
        lines = [["image_id", *header], *map(str.split, rows[::-1])]
        (kaggle / f"{stem}.csv").write_text("\n".join(map(",".join, lines)))
    expected = sk.CelebA(root, "test")
    for location in (kaggle, shutil.make_archive(kaggle, "zip", kaggle)):
        data = sk.CelebA(location, "test")
        assert data.filename == expected.filename and data.attr_names == ATTRIBUTES
        assert torch.equal(data.attr, expected.attr) and data[1][0] == expected[1][0]
        with pytest.raises(sk.SourceError, match="identity_CelebA.txt"):
            sk.CelebA(location, target_type="identity")


def test_a_subset_of_the_images_keeps_its_labels(root, theirs):
    expected = theirs("train")
    for name in expected.filename[:5]:
        (expected.root / "celeba/img_align_celeba" / name).unlink()
    for split, count in ("train", 16), ("all", 20):
        with pytest.raises(sk.SourceError, match=f"lacks 5 of the {count}.*drop_unmatched"):
            sk.CelebA(expected.root, split)
    assert torch.equal(sk.CelebA(expected.root, drop_unmatched=True).attr, expected.attr[5:])


def test_only_the_needed_files_are_required(root):
    for path in (root / "celeba").glob("*.txt"):
        path.unlink()
    assert len(sk.CelebA(root, "all", [])) == 20
    (root / "celeba/list_attr_celeba.txt").write_text("<html>\n<body>\nQuota exceeded")
    with pytest.raises(sk.LabelError, match="list_attr_celeba.txt.*error page"):
        sk.CelebA(root, "all")


def test_download_verifies_and_explains_the_quota(root, tmp_path, monkeypatch):
    def local(file):
        md5 = hashlib.md5((root / "celeba" / file.name).read_bytes()).hexdigest()
        return file._replace(drive_id=file.name, md5=md5)

    with hosting(root / "celeba") as host:
        monkeypatch.setattr(celeba, "_DRIVE", f"{host.url}/")
        monkeypatch.setattr(celeba, "_IMAGES", local(celeba._IMAGES))
        monkeypatch.setattr(celeba, "_TABLES", {k: local(f) for k, f in celeba._TABLES.items()})
        assert len(sk.CelebA(tmp_path / "new", download=True)) == 16
        assert len(list((tmp_path / "new/celeba").glob("[!.]*.txt"))) == 2
        assert len(list(sk.CelebA.download(tmp_path / "new").glob("[!.]*.txt"))) == 5
        page = "<!DOCTYPE html><html><title>Google Drive - Quota exceeded</title></html>"
        (root / "celeba/img_align_celeba.zip").write_text(page)
        with pytest.raises(sk.DownloadError, match=r"(?s)Quota exceeded.*Kaggle.*own Drive"):
            sk.CelebA.download(tmp_path / "late")
        (root / "celeba/list_attr_celeba.txt").write_text("tampered")
        with pytest.raises(sk.DownloadError, match=celeba._TABLES["attr"].md5):
            sk.CelebA.download(tmp_path / "wrong")


def test_the_target_type_can_be_replaced(root, theirs):
    faces = sk.CelebA(root, "all", "attr")
    faces[0]
    faces.target_type = "bbox"
    assert faces.target_type == ["bbox"] and torch.equal(faces[0][1], theirs("all", "bbox")[0][1])


def test_an_image_without_a_row_is_named(root):
    table = root / "celeba/identity_CelebA.txt"
    table.write_text(table.read_text().partition("\n")[2])
    with pytest.raises(sk.LabelError, match=r"identity_CelebA\.txt has no row for '000001\.jpg'"):
        sk.CelebA(root, target_type="identity")
