"""Qwen3.5's recurrent layer, the gated delta network, on packs and in decoding.

transformers' own layer takes a row for each sequence. On a pack, its convolution and its memory
would pass from one record into the next.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.models.nn.lora import project
from lit_sft.ops import delta_rule
from lit_sft.ops.kernels import Kernels
from lit_sft.ops.segments import Segments

_NORM_EPS = 1e-6  # in the norms of queries and keys, whatever the config's is


class State(NamedTuple):
    """All that one layer knows of a sequence's earlier tokens. A batch has one more dimension."""

    history: Tensor  # [width - 1, channels], the convolution's latest inputs
    memory: Tensor  # [heads, key width, value width], in fp32

    @classmethod
    def stack(cls, states: Sequence["State"]) -> "State":
        return cls(*(torch.stack(parts) for parts in zip(*states, strict=True)))

    def unbind(self) -> list["State"]:
        return list(map(State, self.history, self.memory))


class Recurrence(Protocol):
    """The part of an attention backend that a recurrent layer calls."""

    def recur(self, layer: "GatedDeltaNet", inputs: Tensor, gates: Tensor) -> Tensor:
        """Run the layer's `scan` or `step`, with the states that the tokens continue from."""


class GatedDeltaNet(nn.Module):
    """Only the forward pass is replaced. The modules and the sizes are those of transformers."""

    kernels: Kernels
    conv1d: Any
    norm: Any
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_a: nn.Module
    in_proj_b: nn.Module
    out_proj: nn.Module
    A_log: nn.Parameter
    dt_bias: nn.Parameter
    conv_kernel_size: int
    key_dim: int
    head_k_dim: int
    head_v_dim: int

    @staticmethod
    def adopt(layer: Any, kernels: Kernels) -> "GatedDeltaNet":
        """Change one of transformers' layers to this class, in place."""
        layer.__class__ = _extending(layer.__class__)
        layer.kernels = kernels
        return layer

    @property
    def inputs(self) -> list[nn.Module]:
        """The projections that read the block's input."""
        return [self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b]

    def forward(self, hidden: Tensor, backend: Recurrence | None, **arguments: Any) -> Tensor:
        if backend is None:  # a padded batch with transformers' cache, as in beam search
            return super().forward(hidden, **arguments)
        inputs, output_gate, decay, strength = project(hidden.flatten(0, 1), *self.inputs)
        log_decay = -self.A_log.float().exp() * F.softplus(decay.float() + self.dt_bias)
        output = backend.recur(self, inputs, torch.stack([log_decay, strength.float().sigmoid()]))
        weight = self.norm.weight.to(output.dtype)
        normalized, _ = self.kernels.rms_norm(output, weight, self.norm.variance_epsilon)
        gated = self.kernels.swiglu(output_gate, normalized.flatten(1))
        return self.out_proj(gated).view(hidden.shape)

    def scan(
        self, inputs: Tensor, gates: Tensor, segments: Segments, resumed: Sequence[State] = ()
    ) -> tuple[Tensor, list[State]]:
        """A pack's outputs, and the states after the `stops` of `segments`.

        `gates` is [2, tokens, heads], and holds the delta rule's `log_decay` and `strength`.
        """
        history, memory = inputs.new_zeros(1, self.conv_kernel_size - 1, inputs.size(1)), None
        if resumed:
            empty = State(history[0], torch.zeros_like(resumed[0].memory))
            history, memory = State.stack([empty, *resumed])
        rows = torch.cat([inputs, history.flatten(0, 1)])
        ordered = self._convolved(rows, segments.windows, gates.index_select(1, segments.order))

        outputs, memories = [], []
        sizes = [sum(level.lengths) for level in segments.levels]
        by_level = zip(*(x.split(sizes) if sizes[1:] else [x] for x in ordered), strict=True)
        for level, own in zip(segments.levels, by_level, strict=True):
            before = None if memory is None else memory.index_select(0, level.sources)
            output, memory = self.kernels.delta_rule(delta_rule.Inputs(*own), before, level)
            outputs.append(output)
            memories.append(memory)
        output = torch.cat(outputs).index_select(0, segments.places)
        if not len(segments.stop_segments):
            return output, []
        stopped = State(rows[segments.stop_windows], torch.cat(memories)[segments.stop_segments])
        return output, stopped.unbind()

    def step(
        self, inputs: Tensor, gates: Tensor, states: Sequence[State]
    ) -> tuple[Tensor, list[State]]:
        """One token after each of the states: the outputs, and the new states."""
        history, memory = State.stack(states)
        rows = torch.cat([history, inputs[:, None]], 1)
        windows = torch.arange(rows.shape[:2].numel(), device=rows.device).view(len(rows), -1).T
        convolved = self._convolved(rows.flatten(0, 1), windows.contiguous(), gates)
        output, memory = delta_rule.step(convolved, memory)
        return output, State(rows[:, 1:], memory).unbind()

    def _convolved(self, rows: Tensor, windows: Tensor, gates: Tensor) -> delta_rule.Inputs:
        weight = self.conv1d.weight.squeeze(1).T.contiguous()
        mixed = self.kernels.convolution(rows, weight, windows)
        query, key, value = mixed.split([self.key_dim] * 2 + [mixed.size(1) - 2 * self.key_dim], 1)
        width = self.head_k_dim

        def with_norm(x: Tensor, norm: float) -> Tensor:
            """RMSNorm gives each head the norm sqrt(width), which this weight undoes."""
            weight = x.new_full((width,), norm * width**-0.5, dtype=torch.float32)
            heads = x.unflatten(1, (-1, width))
            return self.kernels.rms_norm(heads, weight, _NORM_EPS / width)[0].to(x.dtype)

        value = value.unflatten(1, (-1, self.head_v_dim))
        return delta_rule.Inputs(with_norm(query, width**-0.5), with_norm(key, 1), value, *gates)


@cache
def _extending(original: type) -> type:
    """Our subclass of `original`. transformers has one class for dense models and one for MoEs."""
    return type(GatedDeltaNet.__name__, (GatedDeltaNet, original), {})
