"""Finding out, on a few samples, how much of somebody's dataset can be recorded.

Each way of caching is compared with the class as written, from the same state of the generators.
"""

import contextlib
import copy
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from streamkit.datasets.pipeline.user_code.recorder import CHANGES_TRANSFORM
from streamkit.datasets.pipeline.user_code.recording import (
    Arguments,
    Call,
    Operation,
    Recording,
    Result,
    SplitTransform,
)
from streamkit.datasets.pipeline.user_code.watch import Watch
from streamkit.datasets.pipeline.values import are_equal, detached
from streamkit.decode.pixels import Form, Pixels, restored
from streamkit.errors import StreamkitError
from streamkit.transforms.plan import run
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Frame, Sample, is_picture
from streamkit.transforms.step import Library, TailStep
from streamkit.transforms.tail import Tail
from streamkit.util.concurrency.interrupts import exposed
from streamkit.util.generators import States
from streamkit.util.nesting import Path, leaves, replaced

# None of these can treat an image of another size differently from the one in the trial.
_CONVERTING = {
    *("astype", "float", "to", "type", "transpose", "permute", "moveaxis", "swapaxes", "rollaxis"),
    *("tensor", "as_tensor", "from_numpy", "array", "asarray", "ascontiguousarray", "contiguous"),
    *("copy", "clone", "truediv", "itruediv", "div", "mul", "imul", "sub", "isub", "add", "iadd"),
}

_SAMPLES = 3
# No further sample is tried after this long.
_SECONDS = 0.5
_TOLERANCE = 1e-5


class Findings(NamedTuple):
    """What a trial found: how a dataset's samples can be made and kept.

    Attributes:
        called: The numbers of the transforms whose calls are recorded. With none, nothing is.
        is_plain: Whether each sample is the result of one such call on an image, and a rest.
        obstacle: Why no sample may be kept, if that is so.
        conversion: What can be left for the batch, where samples are not plain.
        seen: Why one of the samples that were tried may not be.
    """

    called: Sequence[int] = ()
    is_plain: bool = False
    obstacle: str = ""
    conversion: "Conversion | None" = None
    seen: str = ""


class _Case(NamedTuple):
    make: Callable[[], object]
    generators: States  # as they were before it was made
    expected: object


def try_out(watch: Watch, load: Callable[[int], object], length: int, records: bool) -> Findings:
    """Find the quickest way of caching that gives the same samples as `load` does, by row.

    Without `records`, the only question is whether a sample comes out the same twice.
    """
    if watch.obstacle:
        return Findings(obstacle=watch.obstacle)
    with watch.on_trial() as has_set_something_up, exposed():
        cases, keeps_samples = _as_written(watch, load, length, has_set_something_up)
    if watch.spoiled:
        _require_harmless_edits(watch, cases)
    if keeps_samples and (watch.volatile or watch.obstacle) and records:
        return Findings(obstacle="keeps its own samples")
    if watch.obstacle:
        return Findings(obstacle=watch.obstacle)
    transforms = watch.transforms
    # From the quickest way to the plainest: whether to record, and whether to split.
    ways = [(True, True), (True, False), (False, True)] if records else [(False, True)]
    try:
        for is_recorded, splits in ways:
            watch.transforms = [one.without_shortcuts(splits) for one in transforms]
            with watch.on_trial(), exposed():
                findings = _try_recording(watch, cases, is_recorded)
            if findings is not None:
                transforms = transforms if splits else watch.transforms
                return findings
    finally:
        watch.transforms = transforms
    return Findings(obstacle="gives another sample when it is asked again")


def _as_written(
    watch: Watch, load: Callable[[int], object], length: int, has_set_up: Callable[[], bool]
) -> tuple[list[_Case], bool]:
    """Some samples, and whether the dataset holds on to them, as it would to a stand-in."""
    cases, keeps_samples, seconds = [], False, 0.0
    for row in np.unique(np.linspace(0, length - 1, min(length, _SAMPLES)).astype(int)).tolist():
        make, generators = functools.partial(load, row), watch.generators()
        start = time.monotonic()
        with contextlib.suppress(Exception):  # a bad sample is reported when it is asked for
            sample = make()
            pictures = [weakref.ref(one) for _, one in leaves(sample) if is_picture(one)]
            cases.append(_Case(make, generators, detached(sample, everything=True)))
            del sample
            keeps_samples |= any(picture() is not None for picture in pictures)
        seconds += time.monotonic() - start
        needs_another = row == 0 and has_set_up()  # to see whether it does so only once
        if seconds > _SECONDS and not needs_another:
            break
    return cases, keeps_samples


def _require_harmless_edits(watch: Watch, cases: Sequence[_Case]) -> None:
    """Raise unless the code's edits to its data, such as filling in blanks, do no more again."""
    with watch.on_trial(), exposed():
        for case in cases:
            case.generators.restore()
            if not are_equal(case.make(), case.expected, _TOLERANCE):
                raise StreamkitError(
                    f"Making a sample edits {min(watch.spoiled)} in place. It is too large to put "
                    "back, so the samples that were tried have changed it. Load it again. Then "
                    "have __getitem__ edit a copy, or pass cache=False."
                )


def _try_recording(watch: Watch, cases: Sequence[_Case], records: bool) -> Findings | None:
    """What making the cases under `watch` shows. None if one comes out differently."""
    try:
        # All are made before any is replayed, in case a step reads what __getitem__ has set.
        made = []
        for case in cases:
            case.generators.restore()
            made.append(watch.make(case.make, records))
        kept = [
            (case, one.value) for case, one in zip(cases, made, strict=True) if not one.obstacle
        ]
        if not all(_replays_as_expected(case, value, watch.transforms) for case, value in kept):
            return None
    except Exception:
        return None
    recordings = [(case, value) for case, value in kept if isinstance(value, Recording)]
    actions = [action for _, one in recordings for action in one.actions]
    called = sorted({action.transform for action in actions if isinstance(action, Call)})
    seen = next((one.obstacle for one in made if one.obstacle), "")
    if any(one.obstacle == CHANGES_TRANSFORM for one in made):
        return Findings(obstacle=CHANGES_TRANSFORM)
    if records and seen and not called:  # other samples may fare better
        return Findings(list(range(len(watch.transforms))), seen=seen)
    is_plain = len(called) == 1 and len(recordings) == len(kept)
    is_plain = is_plain and _are_plain(recordings, watch.transforms, called[0])
    conversion = None if is_plain else _shared_conversion(recordings, watch.transforms)
    return Findings(called, is_plain, conversion=conversion, seen=seen)


def _replays_as_expected(case: _Case, value: object, transforms: Sequence[SplitTransform]) -> bool:
    if isinstance(value, Recording):
        case.generators.restore()
        value = copy.deepcopy(value).with_first_steps_done(transforms).replay(transforms, Draws())
    return are_equal(value, case.expected, _TOLERANCE)


def _are_plain(
    recordings: Sequence[tuple[_Case, Recording]], transforms: Sequence[SplitTransform], number: int
) -> bool:
    plan = transforms[number].plan
    for case, recording in recordings:
        if (sample := recording.as_plain_sample(transforms, number)) is None:
            return False
        case.generators.restore()
        run([*plan.head, *plan.middle, *plan.tail], sample, Draws())
        if not are_equal(sample.whole(), case.expected, _TOLERANCE):
            return False
    return True


def _shared_conversion(
    recordings: Sequence[tuple[_Case, Recording]], transforms: Sequence[SplitTransform]
) -> "Conversion | None":
    conversion = Conversion.find(recordings[0][1], transforms) if recordings else None
    for case, recording in recordings if conversion else ():
        assert conversion is not None
        case.generators.restore()
        ready = copy.deepcopy(recording).with_first_steps_done(transforms)
        ready.is_convertible = conversion.fits(ready)
        if not ready.is_convertible:
            return None
        sample = conversion.replay(ready, transforms, Draws())
        conversion(sample, Draws())
        if not are_equal(sample.whole(), case.expected, _TOLERANCE):
            return None
    return conversion


class _Chain(NamedTuple):
    """The actions that lead, one to the next, from a transform's image to `path` in the sample."""

    call: int
    image: Result
    actions: list[int]
    path: Path


class Conversion(TailStep):
    """The last steps of `split`, and then the operations of `chain` in `recording`.

    As one step of the tail, they turn a whole batch into floats at once, which is much quicker.
    That takes a trial which shows that together they only scale each channel.
    """

    random = False

    def __init__(self, split: SplitTransform, recording: Recording, chain: _Chain) -> None:
        super().__init__(split.transform)
        self.name = " + ".join([*(step.name for step in split.plan.tail), "making a tensor"])
        self.library = Library(split.plan.steps[0].library.relies_on)
        self._split = split
        self._chain = chain
        self._shape = _shape_of(recording)
        self._operations = [recording.actions[number] for number in chain.actions]
        self.form: Form = "array" if chain.image.path else "pil"

    @classmethod
    def find(cls, recording: Recording, splits: Sequence[SplitTransform]) -> "Conversion | None":
        for number, action in enumerate(recording.actions):
            if isinstance(action, Call) and recording.inputs[action.inputs].is_settled:
                split = splits[action.transform]
                keyword = split.keyword_of_image(recording.inputs[action.inputs].arguments)
                image = Result(number, (keyword,) if keyword else ())
                if keyword is not None and (chain := _chain_from(image, recording)):
                    conversion = cls(split, recording, chain)
                    if conversion.fold(Tail(conversion.form, 3)):
                        return conversion
        return None

    def __call__(self, sample: Sample, draws: Draws) -> None:
        run(self._split.plan.tail, sample, draws)
        value = restored(sample.value)
        for operation in self._operations:
            assert isinstance(operation, Operation)
            value = operation(_with_input(operation.arguments, value))
        sample.value = value

    def fold(self, tail: Tail) -> bool:
        if (tail.form, tail.channels) != (self.form, 3):
            return False
        levels = np.random.default_rng(0).permutation(768).astype(np.uint8).reshape(8, 32, 3)
        black, white, mixed = map(self._on_trial, (levels * 0, levels | 255, levels))
        if black is None or white is None or mixed is None:
            return False
        tail.form, tail.shift = "tensor", black[:, 0, 0]
        tail.scale = (white[:, 0, 0] - tail.shift) / 255
        expected = (levels * tail.scale + tail.shift).transpose(2, 0, 1)
        return np.allclose(mixed, expected, _TOLERANCE, _TOLERANCE)

    def fits(self, recording: Recording) -> bool:
        """Whether a sample was made in the same way as the one in which this was found."""
        chain = self._chain
        if _shape_of(recording) != self._shape or _chain_from(chain.image, recording) != chain:
            return False
        return are_equal([recording.actions[number] for number in chain.actions], self._operations)

    def replay(
        self, recording: Recording, splits: Sequence[SplitTransform], draws: Draws
    ) -> Sample:
        """The sample without this step, or else finished, if it does not fit."""
        chain = self._chain
        if not recording.is_convertible:
            sample = Sample(recording.replay(splits, draws), {})
            sample.is_finished = True
            return sample
        results = recording.results(splits, draws, chain.call, chain.actions)
        rest = recording.filled(replaced(recording.sample, chain.path, None), results)
        frame = Frame(rest, chain.path) if chain.path else None
        return Sample(recording.filled(chain.image, results), {}, lone=True, frame=frame)

    def _on_trial(self, levels: np.ndarray) -> np.ndarray | None:
        try:
            self(sample := Sample(Pixels(levels, self.form), {}, lone=True), Draws())
        except Exception:
            return None
        made = sample.value
        if type(made) is not torch.Tensor or made.dtype is not torch.float32 or not made.is_cpu:
            return None
        return made.double().numpy() if made.shape == (3, 8, 32) else None


def _shape_of(recording: Recording) -> list[object]:
    return [one if isinstance(one, Call) else one.function for one in recording.actions]


def _chain_from(image: Result, recording: Recording) -> _Chain | None:
    """The chain from `image`, if each value on the way is used once, and only to convert it."""
    uses: dict[Result, list[int | Path]] = {}
    for number, action in enumerate(recording.actions):
        given = recording.inputs[action.inputs] if isinstance(action, Call) else action
        for result in _results_in(given.arguments):
            uses.setdefault(result, []).append(number)
    for path, value in leaves(recording.sample):
        if isinstance(value, Result):
            uses.setdefault(value, []).append(path)
    actions: list[int] = []
    latest = image
    while len(uses.get(latest, ())) == 1:
        (use,) = uses[latest]
        if isinstance(use, tuple):
            return _Chain(image.action, image, actions, use)
        action = recording.actions[use]
        if not isinstance(action, Operation) or len(_results_in(action.arguments)) > 1:
            return None
        if getattr(action.function, "__name__", action.function) not in _CONVERTING:
            return None
        actions.append(use)
        latest = Result(use)
    return None


def _results_in(arguments: Arguments) -> list[Result]:
    return [value for value in arguments.values() if isinstance(value, Result)]


def _with_input(arguments: Arguments, value: object) -> Arguments:
    return arguments.changed(lambda one: value if isinstance(one, Result) else one)
