"""A table's columns as text: making them from typed values, and reading numbers from them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from streamkit.util.names import Names

if TYPE_CHECKING:
    from pandas import DataFrame

# What pandas and spreadsheets leave in a cell with no value. None of these is ever a class.
GAPS = frozenset(["", "nan", "NaN", "<NA>", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"])
_MISSING = {gap.lower() for gap in GAPS} | {"na", "n/a", "null", "none", "-", "?"}
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,. '])[0-9]{3}(\1[0-9]{3})*(?!\1)[.,][0-9]+")
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")
_NUMBER = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?|inf)")
# Full-width forms, the minus sign and no-break spaces.
_TYPOGRAPHY = {c: c - 0xFEE0 for c in range(0xFF0B, 0xFF1A)} | {0x2212: 45, 0xA0: 32, 0x202F: 32}
_LONGEST_NUMBER = 400  # the largest float, written out
_MOST_DIGITS = 18  # that always fit in 64 bits
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")

SAVE = "Save it as CSV in UTF-8, or read it yourself and pass the DataFrame."


@dataclass
class Table:
    """Columns as text. An empty cell, and the name of an unnamed column, is ``""``.

    Attributes:
        separator: Only of delimited text, whose "header" may really be a first row.
        parsed: The columns that were numbers already, and so may have lost zeros in front.
        typed: The values of the columns of booleans, lists or records, which text would spoil.
        index: A DataFrame's, if it is of integers.
    """

    header: list[str]
    columns: list[Names]
    separator: str = ""
    parsed: frozenset[int] = frozenset()
    typed: dict[int, np.ndarray] = field(default_factory=dict)
    index: np.ndarray | None = None


def from_values(header: list[str], columns: Iterable[Sequence[Any]]) -> Table:
    """A table of these columns, in which None stands for an empty cell."""
    table, parsed = Table(header, []), set()
    for position, values in enumerate(columns):
        if isinstance(values, Names):
            table.columns.append(values)
            continue
        kinds = set(map(type, values)) - {type(None)}
        table.columns.append(Names.of(map(as_text, values)))
        if any(issubclass(kind, list | tuple | dict | np.ndarray) for kind in kinds):
            table.typed[position] = np.fromiter(values, object, len(values))
        elif kinds and kinds <= {bool, np.bool_}:
            table.typed[position] = np.array(values, object if None in values else bool)
        elif kinds and kinds <= {int, float}:
            parsed.add(position)
    table.parsed = frozenset(parsed)
    return table


def from_frame(frame: "DataFrame") -> Table:
    """A DataFrame's table. Its index comes first, as in a file that pandas writes."""
    index = frame.index
    series = [index.get_level_values(level) for level in range(index.nlevels)]
    series += [frame.iloc[:, i] for i in range(frame.shape[1])]
    header = [str(name).strip() for name in frame.columns]
    levels = ["" if name is None or name in header else str(name) for name in index.names]
    header = levels + header
    if levels == [""] and series[0].dtype.kind in "iu":  # row numbers must not pass for ids
        del header[0], series[0]
    table = from_values(header, map(_with_none_for_gaps, series))
    table.index = index.to_numpy() if index.dtype.kind in "iu" else None
    return table


def as_text(value: object) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return " ".join(map(as_text, value))
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return "" if value is None else str(value).strip()


def _with_none_for_gaps(series: Any) -> list[object]:
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    return [None if is_gap else value for value, is_gap in cells]


def to_numbers(cells: Sequence[str], separator: str) -> np.ndarray | None:
    """The cells as int64, or float64 with NaN for gaps. None if that would lose something."""
    first = cells[0] if len(cells) else ""
    if first.lower() not in _MISSING and not _NUMBER.fullmatch(_ungrouped(first).replace(",", ".")):
        return None  # without going through a column of words
    cells = Names.of(cells)
    if cells.lengths.max(initial=0) > _LONGEST_NUMBER:
        return None
    if (counts := _plain_counts(cells)) is not None:
        return counts
    distinct, positions = cells.distinct()
    numbers = _parsed(list(distinct), separator)
    return None if numbers is None else numbers[positions]


def _plain_counts(cells: Names) -> np.ndarray | None:
    """Cells of digits alone, with no zero in front, read a decimal place at a time."""
    if not len(cells) or not 0 < cells.lengths.min() <= cells.lengths.max() <= _MOST_DIGITS:
        return None
    letters, starts = np.frombuffer(cells.blob, np.uint8), cells.starts.astype(np.intp)
    numbers = np.zeros(len(cells), np.int64)
    for place in range(cells.lengths.max()):
        rows = slice(None) if cells.lengths.min() > place else np.flatnonzero(cells.lengths > place)
        digits = letters[starts[rows] + place] - np.uint8(ord("0"))
        if digits.max() > 9 or (place == 1 and not numbers[rows].all()):
            return None
        numbers[rows] = 10 * numbers[rows] + digits
    return numbers


def _parsed(cells: list[str], separator: str) -> np.ndarray | None:
    if all(map(_INTEGER.fullmatch, cells)):
        try:
            return np.fromiter(map(int, cells), np.int64, len(cells))
        except (OverflowError, ValueError):
            return None
    values: dict[str, float] = {}
    for cell in set(cells):
        plain = _ungrouped(cell).replace(",", ".")
        if cell.lower() in _MISSING:
            values[cell] = np.nan
        elif not _NUMBER.fullmatch(plain) or (len(cell) > 15 and _INTEGER.fullmatch(cell)):
            return None
        else:
            values[cell] = float(plain)
    # A comma is a decimal mark only where it cannot be separating thousands or a list.
    spelt = list(map(_ungrouped, values)) if any("," in cell for cell in values) else []
    commas = [cell for cell in spelt if "," in cell]
    if commas and (separator not in (";", "\t") or any("." in cell for cell in spelt)):
        return None
    if commas and separator != ";" and all(map(_THOUSANDS.fullmatch, commas)):
        return None
    if separator == ";" and _may_have_thousands_points(values):
        return None
    numbers = np.fromiter(map(values.__getitem__, cells), np.float64, len(cells))
    return None if np.isnan(numbers).all() else numbers


def _may_have_thousands_points(cells: Collection[str]) -> bool:
    """Small whole numbers beside such as 1.200, which a program that writes decimals would not."""
    small = [cell for cell in cells if _INTEGER.fullmatch(cell) and len(cell.lstrip("+-")) < 4]
    pointed = [cell for cell in cells if "." in cell]
    return bool(small and pointed) and all(
        _THOUSANDS.fullmatch(c.replace(".", ",")) for c in pointed
    )


def _ungrouped(cell: str) -> str:
    """Plain digits, with no thousands marks where a decimal mark shows which they are."""
    if not cell.isascii():
        cell = cell.translate(_TYPOGRAPHY)
    grouped = _GROUPED.fullmatch(cell)
    return cell.replace(grouped[1], "") if grouped else cell
