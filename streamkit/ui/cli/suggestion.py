"""The line of Python that ``streamkit inspect`` prints. Each way to label images is tried first."""

import collections
import contextlib
import fnmatch
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import streamkit as sk
from streamkit.decode import dicom
from streamkit.decode.decoders import decoder_for
from streamkit.downloads.hub.layout import ARCHIVES
from streamkit.errors import StreamkitError
from streamkit.records import layout
from streamkit.records.boxes.finding import FORMATS, formats_in
from streamkit.records.boxes.places import Request
from streamkit.records.columns.opening import Files
from streamkit.records.detection import DetectionRecords
from streamkit.records.foreign import catalog_of
from streamkit.records.labels.catalog import Catalog
from streamkit.records.labels.guessing import cannot_be_classes
from streamkit.records.labels.targets import text_of
from streamkit.sources.fileset import FileSet
from streamkit.sources.locate import open_files
from streamkit.sources.merged import MergedReader
from streamkit.ui.cli.survey import TABLES, Options, call, ending, quietly
from streamkit.util.file_names import (
    ALL,
    find_split,
    for_training,
    names_a_mask,
    several_splits,
    split_in,
)

_MOST_TABLES = 3
_LABEL_WORDS = re.compile("label|class|target|categor|diagnos|finding|breed|species", re.IGNORECASE)


def suggestion(source: FileSet, address: str, tables_beside: Sequence[str] = ()) -> str:
    """A line of Python that would load the source, which was opened as `address`."""
    if not isinstance(source.reader, MergedReader):
        return _for_files(source, source.location.rstrip("/"), tables_beside)
    # The location of merged archives only describes them, so it is no use as a path.
    return _for_files(source, address, tables_beside).replace(repr(source.location), repr(address))


def _for_files(source: FileSet, where: str, tables_beside: Sequence[str]) -> str:
    names = source.names
    path_to_tables = "" if isinstance(source.reader, MergedReader) else f"{where}/"
    lists = _lists_for_training(names)[:1]
    captions = [name for name in names if name.lower().endswith("captions.txt")][:1]
    tables = [name for name in names if name.lower().endswith(TABLES)]
    tables = sorted(dict.fromkeys([*tables, *lists, *captions]), key=_training_first)
    inner = sorted(
        (n for n in names if n.lower().endswith(ARCHIVES) and n not in tables), key=_training_first
    )
    tables = [path_to_tables + name for name in tables if "submission" not in name.lower()]
    tables = [*tables_beside, *tables]
    kinds = collections.Counter(map(_kind_of, names))
    if inner and len(names) - kinds[None] <= len(inner):
        address = f"{where}/{_with_its_shards(inner[0], inner)}"
        with contextlib.suppress(StreamkitError):
            return suggestion(open_files(address), address, tables)
        return f"sk.open({address!r})"
    if line := _for_boxes(source) or _for_dicom(source):
        return line
    patterns, covered = _patterns(source)
    if kinds["dicom"] and kinds["image"] and len(patterns) == 1:
        return _for_fields(source, patterns, tables)
    if kinds["dicom"] > len(names) / 3 and len(patterns) == 1:
        return _for_images(source, tables)
    if kinds["image"] > len(names) / 3:
        # Pairs of folders inside each class would make a pattern for one class only.
        is_partial = covered < 0.9 * kinds["image"] and _has_classes(_tried(source))
        if len(patterns) == 1 or is_partial:
            return _for_images(source, tables)
    if not patterns:
        return f"sk.open({where!r})"
    return _for_fields(source, patterns, tables)


def _with_its_shards(archive: str, archives: list[str]) -> str:
    """A glob for the archives that are named like this one but for their numbers, if any are."""
    folder, file = posixpath.split(archive)
    glob = posixpath.join(folder, re.sub(r"\d+", "[0-9]*", file))
    matches = fnmatch.filter(archives, glob)
    has_others = len(matches) > 1
    is_one_family = len({re.sub(r"\d+", "", name) for name in matches}) == 1
    return glob if has_others and is_one_family else archive


def _lists_for_training(names: Iterable[str]) -> list[str]:
    """The tables such as ``train.txt`` that lie beside one of another split, the plainest first."""
    lists = [name for name in names if name.lower().endswith((*TABLES, ".txt"))]
    others = [name for name in lists if split_in(posixpath.basename(name)) in ("val", "test")]
    counterparts = set(map(for_training, others))
    found = [name for name in lists if name.replace("trainval", "train") in counterparts]
    return sorted(found, key=len)


def _for_fields(source: FileSet, patterns: list[str], tables: list[str]) -> str:
    split = _a_split(source) if all(one.startswith("{key}") for one in patterns) else {}
    options = _table_for(source, patterns[0], tables, split) | split
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    fields = ", ".join(_entries(patterns))
    return f"sk.StreamDataset({source.location.rstrip('/')!r}, {{{fields}}}{arguments})"


def _table_for(source: FileSet, pattern: str, tables: list[str], split: Options) -> Options:
    """The first table that lists the samples. Another may only name the values of their masks."""
    fields = {"file": sk.Field(pattern, decode="bytes")}
    ways: list[Options] = [{}, {"group_rows": True}, {"drop_unmatched": True}]
    for table, more in itertools.product(tables[:_MOST_TABLES], ways):
        options = {"table": table, **more}
        if "group_rows" in more and "caption" in posixpath.basename(table).lower():
            options["group_rows"] = "each"
        with quietly():
            sk.StreamDataset(sk.Source(source), fields, **options, **split, cache=False)
            return options
    return {}


def _a_split(source: FileSet) -> Options:
    """The argument that a source with several splits needs."""
    if not several_splits(source.names):
        return {}
    return {"split": ALL if _training_folder(source) is None else "train"}


def _training_folder(source: FileSet) -> FileSet | None:
    with contextlib.suppress(StreamkitError):
        return source.under(find_split(source.names, "train", source.location))
    return None


def _for_images(source: FileSet, tables: list[str]) -> str:
    options = next(_ways_to_label(source, tables))
    is_unlabelled = options.get("labels", "auto") is None or options.get("target") is False
    if is_unlabelled or not _tried(source, **options):
        patterns, _ = _patterns(source)  # for a table with several rows for each image
        if patterns and "group_rows" in _table_for(source, patterns[0], tables, _a_split(source)):
            return _for_fields(source, patterns, tables)
    options.pop("encoding", None)  # only the user knows it, and the line's error asks for it
    return call("ImageDataset", source.location.rstrip("/"), options)


def _for_boxes(source: FileSet) -> str | None:
    if not _has_annotations(source):
        return None
    for kind, split, drop in itertools.product(FORMATS, (None, "train", "trainval"), (False, True)):
        with quietly():
            DetectionRecords(
                Files(source, split), kind, classes=None, masks=False, exif=None, drop=drop
            )
            options = {
                "annotations": kind != "auto" and kind,
                "split": split,
                "drop_unmatched": drop,
            }
            given = {name: value for name, value in options.items() if value}
            return call("DetectionDataset", source.location.rstrip("/"), given)
    return None


def _has_annotations(source: FileSet) -> bool:
    with contextlib.suppress(StreamkitError):
        return bool(formats_in(Request(source, layout.find_images(source), source, None, False)))
    return False


def _for_dicom(source: FileSet) -> str | None:
    """A line for slices that lie in a folder for each series, often with no extension."""
    some = source.names[len(source) // 2 :][:1]
    if not some or "/" not in some[0] or not dicom.is_dicom(source.read(some[0]), some[0]):
        return None
    folder = some[0].rpartition("/")[0]
    beside = [name for name in source.names if name.rpartition("/")[0] == folder][:2]
    suffix = ending(some[0]) if some[0].lower().endswith(dicom.EXTENSIONS) else ""
    with contextlib.suppress(StreamkitError, ValueError):
        series = {dicom.parsed(source.read(name)).get("SeriesInstanceUID") for name in beside}
        is_volume = len(beside) > 1 and len(series) == 1 and None not in series
        if is_volume or not suffix:
            name, pattern = ("volume", f"{{key}}/*{suffix}") if is_volume else ("image", "{key}")
            field = f"sk.Field({pattern!r}, decode='dicom')"
            return f"sk.StreamDataset({source.location.rstrip('/')!r}, {{{name!r}: {field}}})"
    return None


def _ways_to_label(source: FileSet, tables: list[str]) -> Iterator[Options]:
    """The arguments that give labels, the best first, and then those that give none."""
    training = _training_folder(source)
    splits: list[Options] = [{}] if training is None else [{}, {"split": "train"}]
    whole = _tried(source)
    most = 0.9 * len(whole.keys) if whole and _has_classes(whole) else 1
    # Where tables divide class folders into splits, the folders alone would train on the test set.
    of_a_split = tuple(f"/{name}" for name in _lists_for_training(source.names))
    # A table seldom has rows for the test images, so the training folder is tried first.
    listings = []
    for table, drop, split in itertools.product(tables[:_MOST_TABLES], (False, True), splits[::-1]):
        options = {"labels": table, **({"drop_unmatched": True} if drop else {}), **split}
        fewest = 1 if f"/{table}".endswith(of_a_split) and training is None else most
        # Any bytes are Latin-1, which shows the columns of a table in an unknown encoding.
        for tried in (options, options | {"encoding": "latin-1"}):
            if (listing := _tried(source, **tried, target=False)) and len(listing.keys) >= fewest:
                targets = _likely_targets(listing)
                listings.append(tried | {"target": targets[0] if targets else False})
                for target in [None, *targets]:
                    way = tried if target is None else {"labels": table, "target": target} | tried
                    if _tried(source, **way):
                        yield way
                break
    by_folder = [(split, found) for split in splits if (found := _tried(source, **split))]
    yield from (split for split, found in by_folder if _has_classes(found))
    # Labels that cannot be used are still named, so that the line's error says what to do.
    yield from listings
    yield from (split for split, _ in by_folder)
    for split in splits[::-1]:
        files = training if split and training is not None else source
        with contextlib.suppress(StreamkitError):
            classes = layout.likely_classes(files.names.take(layout.find_images(files)))
            if len(classes) > 1 and not any(map(split_in, classes)):
                yield {"classes": classes} | split
    yield {"labels": None} | _a_split(source)


def _likely_targets(listing: Catalog) -> list[str | list[str]]:
    """Columns that are called labels, or else those of zeros and ones, or else the only one."""
    columns = listing.columns
    flags = [name for name, cells in columns.items() if _are_flags(cells)]
    names = [name for name in columns if _LABEL_WORDS.search(name)]
    if len(flags) > 1 and set(names) <= set(flags):
        return [flags]
    if len(columns) == 1 and not names:
        names = [name for name in columns if not cannot_be_classes(name, text_of(columns[name]))]
    targets: list[str | list[str]] = []
    for name in names:
        targets += [name] if isinstance(columns[name], np.ndarray) else [name, f"tags:{name}"]
    return targets


def _are_flags(cells: object) -> bool:
    is_numeric = isinstance(cells, np.ndarray) and not cells.dtype.hasobject
    return is_numeric and bool(np.isin(np.asarray(cells), (0, 1)).all())


def _tried(source: FileSet, **options: Any) -> Catalog | None:
    """The keys and labels that ``ImageDataset`` gives with these arguments, if it takes them."""
    with quietly():
        return catalog_of(sk.ImageDataset(sk.Source(source), **options, cache=False))
    return None


def _has_classes(catalog: Catalog | None) -> bool:
    return catalog is not None and len(catalog.classes) > 1


def _kind_of(name: str) -> str | None:
    decoder = decoder_for(name)
    return decoder.name if decoder else None


def _training_first(name: str) -> tuple[bool, int]:
    return "train" not in name.lower(), len(name)


def _patterns(source: FileSet) -> tuple[list[str], int]:
    """A pattern for each family of files that share keys, and how many files that is."""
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
            suffix = tail[0] if tail and tail[0] != file else ending(file)
            stem = file[: len(file) - len(suffix)]
            by_suffix["{key}" + suffix].add(folder + slash + stem)
            by_folder[f"{folder}{slash}{{key}}{suffix}"].add(stem)
    if not by_suffix:
        return [], 0
    for families in (by_suffix, by_folder):
        largest = max(families.values(), key=len)
        patterns = [p for p, keys in families.items() if len(keys & largest) > 0.9 * len(largest)]
        # Class folders often hold the same names, so folders pair up only with masks or volumes.
        if len(patterns) > 1 and (families is by_suffix or _masks_among(patterns)):
            return patterns, sum(len(families[one]) for one in patterns)
    commonest = max(by_suffix, key=lambda pattern: len(by_suffix[pattern]))
    return [commonest], len(by_suffix[commonest])


def _masks_among(patterns: list[str]) -> list[str]:
    """The patterns whose names say mask, apart from the folders that all of them lie in."""
    shared = posixpath.commonpath([posixpath.dirname(pattern) for pattern in patterns])
    return [pattern for pattern in patterns if names_a_mask(pattern[len(shared) :])]


def _entries(patterns: list[str]) -> list[str]:
    masks = [pattern for pattern in _masks_among(patterns) if _kind_of(pattern) == "image"]
    images = [one for one in patterns if _kind_of(one) == "image" and one not in masks]
    entries = []
    for pattern in patterns:
        name = "image" if [pattern] == images else "mask" if [pattern] == masks else _name(pattern)
        field = f"sk.Field({pattern!r}, decode='mask')" if pattern in masks else repr(pattern)
        entries.append(f"{name!r}: {field}")
    return entries


def _name(pattern: str) -> str | None:
    """A field's name: its files' suffix, or else their folder, or else their kind."""
    folder, _, suffix = pattern.partition("{key}")
    without_extension = suffix[1 : len(suffix) - len(ending("x" + suffix))]
    return without_extension or posixpath.basename(folder.rstrip("/")) or _kind_of(pattern)
