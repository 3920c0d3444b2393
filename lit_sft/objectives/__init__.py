"""What a run minimises: the classes for `model.objective`, and the bases for a user's own.

An objective knows nothing of strategies, and they know nothing of it.
"""

from lit_sft.objectives.base import Objective, Policy, Rollout
from lit_sft.objectives.distill import Distill
from lit_sft.objectives.dpo import DPO
from lit_sft.objectives.grpo import GRPO
from lit_sft.objectives.kto import KTO
from lit_sft.objectives.orpo import ORPO
from lit_sft.objectives.preference import Likelihoods, PairwiseObjective, RatingObjective
from lit_sft.objectives.sft import SFT
from lit_sft.objectives.simpo import SimPO

__all__ = [
    "DPO",
    "GRPO",
    "KTO",
    "ORPO",
    "SFT",
    "Distill",
    "Likelihoods",
    "Objective",
    "PairwiseObjective",
    "Policy",
    "RatingObjective",
    "Rollout",
    "SimPO",
]
