"""Adapters in PEFT's layout, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch

from lit_sft import files
from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.models.lora import Adapter
from lit_sft.models.source import folder, is_folder
from lit_sft.models.weights import read_file

_CONFIG = "adapter_config.json"
_SAFETENSORS = "adapter_model.safetensors"
_BIN = "adapter_model.bin"
# Keys of the config that must be unset, and keys that may have only these values.
_UNSUPPORTED = (
    *("modules_to_save", "layer_replication", "target_parameters", "trainable_token_indices"),
    *("alora_invocation_tokens", "lora_bias", "use_qalora", "arrow_config", "use_bdlora"),
)
_SUPPORTED_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva"],
}


def read_adapter(name_or_path: str) -> Adapter:
    config = _read_config(name_or_path)
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    for key, values in _SUPPORTED_VALUES.items():
        if key in config and config[key] not in values:
            unsupported.append(key)
    require(
        not unsupported,
        f"The adapter {name_or_path} is more than LoRA on linear layers: see "
        f"{', '.join(unsupported)} in its config. Merge it with peft, and give that as the model.",
    )
    path = folder(name_or_path, _SAFETENSORS, _BIN, config=_CONFIG)
    file = _SAFETENSORS if (path / _SAFETENSORS).exists() else _BIN
    tensors = {name: tensor.float().clone() for name, tensor in read_file(path / file).items()}
    return Adapter(config, tensors, name_or_path)


def write_adapter(adapter: Adapter, path: Path) -> None:
    content = safetensors.torch.save(adapter.tensors, metadata={"format": "pt"})
    files.write_json(path / _CONFIG, adapter.config)
    files.write(path / _SAFETENSORS, content)


def _read_config(name_or_path: str) -> dict[str, Any]:
    path = folder(name_or_path, config=_CONFIG)
    try:
        return json.loads((path / _CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name_or_path} has no readable {_CONFIG}. Give a PEFT adapter's folder, such as a "
            "run's adapter/."
        ) from error


def base_revision(name_or_path: str, revision: str | None, adapter: str | None) -> str | None:
    """The revision of the base model to load: the one given, or else the one the adapter names."""
    if revision or not adapter or is_folder(name_or_path):
        return revision
    config = _read_config(adapter)
    if config.get("base_model_name_or_path") in (None, name_or_path):
        return config.get("revision")
    return None


def warn_of_other_revision(name_or_path: str, revision: str | None, adapter: str | None) -> None:
    """`revision` is the one that will be loaded."""
    config = _read_config(adapter) if adapter else {}
    named = config.get("revision")
    if is_folder(name_or_path):
        if revision or named:
            log.warning(f"{name_or_path} is a folder. Check that it holds {revision or named}.")
    elif named and named != revision:
        log.warning(
            f"The adapter was made for {config.get('base_model_name_or_path')} at {named}, but "
            f"{name_or_path} is loaded at {revision or 'main'}. Check --model.revision."
        )
