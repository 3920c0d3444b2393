"""The bases of the objectives that learn from preferences, with the scores that they all log.

Such an objective sees only the log-probability of each entire answer, so no logits are kept. Every
record has one loss, which is the mean over its pairs or over its answers.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.data.sample import Example
from lit_sft.errors import UserError
from lit_sft.metrics.names import PREFERENCE_SCORES
from lit_sft.models.nn.answers import Answers
from lit_sft.objectives.base import Objective, ScoreTensors, check_one_loss_each

_TIE = 1e-4  # rewards that are closer than this differ only by rounding


@dataclass(frozen=True)
class Likelihoods:
    """How likely some answers are. Each tensor has one value for each answer.

    Attributes:
        logprob: The sum of the log-probabilities of its tokens, with the token that ends it.
        length: The number of those tokens.
        step_values: What the objective's `prepare` has returned. Empty in an evaluation.
    """

    logprob: Tensor
    length: Tensor
    step_values: Mapping[str, float]
    _reference_logprob: Tensor | None

    @property
    def reference_logprob(self) -> Tensor:
        """`logprob` under the weights that the run has started from."""
        if self._reference_logprob is None:
            raise UserError("This objective reads the reference. Set its uses_reference to True.")
        return self._reference_logprob

    @property
    def log_ratio(self) -> Tensor:
        return self.logprob - self.reference_logprob

    @property
    def mean_logprob(self) -> Tensor:
        return self.logprob / self.length

    def __getitem__(self, rows: Tensor) -> "Likelihoods":
        reference = None if self._reference_logprob is None else self._reference_logprob[rows]
        logprob, length = self.logprob[rows], self.length[rows]
        return replace(self, logprob=logprob, length=length, _reference_logprob=reference)


class _Selection:
    """Some answers of each record, or some pairs of them, by their rows in `Likelihoods`."""

    def __init__(self, by_record: Sequence[Sequence[Any]], device: torch.device) -> None:
        records = [record for record, items in enumerate(by_record) for _ in items]
        self.rows = _tensor([item for items in by_record for item in items], torch.long, device)
        self._records = _tensor(records, torch.long, device)
        self._counts = _tensor(list(map(len, by_record)), torch.float64, device)

    def mean_by_record(self, values: Tensor) -> Tensor:
        """`values` are those of the items. A record that has none gets NaN."""
        sums = torch.zeros_like(self._counts).index_add(0, self._records, values.double())
        return sums / self._counts


class _Ranking:
    """Which of the examples' answers are chosen, which are rejected, and which form pairs."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        answers, chosen, rejected, pairs = [], [], [], []
        is_good: list[bool] = []
        for example in examples:
            rows = range(len(is_good), len(is_good) + len(example.sequences))
            answers.append(rows)
            chosen.append(rows[: example.has_chosen])
            rejected.append(rows[example.has_chosen :])
            is_good += [row in chosen[-1] for row in rows]
            # A single answer is compared with the row -1, which stands for a reward of 0.
            alone = (rows[0], -1) if example.has_chosen else (-1, rows[0])
            pairs.append(list(combinations(rows, 2)) or [alone])
        self.answers, self.chosen, self.rejected, self.pairs = (
            _Selection(each, device) for each in (answers, chosen, rejected, pairs)
        )
        self.better, self.worse = self.pairs.rows.view(-1, 2).unbind(1)
        self.is_good = _tensor(is_good, torch.bool, device)


class PreferenceObjective(Objective):
    """What the objectives on pairs and on ratings have in common."""

    uses_reference: ClassVar[bool] = True
    scores = PREFERENCE_SCORES
    # A higher rate widens the margin further, but makes the chosen answers less likely too.
    learning_rate_factor: ClassVar[float] = 1 / 100
    epochs: ClassVar[tuple[int, int]] = (1, 3)

    @abstractmethod
    def reward(self, answer: Likelihoods) -> Tensor:
        """How much the model favours each answer. The scores follow from this."""

    @abstractmethod
    def _record_losses(self, answers: Likelihoods, ranking: _Ranking) -> Tensor: ...

    @property
    def evaluation_scores(self) -> list[str]:
        return [*super().evaluation_scores, *self.scores]

    def count(self, records: int, answer_tokens: int) -> int:
        return records

    def compute_loss(self, answers: Answers) -> tuple[Tensor, ScoreTensors]:
        # In fp32, the sum over a long answer would lose the small difference from the reference.
        by_answer = answers.cross_entropy().double().split(answers.lengths)
        return self.evaluate(-torch.stack([own.sum() for own in by_answer]), answers.examples)

    def evaluate(
        self, logprobs: Tensor, examples: Sequence[Example]
    ) -> tuple[Tensor, ScoreTensors]:
        """Each record's loss and scores, given the log-probabilities of its answers in order."""
        answers = self._likelihoods(logprobs, examples)
        ranking = _Ranking(examples, logprobs.device)
        losses = self._record_losses(answers, ranking)
        with torch.no_grad():
            return losses, self._scores(answers, ranking)

    def _likelihoods(self, logprobs: Tensor, examples: Sequence[Example]) -> Likelihoods:
        lengths = [len(s.ids) - s.prompt_length for each in examples for s in each.sequences]
        stored = [value for each in examples for value in each.reference_logprobs or ()]
        return Likelihoods(
            logprobs[: len(lengths)],  # a dummy pack has a sequence, but no example
            _tensor(lengths, torch.float64, logprobs.device),
            examples[0].step_values if examples else {},
            _tensor(stored, torch.float64, logprobs.device) if self.uses_reference else None,
        )

    def _scores(self, answers: Likelihoods, ranking: _Ranking) -> ScoreTensors:
        rewards = F.pad(self.reward(answers), (0, 1))
        margins = rewards[ranking.better] - rewards[ranking.worse]
        is_right = torch.where(margins.abs() < _TIE, 0.5, (margins > 0).double())
        chosen, rejected = ranking.chosen, ranking.rejected
        return {
            "reward-accuracy": ranking.pairs.mean_by_record(100 * is_right),
            "reward-margin": ranking.pairs.mean_by_record(margins),
            "chosen-reward": chosen.mean_by_record(rewards[chosen.rows]),
            "rejected-reward": rejected.mean_by_record(rewards[rejected.rows]),
            "chosen-logprob": chosen.mean_by_record(answers.logprob[chosen.rows]),
        }


class PairwiseObjective(PreferenceObjective):
    """An objective on pairs. A subclass defines `reward` and `pair_loss`."""

    learns_from = "pairs"
    monitor: ClassVar[str | None] = "val/reward-accuracy"

    @abstractmethod
    def pair_loss(self, chosen: Likelihoods, rejected: Likelihoods) -> Tensor:
        """One loss for each pair."""

    def _record_losses(self, answers: Likelihoods, ranking: _Ranking) -> Tensor:
        losses = self.pair_loss(answers[ranking.better], answers[ranking.worse])
        check_one_loss_each(losses, len(ranking.better), "pair_loss", "pair")
        return ranking.pairs.mean_by_record(losses)


class RatingObjective(PreferenceObjective):
    """An objective on answers that are good or bad. A subclass defines `reward` and `rating_loss`.

    Of a pair or a ranking, the best answer is good and the others are bad.
    """

    learns_from = "ratings"
    # The accuracy of single answers falls when all rewards drift, even if their order is right.
    monitor: ClassVar[str | None] = "val/loss"

    @abstractmethod
    def rating_loss(self, answer: Likelihoods, is_good: Tensor) -> Tensor:
        """One loss for each answer."""

    def _record_losses(self, answers: Likelihoods, ranking: _Ranking) -> Tensor:
        losses = self.rating_loss(answers, ranking.is_good)
        check_one_loss_each(losses, len(ranking.is_good), "rating_loss", "answer")
        return ranking.answers.mean_by_record(losses)


def _tensor(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
