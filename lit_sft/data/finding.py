"""The files of a source: one file, a folder's, a hub data set's or the demo's."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from huggingface_hub import snapshot_download

from lit_sft.console import warn_once
from lit_sft.data import hub
from lit_sft.data.documents import TXT_FILE
from lit_sft.data.sources import Source
from lit_sft.errors import UserError, require, suggest

_HUB = "hf://datasets/"
_DEMO = "demo://"
_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|xlsx)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_HIDDEN = (".", "~$")  # Excel keeps a ~$ file beside each workbook that is open
_SPLIT_WORDS = {"train": "train", "val": "val|valid|validation|dev", "test": "test"}


def with_files(sources: list[Source], split: str) -> list[Source]:
    require(sources, f"data.{split} is empty. Give it a file.")
    return [replace(source, files=tuple(find_files(source.path, split))) for source in sources]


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
