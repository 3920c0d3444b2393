"""RMSNorm over the last dimension, computed in fp32."""

from typing import Any

import torch
from torch import Tensor

from lit_sft.ops.compiling import Backend


def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    exact = x.float()
    normalized = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    return weight * normalized.to(x.dtype)


def fast(backend: Backend, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(backend, x.flatten(0, -2), weight, eps).view(x.shape)


def _forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse_rms = torch.rsqrt(norm.square() / x.size(-1) + eps)
    return (x * inverse_rms).to(x.dtype).mul_(weight), inverse_rms


def _backward(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
    weighted = grad.float() * weight
    # The output does not change with the length of x, so the part along x is taken out.
    along_x = (weighted * x).mean(-1, keepdim=True) * inverse_rms.square()
    return weighted.addcmul_(x, along_x, value=-1).mul_(inverse_rms).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    """Keeps its input as it came, where autograd would keep a copy in fp32."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, inverse_rms = backend(_forward)(x, weight, eps)
        ctx.backend = backend
        ctx.save_for_backward(x, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad_x = ctx.backend(_backward)(grad, x, weight, inverse_rms)
        grad_weight = (x * inverse_rms * grad).sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_weight, None
