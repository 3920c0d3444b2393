"""A linear layer with one matrix for each group of rows, as in a mixture of experts.

`x` is [rows, inputs], sorted by group, and `weights` is [groups, outputs, inputs]. `ends` holds
the row at which each group ends, in int32. A group may be empty; its gradient is then zero.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.compiling import Backend

_ALIGNMENT = 16  # bytes, to which torch's kernel needs the rows of each matrix aligned


def plain(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    groups = zip(x.split(sizes), weights.unbind(), strict=True)
    return torch.cat([F.linear(rows, weight) for rows, weight in groups])


def fast(_backend: Backend, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """One call of torch's, so there is nothing to compile."""
    if any(size * x.element_size() % _ALIGNMENT for size in weights.shape[1:]):
        return plain(x, weights, ends)
    return _GroupedLinear.apply(x, weights, ends)


class _GroupedLinear(torch.autograd.Function):
    """Keeps `weights` itself for the backward pass. Autograd would keep a transposed view, and so
    hold on to all that ZeRO-3 has gathered."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, ends)
        return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ends = ctx.saved_tensors
        upstream = upstream.contiguous()
        of_x = F.grouped_mm(upstream, weights, offs=ends) if ctx.needs_input_grad[0] else None
        of_weights = F.grouped_mm(upstream.T, x, offs=ends) if ctx.needs_input_grad[1] else None
        return of_x, of_weights, None
