"""Rafailov et al., Direct Preference Optimization (2023), and IPO from Azar et al. (2023)."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

from lit_sft.errors import at_least, one_of, positive
from lit_sft.objectives.preference import Likelihoods, PairwiseObjective

LossName = Literal["sigmoid", "ipo"]


@dataclass
class DPO(PairwiseObjective):
    """Direct preference optimisation, on pairs.

    Args:
        beta: A larger value keeps the model closer to the one that the run starts from.
        loss: sigmoid is DPO's own. ipo aims at a fixed margin for each token, as in TRL.
        sft_weight: Adds the chosen answer's cross-entropy, as a mean over its tokens.
    """

    beta: float = 0.1
    loss: LossName = "sigmoid"
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        positive("model.objective", beta=self.beta)
        one_of(get_args(LossName), "model.objective", loss=self.loss)
        at_least(0, "model.objective", sft_weight=self.sft_weight)

    def reward(self, answer: Likelihoods) -> Tensor:
        return self.beta * answer.log_ratio

    def pair_loss(self, chosen: Likelihoods, rejected: Likelihoods) -> Tensor:
        if self.loss == "ipo":
            margin = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
            loss = (margin - 1 / (2 * self.beta)) ** 2
        else:
            loss = -F.logsigmoid(self.reward(chosen) - self.reward(rejected))
        return loss - self.sft_weight * chosen.mean_logprob
