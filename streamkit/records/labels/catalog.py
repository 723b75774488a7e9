"""What a dataset knows about its samples without decoding them, and how labels are numbered."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamkit.errors import LabelError
from streamkit.util.names import Names
from streamkit.util.text import examples

# One column or several. None is the only other column, and False is no labels.
TargetColumns = str | int | Iterable[str] | None

UNLABELLED = -1
# Integers above this are taken for measurements or ids, and get no list of classes.
MOST_CLASSES = 100_000
_HASHED_AT_ONCE = 1 << 16

Classes = Sequence[object] | Mapping[str, int] | Mapping[int, int]


@dataclass(frozen=True)
class Labelling:
    """How the samples get their labels. `given` is ``labels=`` or ``table=``.

    The columns in `features` go beside the image, and so are never its label.
    """

    given: Any = "auto"
    key: str | None = None
    target: TargetColumns = None
    classes: Classes | None = None
    drop: bool = False
    encoding: str | None = None
    features: tuple[str, ...] = ()

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.given, str) and self.given == "auto"

    @property
    def has_several_targets(self) -> bool:
        """Whether `target` lists columns, which are then the classes."""
        return not isinstance(self.target, str | int | None)


@dataclass
class Catalog:
    """One row for each sample, in flat buffers."""

    keys: Names
    targets: np.ndarray
    classes: list[str] = field(default_factory=list)
    columns: dict[str, Names | np.ndarray] = field(default_factory=dict)
    table_index: np.ndarray | None = None  # what pandas calls each sample's row in its table
    # The user's own array of labels, whose images are read live, and a copy of it as it was.
    origin: tuple[np.ndarray, np.ndarray] | None = None

    def __post_init__(self) -> None:
        self.targets.flags.writeable = False

    def take(self, rows: np.ndarray) -> "Catalog":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        index = None if self.table_index is None else self.table_index[rows]
        return Catalog(self.keys.take(rows), self.targets[rows], self.classes, columns, index)

    def labelled_by(self, label_of: Callable[[str], object], classes: Classes | None) -> "Catalog":
        """A copy with each sample's label from the user's ``target=`` function of its key."""
        values = [label_of(key) for key in self.keys]
        targets, names = encode(values, self.keys, classes, "The target= function")
        return replace(self, targets=targets, classes=names)

    def digest(self) -> "hashlib._Hash":
        """A hash of the keys and targets. Stored loader states hold it, so it must never change."""
        keys = "\0".join(self.keys).encode("utf-8", "surrogatepass")
        hashed = hashlib.sha256(keys)
        # With a column for each class, all the targets as floats could take hundreds of megabytes.
        for rows in np.array_split(self.targets, 1 + self.targets.size // _HASHED_AT_ONCE):
            hashed.update(rows.astype("<f8").tobytes())
        return hashed

    def contents(self) -> object:
        """Its keys, targets and columns as arrays, for a cache's key."""
        columns = {
            name: values.as_arrays() if isinstance(values, Names) else values
            for name, values in self.columns.items()
        }
        return self.keys.as_arrays(), self.targets, columns

    @classmethod
    def unlabelled(cls, keys: Names, classes: Classes | None = None) -> "Catalog":
        return cls(keys, np.full(len(keys), UNLABELLED), class_list(classes) or [])


def class_list(classes: Classes | None) -> list[str] | None:
    """The names in ``classes=``, in label order."""
    if classes is None:
        return None
    if isinstance(classes, str | set | frozenset):
        raise LabelError(f"classes= takes a list of names in label order, not {classes!r}.")
    if isinstance(classes, Mapping):
        if sorted(classes.values()) != list(range(len(classes))):
            raise LabelError("A dict given as classes= must number its names 0, 1, 2 and so on.")
        classes = [name for name, _ in sorted(classes.items(), key=lambda item: item[1])]
    names = [str(name) for name in classes]
    if len(set(names)) < len(names):
        raise LabelError(f"classes= names a class twice: {examples(names)}. List each once.")
    return names


def number_classes(
    found: Sequence[str], classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """Number text labels by `classes`, or else in sorted order."""
    names = class_list(classes) or sorted(set(found))
    number = {name: label for label, name in enumerate(names)}
    number = _by_value(set(found) - number.keys(), names) | number
    if unknown := sorted(set(found) - number.keys()):
        raise LabelError(
            f"{where} has labels that are not in classes=: {examples(unknown)}. "
            f"The classes given are {examples(names)}. Add the missing ones."
        )
    return np.fromiter(map(number.__getitem__, found), np.int64, len(found)), names


def are_only_numbers(classes: list[str]) -> bool:
    """Whether each class is called by its own label, as those of integer labels are."""
    return classes == list(map(str, range(len(classes))))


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
            f"{fault}. If they are splits of one dataset, pass both the same classes=, as in "
            f"classes=train.classes. If not, pass this one's own as classes=.{hint}"
        )


def number_labels(
    found: Sequence[str], classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """As `number_classes`, for labels that people typed, and so may have spelt in two ways."""
    if classes is None:
        _refuse_near_twins(set(found), where)
    return number_classes(found, classes, where)


def _refuse_near_twins(labels: Iterable[str], where: str) -> None:
    seen: dict[str, str] = {}
    for label in sorted(labels):
        loose = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
        if len(loose) > 1 and (twin := seen.setdefault(loose, label)) != label:  # a and A differ
            raise LabelError(
                f"{where} has both {twin!r} and {label!r}. Spell them alike, or list all the "
                "classes in classes= if these are two."
            )


def _by_value(labels: set[str], names: list[str]) -> dict[str, int]:
    """Numbers that are the same but for zeros in front, as 2 is for a folder called 00002."""
    values = {name.lstrip("0"): label for label, name in enumerate(names) if name.isdecimal()}
    if len(values) < len(names):
        return {}
    return {
        one: values[one.lstrip("0")]
        for one in labels
        if one.isdecimal() and one.lstrip("0") in values
    }


def encode(
    values: Sequence[object], keys: Names, classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """Targets and class names from one label for each key: text, a number or a list of numbers."""
    if empty := [key for key, value in zip(keys, values, strict=True) if _is_empty(value)]:
        raise LabelError(f"{where} gives no label for {examples(empty)}. Give each sample one.")
    if all(isinstance(value, str) for value in values):
        return number_labels([str(value) for value in values], classes, where)
    try:
        if any(isinstance(value, str) for value in values):
            raise ValueError
        floats = np.array(values, np.float32)
    except (TypeError, ValueError):
        raise LabelError(
            f"{where} gives labels of mixed kinds or lengths, such as {examples(values)}. "
            "Give all text, all numbers, or lists of numbers of one length."
        ) from None
    if floats.size == len(values) and (exact := np.array(values)).dtype.kind in "iub":
        return integer_labels(exact.astype(np.int64).ravel(), class_list(classes), where)
    return floats, class_list(classes) or []


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


def integer_labels(
    targets: np.ndarray, names: list[str] | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """Integer labels stay as they are, so class `i` is always label `i`."""
    low, high = targets.min(), targets.max()
    if names is None:
        countable = low >= 0 and high < MOST_CLASSES
        return targets, [str(label) for label in range(high + 1)] if countable else []
    if all(name.lstrip("-").isdecimal() for name in names):  # the list is of the labels themselves
        return number_classes([str(label) for label in targets.tolist()], names, where)
    if low < 0 or high >= len(names):
        raise LabelError(
            f"{where} has labels from {low} to {high}, but classes= names {len(names)} classes. "
            "Integer labels are positions in that list: add the missing names."
        )
    return targets, names
