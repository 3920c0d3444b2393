"""The paired bootstrap: how much a score depends on which records happened to be tested."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 10_000
_CONFIDENCE = 95
_COUNTS_AT_ONCE = 2_000_000  # which bounds the memory


@dataclass
class Statistic:
    """A score as a function of sums over the records, so that a resample is a matrix product."""

    terms: np.ndarray  # [records, terms]
    of_sums: Callable[[np.ndarray], np.ndarray]  # [resamples, terms] -> [resamples]

    def value(self) -> float:
        return float(self.of_sums(self.terms.sum(axis=0, keepdims=True))[0])


def mean(values: Sequence[float], weights: Sequence[float] | None = None) -> Statistic:
    weight = np.ones(len(values)) if weights is None else np.array(weights, dtype=float)
    terms = np.stack([weight * np.array(values), weight], axis=1)
    return Statistic(terms, lambda sums: sums[:, 0] / sums[:, 1])


def resample(statistics: Sequence[Statistic]) -> list[np.ndarray]:
    """Each one's values over the same draws of records, which is what pairs them."""
    terms = np.concatenate([statistic.terms for statistic in statistics], axis=1)
    records = len(terms)
    generator = np.random.default_rng(0)  # the same files give the same interval
    chunk = max(1, _COUNTS_AT_ONCE // records)
    sums = []
    for start in range(0, RESAMPLES, chunk):
        drawn = generator.integers(records, size=(min(chunk, RESAMPLES - start), records))
        counts = np.array([np.bincount(row, minlength=records) for row in drawn], dtype=float)
        sums.append(counts @ terms)
    ends = np.cumsum([statistic.terms.shape[1] for statistic in statistics])
    own_sums = np.split(np.concatenate(sums), ends[:-1], axis=1)
    return [statistic.of_sums(own) for statistic, own in zip(statistics, own_sums, strict=True)]


def interval(differences: np.ndarray) -> tuple[float, float]:
    """By percentiles."""
    tail = (100 - _CONFIDENCE) / 2
    low, high = np.percentile(differences, [tail, 100 - tail])
    return float(low), float(high)
