"""Somebody else's dataset, as records."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset, TensorDataset

from streamkit.records.foreign_labels import (
    MapDataset,
    catalog_of,
    first_release_catalog,
    is_catalogued,
)
from streamkit.records.records import Records
from streamkit.tables.catalog import Catalog

# From rows, a list of samples or whatever else the user's collate function takes.
BatchReader = Callable[[list[int]], Any]


class ForeignRecords(Records[object]):
    """Row `i` is ``dataset[i]``, which is decoded already. With `keys`, ``dataset[keys[i]]``."""

    owns_values = False

    def __init__(self, dataset: MapDataset, keys: Sequence[object] | None = None) -> None:
        self.dataset: Any = dataset
        self.keys = keys
        self.name = type(dataset).__name__
        self.user_code = [self.name]
        self.computes = type(dataset) not in (list, tuple, range, TensorDataset)
        self._count = len(dataset if keys is None else keys)

    @cached_property
    def catalog(self) -> Catalog:
        return catalog_of(self.dataset).take(np.arange(self._count))  # it may have grown since

    def __len__(self) -> int:
        return self._count

    def read(self, row: int) -> object:
        return self.dataset[self._key(row)]

    def read_batch(self, rows: list[int]) -> object:
        return self.dataset.__getitems__([self._key(row) for row in rows])

    def are_the_same_as(self, other: object) -> bool:
        if not isinstance(other, ForeignRecords) or other.dataset is not self.dataset:
            return False
        return self.keys is None and other.keys is None and len(other) == len(self)

    def decode(self, row: int, raw: object, spare: object) -> object:
        return raw

    def identity(self) -> str:
        # Folds and splits of one size are often given one cache_key.
        catalog = first_release_catalog(self.dataset).take(np.arange(self._count))
        return f"foreign {catalog.digest().hexdigest()}"

    def explain(self) -> str:
        return f"{self.name}[index]"

    def describe(self, row: int) -> str:
        return f"sample {self._key(row)} of {self.name}"

    def _key(self, row: int) -> object:
        return row if self.keys is None else self.keys[row]


def require_map_style(dataset: object, user: str) -> None:
    mapped = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if mapped and not isinstance(dataset, str | IterableDataset):
        return
    kind = type(dataset).__name__
    hint = "For a folder or archive, pass sk.ImageDataset(path)"
    if kind == "Fold":
        hint = "Pass fold.train or fold.val"
    if isinstance(dataset, IterableDataset):
        kind, hint = f"{kind}, which is an IterableDataset", "Only sk.Loader takes one"
    raise TypeError(f"{user} needs a dataset with a length and an index, not a {kind}. {hint}.")


def reads_batches(dataset: object) -> bool:
    """Whether it has a ``__getitems__`` that would not bypass a ``__getitem__`` of its own."""
    if type(dataset) is Subset:  # which always has one
        return reads_batches(dataset.dataset)
    if is_catalogued(dataset):  # ours would only go through the samples one by one
        return False
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return vars(kind).get("__getitems__") is not None
    return False
