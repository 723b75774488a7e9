"""Batches of one of our own datasets, in a thread, a worker process or the calling thread."""

import collections
import contextlib
import dataclasses
from typing import Any

import numpy as np
import torch

from streamkit.datasets.base import look_for_changes, pipeline_of
from streamkit.datasets.pipeline import routes
from streamkit.datasets.pipeline.batching import (
    BatchRun,
    HeadStart,
    NotCached,
    PixelBatch,
    Samples,
    Seeds,
)
from streamkit.datasets.pipeline.in_place import CachedStack
from streamkit.datasets.pipeline.pipeline import Pipeline, Weight
from streamkit.datasets.pipeline.placement import Work
from streamkit.datasets.pipeline.values import size_of
from streamkit.loading.allowance import BufferPool
from streamkit.loading.collate import Collate, by_position, collate, stack, stack_with_gaps
from streamkit.loading.devices import on_the_cpu
from streamkit.loading.makers import SKIPPED, Fetches, MadeBatch, Maker
from streamkit.loading.order.requests import BatchRequest, PassRequests
from streamkit.memory.budget.ledger import ledger
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.randomness import Randomness
from streamkit.transforms.tail import flip
from streamkit.util.concurrency import stopping

# Batches that are looked up in the cache together, which takes little longer than one does.
_TOGETHER = 16

# One batch holds no more than this share of the budget while it waits for the user's code.
_SHARE_FOR_A_HEAD_START = 0.125


class PipelineMaker(Maker):
    """Makes batches through a dataset's pipeline.

    With `never_empty`, a batch whose samples were all skipped holds the next good one.
    `trusts_the_cache` becomes False once samples have left the cache during the pass.
    """

    def __init__(
        self, dataset: Any, pipeline: Pipeline, collate_fn: Collate, never_empty: bool
    ) -> None:
        super().__init__(dataset, collate_fn)
        self.pipeline = pipeline
        # An edit to a dataset's own transform may leave its cache good, but not a worker's copy.
        self.held_transforms = pipeline.sample_loader.transforms
        if not self.user_collates:
            self.randomness = Randomness(ADAPTERS, pipeline.all_transforms())
        is_default = collate_fn in (stack, stack_with_gaps)
        self._by_batch = is_default and pipeline.records.collate is None
        self._route = routes.choose_route(pipeline, self._by_batch)
        self._is_default = is_default
        self._never_empty = never_empty
        self.trusts_the_cache = True

    @property
    def weight(self) -> Weight:
        return self.pipeline.weight

    @weight.setter
    def weight(self, weight: Weight) -> None:
        self.pipeline.weight = weight

    def work(self, coming: np.ndarray | None) -> Work:
        pipeline = self.pipeline
        coming = np.arange(len(pipeline)) if coming is None else coming
        with stopping.stoppable():
            pipeline.forget_edited(coming)
        may_skip_user_code = bool(pipeline.sample_loader.user_code) and self.trusts_the_cache
        work = pipeline.work(len(coming), may_skip_user_code and pipeline.is_cached(coming))
        collating = ["collate_fn"] if self.user_collates else []
        return dataclasses.replace(work, user_code=[*work.user_code, *collating])

    @property
    def has_state(self) -> bool:
        pipeline = self.pipeline
        loads_afresh = pipeline.sample_loader.user_code and pipeline.stage.cache is None
        return bool(pipeline.user_steps() or self.user_collates or loads_afresh)

    def serves_like(self, other: Maker) -> bool:
        if not isinstance(other, PipelineMaker) or other.collate_fn != self.collate_fn:
            return False
        if not self.pipeline.records.is_lasting:  # its copy of the user's arrays may be old
            return False
        is_same_view = self.pipeline.is_the_same_view_as(other.pipeline)
        return is_same_view and self.held_transforms == other.held_transforms

    def after_edits(self) -> Maker:
        look_for_changes(self.dataset)
        pipeline = pipeline_of(self.dataset)
        assert pipeline is not None
        if pipeline.is_the_same_view_as(self.pipeline):
            return self
        pipeline.forget_edited(np.arange(len(pipeline)))  # the parent knew only of its own view
        return PipelineMaker(self.dataset, pipeline, self.collate_fn, self._never_empty)

    def ready_to_fork(self) -> None:
        pipeline = self.pipeline
        if pipeline.runs_user_code or not pipeline.plan.fits_threads or self.user_collates:
            super().ready_to_fork()

    def fetch(self, indices: np.ndarray) -> Fetches:
        return self.pipeline.fetch(indices)

    def needs_only_tail(self, indices: np.ndarray) -> bool:
        if self._route not in (routes.from_records, routes.from_cache):
            return False
        return not self.pipeline.user_steps() and self.pipeline.are_images_in_ram(indices)

    def __call__(self, request: BatchRequest) -> MadeBatch:
        if request.may_run_user_code:
            return self.finish(request, None, may_load=True)
        return self._start_ahead(request)

    def finish(
        self, request: BatchRequest, head_start: HeadStart | None, may_load: bool
    ) -> MadeBatch:
        """The batch, from as far as it has got."""
        if not len(request.indices):
            return MadeBatch(self._collated_by_user([], request), 0)
        made = self._make(request, head_start, may_load)
        if not (made.is_skipped and self._never_empty):
            return made
        other = self.pipeline.next_readable(int(request.indices[0]))
        return self._make(BatchRequest(np.array([other]), request.seeds[:1]), None, may_load)

    def run(
        self, request: BatchRequest, head_start: HeadStart | None = None, may_load: bool = False
    ) -> BatchRun:
        seeds = Seeds(request.seeds, self.randomness, may_load)
        return self.pipeline.run(request.indices, seeds, head_start, request.threads)

    def _start_ahead(self, request: BatchRequest) -> MadeBatch:
        """As much of the batch as can be made without the user's code, which may be all of it."""
        pipeline, count = self.pipeline, len(request.indices)
        can_load = not pipeline.sample_loader.user_code or pipeline.is_cached(request.indices)
        if count and can_load and not pipeline.user_steps():
            with contextlib.suppress(NotCached):
                if not self.user_collates:
                    return self.finish(request, None, may_load=False)
                samples = routes.as_written(self.run(request))
                size = sum(map(size_of, samples.values()))
                return MadeBatch(HeadStart(finished=samples, size=size), count)
        most_bytes = int(ledger().allowed * _SHARE_FOR_A_HEAD_START)
        return MadeBatch(routes.start_ahead(self.run(request), self._by_batch, most_bytes), count)

    def _make(
        self, request: BatchRequest, head_start: HeadStart | None, may_load: bool
    ) -> MadeBatch:
        if head_start is not None and head_start.finished is not None:
            return self._collated(head_start.finished, request)
        made = self._route(self.run(request, head_start, may_load))
        if isinstance(made, routes.Collated):
            return MadeBatch(made.batch, len(request.indices))
        if not isinstance(made, PixelBatch):
            return self._collated(made, request)
        return MadeBatch(self.with_rest_collated(made), made.pixels.shape[0])

    def _collated(self, samples: Samples, request: BatchRequest) -> MadeBatch:
        indices, values = request.indices[list(samples)], list(samples.values())
        samples.clear()  # so that collating can free each sample once it is copied
        if not values:
            return SKIPPED
        if self.user_collates:
            batch = self._collated_by_user(values, request)
        elif self._by_batch:
            allows_gaps = self.collate_fn is stack_with_gaps
            batch = collate(values, lambda at: self.pipeline.describe(indices[at]), allows_gaps)
        elif self._is_default and self.pipeline.records.collate is not None:
            batch = self.pipeline.records.collate(values)
        else:
            batch = self.collate_fn(values)
        return MadeBatch(batch, len(indices))

    def with_rest_collated(self, batch: PixelBatch) -> PixelBatch:
        if not batch.collated:
            assert isinstance(batch.rest, list)
            with on_the_cpu():
                # Each sample has None in place of its image, so there are always gaps.
                batch.rest = collate(batch.rest, by_position, allows_gaps=True)
        return batch


class QuickBatches:
    """Small cached batches, made in the training thread in less time than changing threads takes.

    It gives those of `requests` from number `first`, for as long as they need only their tail.
    """

    def __init__(
        self, maker: PipelineMaker, requests: PassRequests, first: int, buffers: BufferPool
    ) -> None:
        self._maker = maker
        self._requests = requests
        self._buffers = buffers
        self._next = first
        self._found: collections.deque[tuple[PixelBatch, slice]] = collections.deque()

    def take(self) -> tuple[PixelBatch, torch.Tensor] | None:
        """The next batch and its finished images. None if the cache no longer has it."""
        if not self._found:
            self._look_up()
        if not self._found:
            return None
        batch, rows = self._found.popleft()
        stack = batch.pixels
        pixels = (
            stack.as_tensor(rows)
            if isinstance(stack, CachedStack)
            else torch.from_numpy(stack[rows])
        )
        if pixels is None:
            return None
        if batch.flips is not None:
            pixels = torch.from_numpy(flip(pixels.numpy(), batch.flips[rows]))
        if batch.tail.uses_opencv(pixels.shape):
            images = batch.tail.apply(pixels.numpy(), None, self._buffers.allocate)
            return batch, torch.from_numpy(images)
        if not batch.tail.factors:
            return batch, pixels
        floats = torch.from_numpy(self._buffers.allocate(pixels.shape, np.float32))
        return batch, batch.tail.on_tensor(pixels, None, batch.tail.factors, floats)

    def _look_up(self) -> None:
        pipeline = self._maker.pipeline
        # What comes with the image may be large, unless it is only a label.
        count = _TOGETHER if pipeline.labels or pipeline.plan.padded_crop else 1
        numbers = range(self._next, self._next + count)
        requests = [request for request in map(self._requests.at, numbers) if request]
        indices = np.concatenate([request.indices for request in requests])
        seeds = np.concatenate([request.seeds for request in requests])
        has_empty_batch = not all(len(request.indices) for request in requests)
        run = self._maker.run(BatchRequest(indices, seeds))
        if has_empty_batch or (whole := routes.lying_in_cache(run)) is None:
            return
        self._next, start = numbers.stop, 0
        for request in requests:
            rows = slice(start, start + len(request.indices))
            if pipeline.labels is not None:
                rest = pipeline.labels.of_batch(pipeline.rows[request.indices])
            else:
                assert isinstance(whole.rest, list)
                rest = whole.rest[rows]
            batch = PixelBatch(
                whole.pixels, whole.tail, whole.flips, rest, whole.path, whole.collated
            )
            self._found.append((self._maker.with_rest_collated(batch), rows))
            start = rows.stop
