import io
import struct
import zipfile

import pytest

import streamkit as sk
from tests.sources.archives import ZIPS, contents, noise, overwrite, write


@pytest.mark.parametrize("kind", ZIPS)
def test_a_damaged_member_spoils_only_itself(tmp_path, kind):
    files = noise(3)
    path = write(tmp_path / "data.zip", kind, files)
    overwrite(path, 1000, b"damage")
    source = sk.open(path)
    for read in (source.read, lambda name: source.open(name).read()):
        with pytest.raises(sk.SampleError, match="data.zip/0/000.bin is damaged"):
            read("0/000.bin")
    assert source.read("1/001.bin") == files["1/001.bin"]


@pytest.mark.parametrize("zip64", [False, True])
def test_leading_and_trailing_bytes_comments_and_descriptors(tmp_path, zip64, monkeypatch):
    class Pipe(io.BytesIO):
        def seek(self, *args):
            raise OSError

    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2500)
    files, pipe = noise(5) | {"wide": bytes(3000), "n" * 900: b"long header"}, Pipe()
    with zipfile.ZipFile(pipe, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = b"PK\x05\x06" + bytes(40)
        for name, data in files.items():
            archive.writestr(name, data)
    assert (b"PK\x06\x06" in pipe.getvalue()) == zip64
    (tmp_path / "data").write_bytes(b"#!/bin/sh\n" + pipe.getvalue() + b"trailer")
    assert contents(sk.open(tmp_path / "data")) == files


def test_members_past_four_gigabytes(tmp_path):
    with open(tmp_path / "data", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("first", b"1")
        archive.start_dir = file.seek(2**32 + 5)
        archive.writestr("second", b"2")
    assert contents(sk.open(tmp_path / "data")) == {"first": b"1", "second": b"2"}


def test_more_members_than_sixteen_bits_count(tmp_path):
    files = {f"{i % 7}/{i}": str(i).encode() for i in range(66_000)}
    source = sk.open(write(tmp_path / "data", "stored", files))
    assert source.names == sorted(files)
    assert all(source._read_at(i) == files[name] for i, name in enumerate(source.names))


def with_raw_name(path, raw):
    write(path, "stored", {"?" * len(raw): b"data"})
    path.write_bytes(path.read_bytes().replace(b"?" * len(raw), raw))
    return path


def test_name_encodings(tmp_path):
    assert sk.open(with_raw_name(tmp_path / "a", "猫\\1.png".encode())).names == ["猫/1.png"]
    path = with_raw_name(tmp_path / "b", "ソ表\\1.png".encode("cp932"))
    for _ in ("built", "saved"):
        with pytest.warns(UserWarning, match="encoding="):
            guessed = sk.open(path)
    source = sk.open(path, encoding="cp932")
    assert contents(source) == {"ソ表/1.png": b"data"} and source._identity != guessed._identity
    with pytest.raises(sk.SourceError, match="not ascii"):
        sk.open(path, encoding="ascii")


@pytest.mark.parametrize(
    "at, value, fault", [(8, 1, "encrypted"), (10, 9, "Deflate64"), (10, 77, "method 77")]
)
def test_unreadable_members_are_refused_at_open(tmp_path, at, value, fault):
    path = write(tmp_path / "data", "stored", {"a": b"1", "b": b"2"})
    overwrite(path, path.read_bytes().rindex(b"PK\x01\x02") + at, struct.pack("<H", value))
    with pytest.raises(sk.SourceError, match=fault):
        sk.open(path)


def test_wrapped_offsets_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2**62)
    data = write(tmp_path / "small", "stored", {"a": b"1"}).read_bytes()
    cut = data.index(b"PK\x01\x02")
    (tmp_path / "data").write_bytes(data[:cut])
    overwrite(tmp_path / "data", cut + 2**32, data[cut:])
    with pytest.raises(sk.SourceError, match="no ZIP64"):
        sk.open(tmp_path / "data")


def test_an_entry_inside_a_comment_is_not_listed(tmp_path):
    other = write(tmp_path / "other", "stored", {"ghost": b"1"}).read_bytes()
    with zipfile.ZipFile(tmp_path / "data", "w") as archive:
        for name in "ab":
            info = zipfile.ZipInfo(name)
            info.comment = other[other.index(b"PK\x01\x02") : -22]
            archive.writestr(info, b"1")
    assert sk.open(tmp_path / "data").names == ["a", "b"]
