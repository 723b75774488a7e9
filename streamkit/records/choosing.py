"""From the arguments of a dataset to its records, whatever kind of source it has."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamkit.decode.image import EXTENSIONS, ImageOptions
from streamkit.downloads.hub.layout import ROW_FILES
from streamkit.errors import LabelError, SourceError
from streamkit.records import image_labels, layout, row_choices
from streamkit.records.columns import arrays
from streamkit.records.columns.columns import Column, Rows
from streamkit.records.columns.opening import ARRAY_FILES, Files, open_source
from streamkit.records.field_records import FieldRecords
from streamkit.records.fields import Field
from streamkit.records.images import ImageRecords
from streamkit.records.labels import joining
from streamkit.records.labels.catalog import Labelling, class_list
from streamkit.records.matching import Matched, match_files
from streamkit.records.neighbours import SplitOpener
from streamkit.records.records import Records
from streamkit.records.stored import InColumn, InFiles
from streamkit.sources.fileset import FileSet
from streamkit.util.file_names import ALL, for_training
from streamkit.util.names import Names
from streamkit.util.text import examples

# A folder of Parquet files may have this many pictures, for its README.
_ILLUSTRATIONS = 5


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
        files, members = listed
        members, catalog = image_labels.label_images(files, labelling, members)
        return ImageRecords(InFiles(files, members), catalog, options)

    def make(found: Files | Rows, labelling: Labelling) -> Records[Any]:
        if isinstance(found, Rows):
            return _row_images(found, row_choices.image_column(found, image), labelling, options)
        files = found.files
        if image is not None:
            raise SourceError(f"image= names a column, and {files.location} has none. Omit it.")
        labelling = image_labels.as_the_metadata_says(found, labelling)
        members, catalog = image_labels.label_images(files, labelling)
        if split != ALL:
            layout.refuse_several_splits(files, members, catalog.classes)
        return ImageRecords(InFiles(files, members), catalog, options)

    return SplitOpener(source, config, may_hold_rows, make).records(split, labelling)


def field_records(
    source: Any,
    split: str | None,
    config: str | None,
    fields: Mapping[str, Field] | None,
    labelling: Labelling,
    label_of: Callable[[str], object] | None,
    *,
    grouped: bool | str,
    exif: bool | None,
    same_size: bool,
) -> Records[Any]:
    has_patterns = any("{key}" in field.pattern for field in (fields or {}).values())

    def make(
        fields: Mapping[str, Field] | None, found: Files | Rows, labelling: Labelling
    ) -> Records[Any]:
        if isinstance(found, Rows):
            if grouped:
                raise ValueError("group_rows= is for files that a table lists, not for columns.")
            location, fields = found.location, fields or {n: Field(n) for n in found.columns}
            matched = _match_columns(found, fields, labelling, is_by_function=bool(label_of))
        else:
            location = found.files.location
            if fields is None:
                raise SourceError(
                    f"{location} holds no Parquet or Arrow files, but "
                    f"{examples(found.files.names, 3)}. Pass fields= a pattern for each file of a "
                    'sample, as in {"image": "{key}.jpg"}.'
                )
            if labelling.given is None and not (labelling.key is None and labelling.target is None):
                raise LabelError("key= and target= name columns of a table. Pass table= as well.")
            matched = match_files(found.files, fields, labelling, grouped)
        for one in matched.stored.values():
            if isinstance(one, InFiles) and split != ALL:
                given = class_list(labelling.classes) or []
                layout.refuse_several_splits(one.files, one.present(), given)
        if label_of is not None:
            catalog = matched.catalog.labelled_by(label_of, labelling.classes)
            matched = replace(matched, catalog=catalog, labelled=True)
        return FieldRecords(location, fields, matched, exif, same_size)

    opener = SplitOpener(source, config, lambda _: not has_patterns, partial(make, fields))
    theirs = {n: replace(f, pattern=for_training(f.pattern)) for n, f in (fields or {}).items()}
    if has_patterns and theirs != fields:
        opener = replace(opener, make_training=partial(make, theirs))
    return opener.records(split, labelling)


def may_hold_rows(files: FileSet, extensions: tuple[str, ...] = ROW_FILES) -> bool:
    """Whether it has files of rows, and no images to speak of."""
    if not any(extension.encode() in files.names.blob for extension in extensions):
        return False
    pictures = len(layout.with_extension(files, EXTENSIONS))
    return pictures == 0 or (pictures <= _ILLUSTRATIONS and files.find("README.md") >= 0)


def _row_images(
    rows: Rows, image: str, labelling: Labelling, options: ImageOptions
) -> ImageRecords:
    main, given = rows.columns[image], labelling.given
    picked = np.arange(len(main))
    is_in_a_file = isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(
        ARRAY_FILES
    )
    has_table = image_labels.is_a_table(given) and not is_in_a_file
    keys = _keys(rows, main, labelling, has_table)
    if labelling.is_automatic:
        target = labelling.target
        target = row_choices.usual_target(rows, image, labelling) if target is None else target
        catalog = row_choices.labelled(rows, main, keys, target, labelling.classes)
    elif has_table:
        picked, catalog, doubt = joining.join(
            labelling, row_choices.files_near(rows), keys, infer_target=True
        )
        if doubt:
            raise LabelError(doubt)
    elif labelling.target is not None and not is_in_a_file:
        raise LabelError("target= names a column, so it does not go with these labels=.")
    elif is_in_a_file or arrays.is_array(given):
        labels = open_source(given, None, None)
        assert isinstance(labels, Rows)
        target = row_choices.only_array(labels) if labelling.target is None else labelling.target
        catalog = row_choices.labelled(labels, main, keys, target, labelling.classes)
    else:
        catalog = image_labels.as_given(keys, given, labelling.classes)
    return ImageRecords.of_column(rows, image, picked, catalog, options)


def _match_columns(
    rows: Rows, fields: Mapping[str, Field], labelling: Labelling, is_by_function: bool
) -> Matched:
    """The samples that these columns hold. With `is_by_function`, none gives the labels."""
    main = row_choices.main_column(rows, [field.pattern for field in fields.values()])
    target, picked = labelling.target, np.arange(len(main))
    keys = _keys(rows, main, labelling, has_table=labelling.given is not None)
    if labelling.given is not None:
        picked, catalog, _ = joining.join(
            labelling, row_choices.files_near(rows), keys, infer_target=False
        )
    else:
        stated = [name for name, column in rows.columns.items() if column.class_names]
        is_stated = len(stated) == 1 and target is None and not is_by_function
        usual = stated[0] if is_stated else target
        # The cell keeps the file's number, so the sample needs "target" for the new one.
        target = target if labelling.classes is None else usual
        catalog = row_choices.labelled(rows, main, keys, usual, labelling.classes)
    stored = {name: InColumn(rows, main, field.pattern, picked) for name, field in fields.items()}
    return Matched(stored, catalog, labelled=not (target is None or target is False))


def _keys(rows: Rows, main: Column, labelling: Labelling, has_table: bool) -> Names:
    """With a table, `key` is that table's column, and the source's too if it has such a one."""
    is_ours = not has_table or (labelling.key in rows.columns and not main.is_by_id)
    return row_choices.keys_of(rows, main, labelling.key if is_ours else None)
