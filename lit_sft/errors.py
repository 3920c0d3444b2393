"""The errors that reach a user as one message, with no traceback."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

# The CPU's allocator, C++, the system, cuBLAS, the CUDA runtime, NCCL and Triton have no class of
# error for it. The bare words "out of memory" could be about another machine.
_OUT_OF_MEMORY = re.compile(
    "(can't|Cannot) allocate memory|bad_alloc|_ALLOC_FAILED|(CUDA|Cuda).{0,20}out of memory"
)


class UserError(Exception):
    """Something the user can fix. The message names the cause and the fix."""

    exit_code = 1


class Interrupted(UserError):
    """A signal has ended the run in good order."""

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


def one_of(choices: Collection[object], section: str, **values: object) -> None:
    """Refuse any of a config section's values that is not among `choices`."""
    listed = ", ".join(map(str, choices))
    for key, value in values.items():
        require(value in choices, f"{section}.{key} is {value}. Set it to one of {listed}.")


def is_out_of_memory(error: BaseException) -> bool:
    """On any device. Also if another error was raised from it, as torch's pipeline does."""
    # torch's class goes by its name, since this module must be quick to import.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if not isinstance(error, RuntimeError | OSError):
        return False
    cause = error.__cause__
    return bool(_OUT_OF_MEMORY.search(str(error))) or (
        cause is not None and is_out_of_memory(cause)
    )


def raise_if_out_of_memory(error: Exception) -> None:
    """Call this before blaming a file. torch and the system report a lack of memory with the same
    classes of error as they do damage."""
    if is_out_of_memory(error):
        raise MemoryError(first_line(error)) from error


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of our messages."""
    return str(error).strip().partition("\n")[0] or repr(error)


def first_of(faults: Sequence[str]) -> str:
    """The first, and how many there are."""
    if len(faults) > 1:
        return f"{faults[0]} ({len(faults)} such faults)"
    return faults[0] if faults else ""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
