"""The decoder layer of Llama and of similar families, written with lit_sft's ops.

Each class takes over the parameters of the transformers module that it replaces, under the same
names. So checkpoints, LoRA targets and strategies see no difference.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.models.families import Family
from lit_sft.models.nn.attention import AttentionBackend, PaddedBackend
from lit_sft.models.nn.lora import project
from lit_sft.models.nn.recurrent import GatedDeltaNet
from lit_sft.models.nn.rotary import Rotary
from lit_sft.models.nn.token_context import TokenContext
from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.kernels import Kernels

_PROJECTIONS = ("W_pack", "q_proj", "k_proj", "v_proj", "o_proj")


def layers_of(model: nn.Module) -> nn.ModuleList:
    """The decoder layers. Families name this list differently, but it is always the largest."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda layers: len(list(layers.modules())))


@dataclass(frozen=True)
class _Shared:
    """What all layers of a model have in common."""

    config: Any
    family: Family
    kernels: Kernels
    context: TokenContext


def install(decoder: Any, family: Family, kernels: Kernels, context: TokenContext) -> None:
    """Replace the decoder's layers and its final norm with lit_sft's."""
    shared = _Shared(decoder.config, family, kernels, context)
    for index, layer in enumerate(decoder.layers):
        decoder.layers[index] = DecoderLayer(layer, shared)
    decoder.norm = RMSNorm(decoder.norm, shared)


class RMSNorm(nn.Module):
    def __init__(self, original: Any, shared: _Shared) -> None:
        super().__init__()
        self.weight, self.kernels = original.weight, shared.kernels
        self.eps, self.offset = shared.config.rms_norm_eps, shared.family.norm_offset

    def forward(self, x: Tensor, with_residual: bool = False) -> Any:
        """`with_residual` also returns `x`, for the residual connection around the norm."""
        # In half precision, the sum would lose most digits of a small weight.
        weight = self.weight.float() + self.offset if self.offset else self.weight.to(x.dtype)
        output, residual = self.kernels.rms_norm(x, weight, self.eps)
        return (output.to(x.dtype), residual) if with_residual else output.to(x.dtype)


class MLP(nn.Module):
    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        self.gate_proj = original.gate_proj
        self.up_proj = original.up_proj
        self.down_proj = original.down_proj
        self.kernels = kernels

    @property
    def inputs(self) -> list[nn.Module]:
        """The projections that read the block's input."""
        return [self.gate_proj, self.up_proj]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.swiglu(*project(x, *self.inputs)))


class RoutedMLP(nn.Module):
    """gpt-oss's MoE block. It returns only the output, where transformers' block returns a pair."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.router, self.experts = original.router, original.experts

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        _, weights, chosen = self.router(rows)
        return self.experts(rows, chosen, weights).view(x.shape)


def _mlp(original: Any, shared: _Shared) -> nn.Module:
    """An MLP with another activation, or any other MoE block, remains transformers' own."""
    if hasattr(original, "router"):
        return RoutedMLP(original)
    is_silu = getattr(shared.config, "hidden_act", None) == "silu"
    return MLP(original, shared.kernels) if is_silu and hasattr(original, "gate_proj") else original


class SelfAttention(nn.Module):
    W_pack: nn.Module  # Baichuan2 has this in place of the next three
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module

    def __init__(self, original: Any, shared: _Shared) -> None:
        super().__init__()
        self.kernels, self.context = shared.kernels, shared.context
        self.layer_idx, self.head_dim = original.layer_idx, original.head_dim
        for name in _PROJECTIONS:
            if hasattr(original, name):
                self.add_module(name, getattr(original, name))
        self.normalizes_heads = hasattr(original, "q_norm")  # as Qwen3 and Gemma 3 do
        if self.normalizes_heads:
            self.q_norm = RMSNorm(original.q_norm, shared)
            self.k_norm = RMSNorm(original.k_norm, shared)
        self.spec, self.sinks = _spec(original, shared), getattr(original, "sinks", None)
        # In Qwen3.5, each head of q_proj holds a query, and then a gate for that head's output.
        width = original.o_proj.in_features
        self.gates_output = hasattr(self, "q_proj") and original.q_proj.out_features == 2 * width
        self.has_half_tables = shared.family.half_rotary_tables
        # ALiBi takes the place of rotation, and some of SmolLM3's layers have neither.
        self.rotates = not self.spec.slopes and getattr(original, "use_rope", True)

    @property
    def inputs(self) -> list[nn.Module]:
        """The projections that read the block's input."""
        return [self.W_pack] if hasattr(self, "W_pack") else [self.q_proj, self.k_proj, self.v_proj]

    @property
    def spec_with_sinks(self) -> AttentionSpec:
        """The sinks are looked up for each call, because FSDP replaces that parameter."""
        return self.spec if self.sinks is None else replace(self.spec, sinks=self.sinks)

    def forward(
        self, hidden: Tensor, rotary: Rotary, backend: AttentionBackend, read_at: Tensor | None
    ) -> Tensor:
        """The output for the tokens `read_at`, or for all."""
        query, key, value = self._project(hidden, read_at)
        if self.gates_output:
            query, gate = query.unflatten(2, (-1, 2)).unbind(3)
        if self.normalizes_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        if self.rotates:
            cos, sin = (x.repeat(1, 1, 2) for x in rotary) if self.has_half_tables else rotary
            query = self._rotated(query, _select(cos, read_at), _select(sin, read_at))
            key = self._rotated(key, cos, sin)
        attend = backend.attend if read_at is None else backend.attend_where_read
        attended = attend(self, query, key, value, self.spec_with_sinks)
        if self.gates_output:
            attended = attended * gate.sigmoid()
        with self.context.only(read_at):
            return self.o_proj(attended.flatten(2))

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Tables that are narrower than a head rotate only its first features."""
        if cos.size(-1) == self.head_dim:
            return self.kernels.rotation(x, cos, sin)
        rotating, rest = x.split([cos.size(-1), self.head_dim - cos.size(-1)], -1)
        return torch.cat([self.kernels.rotation(rotating, cos, sin), rest], -1)

    def _project(self, hidden: Tensor, read_at: Tensor | None) -> tuple[Tensor, ...]:
        """Queries, keys and values, as [batch, tokens, heads, width]."""
        if hasattr(self, "W_pack"):
            query, key, value = self.W_pack(hidden).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
            return _select(query, read_at), key, value
        if read_at is None:
            projected = project(hidden, *self.inputs)
        else:
            with self.context.only(read_at):
                query = self.q_proj(_select(hidden, read_at))
            projected = [query, *project(hidden, self.k_proj, self.v_proj)]
        return tuple(x.unflatten(-1, (-1, self.head_dim)) for x in projected)


def _spec(attention: Any, shared: _Shared) -> AttentionSpec:
    if hasattr(attention, "spec"):  # lit_sft's own BaichuanAttention
        return attention.spec
    family, config = shared.family, shared.config
    window = getattr(config if family.one_window else attention, "sliding_window", None)
    softcap = getattr(config, family.score_softcap) if family.score_softcap else None
    return AttentionSpec(attention.scaling, window=window, softcap=softcap)


class DecoderLayer(nn.Module):
    # No attention follows the model's last layer, so it need only compute what the head reads.
    is_last = False

    def __init__(self, original: Any, shared: _Shared) -> None:
        super().__init__()
        self.context = shared.context
        self.is_recurrent = hasattr(original, "linear_attn")
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet.adopt(original.linear_attn, shared.kernels)
        else:
            self.self_attn = SelfAttention(original.self_attn, shared)
        self.mlp = _mlp(original.mlp, shared)
        self.input_layernorm = RMSNorm(original.input_layernorm, shared)
        self.post_attention_layernorm = RMSNorm(original.post_attention_layernorm, shared)
        self.normalizes_outputs = hasattr(original, "post_feedforward_layernorm")  # as Gemma does
        if self.normalizes_outputs:
            self.pre_feedforward_layernorm = RMSNorm(original.pre_feedforward_layernorm, shared)
            self.post_feedforward_layernorm = RMSNorm(original.post_feedforward_layernorm, shared)

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: Rotary,
        attention_backend: AttentionBackend | None = None,
        **kwargs: Any,
    ) -> Tensor:
        read_at = self.context.read_at if self.is_last else None
        normalized, hidden = self.input_layernorm(hidden, with_residual=True)
        if self.is_recurrent:
            attended = _select(self.linear_attn(normalized, attention_backend, **kwargs), read_at)
        else:
            backend = attention_backend or PaddedBackend(kwargs)
            attended = self.self_attn(normalized, position_embeddings, backend, read_at)
        del normalized  # without gradients, nothing else holds it while the MLP runs
        hidden = _select(hidden, read_at)
        with self.context.only(read_at):
            if not self.normalizes_outputs:
                norm, hidden = self.post_attention_layernorm, hidden + attended
            else:
                norm = self.pre_feedforward_layernorm
                hidden = hidden + self.post_attention_layernorm(attended)
            del attended
            normalized, hidden = norm(hidden, with_residual=True)
            output = self.mlp(normalized)
            if self.normalizes_outputs:
                output = self.post_feedforward_layernorm(output)
            return hidden + output


def _select(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(1, tokens)


class LastMLP(nn.Module):
    """For models that keep transformers' layers: runs the last MLP only on the tokens that the
    head reads. No attention follows that MLP, so nothing needs the other tokens."""

    def __init__(self, mlp: nn.Module, context: TokenContext) -> None:
        super().__init__()
        self.mlp, self.context = mlp, context

    def forward(self, hidden: Tensor) -> Tensor:
        read_at = self.context.read_at
        if read_at is None:
            return self.mlp(hidden)
        with self.context.only(read_at):
            part = self.mlp(hidden.index_select(1, read_at))
        return part.new_zeros(hidden.shape).index_copy_(1, read_at, part)
