"""What differs between the families of models that lit_sft knows.

The tests compare each family with transformers' own forward pass. A model of any other family
runs on that forward pass, a sequence at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LogitTransform:
    """Some families scale their logits, or bound them with tanh. Neither changes their order."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits

    def back(self, gradient: Tensor, transformed: Tensor) -> Tensor:
        """The backward pass, in place: turns the gradient of `transformed` into the input's."""
        if self.softcap:
            gradient.mul_(1 - (transformed / self.softcap).square_())
        if self.scale != 1:
            gradient.mul_(self.scale)
        return gradient


@dataclass(frozen=True)
class Family:
    """What lit_sft must know about a family. In every known family, the head has no bias."""

    packs: bool = True  # whether only attention mixes tokens
    own_layers: bool = False  # whether nn/decoder.py can replace its decoder layer
    norm_offset: float = 0  # what its norms add to their weight
    one_window: bool = False  # whether the config's sliding window applies to every layer
    # The keys of its config that change the attention scores, and the logits
    score_softcap: str | None = None
    logit_factor: str | None = None
    logit_divisor: str | None = None
    logit_softcap: str | None = None

    def logit_transform(self, config: Any) -> LogitTransform:
        factor, divisor, softcap = (
            getattr(config.get_text_config(), key) if key else None
            for key in (self.logit_factor, self.logit_divisor, self.logit_softcap)
        )
        return LogitTransform((factor or 1) / (divisor or 1), softcap)


_SOFTCAP = "final_logit_softcapping"

# By `model_type`. A multimodal model that is listed here is run as its language model alone.
FAMILIES = {
    "baichuan": Family(own_layers=True),
    "cohere": Family(logit_factor="logit_scale"),
    "cohere2": Family(logit_factor="logit_scale"),
    "gemma": Family(),
    "gemma2": Family(
        own_layers=True,
        norm_offset=1,
        score_softcap="attn_logit_softcapping",
        logit_softcap=_SOFTCAP,
    ),
    "gemma3": Family(own_layers=True, norm_offset=1),  # multimodal, and ignores the soft cap
    "gemma3_text": Family(own_layers=True, norm_offset=1, logit_softcap=_SOFTCAP),
    "gemma4": Family(logit_softcap=_SOFTCAP),
    "gemma4_text": Family(logit_softcap=_SOFTCAP),
    "gemma4_unified": Family(logit_softcap=_SOFTCAP),
    "gemma4_unified_text": Family(logit_softcap=_SOFTCAP),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "granite": Family(logit_divisor="logits_scaling"),
    "llama": Family(own_layers=True),
    "mistral": Family(own_layers=True, one_window=True),
    "mixtral": Family(own_layers=True, one_window=True),
    "olmo2": Family(),
    "phi3": Family(),
    "qwen2": Family(own_layers=True),
    "qwen2_moe": Family(own_layers=True),
    "qwen3": Family(own_layers=True),
    "qwen3_moe": Family(own_layers=True),
    "qwen3_5": Family(packs=False),
    "qwen3_5_text": Family(packs=False),
    "qwen3_5_moe": Family(packs=False),
    "qwen3_5_moe_text": Family(packs=False),
    "smollm3": Family(own_layers=True),
}


# By the `model_type` of the language model, which need not be among FAMILIES. vLLM or Unsloth
# keeps each of these out of fp16, whose largest number is 65,504.
_OVERFLOW_IN_FP16 = {
    "gemma2",
    "gemma3_text",
    "gemma3n_text",
    "gemma4_text",
    "gemma4_unified_text",
    "glm4",
    "gpt_oss",
    "qwen3_5_text",
    "qwen3_5_moe_text",
}


def overflows_in_fp16(config: Any) -> bool:
    return config.get_text_config().model_type in _OVERFLOW_IN_FP16


def family_of(config: Any) -> Family | None:
    return FAMILIES.get(config.model_type)


def why_unpacked(config: Any) -> str | None:
    """Why this model cannot run packed sequences, or None if it can."""
    family = family_of(config)
    if family is None:
        return f"{config.model_type} is not known to give the same result when packed"
    if not family.packs:
        return "its recurrent layers would carry one record's state into the next"
    if _rotates_by_length(config):
        return "its rotary scaling depends on the length"
    return None


def can_be_padded(model: Any) -> bool:
    """Whether a sequence gives the same result in a padded batch as it does alone."""
    config = model.config
    if _rotates_by_length(config):
        return False
    # In an unknown family, a recurrent layer may take padding into its state, and a multimodal
    # model may count padding in its positions.
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    only_attends = model._supports_sdpa and not convolves and config.get_text_config() is config
    return bool(family_of(config)) or only_attends


def _rotates_by_length(config: Any) -> bool:
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    kinds = {each.get("rope_type") for each in (parameters, *by_layer_type)}
    return bool(kinds & {"dynamic", "longrope"})
