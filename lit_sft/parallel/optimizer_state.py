"""Between a torch optimizer's state, which goes by position, and a checkpoint's, by name."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.errors import UserError, require
from lit_sft.lazy import LazyTensors
from lit_sft.parallel.parts import Parts, gather, take, whole_shape
from lit_sft.storage.checkpoint import OptimizerState


def check_storable(optimizer: Optimizer, parts: Parts) -> None:
    """An optimizer makes its state in its first step, so this cannot be known sooner."""
    if parts:
        refuse_if_it_needs_matrices(optimizer)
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
                raise UserError(
                    f"This strategy cannot split {type(optimizer).__name__}'s {kind}, which is not "
                    "a number for each weight. Use another optimizer, or --config ddp."
                )


def refuse_if_it_needs_matrices(optimizer: Optimizer) -> None:
    """On a slice these run without an error, but their step depends on where it was cut."""
    name = type(optimizer).__name__
    require(
        name not in ("Adafactor", "Muon"),
        f"{name} works on whole matrices, which this strategy splits. Use another optimizer, or "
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
    layouts: dict[str, dict[str, Tensor]] = {}
    for name, parameter in trainable.items():
        for kind, value in optimizer.state.get(parameter, {}).items():
            if kind == "step":
                state.updates = max(state.updates, int(value))
            elif value is not None:
                shape = whole_shape(value, parts.get(parameter))
                layouts.setdefault(kind, {})[name] = value.new_empty(shape, device="meta")
    for kind, layout in layouts.items():
        state.moments[kind] = LazyTensors(layout, partial(moment, kind))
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
    """The optimizer keeps its own settings, such as the learning rate."""
    names = {parameter: name for name, parameter in trainable.items()}
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    by_position = {}
    for position, parameter in enumerate(parameters):
        entry = {}
        for kind, tensors in state.moments.items():
            if names[parameter] in tensors:
                own = take(tensors[names[parameter]], parameter, parts.get(parameter))
                entry[kind] = own.to(parameter.device, copy=True)
        if entry:
            by_position[position] = entry | state.step_entry()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_position})
    if scaler and state.loss_scale:
        changes = {"scale": state.loss_scale, "_growth_tracker": state.clean_steps}
        scaler.load_state_dict(scaler.state_dict() | changes)
