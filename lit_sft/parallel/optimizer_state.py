"""Converting optimizer state between torch, which keys it by position, and checkpoints, by name."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.errors import UserError, require
from lit_sft.lazy import LazyTensors, ShardedTensors
from lit_sft.parallel.parts import Parts, gather, take
from lit_sft.storage.checkpoint import OptimizerState


def check_storable(optimizer: Optimizer, parts: Parts) -> None:
    """Refuse state that a checkpoint cannot hold. Call it after a step, which creates the state."""
    if parts:
        check_works_on_shards(optimizer)
    for parameter, entry in optimizer.state.items():
        for kind, value in entry.items():
            if kind == "step" or value is None:
                continue
            if not isinstance(value, Tensor):
                raise UserError(
                    f"{type(optimizer).__name__} keeps its {kind} as {type(value).__name__}, and "
                    "a checkpoint holds only tensors. Use an optimizer whose state is tensors."
                )
            if parameter in parts and value.shape != parameter.shape:
                raise unsplittable_state_error("This strategy", optimizer, kind)


def unsplittable_state_error(strategy: str, optimizer: Optimizer, kind: str) -> UserError:
    return UserError(
        f"{strategy} cannot split {type(optimizer).__name__}'s {kind}, because it does not have "
        "one value per weight. Use another optimizer, or --config ddp."
    )


def check_works_on_shards(optimizer: Optimizer) -> None:
    """Refuse optimizers that would run on a shard, but with a result that depends on the split."""
    name = type(optimizer).__name__
    require(
        name not in ("Adafactor", "Muon"),
        f"{name} works on entire matrices, which this strategy splits. Use another optimizer, or "
        "--config ddp.",
    )


def read(
    optimizer: Optimizer,
    trainable: dict[str, nn.Parameter],
    parts: Parts,
    scaler: torch.amp.GradScaler | None,
) -> OptimizerState:
    def moment(kind: str, name: str) -> Tensor:
        parameter = trainable[name]
        return gather(optimizer.state[parameter][kind], parts.get(parameter))

    state = OptimizerState()
    templates: dict[str, dict[str, Tensor]] = {}
    for name, parameter in trainable.items():
        for kind, value in optimizer.state.get(parameter, {}).items():
            if kind == "step":
                state.updates = max(state.updates, int(value))
            elif value is not None:
                shape = parts[parameter].unsharded_shape if parameter in parts else value.shape
                templates.setdefault(kind, {})[name] = value.new_empty(shape, device="meta")
    tensors_class = ShardedTensors if parts else LazyTensors
    for kind, template in templates.items():
        state.moments[kind] = tensors_class(template, partial(moment, kind))
    if scaler:
        state.loss_scale = scaler.get_scale()
        state.clean_steps = scaler.state_dict()["_growth_tracker"]
    return state


def write(
    optimizer: Optimizer,
    trainable: dict[str, nn.Parameter],
    parts: Parts,
    scaler: torch.amp.GradScaler | None,
    state: OptimizerState,
) -> None:
    """Load the state. The optimizer keeps its own settings, such as the learning rate."""
    names = {parameter: name for name, parameter in trainable.items()}
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    by_position = {}
    for position, parameter in enumerate(parameters):
        entry = {}
        for kind, tensors in state.moments.items():
            if names[parameter] in tensors:
                local = take(tensors[names[parameter]], parameter, parts.get(parameter))
                entry[kind] = local.to(parameter.device, copy=True)
        if entry:
            by_position[position] = entry | state.step_entry()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_position})
    if scaler and state.loss_scale:
        changes = {"scale": state.loss_scale, "_growth_tracker": state.clean_steps}
        scaler.load_state_dict(scaler.state_dict() | changes)
