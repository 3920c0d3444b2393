"""The two ways to run the pure functions of which a fast op is made.

A fast op states its own backward pass, so torch.compile never sees autograd, a module or a
strategy's hooks. It sees a function from tensors to tensors, the same on CPU and GPU.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Backend = Callable[[Function], Function]


def eager(function: Function) -> Function:
    return function


@cache
def compiled(function: Function) -> Function:
    """One graph serves any number of tokens, which is the first argument's first dimension."""
    graph = torch.compile(function, dynamic=True)

    def run(first: Tensor, *others: Any) -> Any:
        if len(first) < 2:  # torch would compile again for sizes 0 and 1
            return function(first, *others)
        # It would also compile again for each state of autocast and of requires_grad.
        arguments = map(_detached, (first, *others))
        with torch.autocast(first.device.type, enabled=False, cache_enabled=False):
            return graph(*arguments)

    return run


def _detached(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value
