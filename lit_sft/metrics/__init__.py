"""The scores of generated text, as torchmetrics classes."""

from lit_sft.metrics.scoring import NAMES, default_metrics, score
from lit_sft.metrics.text import CharacterRouge, ReferenceScores

__all__ = ["NAMES", "CharacterRouge", "ReferenceScores", "default_metrics", "score"]
