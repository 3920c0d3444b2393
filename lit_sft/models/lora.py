"""LoRA through peft: its settings, its place in a model, and adapters on disk."""

import json
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_sft import files
from lit_sft.console import log
from lit_sft.data.hub import offline
from lit_sft.errors import UserError, at_least, require, suggest
from lit_sft.models.current import Current
from lit_sft.models.dropout import KeyedDropout
from lit_sft.models.lora_linear import LoraLinear
from lit_sft.models.source import folder, is_folder
from lit_sft.models.weights import read_file
from lit_sft.ops.kernels import Kernels

PREFIX = "base_model.model."
_ATTENTION_INPUTS = (
    *("W_pack", "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
)
# The keys of adapter_config.json that decide what an adapter computes.
_KEPT = (
    *("r", "lora_alpha", "target_modules", "exclude_modules", "use_rslora", "use_dora"),
    *("rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
)
_REFUSED = (
    *("modules_to_save", "layer_replication", "target_parameters", "trainable_token_indices"),
    *("alora_invocation_tokens", "lora_bias", "use_qalora", "arrow_config", "use_bdlora"),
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
        for name in (names := sorted({name.strip() for name in names})):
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
            ours, theirs = self.peft_config(model).get(key), adapter.config.get(key)
            require(
                ours == (sorted(theirs) if isinstance(theirs, list) else theirs),
                f"model.lora.{field.name} is {ours}, but the adapter {adapter.origin} has "
                f"{theirs or False}. Leave the setting out, or use the adapter's.",
            )


@dataclass
class Adapter:
    """An adapter's PEFT config, and its tensors under the names that peft saves."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    origin: str = ""

    @staticmethod
    def read_config(name_or_path: str) -> dict[str, Any]:
        path = folder(name_or_path, config="adapter_config.json")
        try:
            return json.loads((path / "adapter_config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"{name_or_path} has no readable adapter_config.json. Give a PEFT adapter's "
                "folder, such as a run's adapter/."
            ) from error

    @classmethod
    def load(cls, name_or_path: str) -> "Adapter":
        config = cls.read_config(name_or_path)
        unusual = [key for key in _REFUSED if config.get(key)]
        usual: dict[str, list[Any]] = {
            "peft_type": ["LORA"],
            "bias": ["none"],
            "init_lora_weights": [True, False, "gaussian", "eva"],
        }
        unusual += [key for key in usual if config.get(key, usual[key][0]) not in usual[key]]
        require(
            not unusual,
            f"The adapter {name_or_path} is more than LoRA on linear layers: see "
            f"{', '.join(unusual)} in its config. Merge it with peft, and give that as the model.",
        )
        names = ("adapter_model.safetensors", "adapter_model.bin")
        path = folder(name_or_path, *names, config="adapter_config.json")
        tensors = read_file(path / (names[0] if (path / names[0]).exists() else names[1]))
        return cls(config, {key: t.float().clone() for key, t in tensors.items()}, name_or_path)

    def save(self, path: Path) -> None:
        content = safetensors.torch.save(self.tensors, metadata={"format": "pt"})
        files.write_json(path / "adapter_config.json", self.config)
        files.write(path / "adapter_model.safetensors", content)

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


def base_revision(name_or_path: str, revision: str | None, adapter: str | None) -> str | None:
    """The revision of the base model to load: the one given, or else the one the adapter names."""
    config = Adapter.read_config(adapter) if adapter else {}
    made_for, named = config.get("base_model_name_or_path"), config.get("revision")
    if is_folder(name_or_path):
        if revision or named:
            log.warning(f"{name_or_path} is a folder. Check that it holds {revision or named}.")
        return None
    if not revision and made_for in (None, name_or_path):
        return named
    if named and named != revision:
        log.warning(
            f"The adapter was made for {made_for} at {named}, but {name_or_path} is loaded at "
            f"{revision or 'main'}. Check --model.revision."
        )
    return revision


def inject(
    model: Any, lora: Lora, start: Adapter | None, kernels: Kernels, current: Current
) -> dict[str, Any]:
    """Give a model LoRA layers, and return the adapter's config."""
    if start:
        lora.refuse_conflicts(start, model)
    given = start.config if start else lora.peft_config(model)
    config = {key: given[key] for key in _KEPT if given.get(key) not in (None, {})}
    try:
        with offline():  # peft imports bitsandbytes, which then asks the hub for a kernel
            inject_adapter_in_model(LoraConfig(**config), model, low_cpu_mem_usage=True)
    except ValueError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise (
            start.misfit(reason) if start else UserError(f"{reason}. Change model.lora.targets.")
        ) from error
    for name, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if start and layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            raise start.misfit(f"it changes {name}, which lit_sft keeps frozen")
        layer.cast_input_dtype_enabled = False  # autocast does it without a copy in fp32
        LoraLinear.adopt(layer, kernels)
        if lora.dropout:
            layer.lora_dropout["default"] = KeyedDropout(
                lora.dropout, layer.in_features, name, current
            )
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **config, "lora_dropout": lora.dropout}


def saved_name(parameter_name: str) -> str:
    """What peft calls a model's LoRA parameter in an adapter file."""
    return PREFIX + parameter_name.replace(".default", "").replace("_vector.weight", "_vector")


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's usual start, drawn from the seed and the tensor's name and nothing else."""
    if ".lora_A." not in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    random = np.random.RandomState([seed, zlib.crc32(name.encode())])
    return torch.from_numpy(random.uniform(-bound, bound, tuple(shape))).float()
