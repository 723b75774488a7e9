"""From what the user gives as a table to its columns: where it lies, and in which format."""

import copy
import csv
import gzip
import io
import itertools
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from streamkit.errors import LabelError, SourceError, StreamkitError
from streamkit.records.labels.delimited import read_delimited
from streamkit.records.labels.table import SAVE, Table, as_text, from_frame, from_values
from streamkit.sources import locate, surroundings
from streamkit.sources.fileset import FileSet
from streamkit.util.files import buffered
from streamkit.util.names import Names
from streamkit.util.optional import require_package
from streamkit.util.text import decode_text, examples, is_arrow_text

if TYPE_CHECKING:
    from pandas import DataFrame
    from pyarrow import ChunkedArray

TableSource: TypeAlias = "str | os.PathLike[str] | DataFrame | Mapping[Any, object]"

# Far above any table whose cells would fit in a notebook's RAM.
_LARGEST = 1 << 30

_CONSTANTS = {"Infinity": "inf", "-Infinity": "-inf", "NaN": "nan"}


def load(table: Any, source: FileSet, encoding: str | None) -> tuple[Table, str]:
    """The table, and what to call it."""
    if isinstance(table, str | os.PathLike):
        data, where = _bytes_of(os.fsdecode(table), source)
        return read_table(data, where, encoding), where
    if hasattr(table, "iloc"):
        is_frame = hasattr(table, "columns")
        read, where = from_frame(table if is_frame else table.to_frame()), "the DataFrame"
    elif isinstance(table, Mapping):
        read, where = from_values(["id", "label"], [list(table), list(table.values())]), "the dict"
    else:
        raise LabelError(f"A table is a path, DataFrame or dict, not a {type(table).__name__}.")
    read.typed = copy.deepcopy(read.typed)  # or only uncached samples would follow an edit
    return read, where


def of_training(where: str, encoding: str | None) -> tuple[Table, str] | None:
    """The training split's table, as ``train.csv`` is for ``val.csv``, and what to call it."""
    if surroundings.is_cut_off_from_training(where):
        raise LabelError("its table is not looked for on a server.")
    tables = surroundings.in_training(where) if "." in where and "://" not in where else []
    # Of several folds, the one with this table's number.
    tables.sort(
        key=lambda path: re.findall(r"\d", path) != re.findall(r"\d", os.path.abspath(where))
    )
    for path in tables:
        if path.endswith(os.path.splitext(where)[1]):
            return read_table(locate.read_file(path), path, encoding), path
    return None


def _bytes_of(path: str, source: FileSet) -> tuple[bytes, str]:
    within = path.replace("\\", "/")
    try:
        data = locate.read_file(path)
    except SourceError as error:
        if (near := locate.nearby(source, within)) is None:
            raise LabelError(
                f"The table {path} is not in or above {source.location}, and cannot be read "
                f"from here: {error}{_likely_meant(within, source)}"
            ) from None
        return near
    if not (os.path.isabs(path) or "://" in path or within.startswith(("./", "../", "~"))):
        _refuse_if_it_shadows(data, within, source)
    return data, path


def _likely_meant(path: str, source: FileSet) -> str:
    """The files of that name in other folders of the archive, or else those of that kind."""
    whole, name = FileSet(source.reader), posixpath.basename(path)
    extension = posixpath.splitext(name)[1]
    of_its_kind = [one for one in whole.names if extension and one.endswith(extension)]
    found = [one for one in of_its_kind if posixpath.basename(one) == name] or of_its_kind
    return f" {whole.location} has {examples(found, 3)}." if found else ""


def _refuse_if_it_shadows(data: bytes, path: str, source: FileSet) -> None:
    try:
        near = locate.nearby(source, path)
    except StreamkitError:  # it is not the one that is used
        return
    if near is not None and near[0] != data:
        raise LabelError(
            f"The table {path} in the current folder differs from {near[1]}. Write "
            f"{'./' + path!r} or {near[1]!r} as labels= or table=, to say which is meant."
        )


class _Number(str):
    """A number in JSON, as it is spelt there, since 1.10 may be an id."""


def read_table(data: bytes, where: str, encoding: str | None = None) -> Table:
    """Read delimited text, JSON Lines, Parquet or an Excel workbook's first sheet."""
    if data.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in data:
        return read_delimited(_sheet_as_text(data, where), where)
    data = _unpacked(data, where)
    if data.startswith(b"PAR1"):
        return _parquet(data, where)
    text = _text(data, where, encoding)
    if text.startswith("```"):  # copied from a chat or a README
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _records(text, where)
    return read_delimited(text, where)


def _text(data: bytes, where: str, encoding: str | None) -> str:
    if data.startswith((b"\xd0\xcf\x11\xe0", b"ARROW1")):
        raise LabelError(f"{where} is an old spreadsheet or another binary table. {SAVE}")
    text = decode_text(data, where, encoding)
    if "\0" in text:
        raise LabelError(
            f'{where} is not text. If it is, name its encoding, as in encoding="utf-16-le". {SAVE}'
        )
    return text.lstrip("\ufeff").rstrip("\x1a")


def _parquet(data: bytes, where: str) -> Table:
    arrow, parquet = require_package("pyarrow"), require_package("pyarrow.parquet")
    try:
        schema = parquet.read_schema(arrow.BufferReader(data))
        texts = [one.name for one in schema if is_arrow_text(one.type)]
        table = parquet.ParquetFile(arrow.BufferReader(data), read_dictionary=texts).read()
    except (arrow.ArrowException, OSError) as error:
        raise LabelError(f"{where} cannot be read as Parquet ({error}). Get a new copy.") from None
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    return from_values(names, (_cells_of(table[name]) for name in names))


def _cells_of(column: "ChunkedArray") -> Sequence[object]:
    """A Parquet column's cells. Repeats of a text share their bytes, as they do in the file."""
    if not is_arrow_text(getattr(column.type, "value_type", None)) or not len(column):
        return column.to_pylist()
    if not hasattr(coded := column.combine_chunks(), "dictionary"):  # but lists of text
        return column.to_pylist()
    distinct = Names.of(map(as_text, [*coded.dictionary.to_pylist(), None]))
    return distinct.take(coded.indices.cast("int64").fill_null(len(distinct) - 1).to_numpy())


def _sheet_as_text(data: bytes, where: str) -> str:
    """The first sheet as text, so that titles and blank rows are passed over as in any table."""
    openpyxl, text = require_package("openpyxl"), io.StringIO()
    try:
        if sum(one.file_size for one in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _LARGEST:
            raise ValueError("it unpacks to over 1 GiB")
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        (sheet := book.worksheets[0]).reset_dimensions()  # which some programs get wrong
        csv.writer(text, delimiter="\t").writerows(sheet.iter_rows(values_only=True))
    except MemoryError:
        raise
    except Exception as error:  # openpyxl raises whatever its parsers do
        raise LabelError(f"{where} cannot be read as a spreadsheet ({error}). {SAVE}") from None
    return text.getvalue()


def _records(text: str, where: str) -> Table:
    decoder = json.JSONDecoder(
        parse_int=_Number,
        parse_float=_Number,
        parse_constant=lambda constant: _Number(_CONSTANTS[constant]),
    )
    pieces = [text] if text.lstrip().startswith("[") else re.split(r"\r\n?|\n", text)
    records: list[dict[str, object]] = []
    for line, piece in enumerate(pieces, 1):
        try:
            value = decoder.decode(piece) if piece.strip() else []
        except (ValueError, RecursionError) as error:
            raise LabelError(f"Line {line} of {where} is not JSON ({error}). {SAVE}") from None
        records += value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise LabelError(f"{where} must hold one JSON object for each row. {SAVE}")
    header = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    return from_values(header, ([_cell(one.get(name)) for one in records] for name in header))


def _cell(value: object, is_nested: bool = False) -> object:
    """A whole cell stays text, as in a CSV file. Within a list or a record, numbers are numbers."""
    if isinstance(value, list):
        return [_cell(item, True) for item in value]
    if isinstance(value, dict):
        return {name: _cell(item, True) for name, item in value.items()}
    if is_nested and isinstance(value, _Number):
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value


def _unpacked(data: bytes, where: str) -> bytes:
    """The table inside `data`, or `data` itself if it is not packed."""
    if not data.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        return data
    try:
        with gzip.open(io.BytesIO(data)) if data[0] == 0x1F else _member(data, where) as file:
            table = bytearray()
            while len(table) <= _LARGEST and (block := file.read(1 << 20)):
                table += block
    except (LabelError, MemoryError):
        raise
    except Exception as error:  # each compression method has exceptions of its own
        raise LabelError(f"{where} cannot be unpacked ({error}). Get a new copy.") from None
    if len(table) > _LARGEST:
        raise LabelError(f"{where} unpacks to over 1 GiB. Pass the columns needed as a DataFrame.")
    return bytes(table)


def _member(data: bytes, where: str) -> io.BufferedIOBase:
    archive = zipfile.ZipFile(io.BytesIO(data))
    names = [
        name
        for name in archive.namelist()
        if not name.endswith(("/", ".DS_Store")) and not name.startswith("__MACOSX/")
    ]
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise LabelError(f"{where} is a spreadsheet. Save it as CSV, or pass a DataFrame.")
    if len(names) != 1:
        raise LabelError(f"{where} holds {len(names)} files. Name one, as in {where}/train.csv.")
    return buffered(archive.open(names[0]))
