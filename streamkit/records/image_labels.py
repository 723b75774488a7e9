"""Which images are samples, and the label of each: by folder, function, values or table."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from streamkit.decode import dicom
from streamkit.decode.image import EXTENSIONS
from streamkit.errors import LabelError
from streamkit.records import layout
from streamkit.sources.fileset import FileSet
from streamkit.sources.folders import FolderReader
from streamkit.tables import joining
from streamkit.tables.catalog import Catalog, Classes, encode
from streamkit.tables.finding import TableSource
from streamkit.tables.joining import TargetColumns
from streamkit.util.names import Names

GivenLabels: TypeAlias = (
    "TableSource | Callable[[str], object] | Sequence[object] | np.ndarray | None"
)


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
    files: FileSet,
    labels: Any,
    *,
    key: str | None,
    target: TargetColumns,
    classes: Classes | None,
    drop: bool,
    encoding: str | None = None,
    listed: np.ndarray | None = None,
) -> tuple[np.ndarray, Catalog]:
    """The images' positions in `files`, and their catalog. `listed` are the user's choice."""
    by_folder = isinstance(labels, str) and labels == "auto"
    if not is_a_table(labels) and (key is not None or target is not None):
        raise LabelError("key= and target= name columns of a table. Pass it as labels=.")
    if by_folder and listed is None:
        return layout.by_folder(files, classes)
    find = layout.find_samples if callable(labels) else layout.find_images
    members = find(files) if listed is None else listed
    keys = files.names.take(members)
    if by_folder:
        return members, _by_their_folders(files, members, Catalog.unlabelled(keys), classes)
    if not is_a_table(labels):
        return members, as_given(keys, labels, classes)
    picked, catalog, doubt = joining.join(
        labels, files, keys, key=key, target=target, classes=classes, drop=drop, encoding=encoding
    )
    picked = members[picked]
    if doubt or (target is None and not catalog.columns):  # it is only a list of files
        with contextlib.suppress(LabelError):
            catalog = _by_their_folders(files, picked, catalog, classes)
    if doubt and (catalog.targets < 0).all():
        raise LabelError(doubt)
    if doubt:
        warnings.warn(f"{doubt} The labels are now those of the class folders.", stacklevel=3)
    return picked, catalog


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
    in_classes, by_folder = layout.by_folder(files, classes)
    label_of = np.full(len(files), -1)
    label_of[in_classes] = by_folder.targets
    strays = label_of[members] < 0
    if by_folder.classes and (by_folder.targets >= 0).any() and strays.any():
        raise LabelError(
            f"{catalog.keys.take(strays)[0]!r} is in no class folder of {files.location}. "
            "Leave it out, or pass labels=."
        )
    return dataclasses.replace(catalog, targets=label_of[members], classes=by_folder.classes)


def _is_a_series_of_values(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (
        hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0
    )


def _is_indexed_by_ids(series: Any) -> bool:
    return hasattr(series, "iloc") and (
        series.index.dtype.kind not in "iu" or series.index.name is not None
    )
