"""Which columns of a source of rows are its images, its keys and its labels."""

import re
from collections.abc import Iterable

import numpy as np

from streamkit.decode.array_images import is_image_shape
from streamkit.errors import LabelError, SourceError
from streamkit.rows.columns import Column, Kind, Rows, Values
from streamkit.tables.catalog import (
    UNLABELLED,
    Catalog,
    Classes,
    class_list,
    integer_labels,
    number_classes,
)
from streamkit.tables.joining import TargetColumns, spelling_of
from streamkit.tables.table import as_text
from streamkit.tables.targets import encode_columns, encode_sequences, kind_and_column
from streamkit.util.names import Names
from streamkit.util.split_names import split_in
from streamkit.util.text import examples

LIKE_A_MASK = "(?i)mask|seg|annot|label"
_LABEL = re.compile(r"(?<![a-z])(y|labels?|targets?|class(es)?|category)(?![a-z])", re.IGNORECASE)
_ID = re.compile(r"(?<![a-z])(id|idx|index|key|name|path|url|filename)(?![a-z])", re.IGNORECASE)


def named(rows: Rows, name: str) -> str:
    return spelling_of(rows.columns, name.removeprefix("/"), rows.location)


def image_column(rows: Rows, name: str | None) -> str:
    images = [name for name, column in rows.columns.items() if holds_images(column)]
    if name is None and len(images) > 1:
        raise SourceError(
            f"{rows.location} has images in {examples(images, 20)}. Pass one as image=."
        )
    if name is None and images:
        return images[0]
    if name is not None:
        column = rows.columns[name := named(rows, name)]
        if holds_images(column) or column.kind is Kind.BYTES:
            return name
    for column in rows.columns.values():
        if column.kind is Kind.OTHER:
            column.prepare()  # which says so if it is pickled
    raise SourceError(
        f"{rows.location} has no images{f' in {name!r}' if name else ''}. It has "
        f"{examples(described(rows), 20)}. Pass image= a column of encoded images, or an array "
        "with a height and a width after its rows. For other data, use sk.StreamDataset."
    )


def described(rows: Rows) -> list[str]:
    return [
        f"{name}: {len(column):,} {column.kind.value}"
        + f" of shape {column.shape}" * bool(column.shape)
        for name, column in rows.columns.items()
    ]


def keys_of(rows: Rows, main: Column, key: str | None) -> Names:
    """The column `key`, or else the names of the files if no two are alike, or row numbers."""
    if key is not None:
        return Names.of(map(as_text, beside(rows, main, key).values()))
    names = main.names()
    if names and names.lengths.all() and len(np.unique(names.hashes())) == len(names):
        return names
    return Names.of(map(str, range(len(main))))


def beside(rows: Rows, main: Column, name: str) -> Column:
    """The column `name`, which must have a cell for each of `main`'s."""
    column = rows.columns[named(rows, name)]
    if column is not main and (main.is_by_id or column.is_by_id):
        raise LabelError(
            f"{rows.location} has a dataset for each id, in an order that {name!r} need not "
            "follow. Pass a table or a dict by id instead."
        )
    if len(column) != len(main):
        raise LabelError(
            f"{name!r} in {rows.location} has {len(column):,} rows for {len(main):,} samples. "
            "Choose arrays that belong together."
        )
    column.prepare()
    return column


def usual_target(rows: Rows, image: str, key: str | None) -> str | None:
    """The only column that could be the labels. None if there is none, and an error if several."""
    main = rows.columns[image]
    near = {
        name: column
        for name, column in rows.columns.items()
        if name not in (image, key) and not main.is_by_id
        if not (column.kind.is_encoded or holds_images(column))
        if split_in(name) in (None, split_in(image)) or split_in(image) is None
    }
    others = {name: column for name, column in near.items() if len(column) == len(main)}
    if not others and (across := [name for name, one in near.items() if len(main) in one.shape]):
        raise LabelError(
            f"{across[0]!r} in {rows.location} has a column, and not a row, for each sample. If "
            "it holds the labels, pass its transpose as labels=. Otherwise pass target=False."
        )
    stated = [name for name, column in others.items() if column.class_names]
    by_name = [name for name in others if _LABEL.search(name)]
    candidates = stated or by_name or [name for name in others if not _ID.search(name)]
    if len(candidates) > 1:
        raise LabelError(
            f"Which column of {rows.location} holds the labels? Pass target= one of "
            f"{examples(candidates, 50)}, or target=False for no labels."
        )
    if candidates and not (stated or by_name) and _never_repeats(others[candidates[0]]):
        raise LabelError(
            f"Column {candidates[0]!r} of {rows.location} looks like ids or free text. Pass "
            f"target={candidates[0]!r} if it holds the labels, or target=False for none."
        )
    return next(iter(candidates), None)


def labelled(
    rows: Rows, main: Column, keys: Names, target: TargetColumns, classes: Classes | None
) -> Catalog:
    if target is None or target is False:
        return Catalog.unlabelled(keys, classes)
    if isinstance(target, Iterable) and not isinstance(target, str):
        columns = {name: _as_text(beside(rows, main, name).values()) for name in target}
        return Catalog(keys, *encode_columns(columns, "list", "", classes, rows.location))
    kind, name = kind_and_column(str(target), rows.columns)
    column = beside(rows, main, name)
    return Catalog(keys, *targets_of(column, kind, classes, name, rows.location))


def targets_of(
    column: Column, kind: str, classes: Classes | None, name: str, location: str
) -> tuple[np.ndarray, list[str]]:
    values, where = column.values(), f"Column {name!r} of {location}"
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "SU":
        values = _as_text(np.char.decode(values) if values.dtype.kind == "S" else values)
    if column.kind is Kind.OTHER and isinstance(values, np.ndarray):
        if column.class_names:
            return _tags(values, column.class_names, classes, where)
        if not all(isinstance(value, list | np.ndarray) for value in values):
            raise LabelError(f"{where} holds records or gaps, which are no labels. Choose another.")
        return encode_sequences(values, kind, classes, where)
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        values = _with_gaps_filled(values)
    if isinstance(values, Names) or kind:
        return _of_text(_as_text(values), name, kind, classes, location)
    if values.ndim > 1 or values.dtype.kind == "f":
        return values.astype(np.float32), class_list(classes) or []
    return _of_integers(values.astype(np.int64), column.class_names, classes, where)


def _of_integers(
    values: np.ndarray, names: list[str] | None, classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    known, given = values != UNLABELLED, class_list(classes)
    if not known.any():
        return values, given or names or []
    if names is None:
        values[known], found = integer_labels(values[known], given, where)
        return values, found
    if not 0 <= values[known].min() <= values.max() < len(names):
        raise LabelError(
            f"{where} has labels from {values.min()} to {values.max()}, but names "
            f"{len(names)} classes. Write the file again."
        )
    if given is not None:
        used, positions = np.unique(values[known], return_inverse=True)
        values[known] = number_classes([names[label] for label in used], given, where)[0][positions]
    return values, given or names


def _of_text(
    cells: Names, name: str, kind: str, classes: Classes | None, location: str
) -> tuple[np.ndarray, list[str]]:
    if kind == "tags" or (known := cells.lengths > 0).all():
        return encode_columns({name: cells}, kind, "", classes, location)
    if not known.any():
        return np.full(len(cells), UNLABELLED), class_list(classes) or []
    labels, found = encode_columns({name: cells.take(known)}, kind, "", classes, location)
    targets = np.full(len(cells), np.nan if labels.dtype.kind == "f" else UNLABELLED, labels.dtype)
    targets[known] = labels
    return targets, found


def _tags(
    cells: np.ndarray, names: list[str], classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    lists = [np.asarray([] if cell is None else cell, np.int64) for cell in cells]
    labels, found = _of_integers(np.concatenate(lists), names, classes, where)
    rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    targets = np.zeros((len(lists), len(found)), np.float32)
    targets[rows[labels >= 0], labels[labels >= 0]] = 1
    return targets, found


def _with_gaps_filled(values: np.ndarray) -> Values:
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, bool}:
        return np.array([UNLABELLED if value is None else value for value in values], np.int64)
    return values.astype(np.float64) if kinds <= {int, float} else _as_text(values)


def _as_text(values: Values) -> Names:
    return values if isinstance(values, Names) else Names.of(map(as_text, values.tolist()))


def holds_images(column: Column) -> bool:
    return column.kind is Kind.IMAGE or (column.kind is Kind.ARRAY and is_image_shape(column.shape))


def _never_repeats(column: Column) -> bool:
    values = column.values() if column.kind is Kind.SCALAR else None
    if values is None:
        return column.kind is Kind.OTHER
    is_measured = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    return not is_measured and len(values) >= 50 and len(set(values)) == len(values)
