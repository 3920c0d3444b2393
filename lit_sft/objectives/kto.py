"""Ethayarajh et al., KTO: Model Alignment as Prospect Theoretic Optimization (2024)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_sft.data.sample import Example
from lit_sft.errors import at_least, positive
from lit_sft.objectives.base import Policy
from lit_sft.objectives.preference import Likelihoods, RatingObjective


@dataclass
class KTO(RatingObjective):
    """Kahneman-Tversky optimisation, on answers that are each rated as good or bad.

    Args:
        beta: A larger value keeps the model closer to the one that the run starts from.
        desirable_weight: The factor on the loss of a good answer. Raise it if good ones are rarer.
        undesirable_weight: The factor on the loss of a bad answer.
    """

    uses_mismatched = True

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        positive("model.objective", beta=self.beta)
        at_least(0, "model.objective", desirable_weight=self.desirable_weight)
        at_least(0, "model.objective", undesirable_weight=self.undesirable_weight)

    def prepare(self, examples: Sequence[Example], policy: Policy) -> dict[str, float]:
        """Estimate the KL divergence from the reference, on answers that belong to other prompts.

        The mean is over the global batch, so it does not depend on the micro-batches.
        """
        mismatched = [example.mismatched for example in examples if example.mismatched]
        log_ratios = policy.logprobs(mismatched) - policy.reference_logprobs(mismatched)
        return {"kl": max(0.0, policy.mean(log_ratios))}

    def reward(self, answer: Likelihoods) -> Tensor:
        return self.beta * answer.log_ratio

    def rating_loss(self, answer: Likelihoods, is_good: Tensor) -> Tensor:
        # An evaluation has no step, and a record's score must not depend on the other records.
        gain = self.reward(answer) - self.beta * answer.step_values.get("kl", 0.0)
        return torch.where(
            is_good,
            self.desirable_weight * (1 - torch.sigmoid(gain)),
            self.undesirable_weight * (1 - torch.sigmoid(-gain)),
        )
