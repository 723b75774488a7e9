"""Seeded archives: sound ones against the standard library, damaged ones against our errors."""

import random
import shutil
import subprocess
import tarfile
import zipfile

import pytest

import streamkit as sk
from tests.sources.archives import ZIPS, contents, overwrite, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def members(rng):
    def name():
        parts = ("".join(rng.choices("ab é猫-", k=rng.choice([1, 3, 70]))) for _ in range(3))
        return "/".join(list(parts)[: rng.randint(1, 3)]) + ".x"

    sizes = rng.choices([0, 1, 511, 512, 513, 9000], k=rng.randint(1, 12))
    return [(name(), rng.choice([rng.randbytes, bytes])(size)) for size in sizes]


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_the_standard_library(tmp_path, seed):
    rng = random.Random(seed)
    with zipfile.ZipFile(write(tmp_path / "z", rng.choice(list(ZIPS)), members(rng))) as archive:
        assert contents(sk.open(tmp_path / "z")) == {n: archive.read(n) for n in archive.namelist()}
    kind, dialect = (
        rng.choice(["tar", "tar.gz"]),
        rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    )
    with tarfile.open(write(tmp_path / "t", kind, members(rng), format=dialect)) as archive:
        expected = {member.name: archive.extractfile(member).read() for member in archive}
    assert contents(sk.open(tmp_path / "t")) == expected


@pytest.mark.parametrize("outer", ["stored", "deflated"])
def test_damage_to_a_nested_zip(tmp_path, outer):
    rng = random.Random(0)
    files = {"a": rng.randbytes(30), "b": bytes(99)}
    inner, refused = write(tmp_path / "in", "deflated", files).read_bytes(), 0
    for _ in range(100):
        path = write(tmp_path / "data", outer, {"in": inner})
        overwrite(path, rng.randrange(path.stat().st_size), rng.randbytes(1))
        try:
            assert sorted(contents(sk.open(path / "in")).values()) == sorted(files.values())
        except sk.StreamkitError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("version", ["", "0.0", "0.1", "1.0"])
@pytest.mark.parametrize("flags", ["-cSf", "-czSf"])
def test_sparse_members_from_gnu_tar(tmp_path, version, flags):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    rng, file = random.Random(0), tmp_path / "holes"
    file.touch()
    for i in range(60):
        overwrite(file, 20_000 + i * 50_000, rng.randbytes(99))
    data = file.read_bytes()
    (tmp_path / "after").write_bytes(b"1")
    dialect = ["--format=pax", f"--sparse-version={version}"] if version else ["--format=gnu"]
    subprocess.run(["tar", *dialect, flags, "data", "holes", "after"], cwd=tmp_path, check=True)
    source = sk.open(tmp_path / "data")
    assert contents(source) == {"after": b"1", "holes": data}
    with source.open("holes") as stream:
        for at in rng.sample(range(len(data)), 50):
            stream.seek(at)
            assert stream.read(60_000) == data[at : at + 60_000]
