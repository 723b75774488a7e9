import gzip
import io
import zipfile

import numpy as np
import pytest

import streamkit as sk
from streamkit.decode.decoders import Decoder
from tests.data import encoded, nifti, npy, picture, sound, write_zip


def test_sorting_clips_decodes_none(tmp_path, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    clips = {(n, rate): sound(np.zeros(n), rate) for n in range(10, 60) for rate in (100, 200)}
    picks = [list(clips)[i] for i in np.random.default_rng(0).integers(0, 100, 400)]
    path = write_zip(tmp_path / "a.zip", {f"{i:05}.wav": clips[p] for i, p in enumerate(picks)})
    seconds = [frames / rate for frames, rate in picks]
    monkeypatch.setattr(soundfile.SoundFile, "read", None)
    data = sk.StreamDataset(path, {"audio": "{key}.wav"})
    assert list(sk.Sampler(data, "sorted")) == sorted(range(400), key=seconds.__getitem__)
    assert data.stats.misses == 0 and sk.usage().cache == 0

    monkeypatch.setattr(Decoder, "length", None)  # now they are saved
    again = sk.StreamDataset(path, {"audio": "{key}.wav"})
    assert again.subset(range(200)).lengths().tolist() == seconds[:200]


def test_lengths_follow_an_edited_file(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, np.zeros(3))
    data = sk.StreamDataset(tmp_path, {"x": "{key}.npy"})
    assert data.lengths().tolist() == [3, 3]
    np.save(tmp_path / "b", np.zeros(5))
    assert data.lengths().tolist() == [3, 5]


def test_every_way_to_a_length(tmp_path):
    members = {"t.csv": b"id,Words\n3,30\n2,20\n"}
    for n in (2, 3):
        np.savez(both := io.BytesIO(), a=np.zeros(1), b=np.zeros((n + 1, 9)))
        members |= {
            f"{n}.png": encoded(picture(0, (n, 5))),
            f"{n}.npy": npy(np.zeros((n, 7))),
            f"{n}.npz": both.getvalue(),
            f"{n}.nii.gz": gzip.compress(nifti(np.zeros((n, 2, 2), np.uint8), np.eye(4))),
            f"{n}.txt": b"x" * 11 * n,
        }
    path = write_zip(tmp_path / "a.zip", members, zipfile.ZIP_DEFLATED)
    fields = {name: "{key}." + name for name in ("png", "npy", "npz", "nii.gz")}
    data = sk.StreamDataset(path, fields, table="t.csv")
    ways = (None, "png", "npz", "nii.gz", "words", int)
    expected = [[3, 2], [15, 10], [4, 3], [12, 8], [30, 20], [3, 2]]
    assert [data.lengths(by).tolist() for by in ways] == expected
    assert sk.ImageDataset(path, labels=None).lengths().tolist() == [10, 15]
    assert sk.CachedDataset(data).subset([1]).lengths().tolist() == [2]
    texts = sk.StreamDataset(path, {"text": "{key}.txt"})
    assert texts.lengths("bytes").tolist() == [22, 33]
    with pytest.raises(sk.LabelError, match='lengths=.*"bytes"'):
        sk.Loader(texts, order="sorted")


def test_a_replaced_archive_is_measured_again(tmp_path):
    for count in (3, 40):
        path = write_zip(tmp_path / "a.zip", {"a.npy": npy(np.zeros(count))})
        assert sk.StreamDataset(path, {"x": "{key}.npy"}).lengths().tolist() == [count]


def test_a_bad_header_is_a_bad_sample(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.npy": npy(np.zeros(4)), "b.npy": b"junk"})
    with pytest.raises(sk.SampleError, match=r"b\.npy"):
        sk.StreamDataset(path, {"x": "{key}.npy"}).lengths()
    data = sk.StreamDataset(path, {"x": "{key}.npy"}, on_error="skip")
    with pytest.warns(UserWarning, match=r"b\.npy"):
        assert data.lengths().tolist() == [4, 0]
