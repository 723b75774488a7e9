"""What the cache holds of a sample: it is read, decoded, prepared and given the plan's head."""

import contextlib
import copy
import math
import os
import time
from collections.abc import Mapping, Sequence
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
from streamkit.transforms.plan import Plan, run
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Sample, height_and_width
from streamkit.util.concurrency.interrupts import exposed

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
        self.packer = Packer(self.cache, with_loss) if self.cache else None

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
        """Count samples that were read where they lie, and not by a `Reading`."""
        assert self.cache is not None
        self.cache.touch(count)
        self.sample_loader.tally.count(count, 0)

    def missing(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Those of `rows` that are neither in RAM nor on disk."""
        rows = np.asarray(rows, np.int64)
        return rows[~self.cache.has(self.records.slots(rows))] if self.cache else rows

    def forget_edited(self, rows: np.ndarray) -> None:
        if self.cache is not None and self.records.may_be_edited:
            self.cache.forget_edited(self.records.slots(rows), self.records.edits(rows))

    def made(self, row: int) -> Sample:
        """A row after the head, for our own ends: it is neither kept nor counted."""
        sample, _ = self._make(row)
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
        with sample_loader.watch.on_trial() if picked else contextlib.nullcontext(), exposed():
            deadline = time.monotonic() + _SECONDS_FOR_CHECKS
            for row in picked:
                if (is_outdated := self._is_outdated(row)) or time.monotonic() > deadline:
                    return is_outdated
        return False

    def _is_outdated(self, row: int) -> bool:
        assert self.cache is not None
        slot = int(self.records.slots(np.array([row]))[0])
        if (kept := self.cache.get(slot, self.cache.has_disk())) is None:
            return False
        try:
            sample, may_be_kept = self._make(row)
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

    def receive(self, sample: Sample) -> None:
        """Make what the cache held ready for the middle."""
        self.give_back_info(sample)
        if not isinstance(sample.value, Recording):
            self.plan.admit(sample)

    def give_back_info(self, sample: Sample) -> None:
        """Make the user's own PIL image whole again, where their code may look at its tags."""
        is_seen = bool(self.plan.user_steps) or not self.plan.steps
        if is_seen and sample.info and isinstance(sample.value, Pixels):
            sample.value = image = sample.value.to_pillow()
            image.info = dict(sample.info)

    def load(self, row: int, draws: Draws, decoded: object = None) -> tuple[Sample, bool]:
        """A sample before the head, and whether it may be kept."""
        return self.sample_loader.load(row, draws, self.plan.spare_resolution, decoded)

    def as_cached(
        self, sample: Sample, may_be_kept: bool, shared_as: int | None = None
    ) -> tuple[Sample, bool]:
        """What `load` gave, as the cache would hold it. The partner gets it as slot `shared_as`."""
        if isinstance(sample.value, Recording) or self.plan.options.as_called:
            return self._from_recorded(sample, may_be_kept)
        if self.sample_loader.user_code and (self.cache or self.plan.steps):
            # A dataset may hand out its own arrays, which a transform must not overwrite.
            may_be_edited = bool(self.plan.steps) and not self.records.owns_values
            sample.value = detached(sample.value, everything=may_be_edited)
        slot = shared_as if may_be_kept else None
        if slot is not None and self._partner_lacks(slot) and self._decodes_alike(sample):
            self._run_both_heads(slot, sample)
        else:
            self.run_head(sample)
        return sample, may_be_kept

    def _make(self, row: int) -> tuple[Sample, bool]:
        return self.as_cached(*self.load(row, _AS_THEY_ARE))

    def _from_recorded(self, sample: Sample, may_be_kept: bool) -> tuple[Sample, bool]:
        """What `as_cached` gives where the user's dataset holds the transform."""
        recording, transforms = sample.value, self.sample_loader.transforms
        findings = self.sample_loader.findings
        if not isinstance(recording, Recording):
            sample.is_finished = True
            return sample, False
        if not self.replays and (plain := recording.as_plain_sample(transforms, *findings.called)):
            self.run_head(plain)
            return plain, may_be_kept
        ready = recording.with_first_steps_done(transforms)
        ready.is_convertible = findings.conversion is not None and findings.conversion.fits(ready)
        return Sample(ready, {}), may_be_kept and self.replays

    def _run_both_heads(self, slot: int, sample: Sample) -> None:
        partner = self.partner
        assert partner is not None and partner.cache is not None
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
