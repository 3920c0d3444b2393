"""The output head, which computes its loss in chunks so that it never holds all the logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.models.families import LogitTransform
from lit_sft.models.nn.token_rows import TokenRows
from lit_sft.ops import fused
from lit_sft.ops.kernels import Kernels

CHUNK_LOGITS = 1 << 25  # 128 MB in fp32: 266 rows of Baichuan2's vocabulary
_MIN_GPU_CHUNK = 1024  # with fewer rows, reading the weight takes longer than multiplying by it
_ALIGNMENT = 8  # a GPU's fast matrix kernels need a row's length to be a multiple of this
_ROWS_PER_NORMALIZE = 8192
_MIN_NORM = 1e-12  # as in F.normalize
# Given some rows' logits and targets, returns each row's loss in fp32, and the gradient of that
# loss with respect to the row's logits. It runs without autograd.
TokenLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Head(nn.Module):
    """A linear head. It loops over chunks inside one call, so a sharded weight is gathered once.

    With `normalizes`, its rows are scaled to norm 1, as in Baichuan2. The loader has already
    normalised a frozen weight, so this class normalises only the rows that train.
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
        self.chunk_size = max(1, CHUNK_LOGITS // weight.size(0))  # on a CPU
        self.token_adapter = None

    @property
    def chunk_rows(self) -> int:
        return max(self.chunk_size, _MIN_GPU_CHUNK) if self.kernels.on_gpu else self.chunk_size

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, loss: TokenLoss | None = None
    ) -> Tensor:
        """With targets, returns each row's `loss`, which is by default the cross-entropy. Without,
        returns the logits before `transform`, since transformers' models apply that themselves."""
        trained = self._trained_rows()
        if targets is None:
            return self.project(hidden, trained)
        if torch.is_grad_enabled():
            return _Loss.apply(hidden, trained, targets, self, loss or self.kernels.cross_entropy)
        losses = []
        for rows, own in zip(*(x.split(self.chunk_rows) for x in (hidden, targets)), strict=True):
            logits = self.transform(self.project(rows, trained))
            losses.append(loss(logits, own)[0] if loss else fused.token_losses(logits, own))
            del logits  # free them before the next chunk's are allocated
        return torch.cat(losses)

    def _trained_rows(self) -> Tensor | None:
        """The rows that train (all, some or none), normalised and cast under autograd."""
        if self.token_adapter is not None:
            rows = self.token_adapter.weight
        elif self.weight.requires_grad:
            rows = self.weight
        else:
            return None
        if not self.normalizes:
            return rows.to(self.dtype)
        # In parts, since the backward pass of the division makes several copies in fp32.
        parts = rows.split(_ROWS_PER_NORMALIZE)
        return torch.cat([(part / self.lengths(part)).to(self.dtype) for part in parts])

    # Tensor parallelism overrides the next four methods.

    def lengths(self, rows: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
        return lengths.clamp(min=_MIN_NORM)

    def features(self, hidden: Tensor) -> Tensor:
        """The part of the input that the weight has columns for."""
        return hidden.to(self.dtype)

    def project(self, hidden: Tensor, trained: Tensor | None) -> Tensor:
        features = self.features(hidden)
        if trained is None:
            return self._logits(features, self.weight)
        if self.token_adapter is None:
            return self._logits(features, trained)
        logits = self._logits(features, self.weight)
        return logits.index_copy(-1, self.token_adapter.ids, F.linear(features, trained))

    def project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        """The gradient of the input, given the gradient of the logits."""
        if trained is None:
            return self._logits_back(gradient, self.weight)
        if self.token_adapter is None:
            return self._logits_back(gradient, trained)
        ids = self.token_adapter.ids
        through_frozen = self._logits_back(gradient.index_fill(1, ids, 0), self.weight)
        return through_frozen + gradient[:, ids] @ trained

    def linear(self, features: Tensor, weight: Tensor) -> Tensor:
        """The engine replaces this method with one that is faster for a few rows."""
        return F.linear(features, weight)

    # New tokens can leave the vocabulary's size unaligned. A GPU multiplies the excess separately.

    def _excess_rows(self, weight: Tensor) -> int:
        return len(weight) % _ALIGNMENT if self.kernels.on_gpu else 0

    def _logits(self, features: Tensor, weight: Tensor) -> Tensor:
        if not (excess := self._excess_rows(weight)):
            return self.linear(features, weight)
        parts = (weight[:-excess], weight[-excess:])
        return torch.cat([F.linear(features, part) for part in parts], -1)

    def _logits_back(self, gradient: Tensor, weight: Tensor) -> Tensor:
        if not (excess := self._excess_rows(weight)):
            return gradient @ weight
        aligned = gradient[:, :-excess].contiguous() @ weight[:-excess]
        return aligned.addmm_(gradient[:, -excess:], weight[-excess:])


class _Loss(torch.autograd.Function):
    """Computes the input's gradient while a chunk's logits exist, so no logit is computed twice.

    The gradient of the trainable rows depends on each token's weight in the loss, which only the
    backward pass knows. So the gradient of those rows' logits is saved until then.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor | None,
        targets: Tensor,
        head: Head,
        loss: TokenLoss,
    ) -> Tensor:
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        trained_rows = 0 if trained is None else len(trained)
        aligned_rows = math.ceil(trained_rows / _ALIGNMENT) * _ALIGNMENT
        kept = hidden.new_empty((len(hidden), aligned_rows), dtype=head.dtype)
        kept[:, trained_rows:] = 0
        columns = slice(None) if head.token_adapter is None else head.token_adapter.ids
        for start in range(0, len(hidden), head.chunk_rows):
            chunk = slice(start, start + head.chunk_rows)
            logits = head.transform(head.project(hidden[chunk], trained))
            losses[chunk], gradient = loss(logits, targets[chunk])
            gradient = head.transform.backward(gradient, logits)
            if ctx.needs_input_grad[0]:
                hidden_gradient[chunk] = head.project_back(gradient, trained)
            if trained is not None:
                kept[chunk, :trained_rows] = gradient[:, columns]
            del logits, gradient  # free them before the next chunk's are allocated
        features = None if trained is None else head.features(hidden)
        ctx.trained_rows = trained_rows
        ctx.save_for_backward(hidden_gradient, kept, features)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, kept, features = ctx.saved_tensors
        weights = upstream[:, None]
        grad_hidden = grad_trained = None
        if ctx.needs_input_grad[0]:
            grad_hidden = (hidden_gradient * weights).to(hidden_gradient.dtype)
        if ctx.needs_input_grad[1]:
            grad_trained = (kept.T @ (features * weights).to(kept.dtype))[: ctx.trained_rows]
        return grad_hidden, grad_trained, None, None, None
