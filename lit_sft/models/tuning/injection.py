"""Giving a model peft's LoRA layers, with lit_sft's forward passes and dropout on them."""

import copy
import re
from collections.abc import Collection
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from lit_sft.errors import UserError, first_line, require
from lit_sft.hub import offline
from lit_sft.models.nn import moe
from lit_sft.models.nn.head import TokenRows
from lit_sft.models.nn.lora import AdapterCopies, KeyedDropout, LoraLinear
from lit_sft.models.nn.token_context import TokenContext
from lit_sft.models.pretrained.loader import Loader
from lit_sft.models.pretrained.multimodal import ends_of
from lit_sft.models.trained import LORA_KEYS, TunedWeights, Tuning, structure
from lit_sft.models.tuning.lora import Lora, excluding, modules_named
from lit_sft.ops.kernels import Kernels


def inject(
    model: Any,
    lora: Lora,
    start: TunedWeights | None,
    kernels: Kernels,
    context: TokenContext,
    copies: AdapterCopies,
) -> Tuning:
    """Returns the adapter's config."""
    if start:
        lora.refuse_conflicts(start, model)
    config = structure(start.config if start else lora.peft_config(model))
    try:
        with offline():  # peft imports bitsandbytes, which then asks the hub for a kernel
            inject_adapter_in_model(_for_peft(config, model), model, low_cpu_mem_usage=True)
    except ValueError as error:
        reason = first_line(error).rstrip(".")
        if start:
            raise start.misfit(reason) from error
        raise UserError(f"{reason}. Change model.lora.targets or modules_to_save.") from error
    _refuse_lora_in_whole_modules(model, config)
    dropout = lora.dropout_rate
    for name, layer in _lora_layers(model).items():
        if start and layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            raise start.misfit(f"it has LoRA on {name}, which lit_sft trains only whole")
        layer.cast_input_dtype_enabled = False  # autocast does it without a copy in fp32
        LoraLinear.adopt(layer, kernels, copies)
        moe.LoraExperts.adopt(layer)
        if isinstance(layer, ParamWrapper):
            dropout = 0.0  # or peft would refuse to load the adapter
        elif lora.dropout_rate:
            layer.lora_dropout["default"] = KeyedDropout(
                lora.dropout_rate, layer.in_features, name, context
            )
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **config, "lora_dropout": dropout}


def _for_peft(config: Tuning, model: nn.Module) -> LoraConfig:
    # A copy, since peft rewrites the targets of some mixtures.
    result = LoraConfig(**{key: copy.deepcopy(config[key]) for key in LORA_KEYS if key in config})
    # peft would wrap copies of these. Here they train in place, so it need only leave them out.
    if whole := modules_named(model, config.get("modules_to_save", ())):
        patterns = [rf"{re.escape(name)}(\..+)?" for name in whole]
        result.exclude_modules = excluding(result.exclude_modules, patterns)
    return result


def _refuse_lora_in_whole_modules(model: nn.Module, config: Tuning) -> None:
    """peft's exclusions do not reach the weights of experts."""
    whole = modules_named(model, config.get("modules_to_save", ()))
    require(
        not any(_lora_layers(module) for module in whole.values()),
        "model.lora.modules_to_save covers experts that would get LoRA too, which peft cannot "
        "load. Take them out of it, or name the attention's layers as model.lora.targets.",
    )


def _lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LoraLayer)}


def describe(model: nn.Module) -> str:
    """What has LoRA, for the log."""
    layers = _lora_layers(model)
    on_weights = [layer for layer in layers.values() if isinstance(layer, ParamWrapper)]
    parts = _last_parts([name for name, layer in layers.items() if layer not in on_weights])
    if weights := sorted({layer.parameter_name for layer in on_weights}):
        count = max(layer.num_experts for layer in on_weights)
        parts.append(f"the {' and '.join(weights)} of all {count} experts, where it has no dropout")
    text = f"LoRA is on {', '.join(parts)}."
    mixtures = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    if mixtures and not any(".experts" in name for name in layers):
        text += " The experts stay as they are."
    return text


def never_run(model: nn.Module) -> list[str]:
    """Targets of which no layer was ever called. Some models only read such a layer's weight."""
    layers = {name: m for name, m in _lora_layers(model).items() if isinstance(m, LoraLinear)}
    called = _last_parts([name for name, layer in layers.items() if layer.has_run])
    return [name for name in _last_parts(layers) if name not in called]


def _last_parts(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def train_whole(model: Any, config: Tuning, loader: Loader) -> None:
    """As in peft, saving one of two tied modules unties them, unless the config keeps the tie."""
    modules = modules_named(model, config.get("modules_to_save", ()))
    embedding, head = ends_of(model).values()
    saved = {part for module in modules.values() for part in module.modules()}
    is_tied = embedding.weight is head.weight
    if is_tied and saved & {embedding, head} and not config.get("ensure_weight_tying"):
        loader.untie_head(model)
    for name, module in modules.items():
        require(
            not any(buffer.startswith(f"{name}.") for buffer in loader.buffers),
            f"{name} holds state that is no weight, which an adapter cannot save here. Take it out "
            "of model.lora.modules_to_save.",
        )
        module.requires_grad_(True)


def rows_config(model: Any, new_ids: tuple[int, ...]) -> Tuning:
    """The key by which peft knows the rows to train. Where all rows train, it needs none."""
    indices: dict[str, list[int]] = {}
    weights = set()
    for name, module in ends_of(model).items():
        if new_ids and not module.weight.requires_grad and module.weight not in weights:
            indices[name] = list(new_ids)
        weights.add(module.weight)
    return {"trainable_token_indices": indices} if indices else {}


def train_rows(model: Any, config: Tuning) -> None:
    """A head that is tied to the embedding shares its rows too."""
    indices = config.get("trainable_token_indices") or {}
    rows: dict[nn.Parameter, TokenRows] = {}
    for name, module in ends_of(model).items():
        if name in indices and module.weight not in rows:
            rows[module.weight] = TokenRows(indices[name], module.weight)
        if module.weight in rows:
            rows[module.weight].attach(module)
