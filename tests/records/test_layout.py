import pytest
from torchvision.datasets import ImageFolder

import streamkit as sk
from tests.data import images, write_folder, write_zip


@pytest.fixture
def load(tmp_path):
    return lambda names, **options: sk.ImageDataset(
        write_zip(tmp_path / "d.zip", images(names, (4, 4))), **options
    )


def test_order_is_torchvisions(tmp_path):
    names = ["c/z.png", "c/a/1.png", "c/a-b/1.png", "c/a/b/0.png", "10/x.PNG", "2/x.png"]
    root = write_folder(tmp_path, images([*names, "B/x.png", "c-d/x.png", "c d/x.png"]))
    folder, data = ImageFolder(root), sk.ImageDataset(root)
    assert data.class_to_idx == folder.class_to_idx
    assert [(str(root / k), y) for k, y in zip(data.keys, data.targets, strict=True)] == folder.imgs


@pytest.mark.parametrize("wrap", ["", "a/", "a/b/", "train/"])
def test_wrappers_are_seen_through(load, wrap):
    assert load([f"{wrap}cat/1.png", f"{wrap}dog/images/1.png"]).classes == ["cat", "dog"]
    flat = load([f"{wrap}1.png", f"{wrap}2.png"])
    assert (flat.classes, flat[0][1]) == ([], -1)


def test_hidden_folders_are_no_classes(load):
    data = load([".git/1.png", "cat/.ipynb_checkpoints/1.png", "cat/1.png", "dog/1.png"])
    assert list(data.keys) == ["cat/1.png", "dog/1.png"]


@pytest.mark.parametrize(
    "folders",
    [
        ["train/a", "val/a"],
        ["Training", "Testing"],
        ["seg_pred", "seg_train/a", "seg_test/a"],
        ["train/a", "train/b", "extra"],
    ],
)
def test_splits_are_never_classes(load, folders):
    with pytest.raises(sk.LabelError, match=r"sk.ImageDataset\('.*d.zip/w/\w*[Tt]rain\w*'\)"):
        load([f"w/{folder}/1.png" for folder in folders])


def test_a_train_can_be_a_class(load):
    assert load(["bus/1.png", "train/1.png"]).classes == ["bus", "train"]


def test_masks_are_no_class(load):
    with pytest.raises(sk.LabelError, match="StreamDataset"):
        load(["images/1.png", "masks/1.png"])


def test_a_stray_image_is_reported_and_changes_no_label(load):
    with pytest.warns(UserWarning, match="cover.png"):
        data = load(["cover.png", "w/cat/1.png", "w/dog/1.png"])
    assert data.classes == ["cat", "dog"] and len(data) == 2
    with pytest.raises(sk.LabelError, match="labels=None"):
        load(["1.png", "2.png", "3.png", "old/1.png"])


def test_classes_number_splits_alike(load):
    assert load(["0/a.png", "2/a.png"], classes=["0", "1", "2"]).targets.tolist() == [0, 2]
    assert load(["dog/a.png"], classes={"dog": 1, "cat": 0}).targets.tolist() == [1]
    with pytest.raises(sk.LabelError, match="'fox'"):
        load(["dog/a.png", "fox/a.png"], classes=["cat", "dog"])


def test_no_images_shows_what_is_there(load):
    with pytest.raises(sk.SourceError, match="no images.*notes.txt"):
        load(["notes.txt"])


@pytest.mark.parametrize("wrap", ["", "data/"])
@pytest.mark.parametrize(
    "train, val", [("train", "val"), ("Training", "valid"), ("x_train", "val2017")]
)
def test_a_split_is_picked_and_its_classes_are_numbered_as_the_others(load, wrap, train, val):
    folders = [
        f"{train}/ant",
        f"{train}/cow",
        f"{train}/test",
        f"{val}/cow",
        f"{val}/bee",
        "test/all",
    ]
    names = [f"{wrap}{folder}/1.png" for folder in folders]
    parts = [load(names, split=split) for split in ("train", "val")]
    assert [part.targets.tolist() for part in parts] == [[0, 2, 3], [1, 2]]
    assert parts[0].classes == parts[1].classes == ["ant", "bee", "cow", "test"]
    assert load(names, split="test").targets.tolist() == [-1]
    with pytest.raises(sk.SourceError, match=f"no split 'extra'.*{val}"):
        load(names, split="extra")


def test_a_split_with_one_class_and_a_split_of_pairs(load, tmp_path):
    assert load(
        ["train/a/1.png", "train/b/1.png", "val/b/1.png"], split="val"
    ).targets.tolist() == [1]
    path = write_zip(tmp_path / "p.zip", images(["train/x/1.png", "val/x/2.png"]))
    assert list(sk.StreamDataset(path, {"image": "x/{key}.png"}, split="val").keys) == ["2"]


def test_classes_may_have_the_names_of_splits_or_masks(load):
    many = ["test", "train", *"abcdefg"]
    assert load([f"{name}/1.png" for name in many]).classes == sorted(many)
    for few in (["val", "train"], ["masks", "images"]):
        assert load([f"{name}/1.png" for name in few], classes=few).targets.tolist() == [1, 0]


@pytest.mark.parametrize("places", [("", "copy/"), ("w/", "w/w/"), ("Pets/", "pets/")])
@pytest.mark.parametrize("labels", ["auto", lambda name: name.split("/")[-2]])
def test_a_second_copy_is_left_out(tmp_path, places, labels):
    once = images(["cat/1.png", "cat/2.png", "dog/1.png"])
    twice = {place + name: data for place in places for name, data in once.items()}
    with pytest.warns(UserWarning, match=f"{places[1]}.*second copy"):
        data = sk.ImageDataset(write_zip(tmp_path / "a.zip", twice), labels=labels)
    assert list(data.keys) == [places[0] + name for name in once] and data.classes == ["cat", "dog"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [["a/x/1.png", "b/x/1.png"], ["mask/1.png", "no_mask/1.png"], ["a/1_mask.png", "b/2.png"]],
)
def test_classes_that_only_resemble_copies_or_masks_stay(load, names):
    assert load(names).targets.tolist() == [0, 1]


@pytest.mark.parametrize("image, mask", [("1.png", "1_mask.png"), ("images/1.jpg", "masks/1.png")])
def test_masks_inside_classes_are_left_out(load, image, mask):
    with pytest.warns(UserWarning, match="left out 2 masks"):
        data = load([f"{name}/{file}" for name in "ab" for file in (image, mask)])
    assert list(data.keys) == [f"a/{image}", f"b/{image}"]


@pytest.mark.parametrize(
    "odd", ["truth/1_gt.png", "SetMask/1.png", "vis/1.jpg", "b/mask_1.png", "runs/fit/loss.png"]
)
def test_a_folder_that_may_be_masks_or_plots_is_settled_by_classes(load, odd):
    names, top = ["cat/1.png", "dog/2.png", odd], odd.split("/")[0]
    for labels in ("auto", len):
        with pytest.raises(sk.LabelError, match=f"{odd}.*classes="):
            load(names, labels=labels)
    with pytest.warns(UserWarning, match="left out 1 masks"):
        assert list(load(names, classes=["cat", "dog"]).keys) == names[:2]
    assert len(load(names, classes=["cat", "dog", top])) == 3


def test_a_png_for_each_photograph_may_be_its_mask(load):
    names = ["fgr/1.jpg", "fgr/2.jpg", "pha/1.png", "pha/2.png"]
    with pytest.raises(sk.LabelError, match="pha/1.png.*classes="):
        load(names)
    assert len(load(names, classes=["fgr", "pha"])) == 4
    assert len(load([*names[:3], "pha/3.png"])) == 4


def test_files_of_other_formats_are_reported_and_never_cost_a_class(load):
    with pytest.warns(UserWarning, match=r"1 files.*'\.svg'"):
        load(["a/1.png", "a/2.svg", "a/notes.txt", "c/1.png", "README.rst"])
    for lost in ("b/1.svg", "b/notes.txt"):
        with pytest.raises(sk.LabelError, match=f"{lost}.*classes="):
            load(["a/1.png", lost, "c/1.png"])
    assert load(["a/1.png", "b/notes.txt", "c/1.png"], classes=[*"abc"]).targets.tolist() == [0, 2]


@pytest.mark.parametrize("scans", [1, 30])
def test_dicom_beside_other_images_is_refused_unless_a_table_picks(load, scans, tmp_path):
    names = [*(f"{n}.dcm" for n in range(scans)), "cover.png"]
    with pytest.raises(sk.SourceError, match="0.dcm.*cover.png"):
        load(names, labels=None)
    assert list(load(names, labels={"0.dcm": "x"}).keys) == ["0.dcm"]
    (tmp_path / "table.csv").write_text("id,label\n0.dcm,x\n")
    with pytest.warns(UserWarning, match="no row"):
        assert list(load(names, labels=tmp_path / "table.csv").keys) == ["0.dcm"]


def test_an_optional_field_that_matches_nothing_is_refused(small_zip):
    with pytest.raises(sk.SourceError, match="the field 'box'"):
        sk.StreamDataset(
            small_zip, {"image": "{key}.png", "box": sk.Field("{key}.json", optional=True)}
        )


def test_an_empty_folder_keeps_its_number_in_every_split(tmp_path):
    root = write_folder(tmp_path, images(f"{s}/{c}/1.png" for s in ("train", "val") for c in "bc"))
    (root / "train/a").mkdir()
    (root / "train/.hidden").mkdir()
    for split in ("train", "val"):
        assert sk.ImageDataset(root, split=split).targets.tolist() == [1, 2]
        assert sk.ImageDataset(root=root / split).classes == [*"abc"]


@pytest.mark.parametrize("write", [write_folder, write_zip])
@pytest.mark.parametrize(
    "train, val", [("train", "val"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_a_path_to_one_split_is_numbered_like_those_beside_it(tmp_path, write, train, val):
    names = [f"{train}/a/1.png", f"{train}/b/1.png", f"{train}/c/1.png", f"{val}/c/2.png"]
    root = write(tmp_path / "d", images(names))
    assert sk.ImageDataset(f"{root}/{val}").targets.tolist() == [2]
    by_function = sk.ImageDataset(f"{root}/{val}", labels=lambda name: name.split("/")[-2])
    assert by_function.targets.tolist() == [2]


@pytest.mark.parametrize("known", [["a", "b", "c"], ["1", "2", "10"]])
@pytest.mark.parametrize("training", ["train", "train/images"])
def test_class_folders_beside_loose_training_images_need_classes(tmp_path, training, known):
    names = [f"{training}/1.png", f"val/{known[0]}/2.png", f"val/{known[2]}/3.png"]
    root = write_folder(tmp_path, images(names))
    for source, split in ((root / "val", None), (root, "val")):
        with pytest.raises(sk.LabelError, match="classes="):
            sk.ImageDataset(source, split=split)
        assert sk.ImageDataset(source, split=split, classes=known).targets.tolist() == [0, 2]


def test_another_dataset_in_the_same_folder_changes_no_number(tmp_path):
    root = write_folder(tmp_path, images(["pets_test/cat/1.png", "pets_test/dog/1.png"]))
    write_folder(root / "zoo_train", images(["yak/1.png", "zebra/1.png"]))
    assert sk.ImageDataset(root / "pets_test").classes == ["cat", "dog"]
    write_folder(root / "zoo_train", images(["cat/1.png"]))
    with pytest.raises(sk.LabelError, match="1 would be 'dog' in one and 'yak' in the other"):
        sk.ImageDataset(root / "pets_test")
    write_folder(root / "zoo_train", images(["ape/1.png"]))
    with pytest.raises(sk.LabelError, match="'cat' would be 0 in one and 1 in the other"):
        sk.ImageDataset(root / "pets_test")


@pytest.mark.parametrize("folders", [("train", "test"), ("img/train2017", "img/val2017")])
@pytest.mark.parametrize("labels", [None, len, [0, 1], {"1.png": 0, "2.png": 1}])
def test_several_splits_need_split_whatever_the_labels(load, tmp_path, folders, labels):
    names = [f"{folders[0]}/1.png", f"{folders[1]}/2.png"]
    with pytest.raises(sk.LabelError, match="split="):
        load(names, labels=labels)
    assert len(load(names, labels=labels, split="all")) == 2
    with pytest.raises(sk.LabelError, match="split="):
        sk.StreamDataset(tmp_path / "d.zip", {"image": "{key}.png"})
    assert len(sk.StreamDataset(tmp_path / "d.zip", {"image": folders[0] + "/{key}.png"})) == 1


def test_the_source_is_given_once(small_zip):
    for options in ({}, {"source": small_zip, "root": small_zip}):
        with pytest.raises(TypeError, match="root="):
            sk.ImageDataset(**options)


def test_integer_labels_match_folders_with_zeros_in_front(load):
    padded = ["000", "002", "010"]
    assert load(["10/a.png", "2/a.png"], classes=padded).targets.tolist() == [2, 1]
    assert load(["a.png"], labels=lambda name: 10, classes=padded).targets.tolist() == [2]
    with pytest.raises(sk.LabelError, match="'2'"):
        load(["a.png"], labels=lambda name: 2, classes=["02", "002"])
