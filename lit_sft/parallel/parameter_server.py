"""The parameter server: the first rank collects all gradients, and sends out the new weights.

Only that rank, the *server*, has optimizer state. It trains on records too, as the *workers* do.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel.base import SFTStrategy
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.gradients import as_messages, ensure
from lit_sft.storage.checkpoint import OptimizerState

_SERVER = 0


class ParameterServer(SFTStrategy, DDPStrategy):
    """Data parallelism through one rank. On more than one device, DDP's all-reduce is faster.

    Args:
        timeout: Seconds to wait for another process before giving up.
    """

    label = "a parameter server"
    is_unsharded = True

    def __init__(self, timeout: int = 1800) -> None:
        super().__init__(timeout=timedelta(seconds=timeout))

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.world_size, parameter_server=True)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        parameters = [p for p in parameters if p.requires_grad]
        weights = [p.detach() for p in parameters]
        if self.is_global_zero:
            norm = super().update(optimizer, max_norm)
            for message in as_messages(weights):
                for worker in range(1, self.world_size):
                    dist.send(message, worker)
        else:
            for message in as_messages(map(ensure, parameters)):
                dist.send(message, _SERVER)
            optimizer.zero_grad()
            optimizer.step()  # without gradients, this only lets Lightning count the step
            for message in as_messages(weights):
                dist.recv(message, _SERVER)
            norm = 0.0
        # Only the server has seen whether fp16 has overflowed, which changes the loss scale.
        if self._scaler:
            self._scaler.load_state_dict(self.broadcast(self._scaler.state_dict()))
        return self.broadcast(norm)

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Only the server gets here."""
        for total in as_messages(ensure(p) for p in parameters if p.requires_grad):
            received = torch.empty_like(total)
            for worker in range(1, self.world_size):
                dist.recv(received, worker)
                total += received
            total /= self.world_size

    def optimizer_step(self, optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_global_zero:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        # fp16's plugin would refuse a step that has no gradients to unscale.
        assert self.lightning_module is not None
        return Precision().optimizer_step(optimizer, self.lightning_module, closure)

    def write_optimizer(self, lm: CausalLM, state: OptimizerState) -> None:
        super().write_optimizer(lm, state if self.is_global_zero else replace(state, moments={}))
