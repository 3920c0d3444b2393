"""Trading arithmetic for memory: activations are freed, and recomputed in the backward pass."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint

from lit_sft.models.nn.decoder import LastMLP
from lit_sft.models.nn.token_context import TokenContext

Recompute = Literal["none", "selective", "full", "offload"]  # most memory first
MODES: tuple[Recompute, ...] = get_args(Recompute)
TILE = 4096  # the most tokens in a tile
# Given a layer's input, the context in which that input is saved for the backward pass
Offload = Callable[[Tensor], AbstractContextManager[Any]]


def to_host(hidden: Tensor) -> AbstractContextManager[Any]:
    return torch.autograd.graph.save_on_cpu(pin_memory=hidden.is_cuda)


def apply(
    layers: nn.ModuleList,
    mlp_name: str,
    mode: Recompute,
    context: TokenContext,
    offload: Offload,
    tiles: int,
    tiles_prefill: bool,
) -> None:
    """`selective` recomputes each MLP, and `full` each layer. `offload` is `full` with the layers'
    inputs kept in host memory.

    In training, each MLP runs on one of `tiles` parts of the tokens at a time, and each tile is
    recomputed. That number is fixed, because under ZeRO-3 all ranks must call a layer equally
    often. With `tiles_prefill`, a pass without gradients uses tiles of up to `TILE` tokens.
    """
    _remove(layers, mlp_name)
    if mode == "none":
        tiles = 1
    run = partial(_recomputed, context, offload if mode == "offload" else None)
    for index, layer in enumerate(layers):
        if tiles > 1 or tiles_prefill:
            # Replacing `forward` keeps the hooks of tensor parallelism outside the tiles.
            mlp = _unwrapped_mlp(layer, mlp_name)
            mlp.forward = partial(_in_tiles, context, tiles, tiles_prefill, mlp.forward)
        if mode == "selective" and isinstance(mlp := getattr(layer, mlp_name, None), nn.Module):
            if tiles == 1:  # otherwise each tile is recomputed already
                setattr(layer, mlp_name, checkpoint_wrapper(mlp, checkpoint_fn=run))
        elif mode != "none":
            layers[index] = checkpoint_wrapper(layer, checkpoint_fn=run)


def _unwrapped_mlp(layer: Any, name: str) -> Any:
    mlp = getattr(layer, name, None)
    return mlp.mlp if isinstance(mlp, LastMLP) else mlp


def _remove(layers: nn.ModuleList, mlp_name: str) -> None:
    """Undo an earlier `apply`: a model that is used again may need another mode."""
    for index, layer in enumerate(layers):
        if isinstance(layer, CheckpointWrapper):
            layer = layers[index] = next(layer.children())
        elif isinstance(mlp := getattr(layer, mlp_name, None), CheckpointWrapper):
            setattr(layer, mlp_name, next(mlp.children()))
        if isinstance(mlp := _unwrapped_mlp(layer, mlp_name), nn.Module):
            vars(mlp).pop("forward", None)


def _recomputed(
    context: TokenContext, offload: Offload | None, function: Any, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # By the backward pass, the context may describe another pack.
    keys, read_at = context.dropout_keys, context.read_at

    def forward(*args: Any) -> Any:
        with context.using(keys, read_at):
            return function(*args, **kwargs)

    with offload(args[0]) if offload else nullcontext():
        # The determinism check would fail on weights that ZeRO-3 has sharded again in between.
        return checkpoint(forward, *args, use_reentrant=False, determinism_check="none")


def _in_tiles(
    context: TokenContext, tiles: int, tiles_prefill: bool, mlp: Callable[..., Any], hidden: Tensor
) -> Tensor:
    """`hidden` is [rows, tokens, features]."""
    tokens, keys = hidden.size(1), context.dropout_keys
    if not torch.is_grad_enabled():
        tiles = math.ceil(tokens / TILE) if tiles_prefill else 1
    if tiles <= 1 or len(hidden) > 1:
        return mlp(hidden)
    sizes = [(tokens + tile) // tiles for tile in range(tiles)]
    outputs, start = [], 0
    for size, part in zip(sizes, hidden.split(sizes, 1), strict=True):
        # An empty tile runs one token and drops the output, to keep the number of calls fixed.
        own = slice(start, start + max(size, 1))
        with context.using(None if keys is None else keys[..., own]):
            output = _recomputed(context, None, mlp, part if size else hidden[:, own])
        outputs.append(output[:, :size])
        start += size
    return torch.cat(outputs, 1)
