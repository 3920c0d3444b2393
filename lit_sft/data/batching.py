"""Which records go into which step or batch."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lit_sft.data import dropout_keys
from lit_sft.data.dealing import Forest, PackLimit, Share, deal_step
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


@dataclass
class EvalBatch:
    indices: list[int]  # empty where the pack is a filler
    pack: Pack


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

    def step(self, number: int, limit: PackLimit, share: Share) -> Step:
        forest = self.forest(number)
        by_rank = deal_step(forest, limit, share)
        own = [[forest.records[place] for place in group] for group in by_rank[share.rank]]
        groups = [group for groups in by_rank for group in groups]
        return Step(
            packs=[self._pack(records, number) for records in own],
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


@dataclass
class TrainSteps:
    """An epoch of steps. It reads on from `position()`, so resuming needs no other state."""

    maker: StepMaker
    limit: PackLimit
    share: Share
    position: Callable[[], int]

    def __len__(self) -> int:
        return self.maker.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        """A thread makes the next step while the device works on this one."""
        with ThreadPoolExecutor(1, "lit_sft-packing") as thread:
            ahead: dict[int, Future[Step]] = {}
            for _ in range(len(self)):
                number = self.position()
                step = ahead[number].result() if number in ahead else self._step(number)
                ahead = {number + 1: thread.submit(self._step, number + 1)}
                yield step

    def _step(self, number: int) -> Step:
        return self.maker.step(number, self.limit, self.share)


class EvalBatches:
    """Each record once, beside others of its length, in batches of at most `budget` tokens.

    The batches are the same for any number of ranks. The longest come first, so that too little
    memory shows at once.
    """

    def __init__(self, samples: Samples, budget: int, new_tokens: int, share: Share) -> None:
        self.samples, self.share = samples, share
        widths = np.maximum(samples.column("prompt_length") + new_tokens, samples.column("length"))
        self._order = np.argsort(-widths, kind="stable")
        self._starts = [0]
        while (start := self._starts[-1]) < len(samples):
            self._starts.append(start + max(1, budget // int(widths[self._order[start]])))

    def __len__(self) -> int:
        return math.ceil((len(self._starts) - 1) / self.share.ranks)

    def __iter__(self) -> Iterator[EvalBatch]:
        for number in range(self.share.rank, len(self) * self.share.ranks, self.share.ranks):
            bounds = self._starts[number : number + 2]
            indices = self._order[slice(*bounds)].tolist() if len(bounds) == 2 else []
            yield EvalBatch(indices, pack([self.samples[index] for index in indices]))
