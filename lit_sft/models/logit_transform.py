"""What some families do to their logits after the head."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """A factor, and then a bound that tanh keeps them within. Neither changes their order."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits

    def back(self, gradient: Tensor, transformed: Tensor) -> Tensor:
        """From the gradient of the `transformed` logits to that of the head's own, in place."""
        if self.softcap:
            gradient.mul_(1 - (transformed / self.softcap).square_())
        if self.scale != 1:
            gradient.mul_(self.scale)
        return gradient
