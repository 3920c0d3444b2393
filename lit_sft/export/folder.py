"""The folder that an export goes to. It gets a whole model, or nothing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_sft.errors import require
from lit_sft.storage import locks

_UNFINISHED = ".unfinished"
_IGNORED = (_UNFINISHED, "lost+found")  # a new disk has the second
_LAST = ("config.json", "Modelfile")


def require_empty(target: Path) -> None:
    is_empty = target.is_dir() and all(path.name in _IGNORED for path in target.iterdir())
    require(
        is_empty or not target.exists(),
        f"{target} exists and is not empty. Remove it, or choose another --out.",
    )


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give a hidden folder to fill, whose files go to `target` at the end.

    A target that exists may be a mount point, which cannot be replaced. The hidden folder is then
    inside it, on the same disk.
    """
    exists = target.exists()
    hidden = target / _UNFINISHED if exists else target.with_name(f".{target.name}{_UNFINISHED}")
    scratch = hidden / "model"
    with locks.writing(target, hidden / "export.lock", "export", "choose another --out"):
        try:
            shutil.rmtree(scratch, ignore_errors=True)  # what a killed export has left
            scratch.mkdir()
            yield scratch
            require_empty(target)
            if exists:
                _move_files(scratch, target)
            else:
                scratch.replace(target)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    """Those go last without which nothing takes a folder for a model."""
    for path in sorted(source.iterdir(), key=lambda path: path.name in _LAST):
        path.replace(target / path.name)
