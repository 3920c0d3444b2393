"""Summing gradients over processes, and clipping them."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_sft.parallel.parts import Parts

_BUCKET = 1 << 22  # numbers; smaller gradients are copied together, to be sent at once


def of(parameter: nn.Parameter) -> Tensor:
    """A process that has not used a parameter adds zeros to its gradient."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def all_reduce(
    parameters: Iterable[nn.Parameter], divisor: int = 1, group: dist.ProcessGroup | None = None
) -> None:
    """In place, so that it takes no second copy of all gradients."""
    if dist.get_world_size(group) == 1:
        return
    for bucket in _buckets(map(of, parameters)):
        if len(bucket) == 1:
            dist.all_reduce(bucket[0].div_(divisor), group=group)
            continue
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat.div_(divisor), group=group)
        sums = flat.split([gradient.numel() for gradient in bucket])
        for gradient, total in zip(bucket, sums, strict=True):
            gradient.copy_(total.view_as(gradient))


def _buckets(gradients: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and size + gradient.numel() > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.numel()
    if bucket:
        yield bucket


def clip(
    parameters: list[nn.Parameter],
    parts: Parts,
    max_norm: float | None,
    scaler: torch.amp.GradScaler | None,
) -> Tensor:
    """Returns the norm from before, over all processes. It is not finite if fp16 has overflowed."""
    whole = [p.grad for p in parameters if p not in parts and p.grad is not None]
    norm = nn.utils.get_total_norm(whole)
    if parts:
        own = [of(p) for p in parameters if p in parts and parts[p].counts]
        squares = nn.utils.get_total_norm(own).square().to(parameters[0].device)
        dist.all_reduce(squares)
        norm = (squares + norm.square()).sqrt()
    if scaler:  # Lightning takes the loss scale out of the gradients only in `optimizer.step`
        norm /= scaler.get_scale()
    if max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    if scaler and parts and not norm.isfinite():
        # Each process's scaler looks at its own gradients, and all must skip the step.
        for parameter in parameters:
            of(parameter).fill_(math.nan)
    return norm
