"""Running the user's code for one sample, while noting its calls of transforms and its draws."""

import contextlib
import copy
import functools
import itertools
import operator
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image

from streamkit.datasets.pipeline.user_code import stand_in
from streamkit.datasets.pipeline.user_code.bytecode import is_in_a_try, may_ask_for_a_type
from streamkit.datasets.pipeline.user_code.recording import (
    Arguments,
    Call,
    Inputs,
    Operation,
    Recording,
    Result,
    SplitTransform,
)
from streamkit.datasets.pipeline.user_code.stand_in import Kind, StandIn, first_stand_in
from streamkit.datasets.pipeline.values import are_equal, detached
from streamkit.errors import StreamkitError
from streamkit.transforms.randomness import Draws
from streamkit.util.concurrency.interrupts import exposed, shielded
from streamkit.util.generators import KINDS, States
from streamkit.util.nesting import Path, mapped
from streamkit.util.objects import is_library_file
from streamkit.util.patching import Patch, patched

CHANGES_TRANSFORM = "changes its transform as it goes"
DRAWS = "draws random numbers of its own"
_ASKS_FOR_A_TYPE = "may ask for the type of what its transform gave"
_HANDS_IT_ON = "gives what its transform gave to code that cannot be recorded"
# Beyond this many kinds, the operations differ for each sample, and remembering them gains nothing.
_MOST_KINDS = 4096

# For each origin of a value: its kind, or a dict or tuple of kinds.
Kinds = dict[Hashable, object]


class CannotRecord(BaseException):
    """The user's code must run as written. It is no ``Exception``, which they would catch."""


class _Active(threading.local):
    recorder: "SampleRecorder | None" = None


_active = _Active()


class SampleRecorder:
    """Runs `make` once. With `kinds` it records, and otherwise every transform runs for real.

    With `expects_draws` it looks for them before it hands out a stand-in, which takes time, but
    saves running `make` again. If the code `catches` errors, it is watched for them all along.
    A sample that has not had its `seed` gets it once it turns out that it cannot be kept.

    Attributes:
        obstacle: Why the sample may not be kept, if there is a reason.
    """

    def __init__(
        self,
        transforms: Sequence[SplitTransform],
        generators: States,
        kinds: Kinds | None,
        expects_draws: bool,
        catches: bool,
        seed: Callable[[], None] | None,
    ) -> None:
        self._seed = seed
        self._catches = catches
        self._expects_draws = expects_draws
        self._is_deceiving = False
        self.obstacle = ""
        self._transforms = transforms
        self._numbers = {id(one.transform): number for number, one in enumerate(transforms)}
        self._attributes = [one.attributes() for one in transforms]
        self._generators = generators
        self._kinds = kinds
        self._recording = Recording()
        self._given: list[Arguments] = []  # the user's own objects, for each of the inputs
        self._stand_ins: list[weakref.ref[StandIn]] = []
        self._deceptions = contextlib.ExitStack()
        self._tracing = contextlib.ExitStack()
        self._is_over = False

    def run(self, make: Callable[[], object]) -> object:
        """The sample, or a `Recording` of it. Raises `CannotRecord` if that came to nothing."""
        classes = {type(one.transform) for one in self._transforms}
        patches = [*_TRACELESS_DRAWS, *(Patch(kind, "__call__", _tapped) for kind in classes)]
        patches = [patch for patch in patches if hasattr(patch.owner, patch.name)]
        outer = _active.recorder
        try:
            with patched(patches), self._deceptions, self._tracing:
                _active.recorder = self
                if self._catches:
                    self._watch_for_errors()
                sample = make()
        except Exception:
            if not self.has_recorded:
                self._seed_late()  # or the error might be due to a draw without the seed
                raise
            self.obstacle = self.obstacle or _HANDS_IT_ON
            sample = None
        finally:
            _active.recorder, self._is_over = outer, True
            if outer is not None and self.obstacle:
                outer.obstacle = self.obstacle
        self._look_for_draws()
        if not self.has_recorded:
            if self.obstacle:
                self._seed_late()
            return sample
        self._recording.sample = mapped(sample, _as_stored)
        del sample
        if not self.obstacle and any(ref() is not None for ref in self._stand_ins):
            self.obstacle = "keeps what its transform gave, or puts it in an object of its own"
        if self.obstacle:
            raise CannotRecord
        return self._recording

    @property
    def has_recorded(self) -> bool:
        return bool(self._recording.actions)

    def give_up(self, reason: str) -> NoReturn:
        if self._is_over:
            raise StreamkitError(
                "The dataset has kept what its transform gave for one sample, and uses it for "
                "another. That cannot be cached: pass cache=False to sk.CachedDataset."
            )
        self.obstacle = self.obstacle or reason
        raise CannotRecord

    # What the user's code does

    def call(self, transform: object, as_written: Callable[..., object], given: Arguments) -> Any:
        number = self._numbers.get(id(transform))
        if number is None:
            return as_written(transform, *given.args, **given.kwargs)
        with shielded(), self._unobserved():
            split, is_settled = self._transforms[number], first_stand_in(given) is None
            is_real = self._kinds is None or split.is_cached_whole
            if is_real or self._expects_draws:
                self._look_for_draws()
            if not _are_identical(split.attributes(), self._attributes[number]):
                self.obstacle = CHANGES_TRANSFORM
            if split.works_in_place and not is_real and _has_a_tensor(given):
                self.obstacle = self.obstacle or "has a transform overwrite its tensor"
            if not (is_settled and (is_real or self.obstacle)):
                return self._note(Call(number, self._inputs(number, given, is_settled)), given)
            if self.has_recorded and self.obstacle:
                raise CannotRecord
            self._drop_deceptions()
            if self.obstacle:
                self._seed_late()
            with exposed():
                result = as_written(transform, *given.args, **given.kwargs)
            self._attributes[number] = split.attributes()  # which some change as they run
            if split.is_fixed:  # albumentations draws a number even so
                self._generators.note()
            return result

    def operate(self, function: Callable[..., object] | str, arguments: Arguments) -> Any:
        if self._is_over:
            self.give_up("")
        with shielded(), self._unobserved():
            return self._note(Operation(function, arguments.changed(_as_stored)), arguments)

    def _inputs(self, number: int, given: Arguments, is_settled: bool) -> int:
        """Where the recording has these arguments. Two views of one image share them."""
        inputs = self._recording.inputs
        for position, earlier in enumerate(self._given):
            is_twin = is_settled and inputs[position].transform == number
            are_the_same = is_twin and _identities(earlier) == _identities(given)
            if are_the_same and are_equal(inputs[position].arguments, given):
                return position
        self._given.append(given if is_settled else Arguments((), {}))
        inputs.append(Inputs(number, given.changed(_as_stored), is_settled))
        return len(inputs) - 1

    def _note(self, action: Call | Operation, given: Arguments) -> Any:
        assert self._kinds is not None
        self._recording.actions.append(action)
        if self.obstacle:
            raise CannotRecord
        if any(issubclass(type(value), KINDS) for value in given.values()):
            self.give_up(DRAWS)
        for frame in _frames_of_the_user():
            if is_in_a_try(frame):  # which could not catch a replay's error
                self.give_up("calls its transform, or uses the result, inside a try")
            if may_ask_for_a_type(frame):
                self.give_up(_ASKS_FOR_A_TYPE)
        origin = action[0], repr(given.changed(_outline))
        if origin not in self._kinds:
            if len(self._kinds) > _MOST_KINDS:
                self._kinds.clear()
            self._kinds[origin] = self._find_kinds(action, given, hash(origin))
        if isinstance(obstacle := self._kinds[origin], str):
            self.give_up(obstacle)
        return self._stand_ins_for(self._kinds[origin], ())

    def _stand_ins_for(self, kinds: Any, path: Path) -> object:
        if kinds is None:
            return None
        if type(kinds) is Kind:
            one = StandIn(self, Result(len(self._recording.actions) - 1, path), kinds)
            self._stand_ins.append(weakref.ref(one))
            return one
        if isinstance(kinds, tuple):
            return tuple(self._stand_ins_for(one, (*path, at)) for at, one in enumerate(kinds))
        fields = copy.copy(kinds)
        for key, one in kinds.items():
            fields[key] = self._stand_ins_for(one, (*path, key))
        return fields

    def _find_kinds(self, action: Call | Operation, given: Arguments, origin: int) -> object:
        """The kinds that an action gives on copies, or as text why it cannot be recorded."""
        self._drop_deceptions()
        self._look_for_draws()
        if self.obstacle:
            raise CannotRecord
        trial = copy.deepcopy(self._recording).with_first_steps_done(self._transforms)
        try:
            with exposed():
                result = trial.results(self._transforms, Draws())[-1]
        except Exception:
            self.give_up(_HANDS_IT_ON)
        finally:
            self._generators.restore()
            self._attributes = [one.attributes() for one in self._transforms]
        if isinstance(action, Call):
            return _kinds_in(result, (origin,), self._transforms[action.transform].gives_one_kind)
        last = trial.actions[-1]
        assert isinstance(last, Operation)
        is_in_place = result is None or any(result is one for one in last.arguments.values())
        is_an_output = "out" in given.kwargs or isinstance(result, np.ndarray | torch.Tensor)
        if is_in_place and (is_an_output or type(given.args[0]) is not StandIn):
            return "writes what its transform gave into an array of its own"
        return None if result is None else _kind_of(result, origin, ("dtype", "device"))

    # What goes on around it

    def _look_for_draws(self) -> None:
        if not self.obstacle and self._generators.have_changed():
            self.obstacle = DRAWS

    def _seed_late(self) -> None:
        """Give the sample the seed that it lacks. If it has drawn already, it must start again."""
        if self._seed is None:
            return
        if self.obstacle == DRAWS or self._generators.have_changed():
            self.obstacle = self.obstacle or DRAWS
            raise CannotRecord
        self._seed()
        self._seed = None

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Stop watching, for our own work in the midst of the user's."""
        _active.recorder, tracer = None, sys.gettrace()
        if tracer is _on_call:
            sys.settrace(None)
        try:
            yield
        finally:
            _active.recorder = self
            if tracer is _on_call:
                sys.settrace(tracer)
            if self._stand_ins and not self._is_deceiving:
                self._is_deceiving = True
                self._deceptions.enter_context(patched(stand_in.PATCHES))
                self._watch_for_errors()

    def _watch_for_errors(self) -> None:
        """Trace errors, for C code refuses a stand-in unasked, and a read may fail only once."""
        if sys.gettrace() is None:  # or else it is ours already, or a debugger's
            for frame in _frames_of_the_user():
                frame.f_trace = _on_call(frame)
            self._tracing.callback(sys.settrace, None)
            sys.settrace(_on_call)

    def _drop_deceptions(self) -> None:
        """Undo the patches before a library runs, which may compile what it finds in NumPy."""
        self._deceptions.close()
        self._is_deceiving = False


def _frames_of_the_user() -> Iterator[FrameType]:
    """The user's frames between here and `SampleRecorder.run`."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001 (documented)
    while frame is not None and frame.f_code is not SampleRecorder.run.__code__:
        if not is_library_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _on_call(frame: FrameType, *_: object) -> Any:
    if is_library_file(frame.f_code.co_filename):
        return None
    frame.f_trace_lines = False
    recorder = _active.recorder
    if recorder is not None and recorder.has_recorded and may_ask_for_a_type(frame):
        recorder.obstacle = recorder.obstacle or _ASKS_FOR_A_TYPE
    return _in_frame


def _in_frame(frame: FrameType, event: str, detail: Any) -> Any:
    is_an_error = event == "exception" and detail[0] not in (StopIteration, GeneratorExit)
    if is_an_error and (recorder := _active.recorder) is not None:
        recorder.obstacle = recorder.obstacle or (
            _HANDS_IT_ON if recorder.has_recorded else "catches an error"
        )
    return _in_frame


def _tapped(as_written: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(as_written)
    def call(transform: object, /, *args: object, **kwargs: object) -> object:
        if (recorder := _active.recorder) is None:
            return as_written(transform, *args, **kwargs)
        return recorder.call(transform, as_written, Arguments(args, kwargs))

    return call


def _counted_as_a_draw(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        has_a_seed = function.__name__ == "seed" and any(one is not None for one in args[1:])
        if (recorder := _active.recorder) is not None and not has_a_seed:
            recorder.obstacle = recorder.obstacle or DRAWS
        return function(*args, **kwargs)

    return call


# What leaves no trace in a known generator: making a new one with no seed, or putting one back.
_TRACELESS_DRAWS = [
    Patch(os, "urandom", _counted_as_a_draw),
    Patch(torch, "set_rng_state", _counted_as_a_draw),
    Patch(random, "setstate", _counted_as_a_draw),
    Patch(np.random, "set_state", _counted_as_a_draw),
    Patch(random.Random, "seed", _counted_as_a_draw),
    Patch(random.SystemRandom, "random", _counted_as_a_draw),
    Patch(random.SystemRandom, "getrandbits", _counted_as_a_draw),
    Patch(np.random.bit_generator, "randbits", _counted_as_a_draw),
]


def _as_stored(value: object) -> object:
    """A value as a recording holds it: a copy, for the user's code may change or close it."""
    if type(value) is StandIn:
        return value.about[1]
    is_mutable = isinstance(value, np.ndarray | torch.Tensor | Image.Image)
    return detached(value, everything=True) if is_mutable else value


def _has_a_tensor(arguments: Arguments) -> bool:
    return any(issubclass(type(value), torch.Tensor) for value in arguments.values())


def _are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _identities(arguments: Arguments) -> Arguments:
    return arguments.changed(id)


def _outline(value: object) -> object:
    """As much of an argument as decides the kind of a result."""
    if type(value) is StandIn:
        return value.about[2].origin
    if isinstance(value, np.ndarray | torch.Tensor | Image.Image):
        facts = (getattr(value, name, None) for name in stand_in.FACTS)
        return hash((type(value), *itertools.filterfalse(callable, facts)))
    is_a_type = isinstance(value, type | np.dtype | torch.dtype | np.ufunc)
    is_a_word = isinstance(value, str) and value.isalnum() and len(value) < 10  # such as "float32"
    return value if is_a_type or is_a_word else type(value)


def _kinds_in(result: Any, origin: tuple[Hashable, ...], has_facts: bool) -> object:
    """The kind of each value in dicts and tuples. A list stays shut, for its length may vary."""
    if isinstance(result, Mapping):
        fields: Any = copy.copy(result)
        for key, value in result.items():
            fields[key] = _kinds_in(value, (*origin, key), has_facts)
        return fields
    if type(result) is tuple:
        return tuple(_kinds_in(one, (*origin, at), has_facts) for at, one in enumerate(result))
    return _kind_of(result, origin, stand_in.FACTS if has_facts else ())


def _kind_of(value: object, origin: Hashable, facts: Sequence[str]) -> Kind:
    found = {name: getattr(value, name) for name in facts if hasattr(value, name)}
    found = {name: fact for name, fact in found.items() if not callable(fact)}
    return Kind(type(value), found, frozenset(getattr(value, "__dict__", ())), origin)
