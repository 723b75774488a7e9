"""Splitting a transform into a cached head, a middle for each sample and a tail for each batch."""

import copy
import itertools
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from streamkit.decode.image import SpareResolution
from streamkit.decode.pixels import Form, Pixels
from streamkit.decode.roles import Role
from streamkit.errors import LabelError
from streamkit.transforms.adapters import steps_of
from streamkit.transforms.kernels.crops import BatchCrop, CroppingStep, PaddedCrop
from streamkit.transforms.kernels.shrink import EarlyResize, ShrinkingStep
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Frame, LeftBehind, Sample, Spatial
from streamkit.transforms.settings import settings_of
from streamkit.transforms.step import ContainedStep, Step, StepOptions, TailStep, Transform
from streamkit.transforms.tail import Tail, erase
from streamkit.util import stopwatch
from streamkit.util.concurrency import stopping
from streamkit.util.nesting import is_nested, spelled
from streamkit.util.optional import opencv


@dataclass(frozen=True)
class PlanOptions(StepOptions):
    """How a dataset wants its transform planned. With `fast`, images may also be held smaller.

    Attributes:
        caches_head: False leaves every step out of the cache.
        draws_by_batch: Last flips and a lone crop draw from the seeds directly, a batch at a time.
            Other datasets draw as the transform is written, and a seed must keep its meaning.
        approximate: A lone crop and the tail may use other arithmetic.
        late_fields: Fields that join a sample after the cache, so no cached step may want them.
        prepare: What runs on every read, before the transform.
    """

    caches_head: bool = True
    draws_by_batch: bool = False
    approximate: bool = False
    late_fields: frozenset[str] = frozenset()
    prepare: Transform = None


class Plan:
    """The three parts of one transform. Running them in order equals running it as written."""

    def __init__(self, transform: Transform, options: PlanOptions) -> None:
        """`transform` may be a `Step` already."""
        self.transform = transform
        self.options = options
        self.steps = [] if transform is None else steps_of(transform)
        self._takes = "image" if options.as_called else _what_they_take(self.steps)
        if options.prepare is not None:
            self.steps.insert(0, LatePrepare(transform, options))
            self._takes = "sample"
        self._settings = self._present_settings()
        head = _leading_cacheable(self.steps, options.late_fields) if options.caches_head else []
        rest = self.steps[len(head) :]
        self.tail = _trailing_batchable(rest, options.draws_by_batch)
        self.middle = rest[: len(rest) - len(self.tail)]
        self.erasers = [step for step in self.tail if step.erases]
        tail_names = (step.name for step in self.tail if not step.erases)
        self.tail_name = " + ".join(tail_names) or stopwatch.COLLATE
        self._tail_casts_masks = any(step.casts_masks for step in self.tail)
        # Frozen, so that editing a step cannot put other pixels under this plan's key.
        self.head = [step.frozen() for step in head]
        for step in (*self.head, *self.middle):
            step.configure(options)
        for step in self.tail:
            step.configure(replace(options, fast=False))  # as a batch's tail would run it
        if options.as_called and rest and isinstance(rest[0], ContainedStep):
            begun = _contained([*head, rest[0]])
            rest[0].containers = [one for step in begun for one in step.containers]
        if options.caches_head:
            self._cache_smaller_copies()
        self.key = repr([options.fast, *(_signature(step) for step in self.head)])
        self.user_steps = [step for step in rest if not step.known]
        # The steps of the middle that may run ahead of the user's code.
        self.leading = list(itertools.takewhile(lambda step: step.known, self.middle))
        self.cropping = _up_to_a_first_crop(self.leading)
        self.fits_threads = all(step.known and not step.draws_globally for step in rest)
        # Unknown code that gets the image alone could move it, and has no way to move the rest.
        is_blind = self._takes in ("image", "pairs") and bool(self.user_steps)
        self.moves = is_blind or any(step.moves for step in self.steps)
        self.crop, self.padded_crop = self._crops_for_batches()
        self.spare_resolution = self._spare_resolution()
        # The tail wants channels first, and every library wants them last.
        self.wants_planes = not self.middle or self.padded_crop is not None
        self._own_fields = {name for step in self.steps for name in step.library.own_fields}
        self._runs_on_opencv = self._needs_opencv()
        self._voiced: set[str] = set()
        self._tails: dict[tuple[Form, int], Tail | None] = {}

    @property
    def is_only_tail(self) -> bool:
        """Whether there is nothing to do for each sample, once it is cached."""
        return not (self.middle or self.erasers)

    @property
    def holds_the_gil(self) -> bool:
        """Whether known steps run so much Python that threads would mostly wait for one another."""
        has_steps = bool(self.leading or (self.erasers and not self.user_steps))
        return self.crop is None and has_steps

    def is_current(self) -> bool:
        """Whether the transform is as it was, for people edit a ``Compose`` between epochs."""
        return self._present_settings() == self._settings

    def _present_settings(self) -> object:
        seed = getattr(self.transform, "seed", None)  # albumentations' has a hand in the draws
        return settings_of(self.transform), settings_of(self.options.prepare), seed

    def admit(self, sample: Sample) -> None:
        """Give the steps the image alone or the whole sample, whichever they take."""
        if not self.takes_as_stored(sample.frame):
            sample.rejoin()
        elif sample.lone or not self.steps or self._takes_dict_whole(sample):
            return
        elif not is_nested(sample.value):
            sample.lone = True
        elif self._takes in ("image", "pairs"):
            sample.isolate(self._needed_image(sample))
        elif self._takes == "either" and (image := self._only_image(sample)):
            sample.isolate(image)

    def takes_as_stored(self, frame: Frame | None) -> bool:
        """Whether the steps take an image that another transform took out of its sample."""
        if frame is None:
            return True
        if self._takes == "either":
            others = Sample(frame.rest, {})
            return not (others.candidates({}) or self._has_own_fields(others))
        if self._takes == "pairs":
            return not isinstance(frame.rest, Mapping)
        return self._takes == "image"

    def hand_over(self, sample: Sample) -> None:
        """Put an image that was taken out of its sample in the form that the first step takes."""
        if sample.frame is not None and self.steps and not self.options.as_called:
            decoded_here = sample.role_at(sample.frame.path) is not None
            sample.value = self.steps[0].receive(sample.value, decoded_here)

    def run_as_prepare(self, sample: Sample, draws: Draws) -> None:
        """Run all the steps, and leave the sample whole for another plan."""
        was_lone = sample.lone
        fields = copy.copy(sample.value) if isinstance(sample.value, dict) else None
        self.admit(sample)
        self.hand_over(sample)
        run(self.steps, sample, draws)
        self.voice_doubts(sample)
        if not was_lone:
            sample.rejoin()
            sample.pass_roles_on(fields)

    def voice_doubts(self, sample: Sample) -> None:
        """Refuse a value that should perhaps have moved, and warn once of one that did."""
        for doubt in sample.doubts if self.moves else ():
            if isinstance(doubt, LeftBehind):
                raise LabelError(str(doubt))
            if doubt not in self._voiced:
                self._voiced.add(doubt)
                warnings.warn(doubt, stacklevel=2)

    def random_parts(self) -> list[str]:
        return [name for step in self.steps for name in step.random_parts()]

    def draw_for_containers(self, draws: Draws) -> None:
        """Draw what the transform's containers would have, when all of its steps were cached."""
        for step in _contained(self.steps):
            step.draw_for_containers(draws)

    def check_fields(self, roles: Mapping[Hashable, Role]) -> None:
        """Refuse now what `admit` would refuse for every sample with these fields."""
        if self._takes != "image":
            return
        pictures = [name for name, role in roles.items() if role in (Role.IMAGE, Role.UNKNOWN)]
        followers = [name for name, role in roles.items() if role in (Role.MASK, Role.BOXES)]
        if not pictures or (followers and self.moves):
            raise self._cannot_take([spelled((name,)) for name in pictures + followers])

    def isolate_for_tail(self, sample: Sample) -> None:
        """Leave only the 8-bit image, as `Pixels`, if the tail would change nothing else."""
        if sample.lone:
            sample.value = Pixels.of(sample.value, planar=True) or sample.value
        elif self.tail and not self._has_own_fields(sample):
            changed = sample.candidates(self.tail[0].library.names)
            if not self._tail_casts_masks:
                changed = [value for value in changed if not _is_spared_by_tails(value)]
            if len(changed) == 1 and changed[0].role is Role.IMAGE:
                self._isolate_if_batchable(sample, changed[0])

    def draw_patches(self, sample: Sample, draws: Draws) -> None:
        """Draw what the tail will erase. If it cannot take this sample, run its steps now."""
        pixels = sample.value if isinstance(sample.value, Pixels) else None
        tail = self.batch_tail(pixels.form, pixels.array.shape[2]) if pixels else None
        if pixels is None or tail is None:
            run(self.tail, sample, draws)
            return
        shape = (tail.channels, *pixels.size)
        sample.patches = [
            tail.carried_to_the_end(position, patch)
            for position, step in enumerate(self.erasers)
            for patch in step.patches(shape, draws)
        ]
        stopwatch.lap(self.erasers[0].name)

    def finish(self, sample: Sample, draws: Draws) -> None:
        """The tail, for a sample that could not join a batch."""
        if not self.erasers:
            run(self.tail, sample, draws)
        elif sample.patches is not None:
            pixels = sample.value
            assert isinstance(pixels, Pixels)
            tail = self.batch_tail(pixels.form, pixels.array.shape[2])
            assert tail is not None
            images = tail.on_tensor(
                torch.tensor(pixels.planes[None], device="cpu"), None, tail.factors
            )
            erase(images, [sample.patches])
            sample.value = images[0]

    def batch_tail(self, form: Form, channels: int) -> Tail | None:
        """The tail as one operation. None if its steps would fail, or give no tensor."""
        if (form, channels) not in self._tails:
            tail = Tail(form, channels, may_use_opencv=self._runs_on_opencv, name=self.tail_name)
            folded = all(step.fold(tail) for step in self.tail) and tail.gives_tensors
            self._tails[form, channels] = tail if folded else None
        return self._tails[form, channels]

    def _cache_smaller_copies(self) -> None:
        """Add steps to the head that shrink an image ahead of the random steps."""
        first, fast = _first_beyond_conversions(self.middle), self.options.fast
        if fast and not self.head and isinstance(first, ShrinkingStep):
            shrinker = first.shrinker()
            self.head = [shrinker] if shrinker else []
        resize = _overtaking_resize(self.middle, exactly=not fast)
        if resize and not self.options.on_objects:
            self.head.append(EarlyResize(resize))

    def _crops_for_batches(self) -> tuple[BatchCrop | None, PaddedCrop | None]:
        """What can stand for the whole middle, if that ends or starts with a crop."""
        if not self.middle or self.erasers:
            return None, None
        first, last = self.middle[0], self.middle[-1]
        padded = first.padded_crop(self.middle[1:]) if isinstance(first, CroppingStep) else None
        if self.options.draws_by_batch and isinstance(last, CroppingStep):
            return last.batch_crop(self.middle[:-1], self.options.approximate), padded
        return None, padded

    def _spare_resolution(self) -> SpareResolution | None:
        """What to ask of the decoder. None asks for a PIL image of full size."""
        first = _first_beyond_conversions([*self.head, *self.middle])
        if first is not None and self.options.fast and self.head:
            return first.spare_resolution if isinstance(first, ShrinkingStep) else _none_to_spare
        return _none_to_spare if first is not None and first.library.wants_array else None

    def _needs_opencv(self) -> bool:
        """Whether any step will run on OpenCV. It is imported now, so that workers inherit it."""
        on_kernels = self.options.fast and any(step.has_kernel for step in self.middle)
        by_choice = (on_kernels or (self.options.approximate and self.tail)) and opencv()
        return bool(by_choice) or any("cv2" in step.library.relies_on for step in self.steps)

    def _isolate_if_batchable(self, sample: Sample, image: Spatial) -> None:
        pixels = Pixels.of(image.data)
        if pixels and self.batch_tail(pixels.form, pixels.array.shape[2]):
            sample.isolate(image._replace(data=pixels))

    def _takes_dict_whole(self, sample: Sample) -> bool:
        return self._takes == "pairs" and isinstance(sample.value, Mapping)

    def _has_own_fields(self, sample: Sample) -> bool:
        fields = sample.value if isinstance(sample.value, Mapping) else {}
        return not self._own_fields.isdisjoint(fields)

    def _only_image(self, sample: Sample) -> Spatial | None:
        if Role.MASK in sample.roles.values():  # which is quicker to tell
            return None
        values = sample.candidates(self.steps[0].library.names)
        if len(values) != 1 or self._has_own_fields(sample):
            return None
        (value,) = values
        is_image = value.role is Role.IMAGE or (
            value.role is Role.UNKNOWN and sample.role_at(value.path) is not Role.VOLUME
        )
        return value if is_image and not is_nested(value.data) else None

    def _needed_image(self, sample: Sample) -> Spatial:
        roles = sample.roles
        values = sample.spatial({})
        sample.roles = roles
        images = [value for value in values if value.role is Role.IMAGE]
        if len(images) != 1 or (len(values) > 1 and self.moves):
            raise self._cannot_take([spelled(value.path) for value in values])
        return images[0]

    def _cannot_take(self, fields: Sequence[str]) -> TypeError:
        return TypeError(
            f"{self.steps[0].name} takes one image alone, and the sample has "
            f"{', '.join(fields) or 'none'}. For a whole sample, use torchvision.transforms.v2, "
            "albumentations or a function."
        )


class LatePrepare(Step):
    """The options' `prepare` as a step, which leaves the sample as `transform` takes it."""

    random = True  # to a cache it is, since it differs from row to row

    def __init__(self, transform: Transform, options: PlanOptions) -> None:
        super().__init__(options.prepare)
        self.name = "prepare"
        self._own = Plan(options.prepare, PlanOptions(caches_head=False))
        self._next = Plan(transform, replace(options, prepare=None))

    def __call__(self, sample: Sample, draws: Draws) -> None:
        self._own.run_as_prepare(sample, draws)
        self._next.admit(sample)
        self._next.hand_over(sample)
        self._next.voice_doubts(sample)

    def random_parts(self) -> list[str]:
        return self._own.random_parts()


def run(steps: Sequence[Step], sample: Sample, draws: Draws) -> None:
    with stopping.stoppable():
        for step in steps:
            step(sample, draws)
            stopwatch.lap(step.name)
            if not step.known:
                sample.forget_layout()


def _what_they_take(steps: Sequence[Step]) -> str:
    """What the steps together take: one of `Step.takes`, or ``"pairs"``.

    That means the image of a tuple, but a dict whole, since a function may pick a field of it.
    """
    if steps and steps[0].takes == "image":
        return "image"
    if any(step.takes == "image" for step in steps):
        return "pairs"
    return "either" if steps and all(step.takes != "sample" for step in steps) else "sample"


def _overtaking_resize(middle: Sequence[Step], exactly: bool) -> Step | None:
    """A resize that could go before all the steps ahead of it, so that its result is cached."""
    for at, step in enumerate(middle[1:], 1):
        if isinstance(step, ShrinkingStep) and all(
            step.may_overtake(earlier, exactly) for earlier in middle[:at]
        ):
            return step
    return None


def _leading_cacheable(steps: Sequence[Step], late_fields: frozenset[str]) -> list[Step]:
    def fits(step: Step) -> bool:
        is_blind_to_them = step.takes != "sample" and late_fields.isdisjoint(
            step.library.own_fields
        )
        return step.cacheable and (is_blind_to_them or not late_fields)

    head = list(itertools.takewhile(fits, steps))
    while head and _converts(head[-1]):
        head.pop()  # so that transforms that differ only in these share a cache
    return head


def _contained(steps: Sequence[Step]) -> list[ContainedStep]:
    return [step for step in steps if isinstance(step, ContainedStep)]


def _converts(step: Step) -> bool:
    return isinstance(step, TailStep) and step.converts


def _first_beyond_conversions(steps: Sequence[Step]) -> Step | None:
    return next(itertools.filterfalse(_converts, steps), None)


def _up_to_a_first_crop(steps: list[Step]) -> list[Step]:
    """A crop and the conversions ahead of it, if nothing else comes first."""
    first = _first_beyond_conversions(steps)
    if isinstance(first, CroppingStep) and first.crops:
        return steps[: steps.index(first) + 1]
    return []


def _trailing_batchable(steps: Sequence[Step], may_draw: bool) -> list[TailStep]:
    """The steps of the tail. Flips draw by the batch and erasers as written, so never both."""
    plain = _trailing(steps, lambda step: step.batchable and (may_draw or not step.random))
    erasing = _trailing(steps, lambda step: step.erases or (step.batchable and not step.random))
    return erasing if any(step.erases for step in erasing) else plain


def _trailing(steps: Sequence[Step], fits: Callable[[TailStep], bool]) -> list[TailStep]:
    found: list[TailStep] = []
    for step in reversed(steps):
        if not (isinstance(step, TailStep) and fits(step)):
            break
        found.insert(0, step)
    return found


def _signature(step: Step) -> object:
    """All that decides what a step makes, with versions, since a disk cache outlives an upgrade."""
    library = step.library
    packages = type(step.transform).__module__.partition(".")[0], *library.relies_on
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in packages]
    fields = sorted(library.names.items()), sorted(library.own_fields)
    return step.name, versions, fields, settings_of(step.configured)


def _none_to_spare(height: int, width: int) -> float:
    return 1


def _is_spared_by_tails(value: Spatial) -> bool:
    """Whether it comes out of collating the same, with or without a tail's conversions."""
    dimensions = getattr(value.data, "ndim", None)
    return value.role in (Role.MASK, Role.BOXES) and dimensions == 2
