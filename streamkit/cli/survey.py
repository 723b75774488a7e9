"""Looking over a whole source, for the ``inspect`` and ``check`` commands."""

import collections
import os
from collections.abc import Iterator

from streamkit.decode.decoders import Encoded, decoder_for
from streamkit.errors import SampleError
from streamkit.sources.fileset import FileSet
from streamkit.util import progress
from streamkit.util.units import format_size

TABLES = (".csv", ".tsv", ".jsonl", ".csv.zip", ".csv.gz")
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
_MOST_LINES = 24


def bad_files(source: FileSet) -> Iterator[SampleError]:
    """Read every file, and decode those whose extension is known."""
    with progress.bar("Checking", len(source), "files") as bar:
        for member, name in enumerate(source.names):
            try:
                file = Encoded(source.read_at(member), source.describe(member))
                decoder = decoder_for(name)
                if decoder is not None and decoder.name != "text":  # a README need not be UTF-8
                    decoder.entries("", file)
            except SampleError as error:
                yield error
            bar.update()


def outline(source: FileSet) -> list[str]:
    """The files' number and size for each folder and extension, as deep as fits on a screen."""
    for depth in (4, 3, 2, 1):
        groups: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
        for name, size in zip(source.names, source.sizes.tolist(), strict=True):
            *folders, file = name.split("/")
            middle = ["**"] * (len(folders) > depth)
            alone = file.lower().endswith(TABLES + ARCHIVES) and not middle
            group = groups[
                "/".join([*folders[:depth], *middle, file if alone else f"*{ending(file)}"])
            ]
            group[0], group[1] = group[0] + 1, group[1] + size
        if len(groups) <= _MOST_LINES:
            break
    lines = [
        f"{n:>10,} {format_size(size):>10}  {ascii(p)[1:-1] if not p.isprintable() else p}"
        for p, (n, size) in groups.items()
    ]
    return lines[:_MOST_LINES] + [f"and {len(lines) - _MOST_LINES:,} more"] * (
        len(lines) > _MOST_LINES
    )


def ending(file: str) -> str:
    return ".nii.gz" if file.lower().endswith(".nii.gz") else os.path.splitext(file)[1].lower()
