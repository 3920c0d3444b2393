"""What differs between the families of models that lit_sft knows.

The tests compare each family with transformers' own forward pass. A model of any other family
runs on that forward pass, a sequence at a time.
"""

from dataclasses import dataclass
from typing import Any, Literal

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

    def backward(self, gradient: Tensor, transformed: Tensor) -> Tensor:
        """Turn the gradient of `transformed` into the gradient of the logits, in place."""
        if self.softcap:
            gradient.mul_(1 - (transformed / self.softcap).square_())
        if self.scale != 1:
            gradient.mul_(self.scale)
        return gradient


@dataclass(frozen=True)
class Family:
    """What lit_sft must know about a family. In every known family, the head has no bias."""

    own_layers: bool = False  # whether nn/decoder.py can replace its decoder layer
    norm_offset: float = 0  # what its norms add to their weight
    one_window: bool = False  # whether the config's sliding window applies to every layer
    half_rotary_tables: bool = False  # whether its cos and sin hold each angle once, not twice
    mlp: str = "mlp"  # the name of a layer's MLP
    # What an MoE's router returns first: logits for a softmax or for a sigmoid, or probabilities
    router_output: Literal["softmax", "sigmoid", "probabilities"] = "softmax"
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
_GEMMA4 = Family(router_output="probabilities", logit_softcap=_SOFTCAP)
_QWEN3_5 = Family(own_layers=True, norm_offset=1)

# By `model_type`. A multimodal model that is listed here is run as its language model alone.
FAMILIES = {
    "baichuan": Family(own_layers=True),
    "cohere": Family(logit_factor="logit_scale"),
    "cohere2": Family(logit_factor="logit_scale"),
    "deepseek_v3": Family(router_output="sigmoid"),
    "gemma": Family(),
    "gemma2": Family(
        own_layers=True,
        norm_offset=1,
        score_softcap="attn_logit_softcapping",
        logit_softcap=_SOFTCAP,
    ),
    "gemma3": Family(own_layers=True, norm_offset=1),  # multimodal, and ignores the soft cap
    "gemma3_text": Family(own_layers=True, norm_offset=1, logit_softcap=_SOFTCAP),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm": Family(),
    "glm4": Family(),
    "glm4_moe": Family(router_output="sigmoid"),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "gpt_oss": Family(own_layers=True, half_rotary_tables=True),
    "granite": Family(logit_divisor="logits_scaling"),
    "granitemoe": Family(mlp="block_sparse_moe", logit_divisor="logits_scaling"),
    "llama": Family(own_layers=True),
    "ministral": Family(own_layers=True),
    "ministral3": Family(),
    "mistral": Family(own_layers=True, one_window=True),
    "mixtral": Family(own_layers=True, one_window=True),
    "olmo2": Family(),
    "olmo3": Family(),
    "phi3": Family(),
    "qwen2": Family(own_layers=True),
    "qwen2_moe": Family(own_layers=True),
    "qwen3": Family(own_layers=True),
    "qwen3_moe": Family(own_layers=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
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
    if config.model_type == "mistral3":  # a multimodal class that may hold any language model
        config = config.get_text_config()
    return FAMILIES.get(config.model_type)


def why_unpacked(config: Any) -> str | None:
    """Why this model cannot run packed sequences, or None if it can."""
    if family_of(config) is None:
        return f"{config.model_type} is not known to give the same result when packed"
    if _rotates_by_length(config) and not short_length(config):
        return "the rotary scaling of some of its layers depends on the length"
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


def short_length(config: Any) -> int | None:
    """The length up to which LongRoPE uses its short frequencies. None without LongRoPE."""
    parameters = _rotary_parameters(config)
    is_longrope = parameters.get("rope_type") == "longrope"
    return parameters["original_max_position_embeddings"] if is_longrope else None


def _rotary_parameters(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(), "rope_parameters", None) or {}


def _rotates_by_length(config: Any) -> bool:
    """Whether any layer's rotary frequencies depend on the sequence's length.

    Dynamic scaling does not count. It starts beyond the context, which no sequence exceeds.
    """
    parameters = _rotary_parameters(config)
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return any(each.get("rope_type") == "longrope" for each in (parameters, *by_layer_type))
