"""Text with a row on each line, and commas, tabs, semicolons, bars or spaces between its cells."""

import contextlib
import csv
import io
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np

from streamkit.errors import LabelError
from streamkit.records.labels.table import GAPS, Table
from streamkit.util.concurrency import interrupts
from streamkit.util.names import Names, encode

_WIDE_SPACE = re.compile(r"[^\S\0-\x7f]")
_NEWLINE, _SPACE = b"\n "

_SAMPLE, _SAMPLED_TEXT = 200, 1 << 20
# Cells are Python objects only this many at a time, and text is copied this many letters at a time.
_CELLS_AT_ONCE, _TEXT_AT_ONCE = 20_000, 1 << 18
_LIMIT_LOCK = threading.Lock()
_COMMENTS = re.compile(r"\s*(#(?!\S*\.\w{2,4}\b)[^\r\n]*[\r\n]\s*)+")
_NUMBER_OR_FILE = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?|.+\.[A-Za-z]\w{1,3}")
_USUAL_NAMES = {"id", "file", "filename", "file_name", "path", "image", "label", "class"}
_PATH_THEN_CELLS = re.compile(r"(.+?\.[A-Za-z]\w{1,4})(?:\s+(.*))?")


def read_delimited(text: str, where: str) -> Table:
    text = re.sub(r"\Asep=.[\r\n]", "\n", text)  # Excel's hint
    with _long_fields(), interrupts.exposed():
        text = _without_comments(text)
        if separator := _separator_among_plain_quotes(text):
            return _table(text, where, separator, 0, [], literal=True)
        separator, width, first = _layout(text[: 4 * _SAMPLED_TEXT])
        if separator == " " and (table := _with_spaces_in_cells(text)):
            return table
        return _table(text, where, separator, *(_header(first, width) if first else (0, [])))


def _without_comments(text: str) -> str:
    """The text with the comments at its top blanked, but for a last one that may be the header."""
    if not (found := _COMMENTS.match(text)):
        return text
    comments, rest = found[0].strip().splitlines(), text[found.end() :]
    separator, width, _ = _layout(rest[:_SAMPLED_TEXT])
    fitting = [len(row) == width for line in comments for _, row in _rows(line, separator)]
    may_be_the_header = all(fitting) if separator == " " else fitting[-1]
    if not may_be_the_header or _starts_with_a_header(rest, separator, comments[-1]):
        return "\n" * len(comments) + rest
    if all(fitting) and not comments[0].startswith("# "):  # they may be rows, with ids such as #1
        return text
    return "\n" * (len(comments) - 1) + f"{comments[-1]}\n{rest}"


def _starts_with_a_header(text: str, separator: str, comment: str) -> bool:
    """Whether no cell of the first row is like data, and one is unlike all the cells below it."""
    rows = [row for _, row in itertools.islice(_rows(text[:_SAMPLED_TEXT], separator), _SAMPLE)]
    in_comment = [cell.strip() for cell in comment.lstrip("# ").lower().split(separator)]
    comment_has_names = all(_USUAL_NAMES.intersection(cell.split("_")) for cell in in_comment)
    has_a_name = False
    for first, *below in itertools.zip_longest(*rows, fillvalue=""):
        if first and (first in below or _NUMBER_OR_FILE.fullmatch(first)):
            return False
        words = [
            cell for cell in (first, *below) if not (cell in GAPS or re.search(r"[\d.]", cell))
        ]
        stands_out = words == [first] and any(below) and not comment_has_names
        has_a_name = has_a_name or stands_out or first.lower() in _USUAL_NAMES
    return has_a_name


def _separator_among_plain_quotes(text: str) -> str:
    """A tab or bar, if each line has as many, and some cell's quotes are not those of CSV."""
    for separator in "\t|" if '"' in text else "":
        mark = re.escape(separator)
        if len(counts := {line.count(separator) for line in _lines(text) if line.strip()}) == 1:
            unlike_csv = rf'(?:^|[{mark}\r\n]) *"(?!(?:[^"{mark}\r\n]|"")*" *(?:[{mark}\r\n]|$))'
            is_csv = re.search('"[,;]"', text[:_SAMPLED_TEXT])  # with the mark inside its cells
            if counts != {0} and not is_csv and re.search(unlike_csv, text):
                return separator
    return ""


def _with_spaces_in_cells(text: str) -> Table | None:
    """Lines of unlike numbers of words: a path with spaces and then cells, or an id and text."""
    lines = [line.strip() for line in _lines(text) if line.strip()]
    lines = [line for line in lines if not _COMMENTS.fullmatch(line + "\n")]
    widths = {len(line.split()) for line in lines}
    if len(widths) <= 1 or any(line.startswith('"') for line in lines):
        return None
    if all(parts := [_PATH_THEN_CELLS.fullmatch(line) for line in lines]):
        rows = [[part[1], *(part[2] or "").split()] for part in parts if part]
        if len(set(map(len, rows))) == 1:
            return _headless(rows)
    # With all numbers, or two lengths above two, it is more likely a table that lacks some cells.
    has_words = any(re.search(r"\s.*[^\W\d]", line) for line in lines[1:])
    first, below = len(lines[0].split()), {len(line.split()) for line in lines[1:]}
    if not has_words or not (len(below) > 2 or (min(below) == 2 and first > 1)):
        return None
    rows = [[*line.split(None, 1), ""][:2] for line in lines]
    if first != 2:  # as a header, it would name other columns than these two
        return _headless(rows)
    return Table(rows[0], _headless(rows[1:]).columns, " ")


def _headless(rows: list[list[str]]) -> Table:
    columns = [Names.of(cells) for cells in zip(*rows, strict=True)]
    return Table([str(position) for position in range(len(columns))], columns)


def _stretches(text: str, start: int = 0) -> Iterator[str]:
    """The text from `start` on, in pieces of whole lines."""
    while start < len(text):
        stop = text.find("\n", start + _TEXT_AT_ONCE) + 1 or len(text)
        yield text[start:stop]
        start = stop


def _lines(text: str) -> Iterator[str]:
    for stretch in _stretches(text):
        yield from io.StringIO(stretch, newline=None)


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    with interrupts.shielded(), _LIMIT_LOCK:
        before = csv.field_size_limit(2**31 - 1)  # the limit is the whole process's
        try:
            yield
        finally:
            csv.field_size_limit(before)


def _rows(
    text: str, separator: str, strict: bool = False, literal: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number. With `literal`, quotes are text."""
    within = rf"[^{re.escape(separator)}\r\n]"
    padding = f" +(?!{within})"
    if separator != " " and not literal and re.search(f'"{padding}', text):
        # Strict parsing catches an unclosed quote, but would also refuse spaces after a closed one.
        quoted_cell = f'(?<!{within}) *"[^"]*(?:""[^"]*)*"'
        text = re.sub(f"({quoted_cell})(?:{padding})?", r"\1", text)
    lines = _lines(text)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    for row in reader:
        if any(cells := list(map(str.strip, row))):
            yield reader.line_num, cells


def _layout(text: str) -> tuple[str, int, list[list[str]]]:
    """The separator that gives most rows one width, that width, and the first rows."""
    best: tuple[str, int, list[list[str]]] = ",", 1, []
    score = 0.0
    for separator in "\t;,| ":
        if separator == " " and score:
            break
        rows = [row for _, row in itertools.islice(_rows(text, separator), _SAMPLE)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths or (widths.total() * 2 < len(rows) and len(rows[-1]) == 1):
            continue
        if separator == " " and len(rows[0]) == 1 and rows[0][0].isidentifier():
            continue  # one column, of names with spaces
        width, count = widths.most_common(1)[0]
        if count / len(rows) > score:
            best, score = (separator, width, rows), count / len(rows)
    return best


def _header(rows: list[list[str]], width: int) -> tuple[int, list[str]]:
    """The position of the header, below any titles, and its names."""
    for at, row in enumerate(rows[:-1]):
        if not any(row[1:]) or row[0].startswith("# ") and len(rows[at + 1]) != len(row):
            continue
        if len(row) >= width:
            return at, row
        below = rows[at + 1 :]
        if not any(any(other[len(row) :]) for other in below):  # trailing separators
            return at, row
        numbers = any(re.fullmatch(r"-?[\d.]+", cell) for cell in below[0])
        if len(row) == width - 1 and numbers:  # R and CelebA give the ids no name
            return at, ["", *row]
    return len(rows) - 1, rows[-1]


def _table(
    text: str, where: str, separator: str, at: int, header: list[str], literal: bool = False
) -> Table:
    """`at` counts the rows above the header. Without a `header`, it is the row there."""
    rows = _rows(text, separator, strict=True, literal=literal)
    pieces: list[list[Names]] = []
    cells: list[str] = []  # flat, since many lists keep the garbage collector busy
    line = 0
    try:
        for line, row in itertools.islice(rows, at + 1):  # noqa: B007 (an error gives the line)
            header = header or row
        width = len(header)
        if plain := _plain_pieces(text, line, separator, width):
            pieces, rows = plain, iter(())
        for line, row in rows:
            cells += row if len(row) == width else _fitted(row, width, separator, line, where)
            if len(cells) >= _CELLS_AT_ONCE:
                pieces.append([Names.of(cells[i::width]) for i in range(width)])
                cells = []
    except csv.Error as error:
        raise LabelError(
            f"{where} has a misplaced quote after line {line} ({error}). Close or double it."
        ) from None
    pieces.append([Names.of(cells[i::width]) for i in range(width)])
    return Table(header, [Names.joined(parts) for parts in zip(*pieces, strict=True)], separator)


def _plain_pieces(text: str, line: int, separator: str, width: int) -> list[list[Names]]:
    """The columns of each stretch after `line`, or nothing unless all rows are plain."""
    above = re.match(rf"(?:[^\r\n]*(?:\r\n|\r(?!\n)|\n)){{{line}}}", text)
    pieces = []
    for stretch in _stretches(text, above.end()) if above and width else ():
        if (columns := cut_into_columns(stretch, separator, width)) is None:
            return []
        pieces.append(columns)
    return pieces


def _fitted(row: list[str], width: int, separator: str, line: int, where: str) -> list[str]:
    if _COMMENTS.fullmatch(row[0] + "\n"):
        return []
    if any(row[width:]) or separator == " ":
        raise LabelError(
            f"Line {line} of {where} has {len(row)} cells, but the header has {width}. "
            f"Put quotes around cells that contain {separator!r}."
        )
    return (row + [""] * width)[:width]


def cut_into_columns(text: str, separator: str, width: int) -> list[Names] | None:
    """The columns of rows that need only cutting at each separator, which NumPy does at once.

    None if there is a quote, a space around a cell, or a row that is blank or not `width`.
    """
    if '"' in text or separator == " " or (not text.isascii() and _WIDE_SPACE.search(text)):
        return None
    blob = encode(text.replace("\r\n", "\n").rstrip("\n") + "\n")
    letters = np.frombuffer(blob, np.uint8)
    (ends,) = np.nonzero((letters == ord(separator)) | (letters == _NEWLINE))
    (last_cells,) = np.nonzero(letters[ends] == _NEWLINE)
    if b"\r" in blob or not np.array_equal(last_cells, np.arange(width - 1, len(ends), width)):
        return None
    starts = np.append(0, ends[:-1] + 1)
    is_padded = (letters[starts] <= _SPACE) | (letters[ends - 1] <= _SPACE)
    is_blank = np.diff(ends[last_cells], prepend=-1) == width
    if len(ends) % width or (is_padded & (ends > starts)).any() or is_blank.any():
        return None
    cells = Names(blob, starts, ends - starts)
    return [cells[column::width].compact() for column in range(width)]
