"""Tensor parallelism: attention is split by head, and the MLP by column and then by row.

Inside a block, every tensor is a plain local tensor. DTensor is used only at the block's input and
output, to move activations and their gradients. An adapter's parameters stay unsharded on every
rank. Each rank uses only a slice of them, so their gradients are summed over the ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.head import Head
from lit_sft.models.nn.token_rows import Cut
from lit_sft.models.tuning import trainable
from lit_sft.parallel.mesh.groups import Group

_BY_COLUMN = ("W_pack", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_ROW = ("o_proj", "down_proj")
_TOKENS = Shard(1)


class _SplitHead(Head):
    """A head split along the hidden size, like the embedding whose weight it may share."""

    def __init__(self, head: Head, group: Group) -> None:
        super().__init__(head.weight, head.kernels, head.dtype, head.normalizes, head.transform)
        self.token_adapter = head.token_adapter
        self.group = group

    def lengths(self, rows: Tensor) -> Tensor:
        local = super().lengths(rows).square()
        total = self.group.move(local, Partial(), Replicate())
        # Each rank scales only its own columns, so it computes part of the lengths' gradient.
        return self.group.move(total, Replicate(), Replicate(), gradient=Partial()).sqrt()

    def features(self, hidden: Tensor) -> Tensor:
        local = self.group.move(hidden, Replicate(), Shard(hidden.dim() - 1))
        return super().features(local)

    def project(self, hidden: Tensor, trained: Tensor | None) -> Tensor:
        logits = super().project(hidden, trained)
        return self.group.move(logits, Partial(), Replicate())

    def project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        local = super().project_back(gradient, trained)
        return self.group.move(local, Shard(1), Replicate())


@dataclass
class Slices:
    """Where this rank's slices lie in the base model's weights."""

    views: dict[Tensor, Cut] = field(default_factory=dict)  # for each sliced weight
    # Unsharded weights whose gradients must be summed, because each rank applies them only to its
    # own heads or tokens.
    summed: set[Tensor] = field(default_factory=set)


def split(lm: CausalLM, group: Group, sequence: bool) -> Slices:
    """Split the empty model. With `sequence`, training also splits the tokens between blocks."""
    slices = Slices()

    def keep_slice(weight: Tensor, dim: int, sections: int = 1) -> None:
        if weight not in slices.views:  # a tied weight is sliced only once
            lm.loader.expect_slice(weight, partial(group.local, dim=dim, sections=sections))
            slices.views[weight] = partial(group.local_view, dim=dim, sections=sections)

    for layer in lm.decoder.layers:
        blocks = (layer.self_attn, layer.mlp)
        for part in (layer,) if sequence else blocks:
            slices.summed.update(part.parameters())
        for block in blocks:
            for name, linear in block.named_children():
                _split_linear(name, linear, group, keep_slice)
            _add_communication(block, group, sequence)
        spec = layer.self_attn.spec
        if spec.slopes:
            local = group.local(torch.tensor(spec.slopes, dtype=torch.float64))
            layer.self_attn.spec = replace(spec, slopes=tuple(local.tolist()))
    slices.summed -= slices.views.keys()
    if sequence:
        _split_tokens(lm.decoder.layers, group)
        lm.skips_unread = False  # `read_at` indexes all tokens, but a rank holds only some
    embedding = lm.decoder.embed_tokens
    if isinstance(embedding, nn.Embedding):  # only a pipeline's first stage has an embedding
        keep_slice(embedding.weight, dim=1)
        trainable.shard_features(embedding, partial(group.local, dim=1))
        embedding.register_forward_hook(partial(_gather_features, group))
    if isinstance(lm.head, Head):
        keep_slice(lm.head.weight, dim=1)
        trainable.shard_features(lm.head, partial(group.local, dim=1))
        lm.model.set_output_embeddings(_SplitHead(lm.head, group))
    return slices


def _gather_features(group: Group, _embedding: nn.Module, _ids: Any, output: Tensor) -> Tensor:
    return group.move(output, Shard(2), Replicate())


def _split_linear(
    name: str, linear: nn.Module, group: Group, keep_slice: Callable[..., None]
) -> None:
    base: Any = trainable.base_layer_of(linear)
    if name in _BY_COLUMN:
        sections = 3 if name == "W_pack" else 1  # q, k and v are each split by head
        for weight_or_bias in base.parameters():
            keep_slice(weight_or_bias, dim=0, sections=sections)
        trainable.shard_outputs(linear, partial(group.local, sections=sections))
    elif name in _BY_ROW:
        keep_slice(base.weight, dim=1)
        trainable.shard_inputs(linear, partial(group.local, dim=1))
        if base.bias is not None and group.rank > 0:
            # The ranks' outputs are summed, so only the first adds the bias.
            base.unused_bias, base.bias = base.bias, None


def _add_communication(block: nn.Module, group: Group, sequence: bool) -> None:
    """Gather all tokens at the block's input, and sum the ranks' results at its output."""

    def outside() -> Placement:
        return _TOKENS if sequence and block.training else Replicate()

    def enter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return group.move(args[0], outside(), Replicate(), gradient=Partial()), *args[1:]

    def leave(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return group.move(output, Partial(), outside())

    block.register_forward_pre_hook(enter)
    block.register_forward_hook(leave)


def _split_tokens(layers: nn.ModuleList, group: Group) -> None:
    def scatter(layer: nn.Module, args: Any) -> Any:
        if layer.training:
            return group.move(args[0], Replicate(), _TOKENS), *args[1:]

    def gather(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        return group.move(output, _TOKENS, Replicate()) if layer.training else output

    layers[0].register_forward_pre_hook(scatter)
    layers[-1].register_forward_hook(gather)
