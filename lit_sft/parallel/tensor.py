"""Tensor parallelism: attention split by head, and the MLP by column, then by row.

Inside a block every tensor is local. DTensor moves data, and gradients, at a block's two ends.
Trainable parameters stay whole on each rank, which uses a slice: the ranks' gradients then add up.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lit_sft.models import trainable
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.head import Head
from lit_sft.models.loading import Loader

_BY_COLUMN = ("W_pack", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_ROW = ("o_proj", "down_proj")
_TOKENS = Shard(1)


def _move(x: Tensor, mesh: DeviceMesh, now: Placement, to: Placement) -> DTensor:
    return DTensor.from_local(x, mesh, [now], run_check=False).redistribute(placements=[to])


def _own(mesh: DeviceMesh, tensor: Tensor, dim: int = 0, groups: int = 1) -> Tensor:
    """This rank's part along `dim`, taken from each of `groups` equal parts."""
    parts = tensor.unflatten(dim, (groups, -1)).tensor_split(mesh.size(), dim + 1)
    return parts[mesh.get_local_rank()].flatten(dim, dim + 1)


class _SplitHead(Head):
    """Split along the hidden size, like the embedding with which it may share its weight."""

    def __init__(self, head: Head, mesh: DeviceMesh) -> None:
        super().__init__(head.weight, head.kernels)
        self.mesh = mesh

    def project(self, hidden: Tensor) -> Tensor:
        own = _move(hidden, self.mesh, Replicate(), Shard(hidden.dim() - 1)).to_local()
        logits = super().project(own)
        return _move(logits, self.mesh, Partial(), Replicate()).to_local()

    def project_back(self, gradient: Tensor) -> Tensor:
        return _move(super().project_back(gradient), self.mesh, Shard(1), Replicate()).to_local()


def split(lm: CausalLM, mesh: DeviceMesh, device: torch.device, sequence: bool) -> None:
    """Load this rank's slices. With `sequence`, tokens are split between blocks when training."""
    for layer in lm.decoder.layers:
        for block in (layer.self_attn, layer.mlp):
            for name, linear in block.named_children():
                _split_linear(name, linear, lm.loader, mesh, device)
            _join(block, mesh, sequence)
        scoring = layer.self_attn.scoring
        if scoring.slopes:
            own = _own(mesh, torch.tensor(scoring.slopes, dtype=torch.float64))
            layer.self_attn.scoring = replace(scoring, slopes=tuple(own.tolist()))
    if sequence:
        _split_tokens(lm.decoder.layers, mesh)
        lm.skips_unread = False  # `read_at` counts over all tokens, and a rank has only its own
    embedding = lm.decoder.embed_tokens
    if isinstance(embedding, nn.Embedding):  # a pipeline's later stages have none
        lm.loader.fill(embedding, device, partial(_own, mesh, dim=1))
        embedding.register_forward_hook(partial(_gather_features, mesh))
    if isinstance(lm.head, Head):
        lm.loader.fill(lm.head, device, partial(_own, mesh, dim=1))
        lm.model.set_output_embeddings(_SplitHead(lm.head, mesh))


def _gather_features(mesh: DeviceMesh, _embedding: nn.Module, _ids: Any, output: Tensor) -> Tensor:
    return _move(output, mesh, Shard(2), Replicate()).to_local()


def _split_linear(
    name: str, linear: nn.Module, loader: Loader, mesh: DeviceMesh, device: torch.device
) -> None:
    if name in _BY_COLUMN:
        groups = 3 if name == "W_pack" else 1  # q, k and v are each split by head
        own_outputs = partial(_own, mesh, groups=groups)
        loader.fill(trainable.frozen_part(linear), device, own_outputs)
        trainable.keep_outputs(linear, own_outputs)
    elif name in _BY_ROW:
        own_inputs = partial(_own, mesh, dim=1)

        def weight_or_bias(tensor: Tensor) -> Tensor:
            if tensor.dim() == 2:
                return own_inputs(tensor)
            # The ranks' outputs are summed, so only the first adds the bias.
            return tensor if mesh.get_local_rank() == 0 else torch.zeros_like(tensor)

        loader.fill(trainable.frozen_part(linear), device, weight_or_bias)
        trainable.keep_inputs(linear, own_inputs)


def _join(block: nn.Module, mesh: DeviceMesh, sequence: bool) -> None:
    """Give a block all tokens, and sum its ranks' outputs."""

    def outside() -> Placement:
        return _TOKENS if sequence and block.training else Replicate()

    def enter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        whole = _move(args[0], mesh, outside(), Replicate())
        return whole.to_local(grad_placements=[Partial()]), *args[1:]

    def leave(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return _move(output, mesh, Partial(), outside()).to_local()

    block.register_forward_pre_hook(enter)
    block.register_forward_hook(leave)


def _split_tokens(layers: nn.ModuleList, mesh: DeviceMesh) -> None:
    def scatter(layer: nn.Module, args: Any) -> Any:
        if layer.training:
            return _move(args[0], mesh, Replicate(), _TOKENS).to_local(), *args[1:]

    def gather(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        return _move(output, mesh, _TOKENS, Replicate()).to_local() if layer.training else output

    layers[0].register_forward_pre_hook(scatter)
    layers[-1].register_forward_hook(gather)
