"""Converting the checkpoints and run configs of releases 0.1 and 0.2 to the current format.

Each file is converted as it is read, so no other code needs to know which release wrote it.
"""

from typing import Any

# Settings that older files lack, with the values that reproduce the old behaviour
_ADDED_TO_MODEL = {"revision": None, "kernels": "auto"}
_ADDED_TO_DATA = {"forgetting": None, "chat_template": None, "thinking": "auto"}
_DEFAULT_EPOCHS = 5
# Every config that lit_sft has written has these keys. A user's own config rarely has them all.
_DATA_KEYS = {
    "train",
    "val",
    "test",
    "predict",
    "val_size",
    "max_length",
    "max_samples",
    "global_batch_size",
    "micro_batch_size",
    "columns",
    "instruction",
    "skip_bad_records",
}


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    if content["version"] == 1:
        content = _from_version_1(content)
    if content["version"] == 2:
        content = _from_version_2(content)
    return content


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had only lit_sft's own keys. Lightning's keys can be derived from them."""
    config, identity = content["adapter"]["config"], content["identity"]
    schedule = {key: value for key, value in content["schedule"].items() if key != "total_steps"}
    return content | {
        "version": 2,
        "pytorch-lightning_version": "2.6.6",
        "global_step": content["step"],
        "state_dict": content["adapter"]["tensors"],
        "lacks_settings": True,  # only the run's config has the rest of `hyper_parameters`
        "hyper_parameters": {
            "name_or_path": config["base_model_name_or_path"],
            "lora": {"dropout": config["lora_dropout"]},
            "optimizer": identity["model.optimizer"],
            "quantization": identity["model.quantization"],
            **schedule,
        },
    }


def _from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 gained keys over time, so a file may lack any key that is added here."""
    config = (content.get("adapter") or content["model"])["config"]
    defaults = {"thinks": False, "settings": {"model.lora.dropout": config.get("lora_dropout")}}
    content = {**defaults, **content}
    content.pop("key_scheme", None)  # it chose between two ways of making dropout masks
    if data := content.get("datamodule_hyper_parameters"):
        content["datamodule_hyper_parameters"] = _ADDED_TO_DATA | data
    return content | {
        "version": 3,
        "identity": {"data.train's weights (in records of an epoch)": None} | content["identity"],
        "auto_settings": _values_for_auto(content, config),
    }


def _values_for_auto(content: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """For each setting that can be `auto`: the stored value, or else the old default."""
    model = content.get("hyper_parameters", {})
    data = content.get("datamodule_hyper_parameters", {})
    lora, generation = model.get("lora") or {}, model.get("generation") or {}
    return {
        "model.learning_rate": model.get("learning_rate", 1e-5),
        "model.warmup_steps": model.get("warmup_steps", 0),
        "model.lora.dropout": lora.get("dropout", config.get("lora_dropout", 0.1)),
        "model.load_balancing": 0.0,  # a run that began without this loss goes on without it
        "model.generation.max_new_tokens": generation.get("max_new_tokens", 512),
        "data.max_length": data.get("max_length", 1024),
        "data.max_prompt_length": data.get("max_length", 1024),
        "data.global_batch_size": content["identity"].get("data.global_batch_size", 256),
        "data.rules_version": 1,
        "trainer.max_epochs": _DEFAULT_EPOCHS,
    }


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Add the old defaults to a config that 0.1 or 0.2 wrote, in a run or for `--print_config`.

    Any other config is returned as it is.
    """
    data = config.get("data")
    if not (isinstance(data, dict) and data.keys() >= _DATA_KEYS) or "rules_version" in data:
        return config
    trainer = config.get("trainer") or {}
    if trainer.get("max_epochs") is None and trainer.get("max_steps", -1) == -1:
        trainer = trainer | {"max_epochs": _DEFAULT_EPOCHS}
    return config | {"data": data | {"rules_version": 1}, "trainer": trainer}


def with_added_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in the settings that are newer than a run's config."""
    return config | {
        "model": _ADDED_TO_MODEL | config["model"],
        "data": _ADDED_TO_DATA | config["data"],
    }
