"""Which records go into which step or batch."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch

from lit_sft.data import dropout_keys
from lit_sft.data.dealing import DataShard, Forest, PackLimit, deal_step
from lit_sft.data.packing import Pack, input_length, pack
from lit_sft.data.store import Samples

_STEPS_SURVEYED = 16


@dataclass
class Step:
    """One optimizer step: this rank's packs, and the counts over all ranks."""

    packs: list[Pack]
    records: int
    tokens: int  # as read from the records
    answer_tokens: int
    computed_tokens: int  # a prefix counts once for each pack that holds it
    attention_scores: int  # pairs of a query and a key, for one head of one layer

    def to(self, device: torch.device) -> "Step":
        """Lightning calls this. All packs are sent first, so that the step never waits for one."""
        return replace(self, packs=[pack.to(device) for pack in self.packs])


@dataclass
class EvalBatch:
    indices: list[int]  # empty where the pack is a filler
    references: list[str]
    pack: Pack

    def to(self, device: torch.device) -> "EvalBatch":
        return replace(self, pack=self.pack.to(device))


@lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, so old checkpoints resume rightly.
    return np.random.RandomState([seed, epoch]).permutation(size)


def step_records(size: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The records of a step. Nothing about devices or micro-batches enters here."""
    epoch, index = divmod(step, math.ceil(size / batch_size))
    return _order(size, seed, epoch)[index * batch_size : (index + 1) * batch_size]


@dataclass
class StepMaker:
    """Makes any step from its number alone."""

    samples: Samples
    global_batch_size: int
    seed: int
    key_scheme: dropout_keys.KeyScheme = "prefix"
    packed: bool = True  # False for a model that takes a padded row for each record

    def __post_init__(self) -> None:
        self._lengths = self.samples.column("length")
        self._prompt_lengths = self.samples.column("prompt_length")
        self._answer_tokens = self.samples.column("answer_tokens")

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.samples) / self.global_batch_size)

    @property
    def longest(self) -> int:
        return int(self._lengths.max())

    def survey(self) -> list[Forest]:
        """The first steps. Records are shuffled, so later ones are alike."""
        return [self.forest(number) for number in range(_STEPS_SURVEYED)]

    def forest(self, number: int) -> Forest:
        size = len(self.samples)
        records = step_records(size, self.global_batch_size, self.seed, number).tolist()
        sharing = self.packed and self.key_scheme == "prefix"
        return Forest.of(records, [self._inputs(record) for record in records], sharing)

    def step(self, number: int, limit: PackLimit, shard: DataShard) -> Step:
        forest = self.forest(number)
        by_rank = deal_step(forest, limit, shard)
        own = [[forest.records[place] for place in group] for group in by_rank[shard.rank]]
        groups = [group for groups in by_rank for group in groups]
        return Step(
            packs=_padded([self._pack(records, number) for records in own], shard),
            records=len(forest.records),
            tokens=int(self._lengths[forest.records].sum()),
            answer_tokens=int(self._answer_tokens[forest.records].sum()),
            computed_tokens=sum(map(forest.tokens, groups)),
            attention_scores=sum(map(forest.scores, groups)),
        )

    def _inputs(self, record: int) -> np.ndarray:
        length = input_length(self._lengths[record], self._prompt_lengths[record])
        return self.samples.ids(record)[:length]

    def _pack(self, records: list[int], number: int) -> Pack:
        keys = [self._dropout_keys(record, number) for record in records]
        return pack([self.samples[record] for record in records], keys)

    def _dropout_keys(self, record: int, number: int) -> np.ndarray:
        ids = self._inputs(record)
        if self.key_scheme == "record":
            return dropout_keys.by_record(len(ids), self.seed, number, record)
        return dropout_keys.by_prefix(ids, self.seed, number)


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
    limit: PackLimit
    shard: DataShard
    position: Callable[[], int]

    def __len__(self) -> int:
        return self.maker.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        """A thread makes the next step while the device works on this one."""
        thread = ThreadPoolExecutor(1, "lit_sft-packing")
        try:
            ahead: dict[int, Future[Step]] = {}
            for _ in range(len(self)):
                number = self.position()
                step = ahead[number].result() if number in ahead else self._step(number)
                ahead = {number + 1: thread.submit(self._step, number + 1)}
                yield step
        finally:
            # The garbage collector may run this on that very thread, which cannot wait for itself.
            thread.shutdown(wait=False, cancel_futures=True)

    def _step(self, number: int) -> Step:
        return self.maker.step(number, self.limit, self.shard)


class EvalBatches:
    """Each record once, beside others of its length, in batches of at most `budget` tokens.

    The batches are the same for any number of ranks. The longest come first, so that too little
    memory shows at once.
    """

    def __init__(self, samples: Samples, budget: int, new_tokens: int, shard: DataShard) -> None:
        self.samples, self.shard = samples, shard
        widths = np.maximum(samples.column("prompt_length") + new_tokens, samples.column("length"))
        self._order = np.argsort(-widths, kind="stable")
        self._starts = [0]
        while self._starts[-1] < len(samples):
            widest = int(widths[self._order[self._starts[-1]]])
            self._starts.append(self._starts[-1] + max(1, budget // widest))

    def __len__(self) -> int:
        return math.ceil((len(self._starts) - 1) / self.shard.ranks)

    def __iter__(self) -> Iterator[EvalBatch]:
        for number in range(self.shard.rank, len(self) * self.shard.ranks, self.shard.ranks):
            bounds = self._starts[number : number + 2]
            indices = self._order[slice(*bounds)].tolist() if len(bounds) == 2 else []
            references = [self.samples.record(index).output or "" for index in indices]
            yield EvalBatch(indices, references, pack([self.samples[index] for index in indices]))
