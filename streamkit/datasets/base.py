"""The members that every dataset has, which are a thin face on its pipeline."""

import inspect
import operator
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, SupportsIndex, TypeVar, cast

import cloudpickle
import numpy as np
import torch.utils.data
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from streamkit.datasets import cards
from streamkit.datasets.cards import printed
from streamkit.datasets.pipeline.batching import PixelBatch
from streamkit.datasets.pipeline.explanation import explain, how_much_fits
from streamkit.datasets.pipeline.pairs import can_pair, pairs_of
from streamkit.datasets.pipeline.pipeline import Look, Pipeline
from streamkit.datasets.pipeline.routes import as_written, from_cache
from streamkit.datasets.pipeline.sample_loader import Stats
from streamkit.errors import LabelError, SampleError
from streamkit.memory.budget import registry
from streamkit.records.labels.catalog import Catalog
from streamkit.records.lengths import LengthsBy
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.randomness import ProcessDraws
from streamkit.transforms.settings import settings_of
from streamkit.transforms.step import Transform
from streamkit.util import progress
from streamkit.util.names import Names
from streamkit.util.text import examples

Self = TypeVar("Self", bound="BaseDataset")
# Positions, a mask or keys.
Selection = Iterable[int] | Iterable[bool] | Iterable[str]

_OUR_ATTRIBUTES = "_pipeline", "_transform", "_keys", "_targets", "_default_transform"
_pickling = threading.local()


class BaseDataset(torch.utils.data.Dataset[Any]):
    """What all datasets share. A sample's type depends on the transform, so it is ``Any``."""

    _keys: Names | None
    _targets: np.ndarray | None
    _default_transform: Transform = None

    def __init__(self, pipeline: Pipeline, transform: Transform) -> None:
        """`transform` is the user's own, where `pipeline` may have a default in place of None."""
        self._transform = transform
        self._adopt(pipeline)

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        is_ours = kind.__module__.startswith("streamkit.")  # a subclass may use these names
        is_new = (
            is_ours and name[0] != "_" and "_pipeline" in vars(self) and not hasattr(kind, name)
        )
        if is_new and name in (*inspect.signature(kind).parameters, "target_transform"):
            raise fixed_when_made(self, name)
        try:
            super().__setattr__(name, value)
        except AttributeError as error:
            if "_pipeline" in vars(self):
                raise
            raise AttributeError(
                f"{kind.__name__} sets self.{name} before super().__init__(). Pass it to that "
                "call, or give it another name if only your own code uses it."
            ) from error

    def __streamkit_pipeline__(self, look: Look = Look.QUICK) -> Pipeline:
        return self._adopted(self._pipeline.current(look))

    def __streamkit_catalog__(self) -> Catalog:
        return self.__streamkit_pipeline__().catalog()

    def __streamkit_contents__(self) -> object:
        """All that decides its samples, for a cache around it."""
        pipeline = self.__streamkit_pipeline__(Look.SURVEY)
        sample_loader, labels = pipeline.sample_loader, pipeline.labels
        source = (
            sample_loader.records.identity(),
            sample_loader.watch and sample_loader.watch.digest,
        )
        own = {name: value for name, value in vars(self).items() if name not in _OUR_ATTRIBUTES}
        steps = settings_of(self._transform), labels and (labels.transform, labels.features)
        return source, pipeline.rows, self.targets, steps, own

    def __len__(self) -> int:
        self._keep_up()
        return len(self._pipeline)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self._some_samples(self._positions([operator.index(index)]))[0]

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]]:
        # A wrapper that passes on unknown attributes would have its own __getitem__ bypassed by
        # DataLoader. So only torch's fetcher or Subset gets this, and only for its own dataset.
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        is_torch = caller and caller.f_globals.get("__name__", "").startswith("torch.utils.data.")
        holder = caller.f_locals.get("self") if caller and is_torch else None
        if getattr(holder, "dataset", None) is not self:
            raise AttributeError("__getitems__ is only for torch's DataLoader and Subset")
        return self._batch_of_samples

    def _batch_of_samples(self, indices: Sequence[int]) -> list[Any]:
        """A batch for torch's ``DataLoader``: shorter by what was skipped, but never empty."""
        registry.tick()
        if has_own_getitem(self):
            return [self[index] for index in indices]
        positions = self._positions(indices)
        pipeline = self._pipeline
        if not pipeline.sample_loader.user_code:
            pipeline = self.__streamkit_pipeline__()
        # With draws elsewhere too, only running as written keeps them in torchvision's order.
        only_tail = pipeline.plan.is_only_tail and not pipeline.runs_user_code
        if len(positions) and pipeline.labels and only_tail and can_pair():
            batch = from_cache(pipeline.run(positions))
            if isinstance(batch, PixelBatch):
                return list(pairs_of(batch))
            if batch:
                return list(batch.values())
        return self._some_samples(positions)

    def __iter__(self) -> Iterator[Any]:
        for index in range(len(self)):
            if has_own_getitem(self):
                yield self[index]
            else:
                position = np.array([index])
                yield from as_written(self._pipeline_for(position).run(position)).values()

    @property
    def transform(self) -> Transform:
        """The transform, which can be replaced: ``data.transform = other``."""
        return self._transform

    @transform.setter
    def transform(self, transform: Transform) -> None:
        self._adopt(self._pipeline.with_transform(self._or_default(transform)))
        self._transform = transform

    @property
    def keys(self) -> Names:
        """Each sample's file name, or its id in the table.

        Example: ``dict(zip(fold.val.keys, predictions))``.
        """
        self._keep_up()
        if self._keys is None:
            self._keys = self._pipeline.records.catalog.keys.take(self._pipeline.rows)
        return self._keys

    @property
    def targets(self) -> np.ndarray:
        """Each sample's label, or -1, as a read-only array. Nothing is decoded.

        Example: ``np.bincount(data.targets)``.
        """
        self._keep_up()
        if self._targets is None:
            self._targets = self._pipeline.records.catalog.targets[self._pipeline.rows]
            self._targets.flags.writeable = False
        return self._targets

    @property
    def classes(self) -> list[str]:
        """The class names in label order. Example: ``data.classes[label]``."""
        return self._pipeline.records.catalog.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        """Labels by class name, as in torchvision. Example: ``data.class_to_idx["cat"]``."""
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def stats(self) -> Stats:
        """Cache ``hits``, ``misses`` and ``hit_rate``, summed over all views and workers.

        Example: ``data.stats.misses == len(data)`` once everything was decoded once.
        """
        return self._pipeline.tally.stats

    @property
    def skipped(self) -> list[str]:
        """The keys that ``on_error="skip"`` has passed over so far, in any worker.

        Example: ``print(data.skipped)`` after an epoch.
        """
        return list(self._pipeline.skipped())

    def subset(self: Self, indices: Selection) -> Self:
        """A view of the samples at these positions, under this mask, or with these keys.

        Example: ``small = data.subset(range(1000))``.
        """
        positions = self._positions(indices)
        if has_own_getitem(self):
            return cast(Self, SubclassView(self, positions))
        return self._view(self._pipeline.take(positions), self._transform)

    def with_transform(self: Self, transform: Transform) -> Self:
        """A view with another transform. Where their cached steps agree, they share the cache.

        Example: ``val = data.with_transform(val_transform)``.
        """
        return self._view(self._pipeline.with_transform(self._or_default(transform)), transform)

    def lengths(self, by: LengthsBy = None) -> np.ndarray:
        """Each sample's length, found without decoding it.

        Args:
            by: None reads the files' headers, once, and saves the result with the index: seconds of
                audio, an array's first axis, a volume's voxels or an image's area. Or the name of a
                field or of a column, a function of the key, or ``"bytes"`` for the files' sizes,
                which only approximate a length.

        Example: ``short = clips.subset(clips.lengths() < 30)``.
        """
        return self._pipeline.lengths(by)

    def explain(self) -> str:
        """Say which steps are cached, which run for each sample or batch, and why.

        The text is printed, and also returned. Example: ``data.explain()``.
        """
        return printed(explain(self.__streamkit_pipeline__()))

    def check(self) -> dict[str, str]:
        """Decode every sample, and return the bad ones: each key with its fault.

        Example: ``good = data.subset([key for key in data.keys if key not in bad])``, after
        ``bad = data.check()``.
        """
        bad = {}
        with progress.bar("Checking", len(self), "samples") as bar:
            for row, key in zip(self._pipeline.rows.tolist(), self.keys, strict=True):
                try:
                    self._pipeline.records.load(row)
                except SampleError as error:
                    bad[key] = str(error)
                bar.update()
        return bad

    def show(self, count: int = 16) -> Image.Image:
        """A labelled grid of samples from across the dataset, before `transform`.

        Example: ``data.show()`` as the last line of a cell.
        """
        picked = np.unique(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))
        records = self._pipeline.records
        return cards.grid(self._pipeline.rows[picked].tolist(), records.load, records.catalog)

    def close(self) -> None:
        """Free the cache's RAM and close the files. A later read opens them again.

        Example: ``data.close()``.
        """
        self._pipeline.close()

    def __repr__(self) -> str:
        classes = f"{len(self.classes):,} classes, " if self.classes else ""
        return (
            f"<{type(self).__name__} {self._pipeline.records.name!r}: {len(self):,} samples, "
            f"{classes}{self._pipeline.cached_share():.0%} cached>"
        )

    def _repr_html_(self) -> str:
        pipeline = self._pipeline
        sizes = how_much_fits(pipeline, pipeline.decoded_size()), pipeline.cached_share()
        return cards.dataset_card(
            type(self).__name__, pipeline.records.name, pipeline.catalog(), *sizes
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # A plain DataLoader pickles its dataset for spawned workers, and pickle cannot carry
        # lambdas, or classes defined in a notebook.
        if getattr(_pickling, "active", False):
            return super().__reduce_ex__(protocol)
        _pickling.active = True
        try:
            return pickle.loads, (cloudpickle.dumps(self),)
        finally:
            _pickling.active = False

    def _or_default(self, transform: Transform) -> Transform:
        return self._default_transform if transform is None else transform

    def _keep_up(self) -> None:
        """Notice a change to the samples that there are. Only somebody else's dataset has those."""

    def _pipeline_for(self, positions: np.ndarray) -> Pipeline:
        return self._adopted(self._pipeline.current_for(positions))

    def _adopted(self, pipeline: Pipeline) -> Pipeline:
        if pipeline is not self._pipeline:
            self._adopt(pipeline)
        return pipeline

    def _adopt(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._keys = None
        self._targets = None
        registry.datasets.add(pipeline)

    def _view(self: Self, pipeline: Pipeline, transform: Transform) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self))  # with whatever a subclass has added
        BaseDataset.__init__(view, pipeline, transform)
        return view

    def _positions(self, indices: Selection) -> np.ndarray:
        picked = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
        if picked.dtype.kind in "UO" and all(isinstance(key, str) for key in picked):
            return self._positions_of_keys(picked.tolist())
        count = len(self)
        if picked.dtype == bool and picked.shape == (count,):
            return np.flatnonzero(picked)
        if picked.ndim != 1 or (len(picked) and picked.dtype.kind not in "iu"):
            raise TypeError(f"Expected integer positions, keys, or a mask of {len(self):,} values.")
        if len(outside := picked[(picked >= count) | (picked < -count)]):
            raise IndexError(f"Index {outside[0]} is outside a dataset of {len(self):,} samples.")
        return picked.astype(np.int64)

    def _positions_of_keys(self, keys: list[str]) -> np.ndarray:
        position = {key: index for index, key in enumerate(self.keys)}
        if unknown := [key for key in keys if key not in position]:
            raise LabelError(
                f"{self._pipeline.records.name} has no keys {examples(unknown)}. "
                f"Its keys look like {examples(self.keys[:3])}."
            )
        return np.array([position[key] for key in keys], np.int64)

    def _some_samples(self, positions: np.ndarray) -> list[object]:
        pipeline = self._pipeline_for(positions)
        while len(positions):
            if samples := as_written(pipeline.run(positions)):
                return list(samples.values())
            positions = np.array([pipeline.next_readable(positions[0])])
        return []


class SubclassView(BaseDataset):
    """Some samples of a subclass with its own ``__getitem__``, which gets the whole's indices."""

    def __init__(self, whole: BaseDataset, positions: np.ndarray) -> None:
        self._whole, self._places = whole, positions
        super().__init__(whole.__streamkit_pipeline__().take(positions), whole.transform)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self._whole[int(self._places[index])]

    def __getattr__(self, name: str) -> Any:
        return attribute_of_whole(vars(self).get("_whole"), name, is_part=True)

    @property
    def transform(self) -> Transform:
        return self._transform

    @transform.setter
    def transform(self, transform: Transform) -> None:
        vars(self).update(vars(self.with_transform(transform)))

    def subset(self, indices: Selection) -> "SubclassView":
        return SubclassView(self._whole, self._places[self._positions(indices)])

    def with_transform(self, transform: Transform) -> "SubclassView":
        return SubclassView(self._whole.with_transform(transform), self._places)


def pipeline_of(dataset: object) -> Pipeline | None:
    """The pipeline of one of our datasets, unless a subclass has a ``__getitem__`` of its own."""
    ours = as_ours(dataset)
    return None if ours is None or has_own_getitem(ours) else ours.__streamkit_pipeline__()


def look_for_changes(dataset: object) -> None:
    """Before a pass, have our datasets in or behind this one notice what the user has changed."""
    if isinstance(dataset, BaseDataset):
        dataset.__streamkit_pipeline__(Look.REMAKE)
    elif isinstance(dataset, Subset):
        look_for_changes(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            look_for_changes(part)


def as_ours(dataset: object) -> BaseDataset | None:
    """One of our datasets, or torch's ``Subset`` of one as a view, which keeps the fast path."""
    if isinstance(dataset, BaseDataset):
        return dataset
    if type(dataset) is Subset and (inner := as_ours(dataset.dataset)) is not None:
        return None if has_own_getitem(inner) else inner.subset(dataset.indices)
    return None


def attribute_of_whole(whole: Any, name: str, is_part: bool) -> Any:
    """An attribute of the dataset behind a wrapper. One for each sample would not fit a part."""
    if whole is None or name.startswith("_"):
        raise AttributeError(name)
    value = getattr(whole, name)
    is_a_series = isinstance(value, Sized) and not isinstance(value, str | Mapping)
    if is_part and is_a_series and getattr(value, "shape", None) != () and len(value) == len(whole):
        raise AttributeError(
            f"{name} has a value for each sample of the whole {type(whole).__name__}, and this is "
            "a part of it. Index the whole's with fold.train_indices, or with your own indices."
        )
    return value


def fixed_when_made(dataset: BaseDataset, name: str) -> AttributeError:
    """The error for assigning to something that is read only by the constructor."""
    return AttributeError(
        f"Setting {name} would not change this {type(dataset).__name__}. Make another, or give "
        "it another transform, as in data.transform = other."
    )


def has_own_getitem(dataset: BaseDataset) -> bool:
    """Whether a subclass has its own ``__getitem__``, which nothing may bypass."""
    return type(dataset).__getitem__ is not BaseDataset.__getitem__


def _find_transforms_for_workers() -> None:
    """Search the heap before a plain ``DataLoader`` forks, and not in every worker of each epoch.

    The workers must reseed every transform, and a search of their own copies the whole heap.
    """
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "torch.utils.data.dataloader" in callers:
        pipelines = (one for one in registry.datasets if isinstance(one, Pipeline))
        if any(one.may_draw_from_libraries() for one in pipelines):
            ProcessDraws(ADAPTERS)  # what it finds is remembered while no transform comes or goes


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_find_transforms_for_workers)
