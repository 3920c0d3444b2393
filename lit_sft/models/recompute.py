"""Trading arithmetic for memory: dropping activations, and making them again for the gradient."""

from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint

from lit_sft.models.token_context import TokenContext

Recompute = Literal["none", "selective", "full", "offload"]
MODES: tuple[Recompute, ...] = ("none", "selective", "full", "offload")  # most memory first


def apply(layers: nn.ModuleList, mode: Recompute, context: TokenContext) -> None:
    """`selective` takes each MLP, `full` each layer; `offload` also sends its input to the host."""
    _remove(layers)
    if mode == "none":
        return
    run = partial(_run, context, mode == "offload")
    for index, layer in enumerate(layers):
        if mode == "selective" and isinstance(mlp := getattr(layer, "mlp", None), nn.Module):
            layer.mlp = checkpoint_wrapper(mlp, checkpoint_fn=run)
        else:
            layers[index] = checkpoint_wrapper(layer, checkpoint_fn=run)


def _remove(layers: nn.ModuleList) -> None:
    """Undo an earlier `apply`: a model that is used again may need another mode."""
    for index, layer in enumerate(layers):
        if isinstance(layer, CheckpointWrapper):
            layers[index] = next(layer.children())
        elif isinstance(mlp := getattr(layer, "mlp", None), CheckpointWrapper):
            layer.mlp = next(mlp.children())


def _run(context: TokenContext, offload: bool, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return module(*args, **kwargs)
    # By the backward pass, the context may be that of another pack.
    keys, read_at = context.dropout_keys, context.read_at

    def forward(*args: Any) -> Any:
        with context.using(keys, read_at):
            return module(*args, **kwargs)

    with torch.autograd.graph.save_on_cpu(args[0].is_cuda) if offload else nullcontext():
        # The check would compare shapes of weights that ZeRO-3 has split again in between.
        return checkpoint(forward, *args, use_reentrant=False, determinism_check="none")
