"""Samples made of several files."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.datasets import joint, preview, steps
from streamkit.datasets import table as tables
from streamkit.datasets.fields import Field, complete_keys, match_fields
from streamkit.datasets.labels import Catalog, Classes, encode, examples
from streamkit.datasets.prepared import PreparedDataset
from streamkit.decode import formats
from streamkit.decode.image import DECODERS, ImageOptions
from streamkit.errors import LabelError, SampleError, SourceError
from streamkit.memory.holders import measure
from streamkit.sources import locate
from streamkit.sources.names import Names
from streamkit.sources.source import Source
from streamkit.units import Size

Sample = dict[str, Any]


class StreamDataset(PreparedDataset):
    """Dicts of decoded files that share a key, with the table's columns and ``"key"``.

    Args:
        source: A `Source`, or anything that `sk.open` takes.
        fields: Each field's name, with a pattern or a `Field`.
        table: A path or DataFrame with a row for each sample, in the order wanted.
        key: The table's column of ids. Default: the one that matches the files.
        prepare: A deterministic function of the sample. Its result is cached.
        transform: Runs on every read, on the whole sample, so that image and mask stay aligned:
            torchvision v2, albumentations, MONAI or a function.
        target: A column, several, or a function of the key. It gives `targets`, `classes` and each
            sample's ``"target"``.
        classes: The class names in label order, to number several splits alike.
        drop_unmatched: Drop table rows that have no file or no label, instead of raising.
        group_rows: Allow several rows for one id. Each column is then a list.
        exif: Turn images and masks upright by their EXIF tags.
        cache_key: Keep what `prepare` gives on disk, under this name, across restarts. Change it
            whenever `prepare` changes; a change of the files or the table is noticed.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples with a file that cannot be decoded.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.

    Example::

        fields = {"image": "images/{key}.jpg", "mask": sk.Field("masks/{key}.png", decode="mask")}
        sample = sk.StreamDataset("cars.zip", fields)[0]
    """

    def __init__(
        self,
        source: locate.Location,
        fields: Mapping[str, str | Field],
        *,
        table: Any = None,
        key: str | None = None,
        prepare: Callable[..., Any] | None = None,
        transform: Callable[..., Any] | None = None,
        target: Any = None,
        classes: Classes | None = None,
        drop_unmatched: bool = False,
        group_rows: bool = False,
        exif: bool = True,
        cache_key: str | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
    ) -> None:
        if not isinstance(fields, Mapping) or not fields or "key" in fields:
            raise ValueError(
                'fields must be a dict such as {"image": "{key}.jpg"}, with no field named "key".'
            )
        if table is None and (key is not None or not (target is None or callable(target))):
            raise LabelError("key= and target= name columns of a table. Pass table= as well.")
        main = locate.open(source)
        self._fields = {n: f if isinstance(f, Field) else Field(f) for n, f in fields.items()}
        self._from = {
            name: main if field.source is None else locate.open(field.source)
            for name, field in self._fields.items()
        }
        found = match_fields(self._fields, self._from)
        keys = complete_keys(self._fields, found, main._location)
        self._members = {
            name: np.fromiter((by_key.get(k, -1) for k in keys), np.int64, len(keys))
            for name, by_key in found.items()
        }
        catalog = Catalog.unlabelled(Names.of(keys), classes)
        self._grouped: tuple[Catalog, np.ndarray] | None = None
        if table is not None:
            column = None if callable(target) else target
            options = {"key": key, "target": column, "classes": classes, "drop": drop_unmatched}
            catalog = self._join(table, main, catalog.keys, group_rows, options)
        if callable(target):
            values = [target(name) for name in catalog.keys]
            labels = encode(values, catalog.keys, classes, "The target= function")
            catalog = Catalog(catalog.keys, *labels, catalog.columns)
        self._labelled = target is not None and target is not False
        self._kinds = {name: self._decoder(name) for name in self._fields}
        super().__init__(main._location, catalog, cache, on_error, max_skipped)
        joint.check(prepare)
        self._prepare_step, self._exif = prepare, bool(exif)
        self._set_transform(transform)
        known = cache_key is not None or not self._cached_code()
        self._open_cache(self._content() if known else None, cache_key)

    def _join(
        self, table: Any, source: Source, keys: Names, grouped: bool, options: dict[str, Any]
    ) -> Catalog:
        """Keep the samples that the table lists, in its order."""
        name = next((n for n, members in self._members.items() if members.min() >= 0), None)
        files = keys if name is None else self._from[name].names.take(self._members[name])
        picked, catalog = tables.join(
            table, source, files, aliases=keys, infer_target=False, repeats=grouped, **options
        )
        if grouped:
            _, firsts, groups = np.unique(picked, return_index=True, return_inverse=True)
            order = np.argsort(firsts[groups], kind="stable")
            firsts = np.sort(firsts)
            bounds = np.cumsum([0, *np.bincount(groups)[groups[firsts]]])
            self._grouped = catalog.take(order), bounds
            picked, catalog = picked[firsts], catalog.take(firsts)
        self._members = {name: members[picked] for name, members in self._members.items()}
        return catalog

    def _decoder(self, name: str) -> str | None:
        """Check a field's decoders now, so that a missing one is no bad sample. Gives the first."""
        field, members = self._fields[name], self._members[name]
        if callable(field.decode):
            return None
        files = self._from[name].names.take(members[members >= 0])
        kinds = [field.decode] if field.decode else list(dict.fromkeys(map(formats.kind_of, files)))
        if None in kinds:
            odd = [file for file in files if not formats.kind_of(file)]
            raise SourceError(
                f"No decoder is known for {examples(odd, 2)}. Give one, as in sk.Field("
                f"{field.pattern!r}, decode=...): {', '.join(formats.KINDS)} or a function."
            )
        for kind in kinds:
            formats.require_codec(str(kind))
        if not field.decode and kinds == ["image"] and "mask" in name.lower():
            warnings.warn(
                f"The field {name!r} will be decoded as a colour image. For class indices, write "
                f'sk.Field({field.pattern!r}, decode="mask").',
                stacklevel=3,
            )
        return kinds[0] if kinds else "bytes"

    def _content(self) -> str:
        """Text that changes with anything, apart from user code, that changes a sample."""
        digest = hashlib.sha256(ascii((DECODERS, self._labelled)).encode())
        for name, field in self._fields.items():
            described = name, self._kinds[name], self._options(field), self._from[name]._identity
            digest.update(ascii(described).encode() + self._members[name].tobytes())
        catalog, bounds = self._grouped or (self._catalog, np.zeros(0))
        own: list[Any] = [catalog.keys, self._catalog.targets, bounds]
        for label, values in [*catalog.columns.items(), *enumerate(own)]:
            flat = (
                values.tobytes() if isinstance(values, np.ndarray) else ascii(list(values)).encode()
            )
            digest.update(ascii((label, len(flat), getattr(values, "dtype", ""))).encode() + flat)
        return digest.hexdigest()

    def _options(self, field: Field) -> formats.Options:
        image = ImageOptions(exif=self._exif, keep_depth=field.keep_depth)
        return formats.Options(image, field.mapping, field.mono, field.rate)

    def _kind(self, name: str, member: int) -> str:
        named = self._fields[name].decode is not None or member < 0
        return str(self._kinds[name] if named else formats.kind_of(self._from[name].names[member]))

    def _field(self, name: str, member: int) -> Sample:
        field, source = self._fields[name], self._from[name]
        if callable(field.decode):
            return {name: None if member < 0 else field.decode(source._read_at(member))}
        file = None
        if member >= 0:
            file = formats.File(
                source._read_at(member), source._describe(member), self._options(field)
            )
        return formats.decode(self._kind(name, member), name, file)

    def _read(self, row: int) -> Sample:
        sample: Sample = {}
        for name, members in self._members.items():
            sample.update(self._field(name, int(members[row])))
        sizes = {name: tuple(v.shape[-2:]) for name, v in sample.items() if joint.kind(v)}
        masks = any(joint.kind(value) == "mask" for value in sample.values())
        if masks and len(set(sizes.values())) > 1 and self._prepare_step is None:
            raise SampleError(
                f"The image and mask of {self._describe(row)} differ in height and width: {sizes}. "
                "If the mask ignores the image's EXIF tag, pass exif=False. If they are meant to "
                "differ, resize them in prepare=."
            )
        if self._labelled:
            target = self._catalog.targets[row]
            sample["target"] = torch.from_numpy(target.copy()) if target.ndim else _plain(target)
        sample["key"] = self._catalog.keys[row]
        return sample | {n: v for n, v in self._cells(row).items() if n not in sample}

    def _cells(self, row: int) -> Sample:
        if self._grouped is None:
            return {name: _plain(values[row]) for name, values in self._catalog.columns.items()}
        catalog, bounds = self._grouped
        rows = range(bounds[row], bounds[row + 1])
        return {name: [_plain(values[i]) for i in rows] for name, values in catalog.columns.items()}

    def _prepare(self, row: int) -> Any:
        sample = self._read(row)
        return sample if self._prepare_step is None else joint.apply(self._prepare_step, sample)

    def _set_transform(self, transform: Any) -> None:
        joint.check(transform)
        self._transform = transform

    def _apply(self, sample: Any) -> Any:
        return joint.apply(self._transform, sample)

    def _estimate(self, rows: np.ndarray) -> float | None:
        return None if self._cached_code() else measure(self._read(rows[0]))[0]

    def _verify(self, row: int) -> None:
        self._read(row)

    def _picture(self, row: int) -> Image.Image:
        return preview.picture(self._read(row))

    def _files(self) -> list[tuple[Source, np.ndarray]]:
        return [(self._from[name], members) for name, members in self._members.items()]

    def _measurable(self) -> dict[str, tuple[Source, np.ndarray, str]]:
        return {
            name: (self._from[name], self._members[name], kind)
            for kind in formats.MEASURABLE
            for name in self._fields
            if self._kinds[name] == kind
        }

    def _cached_code(self) -> list[str]:
        code = [f"the decoder of {name!r}" for name, kind in self._kinds.items() if kind is None]
        return code + ["prepare"] * (self._prepare_step is not None)

    def _user_code(self) -> list[str]:
        return self._cached_code() + [steps.describe(step) for step in self._unknown_steps()]

    def _explain(self) -> list[str]:
        prepare = ", prepare" if self._prepare_step else ""
        after = [] if self._transform is None else steps.flatten(self._transform)
        return [
            f"cached:          decoding of {', '.join(self._fields)}{prepare}",
            f"each sample:     {', '.join(map(steps.describe, after)) or 'nothing'}",
        ]


def _plain(value: Any) -> Any:
    """A Python number, except for float32, which should stay that in a batch."""
    return value.item() if isinstance(value, np.generic) and value.dtype != np.float32 else value
