"""All that a loader sees of a dataset."""

import contextlib
import copy
import enum
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from streamkit.datasets.pipeline.batching import BatchRun, HeadStart, Labels, Seeds, relabels
from streamkit.datasets.pipeline.cached_stage import CachedStage
from streamkit.datasets.pipeline.placement import Work
from streamkit.datasets.pipeline.sample_loader import Policy, SampleLoader, Tally
from streamkit.datasets.pipeline.user_code.watch import Watch
from streamkit.errors import SampleError, StreamkitError
from streamkit.memory.budget import registry
from streamkit.memory.budget.ledger import ledger
from streamkit.records.labels.catalog import Catalog
from streamkit.records.lengths import LengthsBy, lengths_of
from streamkit.records.records import Records
from streamkit.transforms.adapters import ADAPTERS
from streamkit.transforms.plan import Plan, PlanOptions, run
from streamkit.transforms.randomness import Draws, reseed_in_dataloader_worker
from streamkit.transforms.step import Step, Transform
from streamkit.util.concurrency.interrupts import exposed
from streamkit.util.names import Names

# The panel asks every second, so it looks at no more rows than this.
_MOST_SURVEYED = 20_000
# With fewer samples than this, making some again for each pass would undo the cache's gain.
_FEW = 8


class Look(enum.IntEnum):
    """How closely to look for changes to the user's code and objects."""

    QUICK = 0  # for another object, length or transform
    SURVEY = 1  # at all their contents too
    REMAKE = 2  # and make a few samples again


class Weight(NamedTuple):
    """The bytes of one sample in a batch, and the further bytes used in making it."""

    size: int = 0
    scratch: int = 0


class Pipeline:
    """Records, decoding, cached steps, steps for each sample, and steps for each batch.

    It is a view of some `rows` of the records. An *index* is a position in the view. Views share
    their `sample_loader`, and their cache where their heads agree.
    """

    stage: CachedStage

    def __init__(
        self,
        records: Records,
        policy: Policy,
        transform: Transform,
        options: PlanOptions,
        labels: Labels | None = None,
        prepare: Transform = None,
    ) -> None:
        self.sample_loader = SampleLoader(records, policy, prepare, options.fast)
        self.records = records
        self.labels = labels
        self.rows = np.arange(len(records))
        self._weights: dict[int, Weight] = {}  # by transform, for all views
        self._options = options
        self.is_whole = True  # whether it is to have all rows, however many they become
        self._reads = _Reads()
        self._set_transform(transform)

    def __len__(self) -> int:
        return len(self.rows)

    # Views

    def take(self, indices: np.ndarray) -> "Pipeline":
        view = copy.copy(self)
        view.rows, view.is_whole, view._reads = self.rows[indices], False, _Reads()
        return view

    def with_transform(self, transform: Transform) -> "Pipeline":
        view = copy.copy(self)
        view._set_transform(transform)
        return view

    def with_labels(self, labels: Labels) -> "Pipeline":
        view = copy.copy(self)
        view.labels = labels
        return view

    def current(self, look: Look = Look.QUICK) -> "Pipeline":
        """This pipeline, or another if its transform or the user's dataset has been changed."""
        view = self
        while view.sample_loader.successor is not None:
            view = view._on(view.sample_loader.successor)
        if view.sample_loader.user_code and view._is_outdated(look):
            view = view._on(view.sample_loader.renewed())
        view.sample_loader.follow_prepare()
        is_current = view.plan is view._plan_of_dataset() or (
            not view.plan.options.as_called and view.plan.is_current()
        )
        return view if is_current else view.with_transform(self.transform)

    def _is_outdated(self, look: Look) -> bool:
        cache = self.stage.cache
        if self.sample_loader.has_changed(thoroughly=look >= Look.SURVEY):
            if cache and ledger().is_ours:
                cache.release()
            return True
        if cache and look is Look.REMAKE and self.stage.has_outdated_entry(self.rows):
            cache.clear()
            return True
        return False

    def current_for(self, indices: np.ndarray) -> "Pipeline":
        """Like `current`, for a caller of these samples that never says when a pass begins."""
        if (watch := self.sample_loader.watch) is None:
            return self.current()
        rows = self.rows[indices].tolist()
        return self.current(self._reads.look_for(rows, len(self), watch.can_afford_a_survey))

    def _on(self, sample_loader: SampleLoader) -> "Pipeline":
        """This view, moved to the successor of its sample loader."""
        view = copy.copy(self)
        view.sample_loader = sample_loader
        view.records = records = sample_loader.records
        if self.is_whole:
            view.rows = np.arange(len(records))
        elif len(self) and self.rows.max() >= len(records):
            raise StreamkitError(
                f"{records.name} has shrunk to {len(records):,} samples since this "
                "subset or fold of it was made. Make that again."
            )
        view._set_transform(self.transform)
        return view

    def share_decoding(self, other: "Pipeline") -> None:
        """Have each of two views fill the other's cache, for they will want the same samples."""
        self.stage, other.stage = self.stage.beside(other.stage), other.stage.beside(self.stage)

    # Samples

    @property
    def tally(self) -> Tally:
        return self.sample_loader.tally

    @property
    def plan(self) -> Plan:
        return self.stage.plan

    def run(
        self,
        indices: np.ndarray,
        seeds: Seeds | None = None,
        head_start: HeadStart | None = None,
        threads: int = 1,
    ) -> BatchRun:
        if seeds is None:  # a loader does both once for its whole pass
            self.forget_edited(indices)
            if self.may_draw_from_libraries():
                reseed_in_dataloader_worker(ADAPTERS)
        return BatchRun(self.stage, self.labels, self.rows[indices], seeds, head_start, threads)

    def forget_edited(self, indices: np.ndarray) -> None:
        """Drop edited samples from the cache, or raise for an edit that cannot be followed."""
        rows = self.rows[indices]
        self.records.require_unchanged(rows)
        self.stage.forget_edited(rows)

    def next_readable(self, index: int) -> int:
        """The index of the next good sample, for a caller that cannot do with nothing."""
        for offset in range(1, len(self)):
            other = int(index + offset) % len(self)
            if not self.tally.skipped[row := int(self.rows[other])]:
                try:
                    self.records.load(row)
                    return other
                except SampleError as error:
                    self.sample_loader.fail(row, error)
        raise SampleError(
            f"{self.records.name} has no readable sample. dataset.check() lists the faults."
        )

    def describe(self, index: int) -> str:
        return self.records.describe(int(self.rows[index]))

    # What a loader plans by

    def user_steps(self) -> list[str]:
        """The names of the user's code that runs even for a cached sample."""
        plans = [*(one.plan for one in self.stage.replayed), self.plan]
        names = [step.name for plan in plans for step in plan.user_steps]
        return [*names, "target_transform"] if relabels(self.labels) else names

    @property
    def runs_user_code(self) -> bool:
        return bool(self.sample_loader.user_code or self.user_steps())

    def work(self, samples: int, is_cached: bool) -> Work:
        """What a pass over this many samples involves, if they are all in the cache or not."""
        plan = self.plan
        loading = [] if is_cached else self.sample_loader.user_code
        are_the_users = bool(loading and self.records.user_code)
        is_all_the_users = are_the_users and len(self.stage.missing(self.rows)) == len(self)
        replayed = self.stage.replayed
        replays_ahead = [type(one.transform).__name__ for one in replayed if one.is_known]
        ahead = plan.leading if self.user_steps() else [*plan.middle, *plan.tail]
        return Work(
            samples,
            user_code=[*loading, *self.user_steps()],
            has_work_ahead=not is_all_the_users and len(replays_ahead) == len(replayed),
            global_steps=[*replays_ahead, *(step.name for step in ahead if step.draws_globally)],
            holds_the_gil=plan.holds_the_gil and not loading,
        )

    def is_seen_to_be_fixed(self, step: Step) -> bool:
        """Whether an unknown step of the middle draws nothing, when it is tried on one sample."""
        if step.random is not None or not len(self) or self.records.is_remote:
            return step.random is None
        watch = Watch({step.name: step.transform}, False, set())
        before = self.plan.middle[: self.plan.middle.index(step)]
        # A bad sample is reported when it is asked for.
        with watch.on_trial(), exposed(), contextlib.suppress(Exception):
            sample = self.stage.made(int(self.rows[0]))
            self.stage.hand_over(sample)
            run(before, sample, Draws())
            return not watch.make(lambda: run([step], sample, Draws())).obstacle
        return False

    def is_the_same_view_as(self, other: "Pipeline") -> bool:
        has_same_steps = other.stage is self.stage and other.labels is self.labels
        return has_same_steps and np.array_equal(other.rows, self.rows)

    def is_cached(self, indices: np.ndarray) -> bool:
        return self.stage.cache is not None and not len(self.stage.missing(self.rows[indices]))

    def all_transforms(self) -> list[Transform] | None:
        """Every library's transform that makes its samples. None if there may be hidden ones."""
        findings = self.sample_loader.findings
        is_recorded = findings.called and not (findings.seen or self.tally.obstacle)
        if self.user_steps() or (self.sample_loader.user_code and not is_recorded):
            return None
        return [self.transform, *(one.transform for one in self.sample_loader.transforms)]

    def may_draw_from_libraries(self) -> bool:
        middle = self.plan.middle
        own_generators = (step.library.has_generators or step.draws_globally for step in middle)
        return self.runs_user_code or any(own_generators)

    def fetch(self, indices: np.ndarray) -> list[Future[None]]:
        """Start fetching a later batch's files, if they are remote and it is not cached."""
        if not self.records.is_remote:
            return []
        return self.records.fetch(self.stage.missing(self.rows[indices]), now=False)

    def are_images_in_ram(self, indices: np.ndarray) -> bool:
        cache = self.stage.cache
        return cache is not None and cache.ram.are_tagged(self.records.slots(self.rows[indices]))

    @property
    def weight(self) -> Weight:
        """The weight of a sample, as an earlier loader found it. Zero if there was none."""
        return self._weights.get(id(self.plan.transform), Weight())

    @weight.setter
    def weight(self, weight: Weight) -> None:
        self._weights[id(self.plan.transform)] = weight

    # What is known without decoding

    def catalog(self) -> Catalog:
        return self.records.catalog.take(self.rows)

    def lengths(self, by: LengthsBy) -> np.ndarray:
        return lengths_of(self.records, self.rows, by, self.sample_loader.fail)

    def file_sizes(self) -> Sequence[np.ndarray]:
        columns = self.records.file_columns.values()
        return [column.files.sizes[column.present(self.rows)] for column in columns]

    def skipped(self) -> Names:
        flags = self.tally.skipped[self.rows]
        return self.records.catalog.keys.take(self.rows[flags]) if flags.any() else Names.of(())

    def cached_share(self) -> float:
        cache = self.stage.cache
        if cache is None or not len(self):
            return 0.0
        rows = self.rows[:: 1 + len(self) // _MOST_SURVEYED]
        return float(cache.ram.has(self.records.slots(rows)).mean())

    def decoded_size(self) -> float | None:
        """About what all its samples take in the cache, if that can be had without user code."""
        count = len(self)
        if self.records.late_fields:  # so rows share entries
            count = len(np.unique(self.records.slots(self.rows)))
        if self.stage.cache and (each := self.stage.cache.mean_entry_size()):
            return each * count
        if self.sample_loader.user_code or not len(self):
            return None
        some = self.rows[:: max(1, len(self) // 5)][:5].tolist()
        try:
            return float(np.mean([self.stage.entry_size(row) for row in some])) * count
        except StreamkitError:
            return None

    @property
    def family(self) -> int:
        return id(self.stage.cache or self.sample_loader)

    def report(self) -> registry.CacheReport:
        stats, cache = self.tally.stats, self.stage.cache
        return registry.CacheReport(
            _title(self.records.name),
            len(self),
            self.cached_share(),
            stats.hit_rate if stats.hits + stats.misses else None,
            cache.held if cache else 0,
            weakref.ref(cache) if cache else None,
            ", ".join(step.name for step in self.plan.head or self.plan.steps[:2]),
        )

    def close(self) -> None:
        if self.stage.cache:
            self.stage.cache.close()
        self.records.close()

    def _plan_of_dataset(self) -> Plan | None:
        return self.sample_loader.own_plan if self.transform is None else None

    def _set_transform(self, transform: Transform) -> None:
        self.transform = transform
        plan = self._plan_of_dataset() or Plan(transform, self._options)
        if not (self.records.lone_images or self.sample_loader.user_code):
            plan.check_fields(self.records.roles)
        self.stage = CachedStage(self.sample_loader, plan)


class _Reads:
    """The rows that this process has been asked for, since their user's code was last looked at.

    A plain ``DataLoader`` does not say when an epoch begins. A row that comes again is the sign.
    """

    def __init__(self) -> None:
        self._process = 0
        self._rows: set[int] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return _Reads, ()

    def look_for(self, rows: list[int], total: int, can_afford_one: bool) -> Look:
        """How closely to look for changes before these rows are given, out of `total`."""
        comes_again = not self._rows.isdisjoint(rows)
        has_had_a_pass = comes_again and 2 * len(self._rows) >= max(total, _FEW)
        if has_had_a_pass or self._process != os.getpid():
            self._process, self._rows = os.getpid(), set(rows)
            return Look.REMAKE
        self._rows.update(rows)
        return Look.SURVEY if comes_again and can_afford_one else Look.QUICK


def _title(name: str) -> str:
    """A short name: the location from its archive on, or its last two folders."""
    parts = name.replace("\\", "/").rstrip("/#").split("/")
    return "/".join(parts[-1:] if "." in parts[-1] else parts[-2:])
