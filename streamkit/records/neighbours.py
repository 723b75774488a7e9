"""Comparing a new dataset's classes with those of the datasets that were opened just before it.

Nothing on disk links two DataFrames or lists of labels, so this is where they can be seen together.
"""

import collections
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from streamkit.records.labels.catalog import Catalog, Labelling, require_the_same_numbers
from streamkit.records.records import Records
from streamkit.sources.patterns import is_url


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
    """Raise if one that may be another split of the same data gives a class another number."""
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
