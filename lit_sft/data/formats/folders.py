"""Which files of a folder hold data, and which split each belongs to by its name."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from lit_sft.errors import UserError, require

TXT_FILE = re.compile(r"\.txt(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
# It includes spreadsheets that cannot be read, so that those are refused and not passed over.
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

UNNAMED = "unnamed"  # the files whose names mention no split
MIXED = "mixed"  # those whose names mention several, such as train_val.jsonl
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


def data_files(names: Iterable[str], folder: str) -> list[str]:
    """Those of a folder's files that hold data, in order. The names are relative to the folder."""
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
            f"{folder} holds both records ({records[0]}) and .txt files ({texts[0]}), which may be "
            "notes or text to learn. Move the .txt files out, and to learn them too, list their "
            "new folder as a second source. Or name the files to read."
        )
    return records or texts


def by_split(names: list[str]) -> dict[str, list[str]]:
    """The files under `train`, `validation`, `test`, UNNAMED and MIXED, as far as there are any."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(split_of(name), []).append(name)
    # `eval` means the test set to some authors, and the validation set to those who have both.
    if evaluation := groups.pop("eval", None):
        groups.setdefault("validation" if "test" in groups else "test", []).extend(evaluation)
    return groups


def split_of(name: str) -> str:
    """The outermost name that mentions one split decides, so train/test-cases.json trains."""
    split = UNNAMED
    for part in PurePath(name).parts:
        found = [own for own, pattern in _PATTERNS.items() if pattern.search(part)]
        if len(found) > 1 and "eval" in found and "train" not in found:
            found.remove("eval")
        if len(found) == 1:
            return found[0]
        if found:
            split = MIXED
    return split
