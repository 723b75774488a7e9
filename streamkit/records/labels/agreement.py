"""Refusing splits of one dataset that would give a class two numbers."""

import collections
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamkit.errors import LabelError
from streamkit.records.labels.catalog import Catalog, Labelling, are_only_numbers
from streamkit.util.text import examples


class _Opened(NamedTuple):
    location: str
    catalog: weakref.ref[Catalog]
    labels_were_given: bool


# The latest datasets that lie together and share no sample, as the splits of one dataset do.
_latest = collections.deque[_Opened](maxlen=4)


def require_the_same_numbers(
    own: Sequence[str], where: str, theirs: Sequence[str], there: str
) -> None:
    """Raise if two splits share a class, but give a class two numbers or a number two classes."""
    number = {name: label for label, name in enumerate(theirs)}
    # A label that has no name is called by its number, and agrees with any class.
    named = {label: name for label, name in enumerate(theirs) if name != str(label)}
    shares_a_class = not set(own).isdisjoint(named.values())
    for label, name in enumerate(own):
        if number.get(name, label) != label:
            fault = f"{name!r} would be {label} in one and {number[name]} in the other"
        elif shares_a_class and name not in (str(label), named.get(label, name)):
            fault = f"{label} would be {name!r} in one and {named[label]!r} in the other"
        else:
            continue
        hint = ""
        if are_only_numbers(list(own)) or are_only_numbers(list(theirs)):
            hint = " Integers that are a class's number, and not its name, need classes=range(N)."
        raise LabelError(
            f"{where} has the classes {examples(own)}, and {there} has {examples(theirs)}, so "
            f"{fault}. Their names do not show whether they are splits of one dataset. If so, "
            f"pass both the same classes=. If not, pass this one's own as classes=.{hint}"
        )


def require_agreement_with_the_latest(
    location: str, catalog: Catalog, labelling: Labelling
) -> None:
    """Compare a new dataset with those just before it, since nothing on disk links two DataFrames.

    One that repeats their samples is a cell run again or the next fold, and so starts afresh.
    """
    new = _Opened(location, weakref.ref(catalog), not labelling.is_automatic)
    earlier = [(one, theirs) for one in _latest if (theirs := one.catalog()) is not None]
    if not all(_may_be_splits(location, catalog, one.location, theirs) for one, theirs in earlier):
        earlier = []
        _latest.clear()
    for one, theirs in earlier:
        is_unlinked = labelling.classes is None and (new.labels_were_given or one.labels_were_given)
        if is_unlinked and _share_most(catalog.classes, theirs.classes):
            there = f"the dataset just opened from {one.location}"
            require_the_same_numbers(catalog.classes, location, theirs.classes, there)
    _latest.append(new)


def _may_be_splits(here: str, own: Catalog, there: str, theirs: Catalog) -> bool:
    if here == there:
        return not np.isin(own.keys.hashes(), theirs.keys.hashes()).any()
    return not {here, os.path.dirname(here)}.isdisjoint({there, os.path.dirname(there)})


def _share_most(own: list[str], theirs: list[str]) -> bool:
    return 2 * len(set(own) & set(theirs)) > min(len(own), len(theirs))
