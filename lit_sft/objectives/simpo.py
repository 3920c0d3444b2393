"""Meng et al., SimPO: Simple Preference Optimization with a Reference-Free Reward (2024)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from lit_sft.errors import at_least, positive
from lit_sft.objectives.preference import Likelihoods, PairwiseObjective


@dataclass
class SimPO(PairwiseObjective):
    """Simple preference optimisation, on pairs and with no reference model.

    Args:
        beta: The reward is this times the mean log-probability of an answer's tokens.
        gamma: The margin by which the chosen answer's reward should exceed the rejected one's.
    """

    uses_reference = False

    beta: float = 2.0
    gamma: float = 1.0

    def __post_init__(self) -> None:
        positive("model.objective", beta=self.beta)
        at_least(0, "model.objective", gamma=self.gamma)

    def reward(self, answer: Likelihoods) -> Tensor:
        return self.beta * answer.mean_logprob

    def pair_loss(self, chosen: Likelihoods, rejected: Likelihoods) -> Tensor:
        return -F.logsigmoid(self.reward(chosen) - self.reward(rejected) - self.gamma)
