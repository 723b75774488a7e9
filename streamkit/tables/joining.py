"""Joining a label table to files."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from streamkit.errors import LabelError, SourceError
from streamkit.sources import locate, nested
from streamkit.sources.fileset import FileSet
from streamkit.tables.catalog import Catalog, Classes
from streamkit.tables.ids import ABSENT, AMBIGUOUS, Matcher
from streamkit.tables.packed import unpacked
from streamkit.tables.reading import Table, read_frame, read_table
from streamkit.tables.targets import blank, encode_columns
from streamkit.tables.values import to_numbers
from streamkit.util.names import Names
from streamkit.util.text import examples

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")
TableSource: TypeAlias = "str | os.PathLike[str] | DataFrame"
# One column or several. None is the only other column, and False is no labels.
TargetColumns = str | int | Iterable[str] | None
Columns = dict[str, list[str]]
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")


def join(
    table: TableSource,
    source: FileSet,
    names: Names,
    *,
    aliases: Names | None = None,
    key: str | None = None,
    target: TargetColumns = None,
    classes: Classes | None = None,
    infer_target: bool = True,
    drop: bool = False,
    repeats: bool = False,
) -> tuple[np.ndarray, Catalog]:
    """The position in `names` of each row that is kept, in the table's order, and their catalog."""
    read, where = _load(table, source)
    matcher = Matcher(names, aliases)
    columns = _named(read, matcher, where)
    ids = _infer_key(columns, matcher, where) if key is None else find_column(columns, key, where)
    parsed = any(read.columns[i] is ids for i in read.parsed)
    others = {n: c for n, c in columns.items() if c is not ids and not _UNNAMED.fullmatch(n)}
    kind, chosen = _choose(columns, others, target, infer_target, where)

    found = matcher.find(ids)
    if parsed:  # 7 may have been 007
        found[[matcher.padded(id_) is not None for id_ in ids]] = AMBIGUOUS
    empty = np.zeros(len(ids), bool)
    for cells in chosen.values():
        empty |= blank(cells, read.separator)
    rows = _keep(ids, found, empty, matcher, drop, where)
    keys, picked = Names.of(_take(ids, rows)), found[rows]
    if not repeats and (twice := np.bincount(picked)[picked] > 1).any():
        raise LabelError(
            f"{where} has several rows for one file: {examples(keys.take(twice))}. Keep one row "
            "for each, or use StreamDataset with group_rows=True."
        )

    catalog = Catalog.unlabelled(keys, classes)
    if chosen:
        kept = {name: _take(cells, rows) for name, cells in chosen.items()}
        catalog = Catalog(keys, *encode_columns(kept, kind, read.separator, classes, where))
    for name, cells in others.items():
        numbers = to_numbers(cells := _take(cells, rows), read.separator)
        catalog.columns[name] = Names.of(cells) if numbers is None else numbers
    unlisted = np.ones(len(names), bool)
    unlisted[found[found >= 0]] = False
    if unlisted.any():
        warnings.warn(
            f"Left out {unlisted.sum():,} of {len(names):,} files, which have no row in {where}: "
            f"{examples(names.take(unlisted), 3)}.",
            stacklevel=4,
        )
    return picked, catalog


def find_column(columns: Mapping[str, T], name: str, where: str) -> T:
    """One column, whatever the case of its name or the spaces around it."""
    return columns[_spelling(columns, name, where)]


def _spelling(columns: Mapping[str, object], name: str, where: str) -> str:
    if (name := str(name)) in columns:
        return name
    alike = [real for real in columns if real.strip().casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise LabelError(
            f"{where} has {'more than one' if alike else 'no'} column {name!r}. "
            f"Choose from {examples(list(columns), 50)}."
        )
    return alike[0]


def _take(cells: list[str], rows: np.ndarray) -> list[str]:
    return cells if len(rows) == len(cells) else [cells[row] for row in rows.tolist()]


def _load(table: TableSource, source: FileSet) -> tuple[Table, str]:
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        return read_frame(table), "the DataFrame"
    if not isinstance(table, str | os.PathLike):
        raise LabelError(f"A table is a path or a pandas DataFrame, not a {type(table).__name__}.")
    where = os.fsdecode(table)
    try:
        data = locate.read_file(where)
    except SourceError as error:
        if (near := nested.nearby(source, where.replace("\\", "/"))) is None:
            raise LabelError(
                f"The table {where} is not in or above {source.location}, and cannot be read "
                f"from here: {error}"
            ) from None
        data, where = near
    return read_table(unpacked(data, where), where), where


def _named(table: Table, matcher: Matcher, where: str) -> Columns:
    """The columns by name. Without a header, they are called 0, 1, 2 and so on."""
    header = table.header
    if table.separator and any(
        matcher.candidates(name) and (not cells or (matcher.find(cells[:20]) != ABSENT).any())
        for name, cells in zip(header, table.columns, strict=True)
        # A column that pandas calls 0 is no reason to take a header for a row.
        if name and all(header) and not (name.isdecimal() and name in cells and name != header[0])
    ):
        for name, cells in zip(header, table.columns, strict=True):
            cells.insert(0, name)
        header = [str(i) for i in range(len(header))]
    columns: Columns = {}
    for i, (name, cells) in enumerate(zip(header, table.columns, strict=True)):
        if name in columns:
            raise LabelError(f"{where} has two columns called {name!r}. Rename one.")
        if name or any(cells):
            columns[name or f"Unnamed: {i}"] = cells
    if not any(columns.values()):
        raise LabelError(f"{where} has no rows. Give it a header, and a row for each file.")
    return columns


def _infer_key(columns: Columns, matcher: Matcher, where: str) -> list[str]:
    """The column that names the most files, unless another names about as many different ones."""
    length = len(next(iter(columns.values())))
    for step in (1 + length // 2000, 1):
        found = {name: matcher.find(cells[::step]) for name, cells in columns.items()}
        counts = {
            name: len({c for c, at in zip(cells[::step], found[name], strict=True) if at != ABSENT})
            for name, cells in columns.items()
        }
        if most := max(counts.values()):
            break
    else:
        firsts = {name: cells[0] for name, cells in columns.items()}
        raise LabelError(
            f"No column of {where} names the files. The columns are {examples(list(firsts), 50)}, "
            f"the first row is {examples(list(firsts.values()))}, and the files are "
            f"{examples(matcher.names, 3)}. Check that the table belongs to these files."
            + _zeros(list(firsts.values()), matcher)
        )
    good = [name for name, count in counts.items() if count > most / 2]
    named = [name for name in good if not _UNNAMED.fullmatch(name)]
    if not named:  # row numbers match files called 0.jpg, 1.jpg and so on by accident
        cells = columns[good[0]]
        named = [n for n in columns if counts[n] and columns[n] is not cells]
        named = good + named if cells == list(map(str, range(length))) else good
    if any((found[name] != found[named[0]]).any() for name in named):
        raise LabelError(f"Columns {examples(named)} of {where} could each be the ids. Pass key=.")
    return columns[named[0]]


def _choose(
    columns: Columns, others: Columns, target: TargetColumns, infer: bool, where: str
) -> tuple[str, Columns]:
    """The kind of target asked for, and its columns."""
    if target is False or (target is None and not (infer and others)):
        return "", {}
    if target is None:
        if len(others) > 1:
            raise LabelError(
                f"Which column of {where} holds the labels? Pass target= one or a list of "
                f"{examples(list(others), 50)}, or target=False for no labels."
            )
        return "", others
    kind, wanted = "", [str(target)]
    if isinstance(target, str):
        if target.startswith(("tags:", "class:")) and target not in columns:
            kind, *wanted = target.split(":", 1)
    elif isinstance(target, Iterable):
        kind, wanted = "list", list(target)
    real = [_spelling(columns, name, where) for name in wanted]
    if not real or len(set(real)) < len(real):
        raise LabelError(f"target= must list columns of {where} once each, not {wanted}.")
    return kind, {name: columns[name] for name in real}


def _keep(
    ids: list[str], found: np.ndarray, empty: np.ndarray, matcher: Matcher, drop: bool, where: str
) -> np.ndarray:
    """The rows with one file and a label."""
    faults = {
        "no file": found == ABSENT,
        "an ambiguous id": found == AMBIGUOUS,
        "an empty label": empty & (found >= 0),
    }
    bad = {fault: _take(ids, np.flatnonzero(rows)) for fault, rows in faults.items() if rows.any()}
    rows = np.flatnonzero((found >= 0) & ~empty)
    if not bad:
        return rows
    report = "; ".join(f"{len(i):,} with {fault} ({examples(i, 3)})" for fault, i in bad.items())
    count = f"{len(ids) - len(rows):,} of {len(ids):,} rows"
    hints = ""
    if "no file" in bad:
        hints += f" The files are {examples(matcher.names, 3)}."
    for id_ in bad.get("an ambiguous id", [])[:1]:
        if len(files := [matcher.names[i] for i in matcher.candidates(id_)]) > 1:
            hints += f" {id_!r} could be {examples(files, 3)}: open one folder, or give paths."
    hints += _zeros(_take(ids, np.flatnonzero(found < 0)[:100]), matcher)
    if drop and len(rows):
        warnings.warn(f"Dropped {count} of {where}: {report}.{hints}", stacklevel=5)
        return rows
    way_out = ", or pass drop_unmatched=True to leave them out" if len(rows) else ""
    raise LabelError(f"{count} of {where} cannot be used: {report}.{hints} Correct them{way_out}.")


def _zeros(ids: list[str], matcher: Matcher) -> str:
    for id_ in ids:
        if (at := matcher.padded(id_)) is not None:
            return (
                f" {id_!r} may be {matcher.names[at]!r} without its leading zeros: pass the "
                "original file's path, or read it with pandas.read_csv(..., dtype=str)."
            )
    return ""
