"""Somebody else's dataset, as records."""

import contextlib
from functools import cached_property
from typing import Protocol, cast, runtime_checkable

import numpy as np
from torch.utils.data import IterableDataset, Subset, TensorDataset

from streamkit.errors import LabelError
from streamkit.records.records import Records
from streamkit.tables.catalog import Catalog, encode
from streamkit.util.names import Names


class MapDataset(Protocol):
    """What torch calls a map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


@runtime_checkable
class Catalogued(Protocol):
    """One of our own datasets."""

    def __streamkit_catalog__(self) -> Catalog: ...


class ForeignRecords(Records[object]):
    """Row `i` is ``dataset[i]``, which is decoded already."""

    owns_values = False

    def __init__(self, dataset: MapDataset) -> None:
        self.dataset = dataset
        self.name = type(dataset).__name__
        self.user_code = [self.name]
        self.computes = type(dataset) not in (list, tuple, range, TensorDataset)
        self._count = len(dataset)

    @cached_property
    def catalog(self) -> Catalog:
        return catalog_of(self.dataset).take(np.arange(self._count))  # it may have grown since

    def __len__(self) -> int:
        return self._count

    def read(self, row: int) -> object:
        return self.dataset[row]

    def decode(self, row: int, raw: object, spare: object) -> object:
        return raw

    def identity(self) -> str:
        # Folds and splits of one size are often given one cache_key.
        return f"foreign {self.catalog.digest().hexdigest()}"

    def explain(self) -> str:
        return f"{self.name}[index]"

    def describe(self, row: int) -> str:
        return f"sample {row} of {self.name}"


def require_map_style(dataset: object, user: str) -> None:
    mapped = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if mapped and not isinstance(dataset, str | IterableDataset):
        return
    kind = type(dataset).__name__
    hint = "For a folder or archive, pass sk.ImageDataset(path)"
    if kind == "Fold":
        hint = "Pass fold.train or fold.val"
    raise TypeError(f"{user} needs a dataset with a length and an index, not a {kind}. {hint}.")


def catalog_of(dataset: MapDataset) -> Catalog:
    """Keys and labels, from the attributes where datasets customarily keep them."""
    if issubclass(type(dataset), Catalogued):  # by its class: a wrapper may pass attributes on
        assert isinstance(dataset, Catalogued)
        return dataset.__streamkit_catalog__()
    if isinstance(dataset, Subset):
        return catalog_of(cast(MapDataset, dataset.dataset)).take(
            np.asarray(dataset.indices, np.int64)
        )
    keys = Names.of(map(str, range(len(dataset))))
    targets = getattr(dataset, "targets", getattr(dataset, "labels", None))
    with contextlib.suppress(LabelError, TypeError, ValueError):
        values = np.asarray(targets).tolist()
        found, classes = encode(values, keys, None, "")
        named = [str(name) for name in getattr(dataset, "classes", ())]
        return Catalog(keys, found, classes if isinstance(values[0], str) else named or classes)
    return Catalog.unlabelled(keys)
