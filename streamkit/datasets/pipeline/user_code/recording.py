"""What ``__getitem__`` did with its transforms, kept to be done again with new draws.

Each transform is called in two parts: its first steps once, and the rest on every read.
"""

import operator
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from streamkit.datasets.pipeline.values import detached, size_of
from streamkit.decode.pixels import Pixels, restored
from streamkit.transforms.plan import Plan, PlanOptions, run
from streamkit.transforms.randomness import Draws, members_of
from streamkit.transforms.sample import Frame, Sample
from streamkit.transforms.settings import settings_of
from streamkit.transforms.step import Step, Transform
from streamkit.util import stopwatch
from streamkit.util.nesting import Path, leaves, mapped, replaced

# The names of the transforms that may give another dtype, mode or number of dimensions.
_RETYPING = re.compile("To|From|Convert|PILTo|Normalize|Grayscale|RGB$")


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def changed(self, change: Any) -> "Arguments":
        """These arguments with `change` applied to each value in them."""
        args = tuple(mapped(value, change) for value in self.args)
        return Arguments(args, {name: mapped(one, change) for name, one in self.kwargs.items()})

    def values(self) -> list[object]:
        found: list[object] = []
        self.changed(found.append)
        return found


class SplitTransform:
    """One of the transforms that a dataset holds. Without `splits` it is only ever called whole."""

    def __init__(self, transform: Transform, fast: bool, splits: bool = True) -> None:
        self.transform = transform
        options = PlanOptions(caches_head=splits, fast=fast and splits, as_called=True)
        self.plan = plan = Plan(transform, options)
        self._members = members_of([transform])
        self._asked = fast, splits
        libraries = [step.library for step in plan.steps]
        # The name under which it takes an image: "" for none, and None if that is not known.
        self.image_keyword = libraries[0].image_keyword if libraries else None
        self._splits = splits and self.image_keyword is not None
        self._runs_step_by_step = splits and not any(one.is_one_call for one in libraries)
        self.is_known = all(step.known for step in plan.steps)
        self.is_fixed = self.is_known and all(step.random is False for step in plan.steps)
        by_chance = members_of([step.transform for step in plan.steps if step.random])
        retypes = any(_RETYPING.match(type(one).__name__) for one in by_chance)
        self.gives_one_kind = self.is_known and not retypes
        self.works_in_place = any(getattr(one, "inplace", False) for one in self._members)
        self._rest = [*plan.middle, *plan.tail]
        self.tail_settings = [settings_of(step.transform) for step in plan.tail]
        # The settings of all of it that has a hand in what is kept.
        self.cached_settings = repr(settings_of(transform)) if self.is_fixed else plan.key

    def current(self) -> "SplitTransform":
        """Itself, or another if the transform's settings have changed. MONAI's do as it runs."""
        return self if self.plan.is_current() else SplitTransform(self.transform, *self._asked)

    def attributes(self) -> list[object]:
        """What it and its members hold right now, which is quicker to list than its settings."""
        values = [value for member in self._members for value in vars(member).values()]
        return values + [item for value in values if type(value) is list for item in value[:99]]

    def keeps_the_same_as(self, other: "SplitTransform") -> bool:
        """Whether what was recorded with `other` holds for this."""
        kinds = ([type(step.transform) for step in one.plan.steps] for one in (self, other))
        settings = ((one.cached_settings, one.tail_settings) for one in (self, other))
        return operator.eq(*settings) and operator.eq(*kinds)

    def without_shortcuts(self, splits: bool) -> "SplitTransform":
        return SplitTransform(self.transform, fast=False, splits=splits)

    @property
    def is_cached_whole(self) -> bool:
        """Whether its result is as good to keep as its arguments are."""
        steps = self.plan.steps
        return (
            self.is_fixed
            and not any(step.library.has_generators for step in steps)
            and (not self._rest or steps[0].library.is_one_call)
        )

    def lone_image(self, arguments: Arguments) -> object | None:
        """The image, if that is all that there is, and the plan's steps take it as it is."""
        if not self._splits or len(arguments.args) + len(arguments.kwargs) != 1:
            return None
        keyword = self.image_keyword
        image = arguments.kwargs.get(keyword) if keyword else next(iter(arguments.args), None)
        if keyword:
            is_rgb = type(image) is np.ndarray and image.shape[2:] == (3,) and len(image) > 4
            return image if is_rgb else None
        is_bytes = type(image) is torch.Tensor and image.dtype is torch.uint8 and image.ndim == 3
        return image if is_bytes or isinstance(image, Image.Image | Pixels) else None

    def first_steps(self, arguments: Arguments) -> Arguments:
        """The arguments after the cached steps, in a form that is quick to store."""
        if self._takes_an_image_alone(arguments):
            run(self.plan.head, sample := Sample(arguments.args[0], {}, lone=True), Draws())
            has_tags = bool(getattr(sample.value, "info", None)) and not self.is_known
            stored = None if has_tags else Pixels.of(sample.value)
            return Arguments((stored or sample.value,), {})
        head = [step for step in self.plan.head if step.cacheable]  # and so the library's own
        return _through(head, arguments) if self._runs_step_by_step else arguments

    def other_steps(self, arguments: Arguments, draws: Draws, leaves_tail: bool = False) -> object:
        """The transform's result, from what `first_steps` gave. The tail may spare the image."""
        plan = self.plan
        if self._takes_an_image_alone(arguments):
            sample = Sample(arguments.args[0], {}, lone=True)
            run(plan.middle if leaves_tail else self._rest, sample, draws)
            return sample.value if leaves_tail else restored(sample.value)
        if not self._runs_step_by_step:
            return self.whole(arguments)
        if not self._rest:  # or the first of the rest does
            plan.draw_for_containers(draws)
        args, kwargs = _through(plan.middle if leaves_tail else self._rest, arguments)
        if leaves_tail and len(kwargs) > 1:  # which may turn a mask into a tensor
            keyword = self.image_keyword or ""
            without_image = Arguments((), {**kwargs, keyword: kwargs[keyword][:1, :1]})
            kwargs = {**_through(plan.tail, without_image).kwargs, keyword: kwargs[keyword]}
        return kwargs or (args[0] if len(args) == 1 else args)

    def keyword_of_image(self, arguments: Arguments) -> str | None:
        """Where its result has an image whose tail can be left out: a key, "" for all, or None."""
        if self.plan.erasers or not self._splits:
            return None
        if self._takes_an_image_alone(arguments):
            return ""
        keyword = self.image_keyword
        return keyword if keyword in arguments.kwargs and self._runs_step_by_step else None

    def whole(self, arguments: Arguments) -> object:
        result = self.transform(*arguments.args, **arguments.kwargs)
        stopwatch.lap(type(self.transform).__name__)
        return result

    def _takes_an_image_alone(self, arguments: Arguments) -> bool:
        return not arguments.kwargs and self.lone_image(arguments) is not None


def _through(steps: Sequence[Step], arguments: Arguments) -> Arguments:
    """Pass each step what the one before gave, as its library's ``Compose`` does."""
    for step in steps:
        args, kwargs = arguments
        result: Any = step.as_written(*args, **kwargs)
        if not args:
            arguments = Arguments((), result)
        else:
            arguments = Arguments(tuple(result) if len(args) > 1 else (result,), kwargs)
        stopwatch.lap(step.name)
    return arguments


@dataclass(frozen=True)
class Result:
    """Stands for what lies at `path` in the result of the action with this number."""

    action: int
    path: Path = ()


class Call(NamedTuple):
    """A call of the transform with this number, on the `inputs` with that number."""

    transform: int
    inputs: int


class Operation(NamedTuple):
    """An action that is no `Call`. A `function` given as text is a method of the first argument."""

    function: Callable[..., object] | str
    arguments: Arguments

    def __call__(self, arguments: Arguments) -> object:
        args, kwargs = arguments
        if isinstance(self.function, str):
            return getattr(args[0], self.function)(*args[1:], **kwargs)
        return self.function(*args, **kwargs)


class Inputs(NamedTuple):
    """What a transform was given. If that holds a `Result`, no step of it can be cached."""

    transform: int
    arguments: Arguments
    is_settled: bool


@dataclass
class Recording:
    """One sample, as the actions that made it. Nothing in it depends on a transform's draws."""

    inputs: list[Inputs] = field(default_factory=list)
    actions: list[Call | Operation] = field(default_factory=list)
    sample: object = None
    is_convertible: bool = False  # whether it fits its dataset's `Conversion`

    @property
    def input_bytes(self) -> int:
        return sum(size_of(value) for one in self.inputs for value in one.arguments.values())

    def with_first_steps_done(self, transforms: Sequence[SplitTransform]) -> "Recording":
        done = [
            one._replace(arguments=transforms[one.transform].first_steps(one.arguments))
            if one.is_settled
            else one
            for one in self.inputs
        ]
        return Recording(done, self.actions, self.sample)

    def replay(self, transforms: Sequence[SplitTransform], draws: Draws) -> object:
        """The sample, from a recording whose first steps are done. That uses the recording up."""
        return self.filled(self.sample, self.results(transforms, draws))

    @staticmethod
    def filled(value: object, results: Sequence[object]) -> object:
        """A copy of nested values, in which each `Result` has been looked up."""
        return mapped(value, lambda one: _looked_up(one, results))

    def results(
        self,
        transforms: Sequence[SplitTransform],
        draws: Draws,
        without_tail: int | None = None,
        skipped: Collection[int] = (),
    ) -> list[object]:
        """The result of each action that is not `skipped`. One call may leave out its tail."""
        results: list[object] = []

        def filled(arguments: Arguments) -> Arguments:
            return arguments.changed(lambda value: _looked_up(value, results))

        for number, action in enumerate(self.actions):
            if isinstance(action, Operation):
                results.append(None if number in skipped else action(filled(action.arguments)))
                continue
            transform, (_, arguments, is_settled) = transforms[action[0]], self.inputs[action[1]]
            if not is_settled:
                results.append(transform.whole(filled(arguments)))
                continue
            if any(isinstance(one, Call) and one == action for one in self.actions[number + 1 :]):
                arguments = arguments.changed(lambda value: detached(value, everything=True))
            results.append(transform.other_steps(arguments, draws, number == without_tail))
        return results

    def as_plain_sample(self, transforms: Sequence[SplitTransform], number: int) -> Sample | None:
        """The image in the rest of its sample, if that transform's result was only handed on."""
        if self.actions != [Call(number, 0)]:
            return None
        transform = transforms[number]
        image = transform.lone_image(self.inputs[0].arguments)
        keyword = transform.image_keyword
        places = [(path, one) for path, one in leaves(self.sample) if isinstance(one, Result)]
        wanted = Result(0, (keyword,) if keyword else ())
        if image is None or [result for _, result in places] != [wanted]:
            return None
        ((path, _),) = places
        frame = Frame(replaced(self.sample, path, None), path) if path else None
        return Sample(image, {}, lone=True, frame=frame)


def _looked_up(value: object, results: Sequence[Any]) -> object:
    if not isinstance(value, Result):
        return value
    found = results[value.action]
    key: Hashable
    for key in value.path:
        found = found[key]
    return found
