"""Which ops a model uses, and at what sizes, for checking its kernels and estimating its memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.models.nn.decoder import MLP, RMSNorm, SelfAttention
from lit_sft.models.nn.head import Head
from lit_sft.models.nn.lora import LoraLinear, fusable
from lit_sft.models.nn.recurrent import GatedDeltaNet
from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.examples import RecurrentSizes, Sizes


def ops_of(lm: CausalLM) -> list[str]:
    """The names of the ops in `Kernels` that this model calls."""
    modules = list(lm.modules())
    users: dict[str, type] = {
        "cross_entropy": Head,
        "rms_norm": RMSNorm,
        "swiglu": MLP,
        "lora": LoraLinear,
        "convolution": GatedDeltaNet,
        "delta_rule": GatedDeltaNet,
    }
    ops = [] if lm.why_unpacked else ["attention"]
    ops += [op for op, user in users.items() if any(isinstance(m, user) for m in modules)]
    if any(isinstance(module, SelfAttention) and module.rotates for module in modules):
        ops.append("rotation")
    if any(isinstance(module, SelfAttention) and module.spec.slopes for module in modules):
        ops.append("widening")
    if moe.find(lm):
        ops.append("grouped_linear")
    return ops


def sizes_of(model: Any) -> Sizes:
    """Where layers differ, as Gemma 4's do, these are the sizes of the first layer."""
    config = _of_first_layer(model.config)
    heads, key_heads, head_width, _ = _attention_sizes(config)
    specs = [m.spec_with_sinks for m in model.modules() if isinstance(m, SelfAttention)]
    usual = AttentionSpec(head_width**-0.5, window=getattr(config, "sliding_window", None))
    blocks = [m for m in model.modules() if isinstance(m, MLP | SelfAttention | GatedDeltaNet)]
    sizes = Sizes(
        hidden=config.hidden_size,
        intermediate=_intermediate(model, config),
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        vocabulary=config.vocab_size,
        specs=tuple(dict.fromkeys(specs or [usual])),
        lora_group=max([1, *(len(fusable(block.inputs)) for block in blocks)]),
    )
    is_recurrent = any(isinstance(block, GatedDeltaNet) for block in blocks)
    return replace(sizes, recurrent=_recurrent_sizes(config)) if is_recurrent else sizes


@dataclass(frozen=True)
class CacheSize:
    """What generating keeps in memory, over all layers."""

    token_bytes: int  # of one token's keys and values
    state_tokens: int = 0  # a sequence's recurrent states take the memory of this many tokens

    @classmethod
    def of(cls, lm: CausalLM) -> "CacheSize":
        """This reads the entire model's config, so that all stages of a pipeline agree."""
        config, itemsize = _of_first_layer(lm.config), lm.dtype.itemsize
        _, key_heads, key_width, value_width = _attention_sizes(config)
        per_layer = key_heads * (key_width + value_width) * itemsize
        if not lm.is_recurrent:
            return cls(getattr(config, "num_hidden_layers", len(lm.layers)) * per_layer)
        sizes, layers = _recurrent_sizes(config), config.layer_types.count("linear_attention")
        state = 4 * sizes.heads * sizes.key_width * sizes.value_width  # always in fp32
        state += sizes.window * sizes.channels * itemsize
        token_bytes = max(1, config.num_hidden_layers - layers) * per_layer
        return cls(token_bytes, math.ceil(layers * state / token_bytes))


def _of_first_layer(config: Any) -> Any:
    text = config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def _attention_sizes(config: Any) -> tuple[int, int, int, int]:
    """The heads, the key heads, and the widths of one key and of one value."""
    heads = getattr(config, "num_attention_heads", None) or 1  # a recurrent model has none
    if hasattr(config, "qk_head_dim"):  # DeepSeek expands its latent into a key for each head
        return heads, heads, config.qk_head_dim, config.v_head_dim
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width, width


def _recurrent_sizes(config: Any) -> RecurrentSizes:
    return RecurrentSizes(
        config.linear_num_value_heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )


def _intermediate(model: Any, config: Any) -> int:
    """The width of the MLP. In an MoE, the total width of the experts that one token uses."""
    dense = getattr(config, "intermediate_size", None)
    if not (experts := list(moe.find(model).values())):
        return dense if isinstance(dense, int) else 4 * config.hidden_size
    shared = getattr(config, "shared_expert_intermediate_size", None) or 0
    return shared + moe.per_token(experts[0]) * moe.inner_width(experts[0])
