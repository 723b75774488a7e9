"""What all datasets share: views, counts, skipping and pickling."""

import operator
import os
import pickle
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle
import numpy as np
import torch.utils.data
from PIL import Image

from streamkit import progress
from streamkit.datasets import preview, summary
from streamkit.datasets.labels import Catalog, examples
from streamkit.datasets.lengths import lengths_of
from streamkit.datasets.table import find_column
from streamkit.datasets.tally import Stats, Tally
from streamkit.errors import LabelError, SampleError, StreamkitError
from streamkit.memory import registry, system
from streamkit.memory.cache import Cache, Cap
from streamkit.sources.names import Names
from streamkit.units import Size, parse_size

if TYPE_CHECKING:
    from concurrent.futures import Future

    from streamkit.sources.source import Source

Self = TypeVar("Self", bound="BaseDataset")

_pickling = threading.local()


class BaseDataset(torch.utils.data.Dataset[Any]):
    """A view of some rows of a catalog.

    An *index* is a position in this view; a *row* is a position in the catalog, which all views
    share. A *seed* is given by `Loader`; without one, transforms draw from the global generators.
    """

    _cache: Cache | None = None

    def __init__(
        self,
        name: str,
        catalog: Catalog,
        cache: bool | Size,
        on_error: str,
        max_skipped: int | None,
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        count = len(catalog.keys)
        self._name, self._catalog, self._rows = name, catalog, np.arange(count)
        self._tally = Tally(count)
        # For each transform, what loaders found a sample to weigh. Views share it.
        self._weights: dict[int, tuple[int, int]] = {}
        self._skips = on_error == "skip"
        self._max_skipped = max(100, count // 100) if max_skipped is None else max_skipped
        self._cached, self._cap = bool(cache), None
        if cache and not isinstance(cache, bool):
            group = int.from_bytes(os.urandom(7), "little") + 1
            self._cap = Cap(parse_size(cache, system.ram().limit), group)
        registry.datasets.add(self)

    # What each kind of dataset provides

    def _samples(self, rows: list[int], seeds: Sequence[int | None]) -> dict[int, Any]:
        """Whole samples by their position in `rows`. Skipped ones are missing."""
        raise NotImplementedError

    def _verify(self, row: int) -> None:
        """Read and decode one sample, bypassing the cache and the transform."""
        raise NotImplementedError

    def _picture(self, row: int) -> Image.Image:
        raise NotImplementedError

    def _estimate(self, rows: np.ndarray) -> float | None:
        """The mean size of these rows in the cache, if it can be had without user code."""
        return None

    def _set_transform(self, transform: Any) -> None:
        self._transform = transform

    def _user_code(self) -> list[str]:
        """What keeps this dataset out of threads: code that may hold the GIL or draw numbers."""
        raise NotImplementedError

    def _explain(self) -> list[str]:
        raise NotImplementedError

    def _files(self) -> "list[tuple[Source, np.ndarray]]":
        """For each file of a sample: its source, and each row's position there, or -1."""
        return []

    def _measurable(self) -> "dict[str, tuple[Source, np.ndarray, str]]":
        """The fields whose headers state a length, as in `_files`, with their decoders."""
        return {}

    def _slots(self, rows: np.ndarray) -> np.ndarray:
        """Where the cache keeps these rows."""
        return rows

    def _share_decoding(self, other: Any) -> None:
        """Learn that `other`, a view with another transform, will want the same samples."""

    def _describe(self, row: int) -> str:
        return f"sample {self._catalog.keys[row]!r} of {self._name}"

    # The public members

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self._some_samples([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A batch for torch's ``DataLoader``: shorter by what was skipped, but never empty."""
        if self._is_overridden():
            return [self[index] for index in indices]
        return self._some_samples(indices)

    def __iter__(self) -> Iterator[Any]:
        for index, row in enumerate(self._rows):
            if self._is_overridden():
                yield self[index]
            else:
                yield from self._samples([int(row)], [None]).values()

    @property
    def transform(self) -> Any:
        """The transform, which can be replaced: ``data.transform = other``."""
        return self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._set_transform(transform)

    @property
    def keys(self) -> Names:
        """Each sample's file name, or its id in the table.

        Example: ``dict(zip(fold.val.keys, predictions))``.
        """
        if "_keys" not in vars(self):
            self._keys = self._catalog.keys.take(self._rows)
        return self._keys

    @property
    def targets(self) -> np.ndarray:
        """Each sample's label, or -1, as a read-only array. Nothing is decoded.

        Example: ``np.bincount(data.targets)``.
        """
        if "_targets" not in vars(self):
            self._targets = self._catalog.targets[self._rows]
            self._targets.flags.writeable = False
        return self._targets

    @property
    def classes(self) -> list[str]:
        """The class names in label order. Example: ``data.classes[label]``."""
        return self._catalog.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        """Labels by class name, as in torchvision. Example: ``data.class_to_idx["cat"]``."""
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def stats(self) -> Stats:
        """Cache ``hits``, ``misses`` and ``hit_rate``, summed over all views and workers.

        Example: ``data.stats.misses == len(data)`` once everything was decoded once.
        """
        return self._tally.stats

    @property
    def skipped(self) -> list[str]:
        """The keys that ``on_error="skip"`` has passed over so far, in any worker.

        Example: ``print(data.skipped)`` after an epoch.
        """
        return list(self._catalog.keys.take(self._rows[self._tally.skipped[self._rows]]))

    def subset(self: Self, indices: Any) -> Self:
        """A view of the samples at these positions, under this mask, or with these keys.

        Example: ``small = data.subset(range(1000))``.
        """
        return self._view(self._rows[self._positions(indices)])

    def with_transform(self: Self, transform: Any) -> Self:
        """A view with another transform. Where their cached steps agree, they share the cache.

        Example: ``val = data.with_transform(val_transform)``.
        """
        view = self._view(self._rows)
        view._set_transform(transform)
        return view

    def lengths(self, by: Any = None) -> np.ndarray:
        """Each sample's length, found without decoding it.

        Args:
            by: None reads the files' headers, once, and saves the result with the index: seconds of
                audio, an array's first axis, a volume's voxels or an image's area. Or the name of a
                field or of a column, a function of the key, or ``"bytes"`` for the files' sizes,
                which only approximate a length.

        Example: ``short = clips.subset(clips.lengths() < 30)``.
        """
        return lengths_of(self, by)

    def explain(self) -> str:
        """Say which steps are cached, which run for each sample or batch, and why.

        The text is printed, and also returned. Example: ``data.explain()``.
        """
        code = self._user_code()
        where = f"worker processes, because of {', '.join(code)}" if code else "threads"
        lines = [*self._explain(), f"Loader uses:     {where}"]
        if not self._cached:
            lines.append("Nothing is kept, because cache=False.")
        print(text := "\n".join(lines))
        return _Printed(text)

    def check(self) -> dict[str, str]:
        """Decode every sample, and return the bad ones: each key with its fault.

        Example: ``good = data.subset([key for key in data.keys if key not in bad])``, after
        ``bad = data.check()``.
        """
        bad = {}
        with progress.bar("Checking", len(self), "samples") as bar:
            for row, key in zip(self._rows.tolist(), self.keys, strict=True):
                try:
                    self._verify(row)
                except SampleError as error:
                    bad[key] = str(error)
                bar.update()
        return bad

    def show(self, count: int = 16) -> Image.Image:
        """A labelled grid of samples from across the dataset, before `transform`.

        Example: ``data.show()`` as the last line of a cell.
        """
        picked = np.unique(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))
        rows = self._rows[picked].tolist()
        return preview.grid(rows, self._picture, self._catalog)

    def close(self) -> None:
        """Free the cache's RAM and close the files. A later read opens them again.

        Example: ``data.close()``.
        """
        if self._cache:
            self._cache.shrink()
        for source, _ in self._files():
            source.close()

    def __repr__(self) -> str:
        classes = f"{len(self.classes):,} classes, " if self.classes else ""
        return (
            f"<{type(self).__name__} {self._name!r}: {len(self):,} samples, {classes}"
            f"{self._cached_share():.0%} cached>"
        )

    def _repr_html_(self) -> str:
        return summary.html(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A plain DataLoader pickles its dataset for spawned workers, and pickle cannot carry
        # lambdas, or classes defined in a notebook.
        if getattr(_pickling, "active", False):
            return super().__reduce_ex__(protocol)
        _pickling.active = True
        try:
            return pickle.loads, (cloudpickle.dumps(self),)
        finally:
            _pickling.active = False

    # Shared machinery

    def _is_overridden(self) -> bool:
        """Whether a subclass has its own ``__getitem__``, which the fast paths must not bypass."""
        return type(self).__getitem__ is not BaseDataset.__getitem__

    def _view(self: Self, rows: np.ndarray) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _rows=rows)
        for derived in ("_keys", "_targets"):
            vars(view).pop(derived, None)
        registry.datasets.add(view)
        return view

    def _positions(self, indices: Any) -> np.ndarray:
        """Check positions, a mask or keys, and turn them into positions."""
        picked = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
        if picked.dtype.kind in "UO" and all(isinstance(key, str) for key in picked):
            position = {key: index for index, key in enumerate(self.keys)}
            if unknown := [key for key in picked.tolist() if key not in position]:
                raise LabelError(
                    f"{self._name} has no keys {examples(unknown)}. "
                    f"Its keys look like {examples(self.keys[:3])}."
                )
            return np.array([position[key] for key in picked.tolist()], np.int64)
        if picked.dtype == bool and picked.shape == (len(self),):
            return np.flatnonzero(picked)
        if picked.ndim != 1 or (len(picked) and picked.dtype.kind not in "iu"):
            raise TypeError(f"Expected integer positions, keys, or a mask of {len(self):,} values.")
        if len(outside := picked[(picked >= len(self)) | (picked < -len(self))]):
            raise IndexError(f"Index {outside[0]} is outside a dataset of {len(self):,} samples.")
        return picked.astype(np.int64)

    def _some_samples(self, indices: Sequence[int]) -> list[Any]:
        rows = self._rows[self._positions(indices)].tolist()
        if samples := self._samples(rows, [None] * len(rows)):
            return list(samples.values())
        return self._some_samples([self._stand_in(indices[0])]) if rows else []

    def _files_of(self, rows: np.ndarray) -> "list[tuple[Source, np.ndarray]]":
        """Each source, with the positions in it of these rows' files."""
        found = [(source, members[rows]) for source, members in self._files()]
        return [(source, members[members >= 0]) for source, members in found]

    def _fetch(self, rows: Any, now: bool) -> "list[Future[None]]":
        """Start fetching the remote files of those rows that are not cached."""
        if not any(source._is_remote for source, _ in self._files()):
            return []
        rows = np.asarray(rows, np.int64)
        if self._cache:
            rows = rows[~self._cache.has(self._slots(rows))]
        return [f for source, files in self._files_of(rows) for f in source._ahead(files, now)]

    def _stand_in(self, index: int) -> int:
        """The index of the next good sample, for a caller that cannot do with nothing."""
        for offset in range(1, len(self)):
            row = int(self._rows[other := (index + offset) % len(self)])
            if not self._tally.skipped[row]:
                try:
                    self._verify(row)
                    return int(other)
                except SampleError as error:
                    self._fail(row, error)
        raise SampleError(f"{self._name} has no readable sample. dataset.check() lists the faults.")

    def _fail(self, row: int, error: Exception) -> None:
        """Record a bad sample if it may be skipped. Otherwise raise, naming the sample."""
        if not (self._skips and isinstance(error, SampleError)):
            raise with_sample_name(error, self._describe(row))
        flags = self._tally.skipped
        new, flags[row] = not flags[row], True
        if (count := np.count_nonzero(flags)) > self._max_skipped:
            raise SampleError(
                f"{self._name} has {count:,} bad samples so far, more than max_skipped="
                f"{self._max_skipped}. Raise it if that is expected. The latest: {error}"
            ) from error
        if new and count <= 3:  # the rest are in `skipped`, and in the loader's summary
            fault = str(error).partition(". ")[0]
            warnings.warn(f"Skipped: {fault}. See dataset.skipped.", stacklevel=2)

    def _column(self, name: str) -> Any:
        """One column of the table, for this view."""
        if not self._catalog.columns:
            raise LabelError(f"{self._name} has no table, so no column {name!r}. Pass an array.")
        return find_column(self._catalog.columns, name, self._name).take(self._rows)

    def _cached_share(self) -> float:
        if self._cache is None or not len(self):
            return 0.0
        rows = self._rows[:: 1 + len(self) // 20_000]  # the panel asks every second
        return float(self._cache.ram.has(self._slots(rows)).mean())

    def _title(self) -> str:
        """A short name: the location from its archive on, or its last two folders."""
        parts = self._name.replace("\\", "/").rstrip("/#").split("/")
        return "/".join(parts[-1:] if "." in parts[-1] else parts[-2:])


class _Printed(str):
    """Text that was printed already, so a notebook does not show it again."""

    def _ipython_display_(self) -> None:
        pass


def with_sample_name(error: Exception, sample: str) -> Exception:
    """The same exception, now naming the sample. Old IPython does not show notes."""
    if isinstance(error, StreamkitError) or hasattr(error, "_streamkit_sample"):
        return error
    vars(error)["_streamkit_sample"] = sample
    note = f"while loading {sample}"
    if not error.args:
        error.args = (note,)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({note})",)
    if note not in str(error):
        vars(error).setdefault("__notes__", []).append(note)
    return error
