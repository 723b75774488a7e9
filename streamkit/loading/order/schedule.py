"""Which samples make up which batch of which epoch, on which rank."""

import copy
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from streamkit.loading.order import orders, ranks, state
from streamkit.loading.order.given import GivenOrder, as_positions
from streamkit.loading.order.requests import (
    Drawn,
    FollowingRequests,
    PassRequests,
    Reseeding,
    SettledRequests,
    Shuffle,
    seed_of,
)
from streamkit.records.foreign import MapDataset


class Schedule:
    """The batches of each pass, which follow from a `Shuffle` alone, or from a `given` sampler.

    `epoch` counts passes for the user. It leaves out a look at one batch, and goes on counting when
    a new seed begins again at turn 0. `adjust_shard` is asked about the schedule and its shard, in
    case a framework divides the batches itself.
    """

    def __init__(
        self,
        dataset: MapDataset,
        order: str,
        *,
        seed: int | Reseeding,
        batch_size: int | None,
        max_length: float | None,
        drop_last: bool,
        lengths: orders.GivenLengths,
        partition_epoch: int,
        shard: bool,
        even_batches: bool,
        adjust_shard: Callable[[object, ranks.Shard], ranks.Shard],
    ) -> None:
        self._order = orders.Order.parse(order)
        if max_length is not None and not (
            isinstance(max_length, int | float | np.number) and max_length > 0
        ):
            raise ValueError(f"max_length must be a positive number, not {max_length!r}.")
        self._measures = self._order.needs_lengths or max_length is not None
        if lengths is not None and not self._measures:
            raise ValueError(f"lengths= has no effect on order={order!r} without max_length=.")
        self._reseeding = seed if isinstance(seed, Reseeding) else None
        first_seed = seed.first_seed if isinstance(seed, Reseeding) else integer("seed", seed, 0)
        size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self._batcher = orders.Batcher(size, max_length, drop_last)
        self._parts = integer("partition_epoch", partition_epoch, 1)
        self._may_divide = shard
        self._divides_any_order = False
        self._even = even_batches
        self._dataset = dataset
        self._adjust_shard = adjust_shard
        self._given_lengths = list(lengths) if isinstance(lengths, Iterator) else lengths
        self.given: GivenOrder | None = None
        self.latest: PassRequests | None = None
        self._resumed: PassRequests | None = None  # `latest`, if it went on from a loaded state
        # Where the next pass begins, and what has decided that.
        self._shuffle = Shuffle(first_seed % 2**64, 0)
        self.epoch = self._start = 0
        self._is_loaded = self._is_set = self._is_reseeded = False
        self._agreed = False
        self._survey()

    # What is batched, and how

    def _survey(self) -> None:
        self._count = len(self._dataset)
        lengths = orders.lengths_of(self._dataset, self._given_lengths) if self._measures else None
        if self._order.name == "bucketed" and lengths is not None:
            lengths = orders.bucket_ceilings(lengths)
        self._classes = orders.classes_of(self._dataset) if self._order.name == "balanced" else None
        self._change_batches(lengths=lengths)

    def _look_for_changes(self) -> None:
        """Survey again if need be: people add samples and change labels between epochs."""
        depends_on_samples = self._measures or self._order.name == "balanced"
        if depends_on_samples or len(self._dataset) != self._count:
            self._survey()

    def _change_batches(self, **changes: Any) -> None:
        self._batcher = dataclasses.replace(self._batcher, **changes)
        self._counted: tuple[object, int] = None, 0
        vars(self).pop("_identity", None)

    def resize(self, batch_size: int, drop_last: bool) -> None:
        """Cut later passes into other batches."""
        self._change_batches(size=integer("batch_size", batch_size, 1), drop_last=drop_last)

    def divide_any_order(self) -> None:
        """Divide even a user's sampler, and fill up the last round, as Accelerate would."""
        self._divides_any_order = True
        self._change_batches()

    def fix_seed(self, seed: int) -> None:
        """Shuffle by `seed` from now on, unless the user gave a seed, a sampler or a state."""
        is_free = self._reseeding is not None and self.given is None and not self._is_loaded
        if is_free and self._order.is_random:
            self._reseeding, self._shuffle = None, self._shuffle._replace(seed=seed % 2**64)

    def allow_uneven_rounds(self) -> None:
        self._even = False
        self._change_batches()

    def with_each_sample_once(self) -> "Schedule":
        other = copy.copy(self)
        vars(other).update(
            latest=None, _batcher=dataclasses.replace(self._batcher, drop_last=False)
        )
        other.allow_uneven_rounds()
        return other

    @property
    def order_name(self) -> str:
        return self._order.name

    @property
    def keeps_step(self) -> bool:
        """Whether other ranks count on our giving every batch."""
        return self._may_divide and self._even and ranks.current_shard().shards > 1

    def current_shard(self) -> ranks.Shard:
        divides = self.given is None or (self._divides_any_order and not self.given.is_sharded)
        shard = ranks.current_shard() if self._may_divide and divides else ranks.Shard()
        return self._adjust_shard(self, shard)

    # Counting

    def __len__(self) -> int:
        """The batches in the whole of the epoch under way, or else of the next."""
        return self.count_batches(self.current_shard())

    def count_batches(self, shard: ranks.Shard) -> int:
        if self.given is not None:
            return self._count_given(self.given, shard)
        shuffle, _, _ = self._where()
        by_length = self._batcher.max_length is not None
        if by_length and self._order.name != "bucketed" and not self._agreed:
            self._agree(shard)  # the count depends on the seed
            shuffle, _, _ = self._where()
        if self._counted[0] != (shuffle, shard):
            self._counted = (shuffle, shard), self._whole_epoch(shuffle, shard).count
        return self._counted[1]

    def count_samples(self) -> int:
        """This rank's samples in the whole epoch. For a user's order, what torch would say."""
        if self.given is not None:  # reading it to count them would use up an epoch
            return self._count if self.given.batched else len(self.given)
        requests = self._whole_epoch(self._where()[0], self.current_shard())
        return sum(span.stop - span.start for span in map(requests.span, range(requests.count)))

    def _count_given(self, given: GivenOrder, shard: ranks.Shard) -> int:
        if self._batcher.max_length is not None:
            raise TypeError("With sampler= and max_length=, the number of batches is not known.")
        batches = len(given) if given.batched else self._batcher.count(len(given))
        rounds, spare = divmod(batches, shard.shards)
        if self._even:
            return rounds + (spare > 0 and not self._batcher.drop_last)
        return rounds + (shard.rank < spare)

    # From pass to pass

    def set_epoch(self, epoch: int) -> None:
        """Move to `epoch`. A place that was loaded in it stays, since frameworks set it again."""
        self._move_to(integer("epoch", epoch, 0))
        if self.given is not None and not self._is_loaded:
            self.given.set_epoch(self.epoch)

    def _move_to(self, epoch: int) -> None:
        if not (self._is_loaded and epoch == self.epoch):
            self.epoch, self._start = epoch, 0
            self._shuffle = self._shuffle._replace(turn=epoch)
            self._is_loaded, self._is_set = False, True
        self.latest = None

    def follow(self, generator: torch.Generator | None) -> None:
        """Before a pass, take a new seed if the user has seeded `generator` since the last."""
        if self._reseeding is None:
            return
        if self._is_loaded and self._start:  # the pass that was saved has had its draw
            self._reseeding.accept(generator)
            return
        decided = self._reseeding.before_pass(generator, self._shuffle)
        if self._is_loaded and not self._is_reseeded:  # the saved run did not seed its passes
            return
        if self._shuffle.turn % self._parts:  # a cycle that is under way must come to its end
            return
        self._is_reseeded = decided is not None
        if decided is not None:
            self._shuffle = decided._replace(turn=self.epoch) if self._is_set else decided

    def begin(self) -> PassRequests:
        """Start the next epoch, or the rest of the one that was loaded."""
        self._look_for_changes()
        self._forget_a_look()
        shard = self.current_shard()
        self._agree(shard)
        if self.given is None:
            requests: PassRequests = self._deal(self._arrange(self._shuffle), self._shuffle, shard)
        else:
            requests = self._begin_given(self.given, shard)
        self._resumed = requests if self._is_loaded else None
        self.latest = requests
        self._shuffle = self._shuffle._replace(turn=self._shuffle.turn + 1)
        self.epoch, self._start = self.epoch + 1, 0
        self._is_loaded = self._is_set = False
        return requests

    def _forget_a_look(self) -> None:
        """A pass that was left after one batch is no epoch, and does not use up a loaded place."""
        latest = self.latest
        if latest is None or latest.delivered > 1 or latest.is_over:
            return
        self.epoch = latest.epoch
        if latest is self._resumed and latest.start:
            self._shuffle, self._start = latest.shuffle, latest.start
            if self.given is not None:
                self.given.load(self.given.save(within_a_pass=True), self._epoch_for(self.given))

    def _agree(self, shard: ranks.Shard) -> None:
        """Take rank 0's seed and place. A fixed order needs no talk, so it can never hang."""
        if shard.agrees and self._order.is_random:
            found = ranks.gather((self._identity, self._shuffle, self.epoch, self._start))
            if any(other[0] != self._identity for other in found):
                raise ValueError(
                    "The ranks have different datasets or orders. Give all the same, or pass "
                    "shard=False if each has its own part already."
                )
            _, self._shuffle, self.epoch, self._start = found[0]
            self._agreed = True

    # Resuming

    def save(self, within: PassRequests | None = None) -> state.State:
        """The place of the next batch, or that `within` one pass, which may be its very end."""
        shuffle, epoch, position = self._where() if within is None else _place_in(within)
        turn = None if shuffle.turn == epoch else shuffle.turn
        mark = state.Bookmark(shuffle.seed, epoch, position, turn, self._is_reseeded)
        if self.given is not None:
            mark = mark._replace(
                rank=self._lone_rank(), sampler=self.given.save(self._is_under_way)
            )
        return state.write(self._identity, mark)

    def load(self, saved: Mapping[str, object]) -> None:
        self._look_for_changes()
        mark = state.read(self._identity, saved)
        if mark.rank is not None and self._lone_rank() not in (None, mark.rank):
            # With that rank's seed and generators, this one's sampler would give the same samples.
            only_the_epoch = state.SamplerState(mark.sampler.epoch)
            mark = mark._replace(seed=self._shuffle.seed, sampler=only_the_epoch)
        self._shuffle = Shuffle(mark.seed, mark.epoch if mark.turn is None else mark.turn)
        self.epoch, self._start = mark.epoch, mark.position
        self._is_loaded, self._is_set, self._is_reseeded = True, False, mark.reseeded
        self.latest = None
        if self.given is not None:
            self.given.load(mark.sampler, self._epoch_for(self.given))

    def _lone_rank(self) -> int | None:
        """This rank, if there are others and it reads its sampler without a word to them."""
        world = ranks.current_shard()
        return world.rank if world.shards > 1 and not self.current_shard().agrees else None

    @property
    def _is_under_way(self) -> bool:
        return self.latest is not None and not self.latest.is_over

    def _where(self) -> tuple[Shuffle, int, int]:
        """The shuffle, epoch and position of the next batch."""
        if self.latest is not None and self._is_under_way:
            return _place_in(self.latest)
        self._look_for_changes()
        return self._shuffle, self.epoch, self._start

    @cached_property
    def _identity(self) -> state.Identity:
        batcher = self._batcher
        # Only buckets make the order of samples depend on the size of a batch.
        sizes = (batcher.size, batcher.max_length) if self._order.name == "bucketed" else ()
        order = "sampler" if self.given is not None else str(self._order)
        lengths = batcher.lengths if self._order.needs_lengths else None
        return state.identify(self._dataset, order, self._parts, sizes, lengths)

    # A user's sampler

    def _epoch_for(self, given: GivenOrder) -> int:
        """The sampler's next epoch. Among ranks it leaves out a look, which only one may take."""
        return self.epoch if given.has_peers else self._shuffle.turn

    def _begin_given(self, given: GivenOrder, shard: ranks.Shard) -> PassRequests:
        if (theirs := given.moved_epoch()) is not None:
            self._move_to(theirs)
        given.advance_to(self._epoch_for(given))
        draws_as_in_torch = self._reseeding is not None and self._shuffle.turn == 0
        torch_seed = None if draws_as_in_torch else int(seed_of(self._shuffle)[0])
        items = given.begin(torch_seed, whole=shard.shards > 1)
        if not isinstance(items, list):
            return self._follow_given(given, items)
        drawn = _as_drawn(items, given.batched)
        return self._deal(ranks.gather(drawn)[0] if shard.agrees else drawn, self._shuffle, shard)

    def _follow_given(self, given: GivenOrder, items: Iterator[Any]) -> FollowingRequests:
        is_counted = given.has_an_end and self._batcher.max_length is None
        stated = self._count_given(given, ranks.Shard()) if is_counted else None
        if given.batched:
            batches: Iterator[list[Any]] = map(list, items)
            start = passed = 0
            while start < self._start and (batch := next(batches, None)) is not None:
                start, passed = start + len(batch), passed + 1
            stated = stated and stated - passed
        else:
            start = self._start
            batches = self._batcher.batches(itertools.islice(items, start, None))
            stated = stated and self._batcher.count(len(given) - start)
        return FollowingRequests(self._shuffle, self.epoch, start, batches, stated)

    # An order that is known whole

    def _whole_epoch(self, shuffle: Shuffle, shard: ranks.Shard) -> SettledRequests:
        return self._deal(self._arrange(shuffle), shuffle, shard, from_the_top=True)

    def _arrange(self, shuffle: Shuffle) -> Drawn:
        cycle, part = divmod(shuffle.turn, self._parts)
        random = orders.generator(shuffle.seed, cycle)
        values = self._batcher.lengths if self._classes is None else self._classes
        order = self._order.arrange(np.empty(self._count) if values is None else values, random)
        if self._order.name != "bucketed":
            return Drawn(np.array_split(order, self._parts)[part])
        if self._batcher.drops_short_batch:  # or the longest would never come
            spare = random.permutation(len(order))[: len(order) % (self._batcher.size or 1)]
            order = np.delete(order, spare)
        bounds = self._batcher.cut(order)
        picked = np.array_split(random.permutation(len(bounds) - 1), self._parts)[part]
        batches = [order[bounds[at] : bounds[at + 1]] for at in picked]
        return Drawn(np.concatenate([order[:0], *batches]), np.cumsum([0, *map(len, batches)]))

    def _deal(
        self, drawn: Drawn, shuffle: Shuffle, shard: ranks.Shard, from_the_top: bool = False
    ) -> SettledRequests:
        """This rank's part of an order, from where the next pass is to begin."""
        has_one_size = drawn.bounds is None and self._batcher.max_length is None
        must_fill = self._divides_any_order and self._even and not self._batcher.drop_last
        remainder = 0
        if must_fill and shard.shards > 1 and has_one_size:
            in_a_round = (self._batcher.size or 1) * shard.shards
            remainder = len(drawn.indices) % in_a_round
            drawn = _filled_up(drawn, in_a_round)
        whole = self._batcher.cut(drawn.indices) if drawn.bounds is None else drawn.bounds
        start = 0 if from_the_top else self._start
        bounds = self._in_whole_rounds(whole, shard.shards)
        if len(rounds := np.flatnonzero(bounds[:: shard.shards] == start)):
            first = int(rounds[0]) * shard.shards
        else:  # the state is from another number of ranks, or another size of batch
            later = np.append(start, whole[whole > start])
            if has_one_size:
                later = start + self._batcher.cut(drawn.indices[start:])
            bounds, first = self._in_whole_rounds(later, shard.shards), 0
        drawn = drawn._replace(bounds=bounds)
        requests = SettledRequests(shuffle, self.epoch, drawn, first, shard, self._even)
        requests.remainder = remainder
        return requests

    def _in_whole_rounds(self, bounds: np.ndarray, shards: int) -> np.ndarray:
        if not self._even:
            return bounds
        return ranks.in_whole_rounds(bounds, shards, self._batcher.drop_last)


def _place_in(requests: PassRequests) -> tuple[Shuffle, int, int]:
    return requests.shuffle, requests.epoch, requests.position


def _as_drawn(items: list[Any], batched: bool) -> Drawn:
    """All that a user's sampler gave."""
    bounds = None
    if batched:
        batches = [list(batch) for batch in items]
        bounds = np.cumsum([0, *map(len, batches)])
        items = [key for batch in batches for key in batch]
    if (indices := as_positions(items)) is None:
        return Drawn(np.arange(len(items)), bounds, items, is_numbered=False)
    are_plain = set(map(type, items)) <= {int}
    return Drawn(indices, bounds, None if are_plain else items)


def _filled_up(drawn: Drawn, multiple: int) -> Drawn:
    """An order made longer with its first samples."""
    count = len(drawn.indices) + -len(drawn.indices) % multiple
    keys = drawn.keys and list(itertools.islice(itertools.cycle(drawn.keys), count))
    return drawn._replace(indices=np.resize(drawn.indices, count), keys=keys)


def integer(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)
