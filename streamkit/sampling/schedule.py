"""Which samples make up which batch of which epoch, on which rank."""

import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streamkit.sampling import orders, ranks, state
from streamkit.sampling.facts import Facts, GivenLengths
from streamkit.util.hashing import mix


class BatchRequest(NamedTuple):
    """One batch: positions in the dataset, a seed for each, and how many threads may share it."""

    indices: np.ndarray
    seeds: np.ndarray
    threads: int = 1


class EpochPlan:
    """One rank's batches of one epoch. All ranks cut `order` at `bounds`, and take turns."""

    def __init__(
        self,
        seed: int,
        epoch: int,
        order: np.ndarray,
        bounds: np.ndarray,
        shard: ranks.Shard,
        even: bool,
    ) -> None:
        self.epoch, self.order, self.shard = epoch, order, shard
        self._bounds, self._batches = bounds, len(bounds) - 1
        self._seed = seed
        self.delivered = 0
        self.even = even  # whether a short last step is filled up with repeats

    def __len__(self) -> int:
        return len(range(0 if self.even else self.shard.rank, self._batches, self.shard.shards))

    def __getitem__(self, step: int) -> BatchRequest:
        if not 0 <= step < len(self):
            raise IndexError(step)
        start, stop = self.span(step)
        return BatchRequest(self.order[start:stop], self._seeds[start:stop])

    @cached_property
    def _seeds(self) -> np.ndarray:
        base = mix(mix(np.array([self._seed], np.uint64)) + np.uint64(self.epoch))
        positions = np.arange(len(self.order), dtype=np.uint64)
        return mix(mix(base + self.order.astype(np.uint64)) + positions)

    def rest(self, step: int) -> np.ndarray:
        """The samples that all ranks together have from this step on."""
        return self.order[self.span(step)[0] : self._bounds[-1]]

    def span(self, step: int) -> list[int]:
        at = (step * self.shard.shards + self.shard.rank) % self._batches
        return list(self._bounds[at : at + 2].tolist())

    @property
    def position(self) -> int:
        """How many samples of `order` all ranks together have been given."""
        if self.delivered >= len(self):
            return len(self.order)
        return int(self._bounds[self.delivered * self.shard.shards])


class Schedule:
    """The batches of each epoch, which follow from the seed and the epoch alone."""

    def __init__(
        self,
        facts: Facts,
        order: str,
        *,
        seed: int,
        batch_size: int | None,
        max_length: float | None,
        drop_last: bool,
        lengths: GivenLengths,
        partition_epoch: int,
        shard: bool,
        even_batches: bool,
        sampler: Any = None,
    ) -> None:
        self._order = orders.Order.parse(order)
        if max_length is not None and not (
            isinstance(max_length, int | float | np.number) and max_length > 0
        ):
            raise ValueError(f"max_length must be a positive number, not {max_length!r}.")
        seed = integer("seed", seed, 0) % 2**64
        measures = self._order.needs_lengths or max_length is not None
        if lengths is not None and not measures:
            raise ValueError(f"lengths= has no effect on order={order!r} without max_length=.")
        self._size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self._parts = integer("partition_epoch", partition_epoch, 1)
        self._seed = seed
        self._max_length = max_length
        self._drop_last = drop_last
        self._divides = shard and sampler is None
        self._even = even_batches
        self._sampler = sampler
        self._in_step = shard and even_batches
        self._facts = facts
        self._given_lengths = lengths
        self._measures = measures
        self._survey()
        self.epoch = self._start = 0  # where the next pass begins
        self._latest: EpochPlan | None = None
        self._agreed = False
        self._sampler_epoch = 0

    def _survey(self) -> None:
        self._count = len(self._facts)
        self._lengths = self._facts.lengths(self._given_lengths) if self._measures else None
        if self._order.name == "bucketed" and self._lengths is not None:
            self._lengths = orders.bucket_ceilings(self._lengths)
        self._classes = self._facts.classes() if self._order.name == "balanced" else None
        self._counted: tuple[object, int] = None, 0
        vars(self).pop("_identity", None)

    def __len__(self) -> int:
        """The batches in the whole of the epoch under way, or else of the next."""
        if self._sampler is not None and self._max_length is None:
            whole, rest = divmod(len(self._sampler), self._size or 1)
            return whole + bool(rest and not self._drop_last)
        if self._sampler is not None:
            raise TypeError("With sampler= and max_length=, the number of batches is not known.")
        shard = self._current_shard()
        if self._max_length is not None and self._order.name != "bucketed" and not self._agreed:
            self._agree(shard)  # the count depends on the seed
        key = self._seed, self._where()[0], shard
        if self._counted[0] != key:
            self._counted = key, len(self._plan(key[1], 0, shard))
        return self._counted[1]

    def set_epoch(self, epoch: int) -> None:
        """Frameworks set the epoch again after loading a state, which must keep its place."""
        if integer("epoch", epoch, 0) != self.epoch:
            self.epoch, self._start = int(epoch), 0
        self._latest = None

    def begin(self) -> EpochPlan:
        """Start the next epoch, or the rest of the one that was loaded."""
        self._agree(shard := self._current_shard())
        self._lead_sampler()
        self._latest = self._plan(self.epoch, self._start, shard)
        self.epoch, self._start = self.epoch + 1, 0
        return self._latest

    def save(self, within: EpochPlan | None = None) -> state.State:
        """The end of an epoch is the start of the next, unless the place `within` it is asked."""
        where = self._where() if within is None else (within.epoch, within.position)
        return state.write(self._identity, state.Bookmark(self._seed, *where))

    @property
    def keeps_step(self) -> bool:
        """Whether other ranks count on our giving every batch."""
        return self._in_step and ranks.current_shard().shards > 1

    def load(self, saved: Mapping[str, object]) -> None:
        self._seed, self.epoch, self._start = state.read(self._identity, saved)
        self._latest = None

    def _where(self) -> tuple[int, int]:
        latest = self._latest
        if latest is None or latest.delivered >= len(latest):
            return self.epoch, self._start
        return latest.epoch, latest.position

    @cached_property
    def _identity(self) -> state.Identity:
        # Only buckets make the order of samples depend on the size of a batch.
        sizes = (self._size, self._max_length) if self._order.name == "bucketed" else ()
        order = "sampler" if self._sampler is not None else self._order
        lengths = self._lengths if self._order.needs_lengths else None
        return state.identify(self._facts, order, self._parts, sizes, lengths)

    def _current_shard(self) -> ranks.Shard:
        if len(self._facts) != self._count:  # it has grown, as with pseudo-labels
            self._survey()
        return ranks.current_shard() if self._divides else ranks.Shard()

    def _agree(self, shard: ranks.Shard) -> None:
        """Take rank 0's seed and place. A fixed order needs no talk, so it can never hang."""
        if shard.agrees and self._order.is_random:
            found = ranks.gather((self._identity, self._seed, self.epoch, self._start))
            if any(other[0] != self._identity for other in found):
                raise ValueError(
                    "The ranks have different datasets or orders. Give all the same, or pass "
                    "shard=False if each has its own part already."
                )
            _, self._seed, self.epoch, self._start = found[0]
            self._agreed = True

    def _lead_sampler(self) -> None:
        """Keep a user's sampler in our epoch, unless they have moved it themselves."""
        if hasattr(self._sampler, "set_epoch"):
            if (theirs := getattr(self._sampler, "epoch", 0)) not in (self._sampler_epoch, None):
                self.set_epoch(theirs)
            self._sampler.set_epoch(self.epoch)

    def _plan(self, epoch: int, start: int, shard: ranks.Shard) -> EpochPlan:
        order, whole = self._batches(epoch)
        drop = self._drop_last and self._even
        bounds = ranks.steps(whole, shard.shards, drop) if self._even else whole
        if len(at := np.flatnonzero(bounds[:: shard.shards] == start)):
            bounds = bounds[at[0] * shard.shards :]
        else:  # the state is from another number of ranks, or another size of batch
            bounds = np.append(start, whole[whole > start])
            if self._max_length is None and self._order.name != "bucketed":
                bounds = start + self._cut(order[start:])
            bounds = ranks.steps(bounds, shard.shards, drop) if self._even else bounds
        return EpochPlan(self._seed, epoch, order, bounds, shard, self._even)

    def _batches(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The samples of one epoch in order, and the bounds of their batches."""
        cycle, part = divmod(epoch, self._parts)
        random = orders.generator(self._seed, cycle)
        if self._sampler is not None:
            order = np.fromiter(self._sampler, np.int64)
            self._sampler_epoch = getattr(self._sampler, "epoch", 0)
            return order, self._cut(order)
        values = self._lengths if self._classes is None else self._classes
        order = self._order.arrange(np.empty(self._count) if values is None else values, random)
        if self._order.name != "bucketed":
            order = np.array_split(order, self._parts)[part]
            return order, self._cut(order)
        if self._drop_last and self._max_length is None:  # or the longest would never come
            spare = random.permutation(len(order))[: len(order) % (self._size or 1)]
            order = np.delete(order, spare)
        bounds = self._cut(order)
        picked = np.array_split(random.permutation(len(bounds) - 1), self._parts)[part]
        batches = [order[bounds[at] : bounds[at + 1]] for at in picked]
        return np.concatenate([order[:0], *batches]), np.cumsum([0, *map(len, batches)])

    def _cut(self, order: np.ndarray) -> np.ndarray:
        if self._drop_last and self._max_length is None:
            order = order[: len(order) - len(order) % (self._size or 1)]
        lengths = order if self._lengths is None else self._lengths[order]
        return orders.cut(lengths, self._size, self._max_length)


def integer(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)
