import json
import tarfile

import pytest

import streamkit as sk
from streamkit.sources.saved import InflatedParts
from streamkit.sources.storage import LocalFile
from streamkit.ui.cli.commands import main
from tests.data import write_zip
from tests.hub import ADDRESS

THEIRS = [
    "hub/checkpoints/best.pt",
    "hub/datasets--owner--name/README.md",
    "hub/my--run-0123456789ab/README.md",
    "hub/0123456789abcdef01234567.json",
    "index/faiss.index",
    "unpacked/photos.tar",
    "unpacked/cats/0.jpg",
    "cache/notes.txt",
]


def left_in(home):
    paths = (path for path in home.rglob("*") if path.is_file())
    return {path for path in paths if not path.name.endswith("lock")}


@pytest.mark.parametrize("is_shared", [False, True])
def test_clearing_takes_all_that_streamkit_wrote_and_no_more(is_shared, home, hub, tmp_path):
    inner = write_zip(tmp_path / "inner.zip", {"a.txt": b"a" * 999})
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(inner, "inner.zip")
    sk.open(tmp_path / "a.tgz")
    parts = InflatedParts(LocalFile(str(inner), "x"), "x", lambda _, out: out.write(b"x"), int)
    parts.read(1, 0, 1)
    for row in (b"cat", b"dog"):  # the first commit is in no record after the second
        hub.push({"data/a.csv": b"label\n" + row, "data/b.csv": b"", "README.md": row})
        folder = sk.download(f"{ADDRESS}/**/*.csv")
    earlier = [1, str(folder), "a" * 40, {"data/a.csv": [9, None]}, ""]
    (home / "hub" / f"{'a' * 24}.json").write_text(json.dumps(earlier))
    theirs = {home / name for name in THEIRS} | {folder / "data/mine.csv"} if is_shared else set()
    for path in theirs:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_text("[1]")
    main(["cache", "clear"])
    assert left_in(home) == theirs
    assert folder.exists() == is_shared
