"""Rewriting the command line's arguments into the one spelling that the parser accepts.

`--config zero2` becomes the path of the bundled file. Lightning's ways to name a subclass become
the keys `model_class` and `data_class`. The parser is then built for that class, so that its
options keep their short names, such as `--model.learning_rate`, whichever class it is.
"""

import codecs
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lit_sft.console import warn_once
from lit_sft.errors import UserError, require, suggest
from lit_sft.parsing import RepeatedKey, load_yaml, read_yaml
from lit_sft.storage import old_formats
from lit_sft.storage.run import config_file

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
CONFIG_FLAGS = ("--config", "-c")
_SECTIONS = ("model", "data", "checkpoint", "trainer")
CLASS_KEYS = {"model": "model_class", "data": "data_class"}
_CLASS_FLAGS = {
    flag: key
    for section, key in CLASS_KEYS.items()
    for flag in (f"--{section}", f"--{section}.class_path", f"--{key}")
}


class Arguments:
    """The rewritten arguments are in `words`."""

    def __init__(self, given: list[str]) -> None:
        self.words: list[str] = []
        self.classes: dict[str, str] = {}  # the last value of each class key
        self.files: list[Path] = []  # the config files among the arguments
        for flag, value in _options(given):
            if value is None:
                self.words.append(re.sub(r"^--(model|data)\.init_args\.", r"--\1.", flag))
            elif flag in CONFIG_FLAGS:
                self._add_config(flag, _config_path(value))
            else:
                self._add_class(flag, value)
        _check_strategies_combine([file.stem for file in self.files if file.parent == CONFIGS])

    def _add_class(self, flag: str, value: str) -> None:
        """Handle `--model` or `--data`, whose value is a class or an entire config section."""
        section = _load(value)
        if isinstance(section, dict):
            self._add_config("--config", _inline({flag.removeprefix("--"): section}))
        elif value.endswith((".yaml", ".yml", ".json")):
            self.words += [flag, value]
        else:
            self.classes[_CLASS_FLAGS[flag]] = value
            self.words.append(f"--{_CLASS_FLAGS[flag]}={value}")

    def _add_config(self, flag: str, value: str) -> None:
        """Pass on a config. If it needs rewriting, the parser gets its content, not its path."""
        config = original = _load(value)
        if _is_file(value):
            require(isinstance(config, dict), f"{value} holds no settings. Write `key: value`.")
            self.files.append(file := Path(value))
            content = file.read_bytes()
            if re.search(rb"(?m)^ *(data\.)?instruction: +#", content):
                warn_once(
                    f"{value}: there is no instruction, since YAML reads what follows # as a "
                    "comment. Put the text in quotes, or write null."
                )
            if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as from PowerShell
                value = _inline(config)
            config = config_file.located(old_formats.upgrade_config(config), file)
        if isinstance(config, dict):
            config = _normalized(config)
            self.classes |= {key: config[key] for key in CLASS_KEYS.values() if config.get(key)}
            if config != original:
                value = _inline(config)
        self.words += [flag, value]


def _check_strategies_combine(configs: list[str]) -> None:
    """Refuse cp, tp or pp together with ZeRO or the parameter server.

    The user wants both, but the later config would silently replace the earlier one.
    """
    splits = [name for name in configs if name in ("cp", "tp", "pp")]
    others = [name for name in configs if name.startswith(("zero", "parameter_server"))]
    if splits and others:
        given = " ".join(f"--config {name}" for name in splits)
        fix = f"Use {given} alone, which uses any further devices for data parallelism"
        if others[-1].startswith("zero"):
            fix = f"To shard the weights too, use --config fsdp {given}"
        raise UserError(f"--config {others[-1]} does not combine with {given}. {fix}.")


def _options(given: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each flag that needs rewriting with its value, and any other word with None."""
    words = iter(given)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag not in (*CONFIG_FLAGS, *_CLASS_FLAGS):
            yield word, None
        else:
            yield flag, value if equals else next(words, None)


def _config_path(value: str) -> str:
    if "{" in value or _is_file(value):
        return value
    bundled = {path.stem: path for path in CONFIGS.glob("*.yaml")}
    name = value.removeprefix("configs/").removesuffix(".yaml")
    require(
        name in bundled,
        f"There is no config {value}.{suggest(name, bundled)} Give a YAML file, or one of: "
        f"{', '.join(sorted(bundled))}.",
    )
    return str(bundled[name])


def _is_file(value: str) -> bool:
    return os.path.isfile(value)  # noqa: PTH113  (Path.is_file raises for a long inline config)


def _load(file_or_text: str) -> Any:
    """Return None if this is neither a file nor YAML. The parser then reports the error."""
    if _is_file(file_or_text):
        return read_yaml(Path(file_or_text))
    try:
        return load_yaml(file_or_text) if "{" in file_or_text else None
    except RepeatedKey as error:
        raise UserError(f"{file_or_text}: {error}. Merge the two, or remove one.") from error
    except yaml.YAMLError:
        return None


def _normalized(config: dict[str, Any]) -> dict[str, Any]:
    """A copy with no empty section, and with `{class_path: ..., init_args: {...}}` flattened."""
    # A section is None if all its keys are commented out.
    config = {k: v for k, v in config.items() if v is not None or k not in _SECTIONS}
    for section, key in CLASS_KEYS.items():
        if isinstance(config.get(section), dict):
            options = config[section] = dict(config[section])
            if "class_path" in options:
                config[key] = options.pop("class_path")
            options.update(options.pop("init_args", None) or {})
    return config


def _inline(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, default_flow_style=True, width=math.inf, sort_keys=False).strip()
