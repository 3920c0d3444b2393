"""Small exchanges between all processes. Every process must make the same call."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy

T = TypeVar("T")


def all_gather(strategy: Strategy, value: T) -> list[T]:
    """One value from each process."""
    world_size = getattr(strategy, "world_size", 1)
    if world_size == 1:
        return [value]
    gathered: list[Any] = [None] * world_size
    dist.all_gather_object(gathered, value)
    return gathered


def all_max(strategy: Strategy, value: int) -> int:
    tensor = torch.tensor(value, device=strategy.root_device)
    return int(strategy.reduce(tensor, reduce_op="max"))


def any_rank(strategy: Strategy, value: bool) -> bool:
    return bool(all_max(strategy, int(value)))
