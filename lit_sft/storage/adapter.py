"""Reading and writing adapters in PEFT's format, in a folder or on the hub."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_sft import checksums, files
from lit_sft.errors import require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.files import read_at_once
from lit_sft.models.pretrained.source import folder, is_folder
from lit_sft.models.trained import MERGE_WITH_PEFT, OWN_KEYS, Provenance, TunedWeights
from lit_sft.models.tuning import adapter_names
from lit_sft.parsing import read_json
from lit_sft.storage import peft_embeddings
from lit_sft.storage.tensor_file import METADATA_KEY, SafetensorsWriter

CONFIG = "adapter_config.json"
_SAFETENSORS = "adapter_model.safetensors"
_BIN = "adapter_model.bin"
# Config keys that must be unset, and keys that may have only the listed values
_UNSUPPORTED = [
    "layer_replication",
    "alora_invocation_tokens",
    "lora_bias",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
]
_SUPPORTED_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva"],
}


def read_adapter(name_or_path: str, base: str | None = None) -> TunedWeights:
    """If `base` names the base model, the weights are renamed to its current layer names."""
    adapter = read_as_stored(name_or_path, base)
    return adapter_names.convert_adapter(adapter, base) if base else adapter


def read_as_stored(name_or_path: str, base: str | None) -> TunedWeights:
    """The adapter under the layer names that its file has.

    The `base` model is needed only to convert embeddings that another tool has stored. By default
    it is the model that the adapter's config names.
    """
    config = _read_config(name_or_path)
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    for key, values in _SUPPORTED_VALUES.items():
        if key in config and config[key] not in values:
            unsupported.append(key)
    require(
        not unsupported,
        "The adapter is more than LoRA on linear layers: see "
        f"{', '.join(unsupported)} in {name_or_path}/{CONFIG}. {MERGE_WITH_PEFT}",
    )
    path = folder(name_or_path, _SAFETENSORS, _BIN, config=CONFIG)
    stored, notes = read_at_once(path / (_SAFETENSORS if (path / _SAFETENSORS).exists() else _BIN))
    tensors = {name: tensor.float().clone() for name, tensor in stored.items()}
    adapter = TunedWeights(config, tensors, name_or_path)
    if (metadata := notes.get(METADATA_KEY)) is not None:
        return _verified(adapter, checksums.verified(metadata) or {}, path)
    if peft_embeddings.has_only_lora(adapter):
        return adapter
    return peft_embeddings.from_peft(adapter, base or config["base_model_name_or_path"])


def _verified(read: TunedWeights, metadata: dict[str, Any], path: Path) -> TunedWeights:
    """Undo the changes that `write_adapter` made for peft, and verify the checksums."""
    for_peft = metadata.get("for_peft", ())
    tensors = {name: tensor for name, tensor in read.tensors.items() if name not in for_peft}
    adapter = TunedWeights(read.config | metadata.get("own_config", {}), tensors, read.path)
    problem = (
        "is damaged: it has changed since it was written. Copy it again, or use a checkpoint of "
        f"its run. If you changed it on purpose, save {_SAFETENSORS} again without its metadata."
    )
    require(metadata.get("tensors") == adapter.tensors_digest(), f"{path / _SAFETENSORS} {problem}")
    require(metadata["config"] == adapter.config_digest(), f"{path / CONFIG} {problem}")
    adapter.provenance = Provenance.read(metadata["provenance"], path)
    return adapter


def write_adapter(adapter: TunedWeights, path: Path, lm: CausalLM | None = None) -> None:
    """Checksums and provenance go into the tensors' file, so a crash cannot separate them from it.

    An adapter that trains more than LoRA layers needs the model `lm`, which need not be loaded.
    """
    changes, for_peft = peft_embeddings.for_peft(adapter, lm) if lm else ({}, {})
    # peft warns about keys that it does not know, so our own keys go into the metadata.
    own_keys = [key for key in (*OWN_KEYS, *changes) if key in adapter.config]
    config = {key: value for key, value in adapter.config.items() if key not in own_keys}
    metadata: dict[str, Any] = {
        "tensors": adapter.tensors_digest(),
        "config": adapter.config_digest(),
        "provenance": asdict(adapter.provenance) if adapter.provenance else None,
        "own_config": {key: adapter.config[key] for key in own_keys},
        "for_peft": list(for_peft),
    }
    # Sorted, so that equal adapters give equal files under every strategy.
    tensors = dict(sorted({**adapter.tensors, **for_peft}.items()))
    files.write_json(path / CONFIG, config | changes)
    with files.atomic(path / _SAFETENSORS) as scratch:
        writer = SafetensorsWriter(scratch, tensors, metadata)
        for name, tensor in tensors.items():
            writer.write(name, tensor)


def _read_config(name_or_path: str) -> dict[str, Any]:
    path = folder(name_or_path, config=CONFIG) / CONFIG
    require(
        path.exists(),
        f"{name_or_path} has no {CONFIG}. Give a PEFT adapter's folder, such as a run's adapter/.",
    )
    return read_json(path)


def base_name(adapter: str) -> str:
    name = _read_config(adapter).get("base_model_name_or_path") or ""
    require(name, f"{adapter}/{CONFIG} names no base model. Name it with --model.")
    return name


def base_revision(name_or_path: str, revision: str | None, adapter: str | None) -> str | None:
    """The revision of the base model to load: the one given, or else the one the adapter names."""
    if revision or not adapter or is_folder(name_or_path):
        return revision
    config = _read_config(adapter)
    if config.get("base_model_name_or_path") in (None, name_or_path):
        return config.get("revision")
    return None
