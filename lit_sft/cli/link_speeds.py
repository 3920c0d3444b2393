"""How fast this machine's devices exchange data. `doctor` measures that, and `plan` reads it."""

from pathlib import Path

from lit_sft import files
from lit_sft.data.cache_folder import cache_dir
from lit_sft.parsing import read_json

Speeds = dict[str, float]  # in GB a second, by the name of `plan`'s option


def saved(accelerator: str) -> Speeds:
    path = _file(accelerator)
    return read_json(path, "Delete it, and run `lit_sft doctor` again") if path.exists() else {}


def save(accelerator: str, speeds: Speeds) -> None:
    """Update the saved speeds. Measuring on one node keeps an earlier speed between nodes."""
    files.write_json(_file(accelerator), saved(accelerator) | speeds, among_writers=True)


def _file(accelerator: str) -> Path:
    return cache_dir() / f"link-speeds-{accelerator}.json"
