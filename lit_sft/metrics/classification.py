"""Scores for answers that each name a class. The classes are the distinct references."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torchmetrics import Metric

ACCURACY, MACRO_F1 = "accuracy", "macro-f1"
CLASSIFICATION = "classification"  # its name in `model.metrics`, and its report's key in results
_COMMONEST = 10


@dataclass(frozen=True)
class ClassScores:
    """Out of 100. `records` counts the references of the class."""

    precision: float
    recall: float
    f1: float
    records: int


class Confusion:
    """How often each answer was given for each class. White space at a text's ends is ignored.

    An answer that is no class lowers the recall of its reference's class, and no precision.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        """`pairs` are each a prediction and its reference."""
        self.counts = Counter((reference.strip(), answer.strip()) for answer, reference in pairs)
        self._expected: Counter[str] = Counter()
        self._answered: Counter[str] = Counter()
        for (reference, answer), count in self.counts.items():
            self._expected[reference] += count
            self._answered[answer] += count
        self.classes = sorted(self._expected, key=lambda name: (-self._expected[name], name))

    def of_class(self, name: str) -> ClassScores:
        right = 100 * self.counts[name, name]
        expected, answered = self._expected[name], self._answered[name]
        precision = right / answered if answered else 0.0
        return ClassScores(precision, right / expected, 2 * right / (expected + answered), expected)

    def scores(self) -> dict[str, float]:
        right = sum(self.counts[name, name] for name in self.classes)
        return {
            ACCURACY: 100 * right / self.counts.total(),
            MACRO_F1: fmean(self.of_class(name).f1 for name in self.classes),
        }

    def report(self) -> dict[str, Any]:
        """The scores by class, the commonest confusions, and the answers that are no class."""
        confusions = [
            {"reference": reference, "answer": answer, "records": count}
            for (reference, answer), count in self.counts.most_common()
            if answer != reference and answer in self._expected
        ]
        outside = Counter({a: n for a, n in self._answered.items() if a not in self._expected})
        commonest = [{"answer": a, "records": n} for a, n in outside.most_common(_COMMONEST)]
        return {
            "classes": {
                name: {key: round(value, 4) for key, value in vars(self.of_class(name)).items()}
                for name in self.classes
            },
            "confusions": confusions[:_COMMONEST],
            "outside": {"records": outside.total(), "commonest": commonest},
        }


class Classification(Metric):
    """Accuracy and macro-F1. One process scores all records, so its state is not synchronised.

    torchmetrics' own classes need the classes in advance, and have no place for other answers.
    """

    names = (ACCURACY, MACRO_F1)
    higher_is_better = True
    full_state_update = False

    def __init__(self) -> None:
        super().__init__()
        self._pairs: list[tuple[str, str]] = []

    def update(self, predictions: Sequence[str], references: Sequence[str]) -> None:
        self._pairs += zip(predictions, references, strict=True)

    def compute(self) -> dict[str, float]:
        return Confusion(self._pairs).scores()

    def reset(self) -> None:
        super().reset()
        self._pairs = []
