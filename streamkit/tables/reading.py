"""Tables, as people save them, read into columns of text."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamkit.errors import LabelError

if TYPE_CHECKING:
    from pandas import DataFrame

_SAMPLE = 200
_LIMIT_LOCK = threading.Lock()
_SAVE = "Save it as CSV in UTF-8, or read it yourself and pass the DataFrame."


@dataclass
class Table:
    """Columns of text. An empty cell, and the name of an unnamed column, is ``""``."""

    header: list[str]
    columns: list[list[str]]
    separator: str = ""  # only of delimited text, whose "header" may really be a first row
    parsed: frozenset[int] = frozenset()  # columns that pandas had turned into numbers


def read_table(data: bytes, where: str) -> Table:
    """Read delimited text or JSON Lines."""
    text = _text(data, where)
    if text.startswith("```"):  # copied from a chat or a README
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _records(text, where)
    with _long_fields():
        return _delimited(text, where)


def read_frame(frame: "DataFrame") -> Table:
    """Read a pandas DataFrame. Its index comes first, as in a file that pandas writes."""
    index = frame.index
    series = [index.get_level_values(level) for level in range(index.nlevels)]
    series += [frame.iloc[:, i] for i in range(frame.shape[1])]
    header = [str(name).strip() for name in frame.columns]
    levels = ["" if name is None or name in header else str(name) for name in index.names]
    header = levels + header
    columns = [
        ["" if gap else _cell(v) for v, gap in zip(s.tolist(), s.isna().tolist(), strict=True)]
        for s in series
    ]
    if levels == [""] and series[0].dtype.kind in "iu":  # row numbers must not pass for ids
        del header[0], columns[0], series[0]
    parsed = frozenset(i for i, s in enumerate(series) if s.dtype.kind in "iuf")
    return Table(header, columns, parsed=parsed)


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_cell, value))
    return "" if value is None else str(value).strip()


def _text(data: bytes, where: str) -> str:
    if data.startswith((b"PAR1", b"\xd0\xcf\x11\xe0", b"ARROW1")):
        raise LabelError(f"{where} is a spreadsheet or another binary table. {_SAVE}")
    encodings = ["utf-8", "cp1252"]
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text.lstrip("\ufeff").rstrip("\x1a")
    raise LabelError(f"{where} is not text in UTF-8, UTF-16 or Windows-1252. {_SAVE}")


def _records(text: str, where: str) -> Table:
    # Numbers keep their spelling, as they do in a CSV file.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    pieces = [text] if text.lstrip().startswith("[") else re.split(r"\r\n?|\n", text)
    records: list[dict[str, object]] = []
    for line, piece in enumerate(pieces, 1):
        try:
            value = decoder.decode(piece) if piece.strip() else []
        except (ValueError, RecursionError) as error:
            raise LabelError(f"Line {line} of {where} is not JSON ({error}). {_SAVE}") from None
        records += value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise LabelError(f"{where} must hold one JSON object for each row. {_SAVE}")
    header = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    return Table(header, [[_cell(record.get(name)) for record in records] for name in header])


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    with _LIMIT_LOCK:
        before = csv.field_size_limit(2**31 - 1)  # the limit is the whole process's
        try:
            yield
        finally:
            csv.field_size_limit(before)


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    lines: Iterator[str] = io.StringIO(text, newline=None)
    # Strict parsing catches an unclosed quote, but would also refuse spaces after a closed one.
    after_quote = re.compile(rf'" +(?={re.escape(separator)}|$)')
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif '" ' in text:
        lines = (after_quote.sub('"', line) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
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


def _delimited(text: str, where: str) -> Table:
    text = re.sub(r"\Asep=.[\r\n]", "\n", text)  # Excel's hint
    separator, width, first = _layout(text[: 1 << 22])
    at, header = _header(first, width) if first else (0, [])
    cells: list[str] = []  # flat, since a million lists keep the garbage collector busy
    line = 0
    try:
        for number, (line, row) in enumerate(_rows(text, separator, strict=True)):
            if number <= at:
                header = header or row
                continue
            if len(row) != len(header):
                if any(row[len(header) :]) or separator == " ":
                    raise LabelError(
                        f"Line {line} of {where} has {len(row)} cells, but the header has "
                        f"{len(header)}. Put quotes around cells that contain {separator!r}."
                    )
                row = (row + [""] * len(header))[: len(header)]
            cells += row
    except csv.Error as error:
        raise LabelError(
            f"{where} has a misplaced quote after line {line} ({error}). Close or double it."
        ) from None
    return Table(header, [cells[i :: len(header)] for i in range(len(header))], separator)
