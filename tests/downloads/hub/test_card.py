import json
import os

import pyarrow as pa
import pytest

import streamkit as sk
from tests.data import images, write_folder
from tests.hub import ADDRESS
from tests.records.columns.tables import parquet, table_of

SHARD = "data/train-00000-of-00001.parquet"


def naming(*names, key="dtype"):
    return (
        f"---\ndataset_info:\n  features:\n  - name: label\n    {key}:\n      class_label:\n"
        f"        names: {list(names)}\n---\n"
    ).encode()


def of_labels(labels, names=None):
    features = {"label": {"_type": "ClassLabel", "names": names}} if names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return parquet(pa.table({"label": labels}).replace_schema_metadata(metadata))


def test_a_card_numbers_lists_of_names(tmp_path):
    card = naming("sun", "rain", key="sequence")
    write_folder(tmp_path, {"README.md": card, SHARD: of_labels([["rain"], ["sun", "rain"]])})
    assert [list(row["label"]) for row in sk.StreamDataset(tmp_path)] == [[1], [0, 1]]


@pytest.mark.parametrize(
    "shard, fault",
    [
        (of_labels(["a", "z"]), "label 'z', which is not among"),
        (of_labels([0], ["b", "a"]), "as 'b', 'a', and its card as 'a', 'b'"),
    ],
    ids=["unknown", "moved"],
)
def test_a_file_that_contradicts_its_card(tmp_path, shard, fault):
    write_folder(tmp_path, {"README.md": naming("a", "b"), SHARD: shard})
    with pytest.raises(sk.SourceError, match=fault):
        sk.StreamDataset(tmp_path)
    assert len(sk.StreamDataset(tmp_path / "data/*.parquet"))


def test_a_card_may_rename_classes(tmp_path):
    write_folder(tmp_path, {"README.md": naming("a", "b"), SHARD: of_labels([1], ["n0", "n1"])})
    assert sk.StreamDataset(tmp_path).classes == ["a", "b"]


def test_splits_that_number_their_classes_differently(tmp_path):
    files = {"train.parquet": of_labels([0], ["a", "b"]), "test.parquet": of_labels([0], ["b"])}
    write_folder(tmp_path, files)
    for split in ("train", "test"):
        with pytest.raises(sk.SourceError, match="number the classes of 'label' differently"):
            sk.StreamDataset(tmp_path, split=split)
    data = sk.StreamDataset(tmp_path / "test*.parquet", classes=["a", "b"])
    assert data.targets.tolist() == [1]


@pytest.mark.parametrize("unlabelled", ["test/9.png", "data/test/9.png"])
def test_a_split_without_labels_leaves_the_numbers_alone(hub, unlabelled):
    hub.push(images(["train/a/0.png", "train/b/1.png", "val/b/2.png", unlabelled]))
    assert sk.ImageDataset(ADDRESS, split="val").targets.tolist() == [1]


def test_each_folder_may_have_its_own_table(hub):
    tables = {
        "train/x/metadata.csv": b"file_name,label\n0.png,owl\n",
        "train/y/metadata.jsonl": b'{"file_name": "0.png", "label": "emu"}\n',
    }
    hub.push(tables | images(["train/x/0.png", "train/y/0.png"]))
    for source in (ADDRESS, sk.download(ADDRESS)):
        data = sk.ImageDataset(source, split="train")
        assert (data.classes, data.targets.tolist()) == (["emu", "owl"], [1, 0])


def test_a_card_is_full_yaml(hub):
    card = b"""
configs:
- &first {config_name: 2020, data_dir: null, data_files: a.parquet, default: no}
- {<<: *first, config_name: new, data_files: b.parquet, default: yes}
- {<<: *first, config_name: some, columns: [label]}
- {config_name: gone, data_files: [a.parquet, c.parquet]}
"""
    hub.push({".huggingface.yaml": card, "a.parquet": of_labels([1]), "b.parquet": of_labels([2])})
    for source in (ADDRESS, sk.download(ADDRESS)):
        assert sk.StreamDataset(source)[0]["label"] == 2
    assert sk.StreamDataset(ADDRESS, config="2020")[0]["label"] == 1
    for config, fault in [("some", "sets 'columns'"), ("gone", "lacks the file 'c.parquet'")]:
        with pytest.raises(sk.SourceError, match=fault):
            sk.StreamDataset(ADDRESS, config=config)


def test_a_fetched_file_that_was_damaged_is_not_trusted(hub):
    hub.push({SHARD: parquet(table_of(4))})
    path = sk.download(ADDRESS) / SHARD
    with open(path, "r+b") as file:
        file.seek(200)
        file.write(bytes(50))
    os.utime(path, (1, 1))
    with pytest.raises(sk.DownloadError, match=os.path.basename(SHARD)) as caught:
        sk.ImageDataset(ADDRESS)
    assert "elete" in str(caught.value)


@pytest.mark.parametrize("damaged", [b"id,label\n0,dog\n", bytes(15)])
def test_a_small_file_is_not_trusted_for_its_size(hub, damaged):
    hub.push({"train.csv": b"id,label\n0,cat\n"})
    path = sk.download(ADDRESS) / "train.csv"
    os.utime(path, (1, 1))
    assert sk.download(ADDRESS) == path.parent
    path.write_bytes(damaged)
    with pytest.raises(sk.DownloadError, match="has changed"):
        sk.download(ADDRESS)


def test_a_damaged_card_is_restored_and_a_mirror_finds_the_same_files(hub, monkeypatch):
    hub.push({"train.csv": b"id,label\n0,cat\n", "README.md": b"Cats"})
    card = sk.download(ADDRESS) / "README.md"
    card.write_bytes(bytes(4))
    assert sk.download(ADDRESS) == card.parent and card.read_bytes() == b"Cats"
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("127.0.0.1", "localhost"))
    assert sk.download(ADDRESS) == card.parent


def test_the_names_in_an_old_list_of_infos(tmp_path):
    infos = {"someone--set": {"features": {"label": {"_type": "ClassLabel", "names": ["z", "a"]}}}}
    write_folder(
        tmp_path, {"dataset_infos.json": json.dumps(infos).encode(), SHARD: of_labels([1, 0])}
    )
    data = sk.StreamDataset(tmp_path, target="label")
    assert data.classes == ["z", "a"] and list(data.targets) == [1, 0]


def test_all_splits_together(tmp_path):
    shards = {SHARD: of_labels([0, 1]), SHARD.replace("train", "test"): of_labels([2])}
    data = sk.StreamDataset(write_folder(tmp_path, shards), split="all")
    assert sorted(row["label"] for row in data) == [0, 1, 2]


def test_an_edit_shows_in_a_file_that_a_later_shard_names(tmp_path):
    files = images(["0.jpg", "1.jpg"])
    for number in (0, 1):
        files[f"{number}.parquet"] = parquet(table_of(1, number, files=[b""]))
    data = sk.ImageDataset(f"{write_folder(tmp_path / 'set', files)}/*.parquet")
    assert data[1][0].shape == (3, 30, 40)
    write_folder(tmp_path / "set", images(["1.jpg"], (50, 20)))
    assert (
        sk.ImageDataset(f"{tmp_path}/set/*.parquet")[1][0].shape == data[1][0].shape == (3, 20, 50)
    )
