"""Targets from a table's columns."""

import re
import unicodedata
import warnings

import numpy as np

from streamkit.errors import LabelError
from streamkit.tables.catalog import Classes, class_list, integer_labels, number_classes
from streamkit.tables.values import GAPS, to_numbers
from streamkit.util.text import examples

_TRUTH = {"true": "1", "false": "0"}
_QUANTITY = re.compile(r"[-+($€£ ]*\d[\d ']*([.,]\d+)+[- %)$€£]*")


def blank(cells: list[str], separator: str) -> np.ndarray:
    """Which cells hold no label. Among words, NA and None can be classes."""
    if (numbers := to_numbers(cells, separator)) is not None:
        return np.isnan(numbers)
    return np.array([cell in GAPS for cell in cells], bool)


def encode_columns(
    columns: dict[str, list[str]], kind: str, separator: str, classes: Classes | None, where: str
) -> tuple[np.ndarray, list[str]]:
    """Targets and class names. `kind` is "list", "tags", "class", or "" to go by the cells."""
    given = class_list(classes)
    if kind == "list":
        if given not in (None, list(columns)):
            raise LabelError("With a list as target=, its columns are the classes. Omit classes=.")
        stack = [_measure(cells, name, separator, where) for name, cells in columns.items()]
        return np.stack(stack, axis=1).astype(np.float32), list(columns)
    ((name, cells),) = columns.items()
    where = f"Column {name!r} of {where}"
    spellings = {_plain(name): name for name in given or ()}
    cells = [spellings.get(plain := _plain(cell), plain) for cell in cells]
    if kind == "tags":
        return _multi_hot(cells, given, where)
    distinct = set(cells)
    if given and distinct <= set(given):
        return number_classes(cells, given, where)
    numbers = to_numbers(cells, separator)
    if numbers is not None:
        whole = (np.abs(numbers) < 2**53).all() and (numbers == numbers.round()).all()
        if numbers.dtype.kind == "i" or (whole and (kind or given)):
            return integer_labels(numbers.astype(np.int64), given, where)
        if not kind and not given:
            return numbers.astype(np.float32), []
    if not kind and _look_like_tags(distinct):
        raise LabelError(
            f"{where} looks like tags: {examples(sorted(c for c in distinct if ' ' in c), 3)}. "
            f'Pass target="tags:{name}" to split at spaces, or target="class:{name}" not to.'
        )
    if not kind and not given and _look_like_numbers(distinct):
        odd = sorted(cell for cell in distinct if to_numbers([cell], "") is None)
        raise LabelError(
            f"{where} looks like numbers, but has {examples(odd, 3)}. Write them plainly, as in "
            f'1234.5, or pass target="class:{name}" if they are classes.'
        )
    if not kind and not given:
        _warn_of_near_twins(distinct, where)
    return number_classes(cells, given, where)


def _plain(label: str) -> str:
    """One spelling for names that look the same, which would otherwise make two classes."""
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


def _measure(cells: list[str], name: str, separator: str, where: str) -> np.ndarray:
    cells = [_TRUTH.get(cell.lower(), cell) for cell in cells]
    if (numbers := to_numbers(cells, separator)) is None:
        odd = sorted(cell for cell in set(cells) if to_numbers([cell], "") is None)
        raise LabelError(
            f"Column {name!r} of {where} has {examples(odd, 3)}, but a list as target= needs "
            "numbers. For classes, name one column, without a list."
        )
    return numbers


def _multi_hot(
    cells: list[str], given: list[str] | None, where: str
) -> tuple[np.ndarray, list[str]]:
    tags = " ".join(cells).split()
    if given is None and all(tag.isdecimal() for tag in tags):
        given = sorted(set(tags), key=lambda tag: (len(tag), tag))
    labels, names = number_classes(tags, given, where)
    targets = np.zeros((len(cells), len(names)), np.float32)
    targets[np.repeat(np.arange(len(cells)), [len(cell.split()) for cell in cells]), labels] = 1
    return targets, names


def _look_like_tags(labels: set[str]) -> bool:
    """Tags recombine and stand alone; the words of "golden retriever" do neither."""
    several = [words for label in labels if len(words := label.split()) > 1]
    vocabulary = {word for label in labels for word in label.split()}
    if not several:
        return False
    partly_alone = sum(any(word in labels for word in words) for words in several)
    return (
        len(labels) > len(vocabulary)
        or 2 * partly_alone > len(several)
        or any(labels.issuperset(words) for words in several)
        or all(word.isdecimal() for word in vocabulary)
    )


def _look_like_numbers(labels: set[str]) -> bool:
    quantities = sum(bool(_QUANTITY.fullmatch(label)) for label in labels)
    integers = sum(label.isdecimal() for label in labels)
    return quantities > 0 and 2 * (quantities + integers) > len(labels)
