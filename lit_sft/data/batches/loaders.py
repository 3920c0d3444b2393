"""The batches that Lightning's loops iterate over: steps for training, and batches to evaluate."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lit_sft.data.batches.balance import DataShard, Group, PackLimit, SortedSequences, balance_step
from lit_sft.data.batches.examples import Examples
from lit_sft.data.batches.order import Order
from lit_sft.data.batches.packing import Pack, for_sharing, long_ones, pack
from lit_sft.data.sample import Example, Sample
from lit_sft.data.tokenize.cache import Samples

_STEPS_SURVEYED = 16

_SequenceId = tuple[int, int]  # a record's index, and the sequence's index within that record


@dataclass
class Step:
    """One optimizer step: this rank's packs, and the counts over all ranks."""

    packs: list[Pack]
    records: int
    tokens: int  # as read from the records
    answer_tokens: int
    computed_tokens: int  # a prefix counts once for each pack that holds it
    attention_scores: int  # pairs of a query and a key, for one head of one layer
    # Packs this rank's sequences again, under another limit.
    repack: Callable[[PackLimit], list[Pack]]
    number: int = 0  # how many steps come before it

    @property
    def examples(self) -> list[Example]:
        """This rank's examples, if the objective needs any. Repacking keeps these objects."""
        return [example for pack in self.packs for example in pack.examples]

    def to(self, device: torch.device) -> "Step":
        """Lightning calls this. All packs are sent up front, so the step never waits for a copy."""
        return replace(self, packs=[pack.to(device) for pack in self.packs])


@dataclass
class StepMaker:
    """Makes any step from its number alone."""

    samples: Samples
    order: Order
    packed: bool = True  # False for a model that takes a row for each sequence
    gather_cost: float = 0  # what gathering one key costs, in tokens
    examples: Examples | None = None  # for preference data, whose records each stay in one pack
    short_length: int | None = None  # see `long_ones`

    def __post_init__(self) -> None:
        self._tokens = self.samples.column("tokens")
        self._answer_tokens = self.samples.column("answer_tokens")
        self._sequences = self.samples.column("sequences")

    @property
    def longest(self) -> int:
        """The most tokens that have to be in one pack."""
        longest = self.samples.column("longest")
        if self.examples is not None:
            longest = self._example_tokens() if self.packed else longest * self._sequences
        return int(longest.max())

    def _example_tokens(self) -> np.ndarray:
        return self.samples.column("prompt_length") + self._answer_tokens

    @property
    def group_tokens(self) -> int:
        """The most tokens that should be in one pack if memory allows, but need not be."""
        return 0

    @property
    def mean_answer_tokens(self) -> float:
        """The mean for one sequence, or for one record if its sequences stay together."""
        count = len(self._sequences) if self.examples is not None else self._sequences.sum()
        return float(self._answer_tokens.sum() / count)

    def answer_share(self, prefix: int) -> float:
        """The largest share of answer tokens in any record, not counting a shared `prefix`."""
        unshared = self._tokens - prefix * self._sequences
        if self.examples is not None:
            unshared = self._example_tokens() - prefix
        return min(1.0, float((self._answer_tokens / np.maximum(1, unshared)).max()))

    def survey(self) -> list[SortedSequences]:
        """The first steps, as a sample. Records are shuffled, so later steps are similar."""
        return [self._sorted(self.order.records(number)) for number in range(_STEPS_SURVEYED)]

    def _sorted(self, records: np.ndarray) -> SortedSequences:
        by_record = [self.samples.inputs(record) for record in records]
        by_record = [for_sharing(own, self._long_ones(own)) for own in by_record]
        if self.examples is not None:
            return SortedSequences.of_bundles(by_record, self.packed, self.gather_cost)
        inputs = [ids for own in by_record for ids in own]
        # Without packing, each of a dialogue's sequences takes the memory of an entire record.
        per_record = len(inputs) / len(records) if self.packed else 1
        return SortedSequences.of(inputs, self.packed, per_record, self.gather_cost)

    def _long_ones(self, inputs: Sequence[Sized]) -> list[bool]:
        return long_ones(map(len, inputs), self.short_length)

    def step(self, number: int, limit: PackLimit, shard: DataShard) -> Step:
        records = self.order.records(number)
        sequences = self._sorted(records)
        by_rank = balance_step(sequences, limit, shard)
        local = sorted(position for group in by_rank[shard.rank] for position in group)
        if self.examples is None:
            ids = [(int(r), position) for r in records for position in range(self._sequences[r])]
            make_packs = partial(self._packs, number, sequences, ids)
        else:
            examples = {at: self.examples[records[sequences.sequences[at]]] for at in local}
            make_packs = partial(self._packs_of_examples, number, sequences, examples)
        groups = [group for groups in by_rank for group in groups]
        return Step(
            packs=shard.pad_and_split(make_packs(by_rank[shard.rank])),
            records=len(records),
            tokens=int(self._tokens[records].sum()),
            answer_tokens=int(self._answer_tokens[records].sum()),
            computed_tokens=sum(map(sequences.tokens, groups)),
            attention_scores=sum(map(sequences.scores, groups)),
            repack=lambda limit: make_packs(balance_step(sequences, limit, DataShard(), local)[0]),
            number=number,
        )

    def _packs(
        self, number: int, sequences: SortedSequences, ids: list[_SequenceId], groups: list[Group]
    ) -> list[Pack]:
        packs = []
        for group in groups:
            samples = [self.samples.sequence(*ids[sequences.sequences[at]]) for at in group]
            packs.append(self._pack(number, samples, sequences.shares_tokens))
        return packs

    def _packs_of_examples(
        self,
        number: int,
        bundles: SortedSequences,
        examples: dict[int, Example],
        groups: list[Group],
    ) -> list[Pack]:
        """`examples` are by their position in `bundles`."""
        return [self._pack_examples(number, [examples[at] for at in g], bundles) for g in groups]

    def _pack_examples(self, number: int, own: list[Example], bundles: SortedSequences) -> Pack:
        samples = [sample for example in own for sample in example.sequences]
        return replace(self._pack(number, samples, bundles.shares_tokens), examples=own)

    def _pack(self, number: int, samples: list[Sample], shares: bool) -> Pack:
        inputs = [np.array(sample.inputs) for sample in samples]
        keys = [dropout_keys(ids, self.order.seed, number) for ids in inputs]
        return pack(samples, keys, shares=shares, is_long=self._long_ones(inputs))


@dataclass
class TrainSteps:
    """One epoch of steps. It starts at step `position()`, so resuming needs no other state."""

    maker: StepMaker
    limit: Callable[[], PackLimit]  # a function, since the limit is lowered if memory runs out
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
                future = ahead.get((number, limit))
                step = future.result() if future else self.maker.step(number, limit, self.shard)
                future = thread.submit(self.maker.step, number + 1, limit, self.shard)
                ahead = {(number + 1, limit): future}
                yield step
        finally:
            # The garbage collector may run this on that very thread, which cannot wait for itself.
            thread.shutdown(wait=False, cancel_futures=True)


def dropout_keys(ids: np.ndarray, seed: int, step: int) -> np.ndarray:
    """The random key of each token for LoRA's dropout: a hash of the tokens up to it.

    So sequences that begin alike have the same keys, and packing and sharding cannot affect
    dropout.
    """
    salt = _mix(np.array([seed << 32 | step], dtype=np.uint64))
    positions = np.arange(len(ids), dtype=np.uint64)
    tokens = _mix((positions << np.uint64(32) | ids.astype(np.uint64)) + salt)
    return (_mix(tokens.cumsum()) >> np.uint64(32)).astype(np.uint32).view(np.int32)


def _mix(x: np.ndarray) -> np.ndarray:
    """A round of SplitMix64, after which each bit depends on all bits of the input."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@dataclass
class EvalBatch:
    indices: Tensor  # of its records, on the CPU; Lightning infers the batch size from this
    number: int  # from 0 in each epoch
    references: dict[int, str]  # by the record's index
    prompts: dict[int, Sample]  # the last sequence of each record that is not raw text
    # The other sequences, which only add to the loss, and the record that each belongs to
    other_groups: list[list[Sample]]  # each group becomes one pack
    other_indices: list[list[int]]

    def to(self, device: torch.device) -> "EvalBatch":
        """Lightning calls this. The engine packs the sequences, and moves the packs."""
        return self


class EvalBatches:
    """Each record once, `size` to a batch, in packs of at most `pack_tokens` tokens.

    The longest records come first, so that a lack of memory shows at once and neighbours have
    similar lengths. Records go to the ranks in turn, so that all get about the same work.
    """

    def __init__(self, samples: Samples, size: int, pack_tokens: int, shard: DataShard) -> None:
        self.samples, self.pack_tokens, self.shard = samples, pack_tokens, shard
        self._stride = size * shard.ranks  # the records in one batch, over all ranks
        self._sequences, self._longest = samples.column("sequences"), samples.column("longest")
        self._is_prompted = ~samples.column("is_text")
        lengths = np.where(self._is_prompted, samples.column("prompt_length"), self._longest)
        self._order = np.argsort(-lengths, kind="stable")

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self._stride)

    def records_in(self, batches: float) -> int:
        """How many records the first `batches` batches hold, over all ranks."""
        return int(min(len(self.samples), batches * self._stride))

    def indices_in(self, batches: float) -> np.ndarray:
        return self._order[: self.records_in(batches)]

    def without_prompts(self) -> "EvalBatches":
        """The same records in the same batches, with every sequence among `other_groups`."""
        batches = copy.copy(self)
        batches._is_prompted = np.zeros_like(self._is_prompted)
        return batches

    def __iter__(self) -> Iterator[EvalBatch]:
        samples, ranks = self.samples, self.shard.ranks
        for number in range(len(self)):
            records = self._order[number * self._stride : (number + 1) * self._stride].tolist()
            by_rank = [records[rank::ranks] for rank in range(ranks)]
            indices = by_rank[self.shard.rank]
            others = self._other_sequences(indices)
            # Under sharding all ranks must call the model equally often, so some get empty packs.
            max_packs = max(len(self._other_sequences(rank_indices)) for rank_indices in by_rank)
            others += [[]] * (max_packs - len(others))
            yield EvalBatch(
                torch.tensor(indices, dtype=torch.long),
                number,
                {index: samples.reference(index) for index in indices},
                {i: samples.sequence(i, -1) for i in indices if self._is_prompted[i]},
                [[samples.sequence(*pair) for pair in group] for group in others],
                [[index for index, _ in group] for group in others],
            )

    def _other_sequences(self, indices: list[int]) -> list[list[_SequenceId]]:
        """The sequences that are not generated from, in groups that each become one pack."""
        counts = {i: self._sequences[i] - int(self._is_prompted[i]) for i in indices}
        pairs = [(index, position) for index in indices for position in range(counts[index])]
        size = max(1, self.pack_tokens // self._longest[indices].max(initial=1))
        return [pairs[start : start + size] for start in range(0, len(pairs), size)]
