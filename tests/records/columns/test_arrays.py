import io
import pickle
import random

import h5py
import numpy as np
import psutil
import pytest
import torch

import streamkit as sk
from streamkit.records.columns import arrays, hdf5
from tests.data import encoded, npy, picture, write_zip
from tests.forks import undisturbed

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 30, 28, 3), np.uint8)
LABELS = np.arange(40) % 4


def in_hdf5(folder, **options):
    with h5py.File(folder / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("set/x", data=IMAGES, **options)
        file["set/y"] = LABELS[:, None].astype(">i2")
    return folder / "a.h5", {}


def in_npz(save):
    def write(folder):
        save(
            folder / "a.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[::-1], y_test=LABELS + 1
        )
        return folder / "a.npz", {"split": "train"}

    return write


def in_npy(array):
    def write(folder):
        write_zip(folder / "a.zip", {"x.npy": npy(array), "y.npy": npy(LABELS)})
        return folder / "a.zip/x.npy", {"labels": folder / "a.zip/y.npy"}

    return write


WAYS = {
    "npy": in_npy(IMAGES),
    "fortran": in_npy(np.asfortranarray(IMAGES)),
    "floats to 1": in_npy((IMAGES / 255).astype(">f4")),
    "floats to 255": in_npy(IMAGES.astype(np.float16)),
    "npz": in_npz(np.savez),
    "compressed npz": in_npz(np.savez_compressed),
    "hdf5": in_hdf5,
    "a chunk a row": lambda folder: in_hdf5(folder, chunks=(1, 30, 28, 3), compression="lzf"),
    "awkward chunks": lambda folder: in_hdf5(folder, chunks=(16, 7, 7, 1), compression="gzip"),
    "memory": lambda folder: (IMAGES, {"labels": LABELS}),
    "tensor": lambda folder: (torch.tensor(IMAGES).permute(0, 3, 1, 2), {"labels": list(LABELS)}),
    "dict": lambda folder: ({"a": IMAGES, "b": LABELS}, {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_the_images_also_across_a_fork(tmp_path, monkeypatch, way):
    for module in (arrays, hdf5):
        monkeypatch.setattr(module, "BLOCK", 20_000)
    source, options = WAYS[way](tmp_path)
    data = sk.ImageDataset(source, lambda image: np.array(image), **options, cache=False)
    assert data.classes == ["0", "1", "2", "3"] and np.array_equal(data[7][0], IMAGES[7])
    for one in (data, pickle.loads(pickle.dumps(data))):
        images, labels = map(torch.cat, zip(*sk.Loader(one, 8, num_workers=2), strict=True))
        assert np.array_equal(images, IMAGES) and np.array_equal(labels, LABELS)


@pytest.mark.parametrize("way", ["fortran", "compressed npz", "awkward chunks"])
@undisturbed
def test_what_cannot_be_read_in_place_is_gone_through_once(tmp_path, way):
    source, options = WAYS[way](tmp_path)
    for most in (3.5, 1.2):
        data = sk.ImageDataset(source, **options, cache=False)
        start = psutil.Process().io_counters().read_chars
        assert len([data[index] for index in random.Random(0).sample(range(40), 40)]) == 40
        assert psutil.Process().io_counters().read_chars - start < most * IMAGES.nbytes


def test_grey_deep_and_odd_values():
    grey = sk.ImageDataset(IMAGES[..., 0], size=14)
    assert grey[0][0].shape == (3, 14, 14) and grey[0][1] == -1
    assert torch.equal(
        sk.ImageDataset(IMAGES * np.uint16(257))[1][0], sk.ImageDataset(IMAGES)[1][0]
    )
    with pytest.raises(sk.SourceError, match="from -1 to 254.*keep_depth"):
        sk.ImageDataset(IMAGES - 1.0)
    assert sk.ImageDataset(IMAGES - 1.0, keep_depth=True)[0][0].min() == -1
    late = np.concatenate([np.zeros((99, 2, 2)), np.full((1, 2, 2), 9.0)])
    assert list(sk.ImageDataset(late).check()) == ["99"]
    with pytest.raises(sk.SourceError, match=r"no images.*\(784,\)"):
        sk.ImageDataset(np.zeros((5, 784)))


@pytest.mark.parametrize("stored", [np.void, np.bytes_, lambda data: np.frombuffer(data, np.uint8)])
def test_an_encoded_image_for_each_id(tmp_path, stored):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for number in (1, 2, 10):
            file[f"ISIC_{number}"] = stored(encoded(picture(number)))
    (tmp_path / "t.csv").write_text("isic_id,target\nISIC_2,1\nISIC_10,0\nISIC_1,0\n")
    data = sk.ImageDataset(tmp_path / "a.hdf5", np.array, labels="t.csv")
    assert data.keys == ["ISIC_2", "ISIC_10", "ISIC_1"] and data.targets.tolist() == [1, 0, 0]
    assert np.array_equal(data[1][0], picture(10))


def test_hdf5_reads_no_other_file_and_pairs_no_ids_by_position(tmp_path):
    in_hdf5(tmp_path)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["link"] = h5py.ExternalLink(tmp_path / "a.h5", "set/x")
        file.create_dataset("outside", (4,), "u1", external=[(tmp_path / "a.h5", 0, 4)])
        file["images/7"], file["y"] = np.void(encoded(picture(0))), [1]
    with pytest.raises(sk.LabelError, match="no column 'link'. Choose from 'images', 'y'.$"):
        sk.ImageDataset(tmp_path / "b.h5", image="link")
    with pytest.raises(sk.LabelError, match="dict by id"):
        sk.ImageDataset(tmp_path / "b.h5", target="y")


def test_fields_are_copies_with_roles(tmp_path):
    from torchvision.transforms import v2

    source = {"x": IMAGES.transpose(0, 3, 1, 2).copy(), "m": IMAGES[..., 0].copy(), "y": LABELS}
    fields = {"x": sk.Field("x", role="image"), "m": sk.Field("m", decode="mask"), "y": "y"}
    sample = sk.StreamDataset(source, fields, transform=v2.RandomHorizontalFlip(1))[3]
    assert np.array_equal(sample["m"], IMAGES[3, :, ::-1, 0]) and sample["y"] == 3
    sk.StreamDataset(source, cache=False)[0]["m"][:] = 0
    assert np.array_equal(source["m"], IMAGES[..., 0])


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.save(tmp_path / "a.npy", np.array([Trap()] * 40))
    np.savez(tmp_path / "a.npz", x=IMAGES, y=np.array([Trap()] * 40))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(sk.SourceError, match=f"{name}.*pickled objects"):
            sk.ImageDataset(tmp_path / name)
    assert len(sk.ImageDataset(tmp_path / "a.npz", target=False)) == 40
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5"])
def test_damaged_files_are_named(tmp_path, name):
    np.savez(packed := io.BytesIO(), x=IMAGES[:3])
    whole = {
        "a.npy": npy(IMAGES),
        "a.npz": packed.getvalue(),
        "a.h5": in_hdf5(tmp_path)[0].read_bytes(),
    }
    for cut in (0, 20, len(whole[name]) // 2):
        (tmp_path / name).write_bytes(whole[name][:cut])
        with pytest.raises(sk.SourceError, match=name):
            sk.ImageDataset(tmp_path / name)


def test_real_files(corpus):
    def cells(path, name):
        return [row["x"] for row in sk.StreamDataset(corpus / "hdf5" / path, {"x": name})]

    assert len(list(sk.ImageDataset(corpus / "hdf5/spotlight/tallymarks-small.h5"))) == 43
    assert (
        np.sum(cells("jhdf/test_chunked_datasets_latest.hdf5", "float/float16"), dtype=float)
        == 5460
    )
    assert np.sum(cells("pyfive/compressed.hdf5", "dataset2")) == 56_280
    assert cells("pyfive/dataset_datatypes.hdf5", "int32_big") == [0, -1, -2, -3]
    assert (
        cells("jhdf/test_string_datasets_latest.hdf5", "variable_length_utf8")[0]
        == "string number 0"
    )
    assert list(map(list, cells("jhdf/test_vlen_datasets_latest.hdf5", "vlen_uint8_data"))) == [
        [0],
        [1, 2],
        [3, 4, 5],
    ]
    with pytest.raises(sk.SourceError, match="filter 32004.*hdf5plugin"):
        sk.StreamDataset(corpus / "hdf5/jhdf/lz4_datasets.hdf5")
    with pytest.raises(sk.SourceError, match="no columns or arrays"):
        sk.StreamDataset(corpus / "hdf5/jhdf/test_userblock_earliest.hdf5")


def test_an_array_never_turns_black_in_silence():
    fractions = IMAGES / np.float32(255)
    fractions[0, 0, 0] = 1.0000001
    assert torch.equal(sk.ImageDataset(fractions)[1][0], sk.ImageDataset(IMAGES)[1][0])
    with pytest.raises(sk.SourceError, match="has values from 0 to 1.3"):
        sk.ImageDataset(fractions * 1.3)
    with pytest.raises(sk.SampleError, match="would be blank"):
        sk.ImageDataset(IMAGES.astype(np.uint16))
    blank_at_first = np.zeros((70, 2, 2), np.int16)
    blank_at_first[69] = 1000
    assert sk.ImageDataset(blank_at_first, keep_depth=True)[69][0].max() == 1000


@pytest.mark.parametrize("kind", ["S", "U"])
def test_labels_of_other_names_and_shapes(tmp_path, kind):
    words = np.array(["b", "a"] * 20, kind)[:, None]
    np.savez(tmp_path / "a.npz", trainX=IMAGES, trainY=words, testX=IMAGES, testY=LABELS[None])
    data = sk.ImageDataset(tmp_path / "a.npz", split="train")
    assert (data.classes, data.targets.tolist()) == (["a", "b"], [1, 0] * 20)
    with pytest.raises(sk.LabelError, match="'testY'.*transpose"):
        sk.ImageDataset(tmp_path / "a.npz", split="test")
