"""Somebody else's dataset as records, and finding its labels without going through its samples."""

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from streamkit.errors import LabelError
from streamkit.records.labels.catalog import UNLABELLED, Catalog, encode
from streamkit.records.records import Records
from streamkit.util.concurrency.interrupts import exposed, shielded
from streamkit.util.generators import generators_kept
from streamkit.util.names import Names
from streamkit.util.objects import class_in, is_from

# An attribute called ``labels`` is compared with this many samples before it is believed.
_CHECKED = 12
_USUAL_COLUMNS = "label", "labels"
_NOT_LABELS = LabelError, TypeError, ValueError
_LOOKUPS = {list, tuple, range, dict, np.ndarray, torch.Tensor, TensorDataset}
# The classes of these modules only index their arrays. Watching them for draws would take as long.
_OVER_ARRAYS = "torchvision.datasets.cifar", "torchvision.datasets.mnist"
_TRANSFORMS = "transform", "target_transform"


class MapDataset(Protocol):
    """What torch calls a map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class Catalogued(Protocol):
    """One of our own datasets."""

    def __streamkit_catalog__(self) -> Catalog: ...


class _Found(NamedTuple):
    """A label for each sample, and the names of integer ones."""

    values: list[Any]
    names: list[str]


def is_catalogued(dataset: object) -> TypeGuard[Catalogued]:
    return hasattr(type(dataset), "__streamkit_catalog__")  # a wrapper may pass attributes on


class ForeignRecords(Records[object]):
    """Row `i` is ``dataset[i]``, which is decoded already."""

    owns_values = False

    def __init__(self, dataset: MapDataset) -> None:
        self.dataset: Any = dataset
        self.name = type(dataset).__name__
        self.user_code = {self.name: dataset}
        self._count = len(dataset)

    @property
    def computes(self) -> bool:  # type: ignore[override]
        return not is_lookup(self.dataset)  # which changes when it is given a transform

    @cached_property
    def catalog(self) -> Catalog:  # type: ignore[override]
        return catalog_of(self.dataset).take(np.arange(self._count))  # it may have grown since

    def __len__(self) -> int:
        return self._count

    def has_another_length(self) -> bool:
        return len(self.dataset) != self._count

    def renewed(self) -> "ForeignRecords":
        return ForeignRecords(self.dataset)

    def read(self, row: int) -> object:
        return self.dataset[row]

    def decode(self, row: int, raw: object, spare: object) -> object:
        return raw

    def identity(self) -> str:
        return "foreign"  # the dataset is the user's code, whose contents are told apart elsewhere

    def explain(self) -> str:
        return f"{self.name}[index]"

    def describe(self, row: int) -> str:
        return f"sample {row} of {self.name}"


def is_lookup(dataset: object) -> bool:
    """Whether its samples are only looked up, so that no code of the user's makes them."""
    if type(dataset) is Subset:
        return is_lookup(dataset.dataset)
    method = getattr(type(dataset), "__getitem__", None)
    module = getattr(method, "__globals__", {}).get("__name__")
    if module not in _OVER_ARRAYS or hasattr(dataset, "__getitems__"):
        return type(dataset) in _LOOKUPS
    own = vars(dataset)  # a subclass may lack these attributes, or compute them
    has_no_transform = all(own.get(name, True) is None for name in _TRANSFORMS)
    return has_no_transform and {type(own.get("data")), type(own.get("targets"))} <= _LOOKUPS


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


def catalog_of(dataset: Any) -> Catalog:
    """Keys and labels. The labels are all -1 if none can be found."""
    if is_catalogued(dataset):
        return dataset.__streamkit_catalog__()
    if isinstance(dataset, Subset):
        return catalog_of(dataset.dataset).take(np.asarray(dataset.indices, np.int64))
    return _as_catalog(len(dataset), _find(dataset))


def catalog_from_attribute(dataset: MapDataset, name: str) -> Catalog:
    """Keys, and as labels whatever the attribute `name` holds, with no look at the samples."""
    return _as_catalog(len(dataset), _in_attribute(dataset, name))


def _as_catalog(count: int, found: _Found | None) -> Catalog:
    keys = Names.of(map(str, range(count)))
    if found is not None:
        with contextlib.suppress(*_NOT_LABELS):
            is_text = isinstance(found.values[0], str)
            own = sorted(set(found.values)) if is_text else None  # its Cat and cat are two classes
            targets, classes = encode(found.values, keys, own, "")
            return Catalog(keys, targets, classes if is_text else found.names or classes)
    return Catalog.unlabelled(keys)


def _find(dataset: Any) -> _Found | None:
    if is_catalogued(dataset):
        catalog = dataset.__streamkit_catalog__()
        is_labelled = (catalog.targets != UNLABELLED).any()
        return _Found(catalog.targets.tolist(), catalog.classes) if is_labelled else None
    if isinstance(dataset, Subset):
        whole = _find(dataset.dataset)
        return whole and whole._replace(values=[whole.values[at] for at in dataset.indices])
    if found := _in_attribute(dataset, "targets"):
        return found
    if isinstance(dataset, ConcatDataset):
        return _joined([_find(part) for part in dataset.datasets])
    if is_from("datasets", dataset):
        return _in_column(dataset)
    found = _in_attribute(dataset, "labels")
    return found if found and _samples_agree(dataset, found.values) else None


def _in_attribute(dataset: MapDataset, name: str) -> _Found | None:
    with contextlib.suppress(*_NOT_LABELS):
        values = np.asarray(getattr(dataset, name, None))
        if values.ndim and len(values) == len(dataset) > 0:
            return _Found(values.tolist(), [str(one) for one in getattr(dataset, "classes", ())])
    return None


def _joined(parts: Sequence[_Found | None]) -> _Found | None:
    found = [part for part in parts if part is not None]
    if len(found) < len(parts):
        return None
    names = found[0].names if all(part.names == found[0].names for part in found) else []
    return _Found([value for part in found for value in part.values], names)


def _in_column(dataset: Any) -> _Found | None:
    """A Hugging Face dataset's column with the usual name, or else its one ``ClassLabel``."""
    features = dataset.features
    classed = [name for name in features if class_in("datasets", features[name]) == "ClassLabel"]
    usual = [name for name in _USUAL_COLUMNS if "int" in getattr(features.get(name), "dtype", "")]
    if not (columns := usual or (classed if len(classed) == 1 else [])):
        return None
    # Without its format, which may be a transform that decodes every image.
    values = dataset.with_format(None).select_columns(columns[0])[:][columns[0]]
    names = getattr(features[columns[0]], "names", [])
    return _Found([UNLABELLED if value is None else value for value in values], list(names))


def _samples_agree(dataset: MapDataset, labels: list[Any]) -> bool:
    """Whether one field of the samples holds these labels, or a number for each name."""
    picked = np.unique(np.linspace(0, len(labels) - 1, _CHECKED).astype(int)).tolist()
    try:
        with shielded(), generators_kept(), exposed():
            fields = [_small_fields(dataset[index]) for index in picked]
    except Exception:  # a bad sample is reported when it is asked for
        return False
    stated = [labels[index] for index in picked]
    columns = ([one.get(name) for one in fields] for name in fields[0])
    if not isinstance(stated[0], str):
        return any(all(map(_are_equal, column, stated)) for column in columns)
    are_classes = 2 * len(set(map(str, labels))) <= len(labels)
    return any(column == stated or (are_classes and _number(stated, column)) for column in columns)


def _small_fields(sample: object) -> dict[object, object]:
    """A sample's numbers, vectors and text, by their key or position."""
    if not isinstance(sample, Mapping | tuple | list):
        return {}
    fields: dict[object, object] = {}
    for name, value in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
        if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim <= 1:
            fields[name] = value.tolist()
        elif isinstance(value, numbers.Number | str | list):
            fields[name] = value
    return fields


def _are_equal(given: Any, stated: Any) -> bool:
    with contextlib.suppress(*_NOT_LABELS):
        if isinstance(stated, int) and np.size(given) > 1:  # one-hot, perhaps smoothed
            return bool(np.argmax(given) == stated and np.isclose(np.sum(given), 1))
        return np.size(given) == np.size(stated) and np.allclose(np.ravel(given), np.ravel(stated))
    return False


def _number(names: list[str], given: list[object]) -> bool:
    """Whether `given` has one integer for each name, and another for every other."""
    if not all(isinstance(value, int) for value in given):
        return False
    return len(set(zip(names, given, strict=True))) == len(set(names)) == len(set(given))
