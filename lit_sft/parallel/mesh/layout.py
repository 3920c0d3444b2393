"""From a strategy's options to the dims of a mesh, and which models can be split along them."""

import math
from typing import Literal

import torch

from lit_sft.errors import require
from lit_sft.models import anatomy
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.families import FAMILIES
from lit_sft.models.nn import moe
from lit_sft.models.tuning import trainable
from lit_sft.parallel.dims import ParallelDims

ShardChoice = int | Literal["all", "node"] | None
_ALTERNATIVES = "Use --config zero3 or fsdp"


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def mesh_dims(
    devices: int,
    per_node: int,
    shard: ShardChoice,
    context: int = 1,
    tensor: int = 1,
    pipeline: int = 1,
    sequence: bool = False,
) -> ParallelDims:
    """Divide the devices along these axes. Any devices that are left over become replicas."""
    asked = {"shard": shard, "context": context, "tensor": tensor, "pipeline": pipeline}
    fixed = {axis: size for axis, size in asked.items() if isinstance(size, int) and size > 1}
    size = math.prod(fixed.values())
    step = size // math.gcd(size, devices // per_node)
    require(
        devices % size == 0,
        f"{' × '.join(f'{axis} {n}' for axis, n in fixed.items())} does not divide the {devices} "
        f"device(s). Set --trainer.devices to {step}, {2 * step}, {3 * step} or another multiple.",
    )
    data = devices // (context * tensor * pipeline)
    if shard == "all":
        shard = data
    elif shard == "node":
        shard = max(
            (n for n in divisors(data) if per_node % (n * context * tensor) == 0), default=1
        )
    # A single shard would only add copying. One device keeps it, so that FSDP can be tried there.
    if shard is None or (shard * context == 1 and devices > 1):
        return ParallelDims(data, 0, tensor, pipeline, context, sequence=sequence)
    return ParallelDims(data, 3, tensor, pipeline, context, data // shard, sequence)


def why_cannot_split(lm: CausalLM, dims: ParallelDims) -> str | None:
    """Why the model cannot run on this mesh and what would work, or None if it can."""
    return _for_layers(lm, dims) or _for_context(lm, dims) or _for_sharding(lm, dims)


def _for_layers(lm: CausalLM, dims: ParallelDims) -> str | None:
    if dims.tensor == dims.pipeline == 1:
        return None
    if not lm.has_own_layers:
        known = ", ".join(name for name, family in FAMILIES.items() if family.own_layers)
        why = lm.why_unpacked or f"it is none of {known}"
        return f"This model cannot be split by tensor or pipeline: {why}. {_ALTERNATIVES}."
    if dims.pipeline > (layers := len(lm.layers)):
        return (
            f"The model's {layers} layers cannot fill {dims.pipeline} stages. Set "
            f"--trainer.strategy.pipeline to {layers} or less."
        )
    return _for_tensor(lm, dims.tensor) if dims.tensor > 1 else None


def _for_tensor(lm: CausalLM, tensor: int) -> str | None:
    obstacles = {
        "a mixture of experts": moe.find(lm),
        "weights that are in four bits, as under QLoRA": lm.four_bit,
        "recurrent layers": lm.is_recurrent,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            return f"Tensor parallelism cannot split {obstacle}. {_ALTERNATIVES}, or a pipeline."
    if method := trainable.needs_unsharded_weights(lm):
        return (
            f"{method} needs unsharded weights, which tensor parallelism splits. {_ALTERNATIVES}."
        )
    config = lm.config.get_text_config()
    sizes = divisors(math.gcd(config.num_key_value_heads, config.hidden_size))
    if tensor not in sizes:
        return (
            f"The model's {config.num_key_value_heads} key heads cannot be split {tensor} ways. "
            f"Set --trainer.strategy.tensor to one of {', '.join(map(str, sizes))}."
        )
    return None


def _for_context(lm: CausalLM, dims: ParallelDims) -> str | None:
    if dims.context == 1:
        return None
    if why := lm.why_unpacked or (lm.is_recurrent and "it has recurrent layers"):
        return (
            f"Context parallelism cannot split this model's tokens: {why}. Leave it out. To make "
            "room for long records, use --config fsdp."
        )
    heads = anatomy.sizes_of(lm.model).heads
    if dims.context > (most := heads // dims.tensor):
        fix = f"Set --trainer.strategy.context to {most} or less" if most > 1 else "Leave one out"
        sizes = f"context {dims.context} × tensor {dims.tensor}"
        return f"The model's {heads} heads are too few for {sizes}. {fix}."
    return None


def _for_sharding(lm: CausalLM, dims: ParallelDims) -> str | None:
    # Before torch 2.13, FSDP shards only floating-point parameters. Four-bit weights cannot be
    # viewed as half-precision numbers instead, because a copy on a GPU may change a NaN's bits.
    if dims.stage and lm.four_bit and torch.__version__ < "2.13":
        return (
            f"The FSDP of torch {torch.__version__} cannot shard weights that are in four bits. "
            "Use --config zero3, or upgrade to torch 2.13."
        )
    return None
