"""The data sources in a config. Each is a path or a mapping, and a split may list several."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lit_sft.data.formats.folders import is_data_file
from lit_sft.data.records.columns import check_columns
from lit_sft.errors import UserError, require, suggest

_Entry = str | dict[str, Any]
Sources = _Entry | list[_Entry]

# Each key of a source, with its type and a description of its valid values
_KEYS: dict[str, tuple[Any, str]] = {
    "path": (str, "a file, a folder or a hub data set's OWNER/NAME"),
    "name": (str, "a word of letters, digits, hyphens and underscores"),
    "subset": (str, "the name of one of a hub data set's subsets"),
    "split": (str, "the name of a split, or all"),
    "revision": (str, "a hub data set's branch, tag or commit, in quotes"),
    "weight": (int | float, "a number above 0"),
    "max_samples": (int, "an integer above 0"),
    "columns": (dict, 'a mapping such as {"input": "text"}'),
    "instruction": (str, "text, in quotes"),
}
GENERAL = "forgetting"  # the split of general records, on which `test` measures forgetting
SPLIT_KEYS = ("train", "val", "test", "predict", GENERAL)
HUB = "hf://datasets/"
_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@.+)?", re.ASCII)
_FIRST_RECORDS = re.compile(r"([\w.-]+)\[0?:([1-9]\d*)\]")  # as `datasets` writes them
_COPY = re.compile(r"records-[0-9a-f]{16}\.jsonl")


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or another split. The last three fields are not set by the user."""

    path: str
    name: str | None = None  # if set, the source's records also get scores under this name
    weight: float | None = None
    max_samples: int | None = None
    columns: dict[str, str] | None = None
    instruction: str | None = None
    subset: str | None = None
    split: str | None = None  # which split of a folder or hub data set; by default the config key's
    revision: str | None = None
    files: tuple[Path, ...] = ()
    is_for_training: bool = True
    follows_links: bool = True  # to other folders, from a local folder; `rules_version` 1 does not


def paths(sources: Sources) -> list[str]:
    return [entry["path"] if isinstance(entry, dict) else entry for entry in _entries(sources)]


def absolute(path: str) -> str:
    """The path made absolute. An address such as hf://... is returned unchanged."""
    return path if "://" in path else str(Path(path).expanduser().absolute())


def resolve(path: str) -> str:
    """Turn OWNER/NAME into a hub address, unless OWNER exists locally or NAME is a data file's."""
    name = _HUB_NAME.fullmatch(path)
    is_local = not name or Path(name[1]).exists() or is_data_file(name[2])
    return path if is_local else HUB + path


def map_paths(sources: Sources, change: Callable[[str], str]) -> Sources:
    def entry(given: _Entry) -> _Entry:
        if isinstance(given, str):
            return change(given)
        has_path = isinstance(given, dict) and isinstance(given.get("path"), str)
        return given | {"path": change(given["path"])} if has_path else given

    return list(map(entry, sources)) if isinstance(sources, list) else entry(sources)


def copy_name(digest: str) -> str:
    """The name of the file for records that were given in memory."""
    return f"records-{digest[:16]}.jsonl"


def is_copy(path: str | Path) -> bool:
    """Whether the file has a `copy_name`, and so holds records that were given in memory."""
    return bool(_COPY.fullmatch(Path(path).name))


def is_source(entry: Mapping[Any, Any]) -> bool:
    """Whether a dictionary in a list is a source, perhaps mistyped, and not a record."""
    path = entry.get("path")
    if isinstance(path, str) and ("://datasets/" in path or is_data_file(path)):
        return True
    has_only_source_keys = all(get_close_matches(str(key), _KEYS, cutoff=0.8) for key in entry)
    # These four keys are common in records too, so they alone do not make a source.
    return has_only_source_keys and bool(entry.keys() - {"instruction", "name", "split", "subset"})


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
        keys = keys | {"path": resolve(keys["path"])} | _slice(keys, where)
        parsed.append(Source(**defaults | keys, is_for_training=split == "train"))
    return parsed


def _slice(keys: dict[str, Any], where: str) -> dict[str, Any]:
    """The keys that a split such as train[:1000] stands for."""
    if "[" not in (split := keys.get("split") or ""):
        return {}
    if not (first := _FIRST_RECORDS.fullmatch(split)):
        raise UserError(
            f"A split in {where} is {split!r}, but only one split's first records can be sliced, "
            "as in train[:1000]. To validate on a part of it, set data.val_size. From Python, give "
            "SFTDataModule what load_dataset returns."
        )
    count = int(first[2])
    return {"split": first[1], "max_samples": min(count, keys.get("max_samples") or count)}


def common_instruction(sources: list[Source]) -> str | None:
    """The instruction that all the sources share, or None if they differ."""
    instructions = {source.instruction for source in sources}
    return instructions.pop() if len(instructions) == 1 else None


def _entries(sources: Sources) -> list[_Entry]:
    return sources if isinstance(sources, list) else [sources]
