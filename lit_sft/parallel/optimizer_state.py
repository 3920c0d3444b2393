"""Between a torch optimizer's state, which goes by position, and a checkpoint's, by name."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.errors import UserError
from lit_sft.storage.checkpoint import OptimizerState


def check_storable(optimizer: Optimizer) -> None:
    """An optimizer makes its state in its first step, so this cannot be known sooner."""
    for entry in optimizer.state.values():
        for kind, value in entry.items():
            if kind != "step" and not isinstance(value, Tensor | None):
                raise UserError(
                    f"{type(optimizer).__name__} keeps its {kind} as {type(value).__name__}, and "
                    "a checkpoint holds only tensors. Use an optimizer whose state is tensors."
                )


def read(
    optimizer: Optimizer, trainable: dict[str, nn.Parameter], scaler: torch.amp.GradScaler | None
) -> OptimizerState:
    state = OptimizerState()
    for name, parameter in trainable.items():
        for kind, value in optimizer.state.get(parameter, {}).items():
            if kind == "step":
                state.updates = max(state.updates, int(value))
            elif value is not None:
                state.moments.setdefault(kind, {})[name] = value.cpu()
    if scaler:
        state.loss_scale = scaler.get_scale()
        state.clean_steps = scaler.state_dict()["_growth_tracker"]
    return state


def write(
    optimizer: Optimizer,
    trainable: dict[str, nn.Parameter],
    scaler: torch.amp.GradScaler | None,
    state: OptimizerState,
) -> None:
    """The optimizer keeps its own settings, such as the learning rate."""
    names = {parameter: name for name, parameter in trainable.items()}
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    saved = state.by_parameter()
    by_position = {
        position: saved[names[parameter]]
        for position, parameter in enumerate(parameters)
        if names[parameter] in saved
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_position})
    if scaler and state.loss_scale:
        changes = {"scale": state.loss_scale, "_growth_tracker": state.clean_steps}
        scaler.load_state_dict(scaler.state_dict() | changes)
