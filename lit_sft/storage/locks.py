"""Locks that give a folder one writer. The OS releases a lock even if its process is killed."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from lit_sft import files
from lit_sft.errors import UserError


@contextmanager
def writing(folder: Path, lock_file: Path, job: str, alternative: str) -> Iterator[None]:
    """Lock `folder` for a job such as "fit". A second job is refused and offered `alternative`."""
    lock = FileLock(lock_file, blocking=False)
    holder = _holder_file(lock_file)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(
            f"{folder} is in use by {_describe(holder)}. Wait for it, stop it, or {alternative}."
        ) from None
    except OSError as error:
        raise files.CannotWrite(folder, error) from error
    try:
        process = f"process {os.getpid()} on {socket.gethostname()}"
        files.write(holder, f"another {job}: {process}, since {datetime.now():%Y-%m-%d %H:%M:%S}")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
        lock.release()


def is_held(lock_file: Path) -> bool:
    """Whether a job holds the lock now.

    Testing the lock takes it for a moment, which would refuse a job that starts just then. So the
    lock is tested only if its holder file exists.
    """
    if not _holder_file(lock_file).exists():
        return False
    try:
        with FileLock(lock_file, blocking=False):
            return False
    except OSError:  # it is held, or it is another user's and cannot be tried
        return True


def _holder_file(lock_file: Path) -> Path:
    """The file that names the lock's holder. filelock may empty the lock file itself."""
    return lock_file.with_suffix(".holder")


def _describe(holder: Path) -> str:
    try:
        return holder.read_text("utf-8", "replace")
    except OSError:  # the other job has only just started, or has just ended
        return "another job"
