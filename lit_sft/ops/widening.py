"""Appending columns to each head of the queries, keys and values, as `flash` does for ALiBi.

Each input is [tokens, heads, width], and its columns broadcast to [tokens, heads, columns].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_sft.ops.compiling import Backend


def plain(query: Tensor, key: Tensor, value: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip((query, key, value), columns, strict=True)
    return [torch.cat([x, own.expand(*x.shape[:-1], -1)], -1) for x, own in pairs]


def fast(
    backend: Backend, query: Tensor, key: Tensor, value: Tensor, columns: Sequence[Tensor]
) -> list[Tensor]:
    return list(_Widening.apply(backend, query, key, value, columns))


class _Widening(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        columns: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        ctx.width = query.size(-1)
        return tuple(backend(plain)(query, key, value, list(columns)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad[..., : ctx.width] for grad in grads), None
