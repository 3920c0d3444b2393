"""Inputs on which a fast op is compared with its plain one, at the model's own widths."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_sft.ops.attention import Scoring
from lit_sft.ops.lora import Mask
from lit_sft.spans import Spans

# torch.compile tunes a kernel for the first sizes that it meets, and takes sizes that are equal
# then to be equal always. So these are of a real pack's order, and prime.
_TOKENS = 509
_ANSWERS = 61


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    scorings: tuple[Scoring, ...]  # each kind that the layers have


class Examples:
    """Each method returns the arguments of the op of its name, the same ones every time."""

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> None:
        self.sizes, self.device, self.dtype = sizes, device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int, deviation: float = 1.0) -> Tensor:
        values = deviation * torch.randn(shape, generator=self._generator)
        return values.to(self.device, self.dtype)

    def _input(self, *shape: int, deviation: float = 1.0) -> Tensor:
        return self._random(*shape, deviation=deviation).requires_grad_()

    def _integers(self, low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high, (count,), generator=self._generator).to(self.device)

    def rms_norm(self) -> tuple[Any, ...]:
        return self._input(1, _TOKENS, self.sizes.hidden), self._input(self.sizes.hidden), 1e-6

    def swiglu(self) -> tuple[Any, ...]:
        shape = (1, _TOKENS, self.sizes.intermediate)
        return self._input(*shape), self._input(*shape)

    def rotation(self) -> tuple[Any, ...]:
        angles = self._random(1, _TOKENS, self.sizes.head_width // 2, deviation=3).repeat(1, 1, 2)
        x = self._input(1, _TOKENS, self.sizes.heads, self.sizes.head_width)
        return x, angles.cos(), angles.sin()

    def lora(self) -> tuple[Any, ...]:
        width, rank = self.sizes.hidden, 8
        result, x = self._input(_TOKENS, width), self._input(_TOKENS, width)
        a = self._input(rank, width, deviation=width**-0.5)
        b = self._input(width, rank, deviation=rank**-0.5)
        token_keys = self._integers(-(2**31), 2**31, _TOKENS).int()
        feature_keys = self._integers(-(2**31), 2**31, width).int() | 1
        return result, x, a, b, 2.0, Mask(token_keys, feature_keys, 0.1)

    def cross_entropy(self) -> tuple[Any, ...]:
        logits = self._random(_ANSWERS, self.sizes.vocabulary, deviation=3)
        return logits, self._integers(0, self.sizes.vocabulary, _ANSWERS)

    def grouped_linear(self) -> tuple[Any, ...]:
        """Four experts, of which the second gets no token. A whole one would be slow to check."""
        width = self.sizes.hidden
        ends = torch.tensor([100, 100, 101, _TOKENS], dtype=torch.int32).to(self.device)
        return self._input(_TOKENS, width), self._input(4, 64, width, deviation=width**-0.5), ends

    def attention(self) -> tuple[Any, ...]:
        """Three sequences: one whole, one that shares 280 of its tokens, and one of one token."""
        sizes, tokens = self.sizes, torch.arange(_TOKENS)
        paths = [tokens[:320], torch.cat([tokens[:280], tokens[320:-1]]), tokens[-1:]]
        spans = Spans.of(paths, [320, _TOKENS - 321, 1], _TOKENS).to(self.device)
        query = self._input(_TOKENS, sizes.heads, sizes.head_width)
        key = self._input(_TOKENS, sizes.key_heads, sizes.head_width)
        value = self._input(_TOKENS, sizes.key_heads, sizes.head_width)
        return spans, query, key, value, sizes.scorings
