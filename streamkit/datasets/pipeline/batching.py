"""One batch on its way: its rows, seeds and labels, and what every route does with a sample."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch

from streamkit.datasets.pipeline.cached_stage import CachedStage
from streamkit.datasets.pipeline.in_place import CachedImages, copy_out
from streamkit.datasets.pipeline.reading import Reading
from streamkit.datasets.pipeline.values import free_what_was_cropped, size_of
from streamkit.decode.pixels import Pixels
from streamkit.memory.budget.making import current_account
from streamkit.transforms.kernels.crops import BatchCrop, PaddedCrop
from streamkit.transforms.plan import run
from streamkit.transforms.randomness import Draws, Progress, Randomness
from streamkit.transforms.sample import Frame, Sample
from streamkit.transforms.step import Step
from streamkit.transforms.tail import ImageStack, Patch, Tail, erase
from streamkit.util import stopwatch
from streamkit.util.nesting import Path

# Mixed into a sample's seed, so that loading does not draw the same numbers as the steps.
_FOR_LOADING = 0x10AD
# Smaller entries are copied out of the cache sooner than they are cropped within it.
_WORTH_CROPPING_IN_PLACE = 4 << 20

# Whole samples by their position in the batch. Skipped ones are missing.
Samples = dict[int, object]


class Targets(Protocol):
    def one(self, row: int) -> object: ...

    def many(self, rows: np.ndarray) -> object:
        """What collating each row's target would give."""


class ArrayTargets:
    def __init__(self, targets: np.ndarray) -> None:
        self._targets = targets

    def one(self, row: int) -> object:
        target = self._targets[row]
        if target.ndim:
            return torch.from_numpy(target.copy())
        return int(target) if target.dtype.kind == "i" else target

    def many(self, rows: np.ndarray) -> object:
        return torch.from_numpy(self._targets[rows])


@dataclass(frozen=True)
class Labels:
    """What follows the image in a sample: its `features`, if there are any, and its label."""

    targets: Targets
    transform: Callable[..., object] | None = None
    features: np.ndarray | None = None

    def of_sample(self, row: int) -> tuple[object, ...]:
        """The sample, with None in place of its image."""
        target = self.targets.one(row)
        label = target if self.transform is None else self.transform(target)
        if self.features is None:
            return None, label
        return None, torch.from_numpy(self.features[row].copy()), label

    def of_batch(self, rows: np.ndarray) -> list[object]:
        """What collating the samples of these rows would give, where there is no `transform`."""
        features = [] if self.features is None else [torch.from_numpy(self.features[rows])]
        return [None, *features, self.targets.many(rows)]


def relabels(labels: Labels | None) -> bool:
    """Whether the user's code runs on each label."""
    return labels is not None and labels.transform is not None


@dataclass
class PixelBatch:
    """8-bit images that still need their tail, which the loader runs where it is cheapest.

    `rest` is each sample with None at `path`, or if `collated` the batch that those make.
    """

    pixels: ImageStack
    tail: Tail
    flips: np.ndarray | None
    rest: object
    path: Path
    collated: bool = False
    patches: Sequence[Sequence[Patch]] = ()

    def with_images(self, images: torch.Tensor) -> object:
        if self.patches:
            erase(images, self.patches)
        wrap = self.tail.wrap
        return Frame(self.rest, self.path).filled_with(wrap(images) if wrap else images)


@dataclass(frozen=True)
class Seeds:
    """A seed for each sample of a batch, and the generators that are to follow them.

    Without `may_load`, a sample that would need the user's code to load raises `NotCached`.
    """

    values: np.ndarray
    randomness: Randomness
    may_load: bool = True


class NotCached(Exception):
    """A sample needs the user's code to load, and that may not run in this thread or process."""


class Progressed(NamedTuple):
    """A sample that has had `steps` steps of the middle, and how far its draws got in those."""

    sample: Sample
    steps: int
    draws: Progress


@dataclass
class HeadStart:
    """What was done for a batch ahead of the user's code, and the bytes that this holds.

    Attributes:
        progressed: By position in the batch.
        decoded: Samples that await ``prepare``, by row.
        finished: All samples, if only the collate function is left.
    """

    progressed: dict[int, Progressed] = field(default_factory=dict)
    decoded: dict[int, object] = field(default_factory=dict)
    finished: Samples | None = None
    size: int = 0

    def hold(self, size: int) -> None:
        """Count further bytes, here and against the batch's allowance."""
        self.size += size
        if account := current_account():
            account.keep(size)


class BatchRun:
    """The making of one batch. A *position* is a sample's place in it.

    Without `seeds`, steps draw from the generators as they are.

    Attributes:
        threads: How many may share the work.
        relabels: Whether the user's code runs on each label.
        finished: The samples on which the user's dataset has run the plan's steps itself.
    """

    def __init__(
        self,
        stage: CachedStage,
        labels: Labels | None,
        rows: np.ndarray,
        seeds: Seeds | None,
        head_start: HeadStart | None,
        threads: int,
    ) -> None:
        self.stage = stage
        self.plan = stage.plan
        self.labels = labels
        self.rows = rows
        self.seeds = seeds
        self.head_start = head_start or HeadStart()
        self.threads = threads
        self.relabels = relabels(labels)
        self.finished: Samples = {}

    # Samples from the cache

    def recalled(
        self, part: range, loading: Draws, draws: Draws, by_batch: bool
    ) -> Iterator[tuple[int, Sample]]:
        """The head's result for each position that is not skipped, or what was made of it ahead."""
        account, progressed = current_account(), self.head_start.progressed
        untouched = [position for position in part if position not in progressed]
        croppable = set(self.croppable(untouched))
        others = [position for position in untouched if position not in croppable]
        with self.reading(others, loading) as samples:
            for position in part:
                if position in croppable and not self.lead_in_place(position, draws, by_batch):
                    with self.reading([position], loading) as alone:
                        sample = next(alone)
                elif position in progressed:
                    sample = progressed[position].sample
                else:
                    sample = next(samples)
                if isinstance(sample, Exception):
                    self.fail(position, sample)
                    continue
                if sample.is_finished:
                    self.finished[position] = sample.value
                else:
                    yield position, sample
                free_what_was_cropped(sample)
                if account is not None:
                    account.keep(size_of(sample.value))

    @contextlib.contextmanager
    def reading(
        self, positions: list[int], loading: Draws
    ) -> Iterator[Iterator[Sample | Exception]]:
        """The head's result for each of these positions, or what went wrong.

        The last new ones are stored only if the block ends without an exception.
        """
        rows, stage = self.rows[positions], self.stage
        if stage.records.is_remote:
            stage.records.fetch(stage.missing(rows), now=True)
            stopwatch.lap(stopwatch.READ)
        has_own_steps = bool(self.plan.steps) and not self.plan.options.as_called

        def before_loading(offset: int, is_replayed: bool) -> None:
            if stage.sample_loader.user_code:
                is_known = is_replayed and all(one.is_known for one in stage.replayed)
                if self.seeds is not None and not (self.seeds.may_load or is_known):
                    raise NotCached
                self.seed(loading, positions[offset], _FOR_LOADING if has_own_steps else 0)

        reading = Reading(stage, rows.tolist(), loading, before_loading, self.head_start.decoded)
        yield reading.samples(may_regroup=self.seeds is not None and self.seeds.may_load)
        reading.finish()

    def with_finished(self, samples: Samples) -> Samples:
        """These samples and the `finished` ones, in the batch's order."""
        samples |= self.finished
        self.finished.clear()
        return {position: samples[position] for position in sorted(samples)}

    # Steps

    def croppable(self, positions: list[int]) -> list[int]:
        """Those of `positions` whose images are best cropped where they lie in the cache."""
        stage, cache = self.stage, self.stage.cache
        if cache is None or not self.plan.cropping or stage.replays:
            return []
        if cache.mean_entry_size() < _WORTH_CROPPING_IN_PLACE:
            return []
        in_ram = cache.ram.has(stage.records.slots(self.rows[positions]))
        return list(itertools.compress(positions, in_ram))

    def lead_in_place(self, position: int, draws: Draws, by_batch: bool) -> bool:
        """Run `lead` with only the crop copied out of the cache, and say whether that worked."""
        stage, rows = self.stage, self.rows[[position]]
        assert stage.cache is not None
        if (found := stage.cache.ram.view(stage.records.slots(rows))) is None:
            return False
        images = CachedImages(stage.cache.ram, found)
        # A release may spoil what is read. Any other fault comes again on the usual route.
        with contextlib.suppress(Exception):
            if sample := images.only_sample(stage.sample_loader.roles):
                stage.receive(sample)
                stage.add_row(rows.item(), sample)
                stopwatch.lap(stopwatch.CACHE)
                progressed = self.lead(position, sample, draws, by_batch, copy_out)
                if images.intact:
                    self.head_start.progressed[position] = progressed
                    stage.count_hits(1)
                    return True
        return False

    def lead(
        self,
        position: int,
        sample: Sample,
        draws: Draws,
        by_batch: bool,
        after_crop: Callable[[Sample], None] = free_what_was_cropped,
    ) -> Progressed:
        """Run the known steps with which the middle starts."""
        plan = self.plan
        self.stage.hand_over(sample)
        if by_batch and plan.crop and self.seeds:
            (numbers,) = plan.crop.draw(self.seeds.values[position : position + 1])
            if crop_to(sample, plan.crop, numbers):
                after_crop(sample)
                return Progressed(sample, len(plan.middle), {})
        may_draw = any(step.random is not False for step in plan.leading)
        if may_draw:
            self.seed(draws, position)
        run(plan.cropping, sample, draws)
        after_crop(sample)
        run(plan.leading[len(plan.cropping) :], sample, draws)
        free_what_was_cropped(sample)
        return Progressed(sample, len(plan.leading), draws.progress() if may_draw else {})

    def run_steps(
        self, position: int, sample: Sample, steps: Sequence[Step], draws: Draws, may_draw: bool
    ) -> None:
        """Run those of `steps` that the sample has not had in its head start."""
        _, done, progress = self.head_start.progressed.pop(position, (None, None, {}))
        if done is None:
            self.stage.hand_over(sample)
        if may_draw:
            self.seed(draws, position)
        if progress:
            draws.go_on_from(progress)
        run(steps[done:], sample, draws)

    def add_label(self, position: int, sample: Sample) -> None:
        if self.labels is not None:
            sample.frame = Frame(self.labels.of_sample(int(self.rows[position])), (0,))

    # Randomness

    def may_draw(self, steps: Sequence[Step]) -> bool:
        """Whether these steps, or the label's transform after them, may draw random numbers."""
        return self.relabels or any(step.random is not False for step in steps)

    def seed(self, draws: Draws, position: int, purpose: int = 0) -> None:
        if self.seeds is not None:
            draws.seed(self.seeds.values.item(position) ^ purpose)

    @contextlib.contextmanager
    def generators(self, only_leading: bool = False) -> Iterator[tuple[Draws, Draws]]:
        """What the user's code on the cached side draws from, and what the steps draw from."""
        if self.seeds is None:
            yield Draws(), Draws()
            return
        randomness = self.seeds.randomness
        loads_with_user_code = self.stage.sample_loader.user_code and self.seeds.may_load
        if only_leading:
            fit_threads = not any(step.draws_globally for step in self.plan.leading)
        else:
            fit_threads = self.plan.fits_threads and not self.relabels
        if fit_threads and not (loads_with_user_code or self.stage.replays):
            yield Draws(), randomness.of_thread()
            return
        with randomness.of_process().borrowed() as shared:
            yield shared, randomness.of_thread() if fit_threads else shared

    # Faults

    @contextlib.contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Take an error in the block for a fault of the sample at this position."""
        try:
            yield
        except Exception as error:
            self.fail(position, error)

    def fail(self, position: int, error: Exception) -> None:
        self.stage.sample_loader.fail(int(self.rows[position]), error)


def crop_to(sample: Sample, crop: BatchCrop | PaddedCrop, numbers: list[float]) -> bool:
    """Crop a sample's image as `numbers` say, and return whether that could be done."""
    pixels = Pixels.of(sample.value)
    if (part := pixels and crop.apply(pixels, numbers)) is not None:
        sample.value = part
    return part is not None
