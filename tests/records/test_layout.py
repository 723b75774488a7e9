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


def test_a_class_that_may_be_masks_is_pointed_out(load):
    with pytest.warns(UserWarning, match="look like masks"):
        assert len(load(["photos/1.png", "truth/1_gt.png"])) == 2


def test_files_of_other_formats_are_reported(load):
    with pytest.warns(UserWarning, match=r"2 files.*'\.dcm', '\.svg'"):
        load(["a/1.png", "a/2.svg", "a/notes.txt", "b/1.dcm", "c/1.png", "README.rst"])


def test_an_optional_field_that_matches_nothing_is_reported(small_zip):
    with pytest.warns(UserWarning, match="'box'.*None in every sample"):
        sk.StreamDataset(
            small_zip, {"image": "{key}.png", "box": sk.Field("{key}.json", optional=True)}
        )


def test_integer_labels_match_folders_with_zeros_in_front(load):
    padded = ["000", "002", "010"]
    assert load(["10/a.png", "2/a.png"], classes=padded).targets.tolist() == [2, 1]
    assert load(["a.png"], labels=lambda name: 10, classes=padded).targets.tolist() == [2]
    with pytest.raises(sk.LabelError, match="'2'"):
        load(["a.png"], labels=lambda name: 2, classes=["02", "002"])
