"""A cache around somebody else's dataset."""

from collections.abc import Iterator

import numpy as np

from streamkit.datasets.base import BaseDataset, cache_policy
from streamkit.pipeline.cached_stage import Origin
from streamkit.pipeline.pipeline import Pipeline
from streamkit.pipeline.skipping import FaultPolicy
from streamkit.records.foreign import ForeignRecords, require_map_style
from streamkit.records.foreign_labels import MapDataset
from streamkit.records.lengths import LengthsBy
from streamkit.settings import Size
from streamkit.transforms.adapters import steps_of
from streamkit.transforms.plan import PlanOptions
from streamkit.transforms.step import Transform


class CachedDataset(BaseDataset):
    """``transform(dataset[i])``, with ``dataset[i]`` cached under the memory budget.

    Samples may be nested tuples, lists and dicts of arrays, tensors, PIL images and scalars. They
    come back as the types they went in as, and as copies that a transform may overwrite.

    Args:
        dataset: Any map-style dataset that always gives the same sample for an index.
        transform: Put random augmentation here. A library's image transform is given the
            sample's image, and a function the whole sample.
        cache_key: Also keep the samples on disk, under this name, across restarts. Change it
            whenever the data or the code that makes the samples changes, and give each dataset
            its own.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples for which `dataset` raises `SampleError`.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.
        fast: Allow other pixel arithmetic, such as OpenCV's, with the same random choices.

    Example::

        data = sk.CachedDataset(monai.data.Dataset(files, preprocess), augment)
    """

    def __init__(
        self,
        dataset: MapDataset,
        transform: Transform = None,
        *,
        cache_key: str | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
        fast: bool = False,
    ) -> None:
        require_map_style(dataset, "sk.CachedDataset")
        self._dataset = dataset
        records = ForeignRecords(dataset)
        origin = Origin(
            records, cache_policy(cache, cache_key), remedy="CachedDataset's transform="
        )
        if origin.freeze_check:
            origin.freeze_check.report(list(_random_steps_held_by(dataset)))
        pipeline = Pipeline(
            origin,
            FaultPolicy(records, origin.tally, on_error, max_skipped),
            transform,
            PlanOptions(caches_head=cache_key is None, fast=fast),
        )
        super().__init__(pipeline, transform)

    def lengths(self, by: LengthsBy = None) -> np.ndarray:
        """As for other datasets, but by default what the wrapped one's ``lengths()`` gives.

        Example: ``data.lengths(lambda key: durations[int(key)])``.
        """
        if by is None and callable(own := getattr(self._dataset, "lengths", None)):
            by = np.asarray(own())[self._pipeline.rows]
        return super().lengths(by)


def _random_steps_held_by(dataset: object) -> Iterator[str]:
    """The names of the random steps in a dataset's attributes, looking through wrappers."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset":
            yield from _random_steps_held_by(value)
        elif name == "datasets" and isinstance(value, list | tuple):
            for inner in value:
                yield from _random_steps_held_by(inner)
        elif callable(value) and not isinstance(value, type):
            for step in steps_of(value):
                yield from step.random_parts()
