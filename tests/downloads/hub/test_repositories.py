import random
import sys
import warnings
from types import SimpleNamespace

import pytest

import streamkit as sk
from streamkit.downloads.hub.layout import layout_of
from streamkit.ui.cli.commands import main
from tests.data import images, write_zip
from tests.hub import ADDRESS
from tests.records.boxes.exports import LAYOUTS, OBJECTS, export, objects_in
from tests.records.columns.tables import NAMES, has_the_pictures, parquet, table_of

CARD = b"""---
configs:
- config_name: small
  default: true
  data_files:
  - split: train
    path: small/train-*
  - split: extra
    path: ["small/a.parquet", "small/b.parquet"]
- config_name: 'no'
  data_dir: large
---
<div>A dataset</div>"""


def shards(first=0):
    names = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"]
    files = {
        f"data/{name}.parquet": parquet(table_of(4, first + 4 * n)) for n, name in enumerate(names)
    }
    return {".gitattributes": b"", "banner.png": b"x", **files}


def test_one_split_is_fetched_pinned_and_opens_offline(hub, tmp_path):
    hub.push(shards())
    data = sk.ImageDataset(ADDRESS, split="train")
    assert has_the_pictures(data, range(8)) and data.classes == NAMES
    assert not any("validation" in path for path in hub.paths)
    hub.push(shards(100))
    assert has_the_pictures(sk.ImageDataset(ADDRESS, split="val"), range(8, 12))
    folder = sk.download(ADDRESS, tmp_path)
    assert has_the_pictures(sk.ImageDataset(folder, split="train"), range(100, 108))
    hub.answer = lambda request: (503, {}, b"")
    hub.paths.clear()
    assert has_the_pictures(sk.ImageDataset(ADDRESS, split="validation"), range(108, 112))
    assert sk.StreamDataset(ADDRESS, split="train")[1]["label"] == 101 % 3 and not hub.paths
    assert sk.download(ADDRESS) == folder


def test_configs_and_what_is_missing(hub, capsys):
    names = ["small/train-0", "small/a", "small/b", "large/test/x", "large/train/x"]
    files = {f"{name}.parquet": parquet(table_of(2, 2 * n)) for n, name in enumerate(names)}
    hub.push({"README.md": CARD, **files})
    assert has_the_pictures(sk.ImageDataset(ADDRESS, split="extra"), range(2, 6))
    folder = sk.download(ADDRESS, config="no", split="test")
    for source in (ADDRESS, folder):
        assert has_the_pictures(sk.ImageDataset(source, config="no", split="test"), [6, 7])
    assert has_the_pictures(sk.ImageDataset(f"{ADDRESS}/large/*/x.parquet"), range(6, 10))
    for options, message in [
        ({}, "has the splits 'train', 'extra'"),
        ({"split": "test"}, "no split 'test'. Choose from 'train', 'extra'"),
        ({"config": "big"}, "no config 'big'. Choose from 'small', 'no'"),
    ]:
        with pytest.raises(sk.SourceError, match=message):
            sk.ImageDataset(ADDRESS, **options)
    main(["inspect", ADDRESS])
    assert len(eval(capsys.readouterr().out.splitlines()[-1].strip())) == 2


def test_class_folders_are_numbered_alike_in_each_split(hub):
    hub.push(images(["train/a/0.png", "train/b/1.png", "train/c #1/2.png", "test/c #1/3.png"]))
    data = sk.ImageDataset(ADDRESS, split="test")
    assert (data.classes, data.targets.tolist()) == (["a", "b", "c #1"], [2])


@pytest.mark.parametrize("packing", ["loose", "a zip for each split", "one zip"])
def test_images_with_a_metadata_table(hub, tmp_path, packing):
    table = b"file_name,label,note\n1.png,owl,x\n0.png,emu,y\n"
    files = {"train/metadata.csv": table, **images(["train/0.png", "train/1.png"])}
    others = images(["test/5.png"])
    if packing == "a zip for each split":
        files = {"train.zip": write_zip(tmp_path / "a", files).read_bytes()}
        others = {"test.zip": write_zip(tmp_path / "b", others).read_bytes()}
    elif packing == "one zip":
        files, others = {"all.zip": write_zip(tmp_path / "a", files | others).read_bytes()}, {}
    hub.push(files | others)
    data = sk.ImageDataset(ADDRESS, split="train")
    assert (data.keys, data.targets.tolist()) == (["1.png", "0.png"], [1, 0])
    assert len(sk.ImageDataset(ADDRESS, split="test")) == 1


def test_a_gate_a_script_and_a_partial_copy(hub, monkeypatch):
    hub.push({"name.py": b"raise SystemExit"})
    hub.push({"default/partial-train/0000.parquet": parquet(table_of(2))}, "refs/convert/parquet")
    hub.token = "secret"
    with pytest.raises(sk.DownloadError, match="is gated.*accept its terms.*HF_TOKEN"):
        sk.ImageDataset(ADDRESS)
    monkeypatch.setenv("HF_TOKEN", "secret")
    with pytest.raises(sk.SourceError, match=f"loading script.*{ADDRESS}@~parquet"):
        sk.ImageDataset(ADDRESS)
    for split in ("train", None):
        with pytest.raises(sk.SourceError, match="only part of the split 'train'.*5 GB"):
            sk.ImageDataset(f"{ADDRESS}@~parquet", split=split)
    assert len(sk.ImageDataset(f"{ADDRESS}@~parquet", split="partial-train")) == 2


@pytest.mark.parametrize("path", ["../a.parquet", "/a.parquet", "a\\..\\b.parquet"])
def test_a_listed_path_never_leaves_the_folder(hub, path):
    hub.push({"a.parquet": b"", path: b"x"})
    with pytest.raises(sk.DownloadError, match="out of its folder"):
        sk.download(ADDRESS)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.csv", "data/odd_one-00000-of-00001.csv"],
        ["training/a.csv", "dev/b.csv", "eval/c.csv"],
        ["my_train_1.csv", "train2.csv", "test-a.csv", "contest.csv"],
        ["a.csv", "strain/b.csv"],
    ],
)
def test_splits_are_those_that_datasets_finds(tmp_path, names):
    data_files = pytest.importorskip("datasets.data_files")
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    patterns = data_files.get_data_patterns(str(tmp_path))
    theirs = data_files.DataFilesDict.from_patterns(patterns, str(tmp_path))
    ours = layout_of(names, {}, None, "it").splits
    assert {split: {str(tmp_path / name) for name in ours[split]} for split in ours} == {
        split: set(paths) for split, paths in theirs.items()
    }


def test_fuzzed_cards_give_a_layout_or_our_error():
    rng, lines = random.Random(0), CARD.split(b"\n")
    pieces = [b"- ", b"[]", b"{}", b"path: {a: b}", b"*x", b"&x ", b"[", b"data_files: []", b"**"]
    for _ in range(600):
        spoilt = list(lines)
        at = rng.randrange(1, len(lines) - 2)
        spoilt[at] = spoilt[at][: rng.randrange(30)] + rng.choice(pieces)
        try:
            splits = layout_of(
                ["small/a.parquet"], {"README.md": b"\n".join(spoilt)}, None, "it"
            ).splits
            assert all(isinstance(split, str) for split in splits)
        except sk.StreamkitError as error:
            assert "it" in str(error)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_export_of_boxes_keeps_its_splits_and_names(hub, tmp_path, layout, zipped):
    files = export(layout)
    hub.push({"all.zip": write_zip(tmp_path / "a", files).read_bytes()} if zipped else files)
    for split, name in (("train", "train"), ("val", "valid")):
        data = sk.DetectionDataset(ADDRESS, split=split)
        assert objects_in(data) == list(OBJECTS[name].values())
        assert data.classes == ["cat", "dog", "no"]


@pytest.mark.parametrize("layout", ["coco", "roboflow yolo"])
def test_annotations_beside_a_zip_of_each_split(hub, tmp_path, layout):
    files = export(layout)
    for split in OBJECTS:
        own = {name: files.pop(name) for name in list(files) if name.startswith(split)}
        files[f"{split}.zip"] = write_zip(tmp_path / split, own).read_bytes()
    hub.push(files)
    data = sk.DetectionDataset(ADDRESS, split="train", classes=["nothing", "cat", "dog", "no"])
    assert [target["labels"].tolist() for _, target in data] == [[1, 3], [], [2]]


@pytest.mark.parametrize(
    "path, glob",
    [
        ("data/{}-00000-of-00001.parquet", "/data/*.parquet"),
        ("split={}/0.parquet", "/**"),
        ("train_test_split/{}/0.parquet", "/**"),
        ("train_test_split/{}.parquet", "/**"),
    ],
)
def test_a_split_has_no_rows_of_another(hub, path, glob):
    tables = {"train": table_of(3), "test": table_of(2, 3)}
    hub.push({path.format(split): parquet(table) for split, table in tables.items()})
    assert has_the_pictures(sk.ImageDataset(ADDRESS + glob, split="train"), range(3))
    assert has_the_pictures(sk.ImageDataset(ADDRESS + glob, split="test"), [3, 4])


@pytest.mark.parametrize(
    "files",
    [
        {"a.parquet": parquet(table_of(2, split=["train", "test"]))},
        {"metadata.csv": b"file_name,label,split\n0.png,a,train\n", **images(["0.png"])},
    ],
)
def test_a_column_of_splits_is_not_passed_over(hub, files):
    hub.push(files)
    with pytest.raises(sk.SourceError, match="splits in the column 'split'"):
        sk.ImageDataset(ADDRESS, split="train")


def test_a_table_for_each_split_beside_one_zip(hub, tmp_path):
    archive = write_zip(tmp_path / "a", images(["0.png", "1.png", "2.png"])).read_bytes()
    hub.push({"images.zip": archive, "train.csv": b"id,label\n2.png,b\n0.png,a\n"})
    with pytest.raises(sk.SourceError, match="pass 'train.csv' as labels="):
        sk.ImageDataset(ADDRESS, split="train")
    assert sk.ImageDataset(ADDRESS, labels="train.csv").keys == ["2.png", "0.png"]


@pytest.mark.parametrize("path", ["T{}/0", "T{}", "split=t{}/0", "train_test_split/t{}"])
def test_splits_that_datasets_would_mix_are_refused_by_name(hub, path):
    hub.push({f"{path.format(end)}.parquet": parquet(table_of(2)) for end in ("rain", "est")})
    with pytest.raises(sk.SourceError, match=r"est.*parquet.*end the address with /\*\*"):
        sk.ImageDataset(ADDRESS, split="train")


@pytest.mark.parametrize("folder", ["T{}", "data/split=t{}", "train_test_split/t{}"])
def test_so_are_such_splits_of_loose_images(hub, folder):
    parts = {"rain": ["a/0.png", "b/1.png"], "est": ["b/2.png"]}
    hub.push(images(f"{folder.format(end)}/{name}" for end in parts for name in parts[end]))
    with pytest.raises(sk.SourceError, match=r"est/b/2.png.*end the address with /\*\*"):
        sk.ImageDataset(ADDRESS, split="train")
    assert sk.ImageDataset(f"{ADDRESS}/**", split="train").targets.tolist() == [0, 1]
    assert sk.ImageDataset(f"{ADDRESS}/**", split="test").targets.tolist() == [1]


def test_a_class_called_train_does_not_hide_the_others(hub):
    hub.push(images([f"{name}/{n}.png" for name in ("car", "train") for n in range(3)]))
    with pytest.warns(UserWarning, match="left out 3 files that are in no split"):
        sk.ImageDataset(ADDRESS)
    assert sk.ImageDataset(f"{ADDRESS}/**").classes == ["car", "train"]


def test_a_split_that_would_number_its_own_classes_asks_for_classes(hub, tmp_path):
    parts = {"train": ["a/0.png", "b/1.png", "c/2.png"], "test": ["b/3.png", "c/4.png"]}
    zips = {split: write_zip(tmp_path / split, images(own)) for split, own in parts.items()}
    hub.push({f"{split}.zip": path.read_bytes() for split, path in zips.items()})
    with pytest.raises(sk.LabelError, match="classes=train.classes"):
        sk.ImageDataset(ADDRESS, split="test")
    with pytest.raises(sk.LabelError, match="classes=train.classes"):
        sk.ImageDataset(f"{ADDRESS}/test*.zip")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        classes = sk.ImageDataset(ADDRESS, split="train").classes
        assert sk.ImageDataset(ADDRESS, split="test", classes=classes).targets.tolist() == [1, 2]


def test_what_else_was_fetched_changes_no_number(hub, tmp_path):
    parts = {"train": ["b/0.png", "c/1.png"], "test": ["a/2.png", "c/3.png"]}
    zips = {split: write_zip(tmp_path / split, images(own)) for split, own in parts.items()}
    hub.push({f"{split}.zip": path.read_bytes() for split, path in zips.items()})
    sk.download(ADDRESS)
    assert sk.ImageDataset(ADDRESS, split="train").classes == ["b", "c"]


def test_a_zip_of_one_voc_split_asks_for_classes(hub, tmp_path):
    own = {name: data for name, data in export("roboflow voc").items() if "valid" in name}
    hub.push({"valid.zip": write_zip(tmp_path / "a", own).read_bytes(), "train.zip": b"x"})
    with pytest.raises(sk.LabelError, match="classes=train.classes"):
        sk.DetectionDataset(ADDRESS, split="val")
    with pytest.raises(sk.LabelError, match="classes=train.classes"):
        sk.DetectionDataset(f"{ADDRESS}/valid*.zip")
    data = sk.DetectionDataset(ADDRESS, split="val", classes=["cat", "dog", "no"])
    assert objects_in(data) == list(OBJECTS["valid"].values())


def test_a_glob_heeds_the_config_and_must_match(hub):
    tables = {"a": table_of(2), "b": table_of(2, 2)}
    files = {f"{name}/train/0000.parquet": parquet(table) for name, table in tables.items()}
    hub.push(files)
    hub.push(files, "refs/convert/parquet")
    assert has_the_pictures(sk.ImageDataset(ADDRESS, split="train"), range(4))
    for source in (
        f"{ADDRESS}@~parquet/**/*.parquet",
        sk.download(f"{ADDRESS}@~parquet", config="b"),
    ):
        assert has_the_pictures(sk.ImageDataset(source, config="b"), [2, 3])
    with pytest.raises(sk.SourceError, match=r"no file that matches '\*.parquet'"):
        sk.download(f"{ADDRESS}/*.parquet")


def test_colab_is_asked_once_and_again_only_after_a_refusal(hub, monkeypatch):
    answers = ["right", "wrong"]
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    userdata = SimpleNamespace(get=lambda name: answers.pop())
    monkeypatch.setitem(sys.modules, "google.colab.userdata", userdata)
    hub.push(shards())
    hub.token = "right"
    with pytest.raises(sk.DownloadError, match="gated"):
        sk.download(ADDRESS)
    assert len(sk.ImageDataset(sk.download(ADDRESS), split="train")) == 8


def test_an_expired_login_bars_only_what_needs_one(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    hub.push(shards())
    hub.expired = "old"
    assert len(sk.ImageDataset(ADDRESS, split="train")) == 8
    hub.token = "new"
    with pytest.raises(sk.DownloadError, match="has expired"):
        sk.ImageDataset(ADDRESS, split="val")


def test_a_mirror_gives_all_pages_itself(hub):
    hub.push(shards())
    hub.pages_name = hub.url + "/origin"
    assert len(sk.ImageDataset(ADDRESS, split="val")) == 4


@pytest.mark.parametrize(
    "names, fault",
    [
        (["train_val.parquet", "test.parquet"], "names a split twice"),
        (["training_data/train.parquet", "training_data/test.parquet"], "named like one split"),
        (["train/a.parquet", "train/b.csv", "train/c.csv"], "not mainly Parquet"),
    ],
)
def test_a_layout_with_two_readings_is_refused(hub, names, fault):
    hub.push(dict.fromkeys(names, b"x"))
    with pytest.raises(sk.SourceError, match=fault):
        sk.StreamDataset(ADDRESS, split="train")


def test_all_splits_of_a_commit_with_the_class_names_of_an_old_repository(hub):
    pa = pytest.importorskip("pyarrow")
    infos = b'{"owner--name": {"features": {"label": {"names": ["no", "yes"]}}}}'
    files = {
        f"data/{split}-0.parquet": parquet(pa.table({"x": rows, "label": [0, 1]}))
        for split, rows in (("train", [0, 1]), ("test", [2, 3]))
    }
    hub.push({"dataset_infos.json": infos, **files})
    commit = hub.branches["main"]
    hub.push(shards())
    data = sk.StreamDataset(f"{ADDRESS}@{commit}", split="all")
    assert [sample["x"] for sample in data] == [0, 1, 2, 3] and data.classes == ["no", "yes"]
