"""`sk.download`."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from streamkit.downloads.hub.address import Repository
from streamkit.downloads.hub.snapshot import Snapshot
from streamkit.downloads.task import DownloadTask
from streamkit.util.progress import bar


def download(
    url: str | Sequence[str],
    dest: str | os.PathLike[str] | None = None,
    *,
    checksum: str | None = None,
    headers: Mapping[str, str] | None = None,
    connections: int | str = "auto",
    progress: bool = True,
    split: str | None = None,
    config: str | None = None,
) -> Path:
    """Download a file and return its path. After any interruption, the same call resumes.

    `url` may be a list of mirrors. `dest` is a file, or a folder if it exists as one or ends in
    ``/``; the default is the current folder. `checksum` is ``"sha256:..."`` or ``"md5:..."``.
    The file gets its name only once it is whole and verified, and is not fetched twice.

    Given ``hf://datasets/OWNER/NAME``, it fetches the files of that repository's `config`, or of
    one `split`, and returns their folder. That lies in `dest`, by default streamkit's own folder.

    Example::

        archive = sk.download("https://example.com/photos.zip", "data/")
    """
    if repository := Repository.at(url):
        if checksum is not None:
            raise ValueError("checksum= is for one file. A repository's files have their own.")
        snapshot = Snapshot.latest(
            repository, None if dest is None else Path(dest).expanduser(), headers
        )
        layout = snapshot.layout(config, split)
        everything = list(dict.fromkeys(itertools.chain(*layout.splits.values())))
        names = everything if split is None else layout.files_of(split, str(repository))
        snapshot.fetch([*names, *layout.notes], headers, connections, progress)
        return snapshot.folder
    if split is not None or config is not None:
        raise ValueError("split= and config= are for hf://datasets/OWNER/NAME, not for one file.")
    return _one_file(DownloadTask(url, dest, checksum, headers, connections), progress)


def _one_file(task: DownloadTask, progress: bool) -> Path:
    shown = None
    with contextlib.ExitStack() as stack:

        def tick() -> None:
            nonlocal shown
            if shown is None:
                # Not before the host has answered: a notebook's bar keeps its first length.
                if not task.fetching or not (task.total or task.done):
                    return
                shown = stack.enter_context(bar(task.name, task.total, show=progress))
                # Bytes from an earlier run must not count towards the speed.
                shown.n = shown.last_print_n = shown.initial = task.done
            shown.total, shown.desc = task.total, task.name
            shown.update(task.done - shown.n)

        return task.run(tick)
