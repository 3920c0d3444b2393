"""Tensor parallelism: attention split by head, and the MLP by column, then by row.

Inside a block every tensor is local. DTensor moves data, and gradients, at a block's two ends.
An adapter's parameters stay whole on each rank, which uses a slice: their gradients then add up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.head import Cut, Head
from lit_sft.models.pretrained.loader import materialize
from lit_sft.models.tuning import trainable

_BY_COLUMN = ("W_pack", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_ROW = ("o_proj", "down_proj")
_TOKENS = Shard(1)


class Ranks:
    """The ranks that split each layer, as this one sees them."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.size, self.rank = mesh, mesh.size(), mesh.get_local_rank()

    def move(
        self, x: Tensor, now: Placement, to: Placement, gradient: Placement | None = None
    ) -> Tensor:
        """A collective. `gradient` is the placement of the result's gradient, if it is not `to`."""
        moved = DTensor.from_local(x, self.mesh, [now], run_check=False)
        return moved.redistribute(placements=[to]).to_local(
            grad_placements=[gradient] if gradient else None
        )

    def own_view(self, tensor: Tensor, dim: int = 0, groups: int = 1) -> Tensor:
        """This rank's part along `dim`, taken from each of `groups` equal parts."""
        return tensor.unflatten(dim, (groups, -1)).tensor_split(self.size, dim + 1)[self.rank]

    def own(self, tensor: Tensor, dim: int = 0, groups: int = 1) -> Tensor:
        """The same, with the groups joined."""
        return self.own_view(tensor, dim, groups).flatten(dim, dim + 1)


class _SplitHead(Head):
    """Split along the hidden size, like the embedding with which it may share its weight."""

    def __init__(self, head: Head, ranks: Ranks) -> None:
        super().__init__(head.weight, head.kernels, head.dtype, head.normalizes, head.transform)
        self.token_adapter = head.token_adapter
        self.ranks = ranks

    def lengths(self, rows: Tensor) -> Tensor:
        own = super().lengths(rows).square()
        total = self.ranks.move(own, Partial(), Replicate())
        # Each rank scales its own columns, so it finds only its share of the lengths' gradient.
        return self.ranks.move(total, Replicate(), Replicate(), gradient=Partial()).sqrt()

    def features(self, hidden: Tensor) -> Tensor:
        own = self.ranks.move(hidden, Replicate(), Shard(hidden.dim() - 1))
        return super().features(own)

    def project(self, hidden: Tensor, trained: Tensor | None) -> Tensor:
        logits = super().project(hidden, trained)
        return self.ranks.move(logits, Partial(), Replicate())

    def project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        own = super().project_back(gradient, trained)
        return self.ranks.move(own, Shard(1), Replicate())


@dataclass
class Slices:
    """Loads this rank's slices of the model's own weights, and notes which they are."""

    ranks: Ranks
    read: Callable[[Tensor, Cut], Tensor]  # the part of a weight's value that a cut takes
    views: dict[Tensor, Cut] = field(default_factory=dict)  # of each sliced weight
    # Whole weights that each rank uses on its own heads or tokens, so that their gradients add up
    summed: set[Tensor] = field(default_factory=set)

    def load(self, weight: Tensor, dim: int, groups: int = 1) -> None:
        if weight not in self.views:  # a tied one comes twice
            cut = partial(self.ranks.own, dim=dim, groups=groups)
            materialize(weight, self.read(weight, cut))
            self.views[weight] = partial(self.ranks.own_view, dim=dim, groups=groups)


def split(lm: CausalLM, slices: Slices, sequence: bool) -> None:
    """With `sequence`, tokens are split between blocks when training."""
    ranks = slices.ranks
    for layer in lm.decoder.layers:
        blocks = (layer.self_attn, layer.mlp)
        for part in (layer,) if sequence else blocks:
            slices.summed.update(part.parameters())
        for block in blocks:
            for name, linear in block.named_children():
                _split_linear(name, linear, slices)
            _join(block, ranks, sequence)
        spec = layer.self_attn.spec
        if spec.slopes:
            own = ranks.own(torch.tensor(spec.slopes, dtype=torch.float64))
            layer.self_attn.spec = replace(spec, slopes=tuple(own.tolist()))
    slices.summed -= slices.views.keys()
    if sequence:
        _split_tokens(lm.decoder.layers, ranks)
        lm.skips_unread = False  # `read_at` counts over all tokens, and a rank has only its own
    embedding = lm.decoder.embed_tokens
    if isinstance(embedding, nn.Embedding):  # a pipeline's later stages have none
        slices.load(embedding.weight, dim=1)
        trainable.shard_features(embedding, partial(ranks.own, dim=1))
        embedding.register_forward_hook(partial(_gather_features, ranks))
    if isinstance(lm.head, Head):
        slices.load(lm.head.weight, dim=1)
        trainable.shard_features(lm.head, partial(ranks.own, dim=1))
        lm.model.set_output_embeddings(_SplitHead(lm.head, ranks))


def _gather_features(ranks: Ranks, _embedding: nn.Module, _ids: Any, output: Tensor) -> Tensor:
    return ranks.move(output, Shard(2), Replicate())


def _split_linear(name: str, linear: nn.Module, slices: Slices) -> None:
    base: Any = trainable.base_layer_of(linear)
    if name in _BY_COLUMN:
        groups = 3 if name == "W_pack" else 1  # q, k and v are each split by head
        for weight_or_bias in base.parameters():
            slices.load(weight_or_bias, dim=0, groups=groups)
        trainable.shard_outputs(linear, partial(slices.ranks.own, groups=groups))
    elif name in _BY_ROW:
        slices.load(base.weight, dim=1)
        trainable.shard_inputs(linear, partial(slices.ranks.own, dim=1))
        if base.bias is not None and slices.ranks.rank > 0:
            # The ranks' outputs are summed, so only the first adds the bias.
            base.unused_bias, base.bias = base.bias, None


def _join(block: nn.Module, ranks: Ranks, sequence: bool) -> None:
    """Give a block all tokens, and sum its ranks' outputs."""

    def outside() -> Placement:
        return _TOKENS if sequence and block.training else Replicate()

    def enter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return ranks.move(args[0], outside(), Replicate(), gradient=Partial()), *args[1:]

    def leave(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return ranks.move(output, Partial(), outside())

    block.register_forward_pre_hook(enter)
    block.register_forward_hook(leave)


def _split_tokens(layers: nn.ModuleList, ranks: Ranks) -> None:
    def scatter(layer: nn.Module, args: Any) -> Any:
        if layer.training:
            return ranks.move(args[0], Replicate(), _TOKENS), *args[1:]

    def gather(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        return ranks.move(output, _TOKENS, Replicate()) if layer.training else output

    layers[0].register_forward_pre_hook(scatter)
    layers[-1].register_forward_hook(gather)
