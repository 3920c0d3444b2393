"""Which ops a model uses, and at what sizes, for checking its kernels and estimating its memory."""

from typing import Any

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.models.nn.decoder import MLP, RMSNorm, SelfAttention
from lit_sft.models.nn.head import Head
from lit_sft.models.nn.lora import LoraLinear, fusable
from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.examples import Sizes


def ops_of(lm: CausalLM) -> list[str]:
    modules = list(lm.modules())
    users: dict[str, type] = {
        "cross_entropy": Head,
        "rms_norm": RMSNorm,
        "swiglu": MLP,
        "lora": LoraLinear,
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
    text = model.config.get_text_config()
    config = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
    hidden = config.hidden_size
    heads = getattr(config, "num_attention_heads", None) or 1  # a recurrent model has none
    head_width = getattr(config, "head_dim", None) or hidden // heads
    specs = [m.spec for m in model.modules() if isinstance(m, SelfAttention)]
    usual = AttentionSpec(head_width**-0.5, window=getattr(config, "sliding_window", None))
    blocks = (module for module in model.modules() if isinstance(module, MLP | SelfAttention))
    return Sizes(
        hidden=hidden,
        intermediate=_intermediate(model, config),
        heads=heads,
        key_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_width=head_width,
        vocabulary=config.vocab_size,
        specs=tuple(dict.fromkeys(specs or [usual])),
        lora_group=max([1, *(len(fusable(block.inputs)) for block in blocks)]),
    )


def _intermediate(model: Any, config: Any) -> int:
    """The width of the MLP. In an MoE, the total width of the experts that one token uses."""
    dense = getattr(config, "intermediate_size", None)
    if not (experts := list(moe.find(model).values())):
        return dense if isinstance(dense, int) else 4 * config.hidden_size
    shared = getattr(config, "shared_expert_intermediate_size", None) or 0
    return shared + moe.per_token(experts[0]) * experts[0].down_proj.size(2)
