"""Which of a model's layers `model.lora.targets` means, and how peft's config names them."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_sft.errors import require, suggest
from lit_sft.models.nn import moe
from lit_sft.models.pretrained import multimodal
from lit_sft.models.trained import TuningConfig

ALL, AUTO, QKV = ["all"], ["auto"], ["qkv"]
EXPERTS = "experts"  # stands for both weights of every expert
_FUSED_QKV = ("W_pack", "qkv_proj", "c_attn", "query_key_value", "Wqkv")
_LATENT_QKV = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", *_FUSED_QKV, *_LATENT_QKV)
_MLP = ("gate_proj", "up_proj", "down_proj")  # in an MoE, peft matches these to the experts too


def find(model: Any, given: list[str], use_dora: bool) -> list[str]:
    """Resolve the setting to layer names. An empty list means `qkv`, as stored runs expect."""
    is_all_or_auto = given in (ALL, AUTO)
    excluded = {model.get_output_embeddings(), *moe.custom_routers(model)}
    if is_all_or_auto:  # a router trains only if the user names it
        excluded |= moe.routers(model)
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in excluded
    ]
    has_experts = bool(moe.find(model))
    # peft has no DoRA for experts. And LoRA on Qwen3-30B-A3B's experts is 0.5 billion parameters.
    skips_experts = has_experts and (use_dora or given == AUTO)
    if has_experts and not skips_experts:
        layers.append(EXPERTS)
    if given == AUTO:  # in some families, each routed expert has linear layers of its own
        layers = [name for name in layers if ".experts." not in name]
    known = sorted({_target_name(name, skips_experts) for name in layers})
    if is_all_or_auto:
        return known
    fix = f"Set model.lora.targets to all, or to some of: {', '.join(known)}."
    if not given or given == QKV:
        found = [name for name in known if name in _ATTENTION_INPUTS]
        require(found, f"lit_sft does not know the names of this model's attention inputs. {fix}")
        return found
    require(
        EXPERTS in layers or EXPERTS not in given,
        f"Only plain LoRA can go on experts, and only on gated experts without norms. {fix}",
    )
    for name in given:
        require(
            any(f".{layer}".endswith(f".{name}") for layer in layers),
            f"The LoRA target {name!r} is not a linear layer in this model's decoder."
            f"{suggest(name, known)} {fix}",
        )
    return sorted(set(given))


def _target_name(layer: str, skips_experts: bool) -> str:
    """The last part of a layer's name, or the last two if peft would match too much with one."""
    *_, parent, last = f".{layer}".split(".")
    return f"{parent}.{last}" if last.isdigit() or (skips_experts and last in _MLP) else last


def may_be_all(stored: list[str], all_targets: list[str]) -> bool:
    """Whether `all` may have given an adapter's `stored` targets. In release 0.1 it included
    routers and no experts, and those runs must still resume."""
    has, needs = ({name.rpartition(".")[2] for name in names} for names in (stored, all_targets))
    return has >= needs - {EXPERTS}


def limit_to_language_model(config: TuningConfig, model: Any) -> TuningConfig:
    """peft matches modules by the ends of their names, so it would match in a vision encoder."""
    if not multimodal.is_multimodal(model.config):
        return config
    outside = rf"(?!{re.escape(multimodal.decoder_name(model))}\.).*"
    config = dict(config)
    if outside not in str(config.get("exclude_modules")):
        config["exclude_modules"] = add_exclusions(config.get("exclude_modules"), [outside])
    if names := config.get("modules_to_save"):
        config["modules_to_save"] = sorted(modules_named(model, names))
    return config


def add_exclusions(given: str | Collection[str] | None, patterns: list[str]) -> str:
    """peft's `exclude_modules` as a regular expression, with these patterns added."""
    if isinstance(given, str):
        return "|".join([*patterns, f"(?:{given})"])
    return "|".join([*patterns, *(rf"(.+\.)?{re.escape(name)}" for name in given or ())])


def split_names(given: str | Sequence[str] | None) -> list[str]:
    """Read a setting that is a list of names, or one string of names separated by commas."""
    names = given.split(",") if isinstance(given, str) else given or []
    return [name.strip() for name in names]


def modules_named(model: nn.Module, names: Collection[str]) -> dict[str, nn.Module]:
    """The modules with weights whose full name ends in one of `names`, as peft matches them."""
    return {
        full: module
        for full, module in model.named_modules()
        if any(f".{full}".endswith(f".{name}") for name in names) and list(module.parameters())
    }
