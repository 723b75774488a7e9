"""Datasets whose samples are any Python values: made once, cached, then transformed."""

import contextlib
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

from streamkit.datasets import steps
from streamkit.datasets.base import BaseDataset
from streamkit.datasets.randomness import PrivateDraws, seed_globals
from streamkit.memory import codec
from streamkit.memory.cache import Spec, open_cache
from streamkit.memory.store import Entry


class PreparedDataset(BaseDataset):
    """Subclasses provide `_prepare`, which must be deterministic."""

    def _prepare(self, row: int) -> Any:
        raise NotImplementedError

    def _apply(self, sample: Any) -> Any:
        return self._transform(sample)

    def _open_cache(self, content: str | None, cache_key: str | None) -> None:
        """`content` stands for all that decides the samples, or is None if user code does."""
        if cache_key is not None and not isinstance(cache_key, str):
            raise TypeError(f"cache_key must be text, such as 'resampled-v1', not {cache_key!r}.")
        named = cache_key is not None
        key = f"{type(self).__name__} {content} {cache_key!r}"
        lasting = named or content is not None
        spec = Spec(
            key if lasting else os.urandom(16).hex(),
            len(self._rows),
            cache_key or self._name,
            self._cap,
            lasting,
            write_through=named,
        )
        self._cache = open_cache(spec) if self._cached else None

    def _verify(self, row: int) -> None:
        self._prepare(row)

    def _unknown_steps(self) -> list[Any]:
        written = [] if self._transform is None else steps.flatten(self._transform)
        return [step for step in written if not steps.is_recognised(step)]

    def _samples(self, rows: list[int], seeds: Sequence[int | None]) -> dict[int, Any]:
        samples, hits = {}, 0
        self._fetch(rows, now=True)
        on_disk = self._cache is not None and self._cache.has_disk()
        if self._cache:
            self._cache.touch(len(rows))
        user_code, unknown = self._user_code(), self._unknown_steps()
        for position, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
            try:
                hit, sample = self._recall(row, on_disk) or (False, self._make(row))
                hits += hit
                if self._transform is not None:
                    if seed is not None and user_code:
                        seed_globals(seed, *unknown)
                    private = seed is not None and not user_code
                    with PrivateDraws(seed or 0) if private else contextlib.nullcontext():
                        sample = self._apply(sample)
                samples[position] = sample
                del sample
            except Exception as error:
                self._fail(row, error)
        self._tally.count(hits, len(rows) - hits)
        return samples

    def _recall(self, row: int, on_disk: bool) -> tuple[bool, Any] | None:
        if self._cache is None or (found := self._cache.get(row, on_disk, codec.cut)) is None:
            return None
        try:
            return True, codec.decode(codec.unframe(found.parts))
        except (ImportError, AttributeError):  # stored with a class that no longer exists
            return None

    def _make(self, row: int) -> Any:
        start = time.perf_counter()
        sample = self._prepare(row)
        seconds = time.perf_counter() - start
        if self._cache is not None:
            try:
                parts = codec.frame(codec.encode(sample))
            except Exception as error:
                warnings.warn(f"Samples of {self._name} cannot be cached: {error}", stacklevel=2)
            else:
                self._cache.put([Entry(row, parts)], seconds)
        return sample
