"""Which ops a model has, and at what sizes."""

from typing import Any

from torch import nn

from lit_sft.models.head import Head
from lit_sft.models.layers import MLP, RMSNorm, SelfAttention
from lit_sft.models.lora_linear import LoraLinear
from lit_sft.ops.attention import Scoring
from lit_sft.ops.examples import Sizes


def ops_of(model: nn.Module) -> list[str]:
    modules = list(model.modules())
    users: dict[str, type] = {
        "attention": Head,  # every model that takes packs has one
        "cross_entropy": Head,
        "rms_norm": RMSNorm,
        "swiglu": MLP,
        "lora": LoraLinear,
    }
    ops = [op for op, user in users.items() if any(isinstance(m, user) for m in modules)]
    if any(isinstance(module, SelfAttention) and module.rotates for module in modules):
        ops.append("rotation")
    return ops


def sizes_of(model: Any) -> Sizes:
    config = model.config.get_text_config()
    hidden, heads = config.hidden_size, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or hidden // heads
    scorings = [m.scoring for m in model.modules() if isinstance(m, SelfAttention)]
    usual = Scoring(head_width**-0.5, window=getattr(config, "sliding_window", None))
    return Sizes(
        hidden=hidden,
        intermediate=getattr(config, "intermediate_size", None) or 4 * hidden,
        heads=heads,
        key_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_width=head_width,
        vocabulary=config.vocab_size,
        scorings=tuple(dict.fromkeys(scorings or [usual])),
    )
