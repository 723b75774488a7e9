"""The columns of a Parquet or Arrow file, with what ``datasets`` says of them in its metadata."""

import bisect
import contextlib
import itertools
import json
import os
import pickle
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import BinaryIO

import numpy as np

from streamkit.downloads.hub.repository import Features
from streamkit.errors import SampleError, SourceError
from streamkit.memory.budget.making import expect
from streamkit.records.columns.arrow_files import Arrow, GroupedFile, Leaf
from streamkit.records.columns.columns import Column, Kind, Rows, Values, joined_values
from streamkit.sources import locate
from streamkit.sources.folders import stamp_of
from streamkit.sources.saved import InflatedParts
from streamkit.sources.storage import digest, read_exactly
from streamkit.util.names import Names, narrow
from streamkit.util.optional import require_package
from streamkit.util.parsing import Parsed, blaming
from streamkit.util.text import examples, is_arrow_text

# Text that takes no more bytes a row than this is kept in RAM.
_SHORT = 256
_EXTENT = struct.Struct("<qq")
_LOOKED_AT = 16


def rows_of(file: GroupedFile, card: Features) -> Rows:
    """What the `card` of its repository says of a column overrides what the file does."""
    features = _features(file.schema)
    if len(set(file.schema.names)) < len(file.schema.names):
        raise SourceError(f"{file.storage.location} has two columns of one name. Rename one.")
    columns = {
        field.name: _column(
            file, field, _plain(features.get(field.name)), _plain(card.get(field.name))
        )
        for field in file.schema
        if not field.name.startswith("__index_level_")
    }
    rows = Rows.of(file.storage, columns)
    return replace(rows, identity=digest(rows.identity, card)) if card else rows


def _features(schema: Arrow) -> dict[str, Parsed]:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    return {}


def _plain(feature: Parsed) -> dict[str, Parsed]:
    """A feature, or that of the items if it is a list."""
    feature = feature[0] if isinstance(feature, list) and feature else feature
    feature = feature.get("feature", feature) if isinstance(feature, dict) else {}
    return feature if isinstance(feature, dict) else {}


def _class_names(feature: Features) -> list[str] | None:
    return list(map(str, names)) if isinstance(names := feature.get("names"), list) else None


def _column(file: GroupedFile, field: Arrow, own: Features, card: Features) -> Column:
    types, kind = require_package("pyarrow").types, _decoded(field.type)
    is_file = types.is_struct(kind) and {one.name for one in kind} == {"bytes", "path"}
    if is_file or "binary" in str(kind).partition("<")[0]:
        return _Files(file, (field.name, "bytes") if is_file else (field.name,), card or own)
    written, names = _class_names(own) or [], _class_names(card) or _class_names(own)
    holds_text = is_arrow_text(getattr(kind, "value_type", kind))
    reader = _NumberedText if names and holds_text else _Text if is_arrow_text(kind) else _Cells
    column = reader(file, (field.name,))
    column.class_names = names
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if is_number or (is_arrow_text(kind) and names):
        column.kind = Kind.SCALAR
    # A card may rename a class, but a name that has moved leaves two readings of the numbers.
    known = set(names or ())
    if any(old != new and old in known for old, new in zip(written, names or (), strict=False)):
        raise SourceError(
            f"{file.storage.location} numbers the classes of {field.name!r} as "
            f"{examples(written)}, and its card as {examples(names or ())}. Correct the card, or "
            "open the files by a glob, which goes by their own names."
        )
    return column


def _decoded(kind: Arrow) -> Arrow:
    """The type of the values, if `kind` is that of a dictionary."""
    return kind.value_type if require_package("pyarrow").types.is_dictionary(kind) else kind


class _Cells(Column):
    """A cell that cannot be read where it lies comes from a plain copy of its group."""

    kind = Kind.OTHER

    def __init__(self, file: GroupedFile, leaf: Leaf) -> None:
        self._file = file
        self._leaf = leaf
        self._bounds = [0, *itertools.accumulate(file.group_sizes)]
        self._copies: InflatedParts | None = None
        self._kept: Values | None = None
        self._integer_type: type[np.integer] | None = None

    def __len__(self) -> int:
        return self._bounds[-1]

    def prepare(self) -> None:
        if self.kind is Kind.SCALAR and self._kept is None:
            values = self.values()
            # Pixels and labels are mostly written as int64, at eight times what they need.
            if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.min() >= 0:
                self._integer_type, values = values.dtype.type, narrow(values)
            self._kept = values

    def cell(self, row: int) -> object:
        if self.kind is not Kind.SCALAR:
            return pickle.loads(self._copied(*self._place(row)))  # which we wrote ourselves
        self.prepare()
        assert self._kept is not None
        return self._integer_type(self._kept[row]) if self._integer_type else self._kept[row]

    def numbers(self) -> list[np.ndarray] | None:
        self.prepare()
        is_plain = isinstance(self._kept, np.ndarray) and self._kept.dtype.kind in "iufb"
        return [np.asarray(self._kept)] if is_plain else None

    def values(self) -> Values:
        pieces = list(self._all_pieces())
        if pieces and self.kind is Kind.SCALAR and not any(piece.null_count for piece in pieces):
            return np.concatenate([piece.to_numpy(zero_copy_only=False) for piece in pieces])
        return np.fromiter(itertools.chain(*map(_as_python, pieces)), object, len(self))

    def _all_pieces(self) -> Iterator[Arrow]:
        for group, size in enumerate(self._file.group_sizes):
            if size:
                yield from self._pieces(group)

    def _pieces(self, group: int) -> Iterator[Arrow]:
        count = 0
        for piece in self._file.pieces(group, self._leaf):
            count += len(piece)
            yield piece.dictionary_decode() if hasattr(piece, "dictionary_decode") else piece
        with blaming(self._file.storage.location, "a table"):
            if count != self._file.group_sizes[group]:
                raise ValueError(f"column {self._leaf[0]!r} has {count:,} rows in group {group}")

    def _place(self, row: int) -> tuple[int, int]:
        """A row's group, and its position in that."""
        group = bisect.bisect_right(self._bounds, row) - 1
        return group, row - self._bounds[group]

    def _copied(self, group: int, at: int) -> bytearray:
        if self._copies is None:
            what = repr((self._leaf, self.class_names) if self.class_names else self._leaf)
            self._copies = InflatedParts(self._file.storage, what, self._write, self._weigh)
        offset, count = _EXTENT.unpack(self._copies.read(group, _EXTENT.size * at, _EXTENT.size))
        expect(2 * count, self._file.storage.location)
        return self._copies.read(group, offset, count)

    def _weigh(self, group: int) -> int:
        return self._file.weight(group, self._leaf)

    def _write(self, group: int, out: BinaryIO) -> None:
        """The offset and length of each cell, and then the cells."""
        out.seek(_EXTENT.size * self._file.group_sizes[group])
        extents = self._write_cells(group, out)
        require_package("pyarrow").default_memory_pool().release_unused()
        out.seek(0)
        out.write(extents.astype("<i8").tobytes())

    def _write_cells(self, group: int, out: BinaryIO) -> np.ndarray:
        cells = (data for piece in self._pieces(group) for data in self._as_bytes(piece))
        return np.array([(out.tell(), out.write(data)) for data in cells])

    def _as_bytes(self, piece: Arrow) -> Iterator[bytes]:
        return map(pickle.dumps, _as_python(piece))


class _Text(_Cells):
    """Text, which is kept in RAM if it is short, with repeats sharing their bytes."""

    @cached_property
    def kind(self) -> Kind:  # type: ignore[override]
        most = _SHORT * len(self)
        if sum(map(self._weigh, range(len(self._file.group_sizes)))) > most:
            return Kind.OTHER
        # Repeats are stored once, so only reading them shows how long they are.
        totals = itertools.accumulate(piece.nbytes for piece in self._all_pieces())
        return Kind.SCALAR if all(total <= most for total in totals) else Kind.OTHER

    def values(self) -> Values:
        parts = []
        for piece in self._all_pieces():
            coded = piece.dictionary_encode(null_encoding="encode")
            distinct = coded.dictionary.to_pylist()
            words = np.array(distinct, object) if piece.null_count else Names.of(distinct)
            parts.append(words.take(coded.indices.to_numpy()))
        return joined_values(parts) if parts else np.empty(0, object)


class _NumberedText(_Cells):
    """Class names, or lists of them, as their positions in `class_names`."""

    def _pieces(self, group: int) -> Iterator[Arrow]:
        arrow = require_package("pyarrow")
        numbers = {name: number for number, name in enumerate(self.class_names or ())}

        def number_of(cell: str | list[str] | None) -> object:
            if isinstance(cell, list):
                return list(map(number_of, cell))
            if cell is not None and cell not in numbers:
                raise SourceError(
                    f"{self._file.storage.location} has the label {cell!r}, which is not among "
                    f"the classes in its card: {examples(list(numbers))}. Correct the card, or "
                    "open the files by a glob."
                )
            return None if cell is None else numbers[cell]

        kind = arrow.int64() if self.kind is Kind.SCALAR else arrow.list_(arrow.int64())
        for piece in super()._pieces(group):
            yield arrow.array(list(map(number_of, piece.to_pylist())), kind)


class _Files(_Cells):
    """Encoded files, each as its bytes or as a record of bytes and path."""

    def __init__(self, file: GroupedFile, leaf: Leaf, feature: Features) -> None:
        super().__init__(file, leaf)
        self._paths: _Cells | None = None
        if len(leaf) > 1:
            record = file.schema.field(leaf[0]).type
            is_text = is_arrow_text(_decoded(record.field("path").type))
            self._paths = (_Text if is_text else _Cells)(file, (leaf[0], "path"))
        self._extents: dict[int, np.ndarray | None] = {}
        self._stated = {"Image": Kind.IMAGE, "Audio": Kind.AUDIO}.get(str(feature.get("_type")))
        self.rate = rate if isinstance(rate := feature.get("sampling_rate"), int) else None

    @cached_property
    def kind(self) -> Kind:  # type: ignore[override]
        some = filter(None, map(self._stored, range(min(len(self), _LOOKED_AT))))
        return self._stated or Kind.of_bytes(next(some, b""))

    def prepare(self) -> None:
        """Each group waits until it is wanted."""

    def cell(self, row: int) -> object:
        return self._stored(row) or self._by_path(row)

    def values(self) -> Values:
        return Column.values(self)

    def names(self) -> Names | None:
        paths = self._paths.values() if self._paths is not None else None
        return paths if isinstance(paths, Names) else None

    @cached_property
    def may_be_edited(self) -> bool:
        """Whether any of its paths may lead to a file. Most are only the names of their bytes."""
        folder = os.path.dirname(self._file.storage.address)
        if self._paths is None or not os.path.isdir(folder):
            return False
        paths = {str(path) for path in self._paths.values()}
        folders = {os.path.dirname(path) for path in paths} - {""}
        is_below = any(os.path.isdir(os.path.join(folder, one)) for one in folders)
        return is_below or not paths.isdisjoint(os.listdir(folder))

    def stamp(self, row: int) -> int:
        if not (self._paths is not None and self.may_be_edited):
            return 0
        folder = os.path.dirname(self._file.storage.address)
        try:
            return stamp_of(os.stat(os.path.join(folder, str(self._paths.cell(row)))))
        except (OSError, ValueError):  # which reading it reports
            return 0

    def _stored(self, row: int) -> bytes:
        group, at = self._place(row)
        if group not in self._extents:
            self._extents[group] = self._file.extents(group, self._leaf)
        if (extents := self._extents[group]) is None:
            return bytes(self._copied(group, at))
        offset, count = extents[at].tolist()
        expect(2 * count, self._file.storage.location)
        return read_exactly(self._file.storage, offset, count)

    def _write_cells(self, group: int, out: BinaryIO) -> np.ndarray:
        start = out.tell()
        if (extents := self._file.copy(group, self._leaf, out)) is not None:
            return extents
        out.seek(start)
        return super()._write_cells(group, out)

    def _as_bytes(self, piece: Arrow) -> Iterator[bytes]:
        return (value.as_py() or b"" for value in piece)

    def _by_path(self, row: int) -> bytes | None:
        if not (path := self._paths is not None and self._paths.cell(row)):
            return None
        folder = os.path.dirname(self._file.storage.address)
        real = os.path.realpath(os.path.join(folder, str(path).replace("\0", "")))
        if not (real.startswith(folder + os.sep) and os.path.isfile(real)):
            raise SampleError(
                f"Row {row} of {self._file.storage.location} has no bytes, only the path {path!r}, "
                "which is no file within its folder. Move the files there, or write the dataset "
                "with save_to_disk, which puts them in."
            )
        return locate.read_file(real)


def _as_python(piece: Arrow) -> Iterator[object]:
    """Lists of numbers become arrays of their own type, unless they are ragged or have gaps."""
    types, inner = require_package("pyarrow").types, piece.type
    while hasattr(inner, "value_type"):
        inner = inner.value_type
    holds_numbers = inner is not piece.type and (
        types.is_integer(inner) or types.is_floating(inner)
    )
    if not holds_numbers:
        return iter(piece.to_pylist())
    return (_as_array(cell.values, inner) if cell.is_valid else None for cell in piece)


def _as_array(items: Arrow, kind: Arrow) -> object:
    """One cell's lists of numbers of this `kind`. Python's numbers take many times the room."""
    flat, shape = items, [len(items)]
    while hasattr(flat, "value_lengths") and len(flat) and not flat.null_count:
        if len(lengths := flat.value_lengths().unique()) > 1:
            return items.to_pylist()
        shape.append(lengths[0].as_py())
        flat = flat.flatten()
    if flat.type == kind and not flat.null_count:
        return flat.to_numpy().reshape(shape).copy()
    with contextlib.suppress(ValueError, TypeError):  # a gap among floats becomes NaN
        return np.array(items.to_pylist(), kind.to_pandas_dtype())
    return items.to_pylist()
