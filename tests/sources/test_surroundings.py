"""A class has one number in all splits, wherever they lie, or the error names ``classes=``."""

import json
import re
from functools import partial

import pyarrow as pa
import pytest

import streamkit as sk
from tests.data import archive_of, images, write_folder, write_zip
from tests.hosting import hosting
from tests.records.boxes.exports import OBJECTS, export, objects_in
from tests.records.columns.tables import parquet

TRAIN, VAL = ["ant/1.png", "bee/2.png", "cat/3.png"], ["ant/4.png", "cat/5.png"]
CLASSES = ["ant", "bee", "cat"]


def folder_of(name):
    return name.split("/")[-2]


def within(folder, names):
    return images(f"{folder}{name}" for name in names)


@pytest.mark.parametrize("labels", ["auto", folder_of])
@pytest.mark.parametrize(
    "train, val, wrapper, opened",
    [
        ("train.zip", "val.zip", "", "val.zip"),
        ("train.zip", "val.zip", "{}/", "val.zip"),
        ("train.zip", "val.zip", "{}/", "val.zip/val"),
        ("train.zip", "val.zip", "data/{}/", "val.zip/data/val"),
        ("TrainImages.zip", "TestImages.zip", "", "TestImages.zip"),
        ("VOCtrainval_2007.zip", "VOCtest_2007.zip", "", "VOCtest_2007.zip"),
        ("TrainVal", "Test", "", "Test"),
        ("training", "valid.zip", "", "valid.zip"),
        ("train.zip", "val", "", "val"),
        ("train/images.zip", "val/images.zip", "", "val/images.zip"),
    ],
)
def test_splits_side_by_side(tmp_path, labels, train, val, wrapper, opened):
    for name, split, names in (train, "train", TRAIN), (val, "val", VAL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write = write_zip if name.endswith(".zip") else write_folder
        write(tmp_path / name, within(wrapper.format(split), names))
    data = sk.ImageDataset(tmp_path / opened, labels=labels)
    assert (data.classes, data.targets.tolist()) == (CLASSES, [0, 2])


@pytest.mark.parametrize("labels", ["auto", folder_of])
def test_shards_and_inner_archives(tmp_path, labels):
    parts = {"train-0": TRAIN[:1], "train-1": TRAIN[1:], "val-0": VAL[:1], "val-1": VAL[1:]}
    zips = [write_zip(tmp_path / f"{name}.zip", images(own)) for name, own in parts.items()]
    outer = write_zip(tmp_path / "all.zip", {path.name: path.read_bytes() for path in zips})
    for home in tmp_path, outer:
        assert sk.ImageDataset(home / "val-*.zip", labels=labels).targets.tolist() == [0, 2]


@pytest.mark.parametrize("name", ["set{1}_{0}.zip", "{0}_cifar{1}0.zip", "{1}-{0}-0.zip"])
def test_another_datasets_training_split_changes_no_number(tmp_path, name):
    write_zip(tmp_path / name.format("train", 1), images(TRAIN))
    write_zip(tmp_path / name.format("train", 2), images(["bee/1.png", "cat/2.png", "dog/3.png"]))
    val = write_zip(tmp_path / name.format("val", 2), images(["bee/4.png", "dog/5.png"]))
    assert sk.ImageDataset(val).targets.tolist() == [0, 2]


@pytest.mark.parametrize("name", ["{}_vol{}.zip", "{}_{}of2.zip", "{}-part{}.zip"])
def test_every_shard_of_the_training_split_counts(tmp_path, name):
    write_zip(tmp_path / name.format("train", 1), images(TRAIN[::2]))
    write_zip(tmp_path / name.format("train", 2), images(TRAIN[1:]))
    val = write_zip(tmp_path / name.format("val", 1), images(VAL))
    assert sk.ImageDataset(val).targets.tolist() == [0, 2]


# Each name holds the classes after its colon. The first is opened, and gives these labels or None.
LAYOUTS = {
    "ILSVRC_img_val_sorted.zip:ac ILSVRC_img_train.zip:abc": None,
    "ILSVRC_img_train.zip:abc ILSVRC_img_val_sorted.zip:ac": [0, 1, 2],
    "val_sorted:ab train:abc": [0, 1],
    "val_sorted:ac train:ab": None,
    "val_sorted:abc train:ab": [0, 1, 2],
    "imagenet_val:ac ILSVRC2012_img_train.zip:abc": None,
    "flowers_val:xz cats_train:abc": [0, 1],
    "flowers_val:xz flowers_train:xyz cats_train:abz": [0, 2],
    "flowers_train:xz flowers_val:xz cats_train:abz cats_val:abz": [0, 1],
    "2_val:ac 1_train:abc": None,
    "val_v1.zip:ac train_v2.zip:abc": None,
    "val_10:bc train_10:bc train_100:abc": [0, 1],
    "val_10:bc train_100:abc": None,
    "val2017:ac train2017:ac train2014:abc": [0, 1],
    "val.zip:ac train-part1.zip:ab train-part2.zip:c": None,
    "val.zip:ab train-part1.zip:a train-part2.zip:bc": [0, 1],
    "test_hard:abc train:ac val:ac": None,
    "test:ac val:ac train_images:abc": None,
    "test_public:ac val_private:abc": None,
    "train_clean:ac train:abc val:ac": None,
    "train_big:abc train:ac val:ac": None,
    "val:ac train:ac train_big:abc": [0, 1],
    "train-1.zip:bc train-0.zip:ab val-0.zip:c": None,
    "train_v1:bc train_v2:abc": [0, 1],
    "train:abc train.zip:abc val.zip:ac": [0, 1, 2],
    "holdout_val/images:ac training_set/images:abc": None,
    "Validation Data:ac Training Images.zip:abc": None,
    "val (1).zip:ac train.zip:abc": [0, 2],
}


@pytest.mark.parametrize("labels", ["auto", folder_of])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_with_unlike_names_agree_or_are_refused(tmp_path, layout, labels):
    splits = dict(re.findall(r" ?(.+?):(\w+)", layout))
    for at, (name, classes) in enumerate(splits.items()):
        write = write_zip if name.endswith(".zip") else write_folder
        write(tmp_path / name, images(f"{one}/{at}.png" for one in classes))
    opened = tmp_path / next(iter(splits))
    if LAYOUTS[layout] is not None:
        assert sk.ImageDataset(opened, labels=labels).targets.tolist() == LAYOUTS[layout]
        return
    with pytest.raises(sk.LabelError, match=r"would be \S+ in one and \S+ in the other.*classes="):
        sk.ImageDataset(opened, labels=labels)
    assert sk.ImageDataset(opened, labels=labels, classes=list("cba")).targets[-1] == 0


def test_an_unlike_split_whose_classes_are_unclear(tmp_path):
    write_folder(tmp_path / "train_set", images(TRAIN) | {"notes/a.txt": b""})
    with pytest.raises(sk.LabelError, match="classes=.*notes"):
        sk.ImageDataset(write_folder(tmp_path / "val", images(VAL)))
    (tmp_path / "cars_train.zip").write_bytes(b"PK")
    other = write_folder(tmp_path / "buses_val", images(["x/1.png", "y/1.png"]))
    assert sk.ImageDataset(other).classes == ["x", "y"]


def test_tables_and_parquet_with_unlike_names(tmp_path):
    files = {"train.csv": b"id,y\n1,a\n2,b", "val_fixed.csv": b"id,y\n2,b"}
    files |= {"test_a.csv": b"id,y\n1,a", "train.parquet": parquet(pa.table({"y": ["a", "b"]}))}
    files |= {"dev_clean.parquet": parquet(pa.table({"y": ["b"]}))}
    root = write_folder(tmp_path / "data", images(["1.png", "2.png"]) | files)
    with pytest.raises(sk.LabelError, match="train.csv.*classes="):
        sk.ImageDataset(root, labels="val_fixed.csv")
    with pytest.raises(sk.LabelError, match="train.parquet.*classes="):
        sk.StreamDataset(root / "dev_clean.parquet", target="y")
    with pytest.warns(UserWarning, match="no row"):
        assert sk.ImageDataset(root, labels="test_a.csv").targets.tolist() == [0]


def coco_of(*names):
    """One image with a box of the last class. The ids count from 1, as each export's do."""
    content = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "annotations": [{"image_id": 1, "category_id": len(names), "bbox": [0, 0, 2, 2]}],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(names, 1)],
    }
    return json.dumps(content).encode()


def test_coco_ids_are_not_trusted_without_the_training_split(tmp_path):
    for name, classes in {"train": CLASSES, "val": ["ant", "cat"], "test_b": ["cat"]}.items():
        write_zip(tmp_path / f"{name}.zip", images(["1.png"]) | {"boxes.json": coco_of(*classes)})
        (tmp_path / f"{name}.json").write_bytes(coco_of(*classes))
    pictures = write_folder(tmp_path / "pictures", images(["1.png"]))
    with hosting(tmp_path) as host:
        train = sk.DetectionDataset(f"{host.url}/train.zip")
        beside = sk.DetectionDataset(f"{host.url}/val.zip", annotations=tmp_path / "val.json")
        assert beside[0][1]["labels"].tolist() == [3]
        for make in (
            partial(sk.DetectionDataset, f"{host.url}/val.zip"),
            partial(sk.DetectionDataset, pictures, annotations=f"{host.url}/val.json"),
            partial(sk.DetectionDataset, tmp_path / "test_b.zip"),
            partial(sk.DetectionDataset, pictures, annotations=tmp_path / "test_b.json"),
        ):
            with pytest.raises(sk.LabelError, match="classes="):
                make()
            assert make(classes=train.classes)[0][1]["labels"].tolist() == [3]


def test_an_archive_of_all_annotations_numbers_a_split_on_a_server(tmp_path):
    splits = {"train": CLASSES, "val": ["ant", "cat"]}
    notes = {f"notes/instances_{name}2017.json": coco_of(*splits[name]) for name in splits}
    write_zip(tmp_path / "trainval2017.zip", notes)
    write_zip(tmp_path / "val2017.zip", images(["val2017/1.png"]))
    with hosting(tmp_path) as host:
        for given, split in (
            (f"{host.url}/trainval2017.zip/notes/instances_val2017.json", None),
            (f"{host.url}/trainval2017.zip", "val"),
            (tmp_path / "trainval2017.zip", "val"),
        ):
            val = sk.DetectionDataset(f"{host.url}/val2017.zip", annotations=given, split=split)
            assert val[0][1]["labels"].tolist() == [3]


def test_coco_ids_that_are_text_are_compared_too(tmp_path):
    for name, classes in {"train": CLASSES, "val_fixed": ["ant", "cat"]}.items():
        text = re.sub(
            rb'("id"|"category_id"): (\d), "(name|bbox)', rb'\1: "c\2", "\3', coco_of(*classes)
        )
        (tmp_path / f"{name}.json").write_bytes(text)
    pictures = write_folder(tmp_path / "pictures", images(["1.png"]))
    with pytest.raises(sk.LabelError, match="'cat' would be 1 in one and 2 in the other"):
        sk.DetectionDataset(pictures, annotations=tmp_path / "val_fixed.json")


def test_a_damaged_split_beside_it_needs_classes(tmp_path):
    val = write_zip(tmp_path / "val.zip", images(VAL))
    (tmp_path / "train.zip").write_bytes(val.read_bytes()[:99])
    with pytest.raises(sk.LabelError, match="classes=.*train.zip"):
        sk.ImageDataset(val)
    assert sk.ImageDataset(val, classes=CLASSES).targets.tolist() == [0, 2]


def test_an_unlabelled_or_unrelated_archive_changes_no_number(tmp_path):
    write_zip(tmp_path / "test.zip", images(["test/1.png"]))
    write_zip(tmp_path / "val.zip", images(["bus/1.png", "car/1.png"]))
    assert sk.ImageDataset(write_zip(tmp_path / "train.zip", images(TRAIN))).classes == CLASSES


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_empty_folder_in_an_archive_is_a_class(tmp_path, kind):
    root = write_folder(tmp_path / "pets", images(VAL))
    (root / "bee").mkdir()
    path = archive_of(root, kind, tmp_path)
    for source in path, path, [path, write_zip(tmp_path / "more.zip", images(["pets/cat/6.png"]))]:
        assert sk.ImageDataset(source).classes == CLASSES


def test_a_pattern_that_picks_a_split(tmp_path):
    root = write_folder(tmp_path, within("train/", TRAIN) | within("val/", VAL))
    data = sk.StreamDataset(root, {"image": "val/{key}.png"}, target=folder_of)
    assert data.targets.tolist() == [0, 2]
    alone = write_folder(tmp_path / "alone", within("val/", VAL))
    assert sk.StreamDataset(alone, {"image": "val/{key}.png"}, target=folder_of).classes == [
        "ant",
        "cat",
    ]


@pytest.mark.parametrize("path", ["{}-0000{}-of-0000{}.parquet", "{}/{}{}.parquet"])
def test_parquet_is_numbered_by_all_the_training_shards(tmp_path, path):
    shards = {("train", 0, 2): ["ant"], ("train", 1, 2): ["bee", "cat"], ("test", 0, 1): ["cat"]}
    files = {path.format(*at): parquet(pa.table({"y": own})) for at, own in shards.items()}
    test = write_folder(tmp_path, files) / path.format("test", 0, 1)
    assert sk.StreamDataset(test, target="y").targets.tolist() == [2]


def test_a_table_takes_the_training_table_of_its_fold(tmp_path):
    tables = {"training1.csv": b"id,y\n1,b", "training2.csv": b"id,y\n1,a\n2,b"}
    root = write_folder(tmp_path, images(["1.png"]) | tables | {"val2.csv": b"id,y\n1,b"})
    assert sk.ImageDataset(root, labels="val2.csv").targets.tolist() == [1]


def test_a_split_at_a_url_needs_classes_unless_its_archive_has_the_others(tmp_path):
    write_zip(tmp_path / "train.zip", images(TRAIN))
    val = write_zip(tmp_path / "val.zip", images(VAL))
    write_zip(tmp_path / "test_data.zip", within("train/", TRAIN) | within("val/", VAL))
    write_zip(tmp_path / "labels.zip", {"val.csv": b"id,y\n4,ant\n5,cat"})
    (tmp_path / "val.parquet").write_bytes(parquet(pa.table({"y": ["ant", "cat"]})))
    with hosting(tmp_path) as host:
        assert sk.ImageDataset(f"{host.url}/train.zip").classes == CLASSES
        assert sk.ImageDataset(f"{host.url}/test_data.zip/val").targets.tolist() == [0, 2]
        for make in (
            lambda **more: sk.ImageDataset(f"{host.url}/val.zip", **more),
            lambda **more: sk.ImageDataset(val, labels=f"{host.url}/labels.zip/val.csv", **more),
            lambda **more: sk.StreamDataset(f"{host.url}/val.parquet", target="y", **more),
        ):
            with pytest.raises(sk.LabelError, match="classes="):
                make()
            assert make(classes=CLASSES).targets.tolist() == [0, 2]


def test_voc_splits_in_archives_of_their_own(tmp_path):
    for split in OBJECTS:
        own = {name: data for name, data in export("roboflow voc").items() if split in name}
        write_zip(tmp_path / f"{split}.zip", own)
    assert objects_in(sk.DetectionDataset(tmp_path / "valid.zip")) == list(
        OBJECTS["valid"].values()
    )
    with hosting(tmp_path) as host, pytest.raises(sk.LabelError, match="classes="):
        sk.DetectionDataset(f"{host.url}/valid.zip")


def test_a_list_of_paths_in_one_zip_finds_the_settings_above(tmp_path):
    files = images(["train/a.png", "valid/b.png"]) | {"data.yaml": b"names: [cat, dog]"}
    files |= dict.fromkeys(["train/a.txt", "valid/b.txt"], b"1 .5 .5 .2 .2")
    path = write_zip(tmp_path / "export.zip", files)
    assert sk.DetectionDataset([path / "train", path / "valid"]).classes == ["cat", "dog"]
