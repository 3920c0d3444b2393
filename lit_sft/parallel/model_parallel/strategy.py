"""Tensor and pipeline parallelism, alone or together. Any further devices are data-parallel."""

from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lit_sft.data.batches.balance import DataShard
from lit_sft.data.batches.packing import Pack
from lit_sft.errors import UserError, at_least, require
from lit_sft.lazy import Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.families import FAMILIES
from lit_sft.models.nn import moe
from lit_sft.models.nn.head import uncut
from lit_sft.models.pretrained.loader import materialize
from lit_sft.models.tuning import trainable
from lit_sft.parallel import gradients
from lit_sft.parallel.base import ParallelDims, SFTStrategy, TrainingSettings, WithPenalty
from lit_sft.parallel.model_parallel import pipeline, tensor
from lit_sft.parallel.parts import Part

_ALTERNATIVES = "Use --config zero3 or fsdp"


def why_cannot_split(lm: CausalLM, tensor: int, pipeline: int, devices: int) -> str | None:
    """Return why the model cannot be split in this way and what would work, or None if it can."""
    config = lm.config.get_text_config()
    if not lm.has_own_layers:
        known = ", ".join(name for name, family in FAMILIES.items() if family.own_layers)
        why = lm.why_unpacked or f"it is none of {known}"
        return f"This model cannot be split by tensor or pipeline: {why}. {_ALTERNATIVES}."
    if tensor > 1 and moe.find(lm):
        return (
            f"Tensor parallelism cannot split a mixture of experts. {_ALTERNATIVES}, or a pipeline."
        )
    if tensor > 1 and lm.four_bit:
        return (
            "Tensor parallelism cannot split weights that are in four bits, as under QLoRA. "
            f"{_ALTERNATIVES}, or a pipeline."
        )
    if tensor > 1 and lm.is_recurrent:
        return f"Tensor parallelism cannot split recurrent layers. {_ALTERNATIVES}, or a pipeline."
    if tensor > 1 and (method := trainable.needs_unsharded_weights(lm)):
        return (
            f"{method} needs unsharded weights, which tensor parallelism splits. {_ALTERNATIVES}."
        )
    heads, layers = config.num_key_value_heads, config.num_hidden_layers
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and config.hidden_size % n == 0]
    if tensor not in sizes:
        return (
            f"The model's {heads} key heads cannot be split {tensor} ways. Set "
            f"--trainer.strategy.tensor to one of {', '.join(map(str, sizes))}."
        )
    if pipeline > layers:
        return (
            f"The model's {layers} layers cannot fill {pipeline} stages. Set "
            f"--trainer.strategy.pipeline to {layers} or less."
        )
    size = tensor * pipeline
    if devices % size:
        return (
            f"tensor {tensor} × pipeline {pipeline} does not divide the {devices} device(s). Set "
            f"--trainer.devices to {size}, {2 * size}, {3 * size} or another multiple."
        )
    return None


class ModelParallel(SFTStrategy, ModelParallelStrategy):
    """Megatron-style model parallelism.

    Args:
        tensor: How many devices split each layer. They should be on one node.
        pipeline: How many stages the layers are divided into.
        sequence: Also split the activations between blocks, by token. Needs `tensor` above 1.
        timeout: Seconds to wait for another process before giving up.
    """

    def __init__(
        self, tensor: int = 1, pipeline: int = 1, sequence: bool = False, timeout: int = 1800
    ) -> None:
        at_least(1, "trainer.strategy", tensor=tensor, pipeline=pipeline)
        require(tensor > 1 or not sequence, "trainer.strategy.sequence needs --config tp.")
        self.tensor, self.pipeline, self.sequence = tensor, pipeline, sequence
        self.label = f"tensor {tensor} × pipeline {pipeline}"
        self._summed_over: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
        super().__init__(timeout=timedelta(seconds=timeout))

    @property
    def dims(self) -> ParallelDims:
        data = self.world_size // (self.tensor * self.pipeline)
        return ParallelDims(
            data, tensor=self.tensor, pipeline=self.pipeline, sequence=self.sequence
        )

    @property
    def shard(self) -> DataShard:
        return DataShard(
            rank=self.global_rank // (self.tensor * self.pipeline),
            ranks=self.dims.data,
            min_packs=self.pipeline,
            equal_packs=self.pipeline > 1,  # a pipeline stage is built for one input shape
            token_multiple=self.tensor if self.sequence else 1,
        )

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """Lightning's own mesh has no dimension for a pipeline."""
        return init_device_mesh(
            self.device.type,
            (self.dims.data, self.pipeline, self.tensor),
            mesh_dim_names=("data_parallel", "pipeline", "tensor_parallel"),
        )

    def check(self, lm: CausalLM, settings: TrainingSettings | None) -> None:
        if problem := why_cannot_split(lm, self.tensor, self.pipeline, self.world_size):
            raise UserError(problem)

    @cached_property
    def _end_stages(self) -> dist.ProcessGroup:
        """The process group of the first and the last stage of this process's pipeline."""
        pairs = self.device_mesh.mesh[:, [0, -1]].transpose(1, 2).reshape(-1, 2)
        return dist.new_subgroups_by_enumeration(pairs.tolist())[0]

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        stages, ranks = self.device_mesh["pipeline"], self.device_mesh["tensor_parallel"]
        embedding = lm.decoder.embed_tokens.weight
        is_tied = embedding is lm.head.weight
        slices = tensor.Slices(
            tensor.Group(ranks), lambda weight, cut: lm.loader.value(weight, self.device, cut)
        )
        if self.pipeline > 1:
            pipeline.keep_own_stage(lm, stages)
        if self.tensor > 1:
            tensor.split(lm, slices, self.sequence)
        if self.pipeline > 1:  # this must follow the tensor split, which replaces the head
            pipeline.share_results(lm, stages)
        is_shared = is_tied and self.pipeline > 1 and embedding.requires_grad
        self._place_trained_weights(lm, slices, shared=embedding if is_shared else None)

    def _place_trained_weights(
        self, lm: CausalLM, slices: tensor.Slices, shared: nn.Parameter | None
    ) -> None:
        """Record this process's part of each trainable weight, and where to sum its gradient.

        `shared` is a tied embedding, which both the first and the last stage hold.
        """
        data_rank, stage, tensor_rank = self.device_mesh.get_coordinate() or ()
        held = set(lm.parameters())
        self.parts, self._summed_over = {}, defaultdict(list)
        # Creating the group is a collective, so every process does it here.
        end_stages = self._end_stages if shared is not None else None
        for name, weight in lm.trainable.items():
            if name in lm.added:
                continue
            shape = lm.trainable_shapes[name]
            if weight not in held:
                # Replace another stage's weight with a single zero. Every stage then has optimizer
                # state under the same names, and a gradient in which to detect an overflow.
                materialize(weight, torch.zeros(1, device=self.device))
                self.parts[weight] = Part(
                    shape, lambda unsharded: unsharded.flatten()[:1], is_primary=False
                )
                continue
            is_copy = data_rank > 0 or (tensor_rank > 0 and weight not in slices.views)
            is_copy |= weight is shared and stage > 0
            view = slices.views.get(weight, uncut)
            self.parts[weight] = Part(shape, view, is_primary=not is_copy)
            if weight in slices.summed:
                self._summed_over[slices.group.mesh.get_group()].append(weight)
            if end_stages and weight is shared:
                self._summed_over[end_stages].append(weight)

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        super().reduce_gradients([p for p in parameters if p not in self.parts])
        for group, weights in self._summed_over.items():
            gradients.all_reduce(weights, group=group)
        local = [parameter for parameter in parameters if parameter in self.parts]
        gradients.all_reduce(local, self.dims.data, self.device_mesh.get_group("data_parallel"))

    def release(self) -> None:
        super().release()
        self._summed_over = {}

    def run_pipeline(
        self,
        lm: CausalLM,
        packs: list[Pack],
        pack_loss: Callable[..., Tensor],
        with_penalty: WithPenalty,
        weight: float,
    ) -> Tensor:
        mesh = self.device_mesh["pipeline"]
        return pipeline.run(self, lm, packs, mesh, pack_loss, with_penalty, weight)
