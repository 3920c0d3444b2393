"""A tiny model of each family, with random weights, as transformers saves it."""

import copy

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lit_sft.models.families import FAMILIES
from tests import tiny

WINDOW = 4  # which every record is longer than
IDLE_EXPERT = 4

_MIXED = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_QWEN_MIXED = _MIXED | {"use_sliding_window": True}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 24}
_GEMMA3 = _MIXED | {"query_pre_attn_scalar": 12}
_GEMMA4 = {
    **{"sliding_window": WINDOW, "num_hidden_layers": 4, "global_head_dim": 16},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    **{"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8},
    **{"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0, "pad_token_id": 0},
    "rms_norm_eps": 0.1,  # or its unscaled attention would magnify rounding twentyfold
}
_GEMMA4_EXPERTS = {
    **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"head_dim": 16, "linear_num_key_heads": 2, "linear_key_head_dim": 8},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 12},
    "rms_norm_eps": 0.01,  # or its narrow heads would magnify rounding a hundredfold
}
_GROUPED_EXPERTS = {
    **{"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
}
_LATENT = {
    **{"q_lora_rank": 16, "kv_lora_rank": 12, "num_key_value_heads": 4, "head_dim": 4},
    **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8},
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
_MINISTRAL3 = {"rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}}
_GRANITE = {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
SHORT_LENGTH = 40  # between the lengths of the records
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [3.0] * 3}
_PHI4_MINI = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": SHORT_LENGTH}

# By `model_type`, and after a hyphen a variant of it. Each has its changes to the usual config.
PACKED = {
    "cohere": {"logit_scale": 0.5},
    "cohere2": _MIXED | {"logit_scale": 0.5},
    "deepseek_v3": _GROUPED_EXPERTS
    | _LATENT
    | {"rope_parameters": _YARN | {"mscale_all_dim": 1.0}},
    "gemma": {},
    "gemma2": _GEMMA3 | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": 2.0},
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4 | _GEMMA4_EXPERTS,
    "gemma4_unified": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm": {},
    "glm4": {},
    "glm4_moe": _GROUPED_EXPERTS | {"use_qk_norm": True},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": _MIXED
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "rope_parameters": _YARN},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 5},
    "llama": {},
    "llama-biased": {"hidden_act": "gelu", "attention_bias": True, "mlp_bias": True},
    "llama-dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "ministral": _MIXED,
    "ministral3": _MINISTRAL3,
    "mistral3": _MINISTRAL3 | {"model_type": "ministral3"},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2},
    "olmo2": {},
    "olmo3": _MIXED,
    "phi3": {"sliding_window": WINDOW},
    "phi3-longrope": _PHI4_MINI | {"rope_parameters": _LONG_ROPE},
    "qwen2": _QWEN_MIXED,
    "qwen2_moe": _QWEN_MIXED | _SHARED,
    "qwen3": _QWEN_MIXED,
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _SHARED,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED,
    "smollm3": {"no_rope_layer_interval": 2},
}
# Two of the families that lit_sft knows nothing of
UNPACKED = {
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 64},
    "mamba": {"state_size": 4},
}

_ENCODER = {"hidden_size": 16, "intermediate_size": 32}
_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_ENCODER = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_ENCODERS = {
    "gemma3": _LAYER | {"image_size": 28, "patch_size": 14},
    "gemma4": _LAYER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
    "mistral3": _LAYER
    | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14},
    "qwen3_5": _QWEN_ENCODER | {"patch_size": 2},
    "qwen3_5_moe": _QWEN_ENCODER | {"patch_size": 2},
}


def make(name, folder, **changes):
    kind = name.partition("-")[0]
    text = tiny.sizes(kind) | copy.deepcopy((PACKED | UNPACKED)[name]) | changes
    torch.manual_seed(0)
    if kind in _ENCODERS:
        config = AutoConfig.for_model(
            kind, text_config=text, vision_config=_ENCODER | _ENCODERS[kind]
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            if key.endswith("A_log"):  # a slow decay, under which a leaking memory would show
                weight.uniform_(-4, -1)
            elif weight.dim() == 1 or key.endswith("_bias"):
                # Norms and biases start at values that would hide a bug.
                weight += 0.1 * torch.randn_like(weight)
            elif key.endswith(("mlp.gate.weight", "router.proj.weight")):
                # Two of the first four always score above 0, so the fifth never gets a token.
                weight.normal_(std=0.2)
                weight[2:4], weight[IDLE_EXPERT] = -weight[:2], 0
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def pretrained(path):
    """As the class that its config.json names, which must find all its weights and no others."""
    (name,) = AutoConfig.from_pretrained(path).architectures
    model, report = getattr(transformers, name).from_pretrained(
        path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def model_parallel(name):
    """The strategies of that kind which take the model."""
    family = FAMILIES.get(name.partition("-")[0])
    by_token = ("cp",) if family and not name.startswith("qwen3_5") else ()
    if not (family and family.own_layers):
        return by_token
    has_experts_or_states = "num_experts_per_tok" in PACKED[name] or name.startswith("qwen3_5")
    return by_token + (("pp",) if has_experts_or_states else ("tp", "pp"))
