"""The one cache loop: each row of a batch is recalled, or else made and kept."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamkit.datasets.pipeline import entries
from streamkit.datasets.pipeline.cached_stage import CachedStage
from streamkit.datasets.pipeline.user_code.recording import Recording
from streamkit.datasets.pipeline.user_code.watch import Unseeded
from streamkit.memory.budget.ledger import ledger
from streamkit.memory.cache.cache import Cache
from streamkit.memory.cache.store import Entry
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Sample
from streamkit.util import stopwatch
from streamkit.util.concurrency import stopping
from streamkit.util.generators import States

# New images are stored together, to take the lock less often.
_FLUSH_BYTES = 1 << 20
# Records are offered this many rows at a time to load in one go.
_TOGETHER = 16
# A group of recordings ends once it holds this many bytes, or this share of the budget.
_GROUP_BYTES, _GROUP_SHARE = 8 << 20, 1 / 64


@dataclass
class _Underway:
    """The sample at a position, or what went wrong. A new one has taken `seconds` so far."""

    position: int
    sample: Sample | Exception
    is_new: bool = True
    may_be_kept: bool = False
    seconds: float = 0


class Reading:
    """One reading of `rows` through a stage.

    `before_loading` is given the position of a row that the cache lacks, with False, or that is
    replayed, with True. Values that were `decoded` ahead, by row, are taken out of that dict.
    """

    def __init__(
        self,
        stage: CachedStage,
        rows: Sequence[int],
        draws: Draws,
        before_loading: Callable[[int, bool], None],
        decoded: dict[int, object],
    ) -> None:
        self._stage, self._cache = stage, stage.cache
        self._rows = rows
        self._draws = draws
        self._before_loading = before_loading
        self._decoded = decoded
        self._slots = stage.records.slots(np.array(rows, np.int64)).tolist()
        self._has_disk = self._cache is not None and self._cache.has_disk()
        self._are_distinct = len(set(self._slots)) == len(rows)
        missing = stage.missing(rows)
        self._is_cold = self._are_distinct and len(missing) == len(rows)
        if not stage.records.is_lasting:  # an array may be edited now, and put back afterwards
            stage.forget_edited(missing)
        self._unstored = _Unstored(self._cache)
        self._hits = self._misses = 0

    def samples(self, may_regroup: bool) -> Iterator[Sample | Exception]:
        """Each row's sample, or what went wrong. One at a time, because they can be large.

        Decoding an image empties the processor's caches, and the code after it runs at half speed.
        So with `may_regroup`, which takes a seed for each row, recordings are made a group at a
        time. Then the group gets its first steps, then it is stored, and then replayed.
        """
        if self._cache:
            self._cache.touch(len(self._rows))
            if self._has_disk:
                self._cache.read_ahead(np.array(self._slots, np.int64))
        positions = iter(range(len(self._rows)))
        while group := self._next_group(positions, may_regroup and self._are_distinct):
            self._run_heads(group)
            self._store(group)
            # Popped, so that this frame does not keep a sample that the caller has dropped.
            while group:
                yield self._finished(group.pop(0))

    def finish(self) -> None:
        """Store the last of the new samples, and count the hits and misses.

        Never call this in a generator's ``finally``. A traceback can keep that waiting until the
        samples are out of date, and the collector may then run it under the cache's own lock.
        """
        self._unstored.flush()
        self._stage.sample_loader.tally.count(self._hits, self._misses)
        stopwatch.lap(stopwatch.CACHE)

    def _next_group(self, positions: Iterator[int], may_regroup: bool) -> list[_Underway]:
        if (first := next(positions, None)) is None:
            return []
        if recalled := self._recalled(first):
            return [recalled]
        sample_loader, cache = self._stage.sample_loader, self._cache
        # Until an entry is stored, nothing says how large the first steps make a recording.
        if may_regroup and sample_loader.records_all and cache and cache.held:
            return self._recorded_in_a_row(first, positions, cache.mean_entry_size())
        return [self._loaded(first, None)]

    def _recorded_in_a_row(self, first: int, others: Iterator[int], usual: int) -> list[_Underway]:
        """New recordings of at least the `usual` size, and perhaps one sample that is not.

        Only recordings can wait for others, since they share no memory with the user's code.
        """
        sample_loader = self._stage.sample_loader
        assert sample_loader.watch is not None
        generators = sample_loader.watch.generators()
        room = min(_GROUP_BYTES, ledger().allowed * _GROUP_SHARE)
        group = [self._loaded(first, generators)]
        while group[-1].may_be_kept and (recording := _recording_in(group[-1].sample)):
            room -= max(recording.input_bytes, usual)
            if room <= 0 or (position := next(others, None)) is None:
                break
            group.append(self._recalled(position) or self._loaded(position, generators))
        if sample_loader.keeps_nothing:  # the last has changed the transform, say
            group[:-1] = [self._loaded(one.position, None) for one in group[:-1]]
        return group

    def _recalled(self, position: int) -> _Underway | None:
        cache, slot = self._cache, self._slots[position]
        if cache is None or self._is_cold:
            return None
        self._unstored.flush_for(slot)
        on_disk = self._has_disk and cache.is_disk_worth_reading()
        if (entry := cache.get(slot, on_disk, entries.cut)) is None:
            return None
        try:
            sample = entries.decode(entry, self._stage.sample_loader.roles)
        except (ImportError, AttributeError):  # stored with a class that no longer exists
            return None
        self._stage.receive(sample)
        self._hits += 1
        stopwatch.lap(stopwatch.CACHE)
        return _Underway(position, sample, is_new=False)

    def _loaded(self, position: int, generators: States | None) -> _Underway:
        """A new sample. Given the present states of the `generators`, it is recorded unseeded."""
        seed = functools.partial(self._before_loading, position, False)
        if generators is None:
            seed()
        self._misses += 1
        stage, row, start = self._stage, self._rows[position], time.perf_counter()
        try:
            if position % _TOGETHER == 0 and stage.records.loads_together:
                self._decoded.update(self._load_together(position))
            if generators is None:
                sample, may_be_kept = stage.load(row, self._draws, self._decoded.pop(row, None))
            else:
                sample, may_be_kept = stage.sample_loader.record(row, Unseeded(generators, seed))
        except Exception as error:
            return _Underway(position, error)
        seconds = time.perf_counter() - start
        return _Underway(position, sample, may_be_kept=may_be_kept, seconds=seconds)

    def _load_together(self, position: int) -> Mapping[int, object]:
        stopping.check()
        stage, rows = self._stage, self._rows[position : position + _TOGETHER]
        if stage.sample_loader.user_code:
            return {}
        return stage.records.load_together(rows if self._is_cold else stage.missing(rows).tolist())

    def _run_heads(self, group: list[_Underway]) -> None:
        for one in group:
            if one.is_new and isinstance(one.sample, Sample):
                start = time.perf_counter()
                try:
                    one.sample, one.may_be_kept = self._stage.as_cached(
                        one.sample, one.may_be_kept, self._slots[one.position]
                    )
                except Exception as error:
                    one.sample = error
                one.seconds += time.perf_counter() - start

    def _store(self, group: list[_Underway]) -> None:
        cache, stage = self._cache, self._stage
        is_refused = group[-1].is_new and not group[-1].may_be_kept
        if cache and is_refused and stage.sample_loader.keeps_nothing:
            self._unstored = _Unstored(cache)
            if cache.held or cache.has_disk():
                cache.clear()
        elif cache:
            for one in group:
                if one.may_be_kept and not self._unstored.is_in_vain:
                    self._unstored.add(self._entry(one), one.seconds)
        stopwatch.lap(stopwatch.CACHE)

    def _entry(self, one: _Underway) -> Entry | None:
        stage, sample = self._stage, one.sample
        if stage.packer is None or isinstance(sample, Exception):
            return None
        try:
            entry = entries.encode(self._slots[one.position], sample, stage.plan.wants_planes)
            return stage.packer.smaller(entry, sample, one.seconds)
        except Exception as error:
            name = stage.records.name
            warnings.warn(f"Samples of {name} cannot be cached: {error}", stacklevel=2)
            return None

    def _finished(self, one: _Underway) -> Sample | Exception:
        sample = one.sample
        if (recording := _recording_in(sample)) is not None:
            self._before_loading(one.position, True)
            sample = self._replayed(recording)
        elif one.is_new and isinstance(sample, Sample):
            self._stage.give_back_info(sample)
        if isinstance(sample, Sample):
            self._stage.add_row(self._rows[one.position], sample)
        return sample

    def _replayed(self, recording: Recording) -> Sample | Exception:
        stage, sample_loader = self._stage, self._stage.sample_loader
        transforms, conversion = sample_loader.transforms, sample_loader.findings.conversion
        try:
            with stopping.stoppable():
                if conversion is not None and stage.plan.options.as_called:
                    sample = conversion.replay(recording, transforms, self._draws)
                else:
                    sample = Sample(recording.replay(transforms, self._draws), sample_loader.roles)
                    sample.is_finished = stage.plan.options.as_called
            stopwatch.lap(stopwatch.REPLAY)
            if not stage.plan.options.as_called:
                stage.run_head(sample)
        except Exception as error:
            return error
        return sample


def _recording_in(sample: Sample | Exception) -> Recording | None:
    value = sample.value if isinstance(sample, Sample) else None
    return value if isinstance(value, Recording) else None


class _Unstored:
    """New entries on their way into the cache."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        self._entries: dict[int, Entry] = {}
        self._size = 0
        self._seconds = 0.0
        self._refusals = 0

    @property
    def is_in_vain(self) -> bool:
        """Whether the cache is full. One refusal may only be that of a very large entry."""
        return self._refusals > 1

    def add(self, entry: Entry | None, seconds: float) -> None:
        if entry is None:
            return
        # Bare pixels are never written to. Other arrays may be, as soon as a step gets them.
        is_bare, size = entry.tag and len(entry.parts) == 1, entry.size
        if not is_bare and self._size + size < _FLUSH_BYTES:
            entry = entries.joined(entry)
        self._entries[entry.slot] = entry
        self._size += size
        self._seconds += seconds
        if self._size >= _FLUSH_BYTES:
            self.flush()

    def flush_for(self, slot: int) -> None:
        """Store now if this slot is among them, so that it is not made again."""
        if slot in self._entries:
            self.flush()

    def flush(self) -> None:
        if self._cache and self._entries:
            self._cache.put([*self._entries.values()], self._seconds / len(self._entries))
            self._refusals = self._refusals + 1 if self._cache.is_full else 0
        self._entries, self._size, self._seconds = {}, 0, 0.0
