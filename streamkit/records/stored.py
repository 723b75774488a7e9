"""Where one field of each sample is stored: in a file of its own, or in a cell of a column."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streamkit.decode.decoders import Decoder
from streamkit.errors import SourceError
from streamkit.memory.budget.making import expect
from streamkit.records.columns.columns import Column, Rows
from streamkit.records.row_choices import beside
from streamkit.sources.fileset import ArchiveReader, FileSet
from streamkit.sources.merged import MergedReader
from streamkit.sources.storage import Storage


class StoredField(ABC):
    """One field of every sample, before decoding. Any thread or worker process may read it.

    Attributes:
        members: Each row's position among the files or cells, or -1 if it has none.
        count: How many files or cells there are, whether or not a row has them.
        identity: Text that changes with the files or cells, unless `edits` does.
        may_be_edited: Whether they can change while `identity` stays.
        storages: The archives or files of rows that hold them.
        shape: Of each cell, if they are arrays.
    """

    source: FileSet | Rows
    members: np.ndarray
    count: int
    identity: str
    storages: Sequence[Storage]
    shape: tuple[int, ...] = ()

    @property
    @abstractmethod
    def may_be_edited(self) -> bool: ...

    @abstractmethod
    def read(self, row: int) -> object:
        """The row's bytes if they are encoded, None if it has nothing, and else its value."""

    @abstractmethod
    def edits(self, rows: np.ndarray) -> np.ndarray:
        """A number for each row that changes when its file or cell is edited."""

    @abstractmethod
    def length(self, row: int, decoder: Decoder, sample_name: str) -> float:
        """The length that the header of the row's bytes states."""

    def file_name(self, row: int) -> str:
        """The row's file, for messages. Empty for a cell, which goes by its sample's name."""
        return ""


class Series(NamedTuple):
    """The files of a field that has several for each key, each beside the first of its key."""

    firsts: np.ndarray
    members: np.ndarray

    @classmethod
    def among(cls, keys: Mapping[int, str], first_of: Mapping[str, int]) -> "Series":
        pairs = np.array(sorted((first_of[key], member) for member, key in keys.items()), np.int64)
        return cls(*pairs.reshape(-1, 2).T.copy())

    def of(self, first: int) -> np.ndarray:
        return self.members[slice(*self.firsts.searchsorted([first, first + 1]))]


class InFiles(StoredField):
    """A file for each sample. With `series`, `read` lists the bytes and name of each of several."""

    def __init__(self, files: FileSet, members: np.ndarray, series: Series | None = None) -> None:
        self.source = self.files = files
        self.members = members
        self.count = len(files)
        self.identity = files.identity
        self._series = series
        self.storages = _archives_in(files)

    @property
    def may_be_edited(self) -> bool:
        return self.files.may_be_edited

    def take(self, rows: np.ndarray) -> "InFiles":
        return InFiles(self.files, self.members[rows], self._series)

    def present(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The positions of the files that these rows have."""
        members = self.members[rows]
        return members[members >= 0]

    def read(self, row: int) -> object:
        if (member := self.members.item(row)) < 0:
            return None
        if self._series is None:
            return self.files.read_at(member)
        slices = self._series.of(member).tolist()
        expect(int(self.files.sizes[slices].sum()), self.file_name(row))
        return [(self.files.read_at(at), self.files.describe(at)) for at in slices]

    def edits(self, rows: np.ndarray) -> np.ndarray:
        members = self.members[rows]
        if self._series is not None:
            return np.array([self.files.edits(self._series.of(m)).sum() for m in members], np.int64)
        edits = np.zeros(len(rows), np.int64)
        edits[members >= 0] = self.files.edits(members[members >= 0])
        return edits

    def length(self, row: int, decoder: Decoder, sample_name: str) -> float:
        if (member := self.members.item(row)) < 0:
            return 0
        with self.files.open(self.files.names[member]) as file:
            return decoder.length(file, self.file_name(row))

    def file_name(self, row: int) -> str:
        return self.files.describe(self.members.item(row))


def _archives_in(files: FileSet) -> list[Storage]:
    if isinstance(files.reader, MergedReader):
        return [storage for part in files.reader.parts for storage in _archives_in(part)]
    return [files.reader.storage] if isinstance(files.reader, ArchiveReader) else []


class InColumn(StoredField):
    """A cell of the column `name` for each sample. It must have as many cells as `main`."""

    def __init__(self, rows: Rows, main: Column, name: str, members: np.ndarray) -> None:
        if not len(main):
            raise SourceError(f"{rows.location} has no rows. Check that it is the right file.")
        self.source = self.rows = rows
        self.storages = rows.storages
        self.column = beside(rows, main, name)
        self.members = members
        self.count, self.shape = len(self.column), self.column.shape
        self.identity = f"{rows.identity or os.urandom(16).hex()} {name!r}"

    @property
    def may_be_edited(self) -> bool:
        return self.column.may_be_edited

    def read(self, row: int) -> object:
        return self.column.cell(self.members.item(row))

    def edits(self, rows: np.ndarray) -> np.ndarray:
        return np.array(
            [hash(self.column.stamp(at)) for at in self.members[rows].tolist()], np.int64
        )

    def length(self, row: int, decoder: Decoder, sample_name: str) -> float:
        data = self.read(row)
        return decoder.length(io.BytesIO(data), sample_name) if isinstance(data, bytes) else 0
