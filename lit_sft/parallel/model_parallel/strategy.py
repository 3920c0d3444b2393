"""Tensor and pipeline parallelism, alone or together. The devices left over share the data."""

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
from lit_sft.parallel.base import ParallelDims, SFTStrategy, TrainingSettings
from lit_sft.parallel.model_parallel import pipeline, tensor
from lit_sft.parallel.parts import Part

_OTHERS = "Use --config zero3 or fsdp"


def why_cannot_split(lm: CausalLM, tensor: int, pipeline: int, devices: int) -> str | None:
    """Why the model cannot be split so, with what would work."""
    config = lm.config.get_text_config()
    if not lm.has_own_layers:
        known = ", ".join(name for name, family in FAMILIES.items() if family.own_layers)
        why = lm.why_unpacked or f"it is none of {known}"
        return f"This model cannot be split by tensor or pipeline: {why}. {_OTHERS}."
    if tensor > 1 and moe.find(lm):
        return f"Tensor parallelism cannot split a mixture of experts. {_OTHERS}, or a pipeline."
    if tensor > 1 and (method := trainable.needs_unsharded_weights(lm)):
        return f"{method} needs whole weights, which tensor parallelism splits. {_OTHERS}."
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
        pipeline: How many stages the layers are cut into.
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
            equal_packs=self.pipeline > 1,  # a stage is built for one shape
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

    def check(self, lm: CausalLM, recipe: TrainingSettings | None) -> None:
        super().check(lm, recipe)
        if problem := why_cannot_split(lm, self.tensor, self.pipeline, self.world_size):
            raise UserError(problem)

    @cached_property
    def _ends(self) -> dist.ProcessGroup:
        """The first and the last stage of this process's pipeline."""
        pairs = self.device_mesh.mesh[:, [0, -1]].transpose(1, 2).reshape(-1, 2)
        return dist.new_subgroups_by_enumeration(pairs.tolist())[0]

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        stages, ranks = self.device_mesh["pipeline"], self.device_mesh["tensor_parallel"]
        embedding = lm.decoder.embed_tokens.weight
        is_tied = embedding is lm.head.weight
        slices = tensor.Slices(
            tensor.Ranks(ranks), lambda weight, cut: lm.loader.value(weight, self.device, cut)
        )
        if self.pipeline > 1:
            pipeline.cut(lm, stages)
        if self.tensor > 1:
            tensor.split(lm, slices, self.sequence)
        if self.pipeline > 1:  # after the split, which replaces the head
            pipeline.share_results(lm, stages)
        is_shared = is_tied and self.pipeline > 1 and embedding.requires_grad
        self._place_trained_weights(lm, slices, shared=embedding if is_shared else None)

    def _place_trained_weights(
        self, lm: CausalLM, slices: tensor.Slices, shared: nn.Parameter | None
    ) -> None:
        """Note this process's part of each, and where its gradient must be summed. The first and
        the last stage both hold the `shared` weight."""
        data_rank, stage, tensor_rank = self.device_mesh.get_coordinate() or ()
        held = set(lm.parameters())
        self.parts, self._summed_over = {}, defaultdict(list)
        ends = self._ends if shared is not None else None  # every process must help to make it
        for name, weight in lm.trainable.items():
            if name in lm.added:
                continue
            shape = lm.trainable_shapes[name]
            if weight not in held:
                # One number stands in for another stage's weight. So every stage has an optimizer
                # with state under the same names, and a gradient by which to notice an overflow.
                materialize(weight, torch.zeros(1, device=self.device))
                self.parts[weight] = Part(shape, lambda whole: whole.flatten()[:1], counts=False)
                continue
            is_copy = data_rank > 0 or (tensor_rank > 0 and weight not in slices.views)
            is_copy |= weight is shared and stage > 0
            self.parts[weight] = Part(shape, slices.views.get(weight, uncut), counts=not is_copy)
            if weight in slices.summed:
                self._summed_over[slices.ranks.mesh.get_group()].append(weight)
            if ends and weight is shared:
                self._summed_over[ends].append(weight)

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        super().reduce_gradients([p for p in parameters if p not in self.parts])
        for group, weights in self._summed_over.items():
            gradients.all_reduce(weights, group=group)
        own = [parameter for parameter in parameters if parameter in self.parts]
        gradients.all_reduce(own, self.dims.data, self.device_mesh.get_group("data_parallel"))

    def release(self) -> None:
        super().release()
        self._summed_over = {}

    def run_pipeline(
        self, lm: CausalLM, packs: list[Pack], loss_of: Callable[..., Tensor], weight: float
    ) -> Tensor:
        return pipeline.run(self, lm, packs, self.device_mesh["pipeline"], loss_of, weight)
