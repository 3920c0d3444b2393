"""A run's config file. Its first and last lines mark it as lit_sft's, and reveal any damage."""

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from lit_sft import checksums, files
from lit_sft.console import log, warn_once
from lit_sft.data.sources import SPLIT_KEYS, absolute, is_copy, map_paths, resolve
from lit_sft.errors import require
from lit_sft.models.chat_format import inline_template_file
from lit_sft.models.generation import inline_schema_file
from lit_sft.parsing import read_yaml
from lit_sft.storage import old_formats
from lit_sft.storage.run.layout import RunLayout

_SECTIONS = ("model", "data", "trainer")
_GROUPS = (*_SECTIONS, "checkpoint", "lora", "generation")  # any other dict is one setting
# Secrets in the options of loggers, callbacks and subclasses. `token` is one; `eos_token` is not.
_SECRET = re.compile(
    r"(^|_)(api_?key|access_key|secret(_key)?|passw(or)?d|credentials?|authorization)$"
    r"|(^|(^|_)(api|auth|access|bearer|hf|hub)_)token$",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"^(\w+://)[^/@\s]+:[^/\s]*@")
_IN_RUN = "run://"  # begins a path inside the run's folder, which stays right if the run is moved
_FIRST_LINE = "# The settings of this run, written by lit_sft. You may edit them."
_LAST_LINE = "# End of the settings. Their checksum was"


def portable(name_or_path: str) -> str:
    """Make a path absolute, and leave a hub name as it is."""
    return absolute(name_or_path) if Path(name_or_path).expanduser().exists() else name_or_path


def write(path: Path, config: dict[str, Any]) -> None:
    config = _without_secrets(_self_contained(config, RunLayout(path.parent)))
    settings = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    files.write(path, f"{_FIRST_LINE}\n{settings}{_LAST_LINE} {_checksum(settings)}.\n")


def read(path: Path) -> dict[str, Any]:
    """The run's config, in a form that the command line's parser accepts.

    Unlike `Run.config`, this does not add newer settings, which a user's subclass may not take.
    """
    config = read_yaml(path)
    text = path.read_text("utf-8", "replace")
    if text.startswith(_FIRST_LINE):
        require(
            _LAST_LINE in text,
            f"{path} is cut short: its last line is missing. Restore the file. If you have only "
            "removed that line, remove the first line too.",
        )
        if not is_as_written(path):
            warn_once(
                f"{path} has changed since it was written. Its settings are used as they are."
            )
    require(
        isinstance(config, dict)
        and all(isinstance(config.get(section), dict) for section in _SECTIONS)
        and isinstance(config["model"].get("name_or_path"), str),
        f"{path} is not the complete config of a run. Restore it, or choose another --run.",
    )
    return located(old_formats.upgrade_config(config), path)


def located(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """Replace each run:// path in a config with an absolute path beside the config's `file`."""

    def locate(path: str) -> str:
        is_in_run = path.startswith(_IN_RUN)
        return str(file.absolute().parent / path.removeprefix(_IN_RUN)) if is_in_run else path

    return _with_data_paths(config, locate)


def _with_data_paths(config: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    if not isinstance(data := config.get("data"), dict):
        return config
    splits = [
        split
        for split in SPLIT_KEYS
        if isinstance(data.get(split), str | list | dict) and data[split]
    ]
    return config | {"data": data | {split: map_paths(data[split], change) for split in splits}}


def updated(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` with new `settings`, which have dotted keys."""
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
    """The same settings under dotted keys, such as `model.lora.rank`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _GROUPS and isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def as_typed(value: Any) -> str:
    """A value as a user would type it after its flag. A class is shown as a call."""
    if isinstance(value, dict) and "class_path" in value:
        given = (value.get("init_args") or {}).items()
        arguments = ", ".join(f"{key}={as_typed(each)}" for key, each in given)
        return f"{value['class_path'].rpartition('.')[2]}({arguments})"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_as_written(path: Path) -> bool:
    text = path.read_text("utf-8", "replace")
    parts = re.fullmatch(rf"{_FIRST_LINE}\n(.*){_LAST_LINE} (\w+)\.\n", text, re.DOTALL)
    return parts is not None and _checksum(parts[1]) == parts[2]


def _checksum(settings: str) -> str:
    return checksums.digest(settings)[:16]


def _self_contained(config: dict[str, Any], run: RunLayout) -> dict[str, Any]:
    """A copy that works from any folder. Records given in memory are saved in the run."""

    def stored(path: str) -> str:
        if not (is_copy(path) and Path(path).is_file()):
            return absolute(resolve(path))
        kept = run.records_dir / Path(path).name
        if not (kept.exists() and kept.samefile(path)):
            files.link(Path(path), kept)
        return _IN_RUN + kept.relative_to(run.path).as_posix()

    config = copy.deepcopy(_with_data_paths(config, stored))
    model, data = config["model"], config["data"]
    for key in ("name_or_path", "adapter"):
        if model.get(key):
            model[key] = portable(model[key])
    objective = model.get("objective")
    arguments = (objective.get("init_args") or {}) if isinstance(objective, dict) else {}
    if isinstance(arguments.get("teacher"), str):
        arguments["teacher"] = portable(arguments["teacher"])
    if data.get("chat_template"):  # store the text, since the file may later change or move
        data["chat_template"] = inline_template_file(data["chat_template"])
    if (generation := model.get("generation") or {}).get("json_schema"):
        generation["json_schema"] = inline_schema_file(generation["json_schema"])
    strategy = config["trainer"].get("strategy")
    options = strategy.get("init_args", {}) if isinstance(strategy, dict) else {}
    if isinstance(options.get("config"), str):  # DeepSpeed's file
        options["config"] = portable(options["config"])
    return config


def _without_secrets(value: Any) -> Any:
    """Run folders get shared, and loggers can read their keys from the environment instead."""
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if isinstance(value, str):
        return _LOGIN_IN_URL.sub(r"\1", value)
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if isinstance(item, str) and _SECRET.search(str(key)):
            log.info(
                f"The secret {key} is not saved in the run's config. Give it to later commands."
            )
        else:  # a schema or choices must stay as they are, whatever they look like
            kept[key] = item if key == "generation" else _without_secrets(item)
    return kept
