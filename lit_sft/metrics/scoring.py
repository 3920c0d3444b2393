"""Scoring predictions with a collection of metrics: all of them, some, or one."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric, MetricCollection
from torchmetrics.text import BLEUScore, SacreBLEUScore

from lit_sft.console import warn_once
from lit_sft.errors import UserError, first_line, require
from lit_sft.metrics.collection import is_ours, names_of
from lit_sft.metrics.text import MeanOverRecords

Scores = dict[str, float]
Pair = tuple[str, str]  # a prediction and its reference

DECIMALS = 4
# What results hold beside the metrics' scores
CUT_OFF = "cut_off"  # answers that the model did not end itself
ALSO_IN_TRAIN = "also_in_train"  # records whose input is among the training records
COUNTS_AND_TIMES = (
    *("samples", "tokens", CUT_OFF, ALSO_IN_TRAIN),
    *("runtime", "samples_per_second", "steps_per_second"),
)
LOSSES = ("loss", "perplexity")


def is_loss(name: str) -> bool:
    """Less is better for such a score, unless its metric says otherwise."""
    return any(word in name for word in LOSSES)


class Scoring:
    """`pairs` go by their records' indices. No other process takes part."""

    def __init__(self, metrics: MetricCollection, pairs: Mapping[int, Pair]) -> None:
        self._metrics: dict[str, Metric] = dict(metrics.items())
        self.pairs = pairs
        # Our means are worked out once for each record, however many parts it is in.
        self._by_record = {
            name: {index: metric.of_record(*pair) for index, pair in pairs.items()}
            for name, metric in metrics.items()
            if isinstance(metric, MeanOverRecords) and is_ours(metric)
        }
        self.total: Scores = {}
        self.higher_is_better: dict[str, bool] = {}  # of the scores whose metrics say
        for name, metric in metrics.items():
            scores = self._of_metric(name, pairs)
            for taken in scores.keys() & {*self.total, *LOSSES, *COUNTS_AND_TIMES}:
                raise UserError(f"The metric {name} gives {taken}, a name in use. Rename it.")
            self.total |= scores
            if metric.higher_is_better is not None:
                self.higher_is_better |= dict.fromkeys(scores, metric.higher_is_better)

    def of(self, indices: Collection[int]) -> Scores:
        """A user's metric may have no value for so few records, as a correlation has none for 1."""
        scores: Scores = {}
        for name in self._metrics:
            try:
                scores |= self._of_metric(name, indices)
            except UserError:
                warn_once(f"{name} fails on some single records or sources, which go without it.")
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    def _of_metric(self, name: str, indices: Collection[int]) -> Scores:
        metric = self._metrics[name]
        if name in self._by_record:
            means = 100 * np.mean([self._by_record[name][index] for index in indices], axis=0)
            scores = dict(zip(names_of(metric), means.tolist(), strict=True))
        else:
            scores = _compute(name, metric, [self.pairs[index] for index in indices])
        return {name: round(value, DECIMALS) for name, value in scores.items()}


@torch.inference_mode(False)  # or a metric's state could not be used outside that mode again
def _compute(name: str, metric: Metric, pairs: list[Pair]) -> Scores:
    metric.distributed_available_fn = _never
    metric.cpu()  # it works on text, and a GPU would be waited for at every record
    metric.reset()
    references: list[Any] = [reference for _, reference in pairs]
    if type(metric).update in (BLEUScore.update, SacreBLEUScore.update):
        references = [[text] for text in references]  # or each character would count as one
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
