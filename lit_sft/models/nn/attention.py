"""Attention backends. A backend knows how the tokens of one call are divided into sequences.

A model is called with an `attention_backend`, which transformers passes to every attention layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lit_sft.data.batches.packing import Pack
from lit_sft.models.nn.recurrent import GatedDeltaNet, State
from lit_sft.ops.attention import BLOCK, Attention, AttentionSpec, dense_bias, recomputed, sdpa
from lit_sft.ops.segments import Segments
from lit_sft.spans import Spans

IMPLEMENTATION = "lit_sft"


class AttentionBackend(ABC):
    @abstractmethod
    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Arguments and result are [batch, tokens, heads, width]."""

    def attend_where_read(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """For the last layer, which has queries only for the tokens that the head reads."""
        raise NotImplementedError

    def recur(self, layer: GatedDeltaNet, inputs: Tensor, gates: Tensor) -> Tensor:
        """Run a recurrent layer's `scan` or `step`, from the states before the tokens."""
        raise NotImplementedError


class PromptCache(Protocol):
    """The part of a KV cache's interface that a prefill uses."""

    resumed: list[int]  # the last cached token of each prompt that has one, as the pack numbers it
    stops: list[int]  # the last token of each prompt that this pass adds to the cache

    def states(self, layer: nn.Module) -> list[State]:
        """A recurrent layer's state after each of the `resumed` tokens."""

    def store_states(self, layer: nn.Module, states: list[State]) -> None:
        """Keep a recurrent layer's state after each of the `stops`."""

    def update(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the prompts' keys and values. Return them with the cached prefixes' appended."""


class PackedBackend(AttentionBackend):
    """A pack, as a batch of one row. A `cache` is filled with its prompts' keys and values."""

    def __init__(
        self, pack: Pack, attention: Callable[[Spans], Attention], cache: PromptCache | None = None
    ) -> None:
        self.cache = cache
        self._everywhere = attention(pack.spans)
        self._where_read = attention(pack.read_spans)
        self._spans = pack.spans
        self._segments: Segments | None = None

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
        return self._attend(layer, query, key, value, spec, where_read=False).unsqueeze(0)

    def attend_where_read(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
        return self._attend(layer, query, key, value, spec, where_read=True).unsqueeze(0)

    def _attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spec: AttentionSpec,
        where_read: bool,
    ) -> Tensor:
        """Arguments and result are [tokens, heads, width]."""
        if self.cache is not None:
            key, value = self.cache.update(layer, key, value)
        return (self._where_read if where_read else self._everywhere)(query, key, value, spec)

    def recur(self, layer: GatedDeltaNet, inputs: Tensor, gates: Tensor) -> Tensor:
        cache = self.cache
        if self._segments is None:
            cached = (cache.resumed, cache.stops) if cache else ()
            self._segments = Segments(self._spans, layer.conv_kernel_size - 1, *cached)
        if cache is None:
            return layer.scan(inputs, gates, self._segments)[0]
        output, states = layer.scan(inputs, gates, self._segments, cache.states(layer))
        cache.store_states(layer, states)
        return output


class PaddedBackend(AttentionBackend):
    """For calls through transformers' own API: a padded batch, with its mask and its cache."""

    def __init__(self, layer_arguments: dict[str, Any]) -> None:
        self.mask = layer_arguments.get("attention_mask")
        self.cache = layer_arguments.get("cache")

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        earlier, count = 0, query.size(2)
        if self.cache is not None:
            earlier = int(self.cache.get_seq_length(layer.layer_idx))
            key, value = self.cache.update(key, value, layer.layer_idx)
            earlier = min(earlier, key.size(2) - count)  # the cache drops keys outside the window

        def attend_block(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            end = start + query.size(2)
            positions = torch.arange(earlier + start, earlier + end, device=query.device)
            bias = dense_bias(spec, positions[None], key.size(2), query.dtype)
            if self.mask is not None:
                mask = self.mask[..., start:end, :]
                # Not -inf: a padding row sees no key at all, and must stay finite.
                masked = ~mask if mask.dtype == torch.bool else mask < 0
                bias = torch.where(masked, torch.finfo(query.dtype).min / 2, bias)
            return sdpa(query, key, value, bias, spec)

        if count <= BLOCK:
            return attend_block(0, query, key, value).transpose(1, 2)
        blocks = zip(range(0, count, BLOCK), query.split(BLOCK, 2), strict=True)
        outputs = [recomputed(attend_block, start, block, key, value) for start, block in blocks]
        return torch.cat(outputs, 2).transpose(1, 2)


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_backend: AttentionBackend | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """transformers' attention layers call this, with tensors of [batch, heads, tokens, width]."""
    if attention_backend is None:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **kwargs)
    scale = kwargs.get("scaling") or query.size(-1) ** -0.5
    spec = AttentionSpec(scale, window=kwargs.get("sliding_window"))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return attention_backend.attend(layer, query, key, value, spec), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
