"""From the arguments of a dataset to its records, whatever kind of source it has."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamkit.decode.image import EXTENSIONS, ImageOptions
from streamkit.downloads.hub.layout import ROW_FILES, is_table
from streamkit.errors import LabelError, SourceError
from streamkit.records import image_labels, row_choices
from streamkit.records.fields import Field
from streamkit.records.images import ImageRecords
from streamkit.records.joined import JoinedRecords
from streamkit.records.layout import classes_across, with_extension
from streamkit.records.matching import Matched
from streamkit.records.records import Records
from streamkit.records.row_records import RowFields, RowImages, main_column
from streamkit.records.split_folders import find_split, warn_of_own_numbers
from streamkit.rows import arrays
from streamkit.rows.columns import Column, Rows
from streamkit.rows.opening import Files, open_source, refuse_a_split_column, rows_among
from streamkit.sources import locate
from streamkit.sources.fileset import FileSet
from streamkit.tables import joining
from streamkit.tables.catalog import Classes
from streamkit.tables.joining import TargetColumns
from streamkit.util.names import Names
from streamkit.util.text import examples

# A folder of Parquet files may have this many pictures, for its README.
_ILLUSTRATIONS = 5


@dataclass(frozen=True)
class Labelling:
    """How the samples get their labels. `given` is ``labels=`` or ``table=``."""

    given: Any
    key: str | None
    target: TargetColumns
    classes: Classes | None
    drop: bool
    encoding: str | None

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.given, str) and self.given == "auto"

    def join(self, near: FileSet, keys: Names, infer_target: bool) -> joining.Joined:
        return joining.join(
            self.given,
            near,
            keys,
            key=self.key,
            target=self.target,
            classes=self.classes,
            infer_target=infer_target,
            drop=self.drop,
            encoding=self.encoding,
        )


def image_records(
    source: Any,
    split: str | None,
    config: str | None,
    image: str | None,
    labelling: Labelling,
    options: ImageOptions,
) -> Records[Any]:
    if not arrays.is_array(source) and (listed := image_labels.listed_images(source)):
        if split is not None:
            raise ValueError("split= picks a folder, so it is not for a list of images.")
        return _image_files(listed[0], labelling, options, listed[1])
    found = open_source(source, split, config)
    if isinstance(found, Files) and may_hold_rows(found.files):
        found = rows_among(found.files, found.split, config) or found
    if isinstance(found, Rows):
        records = _row_images(found, row_choices.image_column(found, image), labelling, options)
        return _checked(records, split, labelling, found)
    if image is not None:
        raise SourceError(f"image= names a column, and {found.files.location} has none. Omit it.")
    files, read_alone = found.files, found.fetched_for
    if found.split is not None:
        folder, splits = find_split(files, found.split)
        if labelling.classes is None and labelling.is_automatic:
            labelling = replace(labelling, classes=classes_across(files, folder, splits))
        elif not labelling.is_automatic:
            read_alone = found.split
        files = files.under(folder)
    labelling = _as_the_repository_says(found, files, labelling)
    return _checked(_image_files(files, labelling, options), read_alone, labelling)


def field_records(
    source: Any,
    split: str | None,
    config: str | None,
    fields: Mapping[str, Field] | None,
    labelling: Labelling,
    label_of: Callable[[str], object] | None,
    *,
    grouped: bool,
    exif: bool,
    same_size: bool,
) -> Records[Any]:
    found = open_source(source, split, config)
    has_patterns = any("{key}" in field.pattern for field in (fields or {}).values())
    if isinstance(found, Files) and not has_patterns:
        found = rows_among(found.files, found.split, config) or found
    if isinstance(found, Rows):
        if grouped:
            raise ValueError("group_rows= is for files that a table lists, and not for columns.")
        records = _row_fields(found, fields, labelling, label_of, exif, same_size)
        return _checked(records, split, labelling, found)
    files = found.files
    if fields is None:
        raise SourceError(
            f"{files.location} holds no Parquet or Arrow files, but {examples(files.names, 3)}. "
            'Pass fields= a pattern for each file of a sample, as in {"image": "{key}.jpg"}.'
        )
    if labelling.given is None and (labelling.key is not None or labelling.target is not None):
        raise LabelError("key= and target= name columns of a table. Pass table= as well.")
    if found.split is not None:
        files = files.under(find_split(files, found.split)[0])
    matched = Matched.find(files, fields, labelling.classes)
    if labelling.given is not None:
        matched.join(
            labelling.given,
            files,
            key=labelling.key,
            target=labelling.target,
            classes=labelling.classes,
            drop=labelling.drop,
            grouped=grouped,
            encoding=labelling.encoding,
        )
    if label_of is not None:
        matched.label(label_of, labelling.classes)
    joined = JoinedRecords(files.location, fields, matched, exif, same_size)
    return _checked(joined, found.split or found.fetched_for, labelling)


def may_hold_rows(files: FileSet, extensions: tuple[str, ...] = ROW_FILES) -> bool:
    """Whether it has files of rows, and no images to speak of."""
    if not any(extension.encode() in files.names.blob for extension in extensions):
        return False
    pictures = len(with_extension(files, EXTENSIONS))
    return pictures == 0 or (pictures <= _ILLUSTRATIONS and files.find("README.md") >= 0)


def _checked(
    records: Records[Any], split: str | None, labelling: Labelling, rows: Rows | None = None
) -> Records[Any]:
    stated = [column.class_names for column in rows.columns.values()] if rows else []
    if labelling.classes is None and list(records.catalog.classes) not in stated:
        warn_of_own_numbers(records.name, split, records.catalog.classes)
    return records


def _image_files(
    files: FileSet, labelling: Labelling, options: ImageOptions, listed: np.ndarray | None = None
) -> ImageRecords:
    members, catalog = image_labels.label_images(
        files,
        labelling.given,
        key=labelling.key,
        target=labelling.target,
        classes=labelling.classes,
        drop=labelling.drop,
        encoding=labelling.encoding,
        listed=listed,
    )
    return ImageRecords(files, members, catalog, options)


def _as_the_repository_says(found: Files, files: FileSet, labelling: Labelling) -> Labelling:
    """Its metadata table gives the labels, or else its class folders do."""
    if not labelling.is_automatic or found.repository is None:
        return labelling
    tables = found.tables or list(filter(is_table, files.names))
    if len(tables) > 1:
        raise LabelError(f"{found.repository} has the tables {examples(tables)}. Pass labels= one.")
    if not tables:
        return replace(labelling, classes=labelling.classes or found.classes or None)
    (table,) = tables
    target, header = labelling.target, joining.header_of(table, files, labelling.encoding)
    if found.is_whole and found.fetched_for is not None:
        refuse_a_split_column(header, found.repository)
    if target is None and "label" in header:
        target = "label"
    return replace(
        labelling, given=table, target=target, drop=labelling.drop or table in found.shared
    )


def _row_images(rows: Rows, image: str, labelling: Labelling, options: ImageOptions) -> RowImages:
    main, given, picked = rows.columns[image], labelling.given, None
    is_in_a_file = isinstance(given, str | os.PathLike) and os.fspath(given).endswith(".npy")
    has_table = image_labels.is_a_table(given) and not is_in_a_file
    keys = _keys(rows, main, labelling, has_table)
    if labelling.is_automatic:
        target = labelling.target
        target = row_choices.usual_target(rows, image, labelling.key) if target is None else target
        catalog = row_choices.labelled(rows, main, keys, target, labelling.classes)
    elif has_table:
        picked, catalog, doubt = labelling.join(_near(rows), keys, infer_target=True)
        if doubt:
            raise LabelError(doubt)
    elif labelling.target is not None:
        raise LabelError("target= names a column, so it does not go with these labels=.")
    elif is_in_a_file or arrays.is_array(given):
        labels = open_source(given, None, None)
        assert isinstance(labels, Rows)
        catalog = row_choices.labelled(labels, main, keys, "data", labelling.classes)
    else:
        catalog = image_labels.as_given(keys, given, labelling.classes)
    return RowImages(rows, image, catalog, picked, options)


def _row_fields(
    rows: Rows,
    fields: Mapping[str, Field] | None,
    labelling: Labelling,
    label_of: Callable[[str], object] | None,
    exif: bool,
    same_size: bool,
) -> RowFields:
    fields = fields or {name: Field(name) for name in rows.columns}
    main, target, picked = main_column(rows, fields), labelling.target, None
    keys = _keys(rows, main, labelling, has_table=labelling.given is not None)
    if labelling.given is not None:
        picked, catalog, _ = labelling.join(_near(rows), keys, infer_target=False)
    else:
        stated = [name for name, column in rows.columns.items() if column.class_names]
        usual = stated[0] if len(stated) == 1 and target is None and not label_of else target
        # The cell keeps the file's number, so the sample needs "target" for the new one.
        target = target if labelling.classes is None else usual
        catalog = row_choices.labelled(rows, main, keys, usual, labelling.classes)
    if label_of is not None:
        catalog = catalog.labelled_by(label_of, labelling.classes)
    labelled = label_of is not None or not (target is None or target is False)
    return RowFields(
        rows, fields, catalog, picked, labelled=labelled, exif=exif, same_size=same_size
    )


def _keys(rows: Rows, main: Column, labelling: Labelling, has_table: bool) -> Names:
    """With a table, `key` is that table's column, and the source's too if it has such a one."""
    is_ours = not has_table or (labelling.key in rows.columns and not main.is_by_id)
    return row_choices.keys_of(rows, main, labelling.key if is_ours else None)


def _near(rows: Rows) -> FileSet:
    """Where a table that is given by its name is looked for."""
    folder = os.path.dirname(rows.storages[0].address) if rows.storages else ""
    return locate.some_files_of(folder if os.path.isdir(folder) else ".", [])
