"""Scoring predictions: all records together, a subset such as one source, or a single record."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torchmetrics import Metric, MetricCollection
from torchmetrics.text import BLEUScore, SacreBLEUScore

from lit_sft.console import warn_once
from lit_sft.errors import UserError, first_line, require
from lit_sft.metrics.classification import Classification, Confusion
from lit_sft.metrics.collection import is_built_in
from lit_sft.metrics.names import RESERVED
from lit_sft.metrics.text import MeanOverRecords

Scores = dict[str, float]
Pair = tuple[str, str]  # a prediction and its reference

DECIMALS = 4


def mean_scores(by_record: Iterable[Mapping[str, float]]) -> Scores:
    """Each score's mean over the records that have it."""
    values = defaultdict(list)
    for scores in by_record:
        for name, value in scores.items():
            values[name].append(value)
    return {name: math.fsum(own) / len(own) for name, own in values.items()}


class Scorer:
    """Scores `pairs`, which are keyed by record index, in this process alone.

    `total` has the scores of all pairs, and `of` gives those of a subset. `taken` has the names
    of the scores that the caller will add, which no metric may give too.
    """

    def __init__(
        self, metrics: MetricCollection, pairs: Mapping[int, Pair], taken: Collection[str] = ()
    ) -> None:
        self._metrics: dict[str, Metric] = dict(metrics.items())
        self.pairs = pairs
        # Built-in metrics score each record once, however many subsets it is in.
        self._by_record = {
            name: {index: metric.of_record(*pair) for index, pair in pairs.items()}
            for name, metric in metrics.items()
            if isinstance(metric, MeanOverRecords) and is_built_in(metric)
        }
        self.total: Scores = {}
        self.higher_is_better: dict[str, bool] = {}  # only where the metric declares it
        for name, metric in metrics.items():
            scores = self._of_metric(name, pairs)
            clashes = sorted(scores.keys() & {*self.total, *RESERVED, *taken})
            require(
                not clashes,
                f"The metric {name} gives {', '.join(clashes)}, a name that is taken by another "
                "score. Rename the metric's score.",
            )
            self.total |= scores
            if metric.higher_is_better is not None:
                self.higher_is_better |= dict.fromkeys(scores, metric.higher_is_better)

    def of(self, indices: Collection[int]) -> Scores:
        """A user's metric is left out if it fails, as a correlation does on a single record."""
        scores: Scores = {}
        for name in self._metrics:
            try:
                scores |= self._of_metric(name, indices)
            except UserError:
                warn_once(f"{name} fails on some single records or sources, and is left out there.")
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    def classification_report(self) -> dict[str, Any] | None:
        """None unless classification is among the metrics."""
        is_asked = any(isinstance(metric, Classification) for metric in self._metrics.values())
        return Confusion(self.pairs.values()).report() if is_asked else None

    def _of_metric(self, name: str, indices: Collection[int]) -> Scores:
        metric = self._metrics[name]
        if name in self._by_record:
            means = 100 * np.mean([self._by_record[name][index] for index in indices], axis=0)
            scores = dict(zip(cast(MeanOverRecords, metric).names, means.tolist(), strict=True))
        else:
            scores = _compute(name, metric, [self.pairs[index] for index in indices])
        return {name: round(value, DECIMALS) for name, value in scores.items()}


@torch.inference_mode(False)  # or the metric's state would be unusable outside that mode
def _compute(name: str, metric: Metric, pairs: list[Pair]) -> Scores:
    metric.distributed_available_fn = _never  # so that it does not wait for other processes
    metric.cpu()  # it works on text, and on a GPU every record would cause a sync
    metric.reset()
    references: list[Any] = [reference for _, reference in pairs]
    if type(metric).update in (BLEUScore.update, SacreBLEUScore.update):
        references = [[text] for text in references]  # or each character would be a reference
    try:
        metric.update([prediction for prediction, _ in pairs], references)
        result = metric.compute()
    except Exception as error:
        raise UserError(
            f"The metric {name} has failed with {type(error).__name__}: {first_line(error)}\n"
            "Its update(predictions, references) must take two lists of any strings."
        ) from error
    values = result if isinstance(result, Mapping) else {name: result}
    require(
        all(map(_is_number, values.values())),
        f"The metric {name} must give one number, or a dictionary of them. Change its compute().",
    )
    return {str(key): float(value) for key, value in values.items()}


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float | np.number)


def _never() -> bool:
    return False
