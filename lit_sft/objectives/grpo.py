"""Shao et al., DeepSeekMath (2024), with the mean over all tokens of Yu et al., DAPO (2025).

Each step learns once from answers that the present weights have written. So the ratio of the new
policy to the old one is 1, and nothing has to be clipped.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_sft.errors import at_least
from lit_sft.metrics.names import REWARD
from lit_sft.metrics.rewards import Reward
from lit_sft.models.nn.answers import Answers
from lit_sft.objectives.base import Objective, Rollout, ScoreTensors

_LEAST_DEVIATION = 1e-4  # added to a group's standard deviation, as in TRL


@dataclass
class GRPO(Objective):
    """Group relative policy optimisation: the model learns from the better of its own answers.

    Args:
        reward: A score such as rouge-l or exact-match, a function of (prediction, record) as
            MODULE.FUNCTION, or a list of these, each of which may be {name: ..., weight: ...}.
        samples: How many answers the model writes for each prompt.
        temperature: The temperature at which the model samples those answers.
    """

    learns_from = "prompts"
    on_policy = 1.0
    goal = REWARD
    monitor = f"val/{REWARD}"
    learning_rate_factor = 1 / 10
    epochs = (1, 3)

    reward: Any = None
    samples: int = 8
    temperature: float = 1.0

    def __post_init__(self) -> None:
        at_least(2, "model.objective", samples=self.samples)
        at_least(1e-3, "model.objective", temperature=self.temperature)
        self._reward = Reward(self.reward)
        self.reward = self._stored_reward = self._reward.as_config()

    @property
    def rewards(self) -> Reward:
        if self.reward != self._stored_reward:  # a program has assigned another
            self.__post_init__()
        return self._reward

    def judge(self, group: Sequence[Rollout]) -> list[Rollout]:
        """An answer's weight is its *advantage*: how far its reward is above the group's mean."""
        worst = min(group, key=lambda answer: answer.scores[REWARD])
        # An answer that was cut off gets the group's lowest reward. Otherwise the model could learn
        # to ramble, if the start of an answer earns the reward.
        group = [replace(a, scores=worst.scores) if a.is_cut_off else a for a in group]
        rewards = [answer.scores[REWARD] for answer in group]
        if math.isclose(min(rewards), max(rewards), abs_tol=1e-12):
            return [replace(answer, weight=0.0) for answer in group]
        mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards) + _LEAST_DEVIATION
        return [replace(a, weight=(a.scores[REWARD] - mean) / deviation) for a in group]

    def compute_loss(self, answers: Answers) -> tuple[Tensor, ScoreTensors]:
        logprobs = -answers.cross_entropy(self.temperature)
        lengths = zip(answers.examples, answers.lengths, strict=False)  # a filler has no example
        advantages = torch.tensor([each.weight for each, n in lengths for _ in range(n)])
        ratio = torch.exp(logprobs - logprobs.detach())
        return -ratio * advantages.to(logprobs.device, non_blocking=True), {}
