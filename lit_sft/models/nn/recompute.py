"""Trading arithmetic for memory: activations are freed, and recomputed in the backward pass."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint

from lit_sft.models.nn.decoder import LastMLP
from lit_sft.models.nn.token_context import TokenContext

Recompute = Literal["none", "selective", "full", "offload"]
MODES: tuple[Recompute, ...] = ("none", "selective", "full", "offload")  # most memory first
TILE = 4096  # the most tokens in a tile
# Given a layer's input, the context in which that input is saved for the backward pass
Offload = Callable[[Tensor], AbstractContextManager[Any]]


def to_host(hidden: Tensor) -> AbstractContextManager[Any]:
    return torch.autograd.graph.save_on_cpu(pin_memory=hidden.is_cuda)


@dataclass(frozen=True)
class Tiling:
    """Each MLP runs on a part of the tokens at a time. `build.set_recompute` chooses the values."""

    # The number of tiles in training, where each tile is recomputed. It does not depend on the
    # pack's size, because under ZeRO-3 all ranks must call a layer equally often.
    tiles: int = 1
    in_prefill: bool = False  # whether a pass without gradients uses tiles of up to `TILE` tokens


def apply(
    layers: nn.ModuleList,
    mode: Recompute,
    context: TokenContext,
    tiling: Tiling,
    offload: Offload = to_host,
) -> None:
    """`selective` recomputes each MLP, and `full` each layer. `offload` is `full` with the layers'
    inputs kept in host memory."""
    _remove(layers)
    if mode == "none":
        tiling = replace(tiling, tiles=1)
    run = partial(_recomputed, context, offload if mode == "offload" else None)
    for index, layer in enumerate(layers):
        if tiling != Tiling():
            # Replacing `forward` keeps the hooks of tensor parallelism outside the tiles.
            mlp = _unwrapped_mlp(layer)
            mlp.forward = partial(_in_tiles, context, tiling, mlp.forward)
        if mode == "selective" and isinstance(getattr(layer, "mlp", None), nn.Module):
            if tiling.tiles == 1:  # otherwise each tile is recomputed already
                layer.mlp = checkpoint_wrapper(layer.get_submodule("mlp"), checkpoint_fn=run)
        elif mode != "none":
            layers[index] = checkpoint_wrapper(layer, checkpoint_fn=run)


def _unwrapped_mlp(layer: Any) -> Any:
    mlp = getattr(layer, "mlp", None)
    return mlp.mlp if isinstance(mlp, LastMLP) else mlp


def _remove(layers: nn.ModuleList) -> None:
    """Undo an earlier `apply`: a model that is used again may need another mode."""
    for index, layer in enumerate(layers):
        if isinstance(layer, CheckpointWrapper):
            layer = layers[index] = next(layer.children())
        elif isinstance(mlp := getattr(layer, "mlp", None), CheckpointWrapper):
            layer.mlp = next(mlp.children())
        if isinstance(mlp := _unwrapped_mlp(layer), nn.Module):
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
    context: TokenContext, tiling: Tiling, mlp: Callable[[Tensor], Tensor], hidden: Tensor
) -> Tensor:
    """`hidden` is [rows, tokens, features]."""
    tokens, keys, tiles = hidden.size(1), context.dropout_keys, tiling.tiles
    if not torch.is_grad_enabled():
        tiles = math.ceil(tokens / TILE) if tiling.in_prefill else 1
    if tiles <= 1 or len(hidden) > 1:
        return mlp(hidden)
    sizes = [(tokens + tile) // tiles for tile in range(tiles)]
    outputs, start = [], 0
    for size, part in zip(sizes, hidden.split(sizes, 1), strict=True):
        own = slice(start, start + max(size, 1))  # an empty tile runs a token, and drops it
        with context.using(None if keys is None else keys[..., own]):
            outputs.append(
                _recomputed(context, None, mlp, part if size else hidden[:, own])[:, :size]
            )
        start += size
    return torch.cat(outputs, 1)
