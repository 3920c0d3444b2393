"""Scoring predictions with a collection of metrics."""

from collections.abc import Sequence

import torch
from torchmetrics import MetricCollection

from lit_sft.metrics.text import CharacterRouge, CorpusBleu, ReferenceScores

NAMES = (*ReferenceScores.names, *CharacterRouge.names, "sacrebleu")  # of the default scores


def default_metrics() -> MetricCollection:
    metrics = [ReferenceScores(), CharacterRouge(), CorpusBleu()]
    return MetricCollection(metrics, compute_groups=False)


@torch.inference_mode(False)  # or a metric's state could not be used outside that mode again
def score(
    metrics: MetricCollection, predictions: Sequence[str], references: Sequence[str]
) -> dict[str, float]:
    """The scores of just these pairs. No other process takes part."""
    for metric in metrics.values():
        metric.distributed_available_fn = _never
    metrics.cpu()  # they work on text, and a GPU would be waited for at every record
    metrics.reset()
    metrics.update(predictions, references)
    return {name: round(float(value), 4) for name, value in metrics.compute().items()}


def _never() -> bool:
    return False
