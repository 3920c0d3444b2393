"""Linear layers with LoRA: base(x) + scale * B(A(dropout(x))), for `x` of [tokens, features].

The op takes all projections that read one input, such as q, k and v, so that they share its
passes over that input. `a` holds their A matrices, as [projections, rank, features]. They must
all have the same dropout rate.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.fused import Compiler


class Mask(NamedTuple):
    """A dropout mask that is never stored.

    An element is dropped where the product of its token's key and its feature's key, modulo 2^32,
    is small. So the mask is the same on any device, in any pack and when it is recomputed, and it
    costs one multiplication where a random number costs many.
    """

    token_keys: Tensor  # [tokens], random int32
    feature_keys: Tensor  # [features], random odd int32
    rate: float

    @property
    def threshold(self) -> int:
        return int((self.rate - 0.5) * 2**32)


class Projection(NamedTuple):
    base: Callable[[Tensor], Tensor]  # the frozen layer, which may be quantised or sharded
    b: Tensor
    scale: float
    mask: Mask | None


def dropout(x: Tensor, mask: Mask | None) -> Tensor:
    if mask is None:
        return x
    products = mask.token_keys.view(*x.shape[:-1], 1) * mask.feature_keys
    return torch.where(products >= mask.threshold, x, 0) / (1 - mask.rate)


def plain(x: Tensor, a: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    results = []
    for own_a, (base, b, scale, mask) in zip(a.unbind(), projections, strict=True):
        result, update = base(x), F.linear(F.linear(dropout(x, mask), own_a), b)
        results.append((result + scale * update).to(result.dtype))
    return results


def fast(
    compiler: Compiler, x: Tensor, a: Tensor, projections: Sequence[Projection]
) -> list[Tensor]:
    device = x.device.type
    if torch.is_autocast_enabled(device):  # or each projection would cast, and keep, its own copy
        x = x.to(torch.get_autocast_dtype(device))
    a = a.to(x.dtype)
    inputs: Sequence[Tensor] = [x] * len(projections)
    masks = [projection.mask for projection in projections if projection.mask]
    if masks:
        low_rank, *aliases = _DropAndReduce.apply(compiler, x, a, masks)
        inputs = aliases or inputs
    else:
        low_rank = F.linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2]).transpose(0, 1)
    # Scaling the product is cheaper than scaling each element that dropout has kept.
    kept_share = 1 - masks[0].rate if masks else 1
    low_ranks = low_rank.unbind() if len(projections) > 1 else [low_rank.squeeze(0)]
    return [
        _ExpandAndAdd.apply(base(own_input), own_low_rank, b.to(x.dtype), scale / kept_share)
        for (base, b, scale, _), own_input, own_low_rank in zip(
            projections, inputs, low_ranks, strict=True
        )
    ]


def _kept(x: Tensor, token_keys: Tensor, threshold: int, feature_keys: list[Tensor]) -> Tensor:
    """[projections, tokens, features]: the masks as ones and zeros, to be multiplied in place."""
    products = token_keys[:, None] * torch.stack(feature_keys)[:, None]
    return products.ge_(threshold).to(x.dtype)


def _drop(x: Tensor, token_keys: Tensor, threshold: int, feature_keys: list[Tensor]) -> Tensor:
    return _kept(x, token_keys, threshold, feature_keys).mul_(x)


def _drop_backward(
    x: Tensor,
    token_keys: Tensor,
    threshold: int,
    feature_keys: list[Tensor],
    dropped_grads: Tensor,
    base_grads: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """The inputs after dropout, recomputed, and the sum of all gradients of `x`."""
    kept = _kept(x, token_keys, threshold, feature_keys)
    grad_x = torch.addcmul(base_grads[0], dropped_grads[0], kept[0])
    for index in range(1, len(feature_keys)):
        grad_x.add_(base_grads[index]).addcmul_(dropped_grads[index], kept[index])
    return kept.mul_(x), grad_x


class _DropAndReduce(torch.autograd.Function):
    """A(dropout(x)) for all projections, as [projections, tokens, rank].

    It keeps only `x`, where autograd would keep a mask and a dropped copy for each projection. If
    `x` needs a gradient, it also returns an alias of `x` for each frozen layer to read. Those
    layers' gradients then arrive here, and are summed in the pass that applies the masks.
    """

    @staticmethod
    def forward(
        ctx: Any, compiler: Compiler, x: Tensor, a: Tensor, masks: list[Mask]
    ) -> tuple[Tensor, ...]:
        ctx.compiler = compiler
        ctx.keys = masks[0].token_keys, masks[0].threshold, [mask.feature_keys for mask in masks]
        ctx.save_for_backward(x, a)
        low_rank = torch.bmm(compiler(_drop)(x, *ctx.keys), a.mT)
        aliases = [x.view_as(x) for _ in masks] if ctx.needs_input_grad[1] else []
        return low_rank, *aliases

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *base_grads: Tensor) -> tuple[Tensor | None, ...]:
        x, a = ctx.saved_tensors
        if base_grads:
            grads = torch.bmm(grad, a), list(base_grads)
            dropped, grad_x = ctx.compiler(_drop_backward)(x, *ctx.keys, *grads)
        else:
            dropped, grad_x = ctx.compiler(_drop)(x, *ctx.keys), None
        return None, grad_x, torch.bmm(grad.mT, dropped), None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Scales and multiplies in one kernel. With beta 0, the empty tensor's values are ignored."""
    return left.new_empty(len(left), right.size(1)).addmm_(left, right, beta=0, alpha=scale)


class _ExpandAndAdd(torch.autograd.Function):
    """Adds scale * B(low_rank) to the frozen layer's result, in place."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, low_rank: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(low_rank, b)
        ctx.mark_dirty(result)
        return result.addmm_(low_rank, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low_rank, b = ctx.saved_tensors
        if grad.is_cpu:  # on a CPU, a thin product is 2 to 4 times as fast with these strides
            grad_low_rank = _scaled_product(grad, b.T.contiguous().T, ctx.scale)
            grad_b = _scaled_product(low_rank.T, grad, ctx.scale).T
        else:
            grad_low_rank = _scaled_product(grad, b, ctx.scale)
            grad_b = _scaled_product(grad.T, low_rank, ctx.scale)
        return grad, grad_low_rank, grad_b, None
