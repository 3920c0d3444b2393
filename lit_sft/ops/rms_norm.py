"""RMSNorm over the last dimension, computed in fp32.

The op returns `x` too, for the residual connection that goes around the norm. The fast version
then gets both gradients of `x`, and sums them without another pass over memory.
"""

from typing import Any

import torch
from torch import Tensor

from lit_sft.ops.compiling import Backend


def plain(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    exact = x.float()
    normalized = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    return weight * normalized.to(x.dtype), x


def fast(backend: Backend, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _RMSNorm.apply(backend, x, weight, eps)


# These work on one fp32 copy, in place. An eager op on mixed dtypes would make a copy of its own.


def _forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    exact = x.to(torch.float32, copy=True)
    norm = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
    inverse_rms = torch.rsqrt(norm.square() / x.size(-1) + eps)
    return exact.mul_(inverse_rms).mul_(weight.float()).to(x.dtype), inverse_rms


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, grad_of_residual: Tensor | None
) -> Tensor:
    exact = x.float()
    weighted = grad.to(torch.float32, copy=True).mul_(weight.float())
    # The output does not change with the length of x, so the part along x is taken out.
    along_x = (weighted * exact).mean(-1, keepdim=True) * inverse_rms.square()
    grad_x = weighted.addcmul_(exact, along_x, value=-1).mul_(inverse_rms).to(x.dtype)
    return grad_x if grad_of_residual is None else grad_x.add_(grad_of_residual)


class _RMSNorm(torch.autograd.Function):
    """Keeps its input as it came, where autograd would keep a copy in fp32."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, x: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows = x.flatten(0, -2)
        output, inverse_rms = backend(_forward)(rows, weight, eps)
        ctx.backend = backend
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows, weight, inverse_rms)
        residual = x.view_as(x)
        if not ctx.needs_input_grad[1]:  # as in a first layer, where only the weight may train
            ctx.mark_non_differentiable(residual)
        return output.view(x.shape), residual

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor, grad_of_residual: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        shape, grad = grad.shape, grad.flatten(0, -2)
        if grad_of_residual is not None:
            grad_of_residual = grad_of_residual.flatten(0, -2)
        grad_x = ctx.backend(_backward)(grad, x, weight, inverse_rms, grad_of_residual)
        grad_weight = (x * inverse_rms * grad).sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x.view(shape), grad_weight, None
