"""Trading arithmetic for memory: dropping activations, and making them again for the gradient."""

from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from lit_sft.models.current import Current

Recompute = Literal["none", "selective", "full", "offload"]
MODES: tuple[Recompute, ...] = ("none", "selective", "full", "offload")  # most memory first


def apply(layers: nn.ModuleList, mode: Recompute, current: Current) -> None:
    """`selective` takes each MLP, `full` each layer; `offload` also sends its input to the host."""
    if mode == "none":
        return
    run = partial(_run, current, mode == "offload")
    for index, layer in enumerate(layers):
        if mode == "selective" and isinstance(mlp := getattr(layer, "mlp", None), nn.Module):
            layer.mlp = checkpoint_wrapper(mlp, checkpoint_fn=run)
        else:
            layers[index] = checkpoint_wrapper(layer, checkpoint_fn=run)


def _run(current: Current, offload: bool, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return module(*args, **kwargs)
    keys, read_at = current.dropout_keys, current.read_at  # another pack's by the backward pass

    def again(*args: Any) -> Any:
        with current.using(keys, read_at):
            return module(*args, **kwargs)

    with torch.autograd.graph.save_on_cpu(args[0].is_cuda) if offload else nullcontext():
        # The check would compare shapes of weights that ZeRO-3 has split again in between.
        return checkpoint(again, *args, use_reentrant=False, determinism_check="none")
