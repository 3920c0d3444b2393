"""One writer for a folder. The system frees a lock when its process ends, even by a kill."""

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
def writing(folder: Path, lock_file: Path, job: str, other_way: str) -> Iterator[None]:
    """Hold `folder` for a job such as "fit". A second job is refused, and told the `other_way`."""
    lock = FileLock(lock_file, blocking=False)
    holder = lock_file.with_suffix(".holder")  # apart, since filelock may empty its own file
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(
            f"{folder} is in use by {_describe(holder)}. Wait for it, stop it, or {other_way}."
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


def _describe(holder: Path) -> str:
    try:
        return holder.read_text("utf-8", "replace")
    except OSError:  # it has only just begun, or ended
        return "another job"
