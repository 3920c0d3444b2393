"""LoRA's settings, the config for peft that follows from them, and peft's names."""

import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_sft.errors import at_least, require, suggest
from lit_sft.models.nn import moe
from lit_sft.models.pretrained import multimodal
from lit_sft.models.trained import LORA, Finetuning, TunedWeights, Tuning
from lit_sft.models.tuning import targets

PREFIX = "base_model.model."


@dataclass
class Lora:
    """The adapter to train.

    Args:
        rank: The inner size of each update.
        alpha: Updates are scaled by alpha / rank.
        dropout: Dropout on the adapter's input. auto is none, or that of a run that is resumed.
        targets: Names of linear layers, and `experts` for the routed experts of an MoE. `all` is
            all of these but the head and routers, and `auto` also leaves out the routed experts.
            `qkv`, or null, is the attention inputs.
        use_rslora: Scale by alpha / sqrt(rank) instead.
        use_dora: Also learn the length of each output's weights.
        modules_to_save: Names of modules to train whole, such as lm_head. They get no LoRA.
    """

    finetuning: ClassVar[Finetuning] = LORA

    rank: int = 8
    alpha: float = 32
    dropout: float | Literal["auto"] = "auto"
    targets: str | list[str] | None = "auto"
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: str | list[str] | None = None

    def __post_init__(self) -> None:
        at_least(1, "model.lora", rank=self.rank)
        require(self.alpha > 0, f"model.lora.alpha is {self.alpha}. Set it above 0.")
        require(
            0 <= self.dropout_rate < 1, f"model.lora.dropout is {self.dropout}. Set it in [0, 1)."
        )

    @property
    def dropout_rate(self) -> float:
        return 0.0 if self.dropout == "auto" else self.dropout

    def peft_config(self, model: Any) -> dict[str, Any]:
        found = targets.find(model, split_names(self.targets), self.use_dora)
        whole = self._find_modules_to_save(model)
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        config = {
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": [name for name in found if name != targets.EXPERTS],
            "fan_in_fan_out": transposed,
            # Left out when off, so that older releases of peft read the adapter too.
            **{key: True for key in ("use_rslora", "use_dora") if getattr(self, key)},
            **whole,
        }
        if targets.EXPERTS in found:
            config |= _on_experts(config)
        return for_language_model(config, model)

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

    def refuse_conflicts(self, adapter: TunedWeights, model: Any) -> None:
        """An adapter brings its own shape. Settings that ask for another are an error."""
        for field in fields(self):
            if field.name == "dropout" or getattr(self, field.name) in (field.default, None):
                continue
            configs = (self.peft_config(model), adapter.config)
            ours, theirs = (_setting(field.name, config) for config in configs)
            is_all = field.name == "targets" and split_names(self.targets) == targets.ALL
            require(
                ours == theirs or (is_all and targets.may_be_all(split_names(theirs), ours)),
                f"model.lora.{field.name} is {ours}, but the adapter {adapter.label} has "
                f"{theirs or False}. Leave the setting out, or use the adapter's.",
            )


def _setting(name: str, config: Tuning) -> Any:
    """The value of one of Lora's fields in a config for peft."""
    keys = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules"}
    value = config.get(keys.get(name, name))
    if name == "targets" and config.get("target_parameters"):
        value = [*split_names(value), targets.EXPERTS]
    return sorted(value) if isinstance(value, list) else value


def _on_experts(config: Tuning) -> Tuning:
    """An expert's gate and up projections are one weight, which gets the rank of two at the same
    scale. peft does so too, where it takes their names for those of experts."""
    alpha = config["lora_alpha"] * (2**0.5 if config.get("use_rslora") else 2)
    joined = r".*\.experts\.gate_up_proj"
    return {
        "target_parameters": [f"experts.{name}" for name in moe.WEIGHTS],
        "rank_pattern": {joined: 2 * config["r"]},
        "alpha_pattern": {joined: alpha},
    }


def for_language_model(config: Tuning, model: Any) -> Tuning:
    """peft finds modules by the ends of their names, and would do so in a wrapper's towers too."""
    if not multimodal.is_wrapper(model.config):
        return config
    outside = rf"(?!{re.escape(multimodal.decoder_name(model))}\.).*"
    config = dict(config)
    if outside not in str(config.get("exclude_modules")):
        config["exclude_modules"] = excluding(config.get("exclude_modules"), [outside])
    if names := config.get("modules_to_save"):
        config["modules_to_save"] = sorted(modules_named(model, names))
    return config


def excluding(given: str | Collection[str] | None, patterns: list[str]) -> str:
    """peft's `exclude_modules` as a regular expression, with these patterns added."""
    if isinstance(given, str):
        return "|".join([*patterns, f"(?:{given})"])
    return "|".join([*patterns, *(rf"(.+\.)?{re.escape(name)}" for name in given or ())])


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
