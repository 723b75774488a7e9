import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T

import streamkit as sk
from streamkit.memory.budget import registry
from tests.data import Made, images, write_zip


@pytest.fixture
def data(tmp_path):
    """Ten patients of 20 slices. One slice in 20 is rare."""
    names = [f"{'common' if i % 20 else 'rare'}/p{i // 20}_{i}.png" for i in range(200)]
    return sk.ImageDataset(write_zip(tmp_path / "a.zip", images(names, (12, 12))))


@pytest.fixture(autouse=True)
def no_release(monkeypatch):
    # Each release collects garbage, which is slow and has tests of its own.
    monkeypatch.setattr("streamkit.memory.release.give_back", lambda before: (0, 0))


def patient(key):
    return key.split("/")[1].split("_")[0]


def val_keys(*args, **options):
    return [list(fold.val.keys) for fold in sk.folds(*args, **options)]


@pytest.mark.parametrize("options", [{}, {"groups": patient}, {"stratify": False}])
def test_each_sample_is_validated_once(data, options):
    folds = list(sk.folds(data, **options))
    assert [fold.index for fold in folds] == [0, 1, 2, 3, 4]
    assert sorted(key for fold in folds for key in fold.val.keys) == sorted(data.keys)
    for fold in folds:
        assert sorted([*fold.train.keys, *fold.val.keys]) == sorted(data.keys)
        if "stratify" not in options:
            assert np.bincount(fold.val.targets).tolist() == [38, 2]
        if "groups" in options:
            assert not set(map(patient, fold.train.keys)) & set(map(patient, fold.val.keys))


def test_groups_with_a_rare_class_are_spread_out(data):
    sick = np.array([patient(key) < "p5" for key in data.keys])
    for keys in val_keys(data, groups=[patient(key) for key in data.keys], stratify=sick):
        assert sorted(name < "p5" for name in set(map(patient, keys))) == [False, True]


def test_the_seed_decides_the_splits(data):
    assert val_keys(data, seed=1) == val_keys(data, seed=1) != val_keys(data, seed=2)


def test_given_folds_are_used_in_numeric_order(data):
    column = ["10"] * 5 + ["2"] * 7 + ["-1"] * 188
    assert val_keys(data, column=column) == [list(data.keys[5:12]), list(data.keys[:5])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, "2 values for 200"),
        ({"groups": [1, 2] * 100}, "5 folds from 2 groups"),
        ({"column": [0] * 200}, "one fold"),
        ({"column": [0, None] * 100}, "no value"),
        ({"column": [0, 1] * 100, "groups": patient}, "splits a group"),
    ],
)
def test_mistakes_are_reported_at_the_call(data, options, message):
    with pytest.raises(sk.LabelError, match=message):
        sk.folds(data, **options)


@pytest.mark.parametrize(
    "train",
    [
        [T.Resize(8), T.RandomHorizontalFlip()],
        [T.RandomResizedCrop(8)],
        [T.Resize(10), T.RandomCrop(8)],
    ],
)
def test_five_folds_decode_each_image_once(data, train):
    train, val = T.Compose([*train, T.ToTensor()]), T.Compose([T.Resize(8), T.ToTensor()])
    for fold in sk.folds(data, train_transform=train, val_transform=val):
        list(sk.Loader(fold.train, 32, shuffle=True))
        first, second = (next(iter(sk.Loader(fold.val, 40)))[0] for _ in range(2))
        assert torch.equal(first, second)
    assert data.stats.misses == 200
    assert torch.allclose(first[0], fold.val.with_transform(lambda picture: val(picture))[0][0])


def labelled(labels, first=0):
    data = Made(len(labels), lambda i: (first + i, labels[i]))
    data.targets = labels
    return data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["own", "subset", "concatenated"])
def test_any_dataset_is_split_by_its_labels(kind):
    labels = [0] * 16 + [1] * 4
    data = {
        "own": labelled(labels),
        "subset": Subset(labelled([2] * 5 + labels), range(5, 25)),
        "concatenated": ConcatDataset([labelled(labels[:9]), labelled(labels[9:], 9)]),
    }[kind]
    validated = []
    for fold in sk.folds(data, k=4):
        for part, indices in ((fold.train, fold.train_indices), (fold.val, fold.val_indices)):
            assert [part[at] for at in range(len(part))] == [data[at] for at in indices.tolist()]
        assert sum(data[at][1] for at in fold.val_indices) == 1 and len(fold.train) == 15
        validated += fold.val_indices.tolist()
    assert sorted(validated) == list(range(20))


def test_folds_that_cannot_be_stratified_say_so():
    with pytest.warns(UserWarning, match="cannot be stratified.*Made.*stratify="):
        sk.folds(Made(10, int))
    with pytest.warns(UserWarning, match="not integers. Pass stratify=True"):
        sk.folds(labelled([0.0, 1.0] * 5))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sk.folds(Made(10, int), stratify=False), sk.folds(Made(10, int), stratify=[0, 1] * 5)


def test_transforms_go_on_top_of_a_dataset_that_has_none():
    data = labelled([0, 1] * 5)
    fold = next(sk.folds(data, train_transform=lambda sample: -sample[0]))
    assert [fold.train[at] for at in range(8)] == (-fold.train_indices).tolist()
    assert fold.val[0] == data[fold.val_indices[0]]
    data.transform = abs
    with pytest.raises(ValueError, match="transform of its own"):
        sk.folds(Subset(data, range(10)), val_transform=abs)


def test_a_subclass_keeps_its_own_values_with_their_images(small_zip):
    class Numbered(sk.ImageDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.names[index]

    data = Numbered(small_zip)
    data.names = list(data.keys)
    fold = next(sk.folds(data, 3, train_transform=lambda image: image.size))
    assert [name for _, name in fold.val] == list(fold.val.keys)
    assert list(fold.train.subset([4, 1])) == [((40, 30), fold.train.keys[at]) for at in (4, 1)]


@pytest.fixture
def twelve(tmp_path):
    """Twelve images, and a table of their four patients."""
    names = [f"{n}.png" for n in range(12)]
    columns = {"id": names, "y": [0, 1] * 6, "patient": [f"p{n // 3}" for n in range(12)]}
    frame = pytest.importorskip("pandas").DataFrame(columns)
    files = images(names, (4, 4)) | {"t.csv": frame.to_csv(index=False)}
    return write_zip(tmp_path / "t.zip", files), frame


def test_copies_of_a_sample_stay_on_one_side(twelve):
    path, frame = twelve
    doubled = frame.iloc[[*range(12), *range(12)]].reset_index(drop=True)
    doubled.loc[12:, "id"] = [str(n) for n in range(12)]  # the same files, spelt another way
    for data in (
        sk.ImageDataset(path, labels=doubled, target="y"),
        sk.StreamDataset(path, {"x": "{key}.png"}, table=doubled),
        Subset(labelled([0, 1] * 6), [*range(12), *range(12)]),
    ):
        for fold in sk.folds(data, k=3):
            assert not set(fold.train_indices % 12) & set(fold.val_indices % 12)
        for argument in ("groups", "column"):
            with pytest.raises(sk.LabelError, match=f"{argument}= differs between the repeated"):
                sk.folds(data, **{argument: np.arange(24) % 5})


def test_a_reordered_series_is_matched_by_its_index(twelve):
    path, frame = twelve
    shuffled = frame.sample(frac=1, random_state=0)
    for table, groups in [
        (frame, shuffled["patient"]),
        ("t.csv", shuffled["patient"].str.upper()),
        (shuffled, shuffled["patient"].str.upper()),
        (shuffled.reset_index(drop=True), shuffled["patient"]),
        (shuffled, frame.set_index("id")["patient"]),
    ]:
        data = sk.ImageDataset(path, labels=table, target="y")
        for keys in val_keys(data, k=4, groups=groups):
            assert len({int(key[:-4]) // 3 for key in keys}) == 1


def test_an_index_that_could_be_read_in_two_ways_is_refused(twelve):
    path, frame = twelve
    shuffled = frame.sample(frac=1, random_state=0)
    for table, groups in [(None, shuffled["patient"]), (shuffled[["id", "y"]], frame["patient"])]:
        with pytest.raises(sk.LabelError, match="index of groups=.*to_numpy"):
            sk.folds(sk.ImageDataset(path, labels=table), k=4, groups=groups)


@pytest.fixture
def patients(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame
    names = [f"{number}.png" for number in range(30)]
    table = {"id": names, "label": np.arange(30) % 3, "patient": list("abcdefghij") * 3}
    source = write_zip(tmp_path / "a.zip", images(names))
    return lambda **more: sk.ImageDataset(source, labels=frame(table | more), target="label")


@pytest.mark.parametrize("kind", ["StratifiedGroupKFold", "GroupShuffleSplit", "TimeSeriesSplit"])
def test_a_splitter_or_its_list_gives_exactly_its_splits(patients, kind):
    options = {"random_state": 0} if "Shuffle" in kind else {}
    splitter = getattr(pytest.importorskip("sklearn.model_selection"), kind)(4, **options)
    data, groups = patients(), list("abcdefghij") * 3 if "Group" in kind else None
    expected = [
        (a.tolist(), b.tolist()) for a, b in splitter.split(data.keys, data.targets, groups)
    ]
    for k in (splitter, expected, iter(expected)):
        found = list(sk.folds(data, k, groups=groups and "patient", start=1))
        assert [
            (one.train_indices.tolist(), one.val_indices.tolist()) for one in found
        ] == expected[1:]
        assert list(found[0].val.keys) == [data.keys[at] for at in expected[1][1]]
    assert [row.fold for row in registry.folds] == [1, 2, 3]


def test_given_splits_that_leak_or_disagree_are_refused(patients):
    data, halves = patients(), [(range(15), range(15, 30))]
    with pytest.raises(sk.LabelError, match="validates on samples, such as '14.png'"):
        sk.folds(data, [(range(15), range(14, 30))])
    with pytest.raises(sk.LabelError, match="one group"):
        sk.folds(data, halves, groups="patient")
    with pytest.raises(sk.LabelError, match="rows of one file"):
        sk.folds(patients(id=[f"{n % 15}.png" for n in range(30)]), halves)
    for k in (5, halves):
        with pytest.raises(ValueError, match="column= has 3 folds"):
            sk.folds(data, k, column="label")
    assert len(list(sk.folds(data, 3, column="label"))) == 3
    with pytest.raises(TypeError, match="fold.train"):
        train, val = next(sk.folds(data, halves))


def test_a_shuffled_frames_index_is_not_taken_for_positions(tmp_path):
    names = [f"{number}.png" for number in range(6)]
    frame = pytest.importorskip("pandas").DataFrame({"id": names, "label": [0, 1] * 3})[::-1]
    data = sk.ImageDataset(write_zip(tmp_path / "a.zip", images(names)), labels=frame)
    with pytest.raises(sk.LabelError, match="pandas Index"):
        sk.folds(data, [(frame.index[:3], frame.index[3:])])


LEVELS = np.arange(200) % 10 * 7 % 10
STRATA = {
    "tags": np.eye(10)[LEVELS],
    "numbers": LEVELS + np.arange(200) / 400,
    "a column of classes": LEVELS[:, None],
    "a column of numbers": (LEVELS + np.arange(200) / 400)[:, None],
    "two columns": np.stack([LEVELS // 2, LEVELS % 2], 1),
    "two columns of text": np.stack([LEVELS // 2, LEVELS % 2], 1).astype(str),
}


@pytest.mark.parametrize("name", STRATA)
def test_values_of_any_shape_are_balanced(name):
    for fold in sk.folds(list(range(200)), 2, stratify=STRATA[name]):
        assert np.bincount(LEVELS[fold.val_indices]).tolist() == [10] * 10


def test_a_column_may_name_its_folds(data):
    assert val_keys(data, column=["b", "a"] * 100) == [list(data.keys[1::2]), list(data.keys[::2])]


def test_a_wide_table_of_counts_has_its_rarest_tag_shared_out():
    counts = np.random.default_rng(0).integers(0, 3, (500, 20))
    counts[5:, 7], counts[:5, 7] = 0, 2
    folds = sk.folds(list(range(500)), 5, stratify=counts)
    assert [np.count_nonzero(counts[fold.val_indices, 7]) for fold in folds] == [1] * 5
