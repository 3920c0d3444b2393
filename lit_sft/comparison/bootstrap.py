"""The paired bootstrap: how much a score depends on which records happened to be tested."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lit_sft.metrics.scoring import Pair
from lit_sft.metrics.text import CorpusBleu

RESAMPLES = 10_000
_COUNTS_AT_ONCE = 2_000_000  # limits the memory of a resample's matrix
# Limits on macro-F1's table, which has a row for each record and a column for each class
_MOST_CLASSES, _MOST_CELLS = 1000, 10_000_000
_ORDERS = range(1, 5)  # of BLEU's n-grams


@dataclass
class Statistic:
    """A score as a function of sums over the records, so that a resample is a matrix product."""

    terms: np.ndarray  # [records, terms]
    of_sums: Callable[[np.ndarray], np.ndarray]  # [resamples, terms] -> [resamples]

    def value(self) -> float:
        return float(self.of_sums(self.terms.sum(axis=0, keepdims=True))[0])

    def among(self, is_member: Sequence[bool]) -> "Statistic":
        """The same statistic over a longer list of records, in which non-members add nothing."""
        terms = np.zeros((len(is_member), self.terms.shape[1]))
        terms[np.array(is_member)] = self.terms
        return Statistic(terms, self.of_sums)


def mean(values: Sequence[float], weights: Sequence[float] | None = None) -> Statistic:
    weight = np.ones(len(values)) if weights is None else np.array(weights, dtype=float)
    terms = np.stack([weight * np.array(values), weight], axis=1)
    return Statistic(terms, _ratio)


@np.errstate(invalid="ignore")
def _ratio(sums: np.ndarray) -> np.ndarray:
    """NaN for a resample in which no record has any weight."""
    return sums[:, 0] / sums[:, 1]


def resample(statistics: Sequence[Statistic]) -> list[np.ndarray]:
    """Each statistic's values on the same random draws of records, which makes the test paired."""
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
    """The 95% confidence interval, from the percentiles of the resampled differences."""
    low, high = np.nanpercentile(differences, [2.5, 97.5])
    return float(low), float(high)


def macro_f1(pairs: Sequence[Pair]) -> Statistic | None:
    """A resample's classes are those among its references. None if there are too many."""
    answers, references = ([text.strip() for text in texts] for texts in zip(*pairs, strict=True))
    classes = {name: number for number, name in enumerate(sorted(set(references)))}
    if len(classes) * len(pairs) > _MOST_CELLS or len(classes) > _MOST_CLASSES:
        return None
    expected, answered = (
        np.array([classes.get(text, -1) for text in texts])[:, None] == np.arange(len(classes))
        for texts in (references, answers)
    )
    terms = np.concatenate([expected & answered, expected, answered], axis=1)
    return Statistic(terms.astype(float), _macro_f1_of_sums)


@np.errstate(invalid="ignore")
def _macro_f1_of_sums(sums: np.ndarray) -> np.ndarray:
    right, expected, answered = np.split(sums, 3, axis=1)
    f1 = 2 * right / np.maximum(expected + answered, 1)
    return 100 * f1.sum(axis=1) / np.count_nonzero(expected, axis=1)


def corpus_bleu(pairs: Sequence[Pair]) -> Statistic:
    """`sacrebleu` is not a mean over records, but it follows from their n-gram counts.

    torchmetrics is too slow for this: it takes a millisecond for each record of each resample.
    """
    tokenize = CorpusBleu().tokenizer
    counts = [_ngram_counts(*map(tokenize, pair)) for pair in pairs]
    return Statistic(np.array(counts, dtype=float), _bleu_of_sums)


def _ngram_counts(prediction: Sequence[str], reference: Sequence[str]) -> list[int]:
    matched = [(_ngrams(prediction, n) & _ngrams(reference, n)).total() for n in _ORDERS]
    written = [max(0, len(prediction) - n + 1) for n in _ORDERS]
    return [*matched, *written, len(reference)]


def _ngrams(words: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))


def _bleu_of_sums(sums: np.ndarray) -> np.ndarray:
    matched, written, reference_length = sums[:, :4], np.maximum(sums[:, 4:8], 1), sums[:, 8]
    precision = np.prod(matched / written, axis=1) ** (1 / len(_ORDERS))
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_length / written[:, 0]))
    return 100 * brevity_penalty * precision
