"""Strategies that keep an unsharded model in each process.

Gradients are averaged after all ranks have finished their backward passes, so a rank that runs out
of memory can repeat its passes alone. torch's DDP wrapper averages during the last pass instead,
and keeps a second copy of all gradients, so it is used only if a communication hook needs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from lightning import pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from lit_sft.parallel.base import Parallelism, SFTStrategy


class SingleDevice(SFTStrategy, SingleDeviceStrategy):
    label = "one process"
    is_unsharded = True


class DDP(SFTStrategy, DDPStrategy):
    """Data parallelism.

    Args:
        timeout: Seconds to wait for another process before giving up.
        find_unused_parameters: Set this if you use a communication hook, and a pack may skip a
            trainable layer.
    """

    label = "DDP"
    is_unsharded = True

    def __init__(self, timeout: int = 1800, find_unused_parameters: bool = False) -> None:
        # Every process loads the same weights, so there is no need to broadcast them.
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


class LightningStrategyAdapter(Parallelism):
    """Presents Lightning's single-device or DDP strategy, under its Trainer, as a `Parallelism`."""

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
        # The model has its own autocast. Lightning's would also cover the backward pass.
        with super().accumulate(is_last), torch.autocast(self.device.type, enabled=False):
            yield
