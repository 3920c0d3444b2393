"""The file that gets predictions as they come, from which a stopped job goes on."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lit_sft import checksums, files
from lit_sft.console import log
from lit_sft.data import jsonstream

Entry = dict[str, Any]  # has at least "index", the record's place in its split


class PartialFile:
    """Each line has a checksum, and the key of the subject that it belongs to."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key
        self._offsets: dict[int, int] = {}  # of each record's latest line

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def start(self, keep: bool) -> None:
        """With `keep`, the whole lines of an earlier job stay."""
        with files.atomic(self.path) as scratch:
            scratch.write_bytes(b"")
            if keep and self.path.exists():
                self._append(scratch, self._whole_entries())

    def _whole_entries(self) -> Iterator[Entry]:
        lost = 0
        with self.path.open("rb") as file:
            for entry in map(checksums.verified, file):
                if entry and entry.get("subject") == self.key:
                    yield entry
                else:
                    lost += 1
        if lost:
            log.warning(f"{self.path}: {lost:,} damaged line(s) will be generated again.")

    def add(self, entries: Iterable[Entry]) -> None:
        try:
            self._append(self.path, entries)
        except OSError as error:
            raise files.CannotWrite(self.path, error) from error

    def _append(self, path: Path, entries: Iterable[Entry]) -> None:
        with path.open("ab") as file:
            for entry in entries:
                self._offsets[entry["index"]] = file.tell()
                file.write(json_line(checksums.with_checksum(entry | {"subject": self.key})))

    def entries(self) -> Iterator[Entry]:
        """In the order of the input."""
        with self.path.open("rb") as file:
            for index in sorted(self._offsets):
                file.seek(self._offsets[index])
                yield jsonstream.loads_own(file.readline().decode())


def json_line(value: dict[str, Any]) -> bytes:
    text = jsonstream.dumps(value)
    # Some readers end a line at these three, which JSON itself leaves unescaped.
    text = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")
