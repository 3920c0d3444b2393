"""Reading and writing unsharded tensors in DeepSpeed's optimizer, which stores flat shards."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lit_sft.data.batches.packing import pack
from lit_sft.lazy import ShardedTensors, Tensors, in_fp32
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel.optimizer_state import check_works_on_shards, unsplittable_state_error
from lit_sft.storage.checkpoint import OptimizerState

DeepSpeedEngine = Any  # the real class is not imported, because DeepSpeed may not be installed


def read_masters(lm: CausalLM) -> Tensors:
    from deepspeed.utils import safe_get_full_fp32_param

    def master(name: str) -> Tensor:
        return safe_get_full_fp32_param(lm.trainable[name]).cpu()

    return ShardedTensors(in_fp32(lm.trainable_shapes), master)


def write_masters(
    engine: DeepSpeedEngine, trainable: dict[str, nn.Parameter], values: Tensors
) -> None:
    from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param

    for name, parameter in trainable.items():
        value = values[name].to(engine.device)
        if engine.zero_optimization_stage() == 3:
            safe_set_local_fp32_param(parameter, _local_shard(value))
        else:
            safe_set_full_fp32_param(parameter, value)


def check_storable(engine: DeepSpeedEngine) -> None:
    """Refuse optimizer state that ZeRO cannot shard along with the weights."""
    optimizer = engine.basic_optimizer
    check_works_on_shards(optimizer)
    for weights, entry in optimizer.state.items():
        for kind, value in entry.items():
            if kind != "step" and getattr(value, "shape", None) != weights.shape:
                raise unsplittable_state_error("ZeRO", optimizer, kind)


def read_optimizer(engine: DeepSpeedEngine, lm: CausalLM) -> OptimizerState:
    from deepspeed.utils import safe_get_full_optimizer_state

    def moment(kind: str, name: str) -> Tensor:
        return safe_get_full_optimizer_state(lm.trainable[name], kind).cpu()

    _link_moments(engine)
    entries = list(engine.basic_optimizer.state.values())
    state = OptimizerState(max((int(entry.get("step", 0)) for entry in entries), default=0))
    for kind in sorted({kind for entry in entries for kind in entry} - {"step"}):
        state.moments[kind] = ShardedTensors(in_fp32(lm.trainable_shapes), partial(moment, kind))
    if scaler := _dynamic_scaler(engine):
        state.loss_scale = float(scaler.cur_scale)
        since_overflow = scaler.cur_iter - scaler.last_overflow_iter - 1
        state.clean_steps = since_overflow % scaler.scale_window
    return state


def write_optimizer(
    engine: DeepSpeedEngine, trainable: dict[str, nn.Parameter], state: OptimizerState
) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

    if any(state.moments.values()):
        _take_empty_step(engine)  # DeepSpeed allocates the state in its first step
        _link_moments(engine)
    for entry in engine.basic_optimizer.state.values():
        if "step" in entry:
            entry["step"].fill_(state.updates)
    for kind, tensors in state.moments.items():
        for name, tensor in tensors.items():
            value = tensor.to(engine.device)
            if engine.zero_optimization_stage() == 3:
                safe_set_local_optimizer_state(trainable[name], _local_shard(value), kind)
            else:
                safe_set_full_optimizer_state(trainable[name], value, kind)
    if state.loss_scale and (scaler := _dynamic_scaler(engine)):
        scaler.cur_scale = state.loss_scale
        scaler.cur_iter = state.clean_steps
        scaler.last_overflow_iter = -1


def _link_moments(engine: DeepSpeedEngine) -> None:
    """Link every parameter to its optimizer moments, under ZeRO 1 and 2.

    DeepSpeed does this as soon as the first parameter group has stepped. The other groups have no
    moments at that point, so the linking must be repeated.
    """
    if engine.zero_optimization_stage() < 3 and any(engine.basic_optimizer.state.values()):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def _local_shard(unsharded: Tensor) -> Tensor:
    """ZeRO-3's own slicing fails if the number of ranks does not divide the tensor's size."""
    ranks = dist.get_world_size()
    padded = nn.functional.pad(unsharded.flatten(), (0, -unsharded.numel() % ranks))
    return padded.view(ranks, -1)[dist.get_rank()]


def _take_empty_step(engine: DeepSpeedEngine) -> None:
    """Take a step with no records and a learning rate of 0, which changes no weight."""
    groups = engine.basic_optimizer.param_groups
    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = 0.0
    engine.set_gradient_accumulation_boundary(True)
    engine.backward(engine(pack([]).to(engine.device)))
    engine.step()
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate


def _dynamic_scaler(engine: DeepSpeedEngine) -> Any:
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return scaler if engine.fp16_enabled() and scaler and scaler.dynamic else None
