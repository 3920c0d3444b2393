"""The part of a split trainable parameter that one process holds."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_sft.models.nn.head import Cut


@dataclass(frozen=True)
class Part:
    """Where a process's values lie in a parameter, and in its gradient and optimizer state."""

    unsharded_shape: torch.Size
    view: Cut  # maps an unsharded tensor to a view of the values that this process holds
    # Several processes may hold the same values. Only the primary copy counts towards a gradient
    # norm or a checkpoint.
    is_primary: bool


Parts = dict[nn.Parameter, Part]  # parameters that are not listed are unsharded in every process


def gather(local: Tensor, part: Part | None) -> Tensor:
    """Return a copy of the unsharded tensor on the host. This is a collective."""
    if part is None:
        return local.detach().to("cpu", copy=True)
    unsharded = local.new_zeros(part.unsharded_shape)
    if part.is_primary:
        view = part.view(unsharded)
        view.copy_(local.detach().view_as(view))
    dist.all_reduce(unsharded)
    return unsharded.cpu()


def take(unsharded: Tensor, parameter: nn.Parameter, part: Part | None) -> Tensor:
    """Return this process's part of an unsharded value or optimizer state of `parameter`."""
    return part.view(unsharded).reshape(parameter.shape) if part else unsharded
