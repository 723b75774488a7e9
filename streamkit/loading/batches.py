"""Making one batch. This runs in a loader thread, a worker process or the main thread."""

from typing import NamedTuple

import numpy as np

from streamkit.loading.collate import Collate, Unbatched, by_position, collate, stack
from streamkit.loading.devices import on_the_cpu
from streamkit.loading.padding import pad_collate
from streamkit.pipeline.batching import BatchRun, PixelBatch, Samples, Seeds
from streamkit.pipeline.pipeline import Pipeline
from streamkit.pipeline.skipping import with_sample_name
from streamkit.pipeline.stacking import RoomFor
from streamkit.records.foreign import BatchReader
from streamkit.sampling.plan import BatchRequest
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.randomness import Randomness
from streamkit.util import stopping, stopwatch

_FOR_COLLATING = 0xC011A7E


class MadeBatch(NamedTuple):
    """A batch, which may be a `PixelBatch`, and the number of samples in it."""

    batch: object
    samples: int


class BatchMaker:
    """Turns requests into batches for one pass. It is sent to worker processes whole."""

    def __init__(
        self, dataset: object, pipeline: Pipeline, collate_fn: Collate | None, never_empty: bool
    ) -> None:
        self.dataset = dataset
        self.pipeline = pipeline
        self._collate_fn = collate_fn or pipeline.records.collate
        self._never_empty = never_empty
        self._user_collates = getattr(collate_fn, "func", collate_fn) not in (None, pad_collate)
        self._randomness = Randomness(ADAPTERS)
        self._may_load = True

    def plan_for(self, indices: np.ndarray, trust_the_cache: bool) -> bool:
        """Get ready to make these samples. Says whether that takes worker processes."""
        pipeline = self.pipeline
        if pipeline.records.may_be_edited:
            with stopping.stoppable():
                pipeline.forget_edited(indices)
        if pipeline.process_steps() or self._user_collates:
            return True
        if not pipeline.origin.user_code:
            return False
        self._may_load = not (trust_the_cache and pipeline.is_cached(indices))
        return self._may_load

    @property
    def has_no_state(self) -> bool:
        """Whether a worker from an earlier pass would make what a new one does."""
        loads_afresh = self.pipeline.origin.user_code and self.pipeline.stage.cache is None
        return self.pipeline.steps_are_known and not (self._user_collates or loads_afresh)

    def needs_only_tail(self, indices: np.ndarray) -> bool:
        return self._collate_fn is None and self.pipeline.needs_only_tail(indices)

    def ready_to_fork(self) -> None:
        self._may_load = True
        if self.pipeline.user_code() or self._user_collates:
            self.pipeline.ready_to_fork(self._randomness)

    def __call__(self, request: BatchRequest, room_for: RoomFor | None = None) -> MadeBatch:
        """The batch. It has 0 samples if all were skipped, unless it must never be empty."""
        made = self._make(request, room_for)
        if made.samples or not self._never_empty:
            return made
        stand_in = self.pipeline.stand_in(int(request.indices[0]))
        return self._make(BatchRequest(np.array([stand_in]), request.seeds[:1]))

    def run(self, request: BatchRequest) -> BatchRun:
        seeds = Seeds(request.seeds, self._randomness, self._may_load)
        return self.pipeline.run(request.indices, seeds)

    def _make(self, request: BatchRequest, room_for: RoomFor | None = None) -> MadeBatch:
        if self.pipeline.batch_reader and not isinstance(self._collate_fn, Unbatched):
            return self._read_at_once(self.pipeline.batch_reader, request)
        run = self.run(request)
        made = run.batch(request.threads, room_for) if self._collate_fn is None else run.samples()
        if not isinstance(made, PixelBatch):
            return self._collated(made, request)
        return MadeBatch(with_rest_collated(made), made.pixels.shape[0])

    def _read_at_once(self, read: BatchReader, request: BatchRequest) -> MadeBatch:
        """What the dataset gives goes to the collate function as it is: it may be a batch."""
        with self._randomness.of_process().borrowed() as draws:
            draws.seed(int(np.bitwise_xor.reduce(request.seeds)))
            try:
                with stopping.stoppable():
                    samples = read(request.indices.tolist())
                stopwatch.lap(stopwatch.READ)
            except Exception as error:
                first = self.pipeline.describe(request.indices[0])
                with_sample_name(error, f"the batch that starts with {first}")
                raise
            with stopping.stoppable():
                return MadeBatch((self._collate_fn or stack)(samples), len(request.indices))

    def _collated(self, samples: Samples, request: BatchRequest) -> MadeBatch:
        indices, values = request.indices[list(samples)], list(samples.values())
        samples.clear()  # so that collating can free each sample once it is copied
        if not values:
            return MadeBatch(None, 0)
        if self._collate_fn is None:
            batch = collate(values, lambda at: self.pipeline.describe(indices[at]))
        elif self._user_collates:
            with self._randomness.of_process().borrowed() as draws:
                draws.seed(int(np.bitwise_xor.reduce(request.seeds)) ^ _FOR_COLLATING)
                with stopping.stoppable():
                    batch = self._collate_fn(values)
        else:
            batch = self._collate_fn(values)
        return MadeBatch(batch, len(indices))


def with_rest_collated(batch: PixelBatch) -> PixelBatch:
    if not batch.collated:
        assert isinstance(batch.rest, list)
        with on_the_cpu():
            batch.rest = collate(batch.rest, by_position)
    return batch
