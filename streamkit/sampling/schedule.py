"""Which samples make up which batch of which epoch, on which rank."""

import copy
import numbers
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from streamkit.sampling import accelerate, orders, ranks, state
from streamkit.sampling.facts import Facts, GivenLengths
from streamkit.sampling.given import Drawn, GivenOrder
from streamkit.sampling.plan import EpochPlan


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
        given: GivenOrder | None = None,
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
        self._may_divide = shard
        self._divides = shard and given is None
        self._fills_last_step = False
        self._even = even_batches
        self._given = given
        self._facts = facts
        self._given_lengths = lengths
        self._measures = measures
        self._survey()
        self.epoch = self._start = 0  # where the next pass begins
        self.latest: EpochPlan | None = None
        self._agreed = False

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
        return self.count_batches(self.current_shard())

    def count_batches(self, shard: ranks.Shard) -> int:
        if self._given is not None:
            return self._count_given(self._given, shard)
        if self._max_length is not None and self._order.name != "bucketed" and not self._agreed:
            self._agree(shard)  # the count depends on the seed
        key = self._seed, self._where()[0], shard
        if self._counted[0] != key:
            self._counted = key, len(self._plan(key[1], 0, shard))
        return self._counted[1]

    def count_samples(self) -> int:
        """This rank's, in the whole of the epoch. For a user's order, what torch would say."""
        if self._given is not None:  # reading it to count them would use up an epoch
            return self._count if self._given.batched else len(self._given)
        plan = self._plan(self._where()[0], 0, self.current_shard())
        return sum(stop - start for start, stop in map(plan.span, range(len(plan))))

    def _count_given(self, given: GivenOrder, shard: ranks.Shard) -> int:
        if self._max_length is not None:
            raise TypeError("With sampler= and max_length=, the number of batches is not known.")
        whole, rest = divmod(len(given), 1 if given.batched else self._size or 1)
        steps, spare = divmod(whole + bool(rest and not self._drop_last), shard.shards)
        if self._even:
            return steps + (spare > 0 and not self._drop_last)
        return steps + (shard.rank < spare)

    def divide_as_accelerate_does(self) -> None:
        """Even a user's sampler, and with the last step filled up, which ``gather`` needs."""
        is_divided_already = self._given is not None and self._given.is_sharded
        self._divides = self._may_divide and not is_divided_already
        self._fills_last_step = True
        self._counted = None, 0

    def allow_uneven_steps(self) -> None:
        self._even = False
        self._counted = None, 0

    def with_each_sample_once(self) -> "Schedule":
        other = copy.copy(self)
        other.allow_uneven_steps()
        vars(other).update(_drop_last=False, latest=None)
        return other

    def set_epoch(self, epoch: int) -> None:
        """Frameworks set the epoch again after loading a state, which must keep its place."""
        if integer("epoch", epoch, 0) != self.epoch:
            self.epoch, self._start = int(epoch), 0
        self.latest = None

    def begin(self) -> EpochPlan:
        """Start the next epoch, or the rest of the one that was loaded."""
        self._agree(self.current_shard())
        if self._given is not None:
            self._align_with(self._given)
        return self._advance()

    def _align_with(self, given: GivenOrder) -> None:
        """Keep a user's sampler in our epoch, unless they have moved it themselves."""
        latest = self.latest
        if (theirs := given.moved_epoch()) is not None:
            self.set_epoch(theirs)
        elif given.has_peers and latest is not None and latest.delivered <= 1 < len(latest):
            # A peek, perhaps on this rank alone. Ranks in different epochs share out wrongly.
            self.set_epoch(latest.epoch)
        given.restart(self.epoch)

    def go_on(self) -> EpochPlan | None:
        """The next stretch of a sampler that has not ended. Each counts as an epoch."""
        return self._advance() if self._given is not None and self._given.has_more else None

    def _advance(self) -> EpochPlan:
        shard = self.current_shard()
        self.latest = self._plan(self.epoch, self._start, shard)
        self.epoch, self._start = self.epoch + 1, 0
        return self.latest

    def save(self, within: EpochPlan | None = None) -> state.State:
        """The end of an epoch is the start of the next, unless the place `within` it is asked."""
        where = self._where() if within is None else (within.epoch, within.position)
        return state.write(self._identity, state.Bookmark(self._seed, *where))

    @property
    def keeps_step(self) -> bool:
        """Whether other ranks count on our giving every batch."""
        return self._may_divide and self._even and ranks.current_shard().shards > 1

    def load(self, saved: Mapping[str, object]) -> None:
        self._seed, self.epoch, self._start = state.read(self._identity, saved)
        self.latest = None

    def _where(self) -> tuple[int, int]:
        latest = self.latest
        if latest is None or latest.delivered >= len(latest):
            return self.epoch, self._start
        return latest.epoch, latest.position

    @cached_property
    def _identity(self) -> state.Identity:
        # Only buckets make the order of samples depend on the size of a batch.
        sizes = (self._size, self._max_length) if self._order.name == "bucketed" else ()
        order = "sampler" if self._given is not None else self._order
        lengths = self._lengths if self._order.needs_lengths else None
        return state.identify(self._facts, order, self._parts, sizes, lengths)

    def current_shard(self) -> ranks.Shard:
        if len(self._facts) != self._count:  # it has grown, as with pseudo-labels
            self._survey()
        shard = ranks.current_shard() if self._divides else ranks.Shard()
        return accelerate.shard_under_its_wrappers(self, shard)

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

    def _plan(self, epoch: int, start: int, shard: ranks.Shard) -> EpochPlan:
        order, whole, keys = self._batches(epoch) if self._given is None else self._draw(shard)
        remainder = 0  # the samples of a filled last step that are not repeats
        must_fill = self._fills_last_step and self._even and not self._drop_last
        if must_fill and shard.shards > 1 and self._has_one_batch_size:
            step = (self._size or 1) * shard.shards
            remainder = len(order) % step
            order = np.resize(order, len(order) + -len(order) % step)
        whole = self._cut(order) if whole is None else whole
        bounds = self._bounds_from(start, order, whole, shard.shards)
        plan = EpochPlan(self._seed, epoch, order, bounds, shard, self._even)
        plan.keys, plan.remainder = keys, remainder
        return plan

    def _bounds_from(
        self, start: int, order: np.ndarray, whole: np.ndarray, shards: int
    ) -> np.ndarray:
        """The bounds of the batches from sample `start` on. `whole` has those of the epoch."""
        bounds = self._in_whole_steps(whole, shards)
        if len(at := np.flatnonzero(bounds[::shards] == start)):
            return bounds[at[0] * shards :]
        # The state is from another number of ranks, or another size of batch.
        if self._has_one_batch_size:
            return self._in_whole_steps(start + self._cut(order[start:]), shards)
        return self._in_whole_steps(np.append(start, whole[whole > start]), shards)

    def _in_whole_steps(self, bounds: np.ndarray, shards: int) -> np.ndarray:
        return ranks.steps(bounds, shards, self._drop_last) if self._even else bounds

    @property
    def follows_a_batch_sampler(self) -> bool:
        return self._given is not None and self._given.batched

    @property
    def _has_one_batch_size(self) -> bool:
        by_length = self._max_length is not None or self._order.name == "bucketed"
        return not (by_length or self.follows_a_batch_sampler)

    def _draw(self, shard: ranks.Shard) -> Drawn:
        assert self._given is not None
        drawn = self._given.draw((self._size or 1) * shard.shards, self._count)
        return ranks.gather(drawn)[0] if shard.agrees else drawn

    def _batches(self, epoch: int) -> Drawn:
        cycle, part = divmod(epoch, self._parts)
        random = orders.generator(self._seed, cycle)
        values = self._lengths if self._classes is None else self._classes
        order = self._order.arrange(np.empty(self._count) if values is None else values, random)
        if self._order.name != "bucketed":
            return Drawn(np.array_split(order, self._parts)[part])
        if self._drop_last and self._max_length is None:  # or the longest would never come
            spare = random.permutation(len(order))[: len(order) % (self._size or 1)]
            order = np.delete(order, spare)
        bounds = self._cut(order)
        picked = np.array_split(random.permutation(len(bounds) - 1), self._parts)[part]
        batches = [order[bounds[at] : bounds[at + 1]] for at in picked]
        return Drawn(np.concatenate([order[:0], *batches]), np.cumsum([0, *map(len, batches)]))

    def _cut(self, order: np.ndarray) -> np.ndarray:
        if self._drop_last and self._max_length is None:
            order = order[: len(order) - len(order) % (self._size or 1)]
        lengths = order if self._lengths is None else self._lengths[order]
        return orders.cut(lengths, self._size, self._max_length)


def integer(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)
