"""Baichuan2 is a Llama with fused q, k and v, a normalised head and, in the 13B, ALiBi."""

from typing import Any

import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from lit_sft.errors import require
from lit_sft.models.nn.attention import PaddedBackend
from lit_sft.ops import fused
from lit_sft.ops.attention import AttentionSpec

_BAICHUAN1_VOCABULARY = 64000


@strict
class BaichuanConfig(LlamaConfig):
    """The 7B has `max_position_embeddings` and uses RoPE. The 13B lacks it and uses ALiBi."""

    model_type = "baichuan"
    base_model_tp_plan = None

    vocab_size: int = 125696
    max_position_embeddings: int | None = None
    model_max_length: int = 4096
    pad_token_id: int | None = 0

    def __post_init__(self, **kwargs: Any) -> None:
        require(
            self.vocab_size != _BAICHUAN1_VOCABULARY,
            "This is Baichuan 1 (its vocabulary is 64000), whose output head differs. "
            "Use a Baichuan2 model, such as baichuan-inc/Baichuan2-13B-Chat.",
        )
        super().__post_init__(**kwargs)

    @property
    def uses_alibi(self) -> bool:
        return self.max_position_embeddings is None

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if self.uses_alibi:  # other tools check whether the key is present, not its value
            values.pop("max_position_embeddings", None)
        return values


def alibi_slopes(heads: int) -> tuple[float, ...]:
    power = 1 << (heads.bit_length() - 1)
    return (
        *(2 ** (-8 * i / power) for i in range(1, power + 1)),
        *(2 ** (-4 * (2 * i - 1) / power) for i in range(1, heads - power + 1)),
    )


class BaichuanAttention(nn.Module):
    def __init__(self, config: BaichuanConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = layer_idx, config.head_dim
        slopes = alibi_slopes(config.num_attention_heads) if config.uses_alibi else None
        self.spec = AttentionSpec(self.head_dim**-0.5, slopes)
        self.W_pack = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
    ) -> tuple[Tensor, None]:
        query, key, value = (
            self.W_pack(hidden_states).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        )
        if not self.spec.slopes:
            query = fused.rotation(query, *position_embeddings)
            key = fused.rotation(key, *position_embeddings)
        output = PaddedBackend(kwargs).attend(self, query, key, value, self.spec)
        return self.o_proj(output.flatten(2)), None


class NormHead(nn.Linear):
    """Normalises its rows in each pass. lit_sft's own `Head` replaces it, and does so only once."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return F.linear(hidden_states, F.normalize(self.weight))


class BaichuanForCausalLM(llama.LlamaForCausalLM):
    config: BaichuanConfig
    config_class = BaichuanConfig
    _supports_flash_attn = _supports_flex_attn = False
    _keys_to_ignore_on_load_unexpected = (r"rotary_emb\.inv_freq",)

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = BaichuanAttention(config, index)
        self.lm_head = NormHead(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """transformers makes the resized head an nn.Linear, which would not normalise its rows."""
        embedding = super().resize_token_embeddings(*args, **kwargs)
        self.lm_head.__class__ = NormHead
        return embedding
