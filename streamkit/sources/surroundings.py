"""What lies around a source's files: empty folders, tables and the other splits.

Paths here are relative to the source. One that begins with ``..`` may leave its archive.
"""

import collections
import contextlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streamkit.errors import SourceError
from streamkit.sources import locate, patterns
from streamkit.sources.fileset import FileSet
from streamkit.sources.folders import FolderReader
from streamkit.sources.index import is_litter, span
from streamkit.sources.merged import MergedReader, parts_of
from streamkit.util.file_names import split_at_end, split_in, without_split
from streamkit.util.names import encode

_HOST_OR_REPOSITORY = re.compile(r"hf://datasets/[^/]+/[^/]+|\w{2,}://[^/]*")
_SHARDS = "part", "shard", "chunk", "batch", "file", "of", "p", "vol", "volume"
_ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.\w+)?)(?=/|$)", re.IGNORECASE)

# The words and numbers of a name that tell one dataset from another.
_Dataset = tuple[tuple[str, ...], tuple[str, ...]]


def entries(source: FileSet, path: str) -> list[str]:
    """The visible names in one folder or archive. Those of folders end in a slash."""
    found, inner = [], _from_the_root(source, path)
    with contextlib.suppress(OSError, SourceError):
        if not (isinstance(source.reader, FolderReader) or _leaves(inner)):
            found = FileSet(source.reader).children(inner)
        elif os.path.isdir(location := location_of(source, path)):
            with os.scandir(location) as listing:
                found = sorted(f"{one.name}/" if one.is_dir() else one.name for one in listing)
        elif location:
            found = locate.open_files(location).children("")
    return [name for name in found if name[0] != "." and not is_litter(encode(name.rstrip("/")))]


def files_at(source: FileSet, path: str) -> FileSet:
    """The files of a folder or archive in or beside the source."""
    inner = _from_the_root(source, path)
    is_packed = _ARCHIVE.search(inner) and not span(source.reader.index.names, inner)
    if _leaves(inner) or is_packed:
        return locate.open_files(location_of(source, path))
    return FileSet(source.reader, inner, source.above)


def all_files_at(source: FileSet, paths: list[str]) -> FileSet:
    """The files of several folders or archives, such as a split's shards, as one source."""
    parts = [files_at(source, path) for path in paths]
    return FileSet(MergedReader(parts, parts[0].location)) if parts[1:] else parts[0]


def file_at(source: FileSet, path: str) -> tuple[FileSet, int]:
    """What holds one file, and its position there. That is -1 if it may not be read."""
    folder, name = posixpath.split(path)
    if not os.path.isdir(location := location_of(source, folder)):
        return (holder := files_at(source, folder)), holder.find(name)
    is_readable = os.access(os.path.join(location, name), os.R_OK)
    return locate.some_files_of(location, [name]), 0 if is_readable else -1


def location_of(source: FileSet, path: str) -> str:
    """The full path on this machine. Empty if what lies around the source cannot be listed."""
    first = parts_of(source)[0] if not source.folder else source
    if source.reader.is_fetched_alone or patterns.is_url(first.location):
        return ""
    return os.path.abspath(os.path.join(os.path.expanduser(first.location), path))


def way_up(source: FileSet) -> list[tuple[str, str]]:
    """From the source outwards: a folder's or archive's name, and the path of what holds it."""
    parts = (location_of(source, "").replace(os.sep, "/") or source.folder).split("/")
    return list(zip(reversed(parts), ("..", "../..", "../../.."), strict=False))


def other_splits(source: FileSet) -> dict[str, str]:
    """The paths of the source's counterparts in other splits, each with the kind of its split.

    ``val.zip/images`` has ``train.zip/images``, and ``val-0.tar`` has every ``train-N.tar``.
    """
    for level in _levels(source):
        settled = {level.kinds[name] for name in level.counterparts}
        # Within the folder that was opened, all splits are one dataset's, whatever their names.
        is_inside = not _leaves(_from_the_root(source, level.above))
        inner = [name for name, kind in level.kinds.items() if is_inside and kind not in settled]
        names = level.counterparts + [name for name in inner if name.endswith("/")]
        names = [name for name in names if level.kinds[name] != level.kind]
        if found := {path: level.kinds[name] for name in names for path in level.paths(name)}:
            return found
    return {}


def possible_splits(source: FileSet, opened: Iterable[str] = ()) -> list[list[str]]:
    """Splits that may be used with the source, though names do not show it: each as its shards.

    The source must number its classes as they do, or be refused. For ``val_sorted.zip`` that is
    any training split. For ``train_clean.zip`` it is a ``val.zip`` that goes by ``train.zip``.
    `opened` are the locations of further parts of the source.
    """
    for level in _levels(source, opened):
        others = [name for name, kind in level.kinds.items() if kind != level.kind]
        paired = [name for name in others if name in level.counterparts]
        training = [name for name, kind in level.kinds.items() if kind == "train"]
        trained = {level.datasets[name] for name in training}
        if level.kind == "train":
            names = [name for name in paired or others if level.datasets[name] in trained]
        elif set(paired) & set(training):
            names = []
        else:
            names = training or [name for name in others if name not in paired]
        splits = collections.defaultdict[tuple[str, _Dataset, str], list[str]](list)
        for name in names:
            splits[level.kinds[name], level.datasets[name], _shape(name)] += level.paths(name)
        if names or paired:
            return [paths for paths in splits.values() if paths]
    return []


def in_training(location: str) -> list[str]:
    """The full paths of one file's counterparts in the training split."""
    own = locate.some_files_of(location, [])
    return [location_of(own, path) for path in training_paths(own)]


def possibly_with(locations: list[str]) -> list[list[str]]:
    """The `possible_splits` of the files of one split, by their full paths."""
    if not locations or patterns.is_url(locations[0]):
        return []
    own = locate.some_files_of(locations[0], [])
    return [[location_of(own, path) for path in one] for one in possible_splits(own, locations)]


def training_paths(source: FileSet) -> list[str]:
    """The source's first counterpart in the training split, with its further shards."""
    paths = [path for path, kind in other_splits(source).items() if kind == "train"]
    return [path for path in paths if _shape(path) == _shape(paths[0])]


def is_cut_off_from_training(location: str) -> bool:
    """Whether this is the URL of another split, so that the training one cannot be looked for."""
    start = _HOST_OR_REPOSITORY.match(location)
    return bool(start and split_at_end(location[start.end() :]) not in (None, "train"))


class _Level(NamedTuple):
    """A folder or archive on the source's path that names a split, and the splits beside it.

    Attributes:
        above: The path of what holds them all.
        way_down: The rest of the source's path.
        kinds: The kind of each one's split, by its name.
        counterparts: Those whose names differ from its own only in split and shard.
    """

    source: FileSet
    above: str
    way_down: list[str]
    kind: str
    kinds: dict[str, str]
    datasets: dict[str, _Dataset]
    counterparts: list[str]

    def paths(self, name: str) -> list[str]:
        """Where one of them has what the source is in its own split."""
        split = f"{self.above}/{name.rstrip('/')}"
        found = _mirrored(self.source, split, self.way_down)
        return found or ([split] if len(self.way_down) == 1 else [])


def _levels(source: FileSet, opened: Iterable[str] = ()) -> Iterator[_Level]:
    """From the source outwards. Its own parts and their copies do not count as beside it."""
    locations = [*opened, *(part.location for part in parts_of(source))]
    parts = {_bare(name) for location in locations for name in re.split(r"[/\\]", location)}
    way_down: list[str] = []
    for own, above in way_up(source):
        if own_kind := split_in(_spaced(own)):
            parts.add(_bare(own))
            beside = entries(source, above)
            own_format = _format_of(f"{own}/" if f"{own}/" in beside else own)
            kinds = {
                name: kind
                for name in beside
                if _format_of(name) == own_format and (kind := split_in(_spaced(name)))
                if kind != own_kind or _bare(name) not in parts
            }
            datasets = _datasets_of([own, *beside])
            alike = [name for name in kinds if datasets[name] == datasets[own]]
            yield _Level(source, above, way_down, own_kind, kinds, datasets, alike)
        way_down = [own, *way_down]


def _bare(name: str) -> str:
    return _ARCHIVE.sub("", name).rstrip("/")


def _shape(path: str) -> str:
    """What the shards of one series have in common, and an unpacked copy of them has not."""
    return re.sub(r"\d", "", path)


def _format_of(name: str) -> str:
    """A file's extension, or a slash for a folder or archive."""
    return "/" if _bare(name) != name else posixpath.splitext(name)[1].lower()


def _datasets_of(names: list[str]) -> dict[str, _Dataset]:
    """What each name says apart from its split and shard. An archive is like a folder."""
    spaced = {name: _spaced(_bare(name)) for name in names}
    words = {name: tuple(without_split(spaced[name])) for name in names}
    numbers = {name: re.findall(r"\d+", spaced[name]) for name in names}
    # Shards count from 0 or 1, so "train_10" and "train_100" are two datasets.
    series = {words[name] for name in names if any(int(one) < 2 for one in numbers[name])}
    for name in names:
        if words[name] in series or not split_in(spaced[name]):
            numbers[name] = _numbers_of_dataset(spaced[name])
    return {name: (words[name], tuple(numbers[name])) for name in names}


def _numbers_of_dataset(name: str) -> list[str]:
    """The numbers that name a dataset, as in ``set2_val``, and not a shard, as in ``val-3``."""
    if not split_in(name):
        return []
    numbers, is_before_split = [], True
    for word, number in re.findall(r"([^\W\d_]*)(\d*)", name):
        is_split = split_in(word) is not None
        is_before_split = is_before_split and not is_split
        if number and word.lower() not in _SHARDS and (is_before_split or (word and not is_split)):
            numbers.append(number)
    return numbers


def _spaced(name: str) -> str:
    """The name with its split as a word of its own: ``VOCtrainval`` gives ``VOC train``."""
    name = re.sub("(?<=[A-Z]{2})(?=train|val|test)", " ", name)
    return re.sub("trainval", "train", name, flags=re.IGNORECASE)


def _mirrored(source: FileSet, split: str, way_down: list[str]) -> list[str]:
    """Follows the source's way down in another split. Empty if that has no such path."""
    if not way_down:
        return [split]
    own, names = way_down[0], entries(source, split)
    is_a_shard = own.endswith((".parquet", ".arrow", ".tar"))
    is_there = not is_a_shard and (own in names or f"{own}/" in names)
    datasets = {} if is_there else _datasets_of([own, *names])
    alike = [own] if is_there else [n.rstrip("/") for n in names if datasets[n] == datasets[own]]
    return [path for name in alike for path in _mirrored(source, f"{split}/{name}", way_down[1:])]


def _leaves(inner: str) -> bool:
    return inner.partition("/")[0] == ".."


def _from_the_root(source: FileSet, path: str) -> str:
    path = posixpath.normpath(posixpath.join(source.folder, path))
    return "" if path == "." else path
