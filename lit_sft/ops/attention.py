"""Causal attention over a pack's spans, with grouped key heads, a window, a soft cap and ALiBi.

Queries, keys and values are [tokens, heads, width]. An object serves one forward pass, and makes
the tables that all layers share once.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lit_sft.spans import Spans

# cuDNN is left out. It builds a graph for each new shape, and its backward pass can give NaN.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# With more keys a token than this, the gathered keys are made again for the backward pass.
MOST_KEYS_KEPT = 1.5


@dataclass(frozen=True)
class Scoring:
    """How a layer scores a key against a query."""

    scale: float
    slopes: tuple[float, ...] | None = None  # ALiBi's, as floats that no cast can round
    window: int | None = None  # how many keys a query sees, its own included
    softcap: float | None = None  # a bound that tanh keeps the scores within


def aligned(size: int) -> int:
    """CUDA's kernels copy a bias unless its rows are a multiple of 16 long."""
    return math.ceil(size / 16) * 16


def dense_bias(scoring: Scoring, queries: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """[batch, heads or 1, queries, keys] for query positions of [batch, queries]; causal too."""
    distance = (queries[..., None] - torch.arange(keys, device=queries.device))[:, None]
    slopes = torch.tensor(scoring.slopes or (0.0,)).to(queries.device, non_blocking=True)
    # Distances stay integers until they are multiplied: bf16 cannot count past 256.
    bias = (-slopes[:, None, None] * distance).to(dtype)
    unseen = distance < 0
    if scoring.window:
        unseen |= distance >= scoring.window
    return bias.masked_fill_(unseen, -torch.inf)


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring
) -> Tensor:
    """torch's attention, on [batch, heads, tokens, width]. It is causal if there is no bias."""
    if scoring.softcap:
        assert bias is not None
        return _softcapped(query, key, value, bias, scoring.scale, scoring.softcap)
    groups = query.size(1) // key.size(1)
    if groups > 1 and query.is_cuda:  # enable_gqa would fall to the kernel that stores all scores
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    with sdpa_kernel(_SDPA_BACKENDS):
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            bias,
            is_causal=bias is None,
            scale=scoring.scale,
            enable_gqa=query.size(1) != key.size(1),
        )


def _softcapped(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float
) -> Tensor:
    """None of torch's kernels has a soft cap, so this stores all scores."""
    groups = query.size(1) // key.size(1)
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + bias
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


class Attention:
    """The plain definition: one call of torch's attention for each span."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        self._biases: dict[Scoring, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # Under autocast, a norm or a rotation may have left queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if torch.is_grad_enabled() and len(self.spans.key_index) > MOST_KEYS_KEPT * len(key):
            # The gathered keys hold a shared prefix once for each sequence that has it.
            return checkpoint(
                self._gather_and_attend,
                query,
                key,
                value,
                scoring,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        return self._gather_and_attend(query, key, value, scoring)

    def _gather_and_attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        if self.spans.gathers:
            key = _Gather.apply(key, self.spans.key_index)
            value = _Gather.apply(value, self.spans.key_index)
        return self.attend(query, key, value, scoring)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Here each span has keys and values of its own."""
        if self.spans.gathers:
            query = query.contiguous()  # a view of fused q, k and v would keep all three alive
        outputs = []
        for own_query, own_key, own_value in zip(
            query.split(self.spans.query_lengths),
            key.split(self.spans.key_lengths),
            value.split(self.spans.key_lengths),
            strict=True,
        ):
            bias = self._bias(scoring, own_query, len(own_key))
            q, k, v = (x[None].transpose(1, 2) for x in (own_query, own_key, own_value))
            outputs.append(sdpa(q, k, v, bias, scoring).squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    def _bias(self, scoring: Scoring, query: Tensor, keys: int) -> Tensor | None:
        """A corner of one table, which serves all layers and spans."""
        window_hides_keys = scoring.window is not None and scoring.window < keys
        if len(query) == keys and not (scoring.slopes or scoring.softcap or window_hides_keys):
            return None
        if scoring not in self._biases:
            size = aligned(max(self.spans.key_lengths))
            positions = torch.arange(size, device=query.device)[None]
            self._biases[scoring] = dense_bias(scoring, positions, size, query.dtype)
        return self._biases[scoring][..., keys - len(query) : keys, :keys]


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
