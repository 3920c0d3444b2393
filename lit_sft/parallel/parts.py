"""The part of a split trainable parameter that one process holds."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_sft.models.nn.token_rows import Cut


@dataclass(frozen=True)
class Part:
    """Where a process's values lie in a parameter, and in its gradient and optimizer state."""

    unsharded_shape: torch.Size
    view: Cut  # maps an unsharded tensor to a view of the values that this process holds
    # Several processes may hold the same values. Only the primary copy counts towards a gradient
    # norm or a checkpoint.
    is_primary: bool
    # If those values are sharded further, the rows of them that this process holds
    rows: slice = field(default_factory=lambda: slice(None))


Parts = dict[nn.Parameter, Part]  # parameters that are not listed are unsharded in every process


def gather(local: Tensor, part: Part | None) -> Tensor:
    """Return a copy of the unsharded tensor on the host. This is a collective."""
    if part is None:
        return local.detach().to("cpu", copy=True)
    unsharded = local.new_zeros(part.unsharded_shape)
    if part.is_primary:
        view = part.view(unsharded)
        values = view.reshape(-1, *local.shape[1:])
        values[part.rows] = local.detach()
        if values.data_ptr() != view.data_ptr():  # reshaping has copied a view of several sections
            view.copy_(values.view_as(view))
    dist.all_reduce(unsharded)
    return unsharded.cpu()


def take(unsharded: Tensor, parameter: nn.Parameter, part: Part | None) -> Tensor:
    """Return this process's part of an unsharded value or optimizer state of `parameter`."""
    if part is None:
        return unsharded
    return part.view(unsharded).reshape(-1, *parameter.shape[1:])[part.rows]
