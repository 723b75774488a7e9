import numpy as np
import pytest

import streamkit as sk
from tests.data import images, write_folder, write_zip

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:Left out")
NAMES = ["a.png", "b.png", "c.png"]


@pytest.fixture
def source(tmp_path):
    def make(table="", names=NAMES):
        return write_zip(tmp_path / "d.zip", images(names, (4, 4)) | {"t.txt": table})

    return make


def named(data):
    if data.targets.ndim == 1:
        return [data.classes[label] for label in data.targets]
    return [[data.classes[at] for at in np.flatnonzero(row)] for row in data.targets]


@pytest.mark.parametrize("mark", ["|", ", ", " | "])
def test_tags_keep_their_spaces_between_bars_or_commas(source, mark):
    path = source(f"id;y\na;red fox{mark}owl\nb;owl\nc;red fox\n")
    assert named(sk.ImageDataset(path, labels="t.txt", target="tags:y")) == [
        ["owl", "red fox"],
        ["owl"],
        ["red fox"],
    ]
    with pytest.raises(sk.LabelError, match="target='tags:y'"):
        sk.ImageDataset(path, labels="t.txt")


def test_grouped_rows_give_all_their_tags_and_never_just_the_first_label(source):
    options = {"fields": {"x": "{key}.png"}, "table": "t.txt", "group_rows": True}
    path = source("id,y,same\nb,p,1\na,q,0\nb,r,1\n")
    assert named(sk.StreamDataset(path, target="tags:y", **options)) == [["p", "r"], ["q"]]
    assert sk.StreamDataset(path, target="same", **options).targets.tolist() == [1, 0]
    with pytest.raises(sk.LabelError, match="'b' differ in 'y'"):
        sk.StreamDataset(path, target="y", **options)


@pytest.mark.parametrize(
    "table, texts",
    [
        (
            "a one\nb two, or more words\nc and some three\nd so\n",
            ["one", "two, or more words", "and some three", "so"],
        ),
        ('a|"No," he said\nb|"open\nc|shut"\nd|x\n', ['"No," he said', '"open', 'shut"', "x"]),
        ("#what it is\n#and more of that\na w\n#not this one\nb x\nc y\nd z\n", [*"wxyz"]),
    ],
)
def test_free_text_plain_quotes_and_comments(source, table, texts):
    data = sk.StreamDataset(source(table, [*NAMES, "d.png"]), {"x": "{key}.png"}, table="t.txt")
    assert [sample["1"] for sample in data] == texts


def test_paths_with_spaces(source):
    names = ["my dog 1.png", "b.png", "c (2).png"]
    data = sk.ImageDataset(source("".join(f"{n} {len(n)}\n" for n in names), names), labels="t.txt")
    assert list(data.keys) == names and data.targets.tolist() == [12, 5, 9]


def test_an_encoding_is_taken_and_never_guessed(source):
    path = source("id,y\na,ねこ\nb,いぬ\nc,ねこ\n".encode("euc-jp"))
    assert sk.ImageDataset(path, labels="t.txt", encoding="euc-jp").classes == ["いぬ", "ねこ"]
    with pytest.raises(sk.LabelError, match="encoding="):
        sk.ImageDataset(path, labels="t.txt")
    with pytest.raises(sk.LabelError, match="not text in ascii"):
        sk.ImageDataset(path, labels="t.txt", encoding="ascii")


def test_a_frames_values_keep_their_types(source):
    cells = {
        "ok": [False] * 3,
        "box": [[1, 2], [3, 4], [5, 6]],
        "tags": [["a b"], [], ["c", "a b"]],
    }
    frame, path = pd.DataFrame({"id": NAMES, **cells}), source()
    first = sk.StreamDataset(path, {"x": "{key}.png"}, table=frame)[0]
    assert first["ok"] is False and first["box"] == [1, 2] and first["box"] is not frame.box[0]
    box, tags, ok = (
        sk.ImageDataset(path, labels=frame, target=name) for name in ("box", "tags", "ok")
    )
    assert box.targets.tolist() == cells["box"] and named(tags) == [["a b"], [], ["a b", "c"]]
    assert ok.classes == ["False", "True"] and not ok.targets.any()


@pytest.mark.parametrize(
    "labels",
    [
        [*"yxy"],
        np.array([*"yxy"]),
        pd.Series([*"yxy"], [9, 4, 7]),
        pd.Series([*"xyy"], [*"bca"]),
        {"c": "y", "a.png": "y", "b": "x"},
    ],
)
def test_labels_as_values(source, labels):
    data = sk.ImageDataset(source(), labels=labels)
    assert {key[0]: name for key, name in zip(data.keys, named(data), strict=True)} == dict(
        zip("abc", "yxy", strict=True)
    )
    with pytest.raises(sk.LabelError, match="2 values for 3 images"):
        sk.ImageDataset(source(), labels=[0, 1])


def test_a_list_of_paths_keeps_its_order(tmp_path):
    folder = write_folder(tmp_path, images(["x/2.png", "x/1.png", "y/1.png", "z/unused.png"]))
    paths = [folder / name for name in ("y/1.png", "x/2.png", "y/1.png", "x/1.png")]
    assert named(data := sk.ImageDataset(paths)) == [*"yxyx"]
    assert [path for path, _ in data.samples] == list(map(str, paths))
    assert sk.ImageDataset(pd.Series(map(str, paths)), labels=[3, 2, 3, 0]).targets.tolist() == [
        3,
        2,
        3,
        0,
    ]
    with pytest.raises(sk.SourceError, match="gone.png"):
        sk.ImageDataset([*paths, folder / "gone.png"])


def test_a_list_of_files_takes_its_labels_from_the_folders_and_never_from_row_numbers(source):
    names = [f"{'xy'[n % 2]}/{n}.png" for n in range(6)]
    assert named(sk.ImageDataset(source("y/3\nx/0\n", names), labels="t.txt")) == ["y", "x"]
    with pytest.warns(UserWarning, match="row numbers"):
        numbered = source("".join(f"{name} {n}\n" for n, name in enumerate(names)), names)
        assert named(sk.ImageDataset(numbered, labels="t.txt")) == [*"xyxyxy"]
    flat = [f"{n}.png" for n in range(60)]
    frame = pd.DataFrame({"file": flat, "uid": [f"u{7 * n}" for n in range(60)]})
    with pytest.raises(sk.LabelError, match="ids.* Pass target='uid'"):
        sk.ImageDataset(source("", flat), labels=frame)
    assert (
        sk.ImageDataset(source("", flat), labels=frame.assign(uid=np.arange(60) / 7)).targets[7]
        == 1
    )


def test_rows_that_agree_repeat_their_sample_and_blank_findings_are_nan(source):
    data = sk.ImageDataset(source("id,p,q\na,1,\nb,,0\na,1,\n"), labels="t.txt", target=["p", "q"])
    assert np.array_equal(data.targets, [[1, np.nan], [np.nan, 0], [1, np.nan]], equal_nan=True)
    ((batch, _),) = sk.Loader(data, 3)
    assert batch[0].equal(batch[2]) and not batch[0].equal(batch[1])


def test_one_splits_rows_do_not_join_anothers_files(source):
    path = source("id,y\nset/test/1.png,0\n", ["training/1.png", "testing/1.png"])
    assert len(sk.ImageDataset(path, labels="t.txt", split="test")) == 1
    with pytest.raises(sk.LabelError, match="set/test/1.png"):
        sk.ImageDataset(path, labels="t.txt", split="train")


def test_files_of_one_name_are_told_apart_by_their_folders(source):
    names = [f"all/p{n}/s/1.png" for n in range(30)]
    ids = [("up/" + name, name, name[4:])[n % 3] for n, name in enumerate(names)][::-1]
    data = sk.ImageDataset(source("", names), labels=dict.fromkeys(ids, 0))
    assert [path.partition(".zip/")[2] for path, _ in data.samples] == names[::-1]
    with pytest.raises(sk.LabelError, match="ambiguous"):
        sk.ImageDataset(source("", names), labels={"s/1.png": 0})


def test_a_table_that_shadows_the_archives_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.txt").write_text("id,y\na,1\n")
    path = source("id,y\na,2\n")
    with pytest.raises(sk.LabelError, match="current folder differs from .*d.zip/t.txt"):
        sk.ImageDataset(path, labels="t.txt")
    assert sk.ImageDataset(path, labels="./t.txt").targets.tolist() == [1]
    assert sk.ImageDataset(path, labels=path / "t.txt").targets.tolist() == [2]


def test_a_series_is_matched_to_the_keys_by_its_index(source):
    data = sk.ImageDataset(source(), labels=None)
    folds = sk.folds(data, column=pd.Series([0, 1, 1], ["c.png", "a.png", "b.png"]))
    assert [list(fold.val.keys) for fold in folds] == [["c.png"], ["a.png", "b.png"]]
    with pytest.raises(sk.LabelError, match="index of column=.*'b.png'"):
        sk.folds(data, column=pd.Series([0, 1, 1], ["c.png", "a.png", "z.png"]))


@pytest.mark.parametrize(
    "make",
    [
        lambda root, **options: sk.ImageDataset(root, labels=lambda name: name[0], **options),
        lambda root, **options: sk.ImageDataset(root, labels="labels.csv", **options),
        lambda root, **options: sk.StreamDataset(
            root, {"image": "{key}.png"}, table="labels.csv", target="kind", **options
        ),
    ],
)
def test_a_split_takes_the_training_splits_numbers(tmp_path, make):
    files = images(["train/a.png", "train/b.png", "val/b.png"])
    files["train/labels.csv"] = b"id,kind\na.png,a\nb.png,b"
    files["val/labels.csv"] = b"id,kind\nb.png,b"
    root = write_zip(tmp_path / "splits.zip", files)
    assert make(root, split="val").targets.tolist() == [1]


def test_a_class_that_the_training_split_lacks_needs_classes(source):
    path = source("", ["train/a.png", "train/c.png", "test/b.png"])
    options = {"labels": lambda name: name[0], "split": "test"}
    with pytest.raises(sk.LabelError, match="lacks: 'b'.*classes="):
        sk.ImageDataset(path, **options)
    assert sk.ImageDataset(path, classes=[*"abc"], **options).targets.tolist() == [1]


@pytest.mark.parametrize("train, val, split", [("", "", None), ("train/", "valid/", "val")])
def test_a_table_is_numbered_like_the_training_table_beside_it(tmp_path, train, val, split):
    files = images([f"{train}1.png", f"{train}2.png", f"{val}3.png"])
    files |= {"y_train.csv": b"id,y\n1,cat\n2,dog", "y_val.csv": b"id,y\n3,dog"}
    root = write_folder(tmp_path, files)
    for table in ("y_val.csv", root / "y_val.csv"):
        assert sk.ImageDataset(root, labels=table, split=split).targets.tolist() == [1]


@pytest.mark.parametrize("labels", [["dog"], {"1.png": "dog"}])
def test_text_labels_for_one_split_alone_need_classes(source, labels):
    with pytest.raises(sk.LabelError, match="classes=train.classes"):
        sk.ImageDataset(source("", ["train/1.png", "val/1.png"]), labels=labels, split="val")


@pytest.mark.parametrize("table", ["img/y.tsv", "notes/y.txt", "y.csv"])
def test_images_are_not_unlabelled_beside_their_table(tmp_path, table):
    files = images(["img/a.png", "img/b.png"]) | {table: b"id\ty\na\tcat\nb\tdog"}
    root = write_folder(tmp_path / "d", files)
    for path in [root, root / "img"][: 1 if "notes" in table else 2]:
        with pytest.raises(sk.LabelError, match="Pass labels='.*y\\."):
            sk.ImageDataset(path)
    assert sk.ImageDataset(root, labels=None).targets.tolist() == [-1, -1]


def test_nor_beside_a_file_for_each_label(tmp_path):
    labels = {"a.cls": b"1", "b.cls": b"0", "c.cls": b"1"}
    shard = write_zip(tmp_path / "shard.zip", images(NAMES) | labels)
    with pytest.raises(sk.SourceError, match=r"StreamDataset.*'\{key\}.png'.*'\{key\}.cls'"):
        sk.ImageDataset(shard)
    assert len(sk.ImageDataset(shard, labels=None)) == 3


@pytest.mark.parametrize("table", ["sample_submission.csv", "train.csv", "test/prices.csv"])
def test_a_table_about_something_else_leaves_images_unlabelled(tmp_path, table):
    rows = b"id,y\nq,1\nr,2" if "prices" in table else b"id,y\na,0\nb,0"
    root = write_zip(tmp_path / "d.zip", images(["test/a.png", "test/b.png"]) | {table: rows})
    assert sk.ImageDataset(root, split="test").targets.tolist() == [-1, -1]


def test_a_local_metadata_file_gives_the_labels(tmp_path):
    files = images(["p0/a.png", "p1/b.png"])
    files["metadata.csv"] = b"file_name,label,note\np0/a.png,dog,x\np1/b.png,cat,y"
    assert named(sk.ImageDataset(write_folder(tmp_path, files))) == ["dog", "cat"]


def test_a_list_of_one_splits_files_is_labelled_by_its_folders(source):
    names = [f"{split}/{name}/1.png" for split in ("train", "val") for name in "xy"]
    assert named(sk.ImageDataset(source("val/y/1.png\nval/x/1.png", names), labels="t.txt")) == [
        *"yx"
    ]


def test_a_shuffled_series_is_not_read_by_position(source):
    with pytest.raises(sk.LabelError, match="sort_index"):
        sk.ImageDataset(source(), labels=pd.Series([*"xyz"], [2, 0, 1]))


@pytest.mark.parametrize("asked", ["train.csv", "lists/train_labels.csv"])
def test_a_missing_table_gets_the_names_of_those_that_are_there(tmp_path, asked):
    members = images(["top/images/a.png"]) | {"top/lists/train_labels.csv": b"id,y\na,0"}
    with pytest.raises(sk.LabelError, match="has 'top/lists/train_labels.csv'"):
        sk.ImageDataset(write_zip(tmp_path / "a.zip", members), labels=asked)


@pytest.mark.parametrize("write", [write_zip, write_folder])
@pytest.mark.parametrize("split", [None, "test"])
@pytest.mark.parametrize("folders", [["0", "1", "2", "10"], ["1", "2"], ["00", "01", "02"]])
def test_integers_in_a_table_agree_with_numbered_folders(tmp_path, write, split, folders):
    members = images([*(f"Train/{name}/x.png" for name in folders), "Test/a.png"], (4, 4))
    path = write(tmp_path / "signs", members | {"Test.csv": b"Path,ClassId\nTest/a.png,2"})
    train = sk.ImageDataset(path, split="train")
    options = {"labels": "Test.csv", "target": "ClassId", "split": split}
    if folders[0] != "00":
        with pytest.raises(sk.LabelError, match=r"classes=train\.classes"):
            sk.ImageDataset(path, **options)
        options["classes"] = train.classes
    assert int(train.classes[sk.ImageDataset(path, **options).targets[0]]) == 2


@pytest.mark.parametrize("labels", [{"a.png": 2}, [2], lambda name: 2])
@pytest.mark.parametrize("wrapper", ["", "images/", "{}/"])
@pytest.mark.parametrize("train, test", [("train.zip", "test.zip"), ("train_images", "test")])
def test_so_do_they_wherever_the_training_split_lies(tmp_path, train, test, wrapper, labels):
    write = write_zip if train.endswith(".zip") else write_folder
    names = [f"{wrapper.format('train')}{name}/x.png" for name in ("0", "1", "2", "10", "other")]
    classes = sk.ImageDataset(write(tmp_path / train, images(names, (4, 4)))).classes
    path = write(tmp_path / test, images([f"{wrapper.format('test')}a.png"], (4, 4)))
    with pytest.raises(sk.LabelError, match=r"as text.*=train\.classes.*classes=range\(5\)"):
        sk.ImageDataset(path, labels=labels)
    assert sk.ImageDataset(path, labels=["2"], classes=classes).targets[0] == 3
    assert sk.ImageDataset(path, labels=labels, classes=range(5)).targets[0] == 2


def test_a_function_may_read_the_numbers_off_the_folders_of_every_split(tmp_path):
    write_folder(tmp_path, images([f"{s}/{n}/a.png" for s in ("train", "val") for n in (2, 10)]))
    for split in "train", "val":
        data = sk.ImageDataset(tmp_path / split, labels=lambda name: int(name.split("/")[0]))
        assert data.targets.tolist() == [10, 2]


@pytest.mark.parametrize(
    "comment",
    [
        "# a, b",
        "#made by hand, in May",
        "# a, b\r# c, d",
        "# a b",
        "# by hand, label",
        "# my label",
    ],
)
@pytest.mark.parametrize("separator", ", ")
@pytest.mark.parametrize("header, ending", [("photo,kind", ".png"), ("id,kind", "")])
def test_a_comment_above_the_header_is_passed_over(source, comment, separator, header, ending):
    rows = f"{header}\na{ending},x\nb{ending},y\nc{ending},x".replace(",", separator)
    data = sk.ImageDataset(source(f"{comment}\n{rows}"), labels="t.txt", target="kind")
    assert named(data) == ["x", "y", "x"]


@pytest.mark.parametrize(
    "header", ["file,label", "file, label", "image_id,label", "by hand, in May\nfile,label"]
)
@pytest.mark.parametrize("ids", [NAMES, "abc"])
@pytest.mark.parametrize("labels", ["xyz", "102", ["image", "text", "image"], ["no", "c1", "c2"]])
def test_the_comment_that_numpy_writes_is_the_header(source, tmp_path, header, ids, labels):
    rows = list(zip(ids, labels, strict=True))
    np.savetxt(table := tmp_path / "t.csv", rows, fmt="%s", delimiter=",", header=header)
    assert named(sk.ImageDataset(source(), labels=table, target="label")) == list(labels)
