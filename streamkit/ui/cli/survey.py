"""What the ``inspect`` and ``check`` commands say of files, of rows, and of a repository."""

import collections
import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import streamkit as sk
from streamkit.decode.decoders import Encoded, decoder_for
from streamkit.downloads.hub.layout import ARCHIVES, ROW_FILES
from streamkit.downloads.hub.repository import Repository
from streamkit.errors import SampleError, SourceError, StreamkitError
from streamkit.records import row_choices
from streamkit.records.choosing import may_hold_rows
from streamkit.records.columns.columns import Rows
from streamkit.records.columns.opening import ALL_ROW_FILES, layout_among, open_source, rows_among
from streamkit.sources.archives import open_archive
from streamkit.sources.fileset import FileSet
from streamkit.util import progress
from streamkit.util.file_names import names_a_mask, split_in
from streamkit.util.text import format_size

# Keyword arguments of a dataset.
Options = dict[str, Any]
# Where some rows are, those rows, and the arguments that pick them there.
Part = tuple[str, Rows, Options]

TABLES = (".csv", ".tsv", ".jsonl", ".csv.zip", ".csv.gz")
_MOST_LINES = 24


def faults_of_files(source: FileSet, encoding: str | None) -> Iterator[str | None]:
    """For each file, also in the archives among them, its fault or None."""
    with progress.bar("Checking", len(source), " files") as bar:
        for member in range(len(source)):
            yield from _faults_in(source, member, encoding, depth=1)
            bar.update()


def _faults_in(
    source: FileSet, member: int, encoding: str | None, depth: int
) -> Iterator[str | None]:
    """Read a file or those of an archive, and decode those whose extension is known."""
    name = source.names[member]
    try:
        if name.lower().endswith(ARCHIVES):
            inner = FileSet(open_archive(source.storage_at(member), encoding, depth))
            with contextlib.closing(inner):
                for position in range(len(inner)):
                    yield from _faults_in(inner, position, encoding, depth + 1)
            return
        file = Encoded(source.read_at(member), source.describe(member))
        decoder = decoder_for(name)
        if decoder is not None and decoder.name != "text":  # a README need not be UTF-8
            decoder.entries("", file)
        yield None
    except (SampleError, SourceError) as error:
        yield str(error)


def outline(source: FileSet) -> list[str]:
    """The files' number and size for each folder and extension, as deep as fits on a screen."""
    for depth in (4, 3, 2, 1):
        counts, sizes = collections.Counter[str](), collections.Counter[str]()
        for name, size in zip(source.names, source.sizes.tolist(), strict=True):
            group = _group_of(name, depth)
            counts[group] += 1
            sizes[group] += size
        if len(counts) <= _MOST_LINES:
            break
    lines = []
    for group in list(counts)[:_MOST_LINES]:
        printable = group if group.isprintable() else ascii(group)[1:-1]
        lines.append(f"{counts[group]:>10,} {format_size(sizes[group]):>10}  {printable}")
    if len(counts) > _MOST_LINES:
        lines.append(f"and {len(counts) - _MOST_LINES:,} more")
    return lines


def _group_of(name: str, depth: int) -> str:
    """A glob that spells out `depth` folders. A table or archive within those stands alone."""
    *folders, file = name.split("/")
    if len(folders) > depth:
        return "/".join([*folders[:depth], "**", f"*{ending(file)}"])
    if file.lower().endswith(TABLES + ARCHIVES):
        return name
    return "/".join([*folders, f"*{ending(file)}"])


def ending(file: str) -> str:
    return ".nii.gz" if file.lower().endswith(".nii.gz") else os.path.splitext(file)[1].lower()


def of_repository(repository: Repository) -> tuple[list[str], str]:
    """A repository's splits, and a line that loads one. Nothing is downloaded."""
    from streamkit.downloads.hub.snapshot import Snapshot

    snapshot = Snapshot.known(repository)
    splits, lines = snapshot.layout(None).splits, []
    for split, names in splits.items():
        size = format_size(sum(snapshot.listing.files[name][0] for name in names))
        lines.append(f"{len(names):>10,} {size:>10}  {split}")
    split = _training_first(splits)[0]
    are_rows = all(name.lower().endswith(ROW_FILES) for name in splits[split])
    kind = (
        "StreamDataset"
        if are_rows and "dtype: image" not in "".join(snapshot.listing.cards.values())
        else "ImageDataset"
    )
    return lines, call(kind, str(repository), {"split": split})


def rows_in(files: FileSet, unreadable: set[str]) -> Iterator[Part]:
    """Each split of a source of rows, training first. Of one that does not open, each shard."""
    if not may_hold_rows(files, ALL_ROW_FILES):
        return
    if found := layout_among(files, None):
        root, splits = found[0].location.rstrip("/"), found[1].splits
        for name in _training_first(splits):
            options = {"split": name} if len(splits) > 1 else {}
            with noting(unreadable):
                if rows := rows_among(files, options.get("split"), None):
                    yield files.location, rows, options
                continue
            yield from _apart([f"{root}/{shard}" for shard in splits[name]], unreadable)
        return
    whole = [name for name in files.names if name.lower().endswith(ALL_ROW_FILES)]
    if len(whole) == 1 and 2 * files.sizes[files.find(whole[0])] > files.sizes.sum():
        yield from _apart([f"{files.location.rstrip('/')}/{whole[0]}"], unreadable)


def _apart(shards: Iterable[str], unreadable: set[str]) -> Iterator[Part]:
    for location in shards:
        with noting(unreadable):
            if isinstance(rows := open_source(location, None, None), Rows):
                yield location, rows, {}


@contextlib.contextmanager
def noting(unreadable: set[str]) -> Iterator[None]:
    """Go on if a file cannot be read, and add its fault to `unreadable`."""
    try:
        yield
    except SourceError as error:
        unreadable.add(str(error))


def line_for_rows(location: str, rows: Rows, options: Options) -> str:
    """A line of Python that loads these rows, in the first way that works."""
    for kind, more in _ways(rows):
        with quietly():
            getattr(sk, kind)(location, **options, **more, cache=False)
            return call(kind, location, options | more)
    return call("StreamDataset", location, options)


def bad_cells(parts: Iterable[Part], unreadable: set[str]) -> Iterator[tuple[list[str], int]]:
    """For each column, the faults of its cells and how many cells it has."""
    for location, rows, options in parts:
        with noting(unreadable), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = [name for name, column in rows.columns.items() if len(column)]
            columns = (
                sk.StreamDataset(location, {"cell": n}, **options, cache=False) for n in names
            )
            yield from [(list(data.check().values()), len(data)) for data in columns]
            continue
        if len(shards := [storage.location for storage in rows.storages]) > 1:
            yield from bad_cells(_apart(shards, unreadable), unreadable)


def _ways(rows: Rows) -> Iterator[tuple[str, Options]]:
    names = _training_first(rows.columns)
    images = [name for name in names if row_choices.holds_images(rows.columns[name])]
    classes = [name for name in names if rows.columns[name].class_names]
    if images and not any(map(names_a_mask, images[1:])):
        image: Options = {"image": images[0]} if len(images) > 1 else {}
        yield "ImageDataset", image
        yield from (("ImageDataset", {**image, "target": target}) for target in [*classes, False])
    yield "StreamDataset", {}
    longest = max(map(len, rows.columns.values()), default=0)
    yield "StreamDataset", {"fields": {n: n for n in names if len(rows.columns[n]) == longest}}


def _training_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: split_in(name) != "train")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Try something without warnings, and go on if streamkit refuses it."""
    with contextlib.suppress(StreamkitError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def call(kind: str, location: str, options: Options) -> str:
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    return f"sk.{kind}({location!r}{arguments})"
