import gzip
import os
import random
import warnings

import pytest

import streamkit as sk
from tests.sources.archives import KINDS, ZIPS, contents, noise, write


@pytest.mark.parametrize(
    "content, fault",
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"id,label\n1,cat\n" * 99, "not a zip or tar"),
        (bytes(50_000), "not a zip or tar"),
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"7z\xbc\xaf\x27\x1c" + bytes(99), "7z"),
        (b"Rar!\x1a\x07\0", "rar"),
        (b"PK\x07\x08PK\x03\x04" + bytes(99), "split"),
        (gzip.compress(b"id,label\n"), "not a compressed tar"),
        (gzip.compress(b""), "not a compressed tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_an_archive(tmp_path, content, fault):
    path = tmp_path / "photos.zip"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(sk.SourceError, match=f"photos.zip .*{fault}"):
        sk.open(path)


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    inner = write(tmp_path / "outer.zip", "stored", {"a.txt": b""}) / "a.txt"
    for location, fault in [("", "not a path"), (tmp_path / "pipe", "pipe or"), (inner, "inside")]:
        with pytest.raises(sk.SourceError, match=fault):
            sk.open(location)
    with pytest.raises(TypeError, match="not a NoneType"):
        sk.open(None)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.7])
def test_truncated(tmp_path, home, kind, share):
    path = write(tmp_path / "photos", kind, noise(9))
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(sk.SourceError, match="photos is truncated"):
        sk.open(path)
    assert {file.suffix for file in home.glob("*/*")} <= {".lock"}


def test_a_truncated_zip_does_not_pass_for_the_zip_inside_it(tmp_path):
    inner = write(tmp_path / "inner", "stored", noise(3)).read_bytes()
    path = write(tmp_path / "outer", "stored", {"train.zip": inner, "rest": bytes(999)})
    os.truncate(path, len(inner) + 500)
    with pytest.raises(sk.SourceError, match="outer is truncated"):
        sk.open(path)


@pytest.mark.parametrize("kind", [*ZIPS, "tar", "tar.gz", "tar.xz"])
def test_random_damage_gives_right_data_or_our_error(tmp_path, kind):
    rng = random.Random(0)
    # A tar has no checksum for its data, so these members have none.
    files = noise(4, size=0 if kind == "tar" else 40)
    sound = write(tmp_path / "data", kind, files).read_bytes()
    refused = 0
    for _ in range(150):
        data = bytearray(sound)
        data[rng.randrange(min(len(data), 2048))] ^= rng.choice([1, 0x80, 0xFF])
        (tmp_path / "data").write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = contents(sk.open(tmp_path / "data"))
            assert sorted(found.values()) == sorted(files.values())
        except (sk.SourceError, sk.SampleError):
            refused += 1
    assert refused > 30
