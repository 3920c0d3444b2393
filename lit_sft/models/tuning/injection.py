"""Adding an adapter to a model: peft's LoRA layers, modules that train fully, and token rows."""

import copy
import re
from collections.abc import Iterable
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from lit_sft.errors import UserError, first_line, require
from lit_sft.hub import offline
from lit_sft.models.causal_lm import ModelParts
from lit_sft.models.nn.lora import KeyedDropout, LoraLinear
from lit_sft.models.nn.moe import LoraExperts
from lit_sft.models.nn.token_rows import TokenRows
from lit_sft.models.pretrained.loader import Loader
from lit_sft.models.pretrained.multimodal import embedding_and_head
from lit_sft.models.trained import LORA_KEYS, TunedWeights, TuningConfig
from lit_sft.models.tuning.targets import add_exclusions, modules_named


def inject(
    parts: ModelParts, config: TuningConfig, dropout: float, start: TunedWeights | None
) -> TuningConfig:
    """Add peft's LoRA layers, with lit_sft's forward pass and dropout. Returns the full config."""
    model = parts.model
    try:
        with offline():  # peft imports bitsandbytes, which then asks the hub for a kernel
            inject_adapter_in_model(_for_peft(config, model), model, low_cpu_mem_usage=True)
    except ValueError as error:
        reason = first_line(error).rstrip(".")
        if start:
            raise start.mismatch_error(reason) from error
        raise UserError(f"{reason}. Change model.lora.targets or modules_to_save.") from error
    # peft's `exclude_modules` does not apply to the weights of experts.
    require(
        not any(_lora_layers(module) for module in _modules_to_save(model, config).values()),
        "model.lora.modules_to_save covers experts that would get LoRA too, which peft cannot "
        "load. Remove the experts from it, or set model.lora.targets to the attention's layers.",
    )
    saved_dropout = dropout
    for name, layer in _lora_layers(model).items():
        if start and layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            raise start.mismatch_error(f"it has LoRA on {name}, which lit_sft can only train fully")
        layer.cast_input_dtype_enabled = False  # autocast casts the input, with no copy in fp32
        LoraLinear.adopt(layer, parts.kernels, parts.adapter_copies)
        LoraExperts.adopt(layer)
        if isinstance(layer, ParamWrapper):
            saved_dropout = 0.0  # otherwise peft refuses to load the adapter
        elif dropout:
            keyed = KeyedDropout(dropout, layer.in_features, name, parts.context)
            layer.lora_dropout["default"] = keyed
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **config, "lora_dropout": saved_dropout}


def _for_peft(config: TuningConfig, model: nn.Module) -> LoraConfig:
    # The values are copied, because peft rewrites the targets of some MoE models.
    result = LoraConfig(**{key: copy.deepcopy(config[key]) for key in LORA_KEYS if key in config})
    # peft would train copies of these modules. lit_sft trains them in place, so peft skips them.
    if modules := _modules_to_save(model, config):
        patterns = [rf"{re.escape(name)}(\..+)?" for name in modules]
        result.exclude_modules = add_exclusions(result.exclude_modules, patterns)
    return result


def _modules_to_save(model: nn.Module, config: TuningConfig) -> dict[str, nn.Module]:
    return modules_named(model, config.get("modules_to_save", ()))


def _lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LoraLayer)}


def unfreeze_modules_to_save(model: Any, config: TuningConfig, loader: Loader) -> None:
    """As in peft, saving one of two tied modules unties them, unless the config keeps the tie."""
    modules = _modules_to_save(model, config)
    embedding, head = embedding_and_head(model).values()
    saved = {part for module in modules.values() for part in module.modules()}
    is_tied = embedding.weight is head.weight
    if is_tied and saved & {embedding, head} and not config.get("ensure_weight_tying"):
        loader.untie_head(model)
    for name, module in modules.items():
        require(
            not any(buffer.startswith(f"{name}.") for buffer in loader.buffers),
            f"{name} has buffers as well as weights, and lit_sft cannot save buffers in an "
            "adapter. Remove it from model.lora.modules_to_save.",
        )
        module.requires_grad_(True)


def token_rows_config(model: Any, new_ids: tuple[int, ...]) -> TuningConfig:
    """peft's setting that makes the new tokens' rows train in each frozen embedding or head."""
    names: dict[nn.Parameter, str] = {}
    for name, module in embedding_and_head(model).items():
        names.setdefault(module.weight, name)  # a tied weight is listed once
    indices = {name: list(new_ids) for weight, name in names.items() if not weight.requires_grad}
    return {"trainable_token_indices": indices} if new_ids and indices else {}


def add_token_rows(model: Any, config: TuningConfig) -> None:
    """Add the trainable rows that the config lists. A tied head shares the embedding's rows."""
    indices = config.get("trainable_token_indices") or {}
    rows: dict[nn.Parameter, TokenRows] = {}
    for name, module in embedding_and_head(model).items():
        if name in indices and module.weight not in rows:
            rows[module.weight] = TokenRows(indices[name], module.weight)
        if module.weight in rows:
            rows[module.weight].attach(module)


def describe(model: nn.Module) -> str:
    """A line for the log that says which layers have LoRA."""
    layers = _lora_layers(model)
    on_weights = [layer for layer in layers.values() if isinstance(layer, ParamWrapper)]
    parts = _short_names(name for name, layer in layers.items() if layer not in on_weights)
    if weights := sorted({layer.parameter_name for layer in on_weights}):
        count = max(layer.num_experts for layer in on_weights)
        parts.append(f"the {' and '.join(weights)} of all {count} experts, where it has no dropout")
    text = f"LoRA is on {', '.join(parts)}."
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    if has_experts and not any(".experts" in name for name in layers):
        text += " The experts stay as they are."
    return text


def unused_targets(model: nn.Module) -> list[str]:
    """Targets whose layers were never called. Some models only read such a layer's weight."""
    layers = {name: m for name, m in _lora_layers(model).items() if isinstance(m, LoraLinear)}
    called = _short_names(name for name, layer in layers.items() if layer.has_run)
    return [name for name in _short_names(layers) if name not in called]


def _short_names(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})
