"""Tensor and pipeline parallelism, alone or together. The devices left over share the data."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.device_mesh import init_device_mesh

from lit_sft.data.batching import Step
from lit_sft.data.dealing import Share
from lit_sft.errors import at_least, require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.layers import FAMILY
from lit_sft.parallel import pipeline, tensor
from lit_sft.parallel.engine import Engine
from lit_sft.parallel.estimate import Spread

_OTHERS = "Use --config zero3 or fsdp"


def refusal(lm: CausalLM, tensor: int, pipeline: int, devices: int) -> str | None:
    """Why the model cannot be split so, with what would work."""
    config = lm.config
    if not lm.has_own_layers:
        why = lm.slow_reason or f"it is none of {', '.join(FAMILY)}"
        return f"This model cannot be split by tensor or pipeline: {why}. {_OTHERS}."
    if tensor > 1 and lm.adapter_config.get("use_dora"):
        return f"DoRA needs whole weights, which tensor parallelism splits. {_OTHERS}."
    heads, layers = config.num_key_value_heads, config.num_hidden_layers
    sizes = [n for n in range(1, heads + 1) if not (heads % n or config.hidden_size % n)]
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
    if devices % (size := tensor * pipeline):
        return (
            f"tensor {tensor} × pipeline {pipeline} does not divide the {devices} device(s). Set "
            f"--trainer.devices to {size}, {2 * size}, {3 * size} or another multiple."
        )
    return None


class ModelParallel(Engine, ModelParallelStrategy):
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
        super().__init__(timeout=timedelta(seconds=timeout))

    def check(self, module: Any, data: Any, training: bool) -> None:
        super().check(module, data, training)
        problem = refusal(module.lm, self.tensor, self.pipeline, self.world_size)
        require(problem is None, problem or "")

    @property
    def spread(self) -> Spread:
        data = self.world_size // (self.tensor * self.pipeline)
        return Spread(data, tensor=self.tensor, pipeline=self.pipeline, sequence=self.sequence)

    @property
    def share(self) -> Share:
        rank = self.global_rank // (self.tensor * self.pipeline)
        return Share(rank, self.spread.data, min_packs=self.pipeline)

    def setup_environment(self) -> None:
        """Lightning's own mesh has no dimension for a pipeline."""
        self._setup_distributed()
        self._device_mesh = init_device_mesh(
            self.root_device.type,
            (self.spread.data, self.pipeline, self.tensor),
            mesh_dim_names=("data_parallel", "pipeline", "tensor_parallel"),
        )

    def split(self) -> None:
        stages, slices = self.device_mesh["pipeline"], self.device_mesh["tensor_parallel"]
        if self.pipeline > 1:
            pipeline.cut(self.lm, stages)
        if self.tensor > 1:
            tensor.split(self.lm, slices, self.root_device, self.sequence)
        if self.pipeline > 1:
            pipeline.share_results(self.lm, stages)

    def setup(self, trainer: Any) -> None:
        Strategy.setup(self, trainer)  # the model is loaded; Lightning's would initialise it

    def accumulate(self, step: Step) -> float:
        longest = max(len(pack.ids) for pack in step.packs)
        sizes = [longest if self.pipeline > 1 else len(pack.ids) for pack in step.packs]
        multiple = self.tensor if self.sequence else 1
        packs = [p.padded(n + -n % multiple) for p, n in zip(step.packs, sizes, strict=True)]
        if self.pipeline == 1:
            return super().accumulate(replace(step, packs=packs))
        device, weight = self.root_device, self.share.ranks / step.answer_tokens
        scale = self.scaler.scale(torch.tensor(weight, device=device))
        packs = [pack.to(device) for pack in packs]
        total = pipeline.run(self.lm, packs, self.device_mesh["pipeline"], scale)
        return float(self.reduce(total, reduce_op="mean")) * self.pipeline * weight
