"""What a config calls data (a file, a folder, a hub data set or a list of these) as files."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from lit_sft.console import warn_once
from lit_sft.data import hub
from lit_sft.data.columns import check_columns
from lit_sft.data.documents import TXT_FILE
from lit_sft.errors import UserError, require, suggest

_Entry = str | dict[str, Any]
Sources = _Entry | list[_Entry]

_KEYS: dict[str, tuple[Any, str]] = {
    "path": (str, "a file, a folder or hf://datasets/OWNER/NAME"),
    "weight": (int | float, "a number above 0"),
    "max_samples": (int, "a whole number above 0"),
    "columns": (dict, 'a mapping such as {"input": "text"}'),
    "instruction": (str, "text, in quotes"),
}
_HUB = "hf://datasets/"
_DEMO = "demo://"
_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|xlsx)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_HIDDEN = (".", "~$")  # Excel keeps a ~$ file beside each workbook that is open
_SPLIT_WORDS = {"train": "train", "val": "val|valid|validation|dev", "test": "test"}


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or another split. All but `files` are its keys."""

    path: str
    weight: float | None = None
    max_samples: int | None = None
    columns: dict[str, str] | None = None
    instruction: str | None = None
    files: tuple[Path, ...] = ()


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
        parsed.append(Source(**defaults | keys))
    return parsed


def common_instruction(sources: list[Source]) -> str | None:
    """The one that all records get. If the sources differ, a prompt must bring its own."""
    instructions = {source.instruction for source in sources}
    return instructions.pop() if len(instructions) == 1 else None


def with_files(sources: list[Source], split: str) -> list[Source]:
    require(sources, f"data.{split} is empty. Give it a file.")
    return [replace(source, files=tuple(find_files(source.path, split))) for source in sources]


def _entries(sources: Sources) -> list[_Entry]:
    return sources if isinstance(sources, list) else [sources]


def find_files(source: str, split: str) -> list[Path]:
    if source.startswith(_HUB):
        return _hub_files(source, split)
    path = Path(source).expanduser()
    if source.startswith(_DEMO):
        path = Path(__file__).parents[1] / "demo" / f"{source.removeprefix(_DEMO)}.jsonl"
    if path.is_dir():
        files = _data_files(path, path.rglob("*"), source)
        _warn_of_other_splits(path, files, split)
        return files
    if not path.exists():
        nearby = suggest(str(path), map(str, path.parent.glob("*")))
        raise UserError(
            f"data.{split}: {source} does not exist.{nearby}\n"
            f"  Use your own records:      --data.{split} FILE\n"
            "  Build the reference data:  lit_sft prepare\n"
            "  Or try the demo:           lit_sft fit --config demo   (or scripts/demo.sh)"
        )
    require(path.is_file(), f"data.{split}: {source} is a pipe or a device. Save it to a file.")
    return [path]


def _warn_of_other_splits(folder: Path, files: list[Path], split: str) -> None:
    own = _SPLIT_WORDS.get(split, "test")
    others = "|".join(words for words in _SPLIT_WORDS.values() if words != own)
    names = [str(file.relative_to(folder)) for file in files]
    if strays := [name for name in names if _has_word(name.lower(), others)]:
        warn_once(
            f"data.{split} is the folder {folder}, so it includes {', '.join(strays[:5])}, which "
            f"looks like another split. To keep that out, name the files in data.{split}."
        )


def _has_word(name: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name))


def _data_files(root: Path, found: Iterable[Path], source: str) -> list[Path]:
    """Beside files of records, a .txt file is more likely a note or a licence than raw text."""
    visible = sorted(
        path
        for path in found
        if path.name not in _NOT_DATA
        and not any(part.startswith(_HIDDEN) for part in path.relative_to(root).parts)
        and path.is_file()
    )
    records = [path for path in visible if _DATA_FILE.search(path.name)]
    texts = [path for path in visible if TXT_FILE.search(path.name)]
    require(
        records or texts,
        f"{source} holds no .json, .jsonl, .csv, .tsv, .xlsx, .parquet or .txt file. Name a file.",
    )
    if records and texts:
        warn_once(
            f"{source} holds files of records, so its {len(texts):,} .txt file(s), such as "
            f"{texts[0].name}, are left out. To learn those too, give them a folder of their own."
        )
    return records or texts


def _hub_files(source: str, split: str) -> list[Path]:
    """`hf://datasets/owner/name` means the files named after the split; a glob may follow."""
    parts = source.removeprefix(_HUB).strip("/").split("/", 2)
    words = _SPLIT_WORDS.get(split, "test")
    patterns = [f"*{word}*" for word in words.split("|")]
    if len(parts) > 2:
        patterns = [parts[2], f"{parts[2]}/*"]
    repository = "/".join(parts[:2])
    with hub.connection(repository, "dataset"):
        root = Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    # The snapshot folder also holds whatever earlier calls fetched.
    if len(parts) > 2:
        found = [*root.glob(parts[2]), *root.glob(f"{parts[2]}/**/*")]
    else:
        found = [p for p in root.rglob("*") if _has_word(str(p.relative_to(root)), words)]
    return _data_files(root, found, f"{source} (its {split} split)")
