"""Causal attention over a pack's spans: grouped key heads, a window, a soft cap, sinks and ALiBi.

Queries, keys and values are [tokens, heads, width]. An `Attention` object serves one forward pass,
and builds the bias tables once for all layers. Where attention needs a bias or its scores in
memory, it takes a block of queries at a time, so that memory is linear in the length.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lit_sft.spans import Spans

# cuDNN is left out. It builds a graph for each new shape, and its backward pass can give NaN.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# With more gathered keys per token than this, the backward pass gathers them again.
_MOST_KEYS_KEPT = 1.5
_ALIGNMENT = 16
BLOCK = 256  # queries


@dataclass(frozen=True)
class AttentionSpec:
    """How a layer computes its attention scores."""

    scale: float
    slopes: tuple[float, ...] | None = None  # ALiBi's, as floats that no cast can round
    window: int | None = None  # how many keys a query sees, its own included
    softcap: float | None = None  # tanh keeps the scores within this bound
    # [heads], a score that joins each softmax and has no value, so it only takes weight from the
    # keys. Specs that differ only in this are equal, because they have the same bias table.
    sinks: Tensor | None = field(default=None, compare=False)

    @property
    def needs_scores(self) -> bool:
        """Whether the scores must be stored. torch's SDPA has no soft cap, and no sinks."""
        return bool(self.softcap) or self.sinks is not None


def aligned(size: int) -> int:
    """CUDA's kernels copy a bias unless its rows are a multiple of 16 long."""
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def dense_bias(spec: AttentionSpec, queries: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """The causal mask plus ALiBi, as [batch, heads or 1, queries, keys].

    `queries` holds the queries' positions, as [batch, queries].
    """
    distance = (queries[..., None] - torch.arange(keys, device=queries.device))[:, None]
    slopes = torch.tensor(spec.slopes or (0.0,)).to(queries.device, non_blocking=True)
    # Distances stay integers until they are multiplied: bf16 cannot count past 256.
    bias = (-slopes[:, None, None] * distance).to(dtype)
    unseen = distance < 0
    if spec.window:
        unseen |= distance >= spec.window
    return bias.masked_fill_(unseen, -torch.inf)


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, spec: AttentionSpec
) -> Tensor:
    """torch's attention, on [batch, heads, tokens, width]. It is causal if there is no bias."""
    if spec.needs_scores:
        assert bias is not None
        return recomputed(_from_scores, query, key, value, bias, spec)
    if query.is_cuda:
        key, value = _repeat_key_heads(query, key, value)
    with sdpa_kernel(_SDPA_BACKENDS):
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            bias,
            is_causal=bias is None,
            scale=spec.scale,
            enable_gqa=query.size(1) != key.size(1),
        )


def _repeat_key_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Give each query head (dimension 1) its own key head. On a GPU, grouped key heads would send
    torch's attention to the kernel that stores all scores."""
    groups = query.size(1) // key.size(1)
    if groups == 1:
        return key, value
    return key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)


def _from_scores(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, spec: AttentionSpec
) -> Tensor:
    key, value = _repeat_key_heads(query, key, value)
    if spec.softcap:
        capped = (query @ key.mT).mul_(spec.scale / spec.softcap).tanh_()
        scores = torch.add(bias, capped, alpha=spec.softcap)
    else:
        scores = torch.add(bias, query @ key.mT, alpha=spec.scale)
    if spec.sinks is not None:
        sinks = spec.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.size(2)]
    return weights.to(value.dtype) @ value


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The backward pass calls `function` again, so that only its arguments are kept."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


class Attention:
    """The plain definition: torch's attention, on one span after another."""

    def __init__(self, spans: Spans, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu
        self.spans = spans
        self._biases: dict[AttentionSpec, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        # Under autocast, a norm or a rotation may have left queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if missing := key.size(-1) - value.size(-1):
            # DeepSeek's values are narrower than its keys, and the fast kernels need one width.
            return self(query, key, F.pad(value, (0, missing)), spec)[..., : value.size(-1)]
        if len(self.spans.key_index) > _MOST_KEYS_KEPT * len(key):
            # The gathered keys hold a shared prefix once for each sequence that has it.
            return recomputed(self._gather_and_attend, query, key, value, spec)
        return self._gather_and_attend(query, key, value, spec)

    def _gather_and_attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        if self.spans.gathers:
            key = _Gather.apply(key, self.spans.key_index)
            value = _Gather.apply(value, self.spans.key_index)
        return self.attend(query, key, value, spec)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Attention on gathered keys and values, of which each span has its own."""
        if self.spans.gathers:
            query = query.contiguous()  # a view of fused q, k and v would keep all three alive
        if self.on_gpu and not spec.needs_scores:  # here, or each block would keep its own copy
            key, value = _repeat_key_heads(query, key, value)
        outputs = []
        for own in zip(
            query.split(self.spans.query_lengths),
            key.split(self.spans.key_lengths),
            value.split(self.spans.key_lengths),
            strict=True,
        ):
            q, k, v = (x[None].transpose(1, 2) for x in own)
            blocks = self._attend_in_span(q, k, v, spec)
            outputs += [block.squeeze(0).transpose(0, 1) for block in blocks]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_in_span(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> list[Tensor]:
        """The outputs, in blocks. All tensors are [1, heads, tokens, width]."""
        queries, keys = query.size(2), key.size(2)
        window_hides_keys = spec.window is not None and spec.window < keys
        if queries == keys and not (spec.slopes or spec.needs_scores or window_hides_keys):
            return [sdpa(query, key, value, None, spec)]
        bounds = self.blocks(keys - queries, keys)
        blocks = query.split([end - start for start, end in bounds], 2) if bounds[1:] else [query]
        return [
            self.attend_block(block, key, value, spec, start, end)
            for block, (start, end) in zip(blocks, bounds, strict=True)
        ]

    def blocks(self, first: int, end: int) -> list[tuple[int, int]]:
        """The positions at which a span's blocks start and end. They end at multiples of BLOCK, so
        that their parts of the bias table are aligned."""
        return list(pairwise([first, *range((first // BLOCK + 1) * BLOCK, end, BLOCK), end]))

    def attend_block(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, start: int, end: int
    ) -> Tensor:
        oldest = max(0, start + 1 - (spec.window or end)) // _ALIGNMENT * _ALIGNMENT
        seen = slice(oldest, end)
        bias = self._bias(spec, query, slice(start, end), seen)
        return sdpa(query, key[:, :, seen], value[:, :, seen], bias, spec)

    def _bias(self, spec: AttentionSpec, like: Tensor, queries: slice, keys: slice) -> Tensor:
        """The bias depends only on distances, so one table serves all blocks, spans and layers:
        the table of the longest span's last block."""
        if spec not in self._biases:
            longest = max(self.spans.key_lengths)
            size = aligned(longest) if longest <= BLOCK else math.ceil(longest / BLOCK) * BLOCK
            positions = torch.arange(max(0, size - BLOCK), size, device=like.device)
            self._biases[spec] = dense_bias(spec, positions[None], size, like.dtype)
        table = self._biases[spec]
        block_start = queries.start // BLOCK * BLOCK
        shift = table.size(3) - table.size(2) - block_start
        rows = slice(queries.start - block_start, queries.stop - block_start)
        return table[:, :, rows, keys.start + shift : keys.stop + shift]


class _Gather(torch.autograd.Function):
    """index_select whose gradients add up in fp32. A shared token gets one from each sequence,
    and a sum in bf16 stops growing after a few hundred terms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = x.shape, index
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.index, grad.float()).to(grad.dtype), None
