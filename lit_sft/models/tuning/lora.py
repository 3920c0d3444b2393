"""LoRA: its settings, the peft config that they give, and its initial values."""

import zlib
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_sft.console import warn_once
from lit_sft.errors import at_least, positive, require, suggest
from lit_sft.models import quantization
from lit_sft.models.causal_lm import CausalLM, ModelParts
from lit_sft.models.nn import moe
from lit_sft.models.nn.token_rows import ROWS
from lit_sft.models.trained import (
    LORA,
    QUANTIZES_EXPERTS,
    Finetuning,
    TunedWeights,
    TuningConfig,
    structure,
)
from lit_sft.models.tuning import injection, targets
from lit_sft.models.tuning.targets import modules_named, split_names

PREFIX = LORA.prefix


@dataclass
class Lora:
    """The adapter to train.

    Args:
        rank: The inner size of each update.
        alpha: Updates are scaled by alpha / rank.
        dropout: Dropout on the adapter's input. auto is 0, or the rate of the run that is resumed.
        targets: Names of linear layers, and `experts` for the routed experts of an MoE. `all` is
            all of these except the head and routers, and `auto` also leaves out the routed experts.
            `qkv`, or null, is the attention inputs.
        use_rslora: Scale by alpha / sqrt(rank) instead.
        use_dora: Also learn the norm of each output's weights (DoRA).
        modules_to_save: Names of modules to train fully, such as lm_head. They get no LoRA.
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
        positive("model.lora", alpha=self.alpha)
        require(
            0 <= self.dropout_rate < 1, f"model.lora.dropout is {self.dropout}. Set it in [0, 1)."
        )

    @property
    def dropout_rate(self) -> float:
        return 0.0 if self.dropout == "auto" else self.dropout

    # The next five methods make this class a `build.Method`.

    def make_trainable(self, parts: ModelParts, start: TunedWeights | None) -> TuningConfig:
        if start:
            self._check_matches(start, parts.model)
        config = structure(start.config if start else self._peft_config(parts.model))
        config = injection.inject(parts, config, self.dropout_rate, start)
        injection.unfreeze_modules_to_save(parts.model, config, parts.loader)
        if not start:
            config |= injection.token_rows_config(parts.model, parts.loader.vocabulary.ids)
        return config

    def prepare_for_inference(self, model: nn.Module) -> None:
        """There is nothing to do. An adapter is small, so it stays in fp32, as in training."""

    def saved_name(self, name: str) -> str:
        return PREFIX + name.replace(".default", "").replace("_vector.weight", "_vector")

    def report_missing_loss(self, problem: str) -> None:
        warn_once(f"{problem} The adapter is trained without it.")

    def describe(self, lm: CausalLM) -> str:
        return injection.describe(lm)

    def _peft_config(self, model: Any) -> TuningConfig:
        found = targets.find(model, split_names(self.targets), self.use_dora)
        config = {
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": [name for name in found if name != targets.EXPERTS],
            "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
            # These are left out when off, so that older releases of peft can read the adapter.
            **{key: True for key in ("use_rslora", "use_dora") if getattr(self, key)},
            **self._modules_to_save_config(model),
        }
        if targets.EXPERTS in found:
            config |= _experts_config(config)
        if moe.find(model):
            config[QUANTIZES_EXPERTS] = True
        return targets.limit_to_language_model(config, model)

    def _modules_to_save_config(self, model: Any) -> TuningConfig:
        names = sorted(set(split_names(self.modules_to_save)))
        if not names:
            return {}
        modules = [name for name, module in model.named_modules() if list(module.parameters())]
        known = sorted({name.rpartition(".")[2] for name in modules if name[-1:].isalpha()})
        for name in names:
            require(
                modules_named(model, [name]),
                f"model.lora.modules_to_save has {name!r}, which is not a module with weights in "
                f"this model.{suggest(name, known)} Give some of: {', '.join(known)}.",
            )
        config: TuningConfig = {"modules_to_save": names}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        saved = {p for module in modules_named(model, names).values() for p in module.parameters()}
        if embedding.weight is head.weight and head.weight in saved:
            config["ensure_weight_tying"] = True  # otherwise peft gives each module its own copy
        return config

    def _check_matches(self, adapter: TunedWeights, model: Any) -> None:
        """Refuse settings that differ from both their default and the adapter's own value."""
        for field in fields(self):
            if field.name == "dropout" or getattr(self, field.name) in (field.default, None):
                continue
            wanted = _setting(field.name, self._peft_config(model))
            stored = _setting(field.name, adapter.config)
            is_all = field.name == "targets" and split_names(self.targets) == targets.ALL
            require(
                wanted == stored or (is_all and targets.may_be_all(split_names(stored), wanted)),
                f"model.lora.{field.name} is {wanted}, but the adapter {adapter.label} has "
                f"{stored or False}. Leave the setting out, or use the adapter's value.",
            )


def _setting(name: str, config: TuningConfig) -> Any:
    """The value that one of `Lora`'s fields has in a peft config."""
    keys = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules"}
    value = config.get(keys.get(name, name))
    if name == "targets" and config.get("target_parameters"):
        value = [*split_names(value), targets.EXPERTS]
    return sorted(value) if isinstance(value, list) else value


def _experts_config(config: TuningConfig) -> TuningConfig:
    """An expert's gate and up projections are one fused weight, so it gets twice the rank, at the
    same scale. peft does the same when gate_proj and up_proj are the targets of an MoE."""
    alpha = config["lora_alpha"] * (2**0.5 if config.get("use_rslora") else 2)
    fused = r".*\.experts\.gate_up_proj"
    return {
        "target_parameters": [f"experts.{name}" for name in moe.WEIGHTS],
        "rank_pattern": {fused: 2 * config["r"]},
        "alpha_pattern": {fused: alpha},
    }


def initial_value(lm: CausalLM, name: str, seed: int) -> Tensor:
    """The first value of a parameter in `lm.added`. Together they leave the model unchanged."""
    path, shape = name.removeprefix(PREFIX), lm.trainable_shapes[name]
    if name.endswith(ROWS):
        module = path.removesuffix(f".{ROWS}")
        ids = lm.tuning["trainable_token_indices"][module]
        return lm.loader.read(f"{module}.weight")[ids].float()
    layer, is_magnitude, _ = path.partition(".lora_magnitude")
    if is_magnitude:  # DoRA starts from the norm of each output's frozen weights
        weight = quantization.read_as_computed(lm, f"{layer}.weight").to(lm.dtype)
        return weight.float().norm(dim=0 if lm.tuning["fan_in_fan_out"] else 1)
    if ".lora_A." not in name:
        return torch.zeros(shape)
    # peft's usual distribution, drawn so that it depends only on the seed and the tensor's name
    bound = shape[1] ** -0.5
    random = np.random.RandomState([seed, zlib.crc32(name.encode())])
    return torch.from_numpy(random.uniform(-bound, bound, tuple(shape))).float()
