"""Reading a run's options and its number of GPUs from a shell script, or a YAML or JSON file."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_sft.cli.llama_factory.options import Unfilled
from lit_sft.errors import UserError, require

_PROGRAMS = r"(train_bash|train|launcher)\.py$|llamafactory-cli$|lmf$|llamafactory\.(cli|launcher)$"
_DEVICES = r"(?:--num[_-]gpus|--nproc[_-]per[_-]node|NPROC_PER_NODE)[ =](\d+)"
_NODES = r"(?:--num[_-]nodes|--nnodes|NNODES)[ =](\d+)"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)")
# $NAME, ${NAME} or ${NAME:-default}. Variables in single quotes are not expanded.
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}$]*))?\})")
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')""")
_BRANCHES = re.compile(r"(?m)^\s*(if|case|for|while)\b")


@dataclass
class Script:
    options: dict[str, Any]
    devices: int | None = None
    uses_train_bash: bool = False  # the entry point of releases up to mid-2024

    @classmethod
    def read(cls, path: Path) -> "Script":
        text = _read(path)
        if (options := _mapping(text)) and "model_name_or_path" in options:
            return cls(options)
        try:
            commands = _commands(text)
        except ValueError as error:
            raise UserError(
                f"{path} is neither a command line nor YAML: {error}. Fix the file."
            ) from error
        filled = "\n".join(map(" ".join, commands))
        return cls(_options(commands, path), _devices(filled), "train_bash.py" in filled)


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
        if isinstance(value, dict):
            return value
    return None


def _commands(text: str) -> list[list[str]]:
    """Split a script into commands and words, and expand the variables set in earlier lines."""
    has_branches = bool(_BRANCHES.search(text))
    commands, variables = [], dict[str, str]()
    # A line continues after bash's \, cmd's ^, or PowerShell's ` with a space before it.
    for line in re.sub(r"(\\|\^|(?<=\s)`)[ \t]*\n", " ", text).splitlines():
        words = shlex.split(_expand_variables(line, variables), comments=True)
        commands.append(words)
        settings = [_ASSIGNMENT.fullmatch(word.rstrip(";")) for word in words if word != "export"]
        if None in settings:  # these apply to one command only, or are a command's output
            continue
        for name, value in (setting.groups() for setting in settings if setting):
            is_unsure = has_branches and variables.get(name, value) != value
            variables[name] = f"${name}" if is_unsure or "`" in value else value
    return commands


def _expand_variables(line: str, variables: dict[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        default = match[0] if match[3] is None else match[3]
        return variables.get(match[1] or match[2], default)

    parts = _QUOTED.split(line)
    return "".join(part if part.startswith("'") else _VARIABLE.sub(value, part) for part in parts)


def _options(commands: list[list[str]], path: Path) -> dict[str, Any]:
    found = [
        words[index + 1 :]
        for words in commands
        for index, word in enumerate(words)
        if re.search(_PROGRAMS, word) and not _ASSIGNMENT.fullmatch(word)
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
        name, equals, value = word.removeprefix("--").partition("=")
        if key and not word.startswith("--"):
            options[key], key = _value(word), None
            continue
        require("$" not in name, f"{path} uses the shell variable in {name}. Write its value.")
        if word.startswith("--"):
            options[name] = _value(value) if equals else True
            key = None if equals else name  # its value may be the next word
        elif equals:  # an override of the file
            options[name] = _value(value)
        elif word.endswith((".yaml", ".yml", ".json")):
            named = Path(word) if Path(word).exists() else path.parent / word
            if (in_file := _mapping(_read(named))) is None:
                raise UserError(f"{named} is not a YAML or JSON file of options. Fix the file.")
            options |= in_file
    return options


def _value(word: str) -> str:
    return Unfilled(word) if "$" in word else word


def _devices(text: str) -> int | None:
    if total := re.search(r"--num[_-]processes[ =](\d+)", text):
        return int(total[1])
    if given := re.search(_DEVICES, text):
        per_node = int(given[1])
    elif listed := re.search(r"(?:CUDA_VISIBLE_DEVICES=|localhost:)(\d[\d,]*)", text):
        per_node = len(listed[1].split(","))
    else:
        return None
    nodes = re.search(_NODES, text)
    return per_node * int(nodes[1]) if nodes else per_node
