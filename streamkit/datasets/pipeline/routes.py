"""The routes from a batch's rows to the batch, and the choice among them.

From the quickest to the plainest they are `from_records`, `from_cache`, `shared_tail` and
`as_written`. Each of the first two falls back on the next where a batch does not suit it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from streamkit.datasets.pipeline.batching import (
    BatchRun,
    HeadStart,
    NotCached,
    PixelBatch,
    Samples,
    crop_to,
    relabels,
)
from streamkit.datasets.pipeline.pipeline import Pipeline
from streamkit.datasets.pipeline.values import size_of
from streamkit.decode.pixels import Pixels
from streamkit.memory.budget.making import decoding
from streamkit.transforms.kernels.crops import BatchCrop, PaddedCrop
from streamkit.transforms.plan import run
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Frame, Sample
from streamkit.transforms.tail import ImageStack, SeparateImages, Tail, choose_flips
from streamkit.util import stopwatch
from streamkit.util.concurrency.threads import split_over_threads
from streamkit.util.hashing import uniforms

# Mixed into a sample's seed, so that the tail does not draw the same numbers as the middle.
_FOR_THE_TAIL = 0x5EED


class Collated(NamedTuple):
    """A batch that needs nothing more."""

    batch: object


Route = Callable[[BatchRun], Collated | PixelBatch | Samples]


def choose_route(pipeline: Pipeline, by_batch: bool) -> Route:
    """The quickest route for all of a pipeline's batches.

    `by_batch` says that samples are only stacked, so that nobody needs to see them one by one.
    """
    plan = pipeline.plan
    if not by_batch:
        return as_written
    if relabels(pipeline.labels):
        return shared_tail
    if not (plan.steps or pipeline.sample_loader.user_code):
        return from_records
    return from_cache if plan.is_only_tail or plan.padded_crop else shared_tail


def from_records(batch: BatchRun) -> Collated | PixelBatch | Samples:
    """Have the records stack their own rows, with no sample made."""
    whole = batch.stage.records.whole_batch(batch.rows)
    return from_cache(batch) if whole is None else Collated(whole)


def from_cache(batch: BatchRun) -> PixelBatch | Samples:
    """Leave the images where they lie in RAM, for the tail to read, with no sample made."""
    ready = None if batch.head_start.progressed else lying_in_cache(batch)
    return ready or shared_tail(batch)


def shared_tail(batch: BatchRun) -> PixelBatch | Samples:
    """Run the middle on each sample, and leave the tail for the batch if its images are alike."""
    parts = split_over_threads(functools.partial(_middles, batch), len(batch.rows), batch.threads)
    stopwatch.skip()  # the wait for other threads, which did the same as this one
    made = {position: sample for part in parts for position, sample in part.items()}
    stacked = None if batch.finished else _stacked(batch, made)
    return stacked or batch.with_finished(_tails_one_by_one(batch, made))


def as_written(batch: BatchRun) -> Samples:
    """Run every step on each sample, just as the transform is written."""
    steps = [*batch.plan.middle, *batch.plan.tail]
    may_draw = batch.may_draw(steps)
    made: Samples = {}
    with batch.generators() as (loading, draws):
        for position, sample in batch.recalled(range(len(batch.rows)), loading, draws, False):
            with batch.blaming(position):
                batch.run_steps(position, sample, steps, draws, may_draw)
                batch.plan.voice_doubts(sample)
                batch.add_label(position, sample)
                made[position] = sample.whole()
            del sample
    return batch.with_finished(made)


def start_ahead(batch: BatchRun, by_batch: bool, most_bytes: int) -> HeadStart:
    """Do all that comes before the user's code, for as many samples as fit in `most_bytes`.

    `by_batch` is as for `choose_route`, whose route goes on from there. A sample that fails is
    left out, and fails again when its turn comes.
    """
    stage, start = batch.stage, batch.head_start
    if not all(one.is_known for one in stage.replayed):
        return start
    missing = set(stage.missing(batch.rows).tolist()) if stage.sample_loader.user_code else set()
    positions = [at for at, row in enumerate(batch.rows.tolist()) if row not in missing]
    generators = batch.generators(only_leading=True)
    with decoding(), contextlib.suppress(NotCached), generators as (loading, draws):
        for position in batch.croppable(positions):
            if start.size <= most_bytes and batch.lead_in_place(position, draws, by_batch):
                start.hold(size_of(start.progressed[position].sample.value))
        positions = [at for at in positions if at not in start.progressed]
        with batch.reading(positions, loading) as samples:
            for position, sample in zip(positions, samples, strict=False):
                if isinstance(sample, Sample):
                    with contextlib.suppress(Exception):
                        start.progressed[position] = batch.lead(position, sample, draws, by_batch)
                        start.hold(size_of(sample.value))
                if start.size > most_bytes:
                    break
        for row in () if stage.records.user_code else missing:
            if start.size > most_bytes:
                break
            with contextlib.suppress(Exception):
                start.decoded[row] = stage.records.load(row)
                start.hold(size_of(start.decoded[row]))
    return start


def lying_in_cache(batch: BatchRun) -> PixelBatch | None:
    """What `from_cache` gives, or None unless the images are all in RAM and alike."""
    plan, crop = batch.plan, batch.plan.padded_crop
    images = batch.stage.images_in_ram(batch.rows)
    if images is None or (layout := images.layout()) is None:
        return None
    if crop and not (layout.form == "pil" and crop.takes(layout.height, layout.width)):
        return None
    extras = images.extras(layout.size)
    if extras is None or (crop and any(one.reduction for one in extras)):
        return None
    frames = [one.frame for one in extras] if batch.labels is None else []
    if frames and not (_are_alike(frames) and all(map(plan.takes_as_stored, frames))):
        return None
    if (tail := plan.batch_tail(layout.form, layout.channels)) is None:
        return None
    batch.stage.count_hits(len(batch.rows))
    stack: ImageStack = images.stack(layout, functools.partial(_planes_again, batch))
    if crop:
        assert batch.seeds is not None  # without a loader, only plans with no middle come here
        stack = crop.over(stack, batch.seeds.values)
    return _pixel_batch(batch, stack, tail, slice(None), frames)


def _planes_again(batch: BatchRun, positions: slice) -> np.ndarray:
    """Make again the images that were released from the cache while they were being read."""
    planes = []
    lost = list(range(len(batch.rows))[positions])
    with decoding(), batch.generators() as (loading, _), batch.reading(lost, loading) as samples:
        for sample in samples:
            if isinstance(sample, Exception):
                raise sample
            pixels = Pixels.of(sample.value)
            assert pixels is not None
            planes.append(pixels.planes)
    return np.array(planes, order="C")


def _middles(batch: BatchRun, part: range) -> dict[int, Sample]:
    """The samples at these positions, ready for the tail."""
    stage = batch.stage
    with decoding(), batch.generators() as (loading, draws):
        # Known steps can simply be run again if a release spoils what they read.
        is_repeatable = not (batch.plan.user_steps or batch.relabels or batch.head_start.progressed)
        images = stage.images_in_ram(batch.rows[part]) if is_repeatable else None
        if images and (samples := images.samples(stage.sample_loader.roles)):
            for sample in samples:
                batch.plan.admit(sample)
            stopwatch.lap(stopwatch.CACHE)
            made = _run_middles(batch, part, zip(part, samples, strict=True), draws)
            for sample in made.values():
                images.let_go_of(sample)
            if images.intact:
                stage.count_hits(len(part))
                return made
        return _run_middles(batch, part, batch.recalled(part, loading, draws, True), draws)


def _run_middles(
    batch: BatchRun, part: range, samples: Iterable[tuple[int, Sample]], draws: Draws
) -> dict[int, Sample]:
    plan = batch.plan
    # A label's transform draws from where the steps left off, which a padded crop does not tell.
    padded_crop = None if batch.relabels else plan.padded_crop
    crop = (plan.crop or padded_crop) if batch.seeds else None
    numbers = crop.draw(batch.seeds.values[part]) if crop and batch.seeds else []
    may_draw = batch.may_draw([*plan.middle, *plan.erasers])
    has_no_work = plan.is_only_tail and not batch.relabels
    made = {}
    for position, sample in samples:
        if has_no_work and _is_ready_for_tail(sample):
            made[position] = sample
            continue
        try:
            if crop and position not in batch.head_start.progressed:
                _crop(batch, position, sample, crop, numbers[position - part.start], draws)
            else:
                batch.run_steps(position, sample, plan.middle, draws, may_draw)
            plan.isolate_for_tail(sample)
            if plan.erasers:
                plan.draw_patches(sample, draws)
            if batch.relabels:  # now, for it draws from where the steps left off
                batch.add_label(position, sample)
            plan.voice_doubts(sample)
            stopwatch.lap(stopwatch.COLLATE)
            made[position] = sample
        except Exception as error:
            batch.fail(position, error)
    return made


def _crop(
    batch: BatchRun,
    position: int,
    sample: Sample,
    crop: BatchCrop | PaddedCrop,
    numbers: list[float],
    draws: Draws,
) -> None:
    """Run the whole middle as one crop, or as written for an image that the crop cannot take."""
    batch.stage.hand_over(sample)
    is_cropped = crop_to(sample, crop, numbers)
    if batch.relabels or not is_cropped:
        batch.seed(draws, position)
    if is_cropped:
        stopwatch.lap(batch.plan.middle[-1].name)
    else:
        run(batch.plan.middle, sample, draws)


def _stacked(batch: BatchRun, made: dict[int, Sample]) -> PixelBatch | None:
    """The samples as one batch for the tail. None unless their images are alike."""
    plan = batch.plan
    images = [sample.value for sample in made.values() if isinstance(sample.value, Pixels)]
    kinds = {(image.array.shape, image.form) for image in images}
    frames = [sample.frame for sample in made.values()]
    if plan.erasers and any(sample.patches is None for sample in made.values()):
        return None
    if len(images) != len(made) or len(kinds) != 1 or not _are_alike(frames):
        return None
    if (tail := plan.batch_tail(images[0].form, images[0].array.shape[2])) is None:
        return None
    stack = SeparateImages([image.planes for image in images])
    stacked = _pixel_batch(batch, stack, tail, list(made), frames)
    if plan.erasers:
        stacked.patches = [sample.patches or () for sample in made.values()]
    return stacked


def _pixel_batch(
    batch: BatchRun,
    stack: ImageStack,
    tail: Tail,
    kept: slice | list[int],
    frames: list[Frame | None],
) -> PixelBatch:
    """The images at the `kept` positions, with their flips and the rest of their samples."""
    rows, flips = batch.rows[kept], None
    if count := len(tail.flips):
        if batch.seeds is None:
            numbers = torch.rand(len(rows), count, device="cpu").numpy()
        else:
            numbers = uniforms(batch.seeds.values[kept], count)
        flips = choose_flips(tail.flips, numbers)
    if batch.labels is None or batch.relabels:
        rest = [frame and frame.rest for frame in frames]
        return PixelBatch(stack, tail, flips, rest, frames[0].path if frames[0] else ())
    if batch.seeds is None:
        return PixelBatch(stack, tail, flips, list(map(batch.labels.of_sample, rows)), (0,))
    return PixelBatch(stack, tail, flips, batch.labels.of_batch(rows), (0,), collated=True)


def _tails_one_by_one(batch: BatchRun, made: dict[int, Sample]) -> Samples:
    may_draw = any(step.random for step in batch.plan.tail)
    samples: Samples = {}
    with batch.generators() as (_, draws):
        for position in list(made):
            sample = made.pop(position)
            with batch.blaming(position):
                if may_draw:
                    batch.seed(draws, position, _FOR_THE_TAIL)
                batch.plan.finish(sample, draws)
                batch.plan.voice_doubts(sample)
                if not batch.relabels:
                    batch.add_label(position, sample)
                samples[position] = sample.whole()
    return samples


def _is_ready_for_tail(sample: Sample) -> bool:
    return isinstance(sample.value, Pixels) and sample.frame is None and not sample.doubts


def _are_alike(frames: Sequence[Frame | None]) -> bool:
    """Whether each sample has its image in the same place."""
    return len({frame and frame.path for frame in frames}) == 1
