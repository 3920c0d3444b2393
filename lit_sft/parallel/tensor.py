"""Tensor parallelism: attention split by head, and the MLP by column, then by row.

Inside a block every tensor is local. DTensor moves data, and gradients, at a block's two ends.
An adapter's parameters stay whole on each rank, which uses a slice: their gradients then add up.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lit_sft.models import trainable
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.head import Head
from lit_sft.models.loading import Cut, Loader, put

_BY_COLUMN = ("W_pack", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_ROW = ("o_proj", "down_proj")
_TOKENS = Shard(1)


def _move(x: Tensor, mesh: DeviceMesh, now: Placement, to: Placement) -> DTensor:
    return DTensor.from_local(x, mesh, [now], run_check=False).redistribute(placements=[to])


def _own_view(mesh: DeviceMesh, tensor: Tensor, dim: int = 0, groups: int = 1) -> Tensor:
    """This rank's part along `dim`, taken from each of `groups` equal parts."""
    parts = tensor.unflatten(dim, (groups, -1)).tensor_split(mesh.size(), dim + 1)
    return parts[mesh.get_local_rank()]


def _own(mesh: DeviceMesh, tensor: Tensor, dim: int = 0, groups: int = 1) -> Tensor:
    """The same, with the groups joined."""
    return _own_view(mesh, tensor, dim, groups).flatten(dim, dim + 1)


class _SplitHead(Head):
    """Split along the hidden size, like the embedding with which it may share its weight."""

    def __init__(self, head: Head, mesh: DeviceMesh) -> None:
        super().__init__(head.weight, head.kernels, head.dtype, head.normalizes, head.transform)
        self.token_adapter = head.token_adapter
        self.mesh = mesh

    def lengths(self, rows: Tensor) -> Tensor:
        own = super().lengths(rows).square()
        total = _move(own, self.mesh, Partial(), Replicate()).to_local()
        # Each rank scales its own columns, so it finds only its share of the lengths' gradient.
        shared = _move(total, self.mesh, Replicate(), Replicate())
        return shared.to_local(grad_placements=[Partial()]).sqrt()

    def features(self, hidden: Tensor) -> Tensor:
        own = _move(hidden, self.mesh, Replicate(), Shard(hidden.dim() - 1)).to_local()
        return super().features(own)

    def project(self, hidden: Tensor, trained: Tensor | None) -> Tensor:
        logits = super().project(hidden, trained)
        return _move(logits, self.mesh, Partial(), Replicate()).to_local()

    def project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        own = super().project_back(gradient, trained)
        return _move(own, self.mesh, Shard(1), Replicate()).to_local()


@dataclass
class Slices:
    """Loads this rank's slices of the model's own weights, and notes which they are."""

    loader: Loader
    mesh: DeviceMesh
    device: torch.device
    views: dict[Tensor, Cut] = field(default_factory=dict)  # of each sliced weight
    # Whole weights that each rank uses on its own heads or tokens, so that their gradients add up
    summed: set[Tensor] = field(default_factory=set)

    def load(self, weight: Tensor, dim: int, groups: int = 1) -> None:
        if weight not in self.views:  # a tied one comes twice
            cut = partial(_own, self.mesh, dim=dim, groups=groups)
            put(weight, self.loader.value(weight, self.device, cut))
            self.views[weight] = partial(_own_view, self.mesh, dim=dim, groups=groups)


def split(lm: CausalLM, mesh: DeviceMesh, device: torch.device, sequence: bool) -> Slices:
    """With `sequence`, tokens are split between blocks when training."""
    slices = Slices(lm.loader, mesh, device)
    for layer in lm.decoder.layers:
        blocks = (layer.self_attn, layer.mlp)
        for part in (layer,) if sequence else blocks:
            slices.summed.update(part.parameters())
        for block in blocks:
            for name, linear in block.named_children():
                _split_linear(name, linear, slices)
            _join(block, mesh, sequence)
        scoring = layer.self_attn.scoring
        if scoring.slopes:
            own = _own(mesh, torch.tensor(scoring.slopes, dtype=torch.float64))
            layer.self_attn.scoring = replace(scoring, slopes=tuple(own.tolist()))
    slices.summed -= slices.views.keys()
    if sequence:
        _split_tokens(lm.decoder.layers, mesh)
        lm.skips_unread = False  # `read_at` counts over all tokens, and a rank has only its own
    embedding = lm.decoder.embed_tokens
    if isinstance(embedding, nn.Embedding):  # a pipeline's later stages have none
        slices.load(embedding.weight, dim=1)
        trainable.keep_features(embedding, partial(_own, mesh, dim=1))
        embedding.register_forward_hook(partial(_gather_features, mesh))
    if isinstance(lm.head, Head):
        slices.load(lm.head.weight, dim=1)
        trainable.keep_features(lm.head, partial(_own, mesh, dim=1))
        lm.model.set_output_embeddings(_SplitHead(lm.head, mesh))
    return slices


def _gather_features(mesh: DeviceMesh, _embedding: nn.Module, _ids: Any, output: Tensor) -> Tensor:
    return _move(output, mesh, Shard(2), Replicate()).to_local()


def _split_linear(name: str, linear: nn.Module, slices: Slices) -> None:
    base: Any = trainable.base_part(linear)
    if name in _BY_COLUMN:
        groups = 3 if name == "W_pack" else 1  # q, k and v are each split by head
        for weight_or_bias in base.parameters():
            slices.load(weight_or_bias, dim=0, groups=groups)
        trainable.keep_outputs(linear, partial(_own, slices.mesh, groups=groups))
    elif name in _BY_ROW:
        slices.load(base.weight, dim=1)
        trainable.keep_inputs(linear, partial(_own, slices.mesh, dim=1))
        if base.bias is not None and slices.mesh.get_local_rank() > 0:
            # The ranks' outputs are summed, so only the first adds the bias.
            base.unused_bias, base.bias = base.bias, None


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
