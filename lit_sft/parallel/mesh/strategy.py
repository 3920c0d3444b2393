"""The strategy for any mesh. `FSDP` and `ModelParallel` differ only in their defaults.

pipeline   The ranks hold different layers, and pass activations on.
replicate  They hold the same weights, and train on different records.
shard      They hold different rows of each weight, and train on different records.
context    They hold different tokens of the same records. See models/nn/split_tokens.py.
tensor     They hold different heads, and different columns of the MLP.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning import pytorch as pl
from lightning.pytorch.strategies import FSDPStrategy, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.data.batches.packing import Pack
from lit_sft.device_memory import free_temporary_weights
from lit_sft.errors import UserError, at_least, require
from lit_sft.lazy import Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.token_rows import uncut
from lit_sft.models.pretrained.loader import materialize
from lit_sft.parallel import gradients
from lit_sft.parallel.base import SFTStrategy, TrainingSettings, WithPenalty
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.mesh import pipeline, tensor
from lit_sft.parallel.mesh.groups import Group, Mesh
from lit_sft.parallel.mesh.layout import ShardChoice, mesh_dims, why_cannot_split
from lit_sft.parallel.mesh.sharding import Sharding
from lit_sft.parallel.parts import Part


class _Reduction(NamedTuple):
    """Gradients that each step sums over a group of ranks, and divides by `divisor`."""

    weights: list[nn.Parameter]
    divisor: int
    group: dist.ProcessGroup


class MeshStrategy(SFTStrategy, FSDPStrategy):
    """Splits a job along the axes of one mesh. The devices that are left over are replicas.

    Args:
        tensor: How many devices split each layer. They should be on one node.
        pipeline: How many stages the layers are divided into.
        sequence: Also split the activations between blocks, by token. Needs `tensor` above 1.
        timeout: Seconds to wait for another process before giving up.
        context: How many devices split the tokens of each micro-batch.
        shard: How many data-parallel ranks share one copy of the weights: a number, all, or node
            for as many as one node holds. With null, nothing is sharded.
    """

    # Use the base `Strategy`'s property, because FSDPStrategy's accepts only an FSDPPrecision.
    precision_plugin: Any = Strategy.precision_plugin

    def __init__(
        self,
        tensor: int = 1,
        pipeline: int = 1,
        sequence: bool = False,
        timeout: int = 1800,
        *,
        context: int = 1,
        shard: ShardChoice = None,
    ) -> None:
        at_least(1, "trainer.strategy", tensor=tensor, pipeline=pipeline, context=context)
        at_least(1, "trainer.strategy", shard=None if isinstance(shard, str) else shard)
        require(
            not isinstance(shard, str) or shard in ("all", "node"),
            f"trainer.strategy.shard is {shard}. Set it to a number, all or node.",
        )
        require(tensor > 1 or not sequence, "trainer.strategy.sequence needs --config tp.")
        self.shard, self.context, self.tensor, self.pipeline = shard, context, tensor, pipeline
        self.sequence = sequence
        self._sharding: Sharding | None = None
        self._gathers_once = False
        self._reductions: list[_Reduction] = []
        super().__init__(timeout=timedelta(seconds=timeout))

    def dims_on(self, devices: int, per_node: int) -> ParallelDims:
        sizes = self.shard, self.context, self.tensor, self.pipeline
        return mesh_dims(devices, per_node, *sizes, self.sequence)

    def set_world_ranks(self) -> None:
        """The Trainer's constructor calls this, so a wrong count of devices is refused at once."""
        super().set_world_ranks()
        dims = self._dims = self.dims_on(self.world_size, self.num_processes)
        self.in_lockstep = dims.stage == 3
        used = " × ".join(f"{axis} {size}" for axis, size in dims.axes.items() if size > 1)
        self.label = used or "one process"
        if dims.stage:
            self.label = "FSDP" if dims.shard == dims.devices else f"FSDP with {used}"

    @property
    def dims(self) -> ParallelDims:
        return self._dims

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(self.dims, self.device.type)

    @property
    def model_group(self) -> dist.ProcessGroup | None:
        ranks = self._mesh.along("pipeline", "context", "tensor")
        return ranks.get_group() if ranks else None

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        if self.dims.stage:
            free_temporary_weights(self.device)

    def check(self, lm: CausalLM, settings: TrainingSettings | None) -> None:
        if problem := why_cannot_split(lm, self.dims):
            raise UserError(problem)

    # Loading

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        # Only names are kept across the sharding. A weight itself would stay unsharded in memory.
        parts, summed = self._split(lm)
        mesh, dims = self._mesh, self.dims
        if ranks := mesh.along(*dims.sharded_axes):
            self._sharding = Sharding(lm, ranks, self.device)
        self._gathers_once = dims.gathers_once(lm.trainable_size, lm.frozen_size)

        # A weight that no axis has split needs no part, and is reduced over all ranks.
        rows = self._sharding.rows if self._sharding else {}
        splits_layers, self.parts = dims.tensor * dims.pipeline > 1, {}
        for name, part in parts.items():
            weight = lm.trainable[name]
            if weight in rows:
                self.parts[weight] = replace(part, rows=rows[weight])
            elif splits_layers:
                is_copy = mesh.rank("shard") > 0 or mesh.rank("context") > 0
                self.parts[weight] = replace(part, is_primary=part.is_primary and not is_copy)

        self._reductions = [
            _Reduction([lm.trainable[name] for name in names], 1, group)
            for group, names in summed.items()
        ]
        if ranks := mesh.along("replicate"):
            self._reductions.append(_Reduction(list(rows), ranks.size(), ranks.get_group()))
        if splits_layers and (ranks := mesh.along("replicate", "shard", "context")):
            unsharded = [weight for weight in self.parts if weight not in rows]
            self._reductions.append(_Reduction(unsharded, dims.data, ranks.get_group()))

    def _split(self, lm: CausalLM) -> tuple[dict[str, Part], dict[dist.ProcessGroup, list[str]]]:
        """Split the empty model by stage, by head and by token.

        Returns this rank's part of each base weight that trains, and the weights whose gradients
        must be summed over a group, because each of its ranks computes only a term.
        """
        mesh, slices = self._mesh, tensor.Slices()
        embedding = lm.model.get_input_embeddings().weight
        # The first and the last stage each hold a copy of a tied embedding.
        is_shared = self.pipeline > 1 and embedding is lm.head.weight and embedding.requires_grad
        end_stages = mesh.end_stages if is_shared else None
        if stages := mesh.along("pipeline"):
            pipeline.keep_own_stage(lm, stages)
        if heads := mesh.along("tensor"):
            slices = tensor.split(lm, Group(heads), self.sequence)
        if stages:  # this must follow the tensor split, which replaces the head
            pipeline.share_results(lm, stages)
        if tokens := mesh.along("context"):
            lm.context_group = Group(tokens)

        parts, summed, held = {}, defaultdict(list), set(lm.parameters())
        for name, weight in lm.trainable.items():
            if name in lm.added:
                continue
            shape = lm.trainable_shapes[name]
            if weight not in held:
                # Replace another stage's weight with a single zero. Every stage then has optimizer
                # state under the same names, and a gradient in which to detect an overflow.
                materialize(weight, torch.zeros(1, device=self.device))
                parts[name] = Part(shape, lambda tensor: tensor.flatten()[:1], is_primary=False)
                continue
            is_copy = mesh.rank("replicate") > 0
            is_copy |= mesh.rank("tensor") > 0 and weight not in slices.views
            if heads and weight in slices.summed:
                summed[heads.get_group()].append(name)
            if end_stages and weight is embedding:
                summed[end_stages].append(name)
                is_copy |= mesh.rank("pipeline") > 0
            parts[name] = Part(shape, slices.views.get(weight, uncut), is_primary=not is_copy)
        return parts, summed

    # A step

    @contextmanager
    def step_context(self, lm: CausalLM) -> Iterator[None]:
        if self._gathers_once:
            self.keep_gathered(lm, True)
        with super().step_context(lm):
            yield
        if self._gathers_once:
            self.keep_gathered(lm, False)

    def accumulate(self, is_last: bool) -> AbstractContextManager[Any]:
        if self._sharding and self._gathers_once:
            self._sharding.defer_reduction(not is_last)
        return nullcontext()

    def run_pipeline(
        self,
        lm: CausalLM,
        packs: list[Pack],
        pack_loss: Callable[..., Tensor],
        with_penalty: WithPenalty,
        weight: float,
    ) -> Tensor:
        stages = self._mesh.along("pipeline")
        assert stages is not None
        return pipeline.run(self, lm, packs, stages, pack_loss, with_penalty, weight)

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Replicas exchange their shards here, and so cross the network only once a step."""
        if self._sharding:  # FSDP has averaged over the context-parallel ranks, which must add up
            self._sharding.take_gradients(factor=self.context)
        super().reduce_gradients([p for p in parameters if p not in self.parts])
        for weights, divisor, group in self._reductions:
            gradients.all_reduce(weights, divisor, group)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        norm = super().update(optimizer, max_norm)
        if self._sharding:
            self._sharding.sync_tied_copies()
        return norm

    def write_trainable(self, lm: CausalLM, values: Tensors) -> None:
        super().write_trainable(lm, values)
        if self._sharding:
            self._sharding.sync_tied_copies()

    def keep_gathered(self, lm: CausalLM, keep: bool) -> None:
        if self._sharding:
            self._sharding.keep_gathered(keep)

    def release(self) -> None:
        super().release()
        self._sharding, self._reductions = None, []


class ModelParallel(MeshStrategy):
    """Tensor, pipeline and context parallelism. The weights are sharded only if `shard` is set."""


class FSDP(MeshStrategy):
    """Fully sharded data parallelism. It takes the other axes of `ModelParallel` too.

    Args:
        timeout: Seconds to wait for another process before giving up.
        shard: How many data-parallel ranks share one copy of the weights: a number, all, or node
            for as many as one node holds.
    """

    def __init__(self, timeout: int = 1800, *, shard: ShardChoice = "all", **axes: Any) -> None:
        super().__init__(timeout=timeout, shard=shard, **axes)
