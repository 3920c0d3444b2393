"""The base of the metrics that give each record a score, and report the mean."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class MeanOverRecords(Metric):
    """Means of per-record scores, times 100. The state is sums, so ranks may hold any share."""

    names: tuple[str, ...]
    sums: Tensor
    count: Tensor
    higher_is_better = True
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(len(self.names), dtype=torch.float64), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def of_record(self, prediction: str, reference: str) -> list[float]:
        """One value from 0 to 1 for each of `names`."""
        raise NotImplementedError

    def update(self, predictions: Sequence[str], references: Sequence[str]) -> None:
        for prediction, reference in zip(predictions, references, strict=True):
            self.sums += self.sums.new_tensor(self.of_record(prediction, reference))
            self.count += 1

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.names, 100 * self.sums / self.count, strict=True))
