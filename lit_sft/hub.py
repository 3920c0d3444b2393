"""Talking to the hub or a mirror of it, which may refuse, be down, or never answer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from huggingface_hub import constants, list_repo_tree, repo_info
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name

from lit_sft.console import log
from lit_sft.errors import UserError, first_line
from lit_sft.files import DISK_FULL

Kind = Literal["model", "dataset"]

# Seconds to wait for an answer. The hub's own client would wait for ever.
_TIMEOUT_IF_CACHED = 5
_TIMEOUT = 30
_BULK = {"model": ("*.safetensors", "*.bin"), "dataset": ("*",)}
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Server:
    why_unreachable: str | None = None
    lists_files: bool = True  # some mirrors serve a repository's files, but no list of them


@contextmanager
def offline() -> Iterator[None]:
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@contextmanager
def connection(repository: str, kind: Kind, revision: str | None = None) -> Iterator[Server]:
    """Downloads inside it read the cache if the hub is silent, and end in advice if they fail."""
    server = _probe(repository, kind, revision)
    try:
        with offline() if server.why_unreachable else nullcontext():
            yield server
    except Exception as error:  # the hub client raises its HTTP library's own classes too
        raise UserError(
            f"Could not fetch {repository} from {constants.ENDPOINT}: "
            f"{server.why_unreachable or first_line(error)}\n{_advice(error, kind, revision)}"
        ) from error


def is_refusal(error: Exception) -> bool:
    """Whether the server said that there is no such thing. A broken line says nothing."""
    return _status(error) in (403, 404)


@cache
def _probe(repository: str, kind: Kind, revision: str | None) -> Server:
    if constants.HF_HUB_OFFLINE:
        return Server("HF_HUB_OFFLINE is set, and the cache does not have it")
    folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repository, repo_type=kind)
    cached = any(any(folder.glob(f"snapshots/*/{pattern}")) for pattern in _BULK[kind])
    timeout = _TIMEOUT_IF_CACHED if cached else _TIMEOUT
    try:
        commit = repo_info(repository, repo_type=kind, revision=revision, timeout=timeout).sha
        # A mirror may describe a repository, and yet have no list of its commit's files.
        next(
            iter(list_repo_tree(repository, repo_type=kind, revision=commit, recursive=True)), None
        )
    except RevisionNotFoundError:
        return Server()  # the download will say so
    except HfHubHTTPError as error:
        return Server(lists_files=not is_refusal(error))
    except Exception as error:
        if folder.exists():
            log.warning(f"{constants.ENDPOINT} does not answer. Using the cached {repository}.")
        return Server(f"it does not answer ({first_line(error)})")
    return Server()


def _advice(error: Exception, kind: Kind, revision: str | None) -> str:
    causes = (error, error.__cause__)
    if isinstance(error, OSError) and (error.filename or error.errno in DISK_FULL):
        return "Set the variable HF_HOME to a folder that you may write to, with free space."
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"It is gated. Accept its terms on its page, then {_LOG_IN}."
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        setting = "model.revision" if kind == "model" else "what follows the @"
        return f"It has no revision {revision}. Set {setting} to a branch, a tag or a commit."
    if _status(error) == 401:  # the hub answers so for a wrong name too
        return f"Check the name. If it is private or gated, {_LOG_IN}."
    return "Check the name, set HF_ENDPOINT to a mirror, or give the path of a local copy."


def _status(error: Exception) -> int | None:
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)
