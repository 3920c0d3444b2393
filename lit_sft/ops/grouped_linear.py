"""A linear layer with one matrix for each group of rows, as in a mixture of experts.

`x` is [rows, inputs], sorted by group, and `weights` is [groups, outputs, inputs]. A group may be
empty; its gradient is then zero.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.compiling import Backend

_ALIGNMENT = 16  # bytes, to which torch's kernel needs the rows of each matrix aligned
_GENERATIONS_WITH_KERNEL = (9, 10)  # the compute capabilities of the H100 and the B200


@dataclass
class Groups:
    """All products of one layer share one of these, so that the host waits at most once."""

    ends: Tensor  # the row at which each group ends, in int32
    rows: int

    @cached_property
    def filled(self) -> dict[int, slice]:
        """The rows of each group that has any. The host waits for the device here."""
        if self.ends.is_meta:  # a memory trace, for which one large group is the worst case
            return {0: slice(0, self.rows)}
        bounds = enumerate(pairwise([0, *self.ends.tolist()]))
        return {group: slice(start, end) for group, (start, end) in bounds if end > start}


def plain(x: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    matrices, filled = weights.unbind(), groups.filled
    parts = x.split([rows.stop - rows.start for rows in filled.values()])
    return torch.cat([F.linear(part, matrices[g]) for part, g in zip(parts, filled, strict=True)])


def fast(_backend: Backend, x: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """It has only matrix products, so there is nothing to compile."""
    return _GroupedLinear.apply(x, weights, groups)


def _suits_one_call(x: Tensor, weights: Tensor) -> bool:
    """On other GPUs, `grouped_mm` waits for the device at each call, and multiplies for empty
    groups too."""
    if x.is_meta or any(size * x.element_size() % _ALIGNMENT for size in weights.shape[1:]):
        return False
    if not x.is_cuda:
        return True
    generation, _ = torch.cuda.get_device_capability(x.device)
    return x.dtype == torch.bfloat16 and generation in _GENERATIONS_WITH_KERNEL


def _by_group(x: Tensor, matrices: Tensor, groups: Groups, in_one_call: bool) -> Tensor:
    """Each group's rows times its matrix."""
    if in_one_call:
        return F.grouped_mm(x, matrices, offs=groups.ends)
    result = x.new_empty(len(x), matrices.size(2))
    for group, rows in groups.filled.items():
        torch.mm(x[rows], matrices[group], out=result[rows])
    return result


def _weight_gradient(upstream: Tensor, x: Tensor, groups: Groups, in_one_call: bool) -> Tensor:
    if in_one_call:
        return F.grouped_mm(upstream.T, x, offs=groups.ends)
    result = x.new_zeros(len(groups.ends), upstream.size(1), x.size(1))
    for group, rows in groups.filled.items():
        torch.mm(upstream[rows].T, x[rows], out=result[group])
    return result


class _GroupedLinear(torch.autograd.Function):
    """Keeps `weights` itself for the backward pass. Autograd would keep a transposed view, and so
    hold on to all that ZeRO-3 has gathered."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        ctx.groups, ctx.in_one_call = groups, _suits_one_call(x, weights)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        return _by_group(x, weights.mT, groups, ctx.in_one_call)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        upstream = upstream.contiguous()
        of_x = of_weights = None
        if ctx.needs_input_grad[0]:
            of_x = _by_group(upstream, weights, ctx.groups, ctx.in_one_call)
        if ctx.needs_input_grad[1]:
            of_weights = _weight_gradient(upstream, x, ctx.groups, ctx.in_one_call)
        return of_x, of_weights, None
