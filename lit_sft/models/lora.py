"""LoRA through peft: its settings, and its place in a model."""

import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_sft.data.hub import offline
from lit_sft.errors import UserError, at_least, require, suggest
from lit_sft.models.dropout import KeyedDropout
from lit_sft.models.lora_linear import LoraLinear
from lit_sft.models.token_context import TokenContext
from lit_sft.models.trained import LORA_KEYS, Trained, Tuning, structure
from lit_sft.ops.kernels import Kernels

PREFIX = "base_model.model."
_ATTENTION_INPUTS = (
    *("W_pack", "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
)


@dataclass
class Lora:
    """The adapter to train.

    Args:
        rank: The inner size of each update.
        alpha: Updates are scaled by alpha / rank.
        dropout: Dropout on the adapter's input.
        targets: Names of linear layers, or `all` for every one but the head. By default the
            attention inputs.
        use_rslora: Scale by alpha / sqrt(rank) instead.
        use_dora: Also learn the length of each output's weights.
        modules_to_save: Names of modules to train whole, such as lm_head. They get no LoRA.
    """

    rank: int = 8
    alpha: float = 32
    dropout: float = 0.1
    targets: str | list[str] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: str | list[str] | None = None

    def __post_init__(self) -> None:
        at_least(1, "model.lora", rank=self.rank)
        require(self.alpha > 0, f"model.lora.alpha is {self.alpha}. Set it above 0.")
        require(0 <= self.dropout < 1, f"model.lora.dropout is {self.dropout}. Set it in [0, 1).")

    def peft_config(self, model: Any) -> dict[str, Any]:
        targets = self._find_targets(model)
        whole = self._find_modules_to_save(model)
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        return {
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": targets,
            "fan_in_fan_out": transposed,
            # Left out when off, so that older releases of peft read the adapter too.
            **{key: True for key in ("use_rslora", "use_dora") if getattr(self, key)},
            **whole,
        }

    def _find_modules_to_save(self, model: Any) -> dict[str, Any]:
        names = sorted(set(split_names(self.modules_to_save)))
        if not names:
            return {}
        modules = [name for name, module in model.named_modules() if list(module.parameters())]
        known = sorted({name.rpartition(".")[2] for name in modules if name[-1:].isalpha()})
        for name in names:
            require(
                modules_named(model, [name]),
                f"model.lora.modules_to_save has {name!r}, which is no module with weights in this "
                f"model.{suggest(name, known)} Give some of: {', '.join(known)}.",
            )
        config: dict[str, Any] = {"modules_to_save": names}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        saved = {p for module in modules_named(model, names).values() for p in module.parameters()}
        if embedding.weight is head.weight and head.weight in saved:
            config["ensure_weight_tying"] = True  # peft would give each a copy of its own
        return config

    def _find_targets(self, model: Any) -> list[str]:
        layers = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        ]
        known = sorted({name.rpartition(".")[2] for name in layers})
        choices = f"Set model.lora.targets to all, or to some of: {', '.join(known)}."
        if self.targets in ("all", ["all"]):
            return known
        if not self.targets:
            found = [name for name in known if name in _ATTENTION_INPUTS]
            require(found, f"This model's attention inputs have no name known here. {choices}")
            return found
        names = sorted(set(split_names(self.targets)))
        for name in names:
            require(
                any(f".{layer}".endswith(f".{name}") for layer in layers),
                f"The LoRA target {name!r} is no linear layer in this model's body."
                f"{suggest(name, known)} {choices}",
            )
        return names

    def refuse_conflicts(self, adapter: Trained, model: Any) -> None:
        """An adapter brings its own shape. Settings that ask for another are an error."""
        keys = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules"}
        for field in fields(self):
            if field.name == "dropout" or getattr(self, field.name) == field.default:
                continue
            key = keys.get(field.name, field.name)
            ours = self.peft_config(model).get(key)
            theirs = adapter.config.get(key)
            require(
                ours == (sorted(theirs) if isinstance(theirs, list) else theirs),
                f"model.lora.{field.name} is {ours}, but the adapter {adapter.origin} has "
                f"{theirs or False}. Leave the setting out, or use the adapter's.",
            )


def split_names(given: str | Sequence[str] | None) -> list[str]:
    """A setting that is a list of names, or one text with commas between them."""
    names = given.split(",") if isinstance(given, str) else given or []
    return [name.strip() for name in names]


def modules_named(model: nn.Module, names: Collection[str]) -> dict[str, nn.Module]:
    """Those with weights whose full name ends in one of `names`, which is how peft finds them."""
    return {
        full: module
        for full, module in model.named_modules()
        if any(f".{full}".endswith(f".{name}") for name in names) and list(module.parameters())
    }


def inject(
    model: Any, lora: Lora, start: Trained | None, kernels: Kernels, context: TokenContext
) -> Tuning:
    """Give a model LoRA layers, and return the adapter's config."""
    if start:
        lora.refuse_conflicts(start, model)
    config = structure(start.config if start else lora.peft_config(model))
    for_peft = LoraConfig(**{key: config[key] for key in LORA_KEYS if key in config})
    # peft would wrap copies of these. Here they train in place, so it need only leave them out.
    whole = modules_named(model, config.get("modules_to_save", ()))
    if whole:
        for_peft.exclude_modules = _with_exclusions(for_peft.exclude_modules, whole)
    try:
        with offline():  # peft imports bitsandbytes, which then asks the hub for a kernel
            inject_adapter_in_model(for_peft, model, low_cpu_mem_usage=True)
    except ValueError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        if start:
            raise start.misfit(reason) from error
        raise UserError(f"{reason}. Change model.lora.targets or modules_to_save.") from error
    for name, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if start and layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            raise start.misfit(f"it has LoRA on {name}, which lit_sft trains only whole")
        layer.cast_input_dtype_enabled = False  # autocast does it without a copy in fp32
        LoraLinear.adopt(layer, kernels)
        if lora.dropout:
            layer.lora_dropout["default"] = KeyedDropout(
                lora.dropout, layer.in_features, name, context
            )
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **config, "lora_dropout": lora.dropout}


def _with_exclusions(given: str | Collection[str] | None, modules: Collection[str]) -> str:
    """peft's `exclude_modules` as a regular expression, with all that is inside `modules` added."""
    patterns = [rf"{re.escape(name)}(\..+)?" for name in modules]
    if isinstance(given, str):
        patterns.append(f"(?:{given})")
    elif given:
        patterns += [rf"(.+\.)?{re.escape(name)}" for name in given]
    return "|".join(patterns)


def saved_name(parameter_name: str) -> str:
    """What peft calls a model's LoRA parameter in an adapter file."""
    return PREFIX + parameter_name.replace(".default", "").replace("_vector.weight", "_vector")


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's usual distribution. The draw depends only on the seed and the tensor's name."""
    if ".lora_A." not in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    random = np.random.RandomState([seed, zlib.crc32(name.encode())])
    return torch.from_numpy(random.uniform(-bound, bound, tuple(shape))).float()
