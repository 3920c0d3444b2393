"""`lit_sft migrate`: from LLaMA-Factory's options to a config."""

import json
import math
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from lit_sft.cli.llama_factory import Translation
from lit_sft.console import log, printable
from lit_sft.errors import UserError, require

_PROGRAMS = r"(train_bash|train|launcher)\.py$|llamafactory-cli$|lmf$|llamafactory\.(cli|launcher)$"
_DEVICES = r"(?:--num[_-]gpus|--nproc[_-]per[_-]node|NPROC_PER_NODE)[ =](\d+)"
_NODES = r"(?:--num[_-]nodes|--nnodes|NNODES)[ =](\d+)"


def migrate(file: str, devices: int | None = None) -> None:
    """Print the config for a LLaMA-Factory run. What does not carry over is named on stderr.

    Args:
        file: Its command line, or its YAML or JSON file.
        devices: How many GPUs it ran on in all, if the file does not say.
    """
    path = Path(file)
    text = _read(path)
    options = _mapping(text) or _command(text, path)
    require(devices is None or devices > 0, f"--devices is {devices}. Give 1 or more.")
    translation = Translation(options, path.parent, devices or _devices(text))
    print(yaml.safe_dump(translation.config(), allow_unicode=True, sort_keys=False), end="")
    for note in translation.notes:
        log.warning(printable(note))


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Give a command line or a YAML file.") from error


def _mapping(text: str) -> dict[str, Any] | None:
    for parse in (json.loads, yaml.safe_load):
        try:
            value = parse(text)
        except (ValueError, yaml.YAMLError):
            continue
        if isinstance(value, dict) and "model_name_or_path" in value:
            return value
    return None


def _command(text: str, path: Path) -> dict[str, Any]:
    try:
        lines = re.sub(r"[\\`^][ \t]*\n", " ", text).splitlines()
        commands = [shlex.split(line, comments=True) for line in lines]
    except ValueError as error:
        raise UserError(f"{path} is no command line and no YAML: {error}. Mend it.") from error
    found = [
        words[index + 1 :]
        for words in commands
        for index, word in enumerate(words)
        if re.search(_PROGRAMS, word)
    ] or [words for words in commands if "--model_name_or_path" in words]
    require(
        len(found) == 1,
        f"{path} holds {len(found)} LLaMA-Factory commands. Give a file with one command line, "
        "or a YAML file that has model_name_or_path.",
    )
    options: dict[str, Any] = {}
    key = None
    for word in found[0]:
        if re.match(r"\d?[>|&;]", word):
            break
        require("$" not in word, f"{path} uses the shell variable in {word}. Write its value.")
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name] = value if equals else True
            key = None if equals else name  # its value may be the next word
        elif key:
            options[key] = word
            key = None
        elif word.endswith((".yaml", ".yml", ".json")):
            named = Path(word) if Path(word).exists() else path.parent / word
            options |= _mapping(_read(named)) or {}
        elif "=" in word:  # an override of that file
            name, _, value = word.partition("=")
            options[name] = value
    return options


def _devices(text: str) -> int | None:
    text = re.sub(r"(?m)^\s*#.*", "", text)
    if total := re.search(r"--num[_-]processes[ =](\d+)", text):
        return int(total[1])
    counts = [
        int(found[1]) for pattern in (_DEVICES, _NODES) if (found := re.search(pattern, text))
    ]
    listed = re.search(r"(?:CUDA_VISIBLE_DEVICES=|localhost:)[\"']?(\d[\d,]*)", text)
    if not re.search(_DEVICES, text):
        if not listed:
            return None
        counts.append(len(listed[1].split(",")))
    return math.prod(counts)
