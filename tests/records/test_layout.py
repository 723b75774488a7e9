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
