"""A cache around somebody else's dataset."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from streamkit.datasets import preview, steps
from streamkit.datasets.base import BaseDataset
from streamkit.datasets.labels import Catalog, encode
from streamkit.datasets.prepared import PreparedDataset
from streamkit.errors import LabelError
from streamkit.sources.names import Names
from streamkit.units import Size


class CachedDataset(PreparedDataset):
    """``transform(dataset[i])``, with ``dataset[i]`` cached under the memory budget.

    Samples may be nested tuples, lists and dicts of arrays, tensors, PIL images and scalars. They
    come back as the types they went in as, and as copies that a transform may overwrite.

    Args:
        dataset: Any map-style dataset that always gives the same sample for an index.
        transform: Runs on every read, so put random augmentation here.
        cache_key: Also keep the samples on disk, under this name, across restarts. Change it
            whenever the data or the code that makes the samples changes, and give each dataset
            its own.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples for which `dataset` raises `SampleError`.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.

    Example::

        data = sk.CachedDataset(monai.data.Dataset(files, preprocess), augment)
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        cache_key: str | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
    ) -> None:
        require_map_style(dataset, "sk.CachedDataset")
        if random := [name for one in steps.held_by(dataset) for name in _random_steps(one)]:
            warnings.warn(
                f"The wrapped dataset's transform has random steps ({', '.join(random)}), whose "
                "first result would be cached and repeated every epoch. Move them to "
                "CachedDataset's own transform.",
                stacklevel=2,
            )
        self._dataset, self._transform = dataset, transform
        super().__init__(type(dataset).__name__, catalog_of(dataset), cache, on_error, max_skipped)
        # Folds and splits of one size are often given one key.
        content = None if cache_key is None else self._catalog.digest().hexdigest()
        self._open_cache(content, cache_key)

    def lengths(self, by: Any = None) -> np.ndarray:
        """As for other datasets, but by default what the wrapped one's ``lengths()`` gives.

        Example: ``data.lengths(lambda key: durations[int(key)])``.
        """
        if by is None and callable(own := getattr(self._dataset, "lengths", None)):
            by = np.asarray(own())[self._rows]
        return super().lengths(by)

    def _prepare(self, row: int) -> Any:
        return self._dataset[row]

    def _make(self, row: int) -> Any:
        sample = super()._make(row)
        # The dataset may hand out its own arrays, which a transform must not get to overwrite.
        return sample if self._transform is None else copy.deepcopy(sample)

    def _user_code(self) -> list[str]:
        return [self._name]

    def _explain(self) -> list[str]:
        after = "nothing" if self._transform is None else steps.describe(self._transform)
        return [f"cached:          {self._name}[index]", f"each sample:     {after}"]

    def _picture(self, row: int) -> Image.Image:
        return preview.picture(self._prepare(row))


def require_map_style(dataset: Any, user: str) -> None:
    mapped = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not mapped or isinstance(dataset, str | IterableDataset):
        kind, hint = type(dataset).__name__, "For a folder or archive, pass sk.ImageDataset(path)"
        hint = "Pass fold.train or fold.val" if kind == "Fold" else hint
        raise TypeError(f"{user} needs a dataset with a length and an index, not a {kind}. {hint}.")


def catalog_of(dataset: Any) -> Catalog:
    """Keys and labels, from the attributes where datasets customarily keep them."""
    if isinstance(dataset, BaseDataset):
        return dataset._catalog.take(dataset._rows)
    if isinstance(dataset, Subset):
        return catalog_of(dataset.dataset).take(np.asarray(dataset.indices, np.int64))
    keys = Names.of(map(str, range(len(dataset))))
    targets = getattr(dataset, "targets", getattr(dataset, "labels", None))
    with contextlib.suppress(LabelError, TypeError, ValueError):
        values = np.asarray(targets).tolist()
        found, classes = encode(values, keys, None, "")
        named = [str(name) for name in getattr(dataset, "classes", ())]
        return Catalog(keys, found, classes if isinstance(values[0], str) else named or classes)
    return Catalog.unlabelled(keys)


def _random_steps(transform: Any) -> list[str]:
    if isinstance(children := getattr(transform, "transforms", None), list | tuple):
        return [name for child in children for name in _random_steps(child)]
    monai = any(kind.__name__ == "RandomizableTrait" for kind in type(transform).__mro__)
    chancy = steps.is_from("albumentations", transform) and getattr(transform, "p", 1) < 1
    return [type(transform).__name__] * (monai or chancy or steps.kind(transform) in steps.RANDOM)
