"""A process's part of a trainable parameter that its strategy splits."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_sft.models.nn.head import Cut


@dataclass(frozen=True)
class Part:
    """The parameter's gradient and optimizer state are split in the same way."""

    whole_shape: torch.Size
    view: Cut  # from a whole tensor to a view of the numbers that this process holds
    # Several processes may hold the same numbers. For a norm or a checkpoint, one of them counts.
    counts: bool


Parts = dict[nn.Parameter, Part]  # a parameter that has none is whole in every process


def whole_shape(own: Tensor, part: Part | None) -> torch.Size:
    return part.whole_shape if part else own.shape


def gather(own: Tensor, part: Part | None) -> Tensor:
    """The whole tensor, as a copy on the host. Every process must make this call."""
    if part is None:
        return own.detach().to("cpu", copy=True)
    whole = own.new_zeros(part.whole_shape)
    if part.counts:
        place = part.view(whole)
        place.copy_(own.detach().view_as(place))
    dist.all_reduce(whole)
    return whole.cpu()


def take(whole: Tensor, parameter: nn.Parameter, part: Part | None) -> Tensor:
    """This process's numbers of a tensor that goes with `parameter`."""
    return part.view(whole).reshape(parameter.shape) if part else whole
