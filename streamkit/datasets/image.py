"""Images with labels."""

import dataclasses
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torchvision.transforms.v2 import PILToTensor

from streamkit.datasets.base import BaseDataset, fixed_when_made, has_own_getitem
from streamkit.datasets.pipeline.batching import ArrayTargets, Labels
from streamkit.datasets.pipeline.pipeline import Pipeline
from streamkit.datasets.pipeline.sample_loader import Policy
from streamkit.decode.image import Colour, ImageOptions
from streamkit.records.choosing import image_records
from streamkit.records.image_labels import GivenLabels, features_of
from streamkit.records.labels.catalog import Classes, Labelling, TargetColumns
from streamkit.records.neighbours import require_agreement_with_the_latest
from streamkit.settings import Size
from streamkit.sources.locate import Location
from streamkit.transforms.plan import PlanOptions
from streamkit.transforms.step import Transform

Pair = tuple[str, Any]


class _LabelledPaths(Sequence[Pair]):
    """``(path, label)`` pairs, each made when it is asked for. It cannot be edited."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __len__(self) -> int:
        return len(self._pipeline)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> list[Pair]: ...
    def __getitem__(self, index: int | slice) -> Pair | list[Pair]:
        rows = self._pipeline.rows
        if isinstance(index, slice):
            return list(map(self._pair, rows[index].tolist()))
        return self._pair(rows.item(operator.index(index)))

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, self._pipeline.rows.tolist())

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __add__(self, other: Iterable[Pair]) -> list[Pair]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Pair]) -> list[Pair]:
        return [*other, *self]

    def __repr__(self) -> str:
        if len(self) <= 4:
            return repr(self[:])
        return f"[{', '.join(map(repr, self[:3]))}, ... {len(self):,} in all]"

    def positions_of(self, pairs: Any) -> np.ndarray | None:
        """Where `pairs` are in it. None unless each is one of ours, with the label it has."""
        position_of = {path: position for position, (path, _) in enumerate(self)}
        position_of |= {key: position for position, key in enumerate(self._pipeline.catalog().keys)}
        try:
            listed = [(position_of[str(path)], label) for path, label in pairs]
        except (KeyError, TypeError, ValueError):
            return None
        if all(np.array_equal(self[at][1], label) for at, label in listed):
            return np.array([at for at, _ in listed], np.int64)
        return None

    def _pair(self, row: int) -> Pair:
        records = self._pipeline.records
        return records.describe(row), records.catalog.targets[row].tolist()


class _SamplesAttribute:
    """``(path, label)`` for each image, as on ``ImageFolder``.

    Assigning some of the pairs keeps only those. Example: ``path, label = data.samples[0]``.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, dataset: BaseDataset | None, owner: type) -> Any:
        if dataset is None:
            return self
        own = vars(dataset)
        return (
            own[self._name]
            if self._name in own
            else _LabelledPaths(dataset.__streamkit_pipeline__())
        )

    def __set__(self, dataset: BaseDataset, pairs: Any) -> None:
        is_subclass = type(dataset) is not self._owner
        if is_subclass and not ("_pipeline" in vars(dataset) and _lists_files(pairs)):
            vars(dataset)[self._name] = pairs  # something else, which happens to have this name
        elif (
            kept := _LabelledPaths(dataset.__streamkit_pipeline__()).positions_of(pairs)
        ) is not None:
            vars(dataset).pop(self._name, None)
            vars(dataset).update(vars(dataset.subset(kept)))
        elif _would_follow(dataset, pairs):
            vars(dataset)[self._name] = pairs
        else:
            raise AttributeError(
                f"{self._name} can be set only to pairs that it already holds. For other labels, "
                "pass labels= or target_transform=; for other files, make another dataset. "
                "data.subset(indices) picks samples."
            )


class ImageDataset(BaseDataset):
    """``(image, label)`` pairs, read in place. It stands in for torchvision's ``ImageFolder``.

    Args:
        source: A `Source`, anything that `sk.open` takes, or a list of image paths. Or rows:
            Parquet, Arrow, HDF5 or NumPy files, an array, or ``hf://datasets/OWNER/NAME``.
        transform: Gets an RGB PIL image; albumentations gets its array, and MONAI floats. Without
            one, the image is a ``uint8`` tensor, channels first. `explain` says what is cached.
        target_transform: Gets the label.
        labels: ``"auto"`` for class folders, None for no labels (each is -1), a function of the
            file's name, a list or array with a value for each image, or a table (a path, DataFrame
            or dict), whose order the samples then follow.
        key: The table's column of ids. Default: the one that matches the files.
        target: The table's or the source's column of labels, or a list of columns. Default: the
            only one that could be.
        drop_unmatched: Drop table rows that have no file or no label, instead of raising.
        classes: The class names in label order, to number several splits alike.
        size: Resize the short side to this and crop the centre, before `transform`. It is faster
            than ``Resize`` and ``CenterCrop``, and approximate.
        exif: Turn photographs upright by their EXIF tag.
        background: A colour, such as ``"white"``, to put behind transparent pixels. Default: drop
            the alpha channel, as torchvision does.
        keep_depth: Give `transform` a float32 tensor from 0 to 1, which keeps all 16 bits.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over files that cannot be decoded.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.
        fast: Allow other pixel arithmetic, such as OpenCV's, with the same random choices.
        prepare: Your own function of the image. Its result is cached unless it is random, and is
            what `transform` gets.
        cache_key: Keep what `prepare` gives on disk, under this name, across restarts.
        split: One of folders such as ``train/`` and ``val/``. Their classes are numbered alike.
            Or one of a repository's splits. ``"all"`` reads such folders together.
        encoding: The table's, where it is not UTF-8, UTF-16 or UTF-32.
        config: One of a repository's configs. Default: its default, or its only one.
        image: The source's column or array of images. Default: the only one.
        root: Another name for `source`, as in ``ImageFolder``.
        features: Columns of numbers, as one ``float32`` vector with NaN for a blank. Samples are
            then ``(image, features, label)``.

    Example::

        data = sk.ImageDataset("flowers.zip", transforms.ToTensor(), size=224)
        image, label = data[0]
    """

    def __init__(
        self,
        source: Location | ArrayLike | None = None,
        transform: Transform = None,
        target_transform: Callable[..., object] | None = None,
        *,
        labels: GivenLabels = "auto",
        key: str | None = None,
        target: TargetColumns = None,
        classes: Classes | None = None,
        size: int | None = None,
        exif: bool = True,
        drop_unmatched: bool = False,
        background: Colour | None = None,
        keep_depth: bool = False,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
        fast: bool = False,
        prepare: Transform = None,
        cache_key: str | None = None,
        split: str | None = None,
        encoding: str | None = None,
        config: str | None = None,
        image: str | None = None,
        root: Location | None = None,
        features: str | Iterable[str] | None = None,
    ) -> None:
        if (source is None) == (root is None):
            raise TypeError("Give the source once: as the first argument, or as root=.")
        source = root if source is None else source
        if keep_depth and (size or background is not None):
            raise ValueError("size= and background= work on 8 bits, so not with keep_depth=True.")
        Image.new("RGBA", (1, 1), background)  # an unknown colour is no fault of a file
        columns = () if features is None else [features] if isinstance(features, str) else features
        labelling = Labelling(
            labels, key, target, classes, drop_unmatched, encoding, tuple(map(str, columns))
        )
        options = ImageOptions(size, bool(exif), bool(keep_depth), background)
        records = image_records(source, split, config, image, labelling, options)
        require_agreement_with_the_latest(records, labelling)
        self._default_transform = None if keep_depth else PILToTensor()
        targets = ArrayTargets(records.catalog.targets)
        pipeline = Pipeline(
            records,
            Policy.of(cache, on_error, max_skipped, cache_key),
            self._or_default(transform),
            PlanOptions(draws_by_batch=not keep_depth, approximate=bool(size), fast=fast),
            Labels(targets, target_transform, features_of(records, labelling)),
            prepare,
        )
        super().__init__(pipeline, transform)

    @property
    def target_transform(self) -> Callable[..., object] | None:
        """What each label goes through. Example: ``data.target_transform = float``."""
        return self._labels.transform

    @target_transform.setter
    def target_transform(self, transform: Callable[..., object] | None) -> None:
        self._adopt(
            self._pipeline.with_labels(dataclasses.replace(self._labels, transform=transform))
        )

    samples = _SamplesAttribute()
    imgs = _SamplesAttribute()

    @property
    def root(self) -> str:
        """The folder or archive that it reads, as on ``ImageFolder``. Example: ``data.root``."""
        given = vars(self).get("root")  # a subclass may set it before there is a pipeline
        return self._pipeline.records.name if given is None else given

    @root.setter
    def root(self, root: str) -> None:
        if type(self) is ImageDataset and str(root) != str(self.root):
            raise fixed_when_made(self, "root")
        vars(self)["root"] = root

    @property
    def _labels(self) -> Labels:
        assert self._pipeline.labels is not None
        return self._pipeline.labels


def _would_follow(dataset: BaseDataset, pairs: Sequence[Pair]) -> bool:
    """Whether a subclass would make its samples from `pairs`, and have as many."""
    if not has_own_getitem(dataset):
        return False
    names = inspect.unwrap(type(dataset).__getitem__).__code__.co_names
    if "__getitem__" in names:  # its images are ours, so only the labels can be new
        ours = _LabelledPaths(dataset.__streamkit_pipeline__())
        has_our_files = [str(path) for path, _ in pairs] == [path for path, _ in ours]
        return has_our_files and not {"samples", "imgs"}.isdisjoint(names)
    return type(dataset).__len__ is not BaseDataset.__len__ or len(pairs) == len(dataset)


def _lists_files(value: object) -> bool:
    first = value[0] if isinstance(value, Sequence) and value else None
    return (
        isinstance(first, tuple | list)
        and len(first) == 2
        and isinstance(first[0], str | os.PathLike)
    )
