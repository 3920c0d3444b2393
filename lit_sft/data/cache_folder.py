"""The folder of the token cache, which also holds records that were given in memory."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from lit_sft.data.sources import is_copy
from lit_sft.errors import UserError
from lit_sft.files import CannotWrite

_LIMIT_VARIABLE, _DEFAULT_LIMIT = "LIT_SFT_CACHE_GB", 20
# A file that was used this recently is never removed, so a job keeps its own splits even if they
# alone are over the limit.
_IN_USE_SECONDS = 3600
_TABLE = re.compile(r"[0-9a-f]{32}\.arrow")  # the folder may hold the user's own files too


def cache_dir() -> Path:
    return Path(os.environ.get("LIT_SFT_CACHE") or user_cache_path("lit_sft"))


@contextmanager
def writing() -> Iterator[Path]:
    """Yield the folder, and afterwards remove old files until it is within its size limit."""
    folder, limit = cache_dir(), _limit_in_bytes()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except (OSError, CannotWrite) as error:
        reason = error.reason if isinstance(error, CannotWrite) else error.strerror
        raise UserError(
            f"Could not write the token cache in {folder}: {reason}. Set the variable "
            "LIT_SFT_CACHE to a folder that you may write to, on a disk with free space."
        ) from error
    _remove_least_recent(folder, limit)


def note_use(path: Path) -> None:
    """Mark a file as just used, so that it is among the last to be removed."""
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)


def _limit_in_bytes() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UserError(f"{_LIMIT_VARIABLE} is {text}. Set it to a number, such as 50.")
    return float(text) * 1e9


def _remove_least_recent(folder: Path, limit: float) -> None:
    """This is safe while other jobs run: a memory-mapped table stays readable after removal."""
    entries = []
    for path in folder.iterdir():
        if _TABLE.fullmatch(path.name) or is_copy(path):
            with suppress(FileNotFoundError):  # another job may be removing it
                entries.append((path.stat(), path))
    size = sum(stat.st_size for stat, _ in entries)
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if size <= limit or time.time() - stat.st_mtime < _IN_USE_SECONDS:
            return
        with suppress(OSError):  # it may be another user's
            for part in (path.with_suffix(".json"), path, path.with_suffix(".lock")):
                part.unlink(missing_ok=True)
            size -= stat.st_size
