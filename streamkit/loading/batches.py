"""Making one batch. This runs in a loader thread, a worker process or the main thread."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from streamkit.datasets import steps
from streamkit.datasets.base import BaseDataset, with_sample_name
from streamkit.datasets.randomness import seed_globals
from streamkit.datasets.tail import PixelBatch
from streamkit.loading.collate import collate
from streamkit.loading.facts import unwrapped
from streamkit.loading.padding import pad_collate
from streamkit.loading.schedule import Job


class Made(NamedTuple):
    """A batch, which may be a `PixelBatch`, and the number of samples in it."""

    batch: Any
    samples: int


class Maker:
    """Turns a job into a batch. It is sent to worker processes whole."""

    dataset: Any

    def __init__(
        self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, never_empty: bool
    ) -> None:
        self.dataset = dataset = unwrapped(dataset)
        # A subclass that overrides ``__getitem__`` is user code, and must be called through it.
        self.ours = isinstance(dataset, BaseDataset) and not dataset._is_overridden()
        self._collate_fn, self._never_empty = collate_fn, never_empty
        self._steps = [] if self.ours else steps.held_by(dataset)
        self._images = self.ours and hasattr(dataset, "_pixel_batch") and collate_fn is None
        self._user_collates = getattr(collate_fn, "func", collate_fn) not in (None, pad_collate)

    @property
    def weight(self) -> tuple[int, int]:
        """A sample's bytes, and the bytes used in making it, if an earlier loader found out."""
        weights = self.dataset._weights if self.ours else {}
        return weights.get(id(getattr(self.dataset, "transform", None)), (0, 0))

    @weight.setter
    def weight(self, sizes: tuple[int, int]) -> None:
        if self.ours:
            self.dataset._weights[id(self.dataset.transform)] = sizes

    def fetch(self, job: Job) -> list[Future[None]]:
        """Start fetching a later batch's files, if they are remote."""
        return self.dataset._fetch(self.dataset._rows[job.indices], now=False) if self.ours else []

    def is_in_ram(self, indices: np.ndarray) -> bool:
        """Whether these samples are all cached, and need nothing but their tail."""
        return self._images and self.dataset._is_in_ram(self.dataset._rows[indices])

    def has_user_code(self) -> bool:
        return not self.ours or bool(self.dataset._user_code()) or self._user_collates

    def __call__(self, job: Job) -> Made:
        """The batch. It has 0 samples if all were skipped, unless it must never be empty."""
        made = self._make(job)
        if made.samples or not self._never_empty:
            return made
        stand_in = self.dataset._stand_in(int(job.indices[0]))
        return self._make(Job(np.array([stand_in]), job.seeds[:1]))

    def _make(self, job: Job) -> Made:
        dataset = self.dataset
        if not self.ours:
            samples = dict(enumerate(map(self._foreign, job.indices.tolist(), job.seeds.tolist())))
            return self._collated(samples, job, lambda at: f"sample {job.indices[at]}")
        rows = dataset._rows[job.indices]
        if self._images:
            made = dataset._pixel_batch(rows, job.seeds, job.threads)
            if isinstance(made, PixelBatch):
                if not made.collated:
                    made.labels = collate(made.labels, lambda at: f"label {at} of the batch")
                return Made(made, made.pixels.shape[0])
            samples = made
        else:
            samples = dataset._samples(rows.tolist(), job.seeds.tolist())
        return self._collated(samples, job, lambda at: dataset._describe(rows[at]))

    def _foreign(self, index: int, seed: int) -> Any:
        seed_globals(seed, *self._steps)
        try:
            return self.dataset[index]
        except Exception as error:
            with_sample_name(error, f"sample {index}")
            raise

    def _collated(self, samples: dict[int, Any], job: Job, name: Callable[[int], str]) -> Made:
        kept, values = list(samples), list(samples.values())
        samples.clear()
        if not kept:
            return Made(None, 0)
        if self._collate_fn is None:
            return Made(collate(values, lambda at: name(kept[at])), len(kept))
        if self._user_collates:
            seed_globals(int(np.bitwise_xor.reduce(job.seeds)) ^ 0xC011A7E)
        return Made(self._collate_fn(values), len(kept))
