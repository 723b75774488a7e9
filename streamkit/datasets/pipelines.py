"""The pipeline behind any map-style dataset."""

from collections.abc import Sequence

from torch.utils.data import Subset

from streamkit.datasets.base import BaseDataset, has_own_getitem
from streamkit.pipeline.pipeline import Pipeline
from streamkit.records.foreign_labels import MapDataset


def pipeline_of(dataset: MapDataset, keys: Sequence[object] | None = None) -> Pipeline:
    """With `keys`, index `i` stands for ``dataset[keys[i]]``."""
    ours = as_ours(dataset)
    if ours is None or has_own_getitem(ours) or keys is not None:
        return Pipeline.bare(dataset, keys)
    return ours.__streamkit_pipeline__()


def as_ours(dataset: object) -> BaseDataset | None:
    """One of our datasets, or torch's ``Subset`` of one as a view, which keeps the fast path."""
    if isinstance(dataset, BaseDataset):
        return dataset
    if type(dataset) is Subset and (inner := as_ours(dataset.dataset)) is not None:
        return None if has_own_getitem(inner) else inner.subset(dataset.indices)
    return None
