"""Dealing a step's sequences to ranks and packs: evenly, and with shared prefixes together."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lit_sft.data.batches.packing import common_prefix, tree_order

# A token that a sequence shares skips the linear layers, but attention still gathers its key and
# value. It counts as this part of a token, which also bounds the keys that one pack gathers.
SHARED_TOKEN_COST = 1 / 16

Group = list[int]  # places in a SortedSequences, ascending


@dataclass(frozen=True)
class DataShard:
    """This process's part in data parallelism, and what its strategy asks of the packs."""

    rank: int = 0
    ranks: int = 1
    min_packs: int = 1
    equal_packs: bool = False  # whether a step's packs are padded to one size
    token_multiple: int = 1  # a pack's size is padded to a multiple of this

    def packs(self, sequences: int, micro: int) -> int:
        """The micro-batches that each rank makes of a step, with at most `micro` sequences each."""
        return max(self.min_packs, math.ceil(sequences / (self.ranks * micro)))


@dataclass(frozen=True)
class PackLimit:
    """The most that a pack may hold. A sequence that is longer than `tokens` raises that limit."""

    records: int | None = None
    tokens: int | None = None
    sequences: int | None = None


@dataclass(frozen=True)
class SortedSequences:
    """A step's sequences in tree order, which is all that dealing needs to know of their tokens."""

    sequences: list[int]  # each one's index among those given
    lengths: list[int]
    shared: list[int]  # how many tokens each has in common with the one before it
    per_record: float = 1  # how many of them count as one record towards a PackLimit

    @classmethod
    def of(
        cls, ids: Sequence[np.ndarray], sharing: bool, per_record: float = 1, gather_cost: float = 0
    ) -> "SortedSequences":
        """Once any token is shared, attention gathers every key, at `gather_cost` tokens each. So
        nothing is shared unless that saves more."""
        order = tree_order(ids)
        shared = [common_prefix(ids[a], ids[b]) if sharing else 0 for a, b in pairwise(order)]
        if sum(shared) < gather_cost * sum(map(len, ids)):
            shared = [0] * len(shared)
        return cls(order, [len(ids[i]) for i in order], [0, *shared], per_record)

    @classmethod
    def unshared(cls, count: int, length: int) -> "SortedSequences":
        return cls(list(range(count)), [length] * count, [0] * count)

    @property
    def everything(self) -> Group:
        return list(range(len(self.sequences)))

    def _shared_within(self, group: Group) -> Iterator[tuple[int, int]]:
        """Each sequence's length, and how much of it an earlier one of the group has."""
        if group:
            yield self.lengths[group[0]], 0
        for before, place in pairwise(group):
            yield self.lengths[place], min(self.shared[before + 1 : place + 1])

    def tokens(self, group: Group) -> int:
        """How many tokens are computed if the group is one pack."""
        return sum(length - shared for length, shared in self._shared_within(group))

    def keys(self, group: Group) -> int:
        return sum(self.lengths[place] for place in group)

    def scores(self, group: Group) -> int:
        """How many pairs of a query and a key attention computes for the pack."""
        pairs = self._shared_within(group)
        return sum(math.comb(length + 1, 2) - math.comb(shared + 1, 2) for length, shared in pairs)

    def costs(self, group: Group) -> list[float]:
        """What each sequence adds to the work of the pack, in tokens."""
        pairs = self._shared_within(group)
        return [length - (1 - SHARED_TOKEN_COST) * shared for length, shared in pairs]

    def cost(self, group: Group) -> float:
        return sum(self.costs(group))


def balance_step(
    forest: SortedSequences, limit: PackLimit, shard: DataShard, only: Group | None = None
) -> list[list[Group]]:
    """Each rank's packs, of all sequences or `only` some. All ranks get as many packs, since
    sharded ones must call the model in step."""
    places = forest.everything if only is None else only
    most = math.ceil(limit.records * forest.per_record) if limit.records else len(forest.sequences)
    most = min(most, limit.sequences or most)
    count = shard.packs(len(places), most)
    by_rank = deal(forest, places, shard.ranks, count * most)
    longest = max((forest.lengths[place] for place in places), default=0)
    room = max(limit.tokens, longest) if limit.tokens else math.inf
    count = max(count, math.ceil(max(map(forest.cost, by_rank)) / room))
    while True:
        dealt = [deal(forest, group, count, most) for group in by_rank]
        if all(forest.cost(group) <= room for groups in dealt for group in groups):
            return dealt
        count += 1 + count // 16  # hundreds of packs are not searched one count at a time


def deal(forest: SortedSequences, group: Group, bins: int, most: int) -> list[Group]:
    """Split a group into bins of at most `most` sequences, so that the fullest is done soonest."""

    def work(groups: Iterable[Group]) -> tuple[float, float]:
        costs = [forest.cost(group) for group in groups]
        return max(costs), sum(costs)

    if bins == 1 or not group:
        return [group] * bins
    return min(
        _longest_first(forest, group, bins, most),
        _neighbours_together(forest, group, bins, most),
        key=work,
    )


def _longest_first(forest: SortedSequences, group: Group, bins: int, most: int) -> list[Group]:
    """Each sequence goes to the lightest bin. That is the more even way, if little is shared."""
    common = min(forest.shared[group[0] + 1 : group[-1] + 1], default=0)
    dealt: list[Group] = [[] for _ in range(bins)]
    loads = [(0.0, index) for index in range(bins)]
    for place in sorted(group, key=lambda place: -forest.lengths[place]):
        load, index = heapq.heappop(loads)
        dealt[index].append(place)
        if len(dealt[index]) < most:
            cost = forest.lengths[place] - (1 - SHARED_TOKEN_COST) * common
            heapq.heappush(loads, (load + cost, index))
    return [sorted(places) for places in dealt]


def _neighbours_together(
    forest: SortedSequences, group: Group, bins: int, most: int
) -> list[Group]:
    """Cuts the tree order into runs, so a shared prefix is repeated only where a cut falls."""
    costs = forest.costs(group)

    def cut(room: int) -> list[Group]:
        runs: list[Group] = []
        load = math.inf
        for place, cost in zip(group, costs, strict=True):
            load += cost
            if load > room or len(runs[-1]) == most:
                runs.append([])
                load = forest.lengths[place]
            runs[-1].append(place)
        return runs

    rooms = range(forest.keys(group) + 1)
    least_room = bisect_left(rooms, True, key=lambda room: len(cut(room)) <= bins)
    runs = cut(least_room)
    return runs + [[] for _ in range(bins - len(runs))]
