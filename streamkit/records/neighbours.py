"""One number for a class in all splits: those beside a dataset on disk, and those just opened."""

import collections
import contextlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamkit.downloads.hub.repository import Repository
from streamkit.errors import LabelError, SourceError
from streamkit.records import image_labels, row_choices
from streamkit.records.columns.columns import Rows
from streamkit.records.columns.opening import ARRAY_FILES, Files, open_source, rows_among
from streamkit.records.labels import reading
from streamkit.records.labels.catalog import (
    Catalog,
    Labelling,
    are_only_numbers,
    require_the_same_numbers,
)
from streamkit.records.records import Records
from streamkit.sources import surroundings
from streamkit.sources.fileset import FileSet
from streamkit.sources.patterns import is_url
from streamkit.sources.surroundings import is_cut_off_from_training, training_paths
from streamkit.util.file_names import find_split, split_in
from streamkit.util.names import Names
from streamkit.util.patching import without_warnings
from streamkit.util.text import examples

# Makes the records of one split's files or rows.
Maker = Callable[[Files | Rows, Labelling], Records[Any]]


@dataclass(frozen=True)
class SplitOpener:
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
                without_warnings(self._require_agreement, records, opener, labelling)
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
            # A split's warnings are given when it is opened itself.
            classes = without_warnings(
                self._training_classes, found, split, labelling, records.catalog
            )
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
        if (
            isinstance(found, Files)
            and image_labels.as_the_metadata_says(found, labelling).is_automatic
        ):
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
    near = found.files if isinstance(found, Files) else row_choices.files_near(found)
    _, where = reading.load(labelling.given, near, labelling.encoding)
    return reading.of_training(where, labelling.encoding) is not None


class _Opened(NamedTuple):
    """A dataset and the `classes` that it uses. It has none once another has replaced it."""

    location: str
    catalog: weakref.ref[Catalog]
    classes: set[str]
    labels_were_given: bool

    def may_go_with(self, other: "_Opened") -> bool:
        """Whether they lie in one folder or side by side, and share most of their classes."""
        here, there = ({one.location, os.path.dirname(one.location)} for one in (self, other))
        fewest = min(len(self.classes), len(other.classes))
        return bool(here & there) and 2 * len(self.classes & other.classes) > fewest

    def repeats(self, other: "_Opened") -> bool:
        """Whether they share a sample, or in two places, whether one is a copy of the other."""
        own, theirs = self.catalog(), other.catalog()
        assert own is not None and theirs is not None
        if self.location != other.location:
            return self.classes == other.classes and own.keys == theirs.keys
        return bool(np.isin(own.keys.hashes(), theirs.keys.hashes()).any())


_latest = collections.deque[_Opened](maxlen=8)


def require_agreement_with_the_latest(records: Records[Any], labelling: Labelling) -> None:
    """Raise if one that may be another split of the same data gives a class another number.

    Nothing on disk links two DataFrames or lists of labels, so only here are they seen together.
    """
    if not records.is_lasting:  # arrays in memory lie beside nothing
        return
    location, catalog = records.name, records.catalog
    location = location if is_url(location) else os.path.realpath(os.path.expanduser(location))
    new = _Opened(location, weakref.ref(catalog), _used_by(catalog), not labelling.is_automatic)
    is_in_the_users_order = labelling.classes is not None or labelling.has_several_targets
    is_repeating = False
    for one in filter(new.may_go_with, list(_latest)):
        if (theirs := one.catalog()) is None:
            continue
        # A cell that is run again, or the next fold, replaces that dataset and those after it.
        is_repeating = is_repeating or new.repeats(one)
        if is_repeating:
            one.classes.clear()
        elif not is_in_the_users_order and (new.labels_were_given or one.labels_were_given):
            there = f"the dataset just opened from {one.location}"
            require_the_same_numbers(catalog.classes, location, theirs.classes, there)
    _latest.append(new)


def _used_by(catalog: Catalog) -> set[str]:
    """The classes that some sample has. Of tags and other vectors, all."""
    if catalog.targets.ndim > 1 or catalog.targets.dtype.kind != "i":
        return set(catalog.classes)
    labels = set(np.unique(catalog.targets).tolist())
    return {name for label, name in enumerate(catalog.classes) if label in labels}
