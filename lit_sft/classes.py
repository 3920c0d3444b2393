"""Finding a user's class by the name that a config gives."""

import pkgutil
import sys
from typing import TypeVar

from lit_sft.errors import UserError, first_line

T = TypeVar("T")


def import_class(class_path: str, base: type[T], what: str, fix: str) -> type[T]:
    """`what` names the class's job in a message, and `fix` is the advice if it is not found."""
    if "" not in sys.path:  # `python -m lit_sft` looks in the working folder, so `lit_sft` does
        sys.path.append("")
    try:
        found = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The {what} class {class_path} cannot be imported: {first_line(error)}.\n{fix}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        package = base.__module__.partition(".")[0]
        raise UserError(
            f"{class_path} is no subclass of {package}.{base.__name__}. Name one that is."
        )
    return found
