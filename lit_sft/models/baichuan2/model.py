"""Baichuan2 is a Llama with fused q, k and v, a normalised head and, in the 13B, ALiBi."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from lit_sft.models.baichuan2.config import BaichuanConfig
from lit_sft.models.layouts import Padded
from lit_sft.ops import rotation
from lit_sft.ops.attention import Scoring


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
        self.scoring = Scoring(self.head_dim**-0.5, slopes)
        self.W_pack = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
    ) -> tuple[Tensor, None]:
        fused = self.W_pack(hidden_states).unflatten(-1, (3, -1, self.head_dim))
        query, key, value = fused.unbind(2)
        if not self.scoring.slopes:
            query = rotation.plain(query, *position_embeddings)
            key = rotation.plain(key, *position_embeddings)
        output = Padded(kwargs).attend(self, query, key, value, self.scoring)
        return self.o_proj(output.flatten(2)), None


class NormHead(nn.Linear):
    """A head whose rows are scaled to length 1. lit_sft's own loader scales them once instead."""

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
        """transformers gives the resized head the plain class, which would not normalise."""
        embedding = super().resize_token_embeddings(*args, **kwargs)
        self.lm_head.__class__ = NormHead
        return embedding
