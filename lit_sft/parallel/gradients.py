"""Averaging and clipping the gradients of parameters that every process holds whole."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def all_reduce(parameters: list[nn.Parameter], data_ranks: int) -> None:
    """One all-reduce for all. A process adds zeros for the parts that it did not compute."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    flat /= data_ranks
    parts = flat.split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.view_as(parameter)


def clip(
    parameters: list[nn.Parameter], max_norm: float | None, scaler: torch.amp.GradScaler | None
) -> Tensor:
    """Returns the norm from before. It is not finite if fp16 has overflowed."""
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if scaler:  # Lightning takes the loss scale out of the gradients only in `optimizer.step`
        norm /= scaler.get_scale()
    if max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
