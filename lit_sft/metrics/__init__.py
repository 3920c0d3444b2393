"""The scores of generated text, as torchmetrics classes."""

from lit_sft.metrics.text import CharacterRouge, ReferenceScores

__all__ = ["CharacterRouge", "ReferenceScores"]
