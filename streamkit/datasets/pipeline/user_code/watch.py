"""The user's code behind a cache: which of its samples may be kept, and when they are outdated."""

import collections
import contextlib
import copy
import hashlib
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from streamkit.datasets.pipeline.user_code.recorder import (
    DRAWS,
    CannotRecord,
    Kinds,
    SampleRecorder,
)
from streamkit.datasets.pipeline.user_code.recording import SplitTransform
from streamkit.datasets.pipeline.user_code.survey import Survey
from streamkit.datasets.pipeline.values import are_equal
from streamkit.errors import StreamkitError
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.randomness import places_of_generators
from streamkit.util.concurrency.interrupts import shielded
from streamkit.util.generators import GLOBALS, States
from streamkit.util.objects import is_the_users_class

# A snapshot copies no more than this of each value.
_MOST_BYTES = 128 << 20
_SCALARS = frozenset((str, int, float, bool, bytes, type(None)))

# Surveys that nobody asked for take at most a twentieth of the time, unless they are this quick.
_SHARE_OF_TIME, _QUICK_SECONDS = 0.05, 0.002
# Looking for an edit that was made twice takes two surveys, too much to do for every sample.
_MOST_REMADE_WITH_CARE = 4
_AGAIN = object()
# A generator that one of these makes for a single sample leaves no trace of its draws.
_TAKING_A_SEED = {"default_rng", "RandomState", "Random", "Generator"}


class Made(NamedTuple):
    """A sample or its `Recording`. An `obstacle` says why it may not be kept."""

    value: object
    obstacle: str = ""


class Unseeded(NamedTuple):
    """Lets a sample be made without its seed, which most have no use for.

    Attributes:
        generators: Their present states, which hold for sample after sample until one draws.
        seed: Gives the sample its seed after all, before it is made as written.
    """

    generators: States
    seed: Callable[[], None]


class Watch:
    """Watches the code and objects in `roots`, as they are when it is made.

    Attributes:
        volatile: The parts that the code changes as it runs and never reads, such as a counter.
            Changes to those outdate nothing.
        obstacle: Why no sample at all may be kept, once there is a reason.
        spoiled: The parts that a trial has edited, and that were too large to put back.
        transforms: The transforms that the code can reach.
    """

    # MONAI's loader reseeds whatever it finds in a dataset's `__dict__`s, and fails on a class.
    __slots__ = (
        *("roots", "volatile", "spoiled", "transforms", "obstacle", "_kinds", "_places"),
        *("_has_run", "_has_drawn", "_is_outdated", "_on_first_use", "_set_up"),
        *("_survey", "_surveyed_at", "_survey_seconds", "_remade"),
    )

    def __init__(self, roots: Mapping[str, object], fast: bool, volatile: set[str]) -> None:
        self.roots = roots
        self.volatile = set(volatile)
        self.spoiled: set[str] = set()
        self._kinds: Kinds = {}
        self._has_run = self._has_drawn = self._is_outdated = False
        # The digests, before and after, of what it sets up on first use, such as an open file.
        self._on_first_use: set[tuple[str, bytes]] = set()
        self._set_up: set[str] = set()
        self._surveyed_at = self._survey_seconds = 0.0
        self._remade = 0
        self._survey = self._take_survey()
        self.transforms = [SplitTransform(one, fast) for one in self._survey.transforms]
        self._places = places_of_generators(ADAPTERS, self._survey.transforms)
        self.obstacle = _obstacle_in(self._survey)

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        return None, {name: getattr(self, name) for name in self.__slots__} | {"_kinds": {}}

    @property
    def digest(self) -> str:
        """Text that changes with anything that could change what is kept."""
        changing = self.volatile | dict(self._on_first_use).keys()
        parts = sorted(item for item in self._survey.parts.items() if item[0] not in changing)
        heads = [one.cached_settings for one in self.transforms]
        return hashlib.sha256(repr((parts, heads)).encode(errors="replace")).hexdigest()

    def generators(self) -> States:
        """The states, right now, of all generators that the code is known to reach."""
        in_transforms = (getattr(owner, name) for owner, name in self._places)
        return States([*GLOBALS.values(), torch.cuda, *self._survey.generators, *in_transforms])

    @shielded()
    def make(
        self, make: Callable[[], object], records: bool = False, unseeded: Unseeded | None = None
    ) -> Made:
        """Run the user's code for one sample. With `records`, it may give a `Recording`.

        An interrupt is held back, except where `make` is `exposed`.
        """
        if self._has_run or self.obstacle:
            return self._make(make, records, unseeded)
        before = self._take_survey()
        is_first_run = not self._set_up
        try:
            made = self._make(make, records, unseeded)
        finally:
            self._learn(before)
            # Only a second run tells what is set up once from what goes on changing.
            self._has_run = not (is_first_run and self._set_up)
        return Made(made.value, self.obstacle or made.obstacle)

    def _make(self, make: Callable[[], object], records: bool, unseeded: Unseeded | None) -> Made:
        generators, seed = unseeded or (None, None)
        if obstacle := self.obstacle or self._change_since_the_survey():
            if seed:
                seed()
            return Made(make(), obstacle)
        generators, kinds = generators or self.generators(), self._kinds if records else None
        recorder = SampleRecorder(
            self.transforms, generators, kinds, self._has_drawn, self._survey.catches, seed
        )
        before = copy.copy(generators)
        try:
            value = recorder.run(make)
        except CannotRecord:
            value = _AGAIN
        self._has_drawn |= recorder.obstacle == DRAWS
        if value is _AGAIN:
            before.restore()
            if seed:
                seed()
            value = self._make_again(make)
        return Made(value, recorder.obstacle)

    def _change_since_the_survey(self) -> str:
        if self._is_outdated or (self._survey.has_been_rebound() and self._has_other_parts()):
            return "was changed during a pass, or in a worker"
        return ""

    def _make_again(self, make: Callable[[], object]) -> object:
        """Run the code a second time for one sample, which must not repeat an edit to its data."""
        self._remade += 1
        if not self._has_run or self._remade > _MOST_REMADE_WITH_CARE:
            return make()
        between, value = self._take_survey(), make()
        by_second_run = set(filter(between.is_read, between.differences(self._take_survey())))
        self._is_outdated |= bool(by_second_run)
        if edited := by_second_run & self._survey.differences(between):
            raise StreamkitError(
                f"Making a sample edits {min(edited)} in place, and this one had to be made twice. "
                "Load the data again. Then have __getitem__ edit a copy, or pass cache=False."
            )
        return value

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[Callable[[], bool]]:
        """Run the code for our own ends, and then put its data and generators back.

        A file that it opens on first use must not be open when workers are forked. What is yielded
        says whether the code has set something up. If that changes again, nothing may be kept.
        The block is shielded from interrupts.
        """
        generators, set_up = self.generators(), self._set_up
        attributes = [(one, dict(vars(one))) for one in self._survey.owners]
        surveys = [before := self._take_survey()]
        values = before.values_read()
        if self._has_run:  # copying all of it would take too long for each pass
            values = {part: values[part] for part, _ in self._on_first_use if part in values}
        snapshot = _Snapshot(values)

        def has_set_something_up() -> bool:
            surveys.append(self._learn(surveys[-1]))
            return bool(self._set_up)

        with shielded():
            self._has_run, self._set_up = True, set()
            try:
                yield has_set_something_up
            finally:
                has_set_something_up()
                changed, self._set_up = self._set_up, set_up
                generators.restore()
                snapshot.restore(changed)
                before.rebind(changed)
                for owner, kept in attributes:
                    vars(owner).clear()
                    vars(owner).update(kept)
        if doubtful := changed & snapshot.too_large:
            self.spoiled |= doubtful & before.differences(self._take_survey())

    def _learn(self, before: Survey) -> Survey:
        """Note what running the code has changed since `before`, and give a new survey."""
        after = self._take_survey()
        changed = before.differences(after) - self.volatile
        counters = {part for part in changed if part in after.parts and not after.is_read(part)}
        self.volatile |= counters
        self._survey.forget(counters)
        changed -= counters
        self._on_first_use |= before.parts.items() ^ after.parts.items()
        known = set(map(id, (*before.generators, *before.transforms)))
        if changed and not known.issuperset(map(id, (*after.generators, *after.transforms))):
            self.obstacle = self.obstacle or "makes a generator or a transform as it runs"
        if again := changed & self._set_up:
            self.obstacle = self.obstacle or f"changes {min(again)} as it runs, and reads it"
        self._set_up = self._set_up | changed
        return after

    def has_changed(self, thoroughly: bool) -> bool:
        """Whether the code could now make other samples. A quick look misses edits in place."""
        current = [one.current() for one in self.transforms]
        if not all(map(SplitTransform.keeps_the_same_as, current, self.transforms)):
            return True
        self.transforms = current
        is_doubtful = thoroughly or self._is_outdated or self._survey.has_been_rebound()
        return is_doubtful and self._has_other_parts()

    def _has_other_parts(self) -> bool:
        latest = self._take_survey()
        differences = (latest.parts.items() ^ self._survey.parts.items()) - self._on_first_use
        theirs = zip(latest.transforms, self._survey.transforms, strict=False)
        has_other_transforms = any(new is not old for new, old in theirs)
        self._is_outdated = has_other_transforms or bool(dict(differences).keys() - self.volatile)
        if not self._is_outdated:
            self._survey = latest
        return self._is_outdated

    @property
    def can_afford_a_survey(self) -> bool:
        since = time.perf_counter() - self._surveyed_at
        return self._survey_seconds < max(_QUICK_SECONDS, since * _SHARE_OF_TIME)

    def _take_survey(self) -> Survey:
        start = time.perf_counter()
        survey = Survey(self.roots, self.volatile)
        self._surveyed_at = time.perf_counter()
        self._survey_seconds = self._surveyed_at - start
        return survey


def _obstacle_in(survey: Survey) -> str:
    """Why no sample may be kept, where the code shows that before it has run."""
    read = survey.read
    has_a_changing_seed = survey.reads_a_clock and not read.isdisjoint(_TAKING_A_SEED)
    if has_a_changing_seed or "initial_seed" in read or {"get_worker_info", "seed"} <= read:
        return DRAWS
    iterators = survey.iterators_read()
    return f"takes from {iterators[0]}, which is an iterator" if iterators else ""


class _Snapshot:
    """Copies of the containers and arrays in some values, and in the user's objects among them.

    They undo what a trial of the user's code did to their data, such as ``self.boxes[i] /= 2``.

    Attributes:
        too_large: The names of the values of which something was not copied.
    """

    def __init__(self, values: Mapping[str, object]) -> None:
        self.too_large: set[str] = set()
        self._met: set[int] = set()
        self._copies = {name: self._copies_of(name, value) for name, value in values.items()}

    def restore(self, names: Collection[str]) -> None:
        for name in self._copies.keys() & names:
            for original, kept in self._copies[name]:
                _put_back(original, kept)

    def _copies_of(self, name: str, root: object) -> list[tuple[object, object]]:
        copies: list[tuple[object, object]] = []
        waiting: list[Any] = [root]
        room = _MOST_BYTES
        while waiting:
            if type(value := waiting.pop()) in _SCALARS or id(value) in self._met:
                continue
            if isinstance(value, tuple):
                waiting += value
                continue
            self._met.add(id(value))
            if (size := _size_of_copy(value)) is None:
                if is_the_users_class(type(value)) and hasattr(value, "__dict__"):
                    waiting.append(vars(value))
            elif size > room:
                self.too_large.add(name)
                break
            else:
                room -= size
                copies.append((value, _copy_of(value)))
                if isinstance(value, dict | list | collections.deque):
                    waiting += value.values() if isinstance(value, dict) else value
        return copies


def _is_a_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _size_of_copy(value: Any) -> int | None:
    """The bytes that a copy would take, or None for a value that is not copied."""
    if isinstance(value, dict | list | set | collections.deque):
        return sys.getsizeof(value)
    if isinstance(value, np.ndarray):
        return value.nbytes if value.flags.writeable else None
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.layout is torch.strided else None
    return int(np.sum(value.memory_usage())) if _is_a_table(value) else None


def _copy_of(value: Any) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def _put_back(original: Any, kept: Any) -> None:
    if isinstance(original, dict | set):
        original.clear()
        original.update(kept)
    elif isinstance(original, list | collections.deque):
        original.clear()
        original.extend(kept)
    elif _is_a_table(original):
        if original.shape == kept.shape and not original.equals(kept):
            original[:] = kept
    elif isinstance(original, torch.Tensor):
        if not are_equal(original.detach(), kept):
            original.detach().copy_(kept)
    else:
        original[...] = kept
