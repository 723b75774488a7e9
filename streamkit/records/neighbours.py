"""Comparing a new dataset's classes with those of the datasets that were opened just before it.

Nothing on disk links two DataFrames or lists of labels, so this is where they can be seen together.
"""

import collections
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from streamkit.records.labels.catalog import (
    Catalog,
    Labelling,
    are_only_numbers,
    require_the_same_numbers,
)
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


_latest = collections.deque[_Opened](maxlen=8)


def require_agreement_with_the_latest(records: Records[Any], labelling: Labelling) -> None:
    """Raise if one that may be another split of the same data gives a class another number."""
    if not records.is_lasting:  # arrays in memory lie beside nothing
        return
    location, catalog = records.name, records.catalog
    location = location if is_url(location) else os.path.realpath(os.path.expanduser(location))
    are_integers = catalog.targets.ndim == 1 and are_only_numbers(catalog.classes)
    used = np.unique(catalog.targets) if are_integers and catalog.classes else catalog.classes
    new = _Opened(location, weakref.ref(catalog), set(map(str, used)), not labelling.is_automatic)
    is_in_the_users_order = labelling.classes is not None or labelling.has_several_targets
    is_repeating = False
    for one in filter(new.may_go_with, list(_latest)):
        if (theirs := one.catalog()) is None:
            continue
        # A cell that is run again, or the next fold, replaces that dataset and those after it.
        is_repeating = is_repeating or _repeats(catalog, theirs, one.location == location)
        if is_repeating:
            one.classes.clear()
        elif not is_in_the_users_order and (new.labels_were_given or one.labels_were_given):
            there = f"the dataset just opened from {one.location}"
            require_the_same_numbers(catalog.classes, location, theirs.classes, there)
    _latest.append(new)


def _repeats(own: Catalog, theirs: Catalog, in_one_place: bool) -> bool:
    """Whether they share a sample. Any two places may have a ``1.jpg``, so all must match."""
    if not in_one_place:
        return own.keys == theirs.keys
    return bool(np.isin(own.keys.hashes(), theirs.keys.hashes()).any())
