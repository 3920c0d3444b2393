"""A LLaMA-Factory run's options, and which of them are not translated yet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_sft.errors import UserError, require


class Unfilled(str):
    """A value that contains a shell variable whose value the script does not determine."""


def flag(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def names(value: Any) -> list[str]:
    items = value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items]


class Options:
    """A run's options. `take` removes each one that is translated, so the rest can be reported."""

    def __init__(self, values: dict[str, Any], folder: Path) -> None:
        self.given = values
        self.left = {key: value for key, value in values.items() if value is not None}
        self.folder = folder  # the folder of the file that gives the options
        self.notes: list[str] = []  # warnings to show to the user

    def take(
        self, name: str, kind: Callable[[Any], Any] = str, default: Any = None, formerly: str = ""
    ) -> Any:
        """`kind` converts the value. `formerly` is the option's name in older releases."""
        if formerly:
            default = self.take(formerly, kind, default)
        if name not in self.left:
            return default
        value = self.left.pop(name)
        require(
            not isinstance(value, Unfilled),
            f"{name} is {value}, but the script gives that shell variable no single value. Write "
            "the value out.",
        )
        try:
            return kind(value)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{name} is {value!r}, which is not a valid value. Correct it."
            ) from error

    def find(self, name: str) -> Path:
        """Resolve a path against LLaMA-Factory's checkout: the working folder or the file's."""
        beside = self.folder / name
        return beside if beside.exists() and not Path(name).exists() else Path(name)
