"""Images with labels, from a folder or archive."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import Compose, PILToTensor

from streamkit.datasets import layout, steps, table
from streamkit.datasets.base import BaseDataset
from streamkit.datasets.heads import Heads
from streamkit.datasets.labels import Catalog, Classes, encode
from streamkit.datasets.pairs import pairs_of
from streamkit.datasets.pixel_batches import pixel_batch
from streamkit.datasets.plan import Plan, run
from streamkit.datasets.randomness import PrivateDraws, seed_globals
from streamkit.datasets.tail import PixelBatch
from streamkit.decode.image import ImageOptions, decode_image
from streamkit.errors import LabelError
from streamkit.sources import locate
from streamkit.sources.source import Source
from streamkit.units import Size


class ImageDataset(BaseDataset):
    """``(image, label)`` pairs, read in place. It stands in for torchvision's ``ImageFolder``.

    Args:
        source: A `Source`, or anything that `sk.open` takes.
        transform: Gets an RGB PIL image; an albumentations pipeline gets its array. Without one,
            the image is a ``uint8`` tensor, channels first. See `explain` for what is cached.
        target_transform: Gets the label.
        labels: ``"auto"`` for class folders, None for no labels (each is -1), a function of the
            file's name, or a table (a path or DataFrame), whose order the samples then follow.
        key: The table's column of ids. Default: the one that matches the files.
        target: The table's column of labels, or a list of columns. Default: the only other one.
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

    Example::

        data = sk.ImageDataset("flowers.zip", transforms.ToTensor(), size=224)
        image, label = data[0]
    """

    def __init__(
        self,
        source: locate.Location,
        transform: Callable[..., Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        labels: Any = "auto",
        key: str | None = None,
        target: Any = None,
        classes: Classes | None = None,
        size: int | None = None,
        exif: bool = True,
        drop_unmatched: bool = False,
        background: str | tuple[int, ...] | None = None,
        keep_depth: bool = False,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
    ) -> None:
        if keep_depth and (size or background is not None):
            raise ValueError("size= and background= work on 8 bits, so not with keep_depth=True.")
        Image.new("RGBA", (1, 1), background)  # an unknown colour is no fault of a file
        source = locate.open(source)
        members, catalog = _label(source, labels, key, target, classes, drop_unmatched)
        options = ImageOptions(size, bool(exif), bool(keep_depth), background)
        self._setup(source, members, catalog, options, cache, on_error, max_skipped)
        self.target_transform = target_transform
        self._set_transform(transform)

    def _setup(
        self,
        source: Source,
        members: np.ndarray,
        catalog: Catalog,
        options: ImageOptions,
        *common: Any,
    ) -> None:
        """`members` gives each row's position in `source`."""
        if (size := options.size) is not None and not (
            isinstance(size, numbers.Integral) and size > 0
        ):
            raise ValueError(
                f"size= takes one positive integer, not {size!r}. For another shape, put Resize "
                "in the transform."
            )
        super().__init__(source._location, catalog, *common)
        self._source, self._members = source, members
        self._options = options._replace(size=size and int(size))

    def _default_transform(self) -> Any:
        return Compose([]) if self._options.keep_depth else PILToTensor()

    def _set_transform(self, transform: Any) -> None:
        plan = Plan(self._default_transform() if transform is None else transform, self._options)
        self._heads = Heads(self._source, self._options, plan, self._cached, self._cap)
        self._transform, self._cache = transform, self._heads.cache
        self._partner: Heads | None = None

    def _current(self) -> Heads:
        if not self._heads.plan.is_current():
            self._set_transform(self._transform)
        return self._heads

    def _share_decoding(self, other: "ImageDataset") -> None:
        self._partner = other._heads

    def _files(self) -> list[tuple[Source, np.ndarray]]:
        return [(self._source, self._members)]

    def _measurable(self) -> dict[str, tuple[Source, np.ndarray, str]]:
        return {"image": (self._source, self._members, "image")}

    def _slots(self, rows: np.ndarray) -> np.ndarray:
        return self._members[rows]

    def _describe(self, row: int) -> str:
        return self._source._describe(self._members[row])

    def _user_code(self) -> list[str]:
        code = [steps.describe(step) for step in self._current().plan.user_steps]
        return code + ["target_transform"] * (self.target_transform is not None)

    def _explain(self) -> list[str]:
        return self._current().plan.explain()

    def _picture(self, row: int) -> Image.Image:
        data = self._source._read_at(self._members[row])
        return decode_image(data, self._describe(row), self._options)

    def _estimate(self, rows: np.ndarray) -> float:
        return float(np.mean([self._heads.make(slot).nbytes for slot in self._members[rows]]))

    def _verify(self, row: int) -> None:
        self._picture(row)

    def _target(self, row: int) -> Any:
        target = self._catalog.targets[row]
        if target.ndim:
            return torch.from_numpy(target.copy())
        return int(target) if target.dtype.kind == "i" else target

    def _batch_targets(self, rows: np.ndarray) -> Any:
        """What collating each row's `_target` would give."""
        return torch.from_numpy(self._catalog.targets[rows])

    def _label(self, row: int) -> Any:
        target = self._target(row)
        return target if self.target_transform is None else self.target_transform(target)

    def _samples(self, rows: list[int], seeds: Sequence[int | None]) -> dict[int, Any]:
        heads, samples = self._current(), {}
        plan = heads.plan
        for position, planes in self._planes(heads, rows):
            try:
                with self._drawing(plan, seeds[position]):
                    image = run([*plan.middle, *plan.tail], plan.restore(planes))
                    samples[position] = image, self._label(rows[position])
            except Exception as error:
                self._fail(rows[position], error)
        return samples

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        plan = self._current().plan
        rows = self._rows[self._positions(indices)]
        # With draws elsewhere too, only running as written keeps them in torchvision's order.
        if len(rows) and not (plan.middle or self._user_code() or self._is_overridden()):
            batch = pixel_batch(self, rows, None)
            if isinstance(batch, PixelBatch):
                return pairs_of(batch)
            if batch:
                return list(batch.values())
        return super().__getitems__(indices)

    def _is_in_ram(self, rows: np.ndarray) -> bool:
        cache = None if self._heads.plan.middle else self._cache
        return cache is not None and bool(cache.ram.has(self._members[rows]).all())

    def _pixel_batch(self, rows: np.ndarray, seeds: np.ndarray, threads: int) -> Any:
        return pixel_batch(self, rows, seeds, threads)

    def _planes(self, heads: Heads, rows: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """The head's result for each row that is not skipped, one at a time: they can be large."""
        hits = 0
        self._fetch(rows, now=True)
        each = heads.each(self._members[rows].tolist(), self._partner, len(self._members))
        for position, (planes, hit) in enumerate(each):
            hits += hit
            if isinstance(planes, Exception):
                self._fail(rows[position], planes)
            else:
                yield position, planes
        self._tally.count(hits, len(rows) - hits)

    def _drawing(
        self, plan: Plan, seed: int | None, draws: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        """A context in which the transform's draws follow from `seed`."""
        if seed is not None and (plan.user_steps or self.target_transform is not None):
            seed_globals(seed, *plan.user_steps)
        elif seed is not None and draws:
            return PrivateDraws(seed)
        return contextlib.nullcontext()


def _label(
    source: Source, labels: Any, key: str | None, target: Any, classes: Classes | None, drop: bool
) -> tuple[np.ndarray, Catalog]:
    """The samples' positions in the source, and their catalog."""
    by_folder = isinstance(labels, str) and labels == "auto"
    if (by_folder or labels is None or callable(labels)) and (key, target) != (None, None):
        raise LabelError("key= and target= name columns of a table. Pass it as labels=.")
    if by_folder:
        return layout.by_folder(source, classes)
    members = layout.find_images(source)
    keys = source.names.take(members)
    if labels is None:
        return members, Catalog.unlabelled(keys, classes)
    if callable(labels):
        values = [labels(name) for name in keys]
        return members, Catalog(keys, *encode(values, keys, classes, "The labels= function"))
    picked, catalog = table.join(
        labels, source, keys, key=key, target=target, classes=classes, drop=drop
    )
    return members[picked], catalog
