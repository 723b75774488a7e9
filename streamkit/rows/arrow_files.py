"""Parquet and Arrow files, as groups of rows that pyarrow can only read in order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from streamkit.rows.columns import blaming
from streamkit.rows.parquet_pages import locate_values
from streamkit.sources import unpack
from streamkit.sources.storage import Storage, as_file
from streamkit.util.optional import require_package

# One of pyarrow's objects. It has no type hints.
Arrow: TypeAlias = Any
# A column's name, and that of the field within it if it holds records.
Leaf = tuple[str] | tuple[str, str]

_BYTES_AT_ONCE = 4 << 20
_BUFFER = 1 << 20


class GroupedFile(ABC):
    """`group_sizes` has the rows of each group."""

    storage: Storage
    schema: Arrow
    group_sizes: list[int]

    @abstractmethod
    def pieces(self, group: int, leaf: Leaf) -> Iterator[Arrow]:
        """A group's values, as arrays of a few megabytes."""

    @abstractmethod
    def weight(self, group: int, leaf: Leaf) -> int:
        """About the bytes of those values."""

    @abstractmethod
    def extents(self, group: int, leaf: Leaf) -> np.ndarray | None:
        """The offset and length of each binary value, if they all lie in the file as they are."""


class ParquetFile(GroupedFile):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._footer = None
        with blaming(storage.location, "Parquet"):
            file = self._open()
            self._footer, self.schema = file.metadata, file.schema_arrow
            self.group_sizes = [self._group(at).num_rows for at in range(file.num_row_groups)]
            self._paths = [file.schema.column(at).path for at in range(len(file.schema))]

    def pieces(self, group: int, leaf: Leaf) -> Iterator[Arrow]:
        rows = max(1, _BYTES_AT_ONCE * self.group_sizes[group] // max(1, self.weight(group, leaf)))
        with blaming(self.storage.location, "Parquet"):
            wanted = {"row_groups": [group], "columns": [".".join(leaf)], "use_threads": False}
            for batch in self._open().iter_batches(min(rows, 1 << 16), **wanted):
                yield _at(batch, leaf)

    def weight(self, group: int, leaf: Leaf) -> int:
        name, chunks = ".".join(leaf), self._group(group)
        inside = (at for at, path in enumerate(self._paths) if f"{path}.".startswith(f"{name}."))
        return sum(chunks.column(at).total_uncompressed_size for at in inside)

    def extents(self, group: int, leaf: Leaf) -> np.ndarray | None:
        assert self._footer is not None
        at = self._paths.index(".".join(leaf))
        chunk, column = self._group(group).column(at), self._footer.schema.column(at)
        if chunk.compression != "UNCOMPRESSED" or chunk.has_dictionary_page or chunk.file_path:
            return None
        if column.physical_type != "BYTE_ARRAY" or chunk.data_page_offset < 0:
            return None
        place = chunk.data_page_offset, chunk.total_compressed_size, self.group_sizes[group]
        return locate_values(self.storage.read, *place, has_levels=column.max_definition_level > 0)

    def _group(self, group: int) -> Arrow:
        assert self._footer is not None
        return self._footer.row_group(group)

    def _open(self) -> Arrow:
        return require_package("pyarrow.parquet").ParquetFile(
            as_file(self.storage), metadata=self._footer, buffer_size=_BUFFER, pre_buffer=False
        )


class IpcFile(GroupedFile):
    """What ``save_to_disk`` writes, or Feather. It has no index, so it is one group.

    It is mapped while it is gone through, so that only the columns that are wanted are read.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = unpack.on_local_disk(storage)
        with blaming(storage.location, "Arrow"):
            self.schema = _reader(self._mapped()).schema
            self.group_sizes = [sum(batch.num_rows for batch in _batches(self._mapped()))]

    def pieces(self, group: int, leaf: Leaf) -> Iterator[Arrow]:
        with blaming(self.storage.location, "Arrow"):
            for batch in _batches(self._mapped()):
                yield _checked(batch, leaf)

    def weight(self, group: int, leaf: Leaf) -> int:
        return min(sum(piece.nbytes for piece in self.pieces(group, leaf)), self.storage.size)

    def extents(self, group: int, leaf: Leaf) -> np.ndarray | None:
        arrow, whole, found = require_package("pyarrow"), self._mapped(), []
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

    def _mapped(self) -> Arrow:
        self.storage.verify()
        with require_package("pyarrow").memory_map(self.storage.address) as file:
            return file.read_buffer()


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
