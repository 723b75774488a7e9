import io
import pickle
import random

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import streamkit as sk
from streamkit.memory.budget import system
from streamkit.records.columns.arrow_files import ParquetFile
from streamkit.sources.storage import LocalFile
from tests.data import encoded, picture, sound, write_folder, write_zip
from tests.forks import in_a_child
from tests.hosting import hosting
from tests.memory.probe import MIB, Peak
from tests.records.columns.tables import NAMES, has_the_pictures, parquet, table_of

PLAIN = {"compression": "none", "use_dictionary": False}
WRITERS = {
    "datasets 4.0": ({"row_group_size": 4}, False),
    "datasets 4.6": (
        {**PLAIN, "write_page_index": True, "write_batch_size": 3, "data_page_size": 99},
        True,
    ),
    "second pages": ({**PLAIN, "data_page_version": "2.0", "write_page_checksum": True}, True),
    "zstd": ({"compression": "zstd", "use_dictionary": False}, False),
    "dictionary": ({"compression": "none"}, True),
    "delta": ({**PLAIN, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}}, False),
}


def written(tmp_path, table, **options):
    (path := tmp_path / "a.parquet").write_bytes(parquet(table, **options))
    return path


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writers_pages(tmp_path, home, writer):
    options, lies_in_place = WRITERS[writer]
    shards = {f"train-{n}.parquet": parquet(table_of(10, 10 * n), **options) for n in range(2)}
    data = sk.ImageDataset(write_folder(tmp_path, shards) / "train-*.parquet")
    assert (data.classes, data.keys[13]) == (NAMES, "13.jpg") and not data.check()
    assert has_the_pictures(data, range(20))
    assert bool(list(home.glob("unpacked/*.parts"))) != lies_in_place
    data.close()
    assert has_the_pictures(pickle.loads(pickle.dumps(data)), range(20))


@pytest.mark.parametrize("saved", ["to_parquet", "save_to_disk"])
def test_it_gives_what_datasets_does(tmp_path, saved):
    datasets = pytest.importorskip("datasets")
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [
        encoded(picture(0), "JPEG", exif=exif),
        encoded(picture(1).convert("L")),
        encoded(picture(2)),
    ]
    tags = datasets.Sequence(datasets.ClassLabel(names=["x", "y"]))
    features = {"photo": datasets.Image(), "kind": datasets.ClassLabel(names=NAMES), "tags": tags}
    cells = {"photo": [{"bytes": f} for f in files], "kind": [2, -1, 0], "tags": [[1], [], [0, 1]]}
    theirs = datasets.Dataset.from_dict(cells, datasets.Features(features))
    if saved == "to_parquet":
        theirs.to_parquet(path := tmp_path / "test.parquet")
    else:
        parts = {"train": theirs.select([0]), "test": theirs}
        datasets.DatasetDict(parts).save_to_disk(
            path := tmp_path, num_shards={"train": 1, "test": 2}
        )
    ours = sk.ImageDataset(path, np.array, split="test", target="kind")
    for (image, label), row in zip(ours, theirs, strict=True):
        assert np.array_equal(image, row["photo"].convert("RGB")) and label == row["kind"]
    assert ours.classes == NAMES
    renumbered = sk.ImageDataset(path, split="test", target="kind", classes=sorted(NAMES))
    assert renumbered.targets.tolist() == [1, -1, 2]
    assert sk.ImageDataset(path, split="test", target="tags").targets.tolist() == [
        [0, 1],
        [0, 0],
        [1, 1],
    ]
    with pytest.raises(sk.LabelError, match="target= one of 'kind', 'tags'"):
        sk.ImageDataset(path, split="test")


@pytest.mark.parametrize("compression", ["uncompressed", "lz4"])
def test_feather_in_a_zip_and_parquet_at_a_url(tmp_path, compression):
    pyarrow.feather.write_feather(table_of(9), file := io.BytesIO(), compression, chunksize=4)
    write_zip(tmp_path / "a.zip", {"d/a.feather": file.getvalue()}, 8)
    assert has_the_pictures(sk.ImageDataset(tmp_path / "a.zip/d/*.feather"), range(9))
    written(tmp_path, table_of(9))
    with hosting(tmp_path) as host:
        assert has_the_pictures(sk.ImageDataset(f"{host.url}/a.parquet"), range(9))


def test_another_writers_bare_bytes_and_text_labels(tmp_path):
    files = [encoded(picture(0)), None, encoded(picture(2))]
    table = pa.table({"id": ["a", "b", "c"], "png": files, "species": ["owl", "emu", None]})
    data = sk.ImageDataset(path := written(tmp_path, table, **PLAIN), key="id")
    assert (data.keys, data.classes, data.targets.tolist()) == (
        ["a", "b", "c"],
        ["emu", "owl"],
        [1, 0, -1],
    )
    assert list(data.check()) == ["b"] and np.array_equal(data[2][0].permute(1, 2, 0), picture(2))
    by_table = sk.ImageDataset(path, labels={"c": 1, "a": 0, "b": 0}, key="id")
    assert by_table.keys[0] == "c" and torch.equal(by_table[0][0], data[2][0])


def test_all_columns_as_fields(tmp_path):
    clips = [{"bytes": sound(np.full(n * 800, 0.5), 8000), "path": None} for n in (1, 3)]
    masks = [{"bytes": encoded(Image.new("L", (40, 30), n)), "path": None} for n in (1, 7)]
    more = {"audio": clips, "mask": masks, "text": ["a" * 999, "b"], "v": [[1.5, 2], [3, 4]]}
    path = written(tmp_path, table_of(2, **more, box=[{"xy": [1]}, None], fold=[1, 0]))
    data = sk.StreamDataset(path)
    first = data[0]
    assert (first["audio_rate"], first["text"], first["box"]) == (8000, "a" * 999, {"xy": [1]})
    assert first["v"].tolist() == [1.5, 2] and first["image"].shape == (3, 30, 40)
    assert data.lengths().tolist() == [0.1, 0.3] and data.classes == NAMES
    assert [fold.val.keys for fold in sk.folds(data, column="fold")] == [["1.jpg"], ["0.jpg"]]
    chosen = sk.StreamDataset(
        path, {"x": "image", "y": sk.Field("mask", decode="mask")}, target="label"
    )
    (batch,) = sk.Loader(chosen, 2)
    assert list(batch) == ["x", "y", "target", "key"] and batch["y"].unique().tolist() == [1, 7]


def test_a_path_without_bytes_never_leaves_the_folder(tmp_path):
    write_folder(tmp_path, {"d/in.png": encoded(picture(0)), "out.png": encoded(picture(1))})
    paths = ["in.png", str(tmp_path / "d/in.png"), "../out.png", str(tmp_path / "out.png")]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = table_of(4).set_column(0, "image", pa.array([{"path": path} for path in paths], kind))
    bad = sk.ImageDataset(written(tmp_path / "d", table)).check()
    assert list(bad) == paths[2:] and all("only the path" in fault for fault in bad.values())


@pytest.mark.parametrize("options", [PLAIN, {}], ids=["in place", "snappy"])
def test_an_epoch_reads_twice_at_most_and_stays_within_the_budget(tmp_path, options):
    rng, jpeg = random.Random(0), encoded(picture(0), "JPEG")

    def write():
        with pq.ParquetWriter(tmp_path / "a.parquet", table_of(1).schema, **options) as writer:
            for group in range(8):
                files = [jpeg + rng.randbytes(MIB // 8) for _ in range(96)]
                writer.write_table(table_of(96, 96 * group, files))

    def epoch():
        sk.configure(memory="24MiB", disk=0)
        sk.ImageDataset(written(tmp_path / "warm", table_of(1)))[0]
        system.trim_heap()
        start = bytes_read()
        data = sk.ImageDataset(tmp_path / "a.parquet", T.ToTensor(), target_transform=None)
        assert len(data.keys) == len(data.targets) == 768 and next(iter(sk.folds(data))).val
        opened = bytes_read()
        with Peak() as peak:
            count = sum(len(labels) for _, labels in sk.Loader(data, 16, shuffle=True))
        return count, opened - start, bytes_read() - opened, peak.rise

    (tmp_path / "warm").mkdir()
    in_a_child(write)
    count, to_open, to_load, rise = in_a_child(epoch)
    size = (tmp_path / "a.parquet").stat().st_size
    assert count == 768 and to_open < 0.1 * size and rise < 24 + 12 + 10
    assert to_load < (1.1 if options else 2.1) * size  # with what measuring the memory reads


@pytest.mark.parametrize(
    "spoil, fault",
    [
        (lambda data: data[:-9], "cannot be read as Parquet"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: parquet(pa.table({"x": [1]})), "has no images.*'x: 1 numbers"),
        (lambda data: parquet(table_of(2).slice(0, 0)), "has no rows"),
    ],
)
def test_broken_files(tmp_path, spoil, fault):
    (tmp_path / "a.parquet").write_bytes(spoil(parquet(table_of(2))))
    with pytest.raises(sk.SourceError, match=f"a.parquet.*{fault}"):
        sk.ImageDataset(tmp_path / "a.parquet")


def test_shards_must_agree_and_all_be_there(tmp_path):
    write_folder(tmp_path, {"data/train-00000-of-00002.parquet": parquet(table_of(2))})
    with pytest.raises(sk.SourceError, match="only 1 of the 2 files"):
        sk.ImageDataset(tmp_path)
    write_folder(tmp_path, {"data/train-00001-of-00002.parquet": parquet(table_of(1, more=[0]))})
    with pytest.raises(sk.SourceError, match="differ in their columns"):
        sk.ImageDataset(tmp_path)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "lz4"])
def test_pages_give_pyarrows_values_and_fuzzed_ones_stay_within_bounds(tmp_path, codec, version):
    rng = random.Random(0)
    for attempt in range(24 if codec == "none" else 6):  # the pages are laid out alike
        words = [None, *(rng.randbytes(rng.randrange(9)) for _ in range(rng.choice([1, 3, 300])))]
        values = [word for word in rng.choices(words, k=40) for _ in range(rng.choice([1, 1, 20]))]
        paging = {"write_batch_size": 64, "data_page_size": 99, "dictionary_pagesize_limit": 99}
        options = {"compression": codec, "use_dictionary": bool(attempt % 3), **paging}
        path = written(tmp_path, pa.table({"x": values}), data_page_version=version, **options)
        whole = path.read_bytes()
        size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
        for changes in [0, *[1, 3] * 4]:
            data = bytearray(whole)
            for _ in range(changes):
                data[4 + rng.randrange(size)] = rng.randrange(256)
            path.write_bytes(data)
            file, out = ParquetFile(LocalFile(str(path), "a")), io.BytesIO()
            found = file.extents(0, ("x",)) if codec == "none" else file.copy(0, ("x",), out)
            plain = bytes(data) if codec == "none" else out.getvalue()
            assert found is None or 0 <= found.min() <= found.sum(1).max() <= len(plain)
            if not changes:
                assert [plain[at : at + count] for at, count in found] == [v or b"" for v in values]


def test_real_files(corpus):
    frames = sk.ImageDataset(corpus / "parquet/lerobot-pusht-image", target="action")
    assert sum(int(image.sum()) for image, _ in frames) == 1_109_968_570
    assert frames[0][1].tolist() == [233, 71]
    converted = sk.StreamDataset(corpus / "parquet/croissant-hub-layout", split="train")
    assert [row["frame_index"] for row in converted] == list(range(10))
    for path in (corpus / "parquet/apache").iterdir():
        expected, data = pq.read_table(path).slice(0, 20).to_pylist(), sk.StreamDataset(path)
        for row, theirs in enumerate(expected):
            for name, value in theirs.items():
                ours = data[row][name]
                assert (ours.tolist() if isinstance(ours, np.ndarray) else ours) == value, path


def test_labels_in_the_names_of_folders(tmp_path):
    table = table_of(6).replace_schema_metadata()
    pq.write_to_dataset(table, tmp_path / "run=7", partition_cols=["label"])
    assert has_the_pictures(sk.ImageDataset(tmp_path), [0, 3, 1, 4, 2, 5])


def test_images_stored_as_a_dictionary(tmp_path):
    table = table_of(3)
    files = table["image"].combine_chunks().field("bytes").dictionary_encode()
    pq.write_table(pa.table({"image": files, "label": table["label"]}), tmp_path / "a.parquet")
    assert has_the_pictures(sk.ImageDataset(tmp_path / "a.parquet"), range(3))


def test_renumbered_classes_reach_the_sample(tmp_path):
    pq.write_table(table_of(3), tmp_path / "a.parquet")
    data = sk.StreamDataset(tmp_path / "a.parquet", classes=["nothing", *NAMES])
    assert [sample["target"] for sample in data] == data.targets.tolist() == [1, 2, 3]


def test_text_labels_are_numbered_as_in_the_training_split(tmp_path):
    for split, words in (("train", ["a", "b"]), ("test", ["b", "b"])):
        table = pa.table({"image": table_of(2)["image"], "label": words})
        pq.write_table(table, tmp_path / f"{split}.parquet")
    assert sk.ImageDataset(tmp_path, split="test").targets.tolist() == [1, 1]


def test_text_that_is_stored_as_bytes(tmp_path):
    photos, names = [encoded(picture(0), "JPEG")] * 2, ["\xe9lan".encode(), b"cat"]
    pq.write_table(
        pa.table({"image": photos, "label": names, "id": [b"a", b"b"]}), tmp_path / "a.parquet"
    )
    data = sk.ImageDataset(tmp_path / "a.parquet", key="id")
    assert data.classes == ["cat", "\xe9lan"] and list(data.targets) == [1, 0]
    assert list(data.keys) == ["a", "b"]
    pq.write_table(pa.table({"image": photos, "label": [bytes(9)] * 2}), tmp_path / "masks.parquet")
    assert sk.ImageDataset(tmp_path / "masks.parquet").classes == []
