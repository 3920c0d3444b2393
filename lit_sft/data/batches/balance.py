"""Balancing a step's sequences over ranks and packs: equal work, with shared prefixes together."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lit_sft.data.batches.packing import Pack, common_prefix, tree_order

# A shared token skips the linear layers, but attention still gathers its key and value. So it
# counts as this fraction of a token, which also bounds the keys that one pack gathers.
SHARED_TOKEN_COST = 1 / 16

Group = list[int]  # positions in a SortedSequences, ascending


@dataclass(frozen=True)
class DataShard:
    """This process's data-parallel rank, and what its strategy requires of the packs."""

    rank: int = 0
    ranks: int = 1
    min_packs: int = 1
    equal_packs: bool = False  # whether a step's packs are padded to one size
    token_multiple: int = 1  # a pack's size is padded to a multiple of this
    context_rank: int = 0  # its place among the ranks that split each pack's tokens
    context_ranks: int = 1

    def packs(self, sequences: int, max_sequences: int) -> int:
        """How many packs each rank needs for a step, with at most `max_sequences` in each."""
        return max(self.min_packs, math.ceil(sequences / (self.ranks * max_sequences)))

    def pad_and_split(self, packs: list[Pack]) -> list[Pack]:
        """Pad a step's packs as the strategy requires, and take this rank's tokens of each."""
        sizes = [pack.tokens for pack in packs]
        if self.equal_packs:
            sizes = [max(sizes)] * len(packs)
        sizes = [math.ceil(size / self.token_multiple) * self.token_multiple for size in sizes]
        padded = (pack.padded(size) for pack, size in zip(packs, sizes, strict=True))
        return [pack.part(self.context_rank, self.context_ranks) for pack in padded]


@dataclass(frozen=True)
class PackLimit:
    """The most that a pack may hold. A single sequence longer than `tokens` raises that limit."""

    records: int | None = None
    tokens: int | None = None
    sequences: int | None = None
    group_tokens: int | None = None  # one record's sampled answers may exceed `tokens` up to this


@dataclass(frozen=True)
class SortedSequences:
    """A step's sequences in `tree_order`, reduced to the lengths that balancing needs.

    Sequences that must share a pack, such as the two of a pair, count as one *bundle* of them.
    """

    sequences: list[int]  # the index of each sequence in the unsorted input
    lengths: list[int]
    shared: list[int]  # how many leading tokens each sequence shares with the previous one
    per_record: float = 1  # how many sequences count as one record towards a PackLimit
    # For bundles: how the keys and the attention scores of each differ from those of one sequence
    extra_keys: list[int] | None = None
    extra_scores: list[int] | None = None

    @classmethod
    def of(
        cls, ids: Sequence[np.ndarray], sharing: bool, per_record: float = 1, gather_cost: float = 0
    ) -> "SortedSequences":
        """Sort token sequences. If any token is shared, attention must gather every key, at a cost
        of `gather_cost` tokens each. So nothing is shared unless sharing saves more than that."""
        order = tree_order(ids)
        shared = [common_prefix(ids[a], ids[b]) if sharing else 0 for a, b in pairwise(order)]
        if sum(shared) < gather_cost * sum(map(len, ids)):
            shared = [0] * len(shared)
        return cls(order, [len(ids[i]) for i in order], [0, *shared], per_record)

    @classmethod
    def of_bundles(
        cls, bundles: Sequence[Sequence[np.ndarray]], sharing: bool, gather_cost: float = 0
    ) -> "SortedSequences":
        """Sort bundles by their *stem*, the tokens that all their sequences begin with. Without
        `sharing`, a bundle's sequences are padded to the longest."""
        stems = [b[0][: min(common_prefix(b[0], ids) for ids in b)] for b in bundles]
        # A bundle that shares its stem makes attention gather all keys anyway.
        has_branches = any(len(bundle) > 1 for bundle in bundles)
        by_stem = cls.of(stems, sharing, gather_cost=0 if has_branches else gather_cost)
        lengths, extra_keys, extra_scores = [], [], []
        for index in by_stem.sequences:
            own, stem = [len(ids) for ids in bundles[index]], len(stems[index])
            if not sharing:
                own, stem = [max(own)] * len(own), 0
            lengths.append(length := stem + sum(each - stem for each in own))
            extra_keys.append(sum(own) - length)
            scores = _scores(stem) + sum(_scores(each) - _scores(stem) for each in own)
            extra_scores.append(scores - _scores(length))
        return replace(by_stem, lengths=lengths, extra_keys=extra_keys, extra_scores=extra_scores)

    @classmethod
    def unshared(cls, count: int, length: int) -> "SortedSequences":
        return cls(list(range(count)), [length] * count, [0] * count)

    @property
    def shares_tokens(self) -> bool:
        return any(self.shared) or any(self.extra_keys or ())

    @property
    def everything(self) -> Group:
        return list(range(len(self.sequences)))

    def _shared_within(self, group: Group) -> Iterator[tuple[int, int]]:
        """Each sequence's length, and how many tokens it shares with the group's previous one."""
        if group:
            yield self.lengths[group[0]], 0
        for before, position in pairwise(group):
            yield self.lengths[position], min(self.shared[before + 1 : position + 1])

    def tokens(self, group: Group) -> int:
        """How many tokens are computed if the group is one pack."""
        return sum(length - shared for length, shared in self._shared_within(group))

    def keys(self, group: Group) -> int:
        """How many keys attention reads if the group is one pack."""
        return _sum_at(self.lengths, group) + _sum_at(self.extra_keys, group)

    def scores(self, group: Group) -> int:
        """How many pairs of a query and a key attention computes for the pack."""
        pairs = self._shared_within(group)
        own = sum(_scores(length) - _scores(shared) for length, shared in pairs)
        return own + _sum_at(self.extra_scores, group)

    def costs(self, group: Group) -> list[float]:
        """What each sequence adds to the work of the pack, in tokens."""
        pairs = self._shared_within(group)
        return [length - (1 - SHARED_TOKEN_COST) * shared for length, shared in pairs]

    def cost(self, group: Group) -> float:
        return sum(self.costs(group))


def _scores(length: int) -> int:
    """How many pairs of a query and a key causal attention computes for one sequence."""
    return math.comb(length + 1, 2)


def _sum_at(values: list[int] | None, group: Group) -> int:
    return sum(values[position] for position in group) if values else 0


def balance_step(
    step: SortedSequences, limit: PackLimit, shard: DataShard, only: Group | None = None
) -> list[list[Group]]:
    """The packs of each rank, made of all the sequences or `only` some. All ranks get the same
    number of packs, since under sharding they must call the model together."""
    positions = step.everything if only is None else only
    max_size = math.ceil(limit.records * step.per_record) if limit.records else len(step.sequences)
    max_size = min(max_size, limit.sequences or max_size)
    count = shard.packs(len(positions), max_size)
    by_rank = _balance(step, positions, shard.ranks, count * max_size)
    longest = max((step.lengths[position] for position in positions), default=0)
    max_cost = max(limit.tokens, longest) if limit.tokens else math.inf
    count = max(count, math.ceil(max(map(step.cost, by_rank)) / max_cost))
    while True:
        balanced = [_balance(step, group, count, max_size) for group in by_rank]
        if all(step.cost(group) <= max_cost for groups in balanced for group in groups):
            return balanced
        count += 1 + count // 16  # larger strides keep the search short for hundreds of packs


def _balance(step: SortedSequences, group: Group, bins: int, max_size: int) -> list[Group]:
    """Split a group into bins of at most `max_size` sequences, minimising the largest cost."""

    def work(groups: Iterable[Group]) -> tuple[float, float]:
        costs = [step.cost(group) for group in groups]
        return max(costs), sum(costs)

    if bins == 1 or not group:
        return [group] * bins
    return min(
        _longest_first(step, group, bins, max_size),
        _neighbours_together(step, group, bins, max_size),
        key=work,
    )


def _longest_first(step: SortedSequences, group: Group, bins: int, max_size: int) -> list[Group]:
    """Put each sequence in the lightest bin. This is the more even way if little is shared."""
    common = min(step.shared[group[0] + 1 : group[-1] + 1], default=0)
    balanced: list[Group] = [[] for _ in range(bins)]
    loads = [(0.0, index) for index in range(bins)]
    for position in sorted(group, key=lambda position: -step.lengths[position]):
        load, index = heapq.heappop(loads)
        balanced[index].append(position)
        if len(balanced[index]) < max_size:
            cost = step.lengths[position] - (1 - SHARED_TOKEN_COST) * common
            heapq.heappush(loads, (load + cost, index))
    return [sorted(positions) for positions in balanced]


def _neighbours_together(
    step: SortedSequences, group: Group, bins: int, max_size: int
) -> list[Group]:
    """Cut the sorted order into runs, so that a shared prefix is repeated only at the cuts."""
    costs = step.costs(group)

    def cut(max_cost: int) -> list[Group]:
        runs: list[Group] = []
        load = math.inf
        for position, cost in zip(group, costs, strict=True):
            load += cost
            if load > max_cost or len(runs[-1]) == max_size:
                runs.append([])
                load = step.lengths[position]
            runs[-1].append(position)
        return runs

    candidates = range(step.keys(group) + 1)
    least_cost = bisect_left(candidates, True, key=lambda max_cost: len(cut(max_cost)) <= bins)
    runs = cut(least_cost)
    return runs + [[] for _ in range(bins - len(runs))]
