"""Arrays whose first axis is the rows: in memory, in ``.npy`` files and in ``.npz`` files."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import IO, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from streamkit.errors import SampleError, SourceError
from streamkit.memory.budget.making import expect
from streamkit.records.columns.columns import Column, Kind, Rows, Values
from streamkit.sources import limits, saved
from streamkit.sources.archives import open_as_archive
from streamkit.sources.fileset import FileSet
from streamkit.sources.saved import InflatedParts
from streamkit.sources.storage import Storage, as_file, damaged_archive, digest, read_exactly
from streamkit.util.concurrency import stopping
from streamkit.util.names import Names
from streamkit.util.npy import npy_header
from streamkit.util.parsing import blaming

# Rows that cannot be read where they lie are copied about this many bytes at a time.
BLOCK = 32 << 20


class ArrayColumn(Column):
    """An array of `whole` shape."""

    dtype: np.dtype

    def __init__(self, whole: tuple[int, ...], dtype: np.dtype) -> None:
        self._count, self.shape = whole[0], whole[1:]
        self.dtype = dtype
        self.row_size = math.prod(self.shape) * dtype.itemsize
        self.kind = Kind.ARRAY if self.shape else Kind.SCALAR
        self._kept: Values | None = None

    def __len__(self) -> int:
        return self._count

    def rows(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def prepare(self) -> None:
        if self.kind is Kind.SCALAR and self._kept is None:
            self._kept = self.values()

    def cell(self, row: int) -> object:
        if self.kind is Kind.SCALAR:
            self.prepare()
            assert self._kept is not None
            return self._kept[row]
        expect(2 * self.row_size, "One row of an array")
        return _native(self.rows(row, row + 1))[0]

    def values(self) -> Values:
        expect(2 * self.row_size * len(self), "A column of labels")
        array = _native(self.rows(0, len(self)))
        if array.ndim == 1 and all(isinstance(one, str | bytes) for one in array[:100]):
            return Names.of(map(_as_text, array.tolist()))
        return array


class Rearranged:
    """Rows of an array that is stored in another order, from a copy that is made block by block.

    `slabs` gives, for a range of rows, all their numbers in consecutive slices of the second axis.
    """

    def __init__(
        self,
        storage: Storage,
        name: str,
        column: ArrayColumn,
        rows_together: int,
        slabs: Callable[[int, int], Iterator[np.ndarray]],
    ) -> None:
        self._column, self._slabs = column, slabs
        self._step = rows_together * max(1, BLOCK // max(1, rows_together * column.row_size))
        self._parts = InflatedParts(storage, name, self._write, self._weigh)

    def row(self, row: int) -> np.ndarray:
        (block, at), column = divmod(row, self._step), self._column
        data = self._parts.read(block, at * column.row_size, column.row_size)
        return np.frombuffer(data, column.dtype).reshape(1, *column.shape)

    def _weigh(self, block: int) -> int:
        return min(BLOCK, self._step * self._column.row_size)

    def _write(self, block: int, out: BinaryIO) -> None:
        start, written = block * self._step, 0
        for slab in self._slabs(start, min(start + self._step, len(self._column))):
            for at, row in enumerate(slab):
                out.seek(at * self._column.row_size + written)
                out.write(row.tobytes())
            written += slab[0].nbytes


class StoredArray(ArrayColumn):
    """An array that lies whole in a file, from `offset` on. The file is opened when needed."""

    def __init__(
        self,
        open_storage: Callable[[], Storage],
        offset: int,
        whole: tuple[int, ...],
        dtype: np.dtype,
        is_fortran: bool = False,
    ) -> None:
        super().__init__(whole, dtype)
        self._open_storage = open_storage
        self._offset = offset
        self._is_fortran = is_fortran and bool(self.shape)

    def prepare(self) -> None:
        if self._storage.size < self._offset + len(self) * self.row_size:
            raise damaged_archive(self._storage.location, "it ends before its last row")
        super().prepare()

    def rows(self, start: int, stop: int) -> np.ndarray:
        if self._is_fortran:
            return self._copy.row(start) if stop - start == 1 else next(self._gathered(start, stop))
        offset = self._offset + start * self.row_size
        data = read_exactly(self._storage, offset, (stop - start) * self.row_size)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape)

    def close(self) -> None:
        if "_storage" in vars(self):
            self._storage.close()

    @cached_property
    def _storage(self) -> Storage:
        return self._open_storage()

    @cached_property
    def _copy(self) -> Rearranged:
        return Rearranged(self._storage, "", self, 1, self._gathered)

    def _gathered(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """In Fortran's order, the first number of every row comes first, then the second."""
        width, data = self.dtype.itemsize, bytearray()
        for place in range(math.prod(self.shape)):
            at = self._offset + (place * len(self) + start) * width
            data += self._storage.read(at, (stop - start) * width)
        self._storage.verify()
        yield np.ndarray((stop - start, *self.shape), self.dtype, data, order="F")


class _InMemory(ArrayColumn):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self._array = array

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._array[start:stop]

    def prepare(self) -> None:
        """Nothing is kept, so that each cell is read as it is now."""

    def cell(self, row: int) -> object:
        if self.kind is not Kind.SCALAR:
            return super().cell(row)
        return _as_text(value) if isinstance(value := self._array[row], bytes) else value

    @property
    def may_be_edited(self) -> bool:
        return True

    def stamp(self, row: int) -> int:
        cell = self._array[row : row + 1]
        return zlib.crc32(digest(cell).encode() if cell.dtype.hasobject else cell.tobytes())


def is_array(value: object) -> bool:
    """Whether it is an array or tensor of numbers, as opposed to one of paths."""
    dtype = getattr(value, "dtype", None)
    is_numeric = dtype is not None and getattr(dtype, "kind", "f") in "biuf"
    return is_numeric and getattr(value, "ndim", 0) > 0


def rows_in_memory(arrays: Mapping[str, ArrayLike]) -> Rows:
    columns = {str(name): _InMemory(np.asarray(array)) for name, array in arrays.items()}
    return Rows("the array" if len(columns) == 1 else "the arrays", None, columns)


def rows_of_npy(storage: Storage) -> Rows:
    column = _column(as_file(storage), storage.location, already_open(storage))
    if column is None:
        raise SourceError(
            f"{storage.location} has no rows. Save an array with a row for each sample."
        )
    column.prepare()
    return Rows.of(storage, {"data": column})


def rows_of_npz(storage: Storage) -> Rows:
    """An array that is compressed is unpacked to scratch, once it is known to be needed."""
    members, columns = FileSet(open_as_archive(storage, None)), {}
    with blaming(storage.location, "an .npz file"), zipfile.ZipFile(as_file(storage)) as archive:
        for name in archive.namelist():
            if name.endswith(".npy") and (at := members.find(name)) >= 0:
                with archive.open(name) as file:
                    column = _column(
                        file, members.describe(at), partial(_sound_member, members, at)
                    )
                if column is not None:
                    columns[name.removesuffix(".npy")] = column
    return Rows.of(storage, columns)


def _sound_member(members: FileSet, at: int) -> Storage:
    """An array of an ``.npz``, checked once for each version of the file."""
    storage = members.storage_at(at)

    def read_through() -> saved.Arrays:
        try:
            with members.open(members.names[at]) as file:
                while file.read(1 << 20):
                    stopping.check()
        except SampleError:  # no row is to blame, so none may be skipped
            raise damaged_archive(storage.location, "its checksum does not match") from None
        return {"is_sound": np.array(True)}

    if not members.reader.opens_whole(at):  # or else unpacking has checked it
        saved.arrays_or_build(f"{storage.address} checksum", storage.identity(), read_through)
    return storage


class _Pickled(Column):
    """An array of objects, which is no obstacle until somebody wants it."""

    kind = Kind.OTHER

    def __init__(self, location: str, count: int) -> None:
        self._location, self._count = location, count

    def __len__(self) -> int:
        return self._count

    def prepare(self) -> None:
        raise SourceError(
            f"{self._location} holds pickled objects, which could run code and are never loaded. "
            "Save it as a plain array, for example with array.astype(str) or np.stack."
        )

    def cell(self, row: int) -> object:
        self.prepare()
        return None


def _column(file: IO[bytes], location: str, open_storage: Callable[[], Storage]) -> Column | None:
    """The array in an ``.npy`` file, or None if that holds a lone value."""
    with blaming(location, "a NumPy array"):
        shape, is_fortran, dtype = npy_header(file)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    if dtype.hasobject:
        return _Pickled(location, next(iter(shape), 1))
    if not shape or not math.prod(shape) * dtype.itemsize:
        return None
    limits.check_members(location, shape[0])
    return StoredArray(open_storage, file.tell(), shape, dtype, is_fortran)


def already_open(storage: Storage) -> Callable[[], Storage]:
    """A function that gives `storage`, for a `StoredArray`. Unlike a lambda, it can be pickled."""
    return partial(_itself, storage)


def _itself(storage: Storage) -> Storage:
    return storage


def _native(array: np.ndarray) -> np.ndarray:
    """A copy in the machine's byte order, which is the only one that torch takes."""
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
