import gc
import io
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import streamkit as sk
from streamkit.sources.locate import open_files
from tests.forks import undisturbed
from tests.sources.archives import KINDS, contents, noise, overwrite, write

FILES = {
    "a/b.txt": b"text " * 500,
    "a.txt": b"",
    "a-b/c": b"dash",
    "a0": b"zero",
    "a/deep/é 😀.bin": bytes(range(256)),
    "Z/" + "long" * 50: b"long",
    ".hidden": b"kept",
}
LITTER = "__MACOSX/a/b.txt a/._b.txt .DS_Store a/Thumbs.db Z/desktop.ini a/.ipynb_checkpoints/x"
MAIN = ["folder", "stored", "deflated", "tar", "tar.gz"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_same_files(tmp_path, kind):
    path = write(tmp_path / "data.jpg", kind, FILES | dict.fromkeys(LITTER.split(), b"junk"))
    for _ in ("built", "saved"):
        with sk.open(path) as source:
            assert source.names == sorted(FILES) and len(source) == len(FILES)
            assert contents(source) == FILES
            assert {name: source.open(name).read() for name in FILES} == FILES
            assert open_files(source).sizes.tolist() == [len(FILES[name]) for name in source.names]
    assert sk.open(source) is source and "7 files" in repr(source)
    assert os.listdir(tmp_path) == ["data.jpg"]


@pytest.mark.parametrize("kind", MAIN)
def test_a_path_into_an_archive(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    whole = open_files(write(tmp_path / "data", kind, FILES))
    for view in (open_files("~/data/a/"), pickle.loads(pickle.dumps(whole.under("a")))):
        assert view.names == ["b.txt", "deep/é 😀.bin"]
        assert view.read_at(0) == FILES["a/b.txt"] and view.sizes.tolist() == [2500, 256]
        assert (view.find("b.txt"), view.find("deep"), view.find("a0")) == (0, -1, -1)
        assert contents(view.under("deep")) == {"é 😀.bin": bytes(range(256))}
        assert view.describe(0).endswith("/data/a/b.txt") and view.location.endswith("/data/a")
        assert view.identity != whole.identity
        with pytest.raises(IndexError):
            view.read_at(2)
    with pytest.raises(sk.SourceError, match="no file 'a/c.txt'.*'a/b.txt', 'a/deep/'"):
        whole.read("a/c.txt")
    with pytest.raises(sk.SourceError, match="nope"):
        sk.open("~/data/nope")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["stored", "tar"])
def test_names_are_as_after_extraction(tmp_path, kind):
    pairs = [("a", b"old"), ("./b//c", b"1"), ("/d", b"2"), ("./a", b"older"), ("a", b"new")]
    source = sk.open(write(tmp_path / "data", kind, pairs))
    assert contents(source) == {"a": b"new", "b/c": b"1", "d": b"2"}


@pytest.mark.parametrize("kind", ["stored", "tar", "tar.gz"])
def test_an_archive_without_members(tmp_path, kind):
    path = write(tmp_path / "data", kind, {})
    assert sk.open(path).names == sk.open(path).names == []


@pytest.mark.parametrize("kind", [*MAIN, "bzip2", "lzma"])
def test_members_of_several_megabytes(tmp_path, kind):
    big = random.Random(0).randbytes(1_100_000) + bytes(4_000_000)
    assert sk.open(write(tmp_path / "data", kind, {"big": big})).read("big") == big


@linux
@pytest.mark.parametrize("kind", ["folder", "stored", "tar"])
@undisturbed
def test_open_reads_only_what_is_asked_for(tmp_path, kind):
    big = random.Random(0).randbytes(4_000_000)
    source = sk.open(write(tmp_path / "data", kind, {"big": big, "next": b"x"}))
    before = psutil.Process().io_counters().read_chars
    with source.open("big") as file:
        assert file.read(10) == big[:10]
        file.seek(-5, io.SEEK_END)
        assert file.read(100) == big[-5:] and file.tell() == len(big)
        file.seek(len(big) + 9)
        assert file.read() == b""
    assert psutil.Process().io_counters().read_chars - before < 500_000


def check(source, seed):
    files, rng = noise(100), random.Random(seed)
    for name in rng.choices(list(files), k=500):
        assert source.read(name) == files[name]
        if rng.random() < 0.05:
            source.close()


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize("pread", [True, False])
def test_threads_reading_and_closing(tmp_path, kind, pread, monkeypatch):
    if not pread:
        monkeypatch.delattr(os, "pread", raising=False)
        monkeypatch.delattr(os, "preadv", raising=False)
    source = sk.open(write(tmp_path / "data", kind, noise(100)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [source] * 4, range(4)))


@pytest.mark.parametrize(
    "kind, method", [("deflated", "fork"), ("tar", "fork"), ("tar.gz", "spawn")]
)
def test_children_after_a_read_in_the_parent(tmp_path, kind, method, monkeypatch):
    write(tmp_path / "data", kind, noise(100))
    monkeypatch.chdir(tmp_path)
    source = sk.open("data")
    open_files(source).read_at(0)
    monkeypatch.chdir("/")
    context = multiprocessing.get_context(method)
    children = [context.Process(target=check, args=(source, seed)) for seed in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]


def test_descriptors_are_let_go(tmp_path):
    path = write(tmp_path / "data", "stored", FILES)

    def held():
        return sum(file.path == str(path) for file in psutil.Process().open_files())

    source = sk.open(path)
    assert held() == 1
    source.close()
    assert held() == 0
    assert source.read("a0") == b"zero" and held() == 1
    del source
    gc.collect()
    assert held() == 0


@pytest.mark.parametrize("kind", ["stored", "deflated", "tar"])
def test_an_archive_changed_or_removed_is_not_a_bad_sample(tmp_path, kind):
    path = write(tmp_path / "data", kind, noise(9))
    os.utime(path, (1, 1))
    source = sk.open(path)
    overwrite(path, 0, write(tmp_path / "other", kind, noise(9, seed=1)).read_bytes())
    for read in (source.read, lambda name: source.open(name).read()):
        with pytest.raises(sk.SourceError, match="data has changed"):
            read("0/000.bin")
    os.truncate(path, 10)
    with pytest.raises(sk.SourceError, match="data has changed"):
        source.read("2/008.bin")
    source.close()
    with pytest.raises(sk.SourceError, match="data has changed"):
        source.read("0/000.bin")
    path.unlink()
    with pytest.raises(sk.StorageError, match="data"):
        source.read("0/000.bin")


@pytest.mark.parametrize("kind", ["stored", "tar"])
def test_a_failing_disk_is_a_storage_error(tmp_path, kind, monkeypatch):
    source = sk.open(write(tmp_path / "data", kind, FILES))

    def fail(*args):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(sk.StorageError, match="data: Input/output error"):
        source.read("a0")


@linux
@pytest.mark.parametrize("method, fallback", [(0, False), (0, True), (8, False)])
def test_a_large_member_is_held_once_and_torch_is_not_imported(tmp_path, method, fallback):
    path, megabytes = tmp_path / "big.zip", 80
    with (
        zipfile.ZipFile(path, "w", method, compresslevel=0) as archive,
        archive.open("big", "w") as member,
    ):
        for _ in range(megabytes):
            member.write(b"x" * 2**20)
    script = f"""
import os, re, sys, streamkit as sk
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
source = sk.open({str(path)!r})
if {fallback}: del os.pread
before = peak()
data = source.read("big")
assert {megabytes} * 0.9 < peak() - before < {megabytes} * 1.2, peak() - before
assert type(data) is bytes and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(sk.__file__).parents[1])
