"""The ops that treat each token separately, and that torch.compile can fuse into one kernel.

A fast op states its own backward pass, so torch.compile never sees autograd, a module or a
strategy's hooks. It sees only pure functions of tensors, which are the same on CPU and GPU. A
`Compiler`, either `eager` or `compiled`, decides how those functions run.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]


def eager(function: Function) -> Function:
    return function


@cache
def compiled(function: Function) -> Function:
    """One graph serves any number of tokens, which is the first argument's first dimension."""
    graph = torch.compile(function, dynamic=True)

    def run(first: Tensor, *others: Any) -> Any:
        if len(first) < 2:  # torch would compile again for sizes 0 and 1
            return function(first, *others)
        # torch would also compile again for each state of autocast and of requires_grad.
        arguments = map(_detached, (first, *others))
        with torch.autocast(first.device.type, enabled=False, cache_enabled=False):
            return graph(*arguments)

    return run


def _detached(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm over the last dimension, computed in fp32.

    It also returns `x`, for the residual connection around the norm. The fast version then gets
    both gradients of `x`, and sums them without another pass over memory.
    """
    exact = x.float()
    normalized = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    return weight * normalized.to(x.dtype), x


def _rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    # Work in place on one fp32 copy. Each eager op on mixed dtypes would make a copy of its own.
    exact = x.to(torch.float32, copy=True)
    norm = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
    inverse_rms = torch.rsqrt(norm.square() / x.size(-1) + eps)
    return exact.mul_(inverse_rms).mul_(weight.float()).to(x.dtype), inverse_rms


def _rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, grad_residual: Tensor | None
) -> Tensor:
    exact = x.float()
    weighted = grad.to(torch.float32, copy=True).mul_(weight.float())
    # The output does not depend on the norm of x, so the component along x is removed.
    along_x = (weighted * exact).mean(-1, keepdim=True) * inverse_rms.square()
    grad_x = weighted.addcmul_(exact, along_x, value=-1).mul_(inverse_rms).to(x.dtype)
    return grad_x if grad_residual is None else grad_x.add_(grad_residual)


class FastRMSNorm(torch.autograd.Function):
    """Saves its input in that input's dtype, where autograd would save a copy in fp32."""

    @staticmethod
    def forward(
        ctx: Any, compiler: Compiler, x: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows = x.flatten(0, -2)
        output, inverse_rms = compiler(_rms_norm_forward)(rows, weight, eps)
        ctx.compiler = compiler
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows, weight, inverse_rms)
        residual = x.view_as(x)
        if not ctx.needs_input_grad[1]:  # as in the first layer, where only the weight may train
            ctx.mark_non_differentiable(residual)
        return output.view(x.shape), residual

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        shape, grad = grad.shape, grad.flatten(0, -2)
        if grad_residual is not None:
            grad_residual = grad_residual.flatten(0, -2)
        grad_x = ctx.compiler(_rms_norm_backward)(grad, x, weight, inverse_rms, grad_residual)
        grad_weight = (x * inverse_rms * grad).sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x.view(shape), grad_weight, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The activation in a Llama's MLP."""
    return F.silu(gate) * up


def fast_swiglu(compiler: Compiler, gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(compiler, gate.flatten(0, -2), up.flatten(0, -2)).view(gate.shape)


def _swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate = torch.ops.aten.silu_backward(grad, gate).mul_(up)
    grad_up = F.silu(gate).mul_(grad)
    return grad_gate, grad_up


class _SwiGLU(torch.autograd.Function):
    """Saves its two inputs, where autograd would save silu(gate) as well."""

    @staticmethod
    def forward(ctx: Any, compiler: Compiler, gate: Tensor, up: Tensor) -> Tensor:
        ctx.compiler = compiler
        ctx.save_for_backward(gate, up)
        return compiler(_swiglu_forward)(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.compiler(_swiglu_backward)(grad, *ctx.saved_tensors)


def rotation(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding (RoPE), which pairs the two halves of each head.

    `x` is [..., heads, width]. `cos` and `sin` are [..., width], and their two halves are equal.
    """
    first, second = x.chunk(2, -1)
    return x * cos.unsqueeze(-2) + torch.cat([-second, first], -1) * sin.unsqueeze(-2)


def fast_rotation(compiler: Compiler, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = (table.expand(*x.shape[:-2], -1).flatten(0, -2) for table in (cos, sin))
    return _Rotation.apply(compiler, x.flatten(0, -3), cos, sin).view(x.shape)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """This avoids writing to a slice, for which the compiler would generate slow, masked code."""
    halves, cos, sin = (tensor.unflatten(-1, (2, -1)) for tensor in (x, cos, sin))
    signed = torch.stack([-direction * sin[:, 0], direction * sin[:, 1]], 1)
    return (halves * cos[:, None]).addcmul_(halves.flip(2), signed[:, None]).flatten(2)


def _rotation_forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate(x, cos, sin, 1)


def _rotation_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of a rotation is the inverse rotation."""
    return _rotate(grad, cos, sin, -1)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiler: Compiler, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.compiler = compiler
        ctx.save_for_backward(cos, sin)
        return compiler(_rotation_forward)(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Attention returns gradients with various strides, and each would be compiled again.
        grad_x = ctx.compiler(_rotation_backward)(grad.contiguous(), *ctx.saved_tensors)
        return None, grad_x, None, None


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy in fp32, and its gradient with respect to the logits.

    Having the gradient at once lets the caller free the logits, which are a step's largest tensor.
    """
    logits = logits.detach().requires_grad_()
    with torch.enable_grad():
        loss = token_losses(logits, targets)
        (gradient,) = torch.autograd.grad(loss.sum(), logits)
    return loss.detach(), gradient


def fast_cross_entropy(compiler: Compiler, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    return compiler(_cross_entropy_forward)(logits, targets)


def _cross_entropy_forward(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    at_targets = log_probabilities.gather(1, targets[:, None])
    # The gradient is the probabilities, minus 1 at the target. expm1 keeps that exact near 0.
    gradient = log_probabilities.exp_().to(logits.dtype)
    gradient.scatter_(1, targets[:, None], at_targets.expm1().to(logits.dtype))
    return -at_targets.squeeze(1), gradient
