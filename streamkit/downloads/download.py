"""`sk.download`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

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
) -> Path:
    """Download a file and return its path. After any interruption, the same call resumes.

    `url` may be a list of mirrors. `dest` is a file, or a folder if it exists as one or ends in
    ``/``; the default is the current folder. `checksum` is ``"sha256:..."`` or ``"md5:..."``.
    The file gets its name only once it is whole and verified, and is not fetched twice.

    Example::

        archive = sk.download("https://example.com/photos.zip", "data/")
    """
    task = DownloadTask(url, dest, checksum, headers, connections)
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
