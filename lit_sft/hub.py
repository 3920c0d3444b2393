"""Requests to the Hugging Face hub or a mirror, which may refuse, be down, or never answer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import constants, list_repo_tree, repo_info
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name

from lit_sft.console import log
from lit_sft.errors import UserError, first_line
from lit_sft.files import is_disk_error

Kind = Literal["model", "dataset"]

# Seconds to wait for an answer. The hub's own client would wait forever.
_TIMEOUT_IF_CACHED = 5
_TIMEOUT = 30
# Seconds for which a probe's result is reused, so that a job waits for a silent server only once.
_PROBE_LIFETIME = 300
# A repository counts as cached if the cache has one of these files.
_MAIN_FILES = {"model": ("*.safetensors", "*.bin"), "dataset": ("*",)}
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Server:
    why_unreachable: str | None = None
    lists_files: bool = True  # some mirrors serve a repository's files, but cannot list them


# The result of each repository's probe, and the time at which that result expires.
_probed: dict[tuple[str, Kind, str | None], tuple[Server, float]] = {}


@contextmanager
def offline() -> Iterator[None]:
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def connection(repository: str, kind: Kind, revision: str | None = None) -> Iterator[Server]:
    """Wrap downloads in this. They use the cache if the hub does not answer, and a failure becomes
    a UserError that suggests a fix."""
    key = repository, kind, revision
    if key not in _probed or time.monotonic() > _probed[key][1]:
        _probed[key] = _probe(*key), time.monotonic() + _PROBE_LIFETIME
    server = _probed[key][0]
    try:
        with offline() if server.why_unreachable else nullcontext():
            yield server
    except Exception as error:  # the hub's client also raises its HTTP library's errors
        del _probed[key]  # the user may now fix the network or log in, and try again
        raise UserError(
            f"Could not fetch {repository} from {constants.ENDPOINT}: "
            f"{server.why_unreachable or first_line(error)}\n{_advice(error, kind, revision)}"
        ) from error


def is_refusal(error: Exception) -> bool:
    """Whether the server answered 403 or 404, as opposed to a failure of the connection."""
    return _status(error) in (403, 404)


def _probe(repository: str, kind: Kind, revision: str | None) -> Server:
    """Ask the server, with a timeout, whether it can serve the repository."""
    if constants.HF_HUB_OFFLINE:
        return Server("HF_HUB_OFFLINE is set, and the cache does not have it")
    folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repository, repo_type=kind)
    cached = any(any(folder.glob(f"snapshots/*/{pattern}")) for pattern in _MAIN_FILES[kind])
    timeout = _TIMEOUT_IF_CACHED if cached else _TIMEOUT
    try:
        commit = repo_info(repository, repo_type=kind, revision=revision, timeout=timeout).sha
        # A mirror may know a repository, and still be unable to list its files.
        tree = list_repo_tree(repository, repo_type=kind, revision=commit, recursive=True)
        next(iter(tree), None)
    except RevisionNotFoundError:
        return Server()  # the download reports this error
    except HfHubHTTPError as error:
        return Server(lists_files=not is_refusal(error))
    except Exception as error:
        if folder.exists():
            log.warning(f"{constants.ENDPOINT} does not answer. Using the cached {repository}.")
        return Server(f"it does not answer ({first_line(error)})")
    return Server()


def _advice(error: Exception, kind: Kind, revision: str | None) -> str:
    causes = (error, error.__cause__)
    if is_disk_error(error):
        return "Set the variable HF_HOME to a folder that you may write to, with free space."
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"It is gated. Accept its terms on its page, then {_LOG_IN}."
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        setting = "model.revision" if kind == "model" else "what follows the @"
        return f"It has no revision {revision}. Set {setting} to a branch, a tag or a commit."
    if _status(error) == 401:  # the hub also answers 401 for a wrong name
        return f"Check the name. If it is private or gated, {_LOG_IN}."
    return "Check the name, set HF_ENDPOINT to a mirror, or give the path of a local copy."


def _status(error: Exception) -> int | None:
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)
