"""An unsharded model in each process.

Gradients are averaged once all ranks have finished their backward passes, so a rank that runs out
of memory can repeat its own. torch's DDP wrapper, which averages during the last pass and keeps a
second copy of all gradients, does that only where a communication hook needs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from lightning import pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import nn

from lit_sft.parallel.base import Parallelism, SFTStrategy


class SingleDevice(SFTStrategy, SingleDeviceStrategy):
    label = "one process"
    is_unsharded = True


class DDP(SFTStrategy, DDPStrategy):
    """Data parallelism.

    Args:
        timeout: Seconds to wait for another process before giving up.
        find_unused_parameters: Needed if there is a communication hook, and a pack can leave a
            trainable layer out.
    """

    label = "DDP"
    is_unsharded = True

    def __init__(self, timeout: int = 1800, find_unused_parameters: bool = False) -> None:
        # Each process has read the same weights, so none need be sent.
        super().__init__(
            timeout=timedelta(seconds=timeout),
            find_unused_parameters=find_unused_parameters,
            init_sync=False,
            broadcast_buffers=False,
        )

    @property
    def hooks_gradients(self) -> bool:
        return self._ddp_comm_hook is not None

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        if trainer.training and self.hooks_gradients:
            self.configure_ddp()

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        if not self.hooks_gradients:
            super().reduce_gradients(parameters)


class LightningStrategyAdapter(Parallelism):
    """Lightning's own strategy for one device or DDP, under Lightning's own Trainer."""

    label = "Lightning's strategy"
    is_unsharded = True

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    @property
    def strategy(self) -> Strategy:
        return self._strategy

    @property
    def hooks_gradients(self) -> bool:
        return getattr(self._strategy, "_ddp_comm_hook", None) is not None

    @contextmanager
    def accumulate(self, is_last: bool) -> Iterator[None]:
        # Lightning's autocast would reach the backward pass too. The model has its own.
        with super().accumulate(is_last), torch.autocast(self.device.type, enabled=False):
            yield

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        if not self.hooks_gradients:
            super().reduce_gradients(parameters)
