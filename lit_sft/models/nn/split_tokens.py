"""Context parallelism, as in DeepSpeed Ulysses: each rank runs the model on a part of a pack.

Only attention mixes tokens. Before it, an all-to-all turns "some tokens, all heads" into "all
tokens, some heads", and after it another one turns that back. Attention itself is unchanged, so
windows, ALiBi and shared prefixes work as on one device.

The head runs on each rank's own tokens, and `Answers` gathers its results. So every rank computes
the entire loss of any objective, and the gradient of its own tokens. The ranks' gradients add up.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.data.batches.packing import Pack
from lit_sft.data.batches.token_split import Spread
from lit_sft.models.nn.attention import PackedBackend
from lit_sft.ops.attention import Attention, AttentionSpec
from lit_sft.spans import Spans


class ContextGroup(Protocol):
    """The ranks that split each pack. Both methods are collectives, and have gradients."""

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[r]` to each rank r. Row r of the result comes from rank r."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the ranks' rows. All ranks must compute the same loss from the result."""


def exchanged_heads(heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """How many query heads and key heads the ranks exchange, which are multiples of `ranks`.

    A query head must land beside its key head. So key heads are repeated if there are too few for
    all ranks, and heads of zeros are added if that is not enough.
    """
    group = heads // key_heads
    options = []
    for repeats in (n for n in range(1, group + 1) if group % n == 0):
        padded = math.ceil(key_heads * repeats / ranks) * ranks
        options.append((padded * group // repeats, padded))
    return min(options)


class SplitBackend(PackedBackend):
    """Attention for one rank's `Pack.part`."""

    def __init__(
        self, pack: Pack, attention: Callable[[Spans], Attention], group: ContextGroup
    ) -> None:
        super().__init__(pack, attention)
        assert pack.split is not None
        self._split, self._group = pack.split, group

    def _attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spec: AttentionSpec,
        where_read: bool,
    ) -> Tensor:
        split, heads = self._split, query.size(1)
        queries = split.where_read if where_read else split.everywhere
        all_heads, all_key_heads = exchanged_heads(heads, key.size(1), split.ranks)
        if (repeats := heads * all_key_heads // (all_heads * key.size(1))) > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        # Under autocast, queries and keys may be in fp32, which would double their traffic.
        query = self._to_heads(query.to(value.dtype), all_heads, queries)
        key = self._to_heads(key.to(value.dtype), all_key_heads, split.everywhere)
        value = self._to_heads(value, all_key_heads, split.everywhere)
        spec = self._for_own_heads(spec, heads, all_heads)
        output = super()._attend(layer, query, key, value, spec, where_read)
        return self._to_tokens(output, queries)[:, :heads]

    def _to_heads(self, x: Tensor, heads: int, spread: Spread) -> Tensor:
        """From [own tokens, heads, width] to [tokens, own heads, width]."""
        if heads > x.size(1):
            x = F.pad(x, (0, 0, 0, heads - x.size(1)))
        by_rank = x.unflatten(1, (self._split.ranks, -1)).transpose(0, 1)
        return self._group.all_to_all(by_rank).flatten(0, 1).index_select(0, spread.places)

    def _to_tokens(self, x: Tensor, spread: Spread) -> Tensor:
        """The reverse of `_to_heads`."""
        by_rank = x.index_select(0, spread.items.flatten()).unflatten(0, spread.items.shape)
        return self._group.all_to_all(by_rank).transpose(0, 1).flatten(1, 2)

    def _for_own_heads(self, spec: AttentionSpec, heads: int, all_heads: int) -> AttentionSpec:
        count, padding = all_heads // self._split.ranks, all_heads - heads
        own = slice(self._split.rank * count, (self._split.rank + 1) * count)
        if spec.slopes:
            spec = replace(spec, slopes=(spec.slopes + (0.0,) * padding)[own])
        if spec.sinks is not None:
            spec = replace(spec, sinks=F.pad(spec.sinks, (0, padding))[own])
        return spec
