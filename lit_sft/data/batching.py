"""The packs of each training step."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from lit_sft.data import dropout_keys
from lit_sft.data.dealing import DataShard, Forest, Group, PackLimit, deal_step
from lit_sft.data.order import Order
from lit_sft.data.packing import Pack, pack
from lit_sft.data.store import Samples

_STEPS_SURVEYED = 16

SequenceId = tuple[int, int]  # a record, and the sequence's place among that record's


@dataclass
class Step:
    """One optimizer step: this rank's packs, and the counts over all ranks."""

    packs: list[Pack]
    records: int
    tokens: int  # as read from the records
    answer_tokens: int
    computed_tokens: int  # a prefix counts once for each pack that holds it
    attention_scores: int  # pairs of a query and a key, for one head of one layer
    repack: Callable[[PackLimit], list[Pack]]  # this rank's sequences, under another limit

    def to(self, device: torch.device) -> "Step":
        """Lightning calls this. All packs are sent first, so that the step never waits for one."""
        return replace(self, packs=[pack.to(device) for pack in self.packs])


@dataclass
class StepMaker:
    """Makes any step from its number alone."""

    samples: Samples
    order: Order
    packed: bool = True  # False for a model that takes a row for each sequence
    gather_cost: float = 0  # of one key, in tokens

    def __post_init__(self) -> None:
        self._tokens = self.samples.column("tokens")
        self._answer_tokens = self.samples.column("answer_tokens")
        self._sequences = self.samples.column("sequences")

    @property
    def longest(self) -> int:
        return int(self.samples.column("longest").max())

    def answer_share(self, prefix: int) -> float:
        """The most that answers make up of a record's tokens, beyond a `prefix` that it shares."""
        own = np.maximum(1, self._tokens - prefix * self._sequences)
        return min(1.0, float((self._answer_tokens / own).max()))

    def survey(self) -> list[Forest]:
        """The first steps. Records are shuffled, so later ones are alike."""
        return [self._forest(self.order.records(number)) for number in range(_STEPS_SURVEYED)]

    def _forest(self, records: np.ndarray) -> Forest:
        inputs = [ids for record in records for ids in self.samples.inputs(record)]
        # Unless they share tokens, each of a dialogue's sequences takes the memory of a record.
        per_record = len(inputs) / len(records) if self.packed else 1
        return Forest.of(inputs, self.packed, per_record, self.gather_cost)

    def step(self, number: int, limit: PackLimit, shard: DataShard) -> Step:
        records = self.order.records(number)
        forest = self._forest(records)
        by_rank = deal_step(forest, limit, shard)
        ids = [(int(r), place) for r in records for place in range(self._sequences[r])]
        make_packs = partial(self._packs, number, forest, ids)
        own = sorted(place for group in by_rank[shard.rank] for place in group)
        groups = [group for groups in by_rank for group in groups]
        return Step(
            packs=_padded(make_packs(by_rank[shard.rank]), shard),
            records=len(records),
            tokens=int(self._tokens[records].sum()),
            answer_tokens=int(self._answer_tokens[records].sum()),
            computed_tokens=sum(map(forest.tokens, groups)),
            attention_scores=sum(map(forest.scores, groups)),
            repack=lambda limit: make_packs(deal_step(forest, limit, DataShard(), own)[0]),
        )

    def _packs(
        self, number: int, forest: Forest, ids: list[SequenceId], groups: list[Group]
    ) -> list[Pack]:
        packs = []
        for group in groups:
            sequences = [ids[forest.sequences[place]] for place in group]
            samples = [self.samples.sequence(record, place) for record, place in sequences]
            seed = self.order.seed
            keys = [dropout_keys.by_prefix(np.array(s.inputs), seed, number) for s in samples]
            packs.append(pack(samples, keys, shares=any(forest.shared)))
        return packs


def _padded(packs: list[Pack], shard: DataShard) -> list[Pack]:
    sizes = [len(pack.ids) for pack in packs]
    if shard.equal_packs:
        sizes = [max(sizes)] * len(packs)
    sizes = [math.ceil(size / shard.token_multiple) * shard.token_multiple for size in sizes]
    return [pack.padded(size) for pack, size in zip(packs, sizes, strict=True)]


@dataclass
class TrainSteps:
    """An epoch of steps. It reads on from `position()`, so resuming needs no other state."""

    maker: StepMaker
    limit: Callable[[], PackLimit]  # which is lowered if memory runs out
    shard: DataShard
    position: Callable[[], int]

    def __len__(self) -> int:
        return self.maker.order.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        """A thread makes the next step while the device works on this one."""
        thread = ThreadPoolExecutor(1, "lit_sft-packing")
        try:
            ahead: dict[tuple[int, PackLimit], Future[Step]] = {}
            for _ in range(len(self)):
                number, limit = self.position(), self.limit()
                made = ahead.get((number, limit))
                step = made.result() if made else self.maker.step(number, limit, self.shard)
                made = thread.submit(self.maker.step, number + 1, limit, self.shard)
                ahead = {(number + 1, limit): made}
                yield step
        finally:
            # The garbage collector may run this on that very thread, which cannot wait for itself.
            thread.shutdown(wait=False, cancel_futures=True)
