"""The output head, and its loss, which works on a chunk of the logits at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.models.logit_transform import LogitTransform
from lit_sft.models.token_rows import TokenRows
from lit_sft.ops import cross_entropy
from lit_sft.ops.kernels import Kernels

CHUNK_LOGITS = 1 << 25  # 128 MB in fp32: 266 rows of Baichuan2's vocabulary
_LEAST_LENGTH = 1e-12  # as in F.normalize


class Head(nn.Module):
    """A linear head. It chunks inside one call, so a sharded one is gathered once.

    With `normalizes`, its rows are scaled to length 1, as Baichuan2's are. The loader has done
    that to a frozen weight, so here it is done only to what trains.
    """

    token_adapter: TokenRows | None  # the rows that train, if the rest is frozen

    def __init__(
        self,
        weight: nn.Parameter,
        kernels: Kernels,
        dtype: torch.dtype,
        normalizes: bool,
        transform: LogitTransform,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.kernels = kernels
        self.dtype = dtype
        self.normalizes = normalizes
        self.transform = transform
        self.chunk_size = max(1, CHUNK_LOGITS // weight.size(0))
        self.token_adapter = None

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """Given targets, each one's cross-entropy. Otherwise the logits from before `transform`,
        since transformers' models apply their own."""
        trained = self._trained_rows()
        if targets is None:
            return self.project(hidden, trained)
        if torch.is_grad_enabled():
            return _Loss.apply(hidden, trained, targets, self)
        chunks = zip(hidden.split(self.chunk_size), targets.split(self.chunk_size), strict=True)
        return torch.cat(
            [cross_entropy.losses(self.transform(self.project(h, trained)), t) for h, t in chunks]
        )

    def _trained_rows(self) -> Tensor | None:
        """All rows, those of some tokens, or none. Their gradient passes back through this."""
        if self.token_adapter is not None:
            rows = self.token_adapter.weight
        elif self.weight.requires_grad:
            rows = self.weight
        else:
            return None
        if self.normalizes:
            rows = rows / self.lengths(rows)
        return rows.to(self.dtype)

    # Tensor parallelism overrides these four.

    def lengths(self, rows: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
        return lengths.clamp(min=_LEAST_LENGTH)

    def features(self, hidden: Tensor) -> Tensor:
        """The part of the input that the weight has columns for."""
        return hidden.to(self.dtype)

    def project(self, hidden: Tensor, trained: Tensor | None) -> Tensor:
        features = self.features(hidden)
        if trained is None:
            return F.linear(features, self.weight)
        logits = F.linear(features, trained)
        if self.token_adapter is None:
            return logits
        return F.linear(features, self.weight).index_copy(-1, self.token_adapter.ids, logits)

    def project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        """From the gradient of the logits to that of the input."""
        if trained is None:
            return gradient @ self.weight
        if self.token_adapter is None:
            return gradient @ trained
        ids = self.token_adapter.ids
        return gradient.index_fill(1, ids, 0) @ self.weight + gradient[:, ids] @ trained


class _Loss(torch.autograd.Function):
    """Takes the gradient while a chunk's logits exist, so that none is computed twice.

    The gradient of rows that train must wait for each token's weight in the loss. So that of their
    logits is kept until the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, trained: Tensor | None, targets: Tensor, head: Head
    ) -> Tensor:
        losses = torch.empty_like(targets, dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        trained_rows = 0 if trained is None else len(trained)
        kept = hidden.new_empty((len(hidden), trained_rows), dtype=head.dtype)
        columns = slice(None) if head.token_adapter is None else head.token_adapter.ids
        for start in range(0, len(hidden), head.chunk_size):
            chunk = slice(start, start + head.chunk_size)
            logits = head.transform(head.project(hidden[chunk], trained))
            losses[chunk], gradient = head.kernels.cross_entropy(logits, targets[chunk])
            gradient = head.transform.back(gradient, logits)
            if ctx.needs_input_grad[0]:
                hidden_gradient[chunk] = head.project_back(gradient, trained)
            if trained is not None:
                kept[chunk] = gradient[:, columns]
        features = None if trained is None else head.features(hidden)
        ctx.save_for_backward(hidden_gradient, kept, features)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, kept, features = ctx.saved_tensors
        weights = upstream[:, None]
        of_hidden = of_trained = None
        if ctx.needs_input_grad[0]:
            of_hidden = (hidden_gradient * weights).to(hidden_gradient.dtype)
        if ctx.needs_input_grad[1]:
            of_trained = kept.T @ (features * weights).to(kept.dtype)
        return of_hidden, of_trained, None, None
