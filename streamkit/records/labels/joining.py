"""Joining a label table to files."""

import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from streamkit.errors import LabelError, StreamkitError
from streamkit.records.labels.catalog import (
    Catalog,
    Labelling,
    TargetColumns,
    require_the_same_numbers,
)
from streamkit.records.labels.guessing import doubt_about
from streamkit.records.labels.ids import ABSENT, AMBIGUOUS, Matcher
from streamkit.records.labels.reading import TableSource, load, of_training, read_table
from streamkit.records.labels.table import Table, to_numbers
from streamkit.records.labels.targets import (
    blank,
    depend_on_the_rows,
    encode_column,
    encode_columns,
    kind_and_column,
)
from streamkit.sources import locate
from streamkit.sources.fileset import FileSet
from streamkit.sources.surroundings import possibly_with
from streamkit.util.names import Names
from streamkit.util.text import examples

T = TypeVar("T")
Columns = dict[str, Names]
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")


class Joined(NamedTuple):
    """Each row's position among the files, and why no column became the labels, if so."""

    picked: np.ndarray
    catalog: Catalog
    doubt: str


def join(
    labelling: Labelling,
    source: FileSet,
    names: Names,
    *,
    aliases: Names | None = None,
    infer_target: bool = True,
    repeats: bool = False,
) -> Joined:
    """The table's rows for these files, in its order. One given by name is sought near `source`.

    With `repeats`, the rows of one file need not agree.
    """
    key, target, classes, drop = labelling.key, labelling.target, labelling.classes, labelling.drop
    read, where = load(labelling.given, source, labelling.encoding)
    matcher = Matcher(names, aliases, source.location)
    is_headless = _header_is_a_row(read, matcher.in_any_split())
    columns = _named(read, is_headless, where)
    typed = {n: read.typed[i] for i in read.typed for n in columns if columns[n] is read.columns[i]}
    keyed = {name: cells for name, cells in columns.items() if name not in typed} or columns
    of_features = [find_column(columns, name, where) for name in labelling.features]
    keyed = {n: c for n, c in keyed.items() if not any(c is one for one in of_features)} or keyed
    ids = _infer_key(keyed, matcher, where) if key is None else find_column(columns, key, where)
    others = {n: c for n, c in columns.items() if c is not ids and not _UNNAMED.fullmatch(n)}
    features = [spelling_of(others, name, where) for name in labelling.features]
    candidates = {name: cells for name, cells in others.items() if name not in features}
    kind, chosen = _choose(columns, candidates, target, infer_target, where)
    name = next(iter(chosen), "")
    has_lists = kind in ("", "tags") and name in typed and _are_nested(typed[name])
    doubt = (
        ""
        if target is not None or has_lists or not chosen
        else doubt_about(name, chosen[name], where)
    )
    if doubt:
        chosen = {}

    found = matcher.find(ids)
    if any(read.columns[i] is ids for i in read.parsed):  # 7 may have been 007
        found[[matcher.padded(id_) is not None for id_ in ids]] = AMBIGUOUS
    empty = np.zeros(len(ids), bool)
    if has_lists:
        empty[:] = [cell is None for cell in typed[name]]
    elif kind != "list" or drop:  # among several findings, a blank is NaN
        for cells in chosen.values():
            empty |= blank(cells, read.separator)
    rows = _keep(ids, found, empty, matcher, drop, where)
    del matcher
    keys, picked = ids.take(rows), found[rows]
    if not repeats:
        compared = chosen if infer_target else others
        _require_agreement(picked, keys, [cells.take(rows) for cells in compared.values()], where)

    catalog = Catalog.unlabelled(keys, classes)
    if kind == "list":
        kept = {name: cells.take(rows) for name, cells in chosen.items()}
        catalog = Catalog(keys, *encode_columns(kept, classes, where, read.separator))
    elif chosen:
        labels = typed[name] if has_lists else chosen[name]
        encode = partial(
            encode_column, name=name, kind=kind, location=where, separator=read.separator
        )
        own = encode(labels.take(rows), classes=classes)
        if classes is None and depend_on_the_rows(*own):
            # The rows that have no file are often those of another split.
            shared = (
                encode(labels.take(np.flatnonzero(~empty)), classes=None)[1] if drop else own[1]
            )
            column = _LabelColumn(name, kind, is_headless, labelling.encoding)
            shared = column.as_in_training(shared, where)
            column.require_agreement(shared, where)
            if shared != own[1]:
                own = encode(labels.take(rows), classes=shared)
        catalog = Catalog(keys, *own)
    catalog.table_index = rows if read.index is None else read.index[rows]
    for name, cells in others.items():
        cells = cells if len(rows) == len(cells) else cells.take(rows)
        values = typed[name][rows] if name in typed else to_numbers(cells, read.separator)
        catalog.columns[name] = cells if values is None else values
    unlisted = np.ones(len(names), bool)
    unlisted[found[found >= 0]] = False
    # A DataFrame is often one fold's rows, while a file may have been cut short.
    if unlisted.any() and isinstance(labelling.given, str | os.PathLike):
        warnings.warn(
            f"Left out {unlisted.sum():,} of {len(names):,} files, which have no row in {where}: "
            f"{examples(names.take(unlisted), 3)}.",
            stacklevel=4,
        )
    return Joined(picked, catalog, doubt)


def header_of(table: TableSource, source: FileSet, encoding: str | None) -> list[str]:
    return load(table, source, encoding)[0].header


def find_column(columns: Mapping[str, T], name: str, where: str) -> T:
    """One column, whatever the case of its name or the spaces around it."""
    return columns[spelling_of(columns, name, where)]


def spelling_of(columns: Mapping[str, object], name: str, where: str) -> str:
    if (name := str(name)) in columns:
        return name
    alike = [real for real in columns if real.strip().casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise LabelError(
            f"{where} has {'more than one' if alike else 'no'} column {name!r}. "
            f"Choose from {examples(list(columns), 50)}."
        )
    return alike[0]


def _are_nested(values: np.ndarray) -> bool:
    return any(isinstance(value, list | tuple | dict | np.ndarray) for value in values)


class _LabelColumn(NamedTuple):
    """The column that holds the labels, as it is sought in the tables of other splits."""

    name: str
    kind: str
    is_headless: bool
    encoding: str | None

    def classes_in(self, table: Table, path: str) -> list[str]:
        cells = find_column(_named(table, self.is_headless, path), self.name, path)
        lists = [one for at, one in table.typed.items() if table.columns[at] is cells]
        labels = lists[0] if lists and _are_nested(lists[0]) else cells
        return encode_column(labels, self.name, self.kind, None, path, separator=table.separator)[1]

    def as_in_training(self, own: list[str], where: str) -> list[str]:
        """The classes of the training split's table. Without one, `own`."""
        try:
            if (found := of_training(where, self.encoding)) is None:
                return own
            theirs = self.classes_in(*found)
            if unknown := sorted(set(own) - set(theirs)):
                raise LabelError(f"{found[1]} lacks the classes {examples(unknown)}.")
        except LabelError as error:
            raise LabelError(
                f"The classes of {where} cannot be numbered as in the training split: {error} Pass "
                "classes= the same list to every split."
            ) from None
        return theirs

    def require_agreement(self, own: list[str], where: str) -> None:
        """Raise if a table that may be another split's gives a class another number."""
        for path in itertools.chain(*possibly_with([where] if "." in where else [])):
            theirs: list[str] = []
            with contextlib.suppress(StreamkitError):  # it has no such labels
                table = read_table(locate.read_file(path), path, self.encoding)
                theirs = self.as_in_training(self.classes_in(table, path), path)
            require_the_same_numbers(own, where, theirs, path)


def _require_agreement(picked: np.ndarray, keys: Names, columns: list[Names], where: str) -> None:
    """A file may have several rows, as in an oversampled table, if they say the same."""
    (repeated,) = np.nonzero(np.bincount(picked)[picked] > 1)
    said: dict[int, tuple[str, ...]] = {}
    rows = zip(repeated.tolist(), *(cells.take(repeated) for cells in columns), strict=True)
    odd = [at for at, *cells in rows if said.setdefault(picked.item(at), (*cells,)) != (*cells,)]
    if odd:
        raise LabelError(
            f"{where} has several rows for one file, which differ: "
            f"{examples(list(dict.fromkeys(keys.take(np.array(odd)))))}. Keep one row for each, "
            "or use StreamDataset: group_rows=True gives one sample for each file, and "
            'group_rows="each" one for each row.'
        )


def _named(table: Table, is_headless: bool, where: str) -> Columns:
    """The columns by name. Without a header, they are called 0, 1, 2 and so on."""
    header = table.header
    if is_headless:
        pairs = zip(header, table.columns, strict=True)
        table.columns = [Names.joined([Names.of([name]), cells]) for name, cells in pairs]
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


def _header_is_a_row(table: Table, matcher: Matcher) -> bool:
    """Whether one of its cells names a file, as those below it do."""
    if not (table.separator and all(table.header)):
        return False
    for name, cells in zip(table.header, table.columns, strict=True):
        # A column that pandas calls 0 is no reason to take a header for a row.
        if name.isdecimal() and name in cells and name != table.header[0]:
            continue
        if matcher.candidates(name) and (not cells or (matcher.find(cells[:20]) != ABSENT).any()):
            return True
    return False


def _infer_key(columns: Columns, matcher: Matcher, where: str) -> Names:
    """The column that names the most files, unless another names about as many different ones."""
    length = len(next(iter(columns.values())))
    matcher = matcher.in_any_split()  # or a column of numbers might beat another split's paths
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
    if isinstance(target, Iterable) and not isinstance(target, str):
        kind, wanted = "list", list(target)
    else:
        kind, name = kind_and_column(str(target), columns)
        wanted = [name]
    real = [spelling_of(columns, name, where) for name in wanted]
    if not real or len(set(real)) < len(real):
        raise LabelError(f"target= must list columns of {where} once each, not {wanted}.")
    return kind, {name: columns[name] for name in real}


def _keep(
    ids: Names, found: np.ndarray, empty: np.ndarray, matcher: Matcher, drop: bool, where: str
) -> np.ndarray:
    """The rows with one file and a label."""
    faults = {
        "no file": found == ABSENT,
        "an ambiguous id": found == AMBIGUOUS,
        "an empty label": empty & (found >= 0),
    }
    bad = {fault: ids.take(rows) for fault, rows in faults.items() if rows.any()}
    rows = np.flatnonzero((found >= 0) & ~empty)
    if not bad:
        return rows
    report = "; ".join(f"{len(i):,} with {fault} ({examples(i, 3)})" for fault, i in bad.items())
    count = f"{len(ids) - len(rows):,} of {len(ids):,} rows"
    hints = ""
    if "no file" in bad:
        hints += f" The files are {examples(matcher.names, 3)}."
    for id_ in bad.get("an ambiguous id", ())[:1]:
        if len(files := [matcher.names[i] for i in matcher.candidates(id_)]) > 1:
            hints += f" {id_!r} could be {examples(files, 3)}: open one folder, or give paths."
    hints += _zeros(ids.take(np.flatnonzero(found < 0)[:100]), matcher)
    if drop and len(rows):
        warnings.warn(f"Dropped {count} of {where}: {report}.{hints}", stacklevel=5)
        return rows
    way_out = ", or pass drop_unmatched=True to leave them out" if len(rows) else ""
    raise LabelError(f"{count} of {where} cannot be used: {report}.{hints} Correct them{way_out}.")


def _zeros(ids: Iterable[str], matcher: Matcher) -> str:
    for id_ in ids:
        if (at := matcher.padded(id_)) is not None:
            return (
                f" {id_!r} may be {matcher.names[at]!r} without its leading zeros: pass the "
                "original file's path, or read it with pandas.read_csv(..., dtype=str)."
            )
    return ""
