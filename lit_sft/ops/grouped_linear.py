"""A linear layer with one matrix for each group of rows, as in a mixture of experts.

`x` is [rows, inputs], sorted by group, and `weights` is [groups, outputs, inputs], or [groups,
inputs, outputs] if it `is_transposed`. A group may be empty; its gradient is then zero.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.fused import Compiler

_ALIGNMENT = 16  # bytes, to which torch's kernel needs the rows of each matrix aligned
_CAPABILITIES_WITH_KERNEL = (9, 10)  # the H100 and the B200


@dataclass
class Groups:
    """All products of a layer share one `Groups`, so the host waits for the GPU at most once."""

    ends: Tensor  # the row at which each group ends, in int32
    rows: int

    @cached_property
    def filled(self) -> dict[int, slice]:
        """The rows of each group that has any. The host waits for the device here."""
        if self.ends.is_meta:  # a memory trace, for which one large group is the worst case
            return {0: slice(0, self.rows)}
        bounds = enumerate(pairwise([0, *self.ends.tolist()]))
        return {group: slice(start, end) for group, (start, end) in bounds if end > start}


def plain(x: Tensor, weights: Tensor, groups: Groups, is_transposed: bool = False) -> Tensor:
    matrices, filled = (weights.mT if is_transposed else weights).unbind(), groups.filled
    parts = x.split([rows.stop - rows.start for rows in filled.values()])
    return torch.cat([F.linear(part, matrices[g]) for part, g in zip(parts, filled, strict=True)])


def fast(
    _compiler: Compiler, x: Tensor, weights: Tensor, groups: Groups, is_transposed: bool = False
) -> Tensor:
    """This op has only matrix products, so there is nothing to compile."""
    return _GroupedLinear.apply(x, weights, groups, is_transposed)


def _can_use_grouped_mm(x: Tensor, weights: Tensor) -> bool:
    """On a GPU that lacks its kernel, `grouped_mm` waits for the device at each call, and also
    multiplies for empty groups."""
    if x.is_meta or any(size * x.element_size() % _ALIGNMENT for size in weights.shape[1:]):
        return False
    if not x.is_cuda:
        return True
    capability, _ = torch.cuda.get_device_capability(x.device)
    return x.dtype == torch.bfloat16 and capability in _CAPABILITIES_WITH_KERNEL


def _by_group(x: Tensor, matrices: Tensor, groups: Groups, use_grouped_mm: bool) -> Tensor:
    """Each group's rows times its matrix."""
    if use_grouped_mm:
        return F.grouped_mm(x, matrices, offs=groups.ends)
    result = x.new_empty(len(x), matrices.size(2))
    for group, rows in groups.filled.items():
        torch.mm(x[rows], matrices[group], out=result[rows])
    return result


def _weight_gradient(left: Tensor, right: Tensor, groups: Groups, use_grouped_mm: bool) -> Tensor:
    """For each group, its rows of `left`, transposed, times its rows of `right`."""
    if use_grouped_mm:
        return F.grouped_mm(left.T, right, offs=groups.ends)
    result = left.new_zeros(len(groups.ends), left.size(1), right.size(1))
    for group, rows in groups.filled.items():
        torch.mm(left[rows].T, right[rows], out=result[group])
    return result


class _GroupedLinear(torch.autograd.Function):
    """Saves `weights` itself for the backward pass. Autograd would save a transposed view, which
    would keep ZeRO-3 from freeing the gathered weights."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, groups: Groups, is_transposed: bool
    ) -> Tensor:
        ctx.is_transposed = is_transposed
        ctx.groups, ctx.use_grouped_mm = groups, _can_use_grouped_mm(x, weights)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        return _by_group(x, weights if is_transposed else weights.mT, groups, ctx.use_grouped_mm)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        upstream = upstream.contiguous()
        grad_x = grad_weights = None
        if ctx.needs_input_grad[0]:
            matrices = weights.mT if ctx.is_transposed else weights
            grad_x = _by_group(upstream, matrices, ctx.groups, ctx.use_grouped_mm)
        if ctx.needs_input_grad[1]:
            left, right = (x, upstream) if ctx.is_transposed else (upstream, x)
            grad_weights = _weight_gradient(left, right, ctx.groups, ctx.use_grouped_mm)
        return grad_x, grad_weights, None, None
