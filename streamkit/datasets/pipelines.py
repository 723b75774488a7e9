"""The pipeline behind any map-style dataset."""

from torch.utils.data import Subset

from streamkit.datasets.base import BaseDataset, has_own_getitem
from streamkit.pipeline.pipeline import Pipeline
from streamkit.records.foreign import MapDataset


def pipeline_of(dataset: MapDataset) -> Pipeline:
    ours = as_ours(dataset)
    if ours is None or has_own_getitem(ours):
        return Pipeline.bare(dataset)
    return ours.__streamkit_pipeline__()


def as_ours(dataset: object) -> BaseDataset | None:
    """One of our datasets, or torch's ``Subset`` of one as a view, which keeps the fast path."""
    if isinstance(dataset, BaseDataset):
        return dataset
    if type(dataset) is Subset and (inner := as_ours(dataset.dataset)) is not None:
        return None if has_own_getitem(inner) else inner.subset(dataset.indices)
    return None
