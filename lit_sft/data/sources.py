"""The data sources in a config. Each is a path or a mapping, and a split may list several."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_sft.data.records.columns import check_columns
from lit_sft.errors import require, suggest

_Entry = str | dict[str, Any]
Sources = _Entry | list[_Entry]

# Each key of a source, with its type and a description of its valid values
_KEYS: dict[str, tuple[Any, str]] = {
    "path": (str, "a file, a folder or hf://datasets/OWNER/NAME"),
    "name": (str, "a word of letters, digits, hyphens and underscores"),
    "subset": (str, "the name of one of a hub data set's subsets"),
    "split": (str, "the name of a split, or all"),
    "weight": (int | float, "a number above 0"),
    "max_samples": (int, "an integer above 0"),
    "columns": (dict, 'a mapping such as {"input": "text"}'),
    "instruction": (str, "text, in quotes"),
}


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or another split. The last two fields are not set by the user."""

    path: str
    name: str | None = None  # under which its records also get scores of their own
    weight: float | None = None
    max_samples: int | None = None
    columns: dict[str, str] | None = None
    instruction: str | None = None
    subset: str | None = None
    split: str | None = None  # which split of a folder or hub data set; by default the config key's
    files: tuple[Path, ...] = ()
    is_for_training: bool = True


def paths(sources: Sources) -> list[str]:
    return [entry["path"] if isinstance(entry, dict) else entry for entry in _entries(sources)]


def absolute(path: str) -> str:
    """The path made absolute. An address such as hf://... is returned unchanged."""
    return path if "://" in path else str(Path(path).expanduser().absolute())


def with_absolute_paths(sources: Sources) -> Sources:
    def entry(given: _Entry) -> _Entry:
        if isinstance(given, str):
            return absolute(given)
        return given | {"path": absolute(given["path"])}

    return list(map(entry, sources)) if isinstance(sources, list) else entry(sources)


def parse_sources(sources: Sources, split: str, defaults: dict[str, Any]) -> list[Source]:
    """Validate a split's sources. `defaults` has values for the keys that a source omits."""
    where, parsed = f"data.{split}", []
    for entry in _entries(sources):
        keys: dict[str, Any] = entry if isinstance(entry, dict) else {"path": entry}
        for key, value in keys.items():
            require(
                key in _KEYS,
                f"A source in {where} has the unknown key {key!r}.{suggest(str(key), _KEYS)} The "
                f"keys are {', '.join(_KEYS)}.",
            )
            types, expected = _KEYS[key]
            is_valid = isinstance(value, types) and not isinstance(value, bool)
            if is_valid and isinstance(value, int | float):
                is_valid = 0 < value < math.inf
            if is_valid and key == "name":  # it becomes a part of each score's name
                is_valid = bool(re.fullmatch(r"[\w-]+", value))
            require(
                is_valid or value is None, f"A {key} in {where} is {value!r}. Make it {expected}."
            )
        require(keys.get("path") is not None, f"A source in {where} has no path. Give it one.")
        require(
            split == "train" or keys.get("weight") is None,
            f"A source in {where} has a weight, but each record is scored once. Remove it.",
        )
        check_columns(keys.get("columns") or {}, f"`columns` of {keys['path']}")
        parsed.append(Source(**defaults | keys, is_for_training=split == "train"))
    return parsed


def common_instruction(sources: list[Source]) -> str | None:
    """The instruction that all the sources share, or None if they differ."""
    instructions = {source.instruction for source in sources}
    return instructions.pop() if len(instructions) == 1 else None


def _entries(sources: Sources) -> list[_Entry]:
    return sources if isinstance(sources, list) else [sources]
