"""Rotary scaling that depends on a sequence's length, for each sequence of a pack.

A model with LongRoPE has one set of frequencies for sequences up to some length, and another for
longer ones. transformers chooses a set for the entire batch, by its largest position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.models.nn.token_context import TokenContext

Rotary = tuple[Tensor, Tensor]  # cos and sin of each token's position


def install(decoder: Any, short_length: int | None, context: TokenContext) -> None:
    """Make each sequence's rotation independent of the others in its pack."""
    original: Any = getattr(decoder, "rotary_emb", None)
    if short_length:
        decoder.rotary_emb = RotaryByLength(original, short_length, context)
    elif getattr(original, "rope_type", None) == "dynamic":
        # Dynamic scaling starts only beyond the context, but checking for that waits for the GPU.
        original.rope_type = "default"


class RotaryByLength(nn.Module):
    def __init__(self, original: nn.Module, short_length: int, context: TokenContext) -> None:
        super().__init__()
        self.original, self.short_length, self.context = original, short_length, context

    def forward(self, hidden: Tensor, position_ids: Tensor, *args: Any) -> Rotary:
        if self.context.is_long is None:  # a call through transformers' own API
            return self.original(hidden, position_ids, *args)
        # transformers chooses the frequencies by the largest position. So the positions are clamped
        # to get the short table, and one large position is appended to get the long table.
        short = self.original(hidden, position_ids.clamp(max=self.short_length - 1), *args)
        long = self.original(hidden, F.pad(position_ids, (0, 1), value=self.short_length), *args)
        is_long = self.context.is_long[..., None]
        cos, sin = (torch.where(is_long, a[:, :-1], b) for a, b in zip(long, short, strict=True))
        return cos, sin
