"""A cache around somebody else's dataset."""

from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from streamkit.datasets.base import BaseDataset, attribute_of_whole
from streamkit.datasets.pipeline.pipeline import Look, Pipeline
from streamkit.datasets.pipeline.sample_loader import Policy
from streamkit.records.foreign import ForeignRecords, MapDataset, require_map_style
from streamkit.records.lengths import LengthsBy
from streamkit.settings import Size
from streamkit.transforms.plan import PlanOptions
from streamkit.transforms.step import Transform


class CachedDataset(BaseDataset):
    """Your own dataset, cached under the memory budget, and still augmented anew on every read.

    All that ``__getitem__`` does before its transform is kept, with the transform's first steps. A
    sample that draws random numbers of its own, or looks at what the transform gave, is made as
    written each time; `explain` says which. A change to `dataset` takes effect in the next epoch,
    and its other attributes are read and set through this one.

    Args:
        dataset: Any map-style dataset.
        transform: A further transform. A library's is given the sample's image, and a function the
            whole sample.
        cache_key: Also keep the samples on disk, under this name, across restarts. Other rows or
            other code get samples of their own. Change it if the files change.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples for which `dataset` raises `SampleError`.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.
        fast: Allow other pixel arithmetic, such as OpenCV's, with the same random choices.

    Example::

        data = sk.CachedDataset(Pets(frame, augment))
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
        policy = Policy.of(cache, on_error, max_skipped, cache_key)
        options = PlanOptions(caches_head=cache_key is None, fast=fast, keeps_layout=True)
        pipeline = Pipeline(ForeignRecords(dataset), policy, transform, options)
        self._reads_at_last_look = 0
        super().__init__(pipeline, transform)

    def __getattr__(self, name: str) -> Any:
        dataset = vars(self).get("_dataset")
        is_part = "_pipeline" in vars(self) and not self._pipeline.is_whole
        return attribute_of_whole(dataset, name, is_part)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_the_datasets(name):
            setattr(self._dataset, name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_datasets(self, name: str) -> bool:
        """Whether assigning this name is meant for the wrapped dataset."""
        if name.startswith("_") or name in vars(self) or "_pipeline" not in vars(self):
            return False
        if name == "transform":
            return self._transform is None and getattr(self._dataset, name, None) is not None
        if hasattr(self._dataset, name):
            return True
        # A worker_init_fn gives the dataset new attributes too, such as an open file.
        takes_new_names = type(self) is CachedDataset and hasattr(self._dataset, "__dict__")
        return takes_new_names and get_worker_info() is not None

    @property
    def transform(self) -> Transform:
        """The transform given here, or else the dataset's own. Example: ``data.transform = t``."""
        own = self._transform
        return getattr(self._dataset, "transform", None) if own is None else own

    @transform.setter
    def transform(self, transform: Transform) -> None:
        vars(self).update(vars(self.with_transform(transform)))

    @property
    def classes(self) -> list[str]:
        """The dataset's own ``classes``, or the names of its labels. Example: ``data.classes``."""
        return super().classes or getattr(self._dataset, "classes", [])

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The dataset's own, or else by `classes`. Example: ``data.class_to_idx["cat"]``."""
        return getattr(self._dataset, "class_to_idx", None) or super().class_to_idx

    def _keep_up(self) -> None:
        # A sampler asks for the length in each epoch. With a DataLoader's workers, nothing else in
        # this process is asked at all.
        sample_loader = self._pipeline.sample_loader
        stats = sample_loader.tally.stats
        reads = stats.hits + stats.misses
        has_had_a_pass = 2 * (reads - self._reads_at_last_look) >= max(1, len(self._pipeline))
        if has_had_a_pass and sample_loader.watch and sample_loader.watch.can_afford_a_survey:
            self._reads_at_last_look = reads
            self.__streamkit_pipeline__(Look.SURVEY)
        elif sample_loader.successor or sample_loader.records.has_another_length():
            self.__streamkit_pipeline__()

    def lengths(self, by: LengthsBy = None) -> np.ndarray:
        """As for other datasets, but by default what the wrapped one's ``lengths()`` gives.

        Example: ``data.lengths(lambda key: durations[int(key)])``.
        """
        if by is None and callable(own := getattr(self._dataset, "lengths", None)):
            by = np.asarray(own())[self._pipeline.rows]
        return super().lengths(by)
