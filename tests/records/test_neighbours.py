"""Splits that only the program links."""

import numpy as np
import pandas as pd
import pytest

import streamkit as sk
from tests.data import images, write_folder

FRAME = pd.DataFrame(
    {
        "file": [f"{n}.png" for n in range(9)],
        "kind": ["ant", "bee", "cat", "ant", "bee", "cat", "ant", "cat", "cat"],
        "fold": [0, 0, 0, 1, 1, 1, 2, 2, 2],
    }
)
TRAIN, VAL = FRAME[FRAME.fold < 2], FRAME[FRAME.fold == 2]


def by_frame(folder, rows, **options):
    return sk.ImageDataset(folder, labels=rows, target="kind", **options)


def by_dict(folder, rows, **options):
    return sk.ImageDataset(folder, labels=dict(zip(rows.file, rows.kind, strict=True)), **options)


def by_lists(folder, rows, **options):
    return sk.ImageDataset([folder / name for name in rows.file], labels=[*rows.kind], **options)


def by_csv(folder, rows, **options):
    rows.to_csv(path := folder.parent / f"from_{rows.index[0]}.csv", index=False)
    with pytest.warns(UserWarning, match="Left out"):
        return sk.ImageDataset(folder, labels=path, target="kind", **options)


def by_fields(folder, rows, **options):
    return sk.StreamDataset(folder, {"x": "{key}.png"}, table=rows, target="kind", **options)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "photos", images(FRAME.file))


@pytest.mark.parametrize("opened", [by_frame, by_dict, by_lists, by_csv, by_fields])
def test_rows_of_one_folder_that_lack_a_class_are_refused_until_the_classes_are_given(
    folder, opened
):
    train = opened(folder, TRAIN)
    for _ in range(2):
        with pytest.raises(sk.LabelError, match="'cat' would be 1 in one and 2.*classes="):
            opened(folder, VAL)
    assert opened(folder, VAL, classes=train.classes).targets.tolist() == [0, 2, 2]


def test_the_fold_that_lacks_a_class_is_refused_also_if_it_is_opened_first(folder):
    splits = {}
    with pytest.raises(sk.LabelError, match="'bee'"):
        for fold in range(3):
            splits["val"] = by_frame(folder, FRAME[FRAME.fold == fold])
            splits["train"] = by_frame(folder, FRAME[FRAME.fold != fold])
    assert fold == 2


def test_a_cell_can_be_run_again_after_a_class_is_dropped(folder):
    splits = {}
    for frame in FRAME, FRAME[FRAME.kind != "ant"]:
        splits["train"] = by_frame(folder, frame[frame.fold != 1])
        splits["val"] = by_frame(folder, frame[frame.fold == 1])
    assert splits["train"].classes == splits["val"].classes == ["bee", "cat"]


def test_class_folders_are_compared_with_the_labels_of_a_folder_beside_them(folder):
    holdout = write_folder(folder.parent / "holdout", images(["ant/a.png", "cat/b.png"]))
    train = by_frame(folder, TRAIN)
    with pytest.raises(sk.LabelError, match="just opened from .*photos"):
        sk.ImageDataset(holdout)
    assert sk.ImageDataset(holdout, classes=train.classes).targets.tolist() == [0, 2]


def test_integers_from_a_function_are_compared_with_numbered_folders(tmp_path):
    signs = write_folder(tmp_path / "signs", images([f"{n}/a.png" for n in range(11)]))
    loose = write_folder(tmp_path / "loose", images(["10.png", "2.png"]))
    train = sk.ImageDataset(signs)

    def number(name):
        return int(name.removesuffix(".png"))

    with pytest.raises(sk.LabelError, match=r"classes=range\(N\)"):
        sk.ImageDataset(loose, labels=number)
    named = sk.ImageDataset(loose, labels=number, classes=train.classes)
    assert [train.classes[label] for label in named.targets] == ["10", "2"]
    assert sk.ImageDataset(loose, labels=number, classes=range(11)).targets.tolist() == [10, 2]


def test_a_dataset_that_shares_few_classes_keeps_its_own_numbers(folder):
    pets = write_folder(folder.parent / "pets", images(["cat/a.png", "dog/b.png"]))
    both = by_frame(folder, TRAIN), sk.ImageDataset(pets)
    assert [data.class_to_idx["cat"] for data in both] == [2, 0]


def test_a_folder_is_known_however_it_is_spelt(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    train = by_frame("photos", TRAIN)
    with pytest.raises(sk.LabelError, match="would be"):
        by_lists(folder, VAL)
    assert by_lists(folder, VAL, classes=train.classes).classes == train.classes


def test_datasets_in_between_do_not_hide_the_training_split(folder):
    kept = [
        by_frame(folder, TRAIN),
        sk.ImageDataset(folder, labels=None),
        sk.ImageDataset(folder, labels=TRAIN, target="fold"),
    ]
    kept.append(by_frame(folder, VAL, classes=kept[0].classes))
    with pytest.raises(sk.LabelError, match="'cat' would be 1 in one and 2"):
        by_frame(folder, VAL)


def test_ages_and_arrays_are_not_compared_with_folders(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    digits = write_folder(folder.parent / "digits", images([f"{n}/a.png" for n in range(1, 6)]))
    kept = [sk.ImageDataset(digits), by_frame("photos", TRAIN)]
    kept.append(sk.ImageDataset(folder, labels=range(18, 27)))
    kept.append(sk.ImageDataset(np.zeros((2, 8, 8, 3), np.uint8), labels=["bee", "cat"]))
    assert [data.targets[0] for data in kept] == [0, 0, 18, 0]


def test_folders_side_by_side_are_compared_though_their_files_have_the_same_names(tmp_path):
    first, second = (write_folder(tmp_path / name, images(FRAME.file[:4])) for name in "pq")
    train = sk.ImageDataset(first, labels=list("abca"))
    with pytest.raises(sk.LabelError, match="'b' would be 0 in one and 1"):
        sk.ImageDataset(second, labels=list("bcbc"))
    assert sk.ImageDataset(second, labels=list("bcbc"), classes=train.classes).targets[0] == 1
