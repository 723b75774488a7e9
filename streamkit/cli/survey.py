"""Looking over a whole source, for the ``inspect`` and ``check`` commands."""

import collections
import os
import re
import warnings
from collections.abc import Iterator

from streamkit.decode.decoders import Encoded, decoder_for
from streamkit.errors import LabelError, SampleError
from streamkit.records import layout
from streamkit.sources.fileset import FileSet
from streamkit.util import progress
from streamkit.util.units import format_size

_TABLES = (".csv", ".tsv", ".jsonl", ".csv.zip", ".csv.gz")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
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
            alone = file.lower().endswith(_TABLES + _ARCHIVES) and not middle
            group = groups[
                "/".join([*folders[:depth], *middle, file if alone else f"*{_ending(file)}"])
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


def suggestion(source: FileSet) -> str:
    """A line of Python that would load the source."""
    where, names = source.location.rstrip("/"), source.names
    tables = sorted((n for n in names if n.lower().endswith(_TABLES)), key=_training_first)
    tables = [name for name in tables if "submission" not in name.lower()]
    kinds = collections.Counter(map(_kind_of, names))
    inner = sorted(
        (n for n in names if n.lower().endswith(_ARCHIVES) and n not in tables), key=_training_first
    )
    labels = f", labels={f'{where}/{tables[0]}'!r}" if tables else ""
    if inner and len(names) - kinds[None] <= len(inner):
        return f"sk.ImageDataset({f'{where}/{inner[0]}'!r}{labels})"
    fields = _fields(source)
    if len(fields) == 1 and kinds["image"] > len(names) / 3:
        if tables:
            return f"sk.ImageDataset({where!r}{labels})"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                layout.by_folder(source, None)
        except LabelError as error:
            advice = re.search(r"sk\.ImageDataset\(.*\)$", str(error))
            return advice[0] if advice else f"sk.ImageDataset({where!r}, labels=None)"
        return f"sk.ImageDataset({where!r})"
    if not fields:
        return f"sk.open({where!r})"
    table = labels.replace("labels=", "table=", 1)
    return f"sk.StreamDataset({where!r}, {{{', '.join(fields)}}}{table})"


def _kind_of(name: str) -> str | None:
    decoder = decoder_for(name)
    return decoder.name if decoder else None


def _training_first(name: str) -> tuple[bool, int]:
    return "train" not in name.lower(), len(name)


def _ending(file: str) -> str:
    return ".nii.gz" if file.lower().endswith(".nii.gz") else os.path.splitext(file)[1].lower()


def _fields(source: FileSet) -> list[str]:
    """Entries of a `fields` dict: one for each family of files that the same keys run through."""
    # A family is a suffix, such as "_mask.png" or ".cls", or else a folder and an extension.
    by_suffix: dict[str, set[str]] = collections.defaultdict(set)
    by_folder: dict[str, set[str]] = collections.defaultdict(set)
    for name in source.names[:200_000]:
        if _kind_of(name):
            folder, slash, file = name.rpartition("/")
            tail = re.search(
                r"(_(mask|seg|gt|t1|t1ce|t2|flair)|\.[a-z]\w*|\.\d(?=\.npy|\.json))*$",
                file,
                re.IGNORECASE,
            )
            suffix = tail[0] if tail and tail[0] != file else _ending(file)
            stem = file[: len(file) - len(suffix)]
            by_suffix["{key}" + suffix].add(folder + slash + stem)
            by_folder[f"{folder}{slash}{{key}}{suffix}"].add(stem)
    if not by_suffix:
        return []
    for families in (by_suffix, by_folder):
        largest = max(families.values(), key=len)
        patterns = [p for p, keys in families.items() if len(keys & largest) > 0.9 * len(largest)]
        # Class folders often hold the same names, so folders pair up only with masks or volumes.
        if len(patterns) > 1 and (families is by_suffix or any(map(_is_mask, patterns))):
            return [_entry(pattern) for pattern in patterns]
    return [_entry(max(by_suffix, key=lambda pattern: len(by_suffix[pattern])))]


def _is_mask(pattern: str) -> bool:
    return bool(re.search("mask|seg|label|annot|_gt", pattern, re.IGNORECASE))


def _entry(pattern: str) -> str:
    kind = _kind_of(pattern)
    folder, _, suffix = pattern.partition("{key}")
    name = (
        suffix[1 : len(suffix) - len(_ending("x" + suffix))]
        or folder.rstrip("/").rpartition("/")[2]
        or kind
    )
    if kind == "image" and _is_mask(pattern):
        return f"{name!r}: sk.Field({pattern!r}, decode='mask')"
    return f"{name!r}: {pattern!r}"
