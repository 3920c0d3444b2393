"""The errors that reach a user as one message, with no traceback."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

# The CPU allocator, C++, the OS, cuBLAS, the CUDA runtime, NCCL and Triton have no exception class
# for running out of memory. "out of memory" alone is too broad: it may refer to another machine.
_OUT_OF_MEMORY = re.compile(
    "(can't|Cannot) allocate memory|bad_alloc|_ALLOC_FAILED|(CUDA|Cuda).{0,20}out of memory"
)


class UserError(Exception):
    """Something the user can fix. The message names the cause and the fix."""

    exit_code = 1


class Interrupted(UserError):
    """A signal has stopped the run cleanly."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def at_least(minimum: float, section: str, **values: float | None) -> None:
    """Refuse any of a config section's values that is set and below `minimum`."""
    for key, value in values.items():
        require(
            value is None or value >= minimum,
            f"{section}.{key} is {value}. Set it to {minimum} or more.",
        )


def positive(section: str, **values: float) -> None:
    """Refuse any of a config section's values that is not above 0."""
    for key, value in values.items():
        require(value > 0, f"{section}.{key} is {value}. Set it above 0.")


def one_of(choices: Collection[object], section: str, **values: object) -> None:
    """Refuse any of a config section's values that is not among `choices`."""
    listed = ", ".join(map(str, choices))
    for key, value in values.items():
        require(value in choices, f"{section}.{key} is {value}. Set it to one of {listed}.")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether any device ran out of memory, even if torch's pipeline has wrapped the error."""
    # Compare torch's class by name, because this module must be quick to import.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if not isinstance(error, RuntimeError | OSError):
        return False
    if _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def raise_if_out_of_memory(error: Exception) -> None:
    """Call this before blaming a file: torch and the OS raise the same classes for both causes."""
    if is_out_of_memory(error):
        raise MemoryError(first_line(error)) from error


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of our messages."""
    return str(error).strip().partition("\n")[0] or repr(error)


def first_of(problems: Sequence[str]) -> str:
    """Return the first problem, with the number of problems if there are several."""
    if len(problems) > 1:
        return f"{problems[0]} ({len(problems)} such problems)"
    return problems[0] if problems else ""


def list_some(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` names and count the others, as in "a, b and 7 more"."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or an empty string."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
