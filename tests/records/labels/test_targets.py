"""What a column of labels becomes, and when it is refused."""

import json

import numpy as np
import pytest

import streamkit as sk
from tests.data import images, write_zip

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:Dropped")
FILES = [f"{n}.png" for n in range(6)]
FIELDS = {"image": "{key}.png"}


@pytest.fixture
def source(tmp_path):
    def make(others, names=FILES):
        return write_zip(tmp_path / "d.zip", images(names, (4, 4)) | others)

    return make


@pytest.fixture
def labelled(source):
    def make(cells, name="y", **options):
        table = pd.DataFrame({"file": FILES[: len(cells)], name: cells}).to_csv(index=False)
        return sk.ImageDataset(source({"t.csv": table}), labels="t.csv", **options)

    return make


@pytest.mark.parametrize("target", [None, "tags:y"])
@pytest.mark.parametrize(
    "cells",
    [
        ["['barn owl', 'wren']", "[]", "['wren']"],
        ['["barn owl","wren"]', "[]", '["wren"]'],
        ["['barn owl' 'wren']", "[]", "['wren']"],
        ["[np.str_('barn owl'), np.str_('wren')]", "[]", "[np.str_('wren')]"],
        ["('barn owl', 'wren')", "()", "('wren',)"],
        ['{"barn owl",wren}', "{}", '{"wren"}'],
        ['c("barn owl", "wren")', "c()", 'c("wren")'],
        ["[barn owl, wren]", "[]", "[wren]"],
    ],
)
def test_lists_written_as_text_are_tags(labelled, cells, target):
    data = labelled(cells, target=target)
    assert data.classes == ["barn owl", "wren"]
    assert data.targets.tolist() == [[1, 1], [0, 0], [0, 1]]


def test_quotes_and_commas_within_a_written_tag(labelled):
    tags = ["Anna's hummingbird", "owl, barn", "ñu"]
    assert labelled([repr(tags), json.dumps(tags[1:])]).classes == tags


def test_written_lists_of_numbers_are_vectors_or_tags(labelled):
    assert labelled(["[0.5, 1]", "[2, 3]"]).targets.tolist() == [[0.5, 1], [2, 3]]
    assert labelled(["[10, 2]", "[2]"], target="tags:y").classes == ["2", "10"]
    with pytest.raises(sk.LabelError, match="tags:"):
        labelled(["[10, 2]", "[2]"])


@pytest.mark.parametrize(
    "cells", [["a|b", "c|d"], ["a;b", "a", "b"], ["a, b", "a", "b"], ["c", "['a', 'b']"]]
)
def test_combinations_become_classes_only_when_asked(labelled, cells):
    with pytest.raises(sk.LabelError, match="tags:y"):
        labelled(cells)
    assert labelled(cells, target="class:y").classes == sorted(cells)


@pytest.mark.parametrize("target", ["y", "tags:y"])
@pytest.mark.parametrize("cell", ['{"choices":["a","b"]}', "[{'label': 'a'}]"])
def test_records_written_as_text_are_no_labels(labelled, cell, target):
    with pytest.raises(sk.LabelError, match="records"):
        labelled(["a", cell], target=target)


def test_two_spellings_of_a_class_are_refused_wherever_they_come_from(labelled, source):
    words = ["cat", "Cat", "dog"] * 2
    for load in (
        lambda **options: labelled(words, **options),
        lambda **options: labelled(words, target="tags:y", **options),
        lambda **options: sk.ImageDataset(source({}), labels=words, **options),
        lambda **options: sk.ImageDataset(
            {"x": np.zeros((6, 8, 8), np.uint8), "y": np.array(words)}, **options
        ),
    ):
        with pytest.raises(sk.LabelError, match="'Cat' and 'cat'.*classes="):
            load()
        assert load(classes=words[:3]).classes == words[:3]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("code", [f"x{7 * n}" for n in range(6)]),
        ("PatientID", ["p", "p", "q"]),
        ("split", ["train", "train", "val"]),
        ("note", ["A dog runs along the beach", "Two cats sleep on a red sofa"]),
    ],
)
def test_ids_splits_and_captions_are_labels_only_when_asked(labelled, name, cells):
    with pytest.raises(sk.LabelError, match=f"target='{name}'"):
        labelled(cells, name)
    pictures = np.zeros((len(cells), 8, 8), np.uint8)
    with pytest.raises(sk.LabelError, match=f"target='{name}'"):
        sk.ImageDataset({"x": pictures, name: np.array(cells)})
    assert labelled(cells, name, target=name).classes == sorted(set(cells))


@pytest.mark.parametrize("header", ["", "id kind\n"])
@pytest.mark.parametrize("kinds", [["pug", "sea lion", "pug"], ["sea lion", "pug", "pug"]])
def test_a_class_after_an_id_may_have_spaces(source, header, kinds):
    table = header + "".join(f"{n} {kind}\n" for n, kind in enumerate(kinds))
    data = sk.ImageDataset(source({"t.txt": table}), labels="t.txt")
    assert [data.classes[label] for label in data.targets] == kinds


def test_quotes_after_a_bar_and_a_space_are_text(source):
    path = source({"t.csv": 'id| text\n0| " No " he said\n1| " Open\n'})
    texts = [sample["text"] for sample in sk.StreamDataset(path, FIELDS, table="t.csv")]
    assert texts == ['" No " he said', '" Open']


def test_nested_json_keeps_its_numbers(source):
    row = {"id": "0", "box": [1, 2.5], "objects": {"area": [3], "name": "7"}, "tags": ["a b"]}
    path = source({"t.jsonl": json.dumps(row)})
    sample = sk.StreamDataset(path, FIELDS, table="t.jsonl")[0]
    assert (sample["box"], sample["objects"]) == (row["box"], row["objects"])
    assert sk.ImageDataset(path, labels="t.jsonl", target="tags").classes == ["a b"]
    with pytest.raises(sk.LabelError, match="records"):
        sk.ImageDataset(path, labels="t.jsonl", target="objects")


def test_a_repeated_id_is_named_once(source):
    path = source({"t.csv": "id,runs\n0,a\n0,b\n0,c\n1,d\n"})
    with pytest.raises(sk.LabelError, match="differ: '0'. Keep"):
        sk.ImageDataset(path, labels="t.csv")


def test_numbers_do_not_become_the_ids_when_the_paths_are_of_another_split(source):
    table = pd.DataFrame({"y": [1, 1, 1], "path": [f"valid/{n}.png" for n in range(3)]})
    path = source({}, [f"test/{n}.png" for n in range(3)])
    with pytest.raises(sk.LabelError, match="valid/0.png"):
        sk.ImageDataset(path / "test", labels=table, target="y")


@pytest.mark.parametrize(("target", "expected"), [("y", [1]), ("tags:y", [[0, 1]])])
@pytest.mark.parametrize("name", ["{}.csv", "lists/{}_labels.csv", "{0}/{0}.csv", "{}/y.csv"])
def test_the_training_splits_table_numbers_the_classes(source, name, target, expected):
    tables = {"train": "id,y\n0,ant\n1,bee\n", "valid": "id,y\n2,bee\n", "dev": "id,y\n3,cow\n"}
    path = source({name.format(split): text for split, text in tables.items()})
    train, valid = (
        sk.ImageDataset(path, labels=name.format(split), target=target)
        for split in ("train", "valid")
    )
    assert train.classes == valid.classes == ["ant", "bee"]
    assert valid.targets.tolist() == expected
    with pytest.raises(sk.LabelError, match="lacks the classes 'cow'.*classes="):
        sk.ImageDataset(path, labels=name.format("dev"), target=target)


def test_the_training_array_numbers_the_classes():
    pictures = np.zeros((2, 8, 8), np.uint8)
    arrays = {"x_train": pictures, "y_train": np.array([*"ab"]), "x_test": pictures}
    arrays["y_test"] = np.array([*"bb"])
    assert sk.ImageDataset(arrays, image="x_test", target="y_test").targets.tolist() == [1, 1]


def test_a_file_of_rows_is_numbered_by_the_training_file_beside_it(tmp_path):
    for split, words in ("train", "ab"), ("test", "bb"):
        np.savez(tmp_path / f"{split}.npz", x=np.zeros((2, 8, 8), np.uint8), y=np.array([*words]))
    assert sk.ImageDataset(tmp_path / "test.npz").targets.tolist() == [1, 1]


def test_labels_may_lie_in_a_second_file(tmp_path):
    pictures, path = np.zeros((2, 8, 8), np.uint8), tmp_path / "y.npz"
    np.savez(path, digits=[1, 0])
    assert sk.ImageDataset(pictures, labels=path).targets.tolist() == [1, 0]
    np.savez(path, coarse=[1, 0], fine=[5, 3])
    assert sk.ImageDataset(pictures, labels=path, target="fine").targets.tolist() == [5, 3]
    with pytest.raises(sk.LabelError, match="target=.*'coarse', 'fine'"):
        sk.ImageDataset(pictures, labels=path)


def test_dropped_rows_keep_their_classes(source):
    path = source({"t.csv": "id,y\nelsewhere,ant\n0,bee\n"})
    assert sk.ImageDataset(path, labels="t.csv", drop_unmatched=True).targets.tolist() == [1]


@pytest.mark.parametrize("shape", [(6, 1), (6, 1, 1, 1)])
def test_trailing_axes_of_one_are_dropped(source, shape):
    labels = np.arange(6).reshape(shape) % 2
    for pictures in (source({}), np.zeros((6, 8, 8), np.uint8)):
        data = sk.ImageDataset(pictures, labels=labels)
        assert data.targets.tolist() == [0, 1] * 3 and data.classes == ["0", "1"]


@pytest.mark.parametrize(
    "table",
    [
        "# made by hand\n#id,label\n0.png,x\n1.png,y",
        "id,label\n0.png,x,\n1.png,y,",
        "```csv\nid,label\n0.png,x\n1.png,y\n```\n",
    ],
)
def test_untidy_tables(source, table):
    data = sk.ImageDataset(source({"t.csv": table}, FILES[:2]), labels="t.csv")
    assert data.classes == ["x", "y"] and list(data.targets) == [0, 1]


def test_a_zipped_table(source, tmp_path):
    members = {"t.csv": "id,label\n0.png,y\n1.png,x", "__MACOSX/._t.csv": "?"}
    table = write_zip(tmp_path / "t.csv.zip", members)
    assert list(sk.ImageDataset(source({}, FILES[:2]), labels=table).targets) == [1, 0]


def test_integers_are_positions_among_the_classes(labelled):
    assert list(labelled([0, 2, 2, 0, 0, 2], classes=["z", "y", "x"]).targets) == [0, 2, 2, 0, 0, 2]
    with pytest.raises(sk.LabelError, match="from 0 to 2, but classes= names 2"):
        labelled([0, 2, 2, 0, 0, 2], classes=["z", "y"])
