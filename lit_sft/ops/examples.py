"""Inputs on which a fast op is compared with its plain version, at the model's own widths."""

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.delta_rule import Inputs
from lit_sft.ops.flash import COLUMNS
from lit_sft.ops.fused import Function
from lit_sft.ops.grouped_linear import Groups
from lit_sft.ops.lora import Mask, Projection
from lit_sft.ops.segments import Segments
from lit_sft.spans import Spans

# torch.compile tunes a kernel for the first sizes that it sees, and assumes that sizes which are
# equal then will always be equal. So these sizes are about those of a real pack, and are prime.
_TOKENS = 509
_ANSWERS = 61

# (call, *inputs), where `call(version, *inputs)` runs the op in each way that a model does
Example = tuple[Any, ...]


@dataclass(frozen=True)
class RecurrentSizes:
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    window: int  # the tokens that the convolution reads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    specs: tuple[AttentionSpec, ...]  # each distinct spec among the attention layers
    lora_group: int = 2  # the most LoRA layers that share an input
    recurrent: RecurrentSizes = RecurrentSizes(4, 2, 64, 64, 4)


class Examples:
    """Each method returns the example for the op of the same name. They are deterministic."""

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

    def rms_norm(self) -> Example:
        def call(norm: Function, x: Tensor, weight: Tensor) -> Tensor:
            """With the residual connection, and without."""
            return torch.stack([*norm(x, weight, 1e-6), norm(x, weight, 1e-6)[0]])

        return call, self._input(1, _TOKENS, self.sizes.hidden), self._input(self.sizes.hidden)

    def swiglu(self) -> Example:
        shape = (1, _TOKENS, self.sizes.intermediate)
        return operator.call, self._input(*shape), self._input(*shape)

    def rotation(self) -> Example:
        angles = self._random(1, _TOKENS, self.sizes.head_width // 2, deviation=3).repeat(1, 1, 2)
        x = self._input(1, _TOKENS, self.sizes.heads, self.sizes.head_width)
        return operator.call, x, angles.cos(), angles.sin()

    def lora(self) -> Example:
        width, outputs, rank, count = self.sizes.hidden, 56, 8, self.sizes.lora_group
        weights = self._random(count, outputs, width, deviation=width**-0.5)
        a = self._input(count, rank, width, deviation=width**-0.5)
        b = self._input(count, outputs, rank, deviation=rank**-0.5)
        token_keys = self._integers(-(2**31), 2**31, _TOKENS).int()
        feature_keys = [self._integers(-(2**31), 2**31, width).int() | 1 for _ in range(count)]
        masks = [Mask(token_keys, keys, 0.1) for keys in feature_keys]

        def call(lora: Function, x: Tensor, weights: Tensor, a: Tensor, b: Tensor) -> Tensor:
            """With a group of every size, since in the last layer k and v run without q."""
            projections = [
                Projection(partial(F.linear, weight=weights[n]), b[n], 2.0, mask)
                for n, mask in enumerate(masks)
            ]
            groups = (lora(x, a[:size], projections[:size]) for size in range(1, count + 1))
            return torch.stack([output for group in groups for output in group])

        return call, self._input(_TOKENS, width), weights, a, b

    def widening(self) -> Example:
        def call(widen: Function, qkv: Tensor, *columns: Tensor) -> Tensor:
            return torch.stack(widen(*qkv.unbind(1), columns))

        heads = self.sizes.heads
        shapes = ((heads, COLUMNS), (_TOKENS, 1, COLUMNS), (COLUMNS,))
        qkv = self._input(_TOKENS, 3, heads, self.sizes.head_width)
        return call, qkv, *(self._random(*shape) for shape in shapes)

    def cross_entropy(self) -> Example:
        logits = self._random(_ANSWERS, self.sizes.vocabulary, deviation=3)
        return operator.call, logits, self._integers(0, self.sizes.vocabulary, _ANSWERS)

    def grouped_linear(self) -> Example:
        """Four experts, of which the second gets no token. They are small, for a quick check."""
        width = self.sizes.hidden
        ends = torch.tensor([100, 100, 101, _TOKENS], dtype=torch.int32).to(self.device)
        weights = self._input(4, 64, width, deviation=width**-0.5)
        return operator.call, self._input(_TOKENS, width), weights, Groups(ends, _TOKENS)

    def _spans(self) -> Spans:
        """Three sequences. The second shares 280 tokens with the first, and the third has 1."""
        tokens = torch.arange(_TOKENS)
        paths = [tokens[:320], torch.cat([tokens[:280], tokens[320:-1]]), tokens[-1:]]
        return Spans.of(paths, [320, _TOKENS - 321, 1], _TOKENS).to(self.device)

    def convolution(self) -> Example:
        channels, window = self.sizes.recurrent.channels, self.sizes.recurrent.window
        x, weight = self._input(_TOKENS + window - 1, channels), self._input(window, channels)
        return operator.call, x, weight, Segments(self._spans(), window - 1).windows

    def delta_rule(self) -> Example:
        """Both levels of the three sequences, so that the second continues from a memory."""
        sizes, levels = self.sizes.recurrent, Segments(self._spans(), history=1).levels

        def call(
            rule: Function, query: Tensor, key: Tensor, value: Tensor, gates: Tensor
        ) -> Tensor:
            query, key = (F.normalize(x, dim=-1) for x in (query, key))
            # A slow decay, so that a memory which leaks into another sequence would show.
            log_decay, strength = -0.02 * F.softplus(gates[0].float()), gates[1].float().sigmoid()
            inputs = query, key, value, log_decay, strength
            first, second = zip(*(x.split(sum(levels[0].lengths)) for x in inputs), strict=True)
            output, memory = rule(Inputs(*first), None, levels[0])
            continued, _ = rule(Inputs(*second), memory[levels[1].sources], levels[1])
            return torch.cat([output, continued])

        query, key = (self._input(_TOKENS, sizes.key_heads, sizes.key_width) for _ in range(2))
        value = self._input(_TOKENS, sizes.heads, sizes.value_width)
        return call, query, key, value, self._input(2, _TOKENS, sizes.heads)

    def attention(self) -> Example:
        sizes, spans = self.sizes, self._spans()
        # A model's own window is too wide to hide any key of the example.
        specs = [replace(spec, window=100 if spec.window else None) for spec in sizes.specs]
        sinks = self._random(sizes.heads, deviation=3)  # the model's own are not loaded yet
        specs = [spec if spec.sinks is None else replace(spec, sinks=sinks) for spec in specs]

        def call(attention: Function, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return torch.stack([attention(spans)(query, key, value, spec) for spec in specs])

        query = self._input(_TOKENS, sizes.heads, sizes.head_width)
        key = self._input(_TOKENS, sizes.key_heads, sizes.head_width)
        value = self._input(_TOKENS, sizes.key_heads, sizes.head_width)
        return call, query, key, value
