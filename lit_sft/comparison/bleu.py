"""`sacrebleu` for the bootstrap. It is no mean over records, but follows from their n-gram counts.

torchmetrics takes a millisecond to count a record, and computes one resample at a time.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lit_sft.comparison.bootstrap import Statistic
from lit_sft.metrics.scoring import Pair
from lit_sft.metrics.text import CorpusBleu

_ORDERS = range(1, 5)


def corpus_bleu(pairs: Sequence[Pair]) -> Statistic:
    tokenize = CorpusBleu().tokenizer
    counts = [_counts(tokenize(prediction), tokenize(reference)) for prediction, reference in pairs]
    return Statistic(np.array(counts, dtype=float), _of_sums)


def _counts(prediction: Sequence[str], reference: Sequence[str]) -> list[int]:
    matched = [(_ngrams(prediction, n) & _ngrams(reference, n)).total() for n in _ORDERS]
    written = [max(0, len(prediction) - n + 1) for n in _ORDERS]
    return [*matched, *written, len(reference)]


def _ngrams(words: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))


def _of_sums(sums: np.ndarray) -> np.ndarray:
    matched, written, reference_length = sums[:, :4], np.maximum(sums[:, 4:8], 1), sums[:, 8]
    precision = np.prod(matched / written, axis=1) ** (1 / len(_ORDERS))
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_length / written[:, 0]))
    return 100 * brevity_penalty * precision
