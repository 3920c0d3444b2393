"""SwiGLU, the activation between the two halves of a Llama's MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.compiling import Backend


def plain(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def fast(backend: Backend, gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(backend, gate.flatten(0, -2), up.flatten(0, -2)).view(gate.shape)


def _forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate = torch.ops.aten.silu_backward(grad, gate).mul_(up)
    grad_up = F.silu(gate).mul_(grad)
    return grad_gate, grad_up


class _SwiGLU(torch.autograd.Function):
    """Keeps its two inputs, where autograd would keep silu(gate) as well."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, gate: Tensor, up: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(gate, up)
        return backend(_forward)(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_gate, grad_up = ctx.backend(_backward)(grad, *ctx.saved_tensors)
        return None, grad_gate, grad_up
