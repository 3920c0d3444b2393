"""The options of a run, each of which is taken once. Those that are left do not carry over."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_sft.errors import UserError, require


class Unfilled(str):
    """A value with a shell variable in it, which the script does not settle."""


def flag(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def names(value: Any) -> list[str]:
    items = value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items]


class Options:
    def __init__(self, values: dict[str, Any], folder: Path) -> None:
        self.left = {key: value for key, value in values.items() if value is not None}
        self.folder = folder  # of the file that gives them
        self.notes: list[str] = []  # for the user

    def take(self, name: str, kind: Callable[[Any], Any] = str, default: Any = None) -> Any:
        if name not in self.left:
            return default
        value = self.left.pop(name)
        require(
            not isinstance(value, Unfilled),
            f"{name} is {value}, and the script gives that shell variable no one value. Write it.",
        )
        try:
            return kind(value)
        except (ValueError, TypeError) as error:
            raise UserError(f"{name} is {value!r}, which makes no sense. Correct it.") from error

    def find(self, name: str) -> Path:
        """Their paths start at their checkout, which is the working folder or the file's."""
        beside = self.folder / name
        return beside if beside.exists() and not Path(name).exists() else Path(name)
