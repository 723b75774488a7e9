"""Loading a sample, before any transform, and counting what is read, skipped or not kept."""

import functools
import os
import threading
import warnings
from dataclasses import dataclass, replace

import numpy as np

from streamkit.datasets.pipeline.user_code.recorder import CHANGES_TRANSFORM
from streamkit.datasets.pipeline.user_code.recording import SplitTransform
from streamkit.datasets.pipeline.user_code.trial import Findings, try_out
from streamkit.datasets.pipeline.user_code.watch import Unseeded, Watch
from streamkit.decode.image import SpareResolution
from streamkit.errors import SampleError, StreamkitError
from streamkit.memory.budget import system
from streamkit.memory.budget.shared import SharedFile
from streamkit.memory.cache.cache import CacheCap
from streamkit.records.records import Records
from streamkit.settings import Size, parse_size
from streamkit.transforms.plan import Plan, PlanOptions
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Roles, Sample
from streamkit.transforms.step import Transform

# Hits and misses of the process that made the tally, then those of its workers.
_COUNTS = 4
# Then the text of the latest obstacle to caching.
_HEADER = _COUNTS + 16
_counting = threading.Lock()

# Further skipped samples get no warning. They are in `skipped`, and in the loader's summary.
_MOST_WARNINGS = 3
_NAMED = "_streamkit_sample"
CHANGED_IN_A_WORKER = "was changed in a worker"


@dataclass(frozen=True)
class Stats:
    """How many reads the cache served, and how many had to be decoded."""

    hits: int
    misses: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Tally:
    """Hits, misses, and for each row whether it was skipped and whether it may not be kept."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._words = rows // 8 + 1  # for one flag of each row
        self._file = SharedFile.carve(_HEADER + 2 * self._words)
        self._owner = os.getpid()

    @property
    def stats(self) -> Stats:
        return Stats(*self._file.numbers[:_COUNTS].reshape(2, 2).sum(0).tolist())

    @property
    def skipped(self) -> np.ndarray:
        return self._file.numbers[_HEADER : _HEADER + self._words].view(bool)

    @property
    def not_kept(self) -> np.ndarray:
        return self._file.numbers[_HEADER + self._words :].view(bool)

    @property
    def obstacle(self) -> str:
        """The latest reason for which a row was marked as `not_kept`."""
        return self._file.numbers[_COUNTS:_HEADER].tobytes().rstrip(b"\0").decode(errors="ignore")

    def note_obstacle(self, rows: int | slice, obstacle: str) -> None:
        text = self._file.numbers[_COUNTS:_HEADER].view(np.uint8)
        text[:] = list(obstacle.encode()[: len(text)].ljust(len(text), b"\0"))
        self.not_kept[rows] = True

    def forget_obstacles(self) -> None:
        self.note_obstacle(slice(0), "")
        self.not_kept[:] = False

    def count(self, hits: int, misses: int) -> None:
        # A file lock lets go of the GIL three times, which costs a thread more than a batch does.
        own = os.getpid() == self._owner
        with _counting if own else self._file.locked():
            self._file.numbers[0 if own else 2] += hits
            self._file.numbers[1 if own else 3] += misses


@dataclass(frozen=True)
class Policy:
    """What the user has said about keeping samples, and about bad ones.

    Attributes:
        key: The user's name for what their own code makes, which lets it be kept on disk.
        max_skipped: None for the default, which depends on how many samples there are.
    """

    caches: bool
    cap: CacheCap | None
    key: str | None
    skips: bool
    max_skipped: int | None

    @classmethod
    def of(
        cls, cache: bool | Size, on_error: str, max_skipped: int | None, key: str | None = None
    ) -> "Policy":
        """The policy that a dataset's arguments come to. `key` is its ``cache_key``."""
        if key is not None and not isinstance(key, str):
            raise TypeError(f"cache_key must be text, such as 'resampled-v1', not {key!r}.")
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        cap = None
        if cache and not isinstance(cache, bool):
            group = int.from_bytes(os.urandom(7), "little") + 1
            cap = CacheCap(parse_size(cache, system.ram().limit), group)
        return cls(bool(cache), cap, key, on_error == "skip", max_skipped)


class SampleLoader:
    """Loads samples by row: from the records, and then through ``prepare``.

    All views of a dataset share one, until the user's code changes and it has a `successor`.

    Attributes:
        user_code: The names of the user's code that makes a sample.
        findings: How much of that code is recorded, to be done again on every read.
    """

    def __init__(
        self,
        records: Records,
        policy: Policy,
        prepare: Transform = None,
        fast: bool = False,
        earlier: "SampleLoader | None" = None,
    ) -> None:
        self.records = records
        self.policy = policy
        if policy.max_skipped is None:
            self.policy = replace(policy, max_skipped=max(100, len(records) // 100))
        is_as_long = earlier is not None and earlier.tally.rows == len(records)
        self.tally: Tally = earlier.tally if earlier and is_as_long else Tally(len(records))
        self.roles: Roles = {(name,): role for name, role in records.roles.items()}
        self.prepare = Plan(prepare, PlanOptions(caches_head=False))
        code = {**records.user_code, **({} if prepare is None else {"prepare": prepare})}
        self.user_code = list(code)
        self.successor: SampleLoader | None = None
        self.watch: Watch | None = None
        self.findings = Findings()
        self._fast = fast and not records.owns_values  # only a dataset has transforms to replay
        self._owner = os.getpid()
        if code and (policy.caches or self._fast):
            volatile = earlier.watch.volatile if earlier and earlier.watch else set()
            self.watch = Watch(code, self._fast, volatile)
            self.findings = self._try_out(self.watch)
        self.lasting = policy.key is not None or (records.is_lasting and not code)
        self.identity = os.urandom(16).hex()
        if policy.caches and self.lasting:
            digest = self.watch.digest if self.watch else ""
            self.identity = f"{records.identity()} {policy.key!r} {digest} {self.findings[:2]}"

    def _try_out(self, watch: Watch) -> Findings:
        is_foreign = not self.records.owns_values
        # Our own records are tried only for a key, since they may lie far away.
        if not (self.records.computes and (is_foreign or self.policy.key is not None)):
            return Findings()
        may_record = is_foreign and bool(watch.transforms)
        return try_out(watch, self._whole_sample, len(self.records), may_record)

    def renewed(self) -> "SampleLoader":
        """Make its `successor`. In a worker that keeps nothing, since nobody would read it."""
        policy = self.policy
        if os.getpid() == self._owner:
            self.tally.forget_obstacles()
        else:
            policy = replace(policy, caches=False, cap=None, key=None)
            self.tally.note_obstacle(slice(0), CHANGED_IN_A_WORKER)  # others may still keep rows
        prepare = self.prepare.transform
        self.successor = SampleLoader(self.records.renewed(), policy, prepare, self._fast, self)
        return self.successor

    def has_changed(self, thoroughly: bool) -> bool:
        if self.records.has_another_length():
            return True
        if self.watch is None or self.keeps_nothing:
            return False
        return self.watch.has_changed(thoroughly)

    def follow_prepare(self) -> None:
        """Take up an edit of `prepare`, where no sample is kept and so no successor is needed."""
        if (self.watch is None or self.keeps_nothing) and not self.prepare.is_current():
            self.prepare = Plan(self.prepare.transform, self.prepare.options)

    @property
    def keeps_nothing(self) -> bool:
        """Whether the user's code has turned out to be such that no sample of it may be kept."""
        obstacle = self.findings.obstacle or (self.watch and self.watch.obstacle)
        return bool(obstacle) or self.tally.obstacle == CHANGES_TRANSFORM

    @property
    def transforms(self) -> list[SplitTransform]:
        """The transforms that the user's dataset holds."""
        return self.watch.transforms if self.watch else []

    @property
    def replayed(self) -> list[SplitTransform]:
        """Those of the dataset's transforms whose calls are recorded, to run on every read."""
        return [self.transforms[number] for number in self.findings.called]

    @functools.cached_property
    def _conversion_plan(self) -> Plan:
        return Plan(self.findings.conversion, PlanOptions(as_called=True))

    @property
    def own_plan(self) -> Plan | None:
        """The steps of the user's dataset that a pipeline with no transform can run itself."""
        if self.findings.conversion is not None:
            return self._conversion_plan
        return self.replayed[0].plan if self.findings.is_plain else None

    def load(
        self, row: int, draws: Draws, spare: SpareResolution | None, decoded: object
    ) -> tuple[Sample, bool]:
        """One sample, whose value may be a `Recording`, and whether it may be kept.

        A value that is `decoded` already is only prepared. `spare` is as for `Records.decode`.
        """
        if self.watch is None or not self.records.computes:
            return self._load(row, draws, spare, decoded), True
        if self.keeps_nothing or self.tally.not_kept[row]:
            return self._load(row, draws, spare, decoded), False
        if self.findings.called:
            return self.record(row)
        sample, obstacle = self.watch.make(lambda: self._load(row, draws, spare, decoded))
        assert isinstance(sample, Sample)
        self._note_obstacle(row, obstacle)
        return sample, not obstacle

    @property
    def records_all(self) -> bool:
        """Whether each sample so far has been a `Recording` that may be kept."""
        has_met_an_obstacle = self.tally.obstacle or self.findings.seen or self.keeps_nothing
        return bool(self.findings.called) and not has_met_an_obstacle

    def record(self, row: int, unseeded: Unseeded | None = None) -> tuple[Sample, bool]:
        """What `load` gives where the dataset's transforms are recorded."""
        assert self.watch is not None
        value, obstacle = self.watch.make(functools.partial(self.records.load, row), True, unseeded)
        self._note_obstacle(row, obstacle)
        return Sample(value, self.roles), not obstacle

    def _note_obstacle(self, row: int, obstacle: str) -> None:
        if obstacle and self.watch:
            # Any other sample may have set what happened to be there already.
            is_for_all = obstacle in (CHANGES_TRANSFORM, self.watch.obstacle)
            self.tally.note_obstacle(slice(None) if is_for_all else row, obstacle)

    def fail(self, row: int, error: Exception) -> None:
        """Note a bad sample if it may be skipped. Otherwise raise, naming the sample."""
        if not (self.policy.skips and isinstance(error, SampleError)):
            raise with_sample_name(error, self.records.describe(row))
        flags, most = self.tally.skipped, self.policy.max_skipped
        assert most is not None
        is_new = not flags[row]
        flags[row] = True
        if (count := np.count_nonzero(flags)) > most:
            raise SampleError(
                f"{self.records.name} has {count:,} bad samples so far, more than max_skipped="
                f"{most}. Raise it if that is expected. The latest: {error}"
            ) from error
        if is_new and count <= _MOST_WARNINGS:
            fault = str(error).partition(". ")[0]
            warnings.warn(f"Skipped: {fault}. See dataset.skipped.", stacklevel=2)

    def _whole_sample(self, row: int) -> object:
        return self._load(row, Draws(), None, None).whole()

    def _load(
        self, row: int, draws: Draws, spare: SpareResolution | None, decoded: object
    ) -> Sample:
        if decoded is None:
            decoded = self.records.load(row, None if self.prepare.steps else spare)
        sample = Sample(decoded, self.roles, lone=self.records.lone_images)
        if self.prepare.steps:
            self.prepare.run_as_prepare(sample, draws)
        return sample


def with_sample_name(error: Exception, sample: str) -> Exception:
    """Return `error` with the sample named in its message, for old IPython shows no notes."""
    if isinstance(error, StreamkitError) or names_a_sample(error):
        return error
    vars(error)[_NAMED] = sample
    note = f"while loading {sample}"
    if not error.args:
        error.args = (note,)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({note})",)
    if note not in str(error):
        vars(error).setdefault("__notes__", []).append(note)
    return error


def names_a_sample(error: Exception) -> bool:
    return hasattr(error, _NAMED)
