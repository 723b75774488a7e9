import json

import pytest

import streamkit as sk
from streamkit.ui.cli.commands import main
from tests.data import write_folder, write_zip
from tests.records.boxes.exports import (
    NAMES,
    OBJECTS,
    PHOTO,
    coco_json,
    export,
    objects_in,
    voc_xml,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BOX = (0, 0, 0, 20, 16)
XML, ROW = voc_xml([BOX]), b"0 .125 .125 .25 .25"


def load(tmp_path, files, *arguments, **options):
    """A file whose content is None is a photo."""
    files = {name: PHOTO if data is None else data for name, data in files.items()}
    return sk.DetectionDataset(write_folder(tmp_path / "set", files), *arguments, **options)


def coco(names, *file_names, **more):
    """Each image has one object, of the last class."""
    images = [{"id": id_, "file_name": name} for id_, name in enumerate(file_names)]
    last = {"category_id": list(names)[-1], "bbox": [0, 0, 20, 16]}
    content = {
        "images": images,
        "annotations": [{"image_id": image["id"], **last} for image in images],
        "categories": [{"id": id_, "name": name} for id_, name in names.items()],
    }
    return json.dumps(content | more).encode()


@pytest.mark.parametrize("write", [write_folder, write_zip])
@pytest.mark.parametrize("layout", ["roboflow yolo", "roboflow voc"])
def test_the_path_of_a_split_has_the_classes_of_all(tmp_path, layout, write):
    data = sk.DetectionDataset(write(tmp_path / "a.zip", export(layout)) / "valid")
    assert data.classes == NAMES
    assert objects_in(data) == list(OBJECTS["valid"].values())


@pytest.mark.parametrize("layout", ["voc", "roboflow voc", "yolo", "darknet"])
def test_all_splits_together(tmp_path, layout):
    expected = [objects for images in OBJECTS.values() for objects in images.values()]
    assert objects_in(load(tmp_path, export(layout), split="all")) == expected


def test_settings_above_count_only_for_their_own_folders_and_are_read_again(tmp_path):
    files = {}
    for folder in ("sets/day", "sets/other"):
        files |= {f"{folder}/images/a.png": PHOTO, f"{folder}/labels/a.txt": ROW + b" .1 .1 .9 .9"}
    for name in ("man", "woman"):
        settings = f"train: sets/day/images\nkpt_shape: [2, 2]\nnames: [{name}]"
        write_folder(tmp_path, files | {"pose.yaml": settings.encode()})
        day = tmp_path / "sets/day"
        for data in sk.DetectionDataset(day), sk.DetectionDataset(day / "images", day / "labels"):
            assert (data.classes, objects_in(data)) == ([name], [[BOX]])
    assert sk.DetectionDataset(tmp_path / "sets/other").classes == ["0"]


@pytest.mark.parametrize("layout, folder", [("roboflow yolo", "valid/labels"), ("voc", "VOC2007")])
def test_settings_and_lists_count_beside_a_folder_of_annotations(tmp_path, layout, folder):
    folder += "/Annotations" * (layout == "voc")
    data = load(tmp_path, export(layout), folder, split="val")
    assert (data.classes, objects_in(data)) == (NAMES, list(OBJECTS["valid"].values()))


@pytest.mark.parametrize("val", [{1: "owl"}, {1: "owl", 2: "cat", 3: "elk"}, {5: "elk", 7: "owl"}])
@pytest.mark.parametrize("notes", ["{0}/{0}.json", "notes/instances_{0}.json"])
def test_a_coco_class_has_one_number_in_all_splits(tmp_path, val, notes):
    files = {notes.format("train"): coco({1: "cat", 2: "owl"}, "a.png"), "train/a.png": None}
    files |= {notes.format("val"): coco(val, "a.png"), "val/a.png": None}
    train = load(tmp_path, files, split="train")
    assert train.classes[1:3] == ["cat", "owl"]
    by_path = sk.DetectionDataset(tmp_path / "set/val", tmp_path / "set" / notes.format("val"))
    for data in (load(tmp_path, files, split="val"), by_path):
        assert data.classes == train.classes
        assert data.classes[data[0][1]["labels"].item()] == list(val.values())[-1]


def test_one_coco_file_for_all_splits_is_divided_by_folders(tmp_path):
    files = {"all.json": coco({1: "cat"}, "train/a.png", "val/a.png")}
    files |= {"train/a.png": None, "val/a.png": None}
    assert load(tmp_path, files, split="val").keys == ["val/a.png"]
    with pytest.raises(sk.SourceError, match="splits 'train', 'val'. Pass one as split="):
        load(tmp_path, files)


@pytest.mark.parametrize("path", ["/data/upload/3/a b.png", "..\\m\\a b.png", "s3://x/a%20b.png"])
def test_a_path_into_a_tools_store_finds_the_only_image_of_its_name(tmp_path, path):
    data = load(tmp_path, {"images/a b.png": None, "result.json": coco({0: "cat"}, path)})
    assert data.keys == ["images/a b.png"]


@pytest.mark.parametrize("paths", [["north/a.png"], ["/x/train/a.png"], ["/x/a.png", "/y/a.png"]])
def test_a_missing_coco_image_is_not_replaced_by_a_namesake(tmp_path, paths):
    with pytest.raises(sk.LabelError, match="is not in"):
        load(tmp_path, {"val/a.png": None, "result.json": coco({0: "cat"}, *paths)})


def test_other_coco_lists_and_a_parent_category_add_nothing(tmp_path):
    parent = {"id": 0, "name": "cat", "supercategory": "none"}
    notes = coco(
        {1: "cat"},
        "a.png",
        categories=[parent, {**parent, "id": 1, "supercategory": "cat"}],
        scenes=[{"image_id": None}, {"image_id": 0}],
        ignored=[{"image_id": 0, "category_id": 9, "bbox": [1, 1, 9, 9]}],
    )
    data = load(tmp_path, {"a.png": None, "a.json": notes})
    assert (data.classes, objects_in(data)) == (["0", "cat"], [[(1, *BOX[1:])]])


@pytest.mark.parametrize("line", ["south/a", "south\\a", "JPEGImages/south/a.png"])
def test_voc_ids_keep_their_folders(tmp_path, line):
    files = {"ImageSets/Main/train.txt": b"a", "ImageSets/Main/val.txt": line.encode()}
    for name in ("a", "south/a"):
        files |= {f"JPEGImages/{name}.png": None, f"Annotations/{name}.xml": XML}
    assert load(tmp_path, files, split="val").keys == ["JPEGImages/south/a.png"]
    assert load(tmp_path, files, split="train").keys == ["JPEGImages/a.png"]


def test_lists_that_pair_images_with_their_xml(tmp_path, capsys):
    files = {"trainval.txt": b"./img/a b.png ./xml/1.xml", "test.txt": b"img/c.png xml/2.xml"}
    files |= {"img/a b.png": None, "img/c.png": None, "xml/1.xml": XML, "xml/2.xml": voc_xml([])}
    assert objects_in(load(tmp_path, files, split="trainval")) == [[BOX]]
    main(["inspect", str(tmp_path / "set")])
    assert "split='trainval'" in capsys.readouterr().out


def test_two_yolo_splits_are_not_cut_down_to_one_folder(tmp_path):
    settings = b"train: /a/images\nval: /b/images\nnames: [cat]"
    files = {"data.yaml": settings, "images/a.png": None, "labels/a.txt": ROW}
    with pytest.raises(sk.SourceError, match="no images at '/b/images'.*They are in 'images'"):
        load(tmp_path, files, split="val")


@pytest.mark.parametrize("extra", ["drawn/a.png", "labels/a.png", "runs/detect/x/images/p.png"])
@pytest.mark.parametrize("notes", [{"labels/a.txt": ROW}, {"labels/a.xml": XML}])
def test_masks_drawings_and_plots_are_no_samples(tmp_path, extra, notes):
    assert load(tmp_path, {"images/a.png": None, extra: None, **notes}).keys == ["images/a.png"]


@pytest.mark.parametrize(
    "files, fault",
    [
        ({"a.xml": XML, "b.png": None}, "b.png has no XML file"),
        ({"a.xml": XML, "b.xml": XML}, "b.xml has no image"),
        ({"a.txt": ROW, "b.txt": ROW}, "b.txt has no image"),
        ({"a.txt": ROW, "a_mask.png": None}, "a_mask.png has no text file"),
        ({"a.txt": ROW, "more/b.png": None}, "b.png has no text file"),
        ({"a.xml": XML, "b.png": None, "b.xml": voc_xml([(0, 90, 0, 99, 9)])}, "lies outside"),
        (
            {"a.json": coco_json({"b": [(0, 0.1, 0.1, 0.5, 0.9)], "a": [BOX]}), "b.png": None},
            "frac",
        ),
        (
            {"a.json": coco({0: "x"}, "a.png", "b", images=[{"id": 0, "file_name": "a.png"}])},
            "annotates the image 1",
        ),
    ],
)
def test_what_is_unmatched_or_misplaced_is_left_out_only_if_asked(tmp_path, files, fault):
    with pytest.raises(sk.LabelError, match=f"{fault}.*drop_unmatched"):
        load(tmp_path, {"a.png": None, **files})
    with pytest.warns(UserWarning, match=fault):
        data = load(tmp_path, {}, drop_unmatched=True)
    assert (data.keys, objects_in(data)) == (["a.png"], [[BOX]])


def test_a_drawing_does_not_stand_in_for_a_missing_image(tmp_path):
    named = XML.replace(b"<size>", b"<filename>b.png</filename><size>")
    files = {"JPEGImages/a.png": None, "drawn/b.png": None}
    with pytest.raises(sk.LabelError, match="b.xml has no image"):
        load(tmp_path, files | {"Annotations/a.xml": XML, "Annotations/b.xml": named})


def test_a_box_outside_an_image_of_no_stated_size(tmp_path):
    data = load(tmp_path, {"a.png": None, "a.xml": voc_xml([(0, 90, 0, 99, 9)], (0, 0))})
    with pytest.raises(sk.SampleError, match="80 by 64 pixels, and a box lies outside"):
        data[0]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.xml", voc_xml([(0, 20, 16, 0, 0)])),
        ("a.json", coco_json({"a": [(0, 20, 0, 0, 16)]})),
        ("a.txt", ROW.replace(b".", b"0,")),
    ],
)
def test_other_ways_to_write_the_same_box(tmp_path, name, content):
    assert objects_in(load(tmp_path, {"a.png": None, name: content})) == [[BOX]]


@pytest.mark.parametrize("angles", [[1.57], [-0.2], [90, 90], [0.79], [30, 45]])
def test_a_sixth_column_may_be_an_angle_and_is_refused(tmp_path, angles):
    rows = "\n".join(f"{label} .5 .5 .2 .1 {angle}" for label, angle in enumerate(angles))
    with pytest.raises(sk.SourceError, match="sixth column.*four corners"):
        load(tmp_path, {"a.png": None, "a.txt": rows.encode()}, drop_unmatched=True)


@pytest.mark.parametrize(
    "name, encoding", [("汽车", "GBK"), ("猫", "shift_jis"), ("кот", "cp1251")]
)
def test_names_in_a_declared_or_given_encoding(tmp_path, name, encoding):
    xml = XML.decode().replace("cat", name)
    declared = f"<?xml version='1.0' encoding='{encoding}'?>{xml}".encode(encoding)
    assert load(tmp_path, {"a.png": None, "a.xml": declared}).classes == [name]
    texts = {"a.xml": xml, "classes.txt": name, "data.yaml": f"names: [{name}]"}
    texts["a.json"] = coco({0: "cat"}, "a.png").decode().replace('"cat"', f'"{name}"')
    for file, text in texts.items():
        files = {"a.png": None, file: text.encode(encoding)}
        files |= {} if file.startswith("a.") else {"a.txt": ROW}
        with pytest.raises(sk.LabelError, match="encoding="):
            load(tmp_path / file, files)
        assert load(tmp_path / file, files, encoding=encoding).classes == [name]


def test_ultralytics_voc_with_years_and_the_original_beside_it(tmp_path):
    settings = b"path: ../datasets/VOC\ntrain:\n  - images/train2012\n  - images/val2007\n"
    settings += b"val:\n  - images/test2007\ntest:\n  - images/test2007\nnames:\n  0: train"
    files = {"VOC.yaml": settings, "datasets/VOC/images/VOCdevkit/JPEGImages/a.png": None}
    for folder in ("train2012", "val2007", "test2007"):
        files[f"datasets/VOC/images/{folder}/a.png"] = None
        files[f"datasets/VOC/labels/{folder}/a.txt"] = ROW
    assert objects_in(load(tmp_path, files, split="train")) == [[BOX]] * 2
    assert load(tmp_path, files, split="val").keys == ["datasets/VOC/images/test2007/a.png"]


def test_fiftyones_coco_exports_with_a_folder_for_each_split(tmp_path):
    files = {"train/labels.json": coco({1: "cat", 2: "dog"}, "1.png"), "train/data/1.png": None}
    files |= {"validation/labels.json": coco({1: "dog"}, "1.png"), "validation/data/1.png": None}
    by_name = load(tmp_path, files, split="val")
    assert by_name.keys == ["validation/data/1.png"]
    for data in (by_name, sk.DetectionDataset(tmp_path / "set/validation")):
        assert objects_in(data) == [[(2, *BOX[1:])]]


def test_fiftyones_voc_export_with_a_folder_for_each_split(tmp_path):
    files = {"train/labels/1.xml": XML, "test/labels/1.xml": voc_xml([(1, *BOX[1:])])}
    files |= {"train/data/1.png": None, "test/data/1.png": None}
    by_name = load(tmp_path, files, split="test")
    for data in (by_name, sk.DetectionDataset(tmp_path / "set/test")):
        assert objects_in(data) == [[(1, *BOX[1:])]]


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"classes.txt": b"x", "labels/classes.txt": b"y"}, "name other classes"),
        ({"a.yaml": b"names: [x]", "b.yaml": b"names: [y]"}, "The settings could be"),
        ({"classes.txt": b"x", "labels/more/b.txt": ROW}, "b.txt has no image"),
    ],
)
def test_unclear_yolo_files(tmp_path, files, fault):
    with pytest.raises(sk.StreamkitError, match=fault):
        load(tmp_path, {"images/a.jpg": None, "labels/a.txt": ROW} | files)
