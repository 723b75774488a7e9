"""What a pipeline needs from any collection of samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from streamkit.decode.decoders import Decoder
from streamkit.decode.image import SpareResolution
from streamkit.decode.roles import Role
from streamkit.errors import LabelError
from streamkit.records.labels.catalog import Catalog
from streamkit.records.labels.joining import find_column
from streamkit.records.row_choices import beside
from streamkit.records.stored import InColumn, InFiles, StoredField
from streamkit.sources.storage import Storage, verify_unless_gone
from streamkit.util import stopwatch
from streamkit.util.concurrency import stopping
from streamkit.util.names import Names

Raw = TypeVar("Raw")
_LARGE_PRIME = 1_000_000_007
_VERIFIED_AT_ONCE = 64  # shards take turns, so that a batch costs the same however many there are


class Records(ABC, Generic[Raw]):
    """Samples before decoding, by *row*. Any thread or worker process may read them.

    A subclass sets `name` and `catalog`, and writes `read`, `decode` and `identity`. If it lists
    its fields in `stored`, then fetching ahead, noticing edits and closing are done for it.
    Everything else has a default that is right for samples which are read one at a time.

    Attributes:
        name: For messages.
        catalog: Keys, labels and columns, none of which needs decoding.
        stored: Where each field lies.
        decoders: The usual decoder of each stored field, which can tell its length.
        roles: What each field is. A field that is not listed has no known role.
        user_code: The user's own code that reading or decoding runs, by name.
        collate: What makes a batch of its samples, if they cannot be stacked.
    """

    name: str
    catalog: Catalog
    stored: Mapping[str, StoredField] = {}
    decoders: Mapping[str, Decoder | None] = {}
    roles: Mapping[Any, Role] = {}  # by key, or by position in a tuple
    user_code: Mapping[str, object] = {}
    collate: Callable[[list[Any]], object] | None = None

    # Only `ImageRecords` changes these.
    lone_images = False  # each sample is one image and nothing else
    loads_together = False  # `load_together` is worth asking
    # Only `FieldRecords` changes these, where rows that differ share a slot of the cache.
    late_fields: frozenset[str] = frozenset()  # what `decode` leaves to `with_row`
    late_fields_may_move = False  # some of those are lists or arrays, as boxes are
    # Only `ForeignRecords` changes these.
    computes = True  # samples are made and not just looked up, so they may be random
    owns_values = True  # samples are not the user's own objects, so they may be overwritten

    _verified = 0  # how often one of its files has been looked at for a change

    @abstractmethod
    def read(self, row: int) -> Raw:
        """One sample's raw values."""

    @abstractmethod
    def decode(self, row: int, raw: Raw, spare: SpareResolution | None) -> object:
        """The sample that `raw` stands for.

        With `spare`, a lone image is best given as `Pixels`, which may be that much reduced.
        """

    @abstractmethod
    def identity(self) -> str:
        """Text that changes with anything, apart from user code, that changes a sample."""

    def explain(self) -> str:
        """What reading and decoding a sample comes to, in a few words."""
        return "decoding"

    def __len__(self) -> int:
        return len(self.catalog.keys)

    def has_another_length(self) -> bool:
        """Whether samples have been added or removed since these records were made."""
        return False

    def renewed(self) -> "Records[Raw]":
        """The records as they are now that the user has changed their own code or objects."""
        return self

    def load(self, row: int, spare: SpareResolution | None = None) -> object:
        with stopping.stoppable():
            raw = self.read(row)
            stopwatch.lap(stopwatch.READ)
            sample = self.decode(row, raw, spare)
        stopwatch.lap(stopwatch.DECODE)
        return sample

    def with_row(self, row: int, fields: Mapping[str, object]) -> dict[str, object]:
        """A new dict of these decoded fields and the row's own."""
        raise NotImplementedError

    def load_together(self, rows: Sequence[int]) -> Mapping[int, object]:
        """Those of these samples that are quicker to load in one go, by row."""
        return {}

    def whole_batch(self, rows: np.ndarray) -> object | None:
        """These samples already stacked, if that can be done without making each."""
        return None

    def column(self, name: str) -> Names | np.ndarray:
        """One column of the table, or without a table one of the source's own."""
        if self.catalog.columns:
            return find_column(self.catalog.columns, name, self.name)
        for one in self.stored.values():
            if isinstance(one, InColumn):
                return beside(one.rows, one.column, name).values().take(one.members)
        raise LabelError(f"{self.name} has no table, so no column {name!r}. Pass an array.")

    def describe(self, row: int) -> str:
        return f"sample {self.catalog.keys[row]!r} of {self.name}"

    @property
    def slot_count(self) -> int:
        return len(self)

    def slots(self, rows: np.ndarray) -> np.ndarray:
        """Where a cache keeps these rows. Records of equal `identity` agree on what a slot is."""
        return rows

    @cached_property
    def file_columns(self) -> Mapping[str, InFiles]:
        """The fields that are files."""
        return {name: one for name, one in self.stored.items() if isinstance(one, InFiles)}

    @property
    def is_remote(self) -> bool:
        return any(column.files.is_remote for column in self.file_columns.values())

    @cached_property
    def is_lasting(self) -> bool:
        """False for arrays in memory, whose `identity` means nothing to another process."""
        return all(one.source.identity is not None for one in self.stored.values())

    @cached_property
    def may_be_edited(self) -> bool:
        return any(one.may_be_edited for one in self.stored.values())

    def edits(self, rows: np.ndarray) -> np.ndarray:
        """A number for each row that changes with it. It is 0 while `identity` vouches for it."""
        edits = np.zeros(len(rows), np.int64)
        for one in self.stored.values():
            if one.may_be_edited:
                # In a plain sum, two fields that swap their values would cancel out.
                edits = _LARGE_PRIME * edits + one.edits(rows)
        return edits

    def require_unchanged(self, rows: np.ndarray) -> None:
        """Raise for an edit that these records cannot follow, even if the rows are all cached."""
        storages, first = self._local_storages, self._verified
        self._verified += min(len(storages), max(len(rows), _VERIFIED_AT_ONCE))
        for turn in range(first, self._verified):
            verify_unless_gone(storages[turn % len(storages)])
        if self.may_be_edited and self.catalog.origin is not None:
            now, before = (labels[rows].tobytes() for labels in self.catalog.origin)
            if now != before:
                raise LabelError(
                    f"The labels of {self.name} have been edited in place since the dataset was "
                    "made, so they may not be those of its images. Make the dataset again."
                )

    @cached_property
    def _local_storages(self) -> list[Storage]:
        found = {id(each): each for one in self.stored.values() for each in one.storages}
        return [storage for storage in found.values() if not storage.is_remote]

    def fetch(self, rows: np.ndarray, now: bool) -> list[Future[None]]:
        """Start fetching remote files that are needed `now`, or by a later batch."""
        columns = self.file_columns.values()
        return [fetch for one in columns for fetch in one.files.ahead(one.present(rows), now)]

    def close(self) -> None:
        sources = {id(one.source): one.source for one in self.stored.values()}
        for source in sources.values():
            source.close()
