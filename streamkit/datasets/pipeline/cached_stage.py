"""The one cache loop: a sample is recalled, or else read, decoded, prepared, headed and kept."""

import contextlib
import copy
import math
import os
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import cast

import numpy as np
from PIL import Image

from streamkit.datasets.pipeline import entries
from streamkit.datasets.pipeline.entries import Packer
from streamkit.datasets.pipeline.in_place import CachedImages
from streamkit.datasets.pipeline.sample_loader import SampleLoader
from streamkit.datasets.pipeline.user_code.recording import Recording, SplitTransform
from streamkit.datasets.pipeline.values import are_equal, detached
from streamkit.decode.image import shrink_for
from streamkit.decode.pixels import Pixels
from streamkit.memory.cache.cache import Cache, CacheSpec, open_cache
from streamkit.memory.cache.store import Entry
from streamkit.transforms.plan import Plan, run
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Sample, height_and_width
from streamkit.util import stopwatch
from streamkit.util.concurrency import stopping

# New images are stored together, to take the lock less often.
_FLUSH_BYTES = 1 << 20
# Records are offered this many rows at a time to load in one go.
_TOGETHER = 16
_AS_THEY_ARE = Draws()
# In each pass, one sample in this many is made again and compared, but only a few, and briefly.
_ONE_IN, _MOST_CHECKED, _SECONDS_FOR_CHECKS = 12, 2, 0.05
_TOLERANCE = 1e-4

Fields = Mapping[str, object]


class CachedStage:
    """The head of one plan, over what one `SampleLoader` loads.

    A `partner` is the stage of a view with another head that will want the same samples. It is
    filled from the same decoding.
    """

    def __init__(self, sample_loader: SampleLoader, plan: Plan) -> None:
        self.sample_loader = sample_loader
        self.records = sample_loader.records
        self.plan = plan
        self.partner: CachedStage | None = None
        self.cache = self._open_cache() if sample_loader.policy.caches else None
        self._checks = 0
        # What the user's code makes is compared with the cache, so it must be exact.
        with_loss = plan.options.fast and not sample_loader.user_code
        self._packer = Packer(self.cache, with_loss) if self.cache else None

    @property
    def replays(self) -> bool:
        """Whether entries are recordings, which run the dataset's transforms on every read."""
        findings = self.sample_loader.findings
        return bool(findings.called) and not (findings.is_plain and self.plan.options.as_called)

    @property
    def replayed(self) -> list[SplitTransform]:
        """The dataset's transforms that run on every read, apart from the plan's own steps."""
        return self.sample_loader.replayed if self.replays else []

    def beside(self, partner: "CachedStage") -> "CachedStage":
        """A copy with a partner. Two that pointed at each other would outlive their datasets."""
        stage = copy.copy(self)
        stage.partner = partner
        return stage

    def each(
        self,
        rows: Sequence[int],
        draws: Draws,
        before_loading: Callable[[int, bool], None],
        decoded: dict[int, object],
    ) -> Generator[Sample | Exception, None, None]:
        """Each row's sample, or what went wrong. One at a time, because they can be large.

        `before_loading` is given the position of a row that the cache lacks, with False, or that is
        replayed, with True. Values that were `decoded` ahead, by row, are taken out of that dict.
        """
        cache, records = self.cache, self.records
        slots = records.slots(np.array(rows, np.int64)).tolist()
        on_disk = cache is not None and cache.has_disk()
        if cache:
            cache.touch(len(rows))
            if on_disk:
                cache.read_ahead(np.array(slots, np.int64))
        is_cold = len(self.missing(rows)) == len(set(slots)) == len(rows)
        unstored = _Unstored(cache)
        hits = misses = 0
        try:
            for position, (row, slot) in enumerate(zip(rows, slots, strict=True)):
                unstored.flush_for(slot)
                sample: Sample | Exception | None = None if is_cold else self._recall(slot, on_disk)
                if sample is not None:
                    if self.replays:
                        before_loading(position, True)
                    hits += 1
                else:
                    before_loading(position, False)
                    misses += 1
                    start = time.perf_counter()
                    try:
                        if position % _TOGETHER == 0 and records.loads_together:
                            coming = rows[position : position + _TOGETHER]
                            decoded.update(self._load_together(coming, is_cold))
                        sample, may_be_kept = self._make(row, slot, draws, decoded.pop(row, None))
                        if cache and may_be_kept and not unstored.is_in_vain:
                            seconds = time.perf_counter() - start
                            unstored.add(self._entry(slot, sample, seconds), seconds)
                        elif cache and self.sample_loader.keeps_nothing:
                            unstored = _Unstored(cache)
                            if cache.held or cache.has_disk():
                                cache.clear()
                        if sample.info:
                            self._give_back_info(sample)
                    except Exception as error:
                        sample = error
                stopwatch.lap(stopwatch.CACHE)
                if isinstance(sample, Sample) and isinstance(sample.value, Recording):
                    sample = self._replayed(sample.value, draws)
                if isinstance(sample, Sample):
                    self.add_row(row, sample)
                # In a list, so that this frame does not keep a sample that the caller has dropped.
                result, sample = [sample], None
                yield result.pop()
        finally:
            unstored.flush()
            self.sample_loader.tally.count(hits, misses)
            stopwatch.lap(stopwatch.CACHE)

    def add_row(self, row: int, sample: Sample) -> None:
        """Add what the cache leaves out where several rows share an entry."""
        records = self.records
        if not records.late_fields:
            return
        if sample.frame is None or records.late_fields_may_move:
            sample.rejoin()
            sample.value = records.with_row(row, cast(Fields, sample.value))
        else:
            rest = records.with_row(row, cast(Fields, sample.frame.rest))
            sample.frame = sample.frame._replace(rest=rest)
        self.plan.admit(sample)

    def hand_over(self, sample: Sample) -> None:
        """Put the image in the form that the first step takes, unless the head has done so."""
        if not self.plan.head:
            self.plan.hand_over(sample)

    def images_in_ram(self, rows: np.ndarray) -> CachedImages | None:
        """The entries of these rows where they lie, if each is an image and is in RAM."""
        if self.cache is None or self.records.late_fields:
            return None
        found = self.cache.ram.view(self.records.slots(rows))
        if found is None or np.count_nonzero(found.tags) < len(rows):
            return None
        return CachedImages(self.cache.ram, found)

    def count_hits(self, count: int) -> None:
        """Count samples that were read where they lie, and not through `each`."""
        assert self.cache is not None
        self.cache.touch(count)
        self.sample_loader.tally.count(count, 0)

    def missing(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Those of `rows` that are neither in RAM nor on disk."""
        rows = np.asarray(rows, np.int64)
        return rows[~self.cache.has(self.records.slots(rows))] if self.cache else rows

    def made(self, row: int) -> Sample:
        """A row after the head, for our own ends: it is neither kept nor counted."""
        sample, _ = self._make(row, 0, _AS_THEY_ARE, None, shares=False)
        self.add_row(row, sample)
        return sample

    def entry_size(self, row: int) -> int:
        """What a row would take in the cache, found by making it."""
        return entries.encode(0, self.made(row), planar=False).size

    def has_outdated_entry(self, rows: np.ndarray) -> bool:
        """Whether the user's code now makes one of a few of these rows differently."""
        sample_loader, cache = self.sample_loader, self.cache
        if cache is None or sample_loader.watch is None or not self.records.computes:
            return False
        cached = rows[cache.has(self.records.slots(rows))]
        count = min(_MOST_CHECKED, math.ceil(len(cached) / _ONE_IN))
        self._checks += 1
        picked = np.random.default_rng([os.getpid(), self._checks]).choice(cached, count).tolist()
        deadline = time.monotonic() + _SECONDS_FOR_CHECKS
        with sample_loader.watch.on_trial() if picked else contextlib.nullcontext():
            return any(time.monotonic() < deadline and self._is_outdated(row) for row in picked)

    def _is_outdated(self, row: int) -> bool:
        assert self.cache is not None
        slot = int(self.records.slots(np.array([row]))[0])
        if (kept := self.cache.get(slot, self.cache.has_disk())) is None:
            return False
        try:
            sample, may_be_kept = self._make(row, slot, _AS_THEY_ARE, None, shares=False)
            entry = entries.joined(entries.encode(slot, sample, self.plan.wants_planes))
            old, new = (
                entries.decode(one, self.sample_loader.roles).whole() for one in (kept, entry)
            )
        except Exception:  # its files have gone, say, which is no reason to forget what it made
            return False
        return not (may_be_kept and are_equal(old, new, _TOLERANCE))

    def run_head(self, sample: Sample) -> None:
        self.plan.admit(sample)
        if self.plan.head:
            self.plan.hand_over(sample)
            run(self.plan.head, sample, _AS_THEY_ARE)
            self.plan.voice_doubts(sample)  # now, for the cache does not keep them
        if not self.records.owns_values and isinstance(sample.value, Image.Image):
            sample.info = sample.value.info

    def offer(self, slot: int, loaded: Sample) -> None:
        """Keep a sample that a partner has loaded. Its faults are reported when it is asked for."""
        assert self.cache is not None
        with contextlib.suppress(Exception):
            self.run_head(loaded)
            entry = entries.encode(slot, loaded, self.plan.wants_planes)
            self.cache.put([entry], seconds=0)

    def _open_cache(self) -> Cache:
        sample_loader, plan = self.sample_loader, self.plan
        heads = [*plan.head, *(step for one in sample_loader.replayed for step in one.plan.head)]
        lasting = sample_loader.lasting and all(step.library.lasting for step in heads)
        spec = CacheSpec(
            f"{entries.VERSION} {sample_loader.identity} {plan.key} {self.replays}",
            self.records.slot_count,
            sample_loader.policy.key or self.records.name,
            sample_loader.policy.cap,
            lasting,
            write_through=sample_loader.policy.key is not None,
        )
        return open_cache(spec)

    def _recall(self, slot: int, on_disk: bool) -> Sample | None:
        if self.cache is None:
            return None
        on_disk = on_disk and self.cache.is_disk_worth_reading()
        if (entry := self.cache.get(slot, on_disk, entries.cut)) is None:
            return None
        try:
            sample = entries.decode(entry, self.sample_loader.roles)
        except (ImportError, AttributeError):  # stored with a class that no longer exists
            return None
        self.receive(sample)
        return sample

    def receive(self, sample: Sample) -> None:
        """Make what the cache held ready for the middle."""
        self._give_back_info(sample)
        if not isinstance(sample.value, Recording):
            self.plan.admit(sample)

    def _give_back_info(self, sample: Sample) -> None:
        """Make the user's own PIL image whole again, where their code may look at its tags."""
        is_seen = bool(self.plan.user_steps) or not self.plan.steps
        if is_seen and sample.info and isinstance(sample.value, Pixels):
            sample.value = image = sample.value.to_pillow()
            image.info = dict(sample.info)

    def _load_together(self, rows: Sequence[int], is_cold: bool) -> Mapping[int, object]:
        stopping.check()
        if self.sample_loader.user_code:
            return {}
        return self.records.load_together(rows if is_cold else self.missing(rows).tolist())

    def _make(
        self, row: int, slot: int, draws: Draws, decoded: object, shares: bool = True
    ) -> tuple[Sample, bool]:
        """A sample as the cache would hold it, and whether it may. `shares` is with the partner."""
        sample_loader = self.sample_loader
        sample, may_be_kept = sample_loader.load(row, draws, self.plan.spare_resolution, decoded)
        if isinstance(sample.value, Recording) or self.plan.options.as_called:
            return self._from_recorded(sample, may_be_kept, draws)
        if sample_loader.user_code and (self.cache or self.plan.steps):
            # A dataset may hand out its own arrays, which a transform must not overwrite.
            exposed = bool(self.plan.steps) and not self.records.owns_values
            sample.value = detached(sample.value, everything=exposed)
        is_wanted = shares and may_be_kept and self._partner_lacks(slot)
        if self.partner and is_wanted and self._decodes_alike(sample):
            self._run_both_heads(self.partner, slot, sample)
        else:
            self.run_head(sample)
        return sample, may_be_kept

    def _from_recorded(
        self, sample: Sample, may_be_kept: bool, draws: Draws
    ) -> tuple[Sample, bool]:
        """What `_make` gives where the user's dataset holds the transform."""
        recording, transforms = sample.value, self.sample_loader.transforms
        if not isinstance(recording, Recording):
            sample.is_finished = True
            return sample, False
        if self.replays:
            ready = recording.with_first_steps_done(transforms)
            conversion = self.sample_loader.findings.conversion
            ready.is_convertible = conversion is not None and conversion.fits(ready)
            return Sample(ready, {}), may_be_kept
        if plain := recording.as_plain_sample(transforms, self.sample_loader.findings.called[0]):
            self.run_head(plain)
            return plain, may_be_kept
        sample.value = recording.with_first_steps_done(transforms).replay(transforms, draws)
        sample.is_finished = True
        return sample, False

    def _replayed(self, recording: Recording, draws: Draws) -> Sample | Exception:
        try:
            transforms = self.sample_loader.transforms
            conversion = self.sample_loader.findings.conversion
            with stopping.stoppable():
                if conversion is not None and self.plan.options.as_called:
                    sample = conversion.replay(recording, transforms, draws)
                else:
                    sample = Sample(recording.replay(transforms, draws), self.sample_loader.roles)
            stopwatch.lap(stopwatch.REPLAY)
            if not self.plan.options.as_called:
                self.run_head(sample)
        except Exception as error:
            return error
        return sample

    def _run_both_heads(self, partner: "CachedStage", slot: int, sample: Sample) -> None:
        assert partner.cache is not None
        for_partner = _copy_for_another_head(sample)
        self.run_head(sample)
        size = _image_bytes(sample) or (self.cache.mean_entry_size() if self.cache else 0)
        if partner.cache.wants(slot, size, len(self.records)):
            partner.offer(slot, for_partner)

    def _partner_lacks(self, slot: int) -> bool:
        other = self.partner.cache if self.partner else None
        return other is not None and other is not self.cache and other.wants(slot, 0, 0)

    def _decodes_alike(self, sample: Sample) -> bool:
        """Whether the partner would decode this image at the size at which we have."""
        assert self.partner is not None
        if not self.records.lone_images or self.sample_loader.prepare.steps:
            return True
        size = height_and_width(sample.value)
        spares = self.plan.spare_resolution, self.partner.plan.spare_resolution
        return len({shrink_for(spare, *size) if spare else 1 for spare in spares}) == 1

    def _entry(self, slot: int, sample: Sample, seconds: float) -> Entry | None:
        assert self._packer is not None
        try:
            entry = entries.encode(slot, sample, self.plan.wants_planes)
            return self._packer.smaller(entry, sample, seconds)
        except Exception as error:
            name = self.records.name
            warnings.warn(f"Samples of {name} cannot be cached: {error}", stacklevel=2)
            return None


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


def _copy_for_another_head(sample: Sample) -> Sample:
    twin = copy.copy(sample)
    twin.doubts = []
    twin.forget_layout()
    if not sample.lone:
        twin.value = detached(sample.value, everything=True)
    return twin


def _image_bytes(sample: Sample) -> int:
    if sample.lone and (pixels := Pixels.of(sample.value)) is not None:
        sample.value = pixels  # or it would be converted again to be stored
        return pixels.array.nbytes
    return 0
