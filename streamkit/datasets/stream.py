"""Samples made of several files."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from streamkit.datasets import preview, steps
from streamkit.datasets.fields import Field, match_fields
from streamkit.datasets.labels import Catalog, examples
from streamkit.datasets.prepared import PreparedDataset
from streamkit.decode import formats
from streamkit.decode.image import DECODERS, ImageOptions
from streamkit.errors import LabelError, SourceError
from streamkit.memory.holders import measure
from streamkit.sources import locate
from streamkit.sources.names import Names
from streamkit.sources.source import Source
from streamkit.units import Size

Sample = dict[str, Any]


class StreamDataset(PreparedDataset):
    """Dicts of decoded files that share a key, with the key under ``"key"``.

    Args:
        source: A `Source`, or anything that `sk.open` takes.
        fields: Each field's name, with a pattern or a `Field`.
        prepare: A deterministic function of the sample. Its result is cached.
        transform: Runs on every read, and gets the whole sample.
        cache_key: Keep what `prepare` gives on disk, under this name, across restarts. Change it
            whenever `prepare` changes; a change of the files is noticed.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples with a file that cannot be decoded.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.

    Example::

        data = sk.StreamDataset("scans.zip", {"ct": "{key}.ct.npy", "meta": "{key}.meta.json"})
        data[0]["ct"].shape
    """

    def __init__(
        self,
        source: locate.Location,
        fields: Mapping[str, str | Field],
        *,
        prepare: Callable[[Sample], Any] | None = None,
        transform: Callable[..., Any] | None = None,
        cache_key: str | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
    ) -> None:
        if not isinstance(fields, Mapping) or not fields or "key" in fields:
            raise ValueError(
                'fields must be a dict such as {"image": "{key}.jpg"}, with no field named "key".'
            )
        main = locate.open(source)
        self._fields = {n: f if isinstance(f, Field) else Field(f) for n, f in fields.items()}
        self._from = {
            name: main if field.source is None else locate.open(field.source)
            for name, field in self._fields.items()
        }
        found = match_fields(self._fields, self._from)
        keys = self._complete(found, main._location)
        self._members = {
            name: np.fromiter((by_key.get(key, -1) for key in keys), np.int64, len(keys))
            for name, by_key in found.items()
        }
        self._check_decoders()
        catalog = Catalog.unlabelled(Names.of(keys))
        super().__init__(main._location, catalog, cache, on_error, max_skipped)
        self._prepare_step = prepare
        self._options = ImageOptions()
        self._set_transform(transform)
        known = cache_key is not None or not self._cached_code()
        self._open_cache(self._content() if known else None, cache_key)

    def _complete(self, found: dict[str, dict[str, int]], where: str) -> list[str]:
        """The keys that have every required field. The others are reported."""
        every = sorted(set().union(*found.values()))
        required = [name for name, field in self._fields.items() if not field.optional]
        lacking = {name: [key for key in every if key not in found[name]] for name in required}
        report = "; ".join(f"no {name!r} for {examples(k)}" for name, k in lacking.items() if k)
        keys = [key for key in every if all(key in found[name] for name in required)]
        if not keys:
            raise LabelError(
                f"No key in {where} has all its fields: {report}. Put what differs between the "
                "names in the patterns, as in '{key}_mask.png'."
            )
        if report:
            left_out = f"{len(every) - len(keys):,} of {len(every):,} keys"
            warnings.warn(f"{where}: left out {left_out}, which have {report}.", stacklevel=3)
        return keys

    def _check_decoders(self) -> None:
        for name, field in self._fields.items():
            members = self._members[name]
            files = self._from[name].names.take(members[members >= 0])
            if field.decode is None and (odd := [f for f in files if not formats.kind_of(f)]):
                raise SourceError(
                    f"No decoder is known for {examples(odd, 2)}. Give one, as in sk.Field("
                    f"{field.pattern!r}, decode=...): {', '.join(formats.KINDS)} or a function."
                )

    def _content(self) -> str:
        """Text that changes with anything, apart from user code, that changes a sample."""
        digest = hashlib.sha256(ascii((DECODERS, self._options)).encode())
        for name, field in self._fields.items():
            decoder = "user" if callable(field.decode) else field.decode
            digest.update(
                ascii((name, field.pattern, decoder, self._from[name]._identity)).encode()
            )
            digest.update(self._members[name].tobytes())
        return digest.hexdigest()

    def _read(self, row: int) -> Sample:
        sample: Sample = {}
        for name, field in self._fields.items():
            source, member = self._from[name], int(self._members[name][row])
            if member < 0:
                sample[name] = None
            elif callable(field.decode):
                sample[name] = field.decode(source._read_at(member))
            else:
                kind = field.decode or formats.kind_of(source.names[member]) or "bytes"
                file = formats.Request(
                    source._read_at(member), source._describe(member), self._options
                )
                sample[name] = formats.decode(kind, file)
                del file
        return {**sample, "key": self._catalog.keys[row]}

    def _prepare(self, row: int) -> Any:
        sample = self._read(row)
        return sample if self._prepare_step is None else self._prepare_step(sample)

    def _estimate(self, rows: np.ndarray) -> float | None:
        return None if self._cached_code() else measure(self._read(rows[0]))[0]

    def _verify(self, row: int) -> None:
        self._read(row)

    def _picture(self, row: int) -> Image.Image:
        return preview.picture(self._read(row))

    def _files_of(self, rows: np.ndarray) -> list[tuple[Source, np.ndarray]]:
        found = [(self._from[name], members[rows]) for name, members in self._members.items()]
        return [(source, members[members >= 0]) for source, members in found]

    def _cached_code(self) -> list[str]:
        code = [
            f"the decoder of {n!r}" for n, field in self._fields.items() if callable(field.decode)
        ]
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
