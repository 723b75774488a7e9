import gzip
import io
import sys

import numpy as np
import pytest
import torch

import streamkit as sk
from tests.data import nifti, npy, sound, write_zip


@pytest.fixture
def read(tmp_path):
    def one(name, data, **options):
        path = write_zip(tmp_path / "a.zip", {f"k{name}": data})
        return sk.StreamDataset(path, {"x": sk.Field("{key}" + name, **options)})[0]

    return one


def test_plain_values(read):
    assert read(".json", '\ufeff{"a": [1]}'.encode())["x"] == {"a": [1]}
    assert (
        read(".txt", "héllo".encode("utf-16"))["x"]
        == read(".txt", "héllo".encode())["x"]
        == "héllo"
    )
    assert read(".cls", b"7\r\n")["x"] == 7
    assert read(".cls", b"7", decode="bytes")["x"] == b"7"
    assert read(".xyz", b"abc", decode=len)["x"] == 3
    with pytest.raises(sk.SourceError, match="No decoder.*k.xyz"):
        read(".xyz", b"")
    with pytest.raises(sk.SampleError, match="k.cls"):
        read(".cls", b"cat")


def test_arrays_come_in_a_form_that_torch_takes_and_never_from_a_pickle(read):
    values = np.arange(6).reshape(2, 3)
    for stored in (np.asfortranarray(values), values.astype(">f4"), np.array(5), values[:0]):
        got = read(".npy", npy(stored))["x"]
        assert got.flags.writeable and np.array_equal(torch.from_numpy(got), stored)
    np.savez_compressed(both := io.BytesIO(), a=values, b=values.T)
    assert np.array_equal(read(".npz", both.getvalue())["x"]["b"], values.T)
    np.savez(objects := io.BytesIO(), a=np.array([{}]))
    for name, data in ((".npy", npy(np.array([{}]))), (".npz", objects.getvalue())):
        with pytest.raises(sk.SampleError, match="pickled"):
            read(name, data)
    with pytest.raises(sk.SampleError):
        read(".npy", npy(values)[:-1])


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
def test_audio(read, subtype):
    tone = np.sin(np.arange(4410) * 2 * np.pi * 440 / 44100) / 2
    data = sound(np.stack([tone, 0 * tone], 1), 44100, subtype=subtype)
    sample = read(".wav", data)
    assert (sample["x"].shape, sample["x"].dtype, sample["x_rate"]) == (
        (2, 4410),
        torch.float32,
        44100,
    )
    assert np.abs(sample["x"][0].numpy() - tone).max() < 0.01
    sample = read(".wav", data, mono=True, rate=16000)
    expected = np.sin(np.arange(1600) * 2 * np.pi * 440 / 16000) / 4
    assert sample["x_rate"] == 16000 and np.abs(sample["x"].numpy() - expected)[20:-20].max() < 0.01


@pytest.mark.parametrize("format", ["FLAC", "OGG", "MP3"])
def test_compressed_audio(read, format):
    sample = read(f".{format.lower()}", sound(np.full(8000, 0.1), 8000, format), mono=True)
    assert len(sample["x"]) == 8000


def test_nifti_whatever_its_name_says(read):
    voxels, affine = np.arange(512, dtype=np.int16).reshape(8, 8, 8), np.diag([2.0, 3, 4, 1])
    plain = nifti(voxels, affine)
    for name, data in ((".nii", plain), (".nii.gz", gzip.compress(plain)), (".nii.gz", plain)):
        sample = read(name, data)
        assert sample["x"].dtype == np.int16 and np.array_equal(sample["x"], voxels)
        assert np.array_equal(sample["x_affine"], affine)
    stored = bytearray(gzip.compress(plain, 0))
    stored[-20] ^= 1
    for damaged in (plain[:-9], bytes(stored)):
        with pytest.raises(sk.SampleError):
            read(".nii.gz", damaged)


@pytest.mark.parametrize(("name", "library"), [("a.wav", "soundfile"), ("a.nii.gz", "nibabel")])
def test_a_missing_codec_fails_at_set_up(tmp_path, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(sk.SourceError, match=f"pip install {library}"):
        sk.StreamDataset(
            write_zip(tmp_path / "a.zip", {name: b""}), {"x": "{key}.*"}, on_error="skip"
        )


def test_corpus_audio(corpus):
    digits = sk.StreamDataset(
        corpus / "audio", {"x": "fsdd/{key}.wav"}, target=lambda key: int(key[0])
    )
    assert len(digits) == 60 and np.bincount(digits.targets).tolist() == [6] * 10
    assert {(len(sample["x"]), sample["x_rate"]) for sample in digits} == {(1, 8000)}
    data = sk.StreamDataset(corpus / "audio", {"x": "flac/{key}.flac"})
    ((key, fault),) = data.check().items()
    assert "12 bit" in key and "8, 16 or 24 bits" in fault
    flac = {s["key"][:2]: s for s in data.subset([other != key for other in data.keys])}
    assert [len(flac[n]["x"]) for n in ("01", "38", "41", "60")] == [2, 3, 6, 1]
    assert flac["21"]["x_rate"] == 22050 and len(flac) == 7
    assert all(s["x"].shape[1] > 50_000 and 0.01 < s["x"].abs().max() <= 1 for s in flac.values())


def test_corpus_volumes(corpus):
    nibabel = pytest.importorskip("nibabel")
    for pattern, count in (("{key}.nii", 2), ("{key}.nii.gz", 3)):
        samples = list(sk.StreamDataset(corpus / "nifti", {"x": pattern}))
        assert len(samples) == count
        for sample in samples:
            expected = nibabel.load(corpus / "nifti" / pattern.format(**sample))
            kind = {"functional": np.float32, "standard": np.uint8}.get(sample["key"], np.int16)
            assert sample["x"].dtype == kind and np.allclose(sample["x"], expected.get_fdata())
            assert np.array_equal(sample["x_affine"], expected.affine)
