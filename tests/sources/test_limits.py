import math
import tarfile

import pytest

import streamkit as sk
from tests.sources.archives import KINDS, noise, write


def test_depth(tmp_path):
    path = write(tmp_path / "data", "tar", {"x": b"1"})
    for _ in range(4):
        write(path, "deflated", {"in": path.read_bytes()})
    with pytest.raises(sk.SourceError, match=r"5 archives deep.*configure\(max_depth="):
        sk.open(path / "in/in/in/in")
    sk.configure(max_depth=5)
    assert sk.open(path / "in/in/in/in").names == ["x"]


@pytest.mark.parametrize("kind", KINDS)
def test_members_even_with_a_saved_index(tmp_path, kind):
    path = write(tmp_path / "data", kind, noise(5))
    sk.configure(max_members=5)
    assert len(sk.open(path)) == 5
    with pytest.raises(sk.SourceError, match="max_members="):
        sk.open([path, write(tmp_path / "more", "tar", {"x": b""})])
    sk.configure(max_members=4)
    with pytest.raises(sk.SourceError, match="max_members="):
        sk.open(path)


def test_member_size(tmp_path, home):
    big = write(tmp_path / "big", "tar", {"x": bytes(5_000_000)}).read_bytes()
    path = write(tmp_path / "data", "deflated", {"big": big, "small": b"1"})
    sk.configure(max_member_size=1_000_000)
    source = sk.open(path)
    for read in (source.read, source.open):
        with pytest.raises(sk.SampleError, match="data/big .*max_member_size="):
            read("big")
    assert source.read("small") == b"1"
    for location in (path / "big", write(tmp_path / "packed", "tar.gz", {"big": big})):
        with pytest.raises(sk.SourceError, match="big.*max_member_size="):
            sk.open(location)
    assert {file.suffix for file in home.glob("unpacked/*")} == {".lock"}


@pytest.mark.parametrize("files", [0, 1, 5000])
def test_links_that_multiply(tmp_path, files):
    with tarfile.open(tmp_path / "data", "w") as archive:
        for i in range(files):
            archive.addfile(tarfile.TarInfo(f"00/{i}"))
        for level in range(1, 30):
            for name in "abc":
                link = tarfile.TarInfo(f"{level:02}/{name}")
                link.type, link.linkname = tarfile.SYMTYPE, f"../{level - 1:02}"
                archive.addfile(link)
    with pytest.raises(sk.SourceError, match="links.*max_members="):
        sk.open(tmp_path / "data")


@pytest.mark.parametrize("value", [-1, math.inf, "5"])
def test_a_limit_that_cannot_be_used_is_refused_when_it_is_set(value):
    with pytest.raises(ValueError, match="max_members"):
        sk.configure(max_members=value)
