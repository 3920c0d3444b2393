"""LoRA through peft: its settings, and its place in a model."""

import hashlib
import zlib
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_sft import checksums
from lit_sft.data.hub import offline
from lit_sft.errors import UserError, at_least, require, suggest
from lit_sft.models.dropout import KeyedDropout
from lit_sft.models.lora_linear import LoraLinear
from lit_sft.models.token_context import TokenContext
from lit_sft.ops.kernels import Kernels

PREFIX = "base_model.model."
_ATTENTION_INPUTS = (
    *("W_pack", "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
)
_STRUCTURE = (
    *("r", "lora_alpha", "target_modules", "exclude_modules", "use_rslora", "use_dora"),
    *("rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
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
    """

    rank: int = 8
    alpha: float = 32
    dropout: float = 0.1
    targets: str | list[str] | None = None
    use_rslora: bool = False
    use_dora: bool = False

    def __post_init__(self) -> None:
        at_least(1, "model.lora", rank=self.rank)
        require(self.alpha > 0, f"model.lora.alpha is {self.alpha}. Set it above 0.")
        require(0 <= self.dropout < 1, f"model.lora.dropout is {self.dropout}. Set it in [0, 1).")

    def peft_config(self, model: Any) -> dict[str, Any]:
        targets = self._find_targets(model)
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        return {
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": targets,
            "fan_in_fan_out": transposed,
            # Left out when off, so that older releases of peft read the adapter too.
            **{key: True for key in ("use_rslora", "use_dora") if getattr(self, key)},
        }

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
        names = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        names = sorted({name.strip() for name in names})
        for name in names:
            require(
                any(f".{layer}".endswith(f".{name}") for layer in layers),
                f"The LoRA target {name!r} is no linear layer in this model's body."
                f"{suggest(name, known)} {choices}",
            )
        return names

    def refuse_conflicts(self, adapter: "Adapter", model: Any) -> None:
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


@dataclass(frozen=True)
class Provenance:
    """What an adapter came from."""

    base: str  # the fingerprint of the frozen weights
    step: int | None = None
    train_tokens: str | None = None  # the digest of the training data
    thinks: bool = False  # whether its prompts switch thinking on


@dataclass
class Adapter:
    """An adapter's PEFT config, and its tensors under the names that peft saves."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    origin: str = ""  # where it was read from
    provenance: Provenance | None = None  # unknown for an adapter that another program wrote

    @property
    def thinks(self) -> bool:
        return bool(self.provenance and self.provenance.thinks)

    def digest(self) -> str:
        """The same for all adapters that compute the same, wherever they are stored."""
        return checksums.digest([self.config_digest(), self.tensors_digest()])

    def config_digest(self) -> str:
        """peft adds its defaults and shuffles the targets when it saves a config again."""
        kept = {key: value for key, value in structure(self.config).items() if value is not False}
        if isinstance(kept.get("target_modules"), list):
            kept["target_modules"] = sorted(kept["target_modules"], key=str)
        return checksums.digest(kept)

    def tensors_digest(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()

    def check_fit(self, shapes: dict[str, torch.Size]) -> None:
        problems = [f"it lacks {key}" for key in shapes if key not in self.tensors]
        for key, tensor in self.tensors.items():
            if key not in shapes:
                problems.append(f"the model has no place for {key}")
            elif tensor.shape != shapes[key]:
                problems.append(f"{key} is {list(tensor.shape)}, not {list(shapes[key])}")
            elif not tensor.isfinite().all():
                problems.append(f"{key} is not finite")
        if problems:
            raise self.misfit(f"{problems[0]} ({len(problems)} such faults)")

    def misfit(self, reason: str) -> UserError:
        return UserError(
            f"The adapter {self.origin} does not fit this model: {reason}. It was made for "
            f"{self.config.get('base_model_name_or_path')}; check --model.name_or_path."
        )


def structure(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a PEFT config that decides what an adapter computes."""
    return {key: config[key] for key in _STRUCTURE if config.get(key) not in (None, {})}


def inject(
    model: Any, lora: Lora, start: Adapter | None, kernels: Kernels, context: TokenContext
) -> dict[str, Any]:
    """Give a model LoRA layers, and return the adapter's config."""
    if start:
        lora.refuse_conflicts(start, model)
    config = structure(start.config if start else lora.peft_config(model))
    try:
        with offline():  # peft imports bitsandbytes, which then asks the hub for a kernel
            inject_adapter_in_model(LoraConfig(**config), model, low_cpu_mem_usage=True)
    except ValueError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        if start:
            raise start.misfit(reason) from error
        raise UserError(f"{reason}. Change model.lora.targets.") from error
    for name, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if start and layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            raise start.misfit(f"it changes {name}, which lit_sft keeps frozen")
        layer.cast_input_dtype_enabled = False  # autocast does it without a copy in fp32
        LoraLinear.adopt(layer, kernels)
        if lora.dropout:
            layer.lora_dropout["default"] = KeyedDropout(
                lora.dropout, layer.in_features, name, context
            )
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **config, "lora_dropout": lora.dropout}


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
