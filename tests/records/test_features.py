import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from tests.data import images, write_zip

NAMES = [f"{number}.png" for number in range(12)]
EXPECTED = torch.tensor([[n % 2, torch.nan if n == 3 else n + 0.5] for n in range(12)])
COLUMNS = {
    "age": [None if n == 3 else n + 0.5 for n in range(12)],
    "smokes": [n % 2 > 0 for n in range(12)],
}


@pytest.fixture(params=["frame", "csv", "parquet"])
def make(request, tmp_path):
    pandas, files = pytest.importorskip("pandas"), images(NAMES)

    def make(transform=None, features=("smokes", "age"), target=None, **columns):
        options = {"features": features, "target": target}
        if request.param == "parquet":
            table = pa.table({"image": list(files.values()), **COLUMNS, **columns})
            pq.write_table(table, path := tmp_path / "a.parquet")
            return sk.ImageDataset(path, transform, **options)
        labels = pandas.DataFrame({"id": NAMES, **COLUMNS, **columns})
        if request.param == "csv":
            labels.to_csv(labels := tmp_path / "a.csv", index=False)
        source = write_zip(tmp_path / "a.zip", files)
        return sk.ImageDataset(source, transform, labels=labels, **options)

    return make


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("transform", [None, T.Compose([T.RandomRotation(9), T.ToTensor()])])
def test_features_stay_with_their_image_on_every_route(make, transform):
    data = make(transform, grade=np.arange(12) % 3)
    assert_same(data[5][1:], (EXPECTED[5], 2))
    fold = next(sk.folds(data, 3))
    for kind, workers in [(sk.Loader, "auto")] * 3 + [
        (sk.Loader, 2),
        (DataLoader, 0),
        (DataLoader, 1),
    ]:
        ((_, features, labels),) = kind(fold.train, 8, num_workers=workers)
        assert_same(features, EXPECTED[fold.train_indices])
        assert labels.tolist() == (fold.train_indices % 3).tolist()


def test_resuming_and_a_device(make):
    data = make(grade=np.arange(12) % 3)
    loader, resumed = (sk.Loader(data, 4, True, seed=0, device="cpu") for _ in range(2))
    first = list(itertools.islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert_same([*first, *resumed], list(sk.Loader(data, 4, True, seed=0)))


def test_a_feature_is_never_the_label(make):
    assert set(make().targets) == {-1}
    with pytest.raises(sk.LabelError, match="'smokes' is in both"):
        make(target="smokes")


def test_a_feature_is_never_the_id(make):
    data = make(features=["visits"], visits=list(range(11, -1, -1)), target=False)
    assert data[0][1].tolist() == [11]


def test_text_and_unknown_columns_are_refused(make):
    with pytest.raises(sk.LabelError, match="'sex'.*'male'.*get_dummies"):
        make(features=["sex", *COLUMNS], sex=["male", "female"] * 6)
    with pytest.raises(sk.LabelError, match="height"):
        make(features="height")
