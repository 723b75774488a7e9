"""Parquet and Arrow files, as groups of rows that pyarrow can only read in order."""

import collections
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from streamkit.records.columns.parquet_pages import Body, Chunk
from streamkit.sources.saved import is_on_local_disk, on_local_disk
from streamkit.sources.storage import LocalFile, Storage, as_file, read_exactly
from streamkit.util.optional import require_package
from streamkit.util.parsing import blaming

# One of pyarrow's objects. It has no type hints.
Arrow: TypeAlias = Any
# A column's name, and that of the field within it if it holds records.
Leaf = tuple[str] | tuple[str, str]

_BYTES_AT_ONCE = 4 << 20
_ROWS_AT_ONCE = 1 << 16
_BUFFER = 1 << 20
# While pyarrow reads a value, it holds its levels of nesting, and the value in two forms.
_BYTES_A_VALUE = 16
# What text is allowed for where only the part that differs from the row before is stored.
_LONGEST_WITH_PREFIX = 1 << 14
_FEW_ROWS = 64


class GroupedFile(ABC):
    """A file whose rows lie in groups. `group_sizes` has the rows of each group."""

    storage: Storage
    schema: Arrow
    group_sizes: list[int]

    @abstractmethod
    def pieces(self, group: int, leaf: Leaf) -> Iterator[Arrow]:
        """A group's values, as arrays of a few megabytes."""

    @abstractmethod
    def weight(self, group: int, leaf: Leaf) -> int:
        """About the bytes of those values as they are stored, where repeats may count once."""

    @abstractmethod
    def extents(self, group: int, leaf: Leaf) -> np.ndarray | None:
        """The offset and length of each binary value, if they all lie in the file as they are."""

    def copy(self, group: int, leaf: Leaf, out: BinaryIO) -> np.ndarray | None:
        """Inflate binary values into `out`, if that takes less RAM than `pieces`. Gives extents."""
        return None


class ParquetFile(GroupedFile):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._footer: Arrow = None
        # Making a reader takes time for every column, so each is used again.
        self._idle_readers: dict[bool, list[Arrow]] = {}
        with blaming(storage.location, "Parquet"):
            file = self._open()
            self._footer, self.schema = file.metadata, file.schema_arrow
            self.group_sizes = [self._group(at).num_rows for at in range(file.num_row_groups)]
            # For each column or field, the positions of the stored columns that it is made of.
            self._inside: dict[str, list[int]] = collections.defaultdict(list)
            for at in range(len(file.schema)):
                parts = file.schema.column(at).path.split(".")
                for name in itertools.accumulate(parts, "{}.{}".format):
                    self._inside[name].append(at)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_idle_readers": {}}

    def pieces(self, group: int, leaf: Leaf) -> Iterator[Arrow]:
        with blaming(self.storage.location, "Parquet"), self._reader() as reader:
            rows = self._rows_at_once(group, leaf)
            for batch in reader.iter_batches(rows, [group], [".".join(leaf)], use_threads=False):
                yield _at(batch, leaf)

    def weight(self, group: int, leaf: Leaf) -> int:
        return sum(stored.total_uncompressed_size for stored in self._stored(group, leaf))

    def extents(self, group: int, leaf: Leaf) -> np.ndarray | None:
        chunk, codec = self._chunk(group, leaf)
        if chunk is None or codec != "uncompressed":
            return None
        return chunk.locate(lambda at, size, _: Body(self.storage.read, at, at + size))

    def copy(self, group: int, leaf: Leaf, out: BinaryIO) -> np.ndarray | None:
        (chunk, codec), arrow = self._chunk(group, leaf), require_package("pyarrow")
        most = self.weight(group, leaf)

        whole = _mapped(self.storage) if is_on_local_disk(self.storage) else None

        def unpack(at: int, size: int, inflated: int | None) -> Body:
            # Mapped pages give way to anything, so then only what is inflated takes up RAM.
            data = read_exactly(self.storage, at, size) if whole is None else whole[at : at + size]
            if inflated is not None:
                if inflated > most:
                    raise ValueError
                try:
                    data = arrow.decompress(data, inflated, codec)
                except (OSError, arrow.ArrowException):
                    raise ValueError from None
            start, plain = out.tell(), memoryview(data)
            out.write(plain)
            return Body(lambda at, count: bytes(plain[at - start :][:count]), start, out.tell())

        return None if chunk is None else chunk.locate(unpack)

    def _stored(self, group: int, leaf: Leaf) -> list[Arrow]:
        """What the footer says of each stored column that `leaf` is made of."""
        return list(map(self._group(group).column, self._inside[".".join(leaf)]))

    def _rows_at_once(self, group: int, leaf: Leaf) -> int:
        """As many rows as take a few megabytes once read, however well they were packed."""
        count, columns = self.group_sizes[group], self._stored(group, leaf)
        size = sum(one.total_uncompressed_size + _BYTES_A_VALUE * one.num_values for one in columns)
        # Where rows are large as it is, their dictionary is too large to read twice.
        if _rows_that_fit(count, size) > _FEW_ROWS:
            size += sum(one.num_values * self._longest_repeat(group, one) for one in columns)
        return _rows_that_fit(count, size)

    def _longest_repeat(self, group: int, stored: Arrow) -> int:
        """The most bytes that one value of a stored column can take without adding to its size."""
        size: int = stored.total_uncompressed_size
        if stored.physical_type == "FIXED_LEN_BYTE_ARRAY":
            return int(self._footer.schema.column(self._inside[stored.path_in_schema][0]).length)
        if stored.physical_type != "BYTE_ARRAY":
            return 0
        if "DELTA_BYTE_ARRAY" in stored.encodings:
            return min(size, _LONGEST_WITH_PREFIX)
        if not {"PLAIN_DICTIONARY", "RLE_DICTIONARY"} & set(stored.encodings):
            return 0
        if size * stored.num_values <= _BYTES_AT_ONCE:
            return size
        # The first row comes with the whole dictionary.
        with self._reader(keeps_dictionaries=True) as reader:
            batches = reader.iter_batches(1, [group], [stored.path_in_schema], use_threads=False)
            return _longest_in_dictionaries(next(batches).column(0))

    def _chunk(self, group: int, leaf: Leaf) -> tuple[Chunk | None, str]:
        """A group's part of a column if that is of bytes, and what it is compressed with."""
        with blaming(self.storage.location, "Parquet"):
            at = self._inside[".".join(leaf)][0]
            stored, column = self._group(group).column(at), self._footer.schema.column(at)
        start = stored.dictionary_page_offset or stored.data_page_offset
        if column.physical_type != "BYTE_ARRAY" or stored.file_path or start < 0:
            return None, ""
        size, count = stored.total_compressed_size, self.group_sizes[group]
        chunk = Chunk(self.storage.read, start, size, count, column.max_definition_level)
        return chunk, stored.compression.lower().replace("lz4", "lz4_raw")

    def _group(self, group: int) -> Arrow:
        return self._footer.row_group(group)

    @contextlib.contextmanager
    def _reader(self, keeps_dictionaries: bool = False) -> Iterator[Arrow]:
        """A reader that nobody else is using."""
        idle = self._idle_readers.setdefault(keeps_dictionaries, [])
        try:
            reader = idle.pop()
        except IndexError:
            reader = self._open(keeps_dictionaries)
        yield reader
        idle.append(reader)

    def _open(self, keeps_dictionaries: bool = False) -> Arrow:
        as_dictionaries = range(self._footer.num_columns) if keeps_dictionaries else None
        return require_package("pyarrow.parquet").ParquetFile(
            as_file(self.storage),
            metadata=self._footer,
            read_dictionary=as_dictionaries,
            buffer_size=_BUFFER,
            pre_buffer=False,
            page_checksum_verification=True,
        )


class IpcFile(GroupedFile):
    """What ``save_to_disk`` writes, or Feather. It has no index, so it is one group.

    It is mapped while it is gone through, so that only the columns that are wanted are read.
    """

    storage: LocalFile

    def __init__(self, storage: Storage) -> None:
        self.storage = on_local_disk(storage)
        with blaming(storage.location, "Arrow"):
            self.schema = _reader(_mapped(self.storage)).schema
            self.group_sizes = [sum(batch.num_rows for batch in _batches(_mapped(self.storage)))]

    def pieces(self, group: int, leaf: Leaf) -> Iterator[Arrow]:
        for column in self._in_each_batch(leaf):
            size = column.nbytes + len(column) * _longest_in_dictionaries(column)
            rows = _rows_that_fit(len(column), size)
            yield from (column.slice(at, rows) for at in range(0, len(column), rows))

    def weight(self, group: int, leaf: Leaf) -> int:
        return min(sum(column.nbytes for column in self._in_each_batch(leaf)), self.storage.size)

    def extents(self, group: int, leaf: Leaf) -> np.ndarray | None:
        arrow, whole, found = require_package("pyarrow"), _mapped(self.storage), []
        with blaming(self.storage.location, "Arrow"):
            for piece in (_checked(batch, leaf) for batch in _batches(whole) if batch.num_rows):
                width = {arrow.binary(): np.int32, arrow.large_binary(): np.int64}.get(piece.type)
                if width is None or piece.null_count:
                    return None
                _, offsets, data = piece.buffers()
                if not 0 <= (start := data.address - whole.address) < whole.size:  # compressed
                    return None
                bounds = np.frombuffer(offsets, width)[piece.offset :][: len(piece) + 1]
                found.append(np.stack([start + bounds[:-1].astype(np.int64), np.diff(bounds)], 1))
        return np.concatenate(found) if found else None

    def _in_each_batch(self, leaf: Leaf) -> Iterator[Arrow]:
        with blaming(self.storage.location, "Arrow"):
            for batch in _batches(_mapped(self.storage)):
                yield _checked(batch, leaf)


def _rows_that_fit(count: int, size: int) -> int:
    """How many to read at once, of `count` rows that take `size` bytes."""
    return max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * count // max(1, size)))


def _longest_in_dictionaries(array: Arrow) -> int:
    """The bytes of the longest text or binary value in a dictionary, at any depth of `array`."""
    arrow = require_package("pyarrow")
    if isinstance(array, arrow.StructArray):
        return max(map(_longest_in_dictionaries, array.flatten()), default=0)
    if hasattr(array, "values"):
        return _longest_in_dictionaries(array.values)
    plain = arrow.string(), arrow.large_string(), arrow.binary(), arrow.large_binary()
    if not (isinstance(array, arrow.DictionaryArray) and array.type.value_type in plain):
        return 0
    lengths = require_package("pyarrow.compute").binary_length(array.dictionary)
    return int(np.max(lengths.drop_null().to_numpy(), initial=0))


def _mapped(file: LocalFile) -> Arrow:
    return require_package("pyarrow").py_buffer(file.mapped())


def _reader(whole: Arrow) -> Arrow:
    ipc = require_package("pyarrow.ipc")
    return (ipc.open_file if whole[:6].to_pybytes() == b"ARROW1" else ipc.open_stream)(whole)


def _batches(whole: Arrow) -> Iterator[Arrow]:
    reader = _reader(whole)
    if hasattr(reader, "get_batch"):
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(reader)


def _checked(batch: Arrow, leaf: Leaf) -> Arrow:
    """Arrow trusts the offsets in a file, and would read beyond it."""
    batch.column(leaf[0]).validate()
    (piece := _at(batch, leaf)).validate(full=True)
    return piece


def _at(batch: Arrow, leaf: Leaf) -> Arrow:
    column = batch.column(leaf[0])
    column = getattr(column, "storage", column)  # of an extension type
    return column if len(leaf) == 1 else column.flatten()[column.type.get_field_index(leaf[1])]
