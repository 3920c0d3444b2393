"""Models and data sets on ModelScope, fetched by ModelScope's own client into its own cache."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from lit_sft import files
from lit_sft.console import log
from lit_sft.errors import UserError, first_line, require
from lit_sft.hub import Kind

PREFIX = "modelscope://"
# The client's cache does not say which files it lacks, so we save the repository's list of files.
# Otherwise a partly downloaded data set would look complete while the server is down.
_LISTING = ".lit_sft-files.json"


class Repository:
    """Constructing it fetches the list of files. If the server is down, the cache is used."""

    def __init__(self, name: str, kind: Kind, revision: str | None) -> None:
        os.environ.setdefault("MODELSCOPE_LOG_LEVEL", "ERROR")  # or the client logs each request
        try:
            from modelscope_hub import HubApi
            from modelscope_hub.errors import NetworkError, ServerError
        except ImportError as error:
            raise UserError(
                f"{name} is on ModelScope, whose client is not installed. Install it with: "
                "pip install 'lit_sft[modelscope]'"
            ) from error
        self._client, self._name, self._kind, self._revision = HubApi(), name, kind, revision
        self._why_offline: Exception | None = None
        self._checked: set[str] = set()  # the client reads an entire file to check it
        self._entries: dict[str, dict[str, Any]] = {}  # by file name, as the client takes them
        with self._explaining():
            self.folder = self._download([])
            try:
                self._list_files()
            except (NetworkError, ServerError) as error:
                if not (self.folder / _LISTING).exists():
                    raise
                log.warning(f"ModelScope does not answer. Using the cached {name}.")
                self._why_offline = error
                self._entries = json.loads((self.folder / _LISTING).read_bytes())

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def _list_files(self) -> None:
        for file in self._client.list_repo_files(self._name, self._kind, revision=self._revision):
            path = PurePosixPath(file.path)
            require(
                not path.is_absolute() and ".." not in path.parts,
                f"{self._name} lists the path {file.path!r}, which is outside the repository. Use "
                "another MODELSCOPE_ENDPOINT.",
            )
            if file.type != "tree":
                entry = {"Path": file.path, "Size": file.size, "Sha256": file.sha256}
                self._entries[file.path] = entry
        files.write_json(self.folder / _LISTING, self._entries, among_writers=True)

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Download the files that match, and return the repository's folder."""
        wanted = {name for pattern in patterns for name in self.names if fnmatchcase(name, pattern)}
        unchecked = sorted(wanted - self._checked)
        with self._explaining():
            if self._why_offline and not all((self.folder / name).is_file() for name in unchecked):
                repository.cache_clear()  # so that the next job asks the server again
                raise self._why_offline
            if unchecked and not self._why_offline:
                self._download([self._entries[name] for name in unchecked])
        self._checked |= wanted
        return self.folder

    def _download(self, entries: list[dict[str, Any]]) -> Path:
        return self._client.download_repo(
            self._name, self._kind, revision=self._revision, file_list=entries
        )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the client also raises its HTTP library's errors
            advice = (
                "Check the name and the revision. If it is private, set MODELSCOPE_API_TOKEN. Or "
                "give the path of a local copy."
            )
            if files.is_disk_error(error):
                advice = "Set MODELSCOPE_CACHE to a folder that you may write to, with free space."
            raise UserError(
                f"Could not fetch {self._name} from ModelScope: {first_line(error)}\n{advice}"
            ) from error


repository = cache(Repository)  # a job asks for one repository's files many times
