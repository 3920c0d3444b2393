"""A whole model in each process."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning import pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lit_sft.parallel.base import Parallelism
from lit_sft.parallel.strategy import SFTStrategy


class SingleDevice(SFTStrategy, SingleDeviceStrategy):
    label = "one process"
    holds_whole_model = True

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """There is no other process."""


class DDP(SFTStrategy, DDPStrategy):
    """Data parallelism.

    Args:
        timeout: Seconds to wait for another process before giving up.
        find_unused_parameters: Needed if a loss of your own can leave a trainable layer out.
    """

    label = "DDP"
    holds_whole_model = True

    def __init__(self, timeout: int = 1800, find_unused_parameters: bool = False) -> None:
        # Each process has read the same weights, so none need be sent.
        super().__init__(
            timeout=timedelta(seconds=timeout),
            find_unused_parameters=find_unused_parameters,
            init_sync=False,
            broadcast_buffers=False,
        )

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        module: Any = trainer.lightning_module
        # torch's wrapper keeps a second copy of all gradients, which only an adapter can afford.
        # It also needs each pack to reach all that trains, which only our own layers promise.
        suits = module.lm.has_own_layers and not module.lm.trains_base_weights
        if trainer.training and (suits or self._ddp_comm_hook):  # a hook cannot do without it
            self.configure_ddp()

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Unless torch's wrapper has done it, during the last backward pass."""
        if not isinstance(self.model, DistributedDataParallel):
            super().reduce_gradients(parameters)


class Stock(Parallelism):
    """Lightning's own strategy for one device or DDP, under Lightning's own Trainer."""

    label = "Lightning's strategy"
    holds_whole_model = True

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    @property
    def strategy(self) -> Strategy:
        return self._strategy

    @contextmanager
    def accumulate(self, is_last: bool) -> Iterator[None]:
        # Lightning's autocast would reach the backward pass too. The model has its own.
        with super().accumulate(is_last), torch.autocast(self.device.type, enabled=False):
            yield

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Under DDP, torch's wrapper has done it."""
