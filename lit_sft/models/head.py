"""The output head, and the loss that never holds more than a chunk of its logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.ops import cross_entropy
from lit_sft.ops.kernels import Kernels

CHUNK_LOGITS = 1 << 25  # 128 MB in fp32: 266 rows of Baichuan2's vocabulary


class Head(nn.Module):
    """A frozen linear head. It chunks inside one call, so a sharded one is gathered once."""

    def __init__(self, weight: nn.Parameter, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self.kernels = weight, kernels
        self.rows = max(1, CHUNK_LOGITS // weight.size(0))

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits or, given targets, each one's cross-entropy."""
        if targets is None:
            return self.project(hidden)
        if hidden.requires_grad:
            return _Loss.apply(hidden, targets, self)
        chunks = self.chunks(hidden, targets)
        return torch.cat([cross_entropy.losses(self.project(rows), own) for rows, own in chunks])

    def chunks(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(hidden.split(self.rows), targets.split(self.rows), strict=True)

    def project(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.to(self.weight.dtype), self.weight)

    def project_back(self, gradient: Tensor) -> Tensor:
        return gradient @ self.weight


class _Loss(torch.autograd.Function):
    """Takes the gradient while a chunk's logits exist, so none is stored or computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
        losses, gradients = [], []
        for rows, own_targets in head.chunks(hidden, targets):
            loss, gradient = head.kernels.cross_entropy(head.project(rows), own_targets)
            losses.append(loss)
            gradients.append(head.project_back(gradient).to(hidden.dtype))
        ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient * upstream[:, None]).to(gradient.dtype), None, None
