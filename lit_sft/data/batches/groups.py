"""Steps whose sequences are not known in advance, because the model may write their answers.

A *group* is the examples that one record gives in one step, such as eight sampled answers. A group
stays in one pack if memory allows, so that its prompt is computed once. The loss is the same if the
group is split.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lit_sft.data.batches.balance import DataShard, PackLimit, SortedSequences, balance_step
from lit_sft.data.batches.loaders import Step, StepMaker
from lit_sft.data.batches.packing import Pack, for_sharing
from lit_sft.data.sample import Example

Bundle = list[Example]  # all of a group, or the part of it that fits into a pack


@dataclass(frozen=True)
class Sampling:
    """What the model writes for a step."""

    share: float = 0.0  # the share of records whose answers the model writes; others keep theirs
    answers: int = 1  # for each such record
    max_tokens: int = 0  # in one answer
    context: int = 0  # the most tokens of a prompt with its answer


@dataclass
class GroupStepMaker(StepMaker):
    """`step` gives a step with no packs, and `fill` completes it once its groups exist.

    For planning memory, every sampled answer is taken to be as long as it may get.
    """

    sampling: Sampling = field(default_factory=Sampling)

    def __post_init__(self) -> None:
        super().__post_init__()
        samples, sampling = self.samples, self.sampling
        self._prompts = samples.column("prompt_length")
        self._can_sample = ~samples.column("is_text") & (sampling.share > 0)
        room = np.minimum(sampling.max_tokens, sampling.context - self._prompts)
        self._written = np.where(self._can_sample, room, 0)  # tokens in one answer, at most
        may_keep_answer = ~self._can_sample | (sampling.share < 1)
        self._longest = np.maximum(
            may_keep_answer * samples.column("longest"), self._prompts + self._written
        )
        written = sampling.answers * self._written
        self._tokens = np.maximum(may_keep_answer * self._tokens, self._prompts + written)
        self._answer_tokens = np.maximum(may_keep_answer * self._answer_tokens, written)

    @property
    def longest(self) -> int:
        return int(self._longest.max())

    @property
    def group_tokens(self) -> int:
        return int(self._tokens.max()) if self.sampling.answers > 1 else 0

    @property
    def mean_answer_tokens(self) -> float:
        return float(self._answer_tokens.mean())

    def _sorted(self, records: np.ndarray) -> SortedSequences:
        prompts = [self.samples.inputs(record)[-1][: self._prompts[record]] for record in records]
        by_prompt = SortedSequences.of(prompts, self.packed)
        ordered = records[by_prompt.sequences]
        repeats = (self.sampling.answers - 1) * self._can_sample[ordered] * self._prompts[ordered]
        lengths = self._tokens[ordered].tolist()
        return replace(by_prompt, lengths=lengths, extra_keys=repeats.tolist())

    def step(self, number: int, limit: PackLimit, shard: DataShard) -> Step:
        return Step(
            packs=[],
            records=len(self.order.records(number)),
            tokens=0,
            answer_tokens=0,
            computed_tokens=0,
            attention_scores=0,
            repack=lambda _: [],
            number=number,
        )

    def is_sampled(self, step: int, record: int) -> bool:
        """Whether the model writes this record's answers in that step."""
        draw = np.random.RandomState([self.order.seed, step, record, 3]).random_sample()
        return bool(self._can_sample[record]) and draw < self.sampling.share

    def fill(
        self, step: Step, groups: Sequence[list[Example]], limit: PackLimit, shard: DataShard
    ) -> Step:
        """The step with this rank's packs. Every rank passes the groups of the entire step."""
        bundles, lengths, by_rank = self._balance(groups, limit, shard)
        own = [bundles[at] for positions in by_rank[shard.rank] for at in positions]

        def packs(
            bundles: list[Bundle], lengths: SortedSequences, parts: list[list[int]]
        ) -> list[Pack]:
            examples = ([each for at in positions for each in bundles[at]] for positions in parts)
            return [self._pack_examples(step.number, each, lengths) for each in examples]

        def repack(limit: PackLimit) -> list[Pack]:
            bundles, lengths, (parts,) = self._balance(own, limit, DataShard())
            return packs(bundles, lengths, parts)

        sequences = [each.sequences[0] for group in groups for each in group]
        parts = [positions for own_parts in by_rank for positions in own_parts]
        return replace(
            step,
            packs=shard.pad_and_split(packs(bundles, lengths, by_rank[shard.rank])),
            tokens=sum(len(sequence.ids) for sequence in sequences),
            answer_tokens=sum(sequence.answer_tokens for sequence in sequences),
            computed_tokens=sum(map(lengths.tokens, parts)),
            attention_scores=sum(map(lengths.scores, parts)),
            repack=repack,
        )

    def _balance(
        self, groups: Sequence[list[Example]], limit: PackLimit, shard: DataShard
    ) -> tuple[list[Bundle], SortedSequences, list[list[list[int]]]]:
        """The sorted bundles, their lengths, and their positions by rank and by pack."""
        bundles = [bundle for group in groups for bundle in self._split(group, limit)]
        if not bundles:  # every rank must still call the model, and does so on FILLER
            nothing: list[list[int]] = [[]] * shard.min_packs
            return [], SortedSequences([], [], []), [nothing] * shard.ranks
        inputs = ([np.array(each.sequences[0].inputs) for each in bundle] for bundle in bundles)
        ids = [for_sharing(own, self._long_ones(own)) for own in inputs]
        lengths = SortedSequences.of_bundles(ids, self.packed, self.gather_cost)
        return (
            [bundles[at] for at in lengths.sequences],
            lengths,
            balance_step(lengths, limit, shard),
        )

    def _split(self, group: list[Example], limit: PackLimit) -> Iterator[Bundle]:
        """Split a group into bundles that each have one prompt and fit into a pack."""
        max_tokens = limit.group_tokens or limit.tokens or math.inf
        bundle: Bundle = []
        tokens = 0
        for example in group:
            (sequence,) = example.sequences
            own = len(sequence.inputs)
            is_shared = bundle and bundle[0].sequences[0].prompt == sequence.prompt
            added = own - sequence.prompt_length if is_shared else own
            if bundle and (tokens + added > max_tokens or limit.sequences == 1 or not is_shared):
                yield bundle
                bundle, tokens, added = [], 0, own
            bundle.append(example)
            tokens += added
        if bundle:
            yield bundle
