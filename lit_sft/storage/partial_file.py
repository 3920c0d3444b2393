"""A file of unfinished results, from which a stopped job resumes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lit_sft import checksums, files
from lit_sft.console import log
from lit_sft.storage.predictions import json_line

Entry = dict[str, Any]  # one line of the file


class PartialFile:
    """Results are appended to this file as they finish, so that a stopped job can resume.

    Each line has a checksum and the job's `key`, which is a digest of everything that the results
    depend on. A line with another key is from a different job, and is dropped.
    """

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key

    def start(self, keep: bool) -> list[Entry]:
        """Empty the file, or with `keep`, keep and return an earlier job's intact entries."""
        entries = self._intact_entries() if keep and self.path.exists() else []
        files.write(self.path, self._lines(entries))
        return entries

    def _intact_entries(self) -> list[Entry]:
        with self.path.open("rb") as file:
            read = list(map(checksums.verified, file))
        if lost := read.count(None):
            log.warning(f"{self.path}: {lost:,} damaged line(s) will be computed again.")
        return [entry for entry in read if entry and entry.get("subject") == self.key]

    def add(self, entries: Iterable[Entry]) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(self._lines(entries))
        except OSError as error:
            raise files.CannotWrite(self.path, error) from error

    def _lines(self, entries: Iterable[Entry]) -> bytes:
        keyed = (entry | {"subject": self.key} for entry in entries)
        return b"".join(json_line(checksums.with_checksum(entry)) for entry in keyed)
