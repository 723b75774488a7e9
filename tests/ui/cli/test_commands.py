from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import streamkit as sk
from streamkit.ui.cli.commands import main
from tests.data import archive_of, class_images, encoded, images, npy, write_folder, write_zip
from tests.hub import ADDRESS
from tests.records.columns.tables import has_the_pictures, parquet, table_of

PAIRS = images([f"{folder}/{i}.png" for folder in ("images", "masks") for i in range(3)])
LAYOUTS = {
    "classes": (class_images(6), 6),
    "splits": (images([f"{s}/{c}/1.png" for s in ("train", "val") for c in "abc"]), 3),
    "table": ({**images(["i/a.png", "i/b.png"]), "train.csv": b"id,label\nb,1\na,0\n"}, 2),
    "pairs": (PAIRS, 3),
    "shard": (
        {f"{i}.{e}": v for i in "abcd" for e, v in (("x.npy", npy(np.ones(1))), ("cls", b"1"))},
        4,
    ),
}


def with_tables(names, **tables):
    return images(names) | {name.replace("_", "/") + ".csv": text for name, text in tables.items()}


LAYOUTS |= {
    "many columns": (
        with_tables(["1.png", "2.png"], t="id,age,Diagnosis\n1.png,5,a\n2.png,7,b"),
        2,
    ),
    "no label column": (with_tables(["1.png", "2.png"], t="id,w,h\n1.png,5,1\n2.png,7,1"), 2),
    "rows without files": (with_tables(["1.png", "2.png"], t="id,y\n1.png,0\n2.png,1\n3.png,1"), 2),
    "another table": (with_tables(["a/1.png", "b/2.png"], t="name,colour\nant,red"), 2),
    "a table for each class": (
        with_tables(["a/1.png", "b/2.png"], a_t="id,y\n1.png,0", b_t="id,y\n2.png,1"),
        2,
    ),
    "one name in two splits": (
        with_tables(["train/1.png", "train/2.png", "test/1.png"], train="id,y\n1,a\n2,b"),
        2,
    ),
    "masks in each class": (
        images([f"{c}/{kind}/{c}.png" for c in "abc" for kind in ("images", "masks")]),
        3,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inspect_prints_a_line_that_loads_the_source(tmp_path, capsys, layout):
    members, count = LAYOUTS[layout]
    assert main(["inspect", str(write_zip(tmp_path / "it's.zip", members))]) == 0
    out = capsys.readouterr().out
    assert f"{len(members)} files" in out and "*." in out
    assert len(eval(out.splitlines()[-1], {"sk": sk})) == count


def test_check_lists_the_bad_files(tmp_path, capsys, small_zip):
    assert main(["check", str(small_zip)]) == 0
    path = write_zip(tmp_path / "a.zip", {**class_images(3), "x.jpg": b"", "y.npy": b"?"})
    assert main(["check", str(path)]) == 1
    *_, first, second, total = capsys.readouterr().out.splitlines()
    assert "x.jpg" in first and "y.npy" in second and total == "2 of 5 files are bad."


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
@pytest.mark.parametrize("write", [write_folder, write_zip])
def test_check_looks_into_archives(tmp_path, capsys, kind, write):
    parts = {"sound": class_images(3), "cut": class_images(3), "flawed": {"x.jpg": b"?"}}
    shards = {}
    for name, members in parts.items():
        archive = Path(archive_of(write_folder(tmp_path / name, members), kind, tmp_path))
        content = archive.read_bytes()
        shards[archive.name] = content[: len(content) // 3] if name == "cut" else content
    assert main(["check", str(write(tmp_path / "shards", shards))]) == 1
    cut, flawed, total = capsys.readouterr().out.splitlines()
    assert "cut." in cut and "x.jpg" in flawed and total == "2 of 5 files are bad."


def test_inspect_groups_the_rows_of_a_table_of_objects(tmp_path, capsys):
    table = b"ImageID,LabelName,XMin\na,cat,0.1\na,dog,0.2\nb,dog,0.3\n"
    members = {**images(["data/a.jpg", "data/b.jpg"]), "labels/detections.csv": table}
    data = suggested(tmp_path, capsys, members)
    assert [list(sample["LabelName"]) for sample in data] == [["cat", "dog"], ["dog"]]


def suggested_for(path, capsys):
    assert main(["inspect", str(path)]) == 0
    return eval(capsys.readouterr().out.splitlines()[-1], {"sk": sk})


@pytest.mark.parametrize("given", ["", "train-*.zip"])
@pytest.mark.parametrize("labels_in", ["shards", "table"])
def test_inspect_loads_every_shard(tmp_path, capsys, given, labels_in):
    for number in range(3):
        members = images([f"{number}.jpg"])
        if labels_in == "shards":
            members[f"{number}.cls"] = str(number).encode()
        elif number == 1:
            members["labels.csv"] = b"id,label\n0.jpg,0\n1.jpg,1\n2.jpg,2\n"
        write_zip(tmp_path / f"train-{number}.zip", members)
    write_zip(tmp_path / "val-0.zip", images(["9.jpg"]))
    data = suggested_for(tmp_path / given, capsys)
    assert [sample["cls" if labels_in == "shards" else 1] for sample in data] == [0, 1, 2]


@pytest.mark.parametrize("stem, odd", [("train_", "train_extra"), ("", "other")])
def test_inspect_finds_shards_beside_an_archive_that_is_named_like_them(
    tmp_path, capsys, stem, odd
):
    for name in f"{stem}1", f"{stem}2", odd:
        write_zip(tmp_path / f"{name}.zip", images([f"{name}.png"]))
    assert len(suggested_for(tmp_path, capsys)) == 2


def test_inspect_keeps_the_test_images_of_shards_out_of_training(tmp_path, capsys):
    lists = {"train.csv": b"file,label\nb/1.png,b\na/2.png,a", "test.csv": b"file,label\na/1.png,a"}
    write_zip(tmp_path / "part-0.zip", images(["images/a/1.png", "images/a/2.png"]) | lists)
    write_zip(tmp_path / "part-1.zip", images(["images/b/1.png", "images/b/2.png"]))
    assert sorted(suggested_for(tmp_path, capsys).keys) == ["a/2.png", "b/1.png"]


def test_inspect_goes_into_the_archives_in_shards(tmp_path, capsys):
    (tmp_path / "parts").mkdir()
    for number in range(2):
        inner = write_zip(tmp_path / "inner.zip", images([f"{number}.png"])).read_bytes()
        write_zip(tmp_path / f"parts/part-{number}.zip", {f"inner-{number}.zip": inner})
    assert len(suggested_for(tmp_path / "parts", capsys)) == 2


def test_pack(tmp_path):
    main(["pack", str(write_folder(tmp_path / "d", PAIRS)), str(tmp_path / "d.zip")])
    assert sk.open(tmp_path / "d.zip").names == sorted(PAIRS)


def test_download_takes_a_whole_repository(hub, tmp_path, capsys):
    hub.push({"train.csv": b"id,label\n"})
    assert main(["download", ADDRESS, str(tmp_path)]) == 0
    assert Path(capsys.readouterr().out.strip(), "train.csv").read_bytes() == b"id,label\n"


def test_inspect_keeps_the_encoding_in_its_line(tmp_path, capsys):
    path = write_zip(tmp_path / "a.zip", images(["AA/1.png", "BB/2.png"]))
    stored = path.read_bytes().replace(b"AA/", "猫/".encode("gbk"))
    path.write_bytes(stored.replace(b"BB/", "狗/".encode("gbk")))
    assert main(["inspect", str(path), "--encoding", "gbk"]) == 0
    assert eval(capsys.readouterr().out.splitlines()[-1], {"sk": sk}).classes == ["狗", "猫"]
    with pytest.raises(SystemExit):
        main(["inspect", str(path), "--encoding", "no such"])
    assert "unknown encoding: no such" in capsys.readouterr().err


@pytest.mark.parametrize(
    "photos, masks",
    [
        ("FlowerSeg/JPEGImages/{}.jpg", "FlowerSeg/SegmentationClass/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.png"),
    ],
)
def test_inspect_tells_images_from_masks(tmp_path, capsys, photos, masks):
    members = images([photos.format(n) for n in range(3)])
    members |= {masks.format(n): encoded(Image.new("L", (40, 30), 1)) for n in range(3)}
    assert main(["inspect", str(write_zip(tmp_path / "a.zip", members))]) == 0
    sample = eval(capsys.readouterr().out.splitlines()[-1], {"sk": sk})[0]
    assert sample["image"].shape == (3, 30, 40) and sample["mask"].unique().tolist() == [1]


@pytest.mark.filterwarnings("error")
def test_inspect_leaves_out_the_test_images_of_a_competition(tmp_path, capsys):
    members = with_tables(["train/1.png", "train/2.png", "test/3.png"], train="id,y\n1,a\n2,b")
    assert main(["inspect", str(write_zip(tmp_path / "a.zip", members))]) == 0
    assert len(eval(capsys.readouterr().out.splitlines()[-1], {"sk": sk})) == 2


def suggested(tmp_path, capsys, members):
    return suggested_for(write_zip(tmp_path / "a.zip", members), capsys)


@pytest.mark.parametrize(
    ("table", "classes"),
    [
        ("id,age,rust,scab\n1,30,1,0\n2,41,0,1", ["rust", "scab"]),
        ("id,class_a,class_b\n1,1,1\n2,0,1", ["class_a", "class_b"]),
        ("id,label,seen\n1,a|b,1\n2,b,0", ["a", "b"]),
        ("id,label\n1,a\n2,", ["a"]),
        ("id,caption\n1,a dog\n2,a cat", []),
    ],
)
def test_inspect_finds_the_labels_in_a_table(tmp_path, capsys, table, classes):
    assert suggested(tmp_path, capsys, with_tables(["1.png", "2.png"], t=table)).classes == classes


@pytest.mark.parametrize(
    ("table", "step"),
    [("id,label\n1,кот\n2,пёс".encode("cp1251"), "encoding="), ("id,y\n1,cat\n2,Cat", "classes=")],
)
def test_inspect_does_not_hide_labels_that_need_an_argument(tmp_path, capsys, table, step):
    with pytest.raises(sk.LabelError, match=step):
        suggested(tmp_path, capsys, with_tables(["1.png", "2.png"], t=table))


def test_inspect_gives_masks_a_split_and_no_table_of_their_values(tmp_path, capsys):
    members = {"train/values.csv": "value,class\n0,sky\n1,road"}
    for key in ("train/a", "train/b", "valid/c"):
        members |= images([f"{key}.jpg"]) | {f"{key}_mask.png": encoded(Image.new("L", (40, 30)))}
    assert list(suggested(tmp_path, capsys, members).keys) == ["a", "b"]


@pytest.mark.parametrize(
    "lists",
    [
        {"train.csv": "file,label\nb/1.png,b\na/2.png,a", "test.csv": "file,label\na/1.png,a"},
        {"meta/train.txt": "b/1\na/2", "meta/test.txt": "a/1\nb/2"},
        {"trainval.txt": "b/1.png 1\na/2.png 0", "test.txt": "a/1.png 0\nb/2.png 1"},
    ],
)
def test_inspect_leaves_out_what_a_list_keeps_for_testing(tmp_path, capsys, lists):
    members = images([f"images/{c}/{n}.png" for c in "ab" for n in (1, 2)]) | lists
    data = suggested(tmp_path, capsys, members)
    assert [key[:3] for key in data.keys] == ["b/1", "a/2"] and list(data.targets) == [1, 0]
    with pytest.raises(sk.SourceError, match=f"labels=.*{next(iter(lists))}"):
        sk.ImageDataset(tmp_path / "a.zip", split="train")


def test_inspect_gives_a_sample_for_each_caption(tmp_path, capsys):
    captions = "image,caption\na.jpg,A dog .\na.jpg,It runs .\nb.jpg,A cat .\nb.jpg,It sits ."
    members = images(["Images/a.jpg", "Images/b.jpg"]) | {"captions.txt": captions}
    data = suggested(tmp_path, capsys, members)
    assert len(data) == 4 and data[3]["caption"] == "It sits ."


def test_rows_are_checked_in_every_split_and_loaded_from_training(tmp_path, capsys):
    shards = {"test": table_of(1, files=[b"\x89PNG cut"]), "train": table_of(3)}
    members = {
        f"set/data/{split}-00000-of-00001.parquet": parquet(shards[split]) for split in shards
    }
    assert has_the_pictures(suggested(tmp_path, capsys, members), range(3))
    assert main(["check", str(tmp_path / "a.zip")]) == 1
    fault, total = capsys.readouterr().out.splitlines()
    assert "test-00000" in fault and total == "1 of 8 cells are bad."


@pytest.mark.parametrize("shape", [(6, 30, 28, 3), (6, 3)])
@pytest.mark.parametrize("inside", ["", "a.npz"])
def test_inspect_loads_arrays(tmp_path, capsys, shape, inside):
    (folder := tmp_path / "set").mkdir()
    np.savez(folder / "a.npz", x=np.zeros(shape, np.uint8), y=np.arange(6) % 2, names=["a", "b"])
    assert main(["inspect", str(folder / inside)]) == 0
    assert len(eval(capsys.readouterr().out.splitlines()[-1], {"sk": sk})) == 6


@pytest.mark.parametrize("write", [write_folder, write_zip])
@pytest.mark.parametrize("damage", ["footer", "page"])
def test_a_damaged_shard_is_reported_and_the_rest_is_still_checked(tmp_path, capsys, write, damage):
    sound, with_a_bad_cell = parquet(table_of(3)), parquet(table_of(1, files=[b"\x89PNG cut"]))
    damaged = sound[:-20] if damage == "footer" else sound[:4] + b"\xff" * 40 + sound[44:]
    shards = {"train-0": damaged, "train-1": with_a_bad_cell, "test-0": with_a_bad_cell}
    path = str(write(tmp_path / "set", {f"data/{name}.parquet": shards[name] for name in shards}))
    assert main(["check", path]) == 1
    out, error = capsys.readouterr()
    assert "train-1" in out and "test-0" in out and "2 of 4 cells are bad." in out
    assert error.count("train-0.parquet cannot be read") == 1
    if damage == "footer":  # inspect does not read every page
        assert main(["inspect", path]) == 1
        out, error = capsys.readouterr()
        assert "test-0" in out and "sk." not in out and "train-0.parquet cannot be read" in error
