"""What a config calls data (a file, a folder, a hub data set or a list of these) as files."""

import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download

from lit_sft.data import hub
from lit_sft.errors import UserError, require, suggest

Sources = str | list[str]

_HUB = "hf://datasets/"
_DEMO = "demo://"
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SPLIT_WORDS = {"train": "train", "val": "val|valid|validation|dev", "test": "test"}


def as_list(sources: Sources) -> list[str]:
    return [sources] if isinstance(sources, str) else sources


def absolute(source: str) -> str:
    """The same source, as seen from any working folder."""
    return source if "://" in source else str(Path(source).expanduser().absolute())


def find_files(sources: Sources, split: str) -> list[Path]:
    require(sources, f"data.{split} is empty. Give it a file.")
    return [file for source in as_list(sources) for file in _files(source, split)]


def _files(source: str, split: str) -> list[Path]:
    if source.startswith(_HUB):
        return _hub_files(source, split)
    path = Path(source).expanduser()
    if source.startswith(_DEMO):
        path = Path(__file__).parents[1] / "demo" / f"{source.removeprefix(_DEMO)}.jsonl"
    if path.is_dir():
        return _data_files(path, path.rglob("*"), source)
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


def _data_files(root: Path, paths: Iterable[Path], source: str) -> list[Path]:
    files = sorted(
        path
        for path in paths
        if _DATA_FILE.search(path.name)
        and path.name not in _NOT_DATA
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
        and path.is_file()
    )
    require(files, f"{source} holds no .json, .jsonl, .csv, .tsv or .parquet file. Name a file.")
    return files


def _hub_files(source: str, split: str) -> list[Path]:
    """`hf://datasets/owner/name` means the files named after the split; a glob may follow."""
    parts = source.removeprefix(_HUB).strip("/").split("/", 2)
    words = _SPLIT_WORDS.get(split, "test").split("|")
    patterns = [parts[2], f"{parts[2]}/*"] if len(parts) > 2 else [f"*{word}*" for word in words]
    repository = "/".join(parts[:2])
    with hub.connection(repository, "dataset"):
        root = Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    # The snapshot folder also holds whatever earlier calls fetched.
    names_the_split = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])")
    if len(parts) > 2:
        paths = [*root.glob(parts[2]), *root.glob(f"{parts[2]}/**/*")]
    else:
        paths = [p for p in root.rglob("*") if names_the_split.search(str(p.relative_to(root)))]
    return _data_files(root, paths, f"{source} (its {split} split)")
