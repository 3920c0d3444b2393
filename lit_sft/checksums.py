"""Checksums for file formats that have none of their own."""

import hashlib
import json
from pathlib import Path
from typing import Any

_KEY = "checksum"


def digest(value: Any) -> str:
    """Hash any value that JSON can hold. The order of a dictionary's keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return content | {_KEY: digest(content)[:16]}


def verified(text: str | bytes) -> dict[str, Any] | None:
    """Parse the JSON of a `with_checksum` result, and return the content, or None if damaged."""
    try:
        stored = json.loads(text)
    except ValueError:
        return None
    if not isinstance(stored, dict):
        return None
    content = {key: value for key, value in stored.items() if key != _KEY}
    return content if with_checksum(content)[_KEY] == stored.get(_KEY) else None
