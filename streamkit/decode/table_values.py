"""Numbers from a table's cells."""

import re

import numpy as np

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "?"])
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")
_NUMBER = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def to_numbers(cells: list[str], separator: str) -> np.ndarray | None:
    """The cells as int64, or float64 with NaN for gaps. None if that would lose something."""
    if all(map(_INTEGER.fullmatch, cells)):
        try:
            return np.fromiter(map(int, cells), np.int64, len(cells))
        except (OverflowError, ValueError):
            return None
    values: dict[str, float] = {}
    for cell in set(cells):
        plain = cell.replace(",", ".").replace("\u2212", "-")
        if cell.lower() in MISSING:
            values[cell] = np.nan
        elif not _NUMBER.fullmatch(plain) or (len(cell) > 15 and _INTEGER.fullmatch(cell)):
            return None
        else:
            values[cell] = float(plain)
    # A comma is a decimal mark only where it cannot be separating thousands or a list.
    commas = [cell for cell in values if "," in cell]
    if commas and (separator not in (";", "\t") or any("." in cell for cell in values)):
        return None
    if commas and separator != ";" and all(map(_THOUSANDS.fullmatch, commas)):
        return None
    numbers = np.fromiter(map(values.__getitem__, cells), np.float64, len(cells))
    return None if np.isnan(numbers).all() else numbers
