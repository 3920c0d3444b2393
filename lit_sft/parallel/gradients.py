"""Reducing gradients across processes, and clipping them."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_sft.parallel.parts import Parts

_BUCKET_SIZE = 1 << 22  # elements


def ensure(parameter: nn.Parameter) -> Tensor:
    """Return the parameter's gradient, which is set to zeros if this process has not used it."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def all_reduce(
    parameters: Iterable[nn.Parameter], divisor: int = 1, group: dist.ProcessGroup | None = None
) -> None:
    """Sum the gradients and divide them by `divisor`, in place, to avoid a second copy."""
    if dist.get_world_size(group) == 1:
        return
    for message in as_messages(map(ensure, parameters)):
        dist.all_reduce(message.div_(divisor), group=group)


def as_messages(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Join small tensors, to be sent together. Changes to a message are copied back to them."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1:
            yield bucket[0]
            continue
        yield (message := torch.cat([tensor.flatten() for tensor in bucket]))
        parts = message.split([tensor.numel() for tensor in bucket])
        for tensor, part in zip(bucket, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET_SIZE:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket


def clip(
    parameters: list[nn.Parameter],
    parts: Parts,
    max_norm: float | None,
    scaler: torch.amp.GradScaler | None,
) -> Tensor:
    """Return the global norm before clipping. It is not finite if fp16 has overflowed."""
    unsharded = [p.grad for p in parameters if p not in parts and p.grad is not None]
    norm = nn.utils.get_total_norm(unsharded)
    if parts:
        local = [ensure(p) for p in parameters if p in parts and parts[p].is_primary]
        squares = nn.utils.get_total_norm(local).square().to(parameters[0].device)
        dist.all_reduce(squares)
        norm = (squares + norm.square()).sqrt()
    if scaler:  # Lightning unscales the gradients only later, in `optimizer.step`
        norm /= scaler.get_scale()
    if max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    if scaler and parts and not norm.isfinite():
        # All processes must skip the step, but each scaler sees only its own process's gradients.
        for parameter in parameters:
            ensure(parameter).fill_(math.nan)
    return norm
