"""Which files of a folder hold data, and which split each file belongs to, judged by name."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from lit_sft.errors import UserError, require

TXT_FILE = re.compile(r"\.txt(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
# This includes spreadsheet formats that cannot be read, so that they are refused and not ignored.
_RECORD_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|xls[xm]?|ods)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r"dataset_(infos?|dict)\.json"
    r"|(readme|licen[cs]e|copying|notice|changelog|citation|requirements|md5sums|sha256sums)\.txt",
    re.IGNORECASE,
)
# Excel keeps a ~$ file beside each workbook that is open.
_HIDDEN = (".", "~$", "__MACOSX")

UNNAMED = "unnamed"  # the split of a file whose name mentions no split
AMBIGUOUS = "mixed"  # the split of a file whose name mentions several, such as train_val.jsonl
_WORDS = {
    "train": "train|training|训练",
    "validation": "val|valid|validation|dev|验证",
    "test": "test|testing|holdout|heldout|测试",
    "eval": "eval|evaluation",
}
_PATTERNS = {
    split: re.compile(rf"(?<![a-z])({words})(set|data)?(?![a-z])", re.IGNORECASE)
    for split, words in _WORDS.items()
}


def is_data_file(name: str) -> bool:
    return bool(_RECORD_FILE.search(name) or TXT_FILE.search(name))


def data_files(names: Iterable[str], folder: str) -> list[str]:
    """The names of the files that hold data, sorted. Names are relative to `folder`."""
    visible = [
        path
        for path in sorted(map(PurePath, names))
        if not _NOT_DATA.fullmatch(path.name)
        and not any(part.startswith(_HIDDEN) for part in path.parts)
    ]
    records = [str(path) for path in visible if _RECORD_FILE.search(path.name)]
    texts = [str(path) for path in visible if TXT_FILE.search(path.name)]
    require(
        records or texts,
        f"{folder} holds no .json, .jsonl, .csv, .tsv, .xlsx, .parquet or .txt file. Name a file.",
    )
    if records and texts:
        raise UserError(
            f"{folder} holds both records ({records[0]}) and .txt files ({texts[0]}), which could "
            "be notes or text to learn. Move the .txt files out, or name the files to read. To "
            "learn the .txt files too, list their new folder as a second source."
        )
    return records or texts


def by_split(names: list[str]) -> dict[str, list[str]]:
    """Group files under `train`, `validation`, `test`, UNNAMED and AMBIGUOUS, if there are any."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(split_of(name), []).append(name)
    # `eval` means the test set, unless there is also a `test`: then it means validation.
    if evaluation := groups.pop("eval", None):
        groups.setdefault("validation" if "test" in groups else "test", []).extend(evaluation)
    return groups


def split_of(name: str) -> str:
    """The first path component that mentions one split decides: train/test-cases.json is train."""
    split = UNNAMED
    for part in PurePath(name).parts:
        found = [candidate for candidate, pattern in _PATTERNS.items() if pattern.search(part)]
        if len(found) > 1 and "eval" in found and "train" not in found:
            found.remove("eval")
        if len(found) == 1:
            return found[0]
        if found:
            split = AMBIGUOUS
    return split
