"""Archives written by other programs, against the standard library."""

import stat
import tarfile
import zipfile

import pytest

import streamkit as sk
from tests.sources.archives import contents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_zips(corpus):
    compared = 0
    for path in sorted(corpus.glob("zip/**/*.[zZ][iI][pP]")):
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if not m.filename.startswith("__MACOSX")]
            if any(m.flag_bits & 1 or m.compress_type not in (0, 8, 12, 14) for m in members):
                with pytest.raises(sk.SourceError, match="encrypted|not supported"):
                    sk.open(path)
                continue
            found = list(contents(sk.open(path)).values())
            if "7075" in path.name or any(stat.S_ISLNK(m.external_attr >> 16) for m in members):
                continue
            expected = [archive.read(m) for m in members if not m.is_dir()]
        assert sorted(filter(None, found)) == sorted(filter(None, expected)), path
        compared += 1
    assert compared > 40


def test_tars(corpus):
    compared = 0
    for path in sorted(corpus.glob("tar/**/*.t[ag]*")):
        if "LICENSE" in str(path) or path.suffix in (".Z", ".lz4"):
            continue
        with tarfile.open(path) as archive:
            if any(member.issparse() for member in archive):
                with pytest.raises(sk.SourceError, match="sparse"):
                    sk.open(path)
                continue
            expected = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
            linked = {m.name for m in archive if m.issym() or m.islnk()}
        found = {name: data for name, data in contents(sk.open(path)).items() if name not in linked}
        # tarfile takes this one's empty pax path for a name.
        if path.name != "pax-global-records.tar":
            assert found == expected, path
            compared += 1
    assert compared > 30


@pytest.mark.parametrize(
    "name, encoding, expected",
    [
        ("zip-rs/windows-7zip.zip", None, "你好.txt"),
        ("go/utf8-osx.zip", None, "世界"),
        ("libarchive/7075_utf8_paths.zip", None, "File 3 - ä.txt"),
        ("libarchive/compat_zip_8.zip", None, "arc/test"),
        ("libarchive/filename_cp866.zip", "cp866", "привет"),
        ("libarchive/filename_cp932.zip", "cp932", "表だよ/一覧表.txt"),
    ],
)
def test_zip_names(corpus, name, encoding, expected):
    assert expected in sk.open(corpus / "zip" / name, encoding=encoding).names
