"""Which images are samples, and the label of each: by folder, function, values or table."""

import contextlib
import os
import posixpath
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from streamkit.decode import dicom
from streamkit.decode.image import EXTENSIONS
from streamkit.downloads.hub.layout import is_table
from streamkit.errors import LabelError, SourceError, StreamkitError
from streamkit.records import layout
from streamkit.records.boxes.places import stem_of
from streamkit.records.columns.opening import Files, refuse_a_split_column
from streamkit.records.labels import joining, reading
from streamkit.records.labels.catalog import (
    Catalog,
    Classes,
    Labelling,
    are_only_numbers,
    class_list,
    encode,
)
from streamkit.records.labels.reading import TableSource
from streamkit.records.labels.table import as_text, to_numbers
from streamkit.records.labels.targets import TRUTHS
from streamkit.records.records import Records
from streamkit.sources import surroundings
from streamkit.sources.fileset import FileSet
from streamkit.sources.folders import FolderReader
from streamkit.sources.index import span
from streamkit.util.file_names import (
    folder_around,
    several_splits,
    split_along,
    split_at_end,
    split_in,
)
from streamkit.util.names import Names
from streamkit.util.patching import without_warnings
from streamkit.util.text import examples

GivenLabels: TypeAlias = (
    "TableSource | Callable[[str], object] | Sequence[object] | np.ndarray | None"
)
_TABLES = (".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet", ".txt")
# How many of a source's tables are searched for labels that the user has overlooked.
_MOST_TABLES = 8
# The endings of a sample's files in WebDataset, and of a pair that ``sk.pack`` wrote.
_IMAGE_AND_LABEL = (EXTENSIONS, (".cls",)), ((".0.png", ".0.npy"), (".1.json", ".1.npy"))


def listed_images(source: Any) -> tuple[FileSet, np.ndarray] | None:
    """If `source` lists images on disk: those files, and each one's position among them."""
    if not (_is_a_series_of_values(source) and len(source)):
        return None
    if not all(isinstance(one, str | os.PathLike) for one in source):
        return None
    paths = [os.path.abspath(os.path.expanduser(one)) for one in source]
    if not all(path.lower().endswith(EXTENSIONS + dicom.EXTENSIONS) for path in paths):
        return None
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.path.relpath(path, root).replace(os.sep, "/") for path in paths]
    files = FileSet(FolderReader(root, root, only=sorted(set(names))))
    position = {name: at for at, name in enumerate(files.names)}
    if lost := [name for name in names if name not in position]:
        raise files.missing("image", lost[0])
    return files, np.array([position[name] for name in names])


def label_images(
    files: FileSet, labelling: Labelling, listed: np.ndarray | None = None
) -> tuple[np.ndarray, Catalog]:
    """The images' positions in `files`, and their catalog. `listed` are the user's choice."""
    given, classes = labelling.given, labelling.classes
    if is_a_table(given):
        return _by_table(files, labelling, listed)
    if labelling.key is not None or labelling.target is not None:
        raise LabelError("key= and target= name columns of a table. Pass it as labels=.")
    if listed is not None:
        members = listed
    elif labelling.is_automatic:
        _refuse_a_file_for_each_label(files)
        members, catalog = layout.by_folder(files, classes)
        if (catalog.targets < 0).all():
            _refuse_overlooked_tables(files, catalog.keys, labelling.encoding)
        return members, catalog
    elif callable(given):
        members = layout.find_samples(files, class_list(classes) or [], are_folders=False)
    else:
        members = layout.find_images(files)
        _refuse_a_shuffled_series(given)
    keys = files.names.take(members)
    if labelling.is_automatic:
        return members, _by_their_folders(files, members, Catalog.unlabelled(keys), classes)
    catalog = as_given(keys, given, classes)
    # A function or list that reads numbers off class folders would serve the training split too.
    if classes is None and not any(map(str.isdecimal, keys[0].split("/")[:-1])):
        _refuse_other_numbers_than_the_folders(files, members, catalog)
    return members, catalog


def _by_table(
    files: FileSet, labelling: Labelling, listed: np.ndarray | None
) -> tuple[np.ndarray, Catalog]:
    members = layout.find_images(files, are_picked=True) if listed is None else listed
    picked, catalog, doubt = joining.join(labelling, files, files.names.take(members))
    picked = members[picked]
    only_lists_files = len(catalog.columns) == len(set(labelling.features))
    if doubt or (labelling.target is None and only_lists_files):
        try:
            catalog = _by_their_folders(files, picked, catalog, labelling.classes)
        except LabelError as error:
            unclear = f"The table has no labels; target=False reads its files without any. {error}"
            raise LabelError(doubt or unclear) from None
    if doubt and (catalog.targets < 0).all():
        raise LabelError(doubt)
    if doubt:
        warnings.warn(f"{doubt} The labels are now those of the class folders.", stacklevel=3)
    if labelling.classes is None:
        _refuse_other_numbers_than_the_folders(files, picked, catalog)
    return picked, catalog


def _refuse_a_file_for_each_label(files: FileSet) -> None:
    """Raise for samples as WebDataset and ``sk.pack`` write them, unless they lie in folders."""
    if len({posixpath.dirname(name) for name in (*files.names[:1], *files.names[-1:])}) != 1:
        return
    folder, name = posixpath.split(files.names[len(files) // 2])
    key = posixpath.join(folder, name.partition(".")[0])
    for endings in _IMAGE_AND_LABEL:
        found = [[end for end in some if files.find(key + end) >= 0] for some in endings]
        if all(found):
            fields = {"image": f"{{key}}{found[0][0]}", "label": f"{{key}}{found[1][0]}"}
            raise SourceError(
                f"{files.location} has each label in a file of its own, such as "
                f"{key + found[1][0]!r}. Read it with sk.StreamDataset({files.location!r}, "
                f"{fields}), or pass labels=None for no labels."
            )


def _refuse_other_numbers_than_the_folders(
    files: FileSet, members: np.ndarray, catalog: Catalog
) -> None:
    """Raise if ``test/`` is given integers, and ``train/10/`` is not class number 10."""
    if not (catalog.classes and catalog.targets.ndim == 1 and are_only_numbers(catalog.classes)):
        return
    own = files.under(folder_around([files.names[members.min()], files.names[members.max()]]))
    kinds = filter(None, (split_in(name) for name, _ in surroundings.way_up(own)))
    if next(kinds, "train") == "train":
        return
    for split in (surroundings.training_paths(own), *surroundings.possible_splits(own)):
        training = [path for path in split if split_along(path) == "train"]
        names = {name for path in training for name in _unwrapped(own, path, catalog.classes)}
        folders = sorted(name[:-1] for name in names if name.endswith("/"))
        number = {int(name): at for at, name in enumerate(folders) if name.isdecimal()}
        if list(number) != list(number.values()) and np.isin(catalog.targets, list(number)).all():
            # Among names that are not all numbers, an integer would be taken for a position.
            step = "Pass" if len(number) == len(folders) else "Give them as text, and pass"
            raise LabelError(
                f"The labels of {own.location} are integers, but the class folders in "
                f"{training[0]} are numbered from 0 in the order of their text: "
                f"{examples(folders)}. {step} classes=train.classes, so that both agree. If the "
                f"integers are not the folders' names, pass classes=range({len(folders)})."
            )


def are_loose_in_training(own: FileSet, classes: list[str]) -> bool:
    """Whether the training split beside `own` has images, and no folder of one of `classes`."""
    paths = surroundings.training_paths(own)
    names = [name for path in paths for name in _unwrapped(own, path, classes)]
    has_images = any(name.lower().endswith(EXTENSIONS) for name in names)
    return has_images and not any(name.endswith("/") for name in names)


def _unwrapped(source: FileSet, path: str, classes: list[str]) -> list[str]:
    """The entries of a folder or archive, below any lone folder that is not a class."""
    names = surroundings.entries(source, path)
    folders = [one[:-1] for one in names if one.endswith("/")]
    is_wrapped = len(folders) == 1 and folders[0] not in classes
    return _unwrapped(source, f"{path}/{folders[0]}", classes) if is_wrapped else names


def _refuse_overlooked_tables(files: FileSet, keys: Names, encoding: str | None) -> None:
    """Raise if a table in or beside the source says something about most of these images."""
    split = split_at_end(posixpath.join(files.location, posixpath.dirname(keys[0])))
    above = [name for up in ("..", "../..") for name in surroundings.entries(files, up)]
    tables = [name for name in (*files.names, *above) if name.lower().endswith(_TABLES)]
    if tables:  # a file that is named after an image describes only that one
        stems = set(map(stem_of, keys))
        tables = [name for name in tables if stem_of(name) not in stems]
    tables = [name for name in tables if "submission" not in name.lower()]
    tables = [name for name in tables if not split or split_in(stem_of(name)) in (None, split)]
    tables.sort(key=lambda name: (name.endswith((".txt", ".json")), name.count("/")))
    for table in tables[:_MOST_TABLES]:
        trial = Labelling(table, target=False, drop=True, encoding=encoding)
        found = None
        with contextlib.suppress(StreamkitError, ImportError):
            found = without_warnings(joining.join, trial, files, keys, repeats=True)
        if found and found.catalog.columns and 2 * len(set(found.picked)) >= len(keys):
            raise LabelError(
                f"{files.location} has no class folders, and {table!r} lists its images with "
                f"{examples(list(found.catalog.columns))}. Pass labels={table!r}, or labels=None "
                "for no labels."
            )


def _refuse_a_shuffled_series(labels: Any) -> None:
    index = list(labels.index) if hasattr(labels, "iloc") else []
    if index != sorted(index) == list(range(len(index))):
        raise LabelError(
            f"The index of labels= is reordered: {examples(index)}. Pass labels.sort_index() if "
            "the index follows the images' names, or labels.to_numpy() if the values do."
        )


def is_a_table(labels: object) -> bool:
    is_auto = isinstance(labels, str) and labels == "auto"
    are_values = _is_a_series_of_values(labels) and not _is_indexed_by_ids(labels)
    return not (is_auto or labels is None or callable(labels) or are_values)


def as_given(keys: Names, labels: Any, classes: Classes | None) -> Catalog:
    """Labels from None, a function of the key, or a value for each key."""
    if labels is None:
        return Catalog.unlabelled(keys, classes)
    if callable(labels):
        values = [labels(name) for name in keys]
        return Catalog(keys, *encode(values, keys, classes, "The labels= function"))
    if len(labels) != len(keys):
        raise LabelError(
            f"labels= has {len(labels):,} values for {len(keys):,} images. Give one for each, "
            "in the order of their names, or a dict by name."
        )
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    return Catalog(keys, *encode(values, keys, classes, "labels="))


def _by_their_folders(
    files: FileSet, members: np.ndarray, catalog: Catalog, classes: Classes | None
) -> Catalog:
    part, first = files, 0
    for split in several_splits(files.names):
        rows = span(files.names, split)
        if rows.start <= members.min() and members.max() < rows.stop:
            part, first = files.under(split), rows.start
    in_classes, by_folder = layout.by_folder(part, classes)
    label_of = np.full(len(files), -1)
    label_of[first + in_classes] = by_folder.targets
    strays = label_of[members] < 0
    if by_folder.classes and (by_folder.targets >= 0).any() and strays.any():
        raise LabelError(
            f"{catalog.keys.take(strays)[0]!r} is in no class folder of {files.location}. "
            "Leave it out, or pass labels=."
        )
    return replace(catalog, targets=label_of[members], classes=by_folder.classes)


def _is_a_series_of_values(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (
        hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0
    )


def _is_indexed_by_ids(series: Any) -> bool:
    return hasattr(series, "iloc") and (
        series.index.dtype.kind not in "iu" or series.index.name is not None
    )


def features_of(records: Records[Any], labelling: Labelling) -> np.ndarray | None:
    """The columns in ``features=`` as a row of float32 for each sample, with NaN for a blank."""
    if not labelling.features:
        return None
    target = labelling.target
    targets = [target] if isinstance(target, str | int | None) else target
    of_labels = {str(name).rpartition(":")[2].strip().casefold() for name in targets}
    if both := [name for name in labelling.features if name.strip().casefold() in of_labels]:
        raise LabelError(f"{examples(both)} is in both features= and target=. Leave it in one.")
    return np.stack([_numbers(records, name) for name in labelling.features], axis=1)


def _numbers(records: Records[Any], name: str) -> np.ndarray:
    values = records.column(name)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return values.astype(np.float32)
    cells = list(map(as_text, values))
    if (numbers := to_numbers([TRUTHS.get(one.lower(), one) for one in cells], ",")) is None:
        distinct = sorted(set(cells) - {""})
        words = [cell for cell in distinct if to_numbers([cell], ",") is None]
        raise LabelError(
            f"The column {name!r} of {records.name} is not of numbers: it has "
            f"{examples(words or distinct)}. Turn it into numbers in a "
            "DataFrame, as pandas.get_dummies does, and pass that as labels=."
        )
    return numbers.astype(np.float32)


def as_the_metadata_says(found: Files, labelling: Labelling) -> Labelling:
    """A metadata table as the Hub has them gives the labels, or else the class folders do."""
    if not labelling.is_automatic:
        return labelling
    files = found.files
    tables = found.tables or list(filter(is_table, files.names))
    if found.repository is None:  # anybody may call a file metadata.csv
        tables = [name for name in tables if _labels_files(name, files, labelling)]
    if len(tables) > 1:
        labels = _labels_by_folder(tables, found, labelling)
        return replace(labelling, given=labels, key=None, target=None)
    if not tables:
        return replace(labelling, classes=labelling.classes or found.classes or None)
    (table,) = tables
    target, header = labelling.target, joining.header_of(table, files, labelling.encoding)
    if found.is_whole and found.fetched_for and found.repository:
        refuse_a_split_column(header, found.repository)
    if target is None and "label" in header:
        target = "label"
    return replace(
        labelling, given=table, target=target, drop=labelling.drop or table in found.shared
    )


def _labels_by_folder(tables: Sequence[str], found: Files, labelling: Labelling) -> dict[str, str]:
    """The label of each file, where each folder has a metadata table for its own files."""
    files, labels = found.files, dict[str, str]()
    target = "label" if labelling.target is None else labelling.target
    for table in tables:
        read, _ = reading.load(table, files, labelling.encoding)
        columns = dict(zip(read.header, read.columns, strict=True))
        path = os.path.relpath(table, files.location) if os.path.isabs(table) else table
        folder = posixpath.dirname(path.replace(os.sep, "/"))
        paths = [posixpath.join(folder, name) for name in columns.get("file_name", ())]
        is_plain = isinstance(target, str) and target in columns and not read.typed
        if not (paths and is_plain) or table in found.shared or labels.keys() & paths:
            where = found.repository or files.location
            raise LabelError(f"{where} has the tables {examples(tables)}. Pass labels= one.")
        labels.update(zip(paths, columns[str(target)], strict=True))
    return labels


def _labels_files(table: str, files: FileSet, labelling: Labelling) -> bool:
    with contextlib.suppress(LabelError):
        header = joining.header_of(table, files, labelling.encoding)
        return "file_name" in header and ("label" in header or labelling.target is not None)
    return False
