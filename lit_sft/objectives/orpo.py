"""Hong et al., ORPO: Monolithic Preference Optimization without Reference Model (2024)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.errors import at_least
from lit_sft.objectives.preference import Likelihoods, PairwiseObjective

_LARGEST_LOGPROB = -1e-7  # an answer that is certain would have infinite odds


@dataclass
class ORPO(PairwiseObjective):
    """Odds ratio preference optimisation: SFT on the chosen answers and preference in one run.

    Args:
        beta: The weight of the odds ratio beside the cross-entropy. The paper calls it lambda.
    """

    uses_reference = False
    monitor = "val/loss"  # the accuracy would not show how well the chosen answers are learned
    learning_rate_factor = 1 / 3
    epochs = (2, 4)

    beta: float = 0.1

    def __post_init__(self) -> None:
        at_least(0, "model.objective", beta=self.beta)

    def reward(self, answer: Likelihoods) -> Tensor:
        return self.beta * answer.mean_logprob

    def pair_loss(self, chosen: Likelihoods, rejected: Likelihoods) -> Tensor:
        log_odds_ratio = _log_odds(chosen) - _log_odds(rejected)
        return -chosen.mean_logprob - self.beta * F.logsigmoid(log_odds_ratio)


def _log_odds(answer: Likelihoods) -> Tensor:
    """log(p / (1 - p)), where p is the geometric mean of the tokens' probabilities."""
    logprob = answer.mean_logprob.clamp(max=_LARGEST_LOGPROB)
    return logprob - torch.log(-torch.expm1(logprob))
