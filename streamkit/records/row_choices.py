"""Which columns of a source of rows are its images, its keys and its labels."""

import os
from collections.abc import Iterable
from functools import partial

import numpy as np

from streamkit.decode.array_images import is_image_shape
from streamkit.errors import LabelError, SourceError
from streamkit.records.columns.arrays import ArrayColumn
from streamkit.records.columns.columns import Column, Kind, Rows
from streamkit.records.labels import guessing
from streamkit.records.labels.catalog import Catalog, Classes, Labelling, TargetColumns
from streamkit.records.labels.joining import spelling_of
from streamkit.records.labels.table import as_text
from streamkit.records.labels.targets import (
    depend_on_the_rows,
    encode_column,
    encode_columns,
    kind_and_column,
    text_of,
)
from streamkit.sources import locate
from streamkit.sources.fileset import FileSet
from streamkit.util.file_names import for_training, split_in
from streamkit.util.names import Names
from streamkit.util.text import examples


def named(rows: Rows, name: str) -> str:
    """The column's own spelling of `name`, which may be written as an HDF5 path."""
    name = name if name in rows.columns else name.removeprefix("/")
    return spelling_of(rows.columns, name, rows.location)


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
    lines = []
    for name, column in rows.columns.items():
        shape = f" of shape {column.shape}" if column.shape else ""
        lines.append(f"{name}: {len(column):,} {column.kind.value}{shape}")
    return lines


def main_column(rows: Rows, names: Iterable[str]) -> Column:
    """Of these columns, the one that says how many samples there are, and what they are called."""
    if not (columns := [rows.columns[named(rows, name)] for name in names]):
        raise SourceError(
            f"{rows.location} has no columns or arrays. Check that it is the right file."
        )
    return next((column for column in columns if column.kind.is_encoded), columns[0])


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


def usual_target(rows: Rows, image: str, labelling: Labelling) -> str | None:
    """The only column that could be the labels. None if there is none, and an error if several."""
    main = rows.columns[image]
    taken = [image, labelling.key, *(named(rows, name) for name in labelling.features)]
    near = {
        name: column
        for name, column in rows.columns.items()
        if name not in taken and not main.is_by_id
        if not (column.kind.is_encoded or holds_images(column)) or _has_label_text(name, column)
        if split_in(name) in (None, split_in(image)) or split_in(image) is None
    }
    others = {name: column for name, column in near.items() if len(column) == len(main)}
    if not others and (across := [name for name, one in near.items() if len(main) in one.shape]):
        raise LabelError(
            f"{across[0]!r} in {rows.location} has a column, and not a row, for each sample. If "
            "it holds the labels, pass its transpose as labels=. Otherwise pass target=False."
        )
    stated = [name for name, column in others.items() if column.class_names]
    by_name = list(filter(guessing.is_called_labels, others))
    candidates = stated or by_name or [name for name in others if not guessing.is_called_ids(name)]
    # Ids that repeat, as "breed_id" does, may be labels.
    candidates = candidates or [name for name, one in others.items() if _repeats(name, one)]
    if len(candidates) > 1:
        raise LabelError(
            f"Which column of {rows.location} holds the labels? Pass target= one of "
            f"{examples(candidates, 50)}, or target=False for no labels."
        )
    if candidates and not (stated or by_name):
        name, column = candidates[0], others[candidates[0]]
        if column.kind is Kind.OTHER:
            raise LabelError(
                f"Column {name!r} of {rows.location} has {column.kind.value}. Pass "
                f"target={name!r} if they are labels, or target=False for none."
            )
        if column.kind is Kind.SCALAR and (
            doubt := guessing.doubt_about(name, text_of(column.values()), rows.location)
        ):
            raise LabelError(doubt)
    return next(iter(candidates), None)


def labelled(
    rows: Rows, main: Column, keys: Names, target: TargetColumns, classes: Classes | None
) -> Catalog:
    if target is None or target is False:
        return Catalog.unlabelled(keys, classes)
    if isinstance(target, Iterable) and not isinstance(target, str):
        columns = {name: beside(rows, main, name).values() for name in target}
        return Catalog(keys, *encode_columns(columns, classes, rows.location))
    kind, name = kind_and_column(str(target), rows.columns)
    name = named(rows, name)
    column = beside(rows, main, name)
    encode = partial(encode_column, kind=kind, location=rows.location, stated=column.class_names)
    labels = encode(column.values(), name, classes=classes)
    training = for_training(name)  # y_train, for y_test
    if (
        classes is None
        and training != name
        and training in rows.columns
        and depend_on_the_rows(*labels)
    ):
        classes = encode(rows.columns[training].values(), training, classes=None)[1]
        labels = encode(column.values(), name, classes=classes)
    catalog = Catalog(keys, *labels)
    are_both_live = main.may_be_edited and column.may_be_edited
    if are_both_live and isinstance(column, ArrayColumn) and not column.dtype.hasobject:
        catalog.origin = (live := column.rows(0, len(column))), live.copy()
    return catalog


def only_array(labels: Rows) -> str:
    """The name of the array in a file that was given as ``labels=``."""
    if len(labels.columns) != 1:
        raise LabelError(
            f"Which array of {labels.location} holds the labels? Pass target= one of "
            f"{examples(list(labels.columns), 50)}."
        )
    return next(iter(labels.columns))


def holds_images(column: Column) -> bool:
    return column.kind is Kind.IMAGE or (column.kind is Kind.ARRAY and is_image_shape(column.shape))


def _has_label_text(name: str, column: Column) -> bool:
    """Whether its bytes are the names of classes. Some writers store all text as bytes."""
    if column.kind is not Kind.BYTES or not guessing.is_called_labels(name) or not len(column):
        return False
    return as_text(column.cell(0)).isprintable()


def _repeats(name: str, column: Column) -> bool:
    if column.kind is not Kind.SCALAR:
        return False
    return not guessing.cannot_be_classes(name, text_of(column.values()))


def files_near(rows: Rows) -> FileSet:
    """Where a table that is given by its name is looked for."""
    folder = os.path.dirname(rows.storages[0].address) if rows.storages else ""
    return locate.some_files_of(folder if os.path.isdir(folder) else ".", [])
