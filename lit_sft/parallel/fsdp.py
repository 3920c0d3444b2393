"""FSDP: each process keeps a slice of every weight, and gathers one layer at a time."""

import math
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning import pytorch as pl
from lightning.pytorch.strategies import FSDPStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from lit_sft.device_memory import free_gathered_layers
from lit_sft.lazy import Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.head import Head
from lit_sft.parallel.base import ParallelDims, SFTStrategy
from lit_sft.parallel.parts import Part


class FSDP(SFTStrategy, FSDPStrategy):
    """Fully sharded data parallelism.

    It is torch's FSDP2. In the FSDP1 of Lightning's own strategy, fp32 trainable parameters
    cannot share a layer with frozen ones in bf16.

    Args:
        timeout: Seconds to wait for another process before giving up.
    """

    label = "FSDP"
    in_lockstep = True
    # FSDPStrategy's setter accepts only FSDPPrecision, so the plain Strategy's is used.
    precision_plugin: Any = Strategy.precision_plugin

    def __init__(self, timeout: int = 1800) -> None:
        super().__init__(timeout=timedelta(seconds=timeout))
        # FSDP's parameters are DTensors. The optimizer gets plain ones that share their memory.
        self._sharded: dict[nn.Parameter, list[Any]] = {}  # two of them for a tied weight

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.world_size, stage=3)

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        free_gathered_layers(self.device)

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        embedding, head = lm.model.get_input_embeddings(), lm.head
        is_tied = embedding.weight is head.weight
        ends = [] if is_tied and not head.weight.requires_grad else [embedding, head]
        units = [*lm.layers, *ends, *_other_embeddings(lm)]
        whole = set(lm.parameters()) - {p for unit in units for p in unit.parameters()}
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(self.device.type, (self.world_size,)),
            ignored_params=whole | set(lm.added.values()),
            mp_policy=MixedPrecisionPolicy(lm.dtype, torch.float32, cast_forward_inputs=False),
        )
        self.parts = {}
        # By id, since a reference would keep the whole weight in memory.
        names = {id(p): name for name, p in lm.trainable.items() if name not in lm.added}
        for unit in units:
            lm.loader.fill(unit, self.device)
            trained = {path: names[id(p)] for path, p in unit.named_parameters() if id(p) in names}
            shard(unit, reshard_after_forward=True)
            for path, name in trained.items():
                self._keep_shard(lm, name, unit.get_parameter(path))
        if ends and isinstance(head, Head):
            # The backward passes of the embedding and of a frozen head's loss read no weights.
            embedding.set_unshard_in_backward(False)
            if not head.weight.requires_grad:
                lm.head.set_unshard_in_backward(False)
                head.register_forward_pre_hook(_gather_for_gradient_of_logits)
        # A common root lets a layer's backward pass fetch the next one's weights.
        shard(lm.decoder)

    def _keep_shard(self, lm: CausalLM, name: str, sharded: Any) -> None:
        """Units cannot share a weight, so a tied one is sharded twice, and kept equal."""
        if lm.trainable[name] not in self.parts:
            own = lm.trainable[name] = nn.Parameter(sharded.detach().to_local())
            rows = math.ceil(len(sharded) / self.world_size)  # as torch.chunk deals them
            first = self.global_rank * rows
            self.parts[own] = Part(sharded.shape, lambda t: t[first : first + rows], counts=True)
        self._sharded.setdefault(lm.trainable[name], []).append(sharded)

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """The backward passes have averaged those of the shards."""
        super().reduce_gradients([p for p in parameters if p not in self._sharded])
        for own, copies in self._sharded.items():
            for sharded in copies:
                if sharded.grad is not None:
                    gradient, sharded.grad = sharded.grad.to_local(), None
                    own.grad = gradient if own.grad is None else own.grad.add_(gradient)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        norm = super().update(optimizer, max_norm)
        self._equalize_copies()
        return norm

    def write_trainable(self, lm: CausalLM, values: Tensors) -> None:
        super().write_trainable(lm, values)
        self._equalize_copies()

    @torch.no_grad()
    def _equalize_copies(self) -> None:
        for own, (_, *others) in self._sharded.items():
            for other in others:
                other.to_local().copy_(own)

    def keep_gathered(self, lm: CausalLM, keep: bool) -> None:
        for unit in lm.modules():
            if isinstance(unit, FSDPModule) and unit is not lm.decoder:
                unit.set_reshard_after_forward(not keep, recurse=False)
                if not keep:
                    unit.reshard()

    def release(self) -> None:
        super().release()
        self._sharded = {}


def _other_embeddings(lm: CausalLM) -> list[nn.Module]:
    """Gemma 4 has a second one by token, which can be as large as all its layers."""
    first = lm.model.get_input_embeddings()
    others = (m for m in lm.decoder.children() if isinstance(m, nn.Embedding) and m is not first)
    return [module for module in others if module.num_embeddings >= first.num_embeddings]


def _gather_for_gradient_of_logits(head: Any, arguments: tuple[Tensor, ...]) -> None:
    """A loss that asks for the logits themselves does need the head in its backward pass."""
    hidden, *targets = arguments
    if hidden.requires_grad and not targets:
        FSDPModule.set_unshard_in_backward(head, True)
