from dataclasses import dataclass

from torch import Tensor

from lit_sft.models.nn.answers import Answers
from lit_sft.objectives.base import Objective, ScoreTensors


@dataclass
class SFT(Objective):
    """Supervised fine-tuning: the cross-entropy of each answer token."""

    def compute_loss(self, answers: Answers) -> tuple[Tensor, ScoreTensors]:
        return answers.cross_entropy(), {}
