"""A run's config file. Its first and last lines tell it from a user's own, and show damage."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import yaml

from lit_sft import checksums, files
from lit_sft.console import log, warn_once
from lit_sft.data.sources import absolute, with_absolute_paths
from lit_sft.errors import require
from lit_sft.models.chat_format import without_file
from lit_sft.parsing import read_yaml

_SECTIONS = ("model", "data", "trainer")
_GROUPS = (*_SECTIONS, "checkpoint", "lora", "generation")  # other mappings are one setting
_DATA_KEYS_OF_EVERY_RELEASE = {
    *("train", "val", "test", "predict", "val_size", "max_length", "max_samples"),
    *("global_batch_size", "micro_batch_size", "columns", "instruction", "skip_bad_records"),
}
# Options of loggers, callbacks and subclasses. A bare `token` is a login, and `eos_token` is not.
_SECRET = re.compile(
    r"(^|_)(api_?key|access_key|secret(_key)?|passw(or)?d|credentials?|authorization)$"
    r"|(^|(^|_)(api|auth|access|bearer|hf|hub)_)token$",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"^(\w+://)[^/@\s]+:[^/\s]*@")
_FIRST_LINE = "# The settings of this run, written by lit_sft. You may edit them."
_LAST_LINE = "# End of the settings. Their checksum was"


def portable(name_or_path: str) -> str:
    """A hub name as it is, and a path as seen from any working folder."""
    return absolute(name_or_path) if Path(name_or_path).expanduser().exists() else name_or_path


def write(path: Path, config: dict[str, Any]) -> None:
    settings = yaml.safe_dump(
        _without_secrets(_self_contained(config)), allow_unicode=True, sort_keys=False
    )
    files.write(path, f"{_FIRST_LINE}\n{settings}{_LAST_LINE} {_checksum(settings)}.\n")


def read(path: Path) -> dict[str, Any]:
    config = read_yaml(path)
    text = _text(path)
    if text.startswith(_FIRST_LINE):
        require(
            _LAST_LINE in text,
            f"{path} is cut short: its last line is missing. Restore the file. If you have only "
            "removed that line, remove the first too.",
        )
        if not is_as_written(path):
            warn_once(
                f"{path} has changed since it was written. Its settings are used as they are."
            )
    require(
        isinstance(config, dict)
        and all(isinstance(config.get(section), dict) for section in _SECTIONS)
        and isinstance(config["model"].get("name_or_path"), str),
        f"{path} is not the whole config of a run. Restore it, or choose another --run.",
    )
    return with_former_defaults(config)


def is_from_before_auto(config: dict[str, Any]) -> bool:
    """Whether release 0.1 or 0.2 has written this, in a run or for `--print_config`."""
    data = config.get("data")
    is_complete = isinstance(data, dict) and data.keys() >= _DATA_KEYS_OF_EVERY_RELEASE
    return is_complete and "rules_version" not in config["data"]


def with_former_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Those releases left out the epochs where they were the default, and had one set of rules."""
    if not is_from_before_auto(config):
        return config
    trainer = config.get("trainer") or {}
    if trainer.get("max_epochs") is None and trainer.get("max_steps", -1) == -1:
        trainer = trainer | {"max_epochs": 5}
    return config | {"data": config["data"] | {"rules_version": 1}, "trainer": trainer}


def updated(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A copy with these values, which are by dotted key."""
    config = copy.deepcopy(config)
    for key, value in settings.items():
        *groups, name = key.split(".")
        section = config
        for group in groups:
            section = section.get(group, {})
        # A subclass that does not take a setting would refuse a config that has it.
        if name in section or groups == ["trainer"]:
            section[name] = value
    return config


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key, such as `model.lora.rank`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _GROUPS and isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def as_typed(value: Any) -> str:
    """A setting as it would stand after its flag, or a class as it would be called."""
    if isinstance(value, dict) and "class_path" in value:
        given = (value.get("init_args") or {}).items()
        arguments = ", ".join(f"{key}={as_typed(each)}" for key, each in given)
        return f"{value['class_path'].rpartition('.')[2]}({arguments})"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_as_written(path: Path) -> bool:
    parts = re.fullmatch(rf"{_FIRST_LINE}\n(.*){_LAST_LINE} (\w+)\.\n", _text(path), re.DOTALL)
    return parts is not None and _checksum(parts[1]) == parts[2]


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace")


def _checksum(settings: str) -> str:
    return checksums.digest(settings)[:16]


def _self_contained(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    model, data = config["model"], config["data"]
    for key in ("name_or_path", "adapter"):
        if model.get(key):
            model[key] = portable(model[key])
    for split in ("train", "val", "test", "predict"):
        if data.get(split):
            data[split] = with_absolute_paths(data[split])
    if data.get("chat_template"):  # the adapter needs it for good, whatever becomes of its file
        data["chat_template"] = without_file(data["chat_template"])
    strategy = config["trainer"].get("strategy")
    options = strategy.get("init_args", {}) if isinstance(strategy, dict) else {}
    if isinstance(options.get("config"), str):  # DeepSpeed's file
        options["config"] = portable(options["config"])
    return config


def _without_secrets(value: Any) -> Any:
    """A run's folder gets shared. Loggers also take their keys from the environment."""
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if isinstance(value, str):
        return _LOGIN_IN_URL.sub(r"\1", value)
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if isinstance(item, str) and _SECRET.search(str(key)):
            log.info(f"The run's config goes without {key}. Later commands need it again.")
        else:
            kept[key] = _without_secrets(item)
    return kept
