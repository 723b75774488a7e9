"""From the arguments of a dataset to its records, whatever kind of source it has."""

import contextlib
import os
import posixpath
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streamkit.decode.image import EXTENSIONS, ImageOptions
from streamkit.downloads.hub.layout import ROW_FILES, is_table
from streamkit.downloads.hub.repository import Repository
from streamkit.errors import LabelError, SourceError
from streamkit.records import image_labels, layout, row_choices
from streamkit.records.columns import arrays
from streamkit.records.columns.columns import Column, Rows
from streamkit.records.columns.opening import (
    ARRAY_FILES,
    Files,
    open_source,
    refuse_a_split_column,
    rows_among,
)
from streamkit.records.field_records import FieldRecords
from streamkit.records.fields import Field
from streamkit.records.images import ImageRecords
from streamkit.records.labels import joining, reading
from streamkit.records.labels.catalog import (
    Catalog,
    Labelling,
    are_only_numbers,
    class_list,
    require_the_same_numbers,
)
from streamkit.records.matching import Matched, match_files
from streamkit.records.records import Records
from streamkit.records.stored import InColumn, InFiles
from streamkit.sources import locate, surroundings
from streamkit.sources.fileset import FileSet
from streamkit.sources.surroundings import is_cut_off_from_training, training_paths
from streamkit.util.file_names import ALL, find_split, for_training, split_in
from streamkit.util.names import Names
from streamkit.util.text import examples

# A folder of Parquet files may have this many pictures, for its README.
_ILLUSTRATIONS = 5


# Makes the records of one split's files or rows.
Maker = Callable[[Files | Rows, Labelling], Records[Any]]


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
        labelling = _as_the_metadata_says(found, labelling)
        members, catalog = image_labels.label_images(files, labelling)
        if split != ALL:
            layout.refuse_several_splits(files, members, catalog.classes)
        return ImageRecords(InFiles(files, members), catalog, options)

    return _Opener(source, config, may_hold_rows, make).records(split, labelling)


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

    opener = _Opener(source, config, lambda _: not has_patterns, partial(make, fields))
    theirs = {n: replace(f, pattern=for_training(f.pattern)) for n, f in (fields or {}).items()}
    if has_patterns and theirs != fields:
        opener = replace(opener, make_training=partial(make, theirs))
    return opener.records(split, labelling)


@dataclass(frozen=True)
class _Opener:
    """Opens one split of a source, with its classes numbered as those of the training split.

    Attributes:
        make_training: Makes that split of the same files, where patterns pick another one.
    """

    source: Any
    config: str | None
    may_hold_rows: Callable[[FileSet], bool]
    make: Maker
    make_training: Maker | None = None

    def records(self, split: str | None, labelling: Labelling) -> Records[Any]:
        found = self._open(self.source, split)
        records = self._numbered(found, split, labelling)
        own = records.catalog.classes
        are_folders = isinstance(found, Files) and labelling.is_automatic
        is_by_name = are_folders or _is_numbered_by_name(records.catalog, labelling)
        if own and is_by_name and labelling.classes is None and not Repository.at(self.source):
            for opener in self._possible_splits(found, split):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._require_agreement(records, opener, labelling)
        return records

    def _possible_splits(
        self, found: Files | Rows, split: str | None
    ) -> list[Callable[[], Files | Rows]]:
        """A way to open each split that lies beside `found` under a name unlike its own."""
        if isinstance(found, Files):
            splits = surroundings.possible_splits(found.files)
            return [partial(_beside, found, paths) for paths in splits]
        own = [storage.location for storage in found.storages] if split is None else []
        return [partial(self._open, paths, None) for paths in surroundings.possibly_with(own)]

    def _require_agreement(
        self, own: Records[Any], open_other: Callable[[], Files | Rows], labelling: Labelling
    ) -> None:
        other = None
        try:
            theirs = self._numbered(other := open_other(), None, labelling)
        except Exception as error:  # the user's function may raise anything for another dataset
            names = other.files.names if isinstance(other, Files) else Names.of([])
            folders = {part for name in names for part in name.split("/")[:-1]}
            if labelling.is_automatic and folders.intersection(own.catalog.classes):
                raise LabelError(
                    f"{own.name} shares classes with a split beside it, whose numbers are unclear. "
                    f"Pass classes= to both. {error}"
                ) from None
        else:
            require_the_same_numbers(
                own.catalog.classes, own.name, theirs.catalog.classes, theirs.name
            )

    def _numbered(
        self, found: Files | Rows, split: str | None, labelling: Labelling
    ) -> Records[Any]:
        records = self.make(found, labelling)
        own = records.catalog.classes
        if labelling.classes is not None or not _is_numbered_by_name(records.catalog, labelling):
            return records
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they are given when that split itself is opened
                classes = self._training_classes(found, split, labelling, records.catalog)
        except Exception as error:  # the user's function may raise anything for another split
            raise LabelError(
                f"The classes of {records.name}, {examples(own)}, must be numbered as in the "
                f"training split, whose classes are not known: {error}\nPass classes= to every "
                "split, as in classes=train.classes."
            ) from None
        if unknown := sorted(set(own) - set(classes)):
            raise LabelError(
                f"{records.name} has classes that the training split lacks: {examples(unknown)}. "
                "Pass classes= the same list of them all to every split."
            )
        return records if own == classes else self.make(found, replace(labelling, classes=classes))

    def _open(self, source: Any, split: str | None) -> Files | Rows:
        found = open_source(source, split, self.config)
        if isinstance(found, Files) and self.may_hold_rows(found.files):
            found = rows_among(found.files, found.split, self.config) or found
        if isinstance(found, Rows) or found.split is None:
            return found
        folder = find_split(found.files.names, found.split, found.files.location)
        return replace(found, files=found.files.under(folder))

    def _training_classes(
        self, found: Files | Rows, split: str | None, labelling: Labelling, own: Catalog
    ) -> list[str]:
        """The training split's classes, or those of `own` if no other split decides them."""
        is_training = split is not None and split_in(split) == "train"
        if isinstance(found, Files):
            is_far = found.lacks_training and not training_paths(found.files)
        elif split is None:
            is_far = is_cut_off_from_training(found.location)
        else:
            is_far = not is_training and Repository.at(self.source) is not None
        if is_far:
            stated = [found.classes] if isinstance(found, Files) else _stated_classes(found)
            if own.classes in stated:
                return own.classes
            raise LabelError("that split is not downloaded for the sake of its labels.")
        if isinstance(found, Files) and _as_the_metadata_says(found, labelling).is_automatic:
            if image_labels.are_loose_in_training(found.files, own.classes):
                raise LabelError("its images are not in class folders.")
            return own.classes  # class folders are numbered over all splits already
        training = None if is_training else self._training_split(found, split)
        if training is None or _has_tables_beside(labelling, found):
            return own.classes
        make = self.make_training or self.make
        given, theirs = labelling.given, make(training, labelling).catalog
        is_a_rule = given is None or labelling.is_automatic or callable(given)
        lists_both = image_labels.is_a_table(given) and set(own.keys).isdisjoint(theirs.keys)
        if not (is_a_rule or lists_both):  # they fit the other split's files only by accident
            raise LabelError("the labels that were given are those of one split.")
        return theirs.classes

    def _training_split(self, found: Files | Rows, split: str | None) -> Files | Rows | None:
        """The training split beside `found`. None if there is none, or that is one itself."""
        if isinstance(found, Rows) and split is not None:
            with contextlib.suppress(SourceError):  # there is no such split
                return self._open(self.source, "train")
            return None
        if isinstance(found, Rows):
            is_a_file = found.storages and not Repository.at(self.source)
            paths = surroundings.in_training(found.storages[0].location) if is_a_file else []
            return self._open(paths, None) if paths else None
        if paths := training_paths(found.files):
            return _beside(found, paths)
        has_both = self.make_training and b"train" in found.files.names.blob.lower()
        return found if has_both else None


def _beside(found: Files, paths: list[str]) -> Files:
    return replace(found, files=surroundings.all_files_at(found.files, paths))


def _is_numbered_by_name(catalog: Catalog, labelling: Labelling) -> bool:
    """Whether another set of class names would give the classes other numbers."""
    are_numbers = are_only_numbers(catalog.classes)
    are_truths = [name.lower() for name in catalog.classes] == ["false", "true"]
    return not (are_numbers or labelling.has_several_targets or are_truths)


def _stated_classes(rows: Rows) -> list[list[str] | None]:
    return [column.class_names for column in rows.columns.values()]


def _has_tables_beside(labelling: Labelling, found: Files | Rows) -> bool:
    """Whether the training split has a table like this one's, by which the join numbered it."""
    if labelling.is_automatic or not isinstance(labelling.given, str | os.PathLike):
        return False
    if os.fspath(labelling.given).lower().endswith(ARRAY_FILES):
        return False
    near = found.files if isinstance(found, Files) else _near(found)
    _, where = reading.load(labelling.given, near, labelling.encoding)
    return reading.of_training(where, labelling.encoding) is not None


def may_hold_rows(files: FileSet, extensions: tuple[str, ...] = ROW_FILES) -> bool:
    """Whether it has files of rows, and no images to speak of."""
    if not any(extension.encode() in files.names.blob for extension in extensions):
        return False
    pictures = len(layout.with_extension(files, EXTENSIONS))
    return pictures == 0 or (pictures <= _ILLUSTRATIONS and files.find("README.md") >= 0)


def _as_the_metadata_says(found: Files, labelling: Labelling) -> Labelling:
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
        picked, catalog, doubt = joining.join(labelling, _near(rows), keys, infer_target=True)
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
        picked, catalog, _ = joining.join(labelling, _near(rows), keys, infer_target=False)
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


def _near(rows: Rows) -> FileSet:
    """Where a table that is given by its name is looked for."""
    folder = os.path.dirname(rows.storages[0].address) if rows.storages else ""
    return locate.some_files_of(folder if os.path.isdir(folder) else ".", [])
