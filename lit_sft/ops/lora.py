"""LoRA's dropout and add: result + scale * B(A(dropout(x))), for `x` of [tokens, features]."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.compiling import Backend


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


def dropout(x: Tensor, mask: Mask | None) -> Tensor:
    if mask is None:
        return x
    products = mask.token_keys.view(*x.shape[:-1], 1) * mask.feature_keys
    return torch.where(products >= mask.threshold, x, 0) / (1 - mask.rate)


def plain(
    result: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float, mask: Mask | None
) -> Tensor:
    update = F.linear(F.linear(dropout(x, mask), a), b)
    return (result + scale * update).to(result.dtype)


def fast(
    backend: Backend,
    result: Tensor,
    x: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float,
    mask: Mask | None,
) -> Tensor:
    """Adds to `result` in place."""
    if mask is not None:
        scale /= 1 - mask.rate  # cheaper here than on each element of x
    return _AddLora.apply(backend, result, x.to(result.dtype), a, b, scale, mask)


def _kept(x: Tensor, token_keys: Tensor, feature_keys: Tensor, threshold: int) -> Tensor:
    """The mask as ones and zeros in x's dtype, so that it can be multiplied in place."""
    return (token_keys[:, None] * feature_keys).ge_(threshold).to(x.dtype)


def _drop(x: Tensor, token_keys: Tensor, feature_keys: Tensor, threshold: int) -> Tensor:
    return _kept(x, token_keys, feature_keys, threshold).mul_(x)


def _drop_both(
    x: Tensor, grad_x: Tensor, token_keys: Tensor, feature_keys: Tensor, threshold: int
) -> tuple[Tensor, Tensor]:
    kept = _kept(x, token_keys, feature_keys, threshold)
    grad_x = grad_x * kept
    return kept.mul_(x), grad_x


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """In one kernel. With beta 0, what the output held before is ignored."""
    return left.new_empty(len(left), right.size(1)).addmm_(left, right, beta=0, alpha=scale)


class _AddLora(torch.autograd.Function):
    """Keeps `x`, which the layers that read it share. Autograd would keep a mask and a dropped
    copy for each of them."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        result: Tensor,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        scale: float,
        mask: Mask | None,
    ) -> Tensor:
        a, b = a.to(x.dtype), b.to(x.dtype)  # the adapter's own weights are fp32
        dropped = x
        if mask is not None:
            dropped = backend(_drop)(x, mask.token_keys, mask.feature_keys, mask.threshold)
        low_rank = _scaled_product(dropped, a.T, scale)
        ctx.backend, ctx.scale, ctx.mask = backend, scale, mask
        ctx.save_for_backward(x, a, b, low_rank)
        ctx.mark_dirty(result)
        return result.addmm_(low_rank, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, low_rank = ctx.saved_tensors
        grad_b = grad.T @ low_rank
        grad_low_rank = _scaled_product(grad, b, ctx.scale)
        grad_x = grad_low_rank @ a
        if (mask := ctx.mask) is not None:
            keys = (mask.token_keys, mask.feature_keys, mask.threshold)
            x, grad_x = ctx.backend(_drop_both)(x, grad_x, *keys)
        grad_a = grad_low_rank.T @ x
        return None, grad, grad_x, grad_a, grad_b, None, None
