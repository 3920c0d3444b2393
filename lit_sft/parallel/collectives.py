"""Small exchanges between all processes. Every process must make the same call."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy

from lit_sft.errors import UserError

T = TypeVar("T")


def world_size(strategy: Strategy) -> int:
    """Lightning's base class has no such attribute."""
    return getattr(strategy, "world_size", 1)


def all_gather(strategy: Strategy, value: T) -> list[T]:
    """One value from each process."""
    if world_size(strategy) == 1:
        return [value]
    gathered: list[Any] = [None] * world_size(strategy)
    dist.all_gather_object(gathered, value)
    return gathered


def on_first_rank(strategy: Strategy, work: Callable[[], T]) -> T:
    """The first process does the work. All get its result, or raise its error."""
    outcome: Any = None
    if strategy.is_global_zero:
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    outcome = strategy.broadcast(outcome)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def as_on_first_rank(strategy: Strategy, value: T, version: Hashable) -> T:
    """For what each process has read from a file that a running `fit` may replace meanwhile."""
    if len(set(all_gather(strategy, version))) == 1:
        return value
    return strategy.broadcast(value)


def all_max(strategy: Strategy, value: int) -> int:
    if world_size(strategy) == 1:
        return value
    tensor = torch.tensor(value, device=strategy.root_device)
    return int(strategy.reduce(tensor, reduce_op="max"))


def any_rank(strategy: Strategy, value: bool) -> bool:
    return bool(all_max(strategy, int(value)))
