"""A classifier's confusion matrix, as the page shows it."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from lit_sft.comparison.result import Result
from lit_sft.metrics.classification import MACRO_F1, Confusion

_MOST_CLASSES = 20


@dataclass(frozen=True)
class Matrix:
    name: str  # the result's
    classes: list[str]  # the largest first
    left_out: int  # the smaller classes, which have no row
    other_columns: list[str]  # after one for each of `classes`
    rows: list[list[int]]  # for each class of reference, the count of each answer

    @classmethod
    def of(cls, result: Result) -> Self | None:
        """None unless the result was scored as a classification."""
        pairs = [answer.pair for answer in result.answers.values() if answer.pair[1]]
        if MACRO_F1 not in result.scores or not pairs:
            return None
        confusion = Confusion(pairs)
        classes, smaller = confusion.classes[:_MOST_CLASSES], confusion.classes[_MOST_CLASSES:]
        others = ["another class", "not a class"] if smaller else ["not a class"]
        columns = dict.fromkeys(smaller, len(classes)) | {n: i for i, n in enumerate(classes)}
        width = len(classes) + len(others)
        counts: Counter[tuple[str, int]] = Counter()
        for (reference, answer), count in confusion.counts.items():
            counts[reference, columns.get(answer, width - 1)] += count
        rows = [[counts[name, column] for column in range(width)] for name in classes]
        return cls(result.name, classes, len(smaller), others, rows)
