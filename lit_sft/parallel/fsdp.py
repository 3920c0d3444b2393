"""FSDP: each process keeps a shard of every weight, and gathers one layer at a time."""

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

from lit_sft.device_memory import free_temporary_weights
from lit_sft.errors import UserError
from lit_sft.lazy import Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.head import Head
from lit_sft.parallel.base import ParallelDims, SFTStrategy, TrainingSettings
from lit_sft.parallel.parts import Part


def why_cannot_shard(lm: CausalLM) -> str | None:
    """Older releases shard only floating-point parameters. Bytes cannot pass as half-precision
    numbers, because a copy on a GPU need not keep the bits of a NaN."""
    if lm.four_bit and torch.__version__ < "2.13":
        return (
            f"The FSDP of torch {torch.__version__} cannot shard weights that are in four bits. "
            "Use --config zero3, or upgrade to torch 2.13."
        )
    return None


class FSDP(SFTStrategy, FSDPStrategy):
    """Fully sharded data parallelism.

    This uses torch's FSDP2. Lightning's own strategy uses FSDP1, in which a layer cannot mix
    trainable parameters in fp32 with frozen ones in bf16.

    Args:
        timeout: Seconds to wait for another process before giving up.
    """

    label = "FSDP"
    in_lockstep = True
    # Use the base `Strategy`'s property, because FSDPStrategy's accepts only an FSDPPrecision.
    precision_plugin: Any = Strategy.precision_plugin

    def __init__(self, timeout: int = 1800) -> None:
        super().__init__(timeout=timedelta(seconds=timeout))
        # Maps the plain tensors that the optimizer updates to FSDP's DTensors, which share their
        # memory. A tied weight has two DTensors.
        self._sharded: dict[nn.Parameter, list[Any]] = {}

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.world_size, stage=3)

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        free_temporary_weights(self.device)

    def check(self, lm: CausalLM, settings: TrainingSettings | None) -> None:
        if problem := why_cannot_shard(lm):
            raise UserError(problem)

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        embedding, head = lm.model.get_input_embeddings(), lm.head
        is_tied = embedding.weight is head.weight
        outer_units = [] if is_tied and not head.weight.requires_grad else [embedding, head]
        units = [*lm.layers, *outer_units, *_other_embeddings(lm)]
        unsharded = set(lm.parameters()) - {p for unit in units for p in unit.parameters()}
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(self.device.type, (self.world_size,)),
            ignored_params=unsharded | set(lm.added.values()),
            mp_policy=MixedPrecisionPolicy(lm.dtype, torch.float32, cast_forward_inputs=False),
        )
        self.parts = {}
        # Keyed by id, because a reference would keep the unsharded weight in memory.
        names = {id(p): name for name, p in lm.trainable.items() if name not in lm.added}
        for unit in units:
            lm.loader.fill(unit, self.device)
            trained = {path: names[id(p)] for path, p in unit.named_parameters() if id(p) in names}
            shard(unit, reshard_after_forward=True)
            for path, name in trained.items():
                self._register_shard(lm, name, unit.get_parameter(path))
        if outer_units and isinstance(head, Head):
            # The backward pass needs neither the embedding's weight nor that of a frozen head.
            embedding.set_unshard_in_backward(False)
            if not head.weight.requires_grad:
                lm.head.set_unshard_in_backward(False)
                head.register_forward_pre_hook(_gather_for_gradient_of_logits)
        # With a common root, each layer's backward pass prefetches the next layer's weights.
        shard(lm.decoder)

    def _register_shard(self, lm: CausalLM, name: str, sharded: Any) -> None:
        """Give the optimizer a plain tensor that shares the shard's memory.

        FSDP units cannot share a weight, so a tied weight is sharded twice and kept in sync.
        """
        if lm.trainable[name] not in self.parts:
            local = lm.trainable[name] = nn.Parameter(sharded.detach().to_local())
            rows = math.ceil(len(sharded) / self.world_size)  # as torch.chunk splits them
            first = self.global_rank * rows
            self.parts[local] = Part(
                sharded.shape, lambda t: t[first : first + rows], is_primary=True
            )
        self._sharded.setdefault(lm.trainable[name], []).append(sharded)

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Reduce the unsharded gradients. The backward passes have averaged the sharded ones."""
        super().reduce_gradients([p for p in parameters if p not in self._sharded])
        for local, copies in self._sharded.items():
            for sharded in copies:
                if sharded.grad is not None:
                    gradient, sharded.grad = sharded.grad.to_local(), None
                    local.grad = gradient if local.grad is None else local.grad.add_(gradient)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        norm = super().update(optimizer, max_norm)
        self._sync_tied_copies()
        return norm

    def write_trainable(self, lm: CausalLM, values: Tensors) -> None:
        super().write_trainable(lm, values)
        self._sync_tied_copies()

    @torch.no_grad()
    def _sync_tied_copies(self) -> None:
        for local, (_, *others) in self._sharded.items():
            for other in others:
                other.to_local().copy_(local)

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
    """Gemma 4 has a second token embedding, which can be as large as all its layers together."""
    first = lm.model.get_input_embeddings()
    others = (m for m in lm.decoder.children() if isinstance(m, nn.Embedding) and m is not first)
    return [module for module in others if module.num_embeddings >= first.num_embeddings]


def _gather_for_gradient_of_logits(head: Any, arguments: tuple[Tensor, ...]) -> None:
    """A loss that uses the logits does need the head's weight in its backward pass."""
    hidden, *targets = arguments
    if hidden.requires_grad and not targets:
        FSDPModule.set_unshard_in_backward(head, True)
