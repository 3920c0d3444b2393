"""Writing files atomically, so that a crash or a full disk never leaves a partial file."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from lit_sft.errors import UserError, require

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _DISK_FULL


def is_disk_error(error: BaseException) -> bool:
    """Whether the error is about a local file. A failed connection is an OSError too."""
    return isinstance(error, OSError) and (bool(error.filename) or is_disk_full(error))


class CannotWrite(UserError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(path, error)  # passing both makes it picklable, for other processes
        self.path = path
        self.reason = error.strerror or str(error)
        self.disk_is_full = is_disk_full(error)

    def __str__(self) -> str:
        if self.disk_is_full:
            fix = "What was saved before is intact. Free some space"
        else:
            fix = "Choose a folder that you may write to; a run can be copied there"
        return f"Could not write {self.path}: {self.reason}. {fix}."


def output_file(flag: str, given: str) -> Path:
    """Resolve a user's output path. Refuse anything but a file, which `atomic` would replace."""
    path = Path(given).expanduser()
    require(
        path.is_file() or not path.exists(),
        f"{flag} is {given}, which is a folder, a pipe or a device. Name a file.",
    )
    return path.resolve()


@contextmanager
def atomic(path: Path, among_writers: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `path` once it is complete and on disk.

    `among_writers` is for a file that several processes may write at the same time.
    """
    scratch = path.with_name(f".{path.name}{f'.{uuid4().hex}' if among_writers else ''}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A killed job may have left a hard link here, and writing to it would change its target.
        scratch.unlink(missing_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise CannotWrite(path, error) from error


def write(path: Path, content: str | bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def link(source: Path, path: Path) -> None:
    """Hard-link `path` to `source`, or copy the file if the file system has no hard links."""
    with atomic(path) as scratch:
        try:
            scratch.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, scratch)


@contextmanager
def each_atomic(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder for a library's files, then move each to `folder` atomically."""
    scratch = folder / ".files.tmp"  # on the same disk, so that an error names the right disk
    shutil.rmtree(scratch, ignore_errors=True)  # a killed job may have left it
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in scratch.iterdir():
            link(path, folder / path.name)
    except OSError as error:
        if scratch.is_dir() and not is_disk_full(error):
            raise  # the error comes from reading another file
        raise CannotWrite(folder, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, value: Any, among_writers: bool = False) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    with atomic(path, among_writers) as scratch:
        # A path in `value` may hold bytes that are not UTF-8.
        scratch.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
