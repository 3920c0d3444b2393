"""Rotary position embedding (RoPE), which pairs each number of a head with one in its other half.

`x` is [..., heads, width]. `cos` and `sin` are [..., width], and their two halves are equal.
"""

from typing import Any

import torch
from torch import Tensor

from lit_sft.ops.compiling import Backend


def plain(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos.unsqueeze(-2) + torch.cat([-second, first], -1) * sin.unsqueeze(-2)


def fast(backend: Backend, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = (table.expand(*x.shape[:-2], -1).flatten(0, -2) for table in (cos, sin))
    return _Rotation.apply(backend, x.flatten(0, -3), cos, sin).view(x.shape)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """It writes to no slice, for which the compiler would make slow, masked code."""
    halves, cos, sin = (tensor.unflatten(-1, (2, -1)) for tensor in (x, cos, sin))
    signed = torch.stack([-direction * sin[:, 0], direction * sin[:, 1]], 1)
    return (halves * cos[:, None]).addcmul_(halves.flip(2), signed[:, None]).flatten(2)


def _forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate(x, cos, sin, 1)


def _backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of a rotation is the rotation back."""
    return _rotate(grad, cos, sin, -1)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return backend(_forward)(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Attention returns gradients with various strides, and each would compile again.
        return None, ctx.backend(_backward)(grad.contiguous(), *ctx.saved_tensors), None, None
