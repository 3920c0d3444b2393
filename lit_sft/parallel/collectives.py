"""Collectives for small values. Every process must make the same call, in the same order."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy

from lit_sft.errors import UserError
from lit_sft.lazy import LazyTensors, ShardedTensors

T = TypeVar("T")
V = TypeVar("V")


def world_size(strategy: Strategy) -> int:
    """The number of processes. Lightning's base `Strategy` has no `world_size`."""
    return getattr(strategy, "world_size", 1)


def all_gather(strategy: Strategy, value: T) -> list[T]:
    """One value from each process."""
    if world_size(strategy) == 1:
        return [value]
    gathered: list[Any] = [None] * world_size(strategy)
    dist.all_gather_object(gathered, value)
    return gathered


def on_first_rank(strategy: Strategy, work: Callable[[], T]) -> T:
    """The first process does the work. All processes get its result, or raise its error."""
    outcome: Any = None
    if strategy.is_global_zero:
        try:
            outcome = work()
        except UserError as error:
            strategy.broadcast(UserError(str(error)))  # a subclass may not survive pickling
            raise
    outcome = strategy.broadcast(outcome)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def read_on_first_rank(strategy: Strategy, value: V, work: Callable[[V], T]) -> T | None:
    """The first process calls `work(value)`, and may read the sharded tensors in `value` freely.

    `value` is a mapping of tensors, or dictionaries with such mappings in them. The other
    processes help to gather each tensor that the first one asks for, and return None.
    """
    sharded: list[ShardedTensors] = []

    def request(index: int, name: str) -> torch.Tensor:
        strategy.broadcast((index, name))
        return sharded[index].gather(name)

    def readable(part: Any) -> Any:
        if isinstance(part, ShardedTensors):
            sharded.append(part)
            return LazyTensors(part.layout, partial(request, len(sharded) - 1))
        return {key: readable(item) for key, item in part.items()} if type(part) is dict else part

    value = readable(value)
    if not sharded:
        return work(value) if strategy.is_global_zero else None
    if strategy.is_global_zero:
        results: list[T] = []
        on_first_rank(strategy, lambda: results.append(work(value)))  # its broadcast ends the loop
        return results[0]
    while isinstance(message := strategy.broadcast(None), tuple):
        with suppress(UserError):  # the first process gets the same error, and will send it
            sharded[message[0]].gather(message[1])
    if isinstance(message, UserError):
        raise message
    return None


def as_on_first_rank(strategy: Strategy, value: T, version: Hashable) -> T:
    """Make the processes agree on a `value` that each has read from a file.

    A running `fit` may have replaced that file between two reads.
    """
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
