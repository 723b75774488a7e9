"""Targets from the columns of a table, of a Parquet file or of a file of arrays."""

import ast
import itertools
import re
import unicodedata
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np

from streamkit.errors import LabelError
from streamkit.records.labels.catalog import (
    UNLABELLED,
    Classes,
    are_only_numbers,
    class_list,
    integer_labels,
    number_classes,
    number_labels,
)
from streamkit.records.labels.table import GAPS, as_text, to_numbers
from streamkit.util.names import Names
from streamkit.util.text import examples

_BRACKETED = re.compile(r"\[.*\]|c?\(.*\)|\{.*\}", re.DOTALL)
# Round and curly brackets without quotes may be text, as in "(none)" and "(2.5)".
_SURELY_A_LIST = re.compile(r"""\[.*\]|c?\((['"].*)?\)|\{(['"][^:]*)?\}""", re.DOTALL)
_QUOTED = re.compile(r"""(?:^|(?<=[\s,(]))('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""")

# A whole column: text, numbers, or objects where there are gaps or lists.
Cells = Names | np.ndarray
# Each row's target, and the names of the classes.
Encoded = tuple[np.ndarray, list[str]]

TRUTHS = {"true": "1", "false": "0"}
_BOOLEANS = ("False", "True"), ("false", "true"), ("FALSE", "TRUE")
_WRITTEN_RECORD = re.compile(r"""\[?\s*\{\s*(['"])[^'"]*\1\s*:""")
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


def encode_column(
    cells: Cells,
    name: str,
    kind: str,
    classes: Classes | None,
    location: str,
    *,
    separator: str = "",
    stated: list[str] | None = None,
) -> Encoded:
    """The targets in one column. A row with no label gets -1, or NaN among measurements.

    Args:
        kind: "tags", "class", or "" to go by the cells.
        separator: Of the text that the cells come from, which tells what a comma means.
        stated: The names that the file gives to the column's integers.
    """
    given, where = class_list(classes), f"Column {name!r} of {location}"
    cells = _simplest(cells, where)
    if isinstance(cells, np.ndarray):
        if cells.dtype.hasobject or (cells.ndim > 1 and cells.dtype.kind in "SU"):
            return _of_lists(list(cells), kind, given, stated, where)
        if cells.ndim > 1 or (cells.dtype.kind == "f" and not kind):
            return cells.astype(np.float32), given or []
        if cells.dtype.kind != "f" and kind != "tags":
            return _of_integers(cells.astype(np.int64), given, stated, where)
    distinct, positions = text_of(cells).distinct()
    known = np.ones(len(distinct), bool) if kind == "tags" else ~blank(distinct, separator)
    if not known.any():
        return np.full(len(cells), UNLABELLED), given or stated or []
    labels, names = _of_text(distinct.take(known), name, kind, separator, given or stated, where)
    gap = np.nan if labels.dtype.kind == "f" else UNLABELLED
    targets = np.full((len(distinct), *labels.shape[1:]), gap, labels.dtype)
    targets[known] = labels
    return targets[positions], names


def encode_columns(
    columns: Mapping[str, Cells], classes: Classes | None, location: str, separator: str = ""
) -> Encoded:
    """A vector for each row, with a number from each column."""
    if class_list(classes) not in (None, list(columns)):
        raise LabelError("With a list as target=, its columns are the classes. Omit classes=.")
    stack = [_measure(text_of(cells), name, separator, location) for name, cells in columns.items()]
    return np.stack(stack, axis=1).astype(np.float32), list(columns)


def depend_on_the_rows(targets: np.ndarray, names: list[str]) -> bool:
    """Whether other rows could give a class another number. Integer labels never change."""
    are_integers = targets.ndim == 1 and are_only_numbers(names)
    return bool(names) and not are_integers


def text_of(cells: Cells) -> Names:
    return cells if isinstance(cells, Names) else Names.of(map(as_text, cells.tolist()))


def _simplest(cells: Cells, where: str) -> Cells:
    """Text or numbers where they can be, so that only lists are left as objects."""
    if isinstance(cells, Names):
        return cells
    if cells.size == len(cells):
        cells = cells.reshape(-1)
    if cells.dtype.kind == "S":
        cells = np.char.decode(cells)
    if cells.dtype.kind not in "OU" or cells.ndim > 1:
        return cells
    kinds = set(map(type, cells)) - {type(None)}
    if dict in kinds:
        raise _records_error(where)
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        return cells
    if kinds <= {int, bool}:
        return np.array([UNLABELLED if cell is None else cell for cell in cells], np.int64)
    return cells.astype(np.float64) if kinds <= {int, float} else text_of(cells)


def _of_integers(
    values: np.ndarray, given: list[str] | None, stated: list[str] | None, where: str
) -> Encoded:
    known = values != UNLABELLED
    if not known.any():
        return values, given or stated or []
    if stated is None:
        values[known], names = integer_labels(values[known], given, where)
        return values, names
    if not 0 <= values[known].min() <= values.max() < len(stated):
        raise LabelError(
            f"{where} has labels from {values.min()} to {values.max()}, but names "
            f"{len(stated)} classes. Write the file again."
        )
    if given is not None:
        used, positions = np.unique(values[known], return_inverse=True)
        values[known] = number_classes([stated[at] for at in used], given, where)[0][positions]
    return values, given or stated


def _of_text(
    column: Names, name: str, kind: str, separator: str, given: list[str] | None, where: str
) -> Encoded:
    spellings = {one_spelling(name): name for name in given or ()}
    spelt = {cell: spellings.get(plain := one_spelling(cell), plain) for cell in set(column)}
    cells, distinct = list(map(spelt.__getitem__, column)), set(spelt.values())
    if kind != "class" and any(map(_WRITTEN_RECORD.match, distinct)):
        raise _records_error(where)
    if kind == "tags":
        return _multi_hot(_split_tags(cells), given, where)
    given = given or next((list(pair) for pair in _BOOLEANS if distinct <= set(pair)), None)
    if given and distinct <= set(given):
        return number_classes(cells, given, where)
    if not kind and _are_written_lists(distinct):
        return _of_written_lists(cells, given, where)
    numbers = to_numbers(cells, separator)
    if numbers is not None:
        whole = (np.abs(numbers) < 2**53).all() and (numbers == numbers.round()).all()
        if numbers.dtype.kind == "i" or (whole and (kind or given)):
            return integer_labels(numbers.astype(np.int64), given, where)
        if not kind and not given:
            return numbers.astype(np.float32), []
    if not kind:
        _refuse_tags(distinct, name, where)
    if not kind and not given and _look_like_numbers(distinct):
        raise LabelError(
            f"{where} looks like numbers, but has {_unclear(distinct)}. Write them plainly, as in "
            f'1234.5, or pass target="class:{name}" if they are classes.'
        )
    return number_labels(cells, given, where)


def _of_written_lists(cells: list[str], given: list[str] | None, where: str) -> Encoded:
    """What the lists would have given before they were written as text."""
    rows = _split_tags(cells)
    is_quoted = any("'" in cell or '"' in cell for cell in cells)
    if is_quoted or to_numbers([item for row in rows for item in row], "") is None:
        return _of_lists(rows, "tags", given, None, where)
    return _of_lists([list(map(float, row)) for row in rows], "", given, None, where)


def _of_lists(
    cells: list[Any], kind: str, given: list[str] | None, stated: list[str] | None, where: str
) -> Encoded:
    """Tags if the items are text or have names, and otherwise a vector."""
    try:
        rows = [np.atleast_1d([] if cell is None else cell) for cell in cells]
    except ValueError:  # lists of unlike lengths within a cell
        rows = []
    if not rows or any(isinstance(item, dict) for row in rows for item in row.flat[:1]):
        raise _records_error(where)
    are_words = any(row.dtype.kind in "SUO" and len(row) for row in rows)
    if stated and not are_words:
        labels, names = _of_integers(np.concatenate(rows).astype(np.int64), given, stated, where)
        owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        targets = np.zeros((len(rows), len(names)), np.float32)
        targets[owners[labels >= 0], labels[labels >= 0]] = 1
        return targets, names
    if kind == "tags" or are_words:
        words = [[one_spelling(tag) for tag in row.astype(str).tolist() if tag] for row in rows]
        return _multi_hot(words, given or stated, where)
    if len({row.shape for row in rows}) > 1:
        raise LabelError(
            f'{where} has lists of unlike lengths. If they are tags, write "tags:" before its name '
            "in target=."
        )
    return np.array(rows, np.float32), given or []


def _records_error(where: str) -> LabelError:
    return LabelError(
        f"{where} holds records, which are no labels. Pass another column as target=, or take the "
        "labels out of the records and pass them as labels=."
    )


def one_spelling(label: str) -> str:
    """One spelling for labels that look the same, and would otherwise make two classes."""
    return label if label.isascii() else unicodedata.normalize("NFC", label).replace("\xa0", " ")


def _measure(column: Names, name: str, separator: str, where: str) -> np.ndarray:
    distinct, positions = column.distinct()
    cells = [TRUTHS.get(cell.lower(), cell) for cell in distinct]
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


def _are_written_lists(cells: Collection[str]) -> bool:
    """Whether each cell is a list written as text, such as ``['owl', 'wren']``."""
    return all(map(_SURELY_A_LIST.fullmatch, cells))


def _split_tags(cells: Sequence[str]) -> list[list[str]]:
    """The items of lists in brackets, or else the parts between bars, semicolons, commas or spaces.

    The first of those marks that any cell has is the one for all cells.
    """
    distinct = set(cells)
    insides = {
        cell: cell.removeprefix("c")[1:-1] for cell in distinct if _BRACKETED.fullmatch(cell)
    }
    if len(insides) < len(distinct - {""}):
        insides = {cell: inside for cell, inside in insides.items() if _are_written_lists([cell])}
    mark = _mark_in([insides.get(cell, cell) for cell in distinct])
    parts = {
        cell: _items(insides[cell], mark) if cell in insides else _parts(cell, mark)
        for cell in distinct
    }
    return list(map(parts.__getitem__, cells))


def _items(inside: str, mark: str | None) -> list[str]:
    # Each string is read alone, since NumPy writes no commas and Python would join its strings.
    if quoted := _QUOTED.findall(inside):
        if _parts(re.sub(r"np\.str_\(|[,)]", " ", _QUOTED.sub("", inside)), None):
            return [item.strip("\"'") for item in _parts(inside, ",")]  # only some are quoted
        return [ast.literal_eval(item.replace("\\/", "/")) for item in quoted]
    return _parts(re.sub(r"np\.\w+\((.*?)\)", r"\1", inside), mark)


def _multi_hot(
    rows: list[list[str]], given: list[str] | None, where: str
) -> tuple[np.ndarray, list[str]]:
    tags = list(itertools.chain.from_iterable(rows))
    if given is None and all(tag.isdecimal() for tag in tags):
        given = sorted(set(tags), key=lambda tag: (len(tag), tag))
    labels, names = number_labels(tags, given, where)
    targets = np.zeros((len(rows), len(names)), np.float32)
    targets[np.repeat(np.arange(len(rows)), list(map(len, rows))), labels] = 1
    return targets, names


def _refuse_tags(labels: set[str], name: str, where: str) -> None:
    """Refuse labels that are about to become classes, if they look like tags."""
    mark = _mark_in(labels)
    is_sure = mark == "|" or any(label.startswith(("['", '["')) for label in labels)
    if is_sure or _recombine(labels, mark) or (mark and _recombine(labels, mark := None)):
        several = sorted(label for label in labels if len(_parts(label, mark)) > 1)
        raise LabelError(
            f"{where} looks like tags: {examples(several or sorted(labels), 3)}. Pass "
            f"target={f'tags:{name}'!r} to split them, or target={f'class:{name}'!r} not to."
        )


def _mark_in(labels: Collection[str]) -> str | None:
    return next((mark for mark in "|;," if any(mark in label for label in labels)), None)


def _parts(label: str, mark: str | None) -> list[str]:
    return [part.strip() for part in label.split(mark) if part.strip()]


def _recombine(labels: set[str], mark: str | None) -> bool:
    """Tags recombine and stand alone; the words of "golden retriever" do neither."""
    several = [words for label in labels if len(words := _parts(label, mark)) > 1]
    vocabulary = {word for label in labels for word in _parts(label, mark)}
    if not several:
        return False
    partly_alone = sum(any(word in labels for word in words) for words in several)
    return (
        len(labels) > len(vocabulary)
        or 2 * partly_alone > len(several)
        or any(labels.issuperset(words) for words in several)
        or (mark is None and all(word.isdecimal() for word in vocabulary))
    )
