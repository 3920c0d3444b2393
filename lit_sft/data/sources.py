"""What a config calls data: a path, a mapping with keys of its own, or a list of these."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_sft.data.records.columns import check_columns
from lit_sft.errors import require, suggest

_Entry = str | dict[str, Any]
Sources = _Entry | list[_Entry]

_KEYS: dict[str, tuple[Any, str]] = {
    "path": (str, "a file, a folder or hf://datasets/OWNER/NAME"),
    "subset": (str, "the name of one of a hub data set's subsets"),
    "split": (str, "the name of a split, or all"),
    "weight": (int | float, "a number above 0"),
    "max_samples": (int, "a whole number above 0"),
    "columns": (dict, 'a mapping such as {"input": "text"}'),
    "instruction": (str, "text, in quotes"),
}


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or another split. All but the last two fields are its keys."""

    path: str
    weight: float | None = None
    max_samples: int | None = None
    columns: dict[str, str] | None = None
    instruction: str | None = None
    subset: str | None = None
    split: str | None = None  # of a folder or a hub data set; by default that of its config key
    files: tuple[Path, ...] = ()
    is_for_training: bool = True


def paths(sources: Sources) -> list[str]:
    return [entry["path"] if isinstance(entry, dict) else entry for entry in _entries(sources)]


def absolute(path: str) -> str:
    """The same path, as seen from any working folder."""
    return path if "://" in path else str(Path(path).expanduser().absolute())


def with_absolute_paths(sources: Sources) -> Sources:
    def entry(given: _Entry) -> _Entry:
        if isinstance(given, str):
            return absolute(given)
        return given | {"path": absolute(given["path"])}

    return list(map(entry, sources)) if isinstance(sources, list) else entry(sources)


def parse_sources(sources: Sources, split: str, defaults: dict[str, Any]) -> list[Source]:
    """`defaults` are the keys that a source has unless it sets them itself."""
    where, parsed = f"data.{split}", []
    for entry in _entries(sources):
        keys: dict[str, Any] = entry if isinstance(entry, dict) else {"path": entry}
        for key, value in keys.items():
            require(
                key in _KEYS,
                f"A source in {where} has the key {key!r}, which is none of {', '.join(_KEYS)}."
                f"{suggest(str(key), _KEYS)}",
            )
            kinds, wanted = _KEYS[key]
            fits = isinstance(value, kinds) and not isinstance(value, bool)
            if fits and isinstance(value, int | float):
                fits = 0 < value < math.inf
            require(fits or value is None, f"A {key} in {where} is {value!r}. Make it {wanted}.")
        require(keys.get("path") is not None, f"A source in {where} has no path. Give it one.")
        require(
            split == "train" or keys.get("weight") is None,
            f"A source in {where} has a weight, but each record is scored once. Remove it.",
        )
        check_columns(keys.get("columns") or {}, f"`columns` of {keys['path']}")
        parsed.append(Source(**defaults | keys, is_for_training=split == "train"))
    return parsed


def common_instruction(sources: list[Source]) -> str | None:
    """The one that all records get. If the sources differ, a prompt must bring its own."""
    instructions = {source.instruction for source in sources}
    return instructions.pop() if len(instructions) == 1 else None


def _entries(sources: Sources) -> list[_Entry]:
    return sources if isinstance(sources, list) else [sources]
