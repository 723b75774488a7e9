"""Targets from a table's columns."""

import re
import unicodedata
import warnings
from collections.abc import Container

import numpy as np

from streamkit.errors import LabelError
from streamkit.tables import tags
from streamkit.tables.catalog import Classes, class_list, integer_labels, number_classes
from streamkit.tables.values import GAPS, to_numbers
from streamkit.util.names import Names
from streamkit.util.text import examples

_TRUTH = {"true": "1", "false": "0"}
_BOOLEANS = ("False", "True"), ("false", "true"), ("FALSE", "TRUE")
_QUANTITY = re.compile(r"[-+($€£ ]*\d[\d ']*([.,]\d+)+[- %)$€£]*")


def blank(cells: Names, separator: str) -> np.ndarray:
    """Which cells hold no label. Among words, NA and None can be classes."""
    if (numbers := to_numbers(cells, separator)) is not None:
        return np.isnan(numbers)
    distinct, positions = cells.distinct()
    return np.fromiter(map(GAPS.__contains__, distinct), bool, len(distinct))[positions]


def kind_and_column(target: str, columns: Container[str]) -> tuple[str, str]:
    """The two parts of ``"tags:y"`` or ``"class:y"``. The kind of a plain name is empty."""
    if target.startswith(("tags:", "class:")) and target not in columns:
        kind, _, name = target.partition(":")
        return kind, name
    return "", target


def encode_columns(
    columns: dict[str, Names], kind: str, separator: str, classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """Targets and class names. `kind` is "list", "tags", "class", or "" to go by the cells."""
    given = class_list(classes)
    if kind == "list":
        if given not in (None, list(columns)):
            raise LabelError("With a list as target=, its columns are the classes. Omit classes=.")
        stack = [_measure(cells, name, separator, where) for name, cells in columns.items()]
        return np.stack(stack, axis=1).astype(np.float32), list(columns)
    ((name, column),) = columns.items()
    distinct, positions = column.distinct()
    targets, names = _encode(distinct, name, kind, separator, given, f"Column {name!r} of {where}")
    return targets[positions], names


def _encode(
    column: Names, name: str, kind: str, separator: str, given: list[str] | None, where: str
) -> tuple[np.ndarray, list[str]]:
    spellings = {one_spelling(name): name for name in given or ()}
    spelt = {cell: spellings.get(plain := one_spelling(cell), plain) for cell in set(column)}
    cells, distinct = list(map(spelt.__getitem__, column)), set(spelt.values())
    if kind == "tags":
        return tags.multi_hot(tags.split(cells), given, where)
    given = given or next((list(pair) for pair in _BOOLEANS if distinct <= set(pair)), None)
    if given and distinct <= set(given):
        return number_classes(cells, given, where)
    numbers = to_numbers(cells, separator)
    if numbers is not None:
        whole = (np.abs(numbers) < 2**53).all() and (numbers == numbers.round()).all()
        if numbers.dtype.kind == "i" or (whole and (kind or given)):
            return integer_labels(numbers.astype(np.int64), given, where)
        if not kind and not given:
            return numbers.astype(np.float32), []
    if not kind:
        tags.question(distinct, name, where)
    if not kind and not given and _look_like_numbers(distinct):
        raise LabelError(
            f"{where} looks like numbers, but has {_unclear(distinct)}. Write them plainly, as in "
            f'1234.5, or pass target="class:{name}" if they are classes.'
        )
    if not kind and not given:
        _warn_of_near_twins(distinct, where)
    return number_classes(cells, given, where)


def encode_sequences(
    cells: np.ndarray, kind: str, classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """From a list or array in each cell: tags if they are text, and otherwise a vector."""
    given, rows = class_list(classes), [np.atleast_1d(cell) for cell in cells]
    if kind == "tags" or any(row.dtype.kind in "UO" and len(row) for row in rows):
        spelt = [[one_spelling(str(tag)) for tag in row.tolist()] for row in rows]
        return tags.multi_hot(spelt, given, where)
    if len({row.shape for row in rows}) > 1:
        raise LabelError(
            f'{where} has lists of unlike lengths. If they are tags, write "tags:" before its name.'
        )
    return np.array(rows, np.float32), given or []


def one_spelling(label: str) -> str:
    """For names that look the same, which would otherwise make two classes."""
    return label if label.isascii() else unicodedata.normalize("NFC", label).replace("\xa0", " ")


def _warn_of_near_twins(labels: set[str], where: str) -> None:
    seen: dict[str, str] = {}
    for label in sorted(labels):
        loose = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if len(loose) > 1 and (twin := seen.setdefault(loose, label)) != label:  # a and A differ
            warnings.warn(
                f"{where} has both {twin!r} and {label!r}, which become two classes. Correct the "
                "table, or pass classes= if that is meant.",
                stacklevel=6,
            )
            return


def _measure(column: Names, name: str, separator: str, where: str) -> np.ndarray:
    distinct, positions = column.distinct()
    cells = [_TRUTH.get(cell.lower(), cell) for cell in distinct]
    if not any(cells):
        return np.full(len(column), np.nan)
    if (numbers := to_numbers(cells, separator)) is None:
        raise LabelError(
            f"Column {name!r} of {where} has {_unclear(set(cells))}, but a list as target= needs "
            "numbers. For classes, name one column, without a list."
        )
    return numbers[positions]


def _unclear(cells: set[str]) -> str:
    """Examples of what is no number, or else of points that may be marking thousands."""
    odd = [cell for cell in cells if to_numbers([cell], "") is None]
    return examples(sorted(odd or (cell for cell in cells if "." in cell)), 3)


def _look_like_numbers(labels: set[str]) -> bool:
    quantities = sum(bool(_QUANTITY.fullmatch(label)) for label in labels)
    integers = sum(label.isdecimal() for label in labels)
    return quantities > 0 and 2 * (quantities + integers) > len(labels)
