"""A short causal convolution of each channel, and then SiLU, on tokens that lie in any order.

`x` is [rows, channels], and `weight` [width, channels]. `windows` is [width, tokens], and lists the
rows that each output reads. So a token never reads its neighbour in a pack, unless that is its
predecessor.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.fused import Compiler


def plain(x: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    return F.silu((x[windows].float() * weight[:, None]).sum(0)).to(x.dtype)


def fast(compiler: Compiler, x: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    return _Convolution.apply(compiler, x, weight.float(), windows)


def _forward(x: Tensor, weights: list[Tensor], windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    total = x.index_select(0, windows[0]).float().mul_(weights[0])
    for weight, rows in zip(weights[1:], windows[1:], strict=True):
        total.addcmul_(x.index_select(0, rows), weight)
    return F.silu(total).to(x.dtype), total.to(x.dtype)


class _Convolution(torch.autograd.Function):
    """Saves only the sum, and its input if the weight trains. Autograd would hold every window."""

    @staticmethod
    def forward(ctx: Any, compiler: Compiler, x: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
        output, total = compiler(_forward)(x, list(weight), list(windows))
        ctx.shape = x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight, windows, total)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, windows, total = ctx.saved_tensors
        grad_total = torch.ops.aten.silu_backward(upstream, total)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            # In fp32, because the last tokens of a shared prefix get a term from each sequence.
            grad_x = upstream.new_zeros(ctx.shape, dtype=torch.float32)
            for own, rows in zip(weight, windows, strict=True):
                grad_x.index_add_(0, rows, grad_total * own)
            grad_x = grad_x.to(upstream.dtype)
        if ctx.needs_input_grad[2]:
            terms = (x.index_select(0, rows).float().mul_(grad_total) for rows in windows)
            grad_weight = torch.stack([term.sum(0) for term in terms])
        return None, grad_x, grad_weight, None
