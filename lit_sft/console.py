"""Terminal output and logging. Users' text is never interpreted as markup or control codes."""

import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

log = logging.getLogger("lit_sft")


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string that is printed passes through here, also a table's title and cells."""
        return super().render_str(printable(text), **options)


out = _Console(markup=False, emoji=False, highlight=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

# The top-level loggers whose warnings go through `_show_library_warning`.
_LIBRARIES = {
    "accelerate",
    "bitsandbytes",
    "datasets",
    "DeepSpeed",
    "huggingface_hub",
    "kernels",
    "lightning",
    "peft",
    "torch",
    "transformers",
}
# Deprecations concern only lit_sft's developers. PossibleUserWarning is Lightning's class for
# guesses about data loaders and logging, which are wrong when one batch is an entire step.
_NOISY_CATEGORIES = {
    "DeprecationWarning",
    "FutureWarning",
    "PendingDeprecationWarning",
    "PossibleUserWarning",
    "SyntaxWarning",  # in a library's source, such as jieba's under Python 3.12
}
# Substrings of warnings that appear in a healthy run and need no action from the user.
_NOISY_MESSAGES = (
    # torch
    "returned a view tensor",  # under FSDP; nothing changes that tensor in place
    "barrier(): using the device under current context",  # which Lightning has set
    "TensorFloat32 tensor cores",  # fp32 is meant to be exact
    "Not enough SMs to use max_autotune_gemm",
    "Online softmax is disabled",  # in the start-up check, whose logits have few rows
    # Lightning, if a run is resumed without its time limit, or from an earlier release
    "callbacks used to create the checkpoint need to be provided",
    # DeepSpeed
    "Setting accelerator to CPU",
    "You are using ZeRO with an untested optimizer",
    "FP16 params for CPUAdam may not work on AMD CPUs",  # its parameters are fp32
    # bitsandbytes, which looks for a CPU kernel that lit_sft does not use
    "Failed to load CPU gemm_4bit_forward",
    "Skipping publisher trust check",
    "pkg_resources is deprecated",  # which jieba imports
    # The hub, at every download without a token. A wait for its rate limit is shown.
    "You are sending unauthenticated requests",
)


def printable(text: str) -> str:
    """Escape the characters in `text` that could control a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(value: object) -> str:
    """JSON that shows Chinese as it is, and escapes all that could control a terminal."""
    text = json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_code(text: str) -> str:
    """Quote `text` in Markdown as an indented block. Unlike a fence, no text can end it early."""
    return "\n".join(f"    {line}" for line in printable(text).splitlines())


def print_table(
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    dense: bool = False,
    wraps: bool = True,
) -> None:
    """A `dense` table has no lines between its columns, so that more columns fit. Without `wraps`,
    each row is one line however long it is, so that its paths can be copied and searched for."""
    table = Table(title=title, title_justify="left", show_header=bool(header))
    if dense:
        table.box, table.padding, table.show_edge = box.SIMPLE_HEAD, (0, 1, 0, 0), False
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    if not wraps:
        table.width = out.measure(table, options=out.options.update_width(sys.maxsize)).maximum
    out.print(table, crop=wraps)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


class _ToStderr(logging.Handler):
    """Looks up sys.stderr for each record, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _escape(record: logging.LogRecord) -> bool:
    """As the logger's own filter, this also serves the handlers of a user's program."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


_HANDLER = _ToStderr()
log.addFilter(_escape)


@cache
def warn_once(message: str) -> None:
    """Log a warning only the first time, for checks that run more than once."""
    log.warning(message)


@contextmanager
def kept_warnings() -> Iterator[list[str]]:
    """Collect the warnings that are logged inside the context. They are still shown as usual."""
    kept = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            kept.append(record.getMessage())
        return True

    log.addFilter(keep)
    try:
        yield kept
    finally:
        log.removeFilter(keep)


def show_log() -> None:
    """Show our log from one process per machine, and only errors from the other processes."""
    log.addHandler(_HANDLER)
    log.setLevel(logging.INFO if local_rank() == 0 else logging.ERROR)
    log.propagate = False


@cache
def _show_library_warning(origin: str, text: str) -> None:
    """Show a warning once per machine, because every process would give the same warning."""
    if local_rank() == 0 and not any(noise in text for noise in _NOISY_MESSAGES):
        print(printable(f"{origin}: {text.strip()}"), file=sys.stderr, flush=True)


def _show_python_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    # Compare the classes by name, because Lightning is slow to import.
    if _NOISY_CATEGORIES.isdisjoint(kind.__name__ for kind in category.__mro__):
        _show_library_warning(category.__name__, str(message))


class _Logger(logging.Logger):
    """Sends the libraries' warnings through `_show_library_warning`.

    A logging filter would not work: it does not apply to a logger's children, and the libraries set
    up their own levels and handlers later, when they are imported.
    """

    def handle(self, record: logging.LogRecord) -> None:
        library = self.name.partition(".")[0]
        if library not in _LIBRARIES or record.levelno != logging.WARNING:
            super().handle(record)
        elif not self.disabled and self.filter(record):
            _show_library_warning(library, record.getMessage())


def set_up_logging() -> None:
    """For the command line: show our log, and the libraries' warnings without their noise.

    Call it before the libraries are imported.
    """
    for stream in (sys.stdout, sys.stderr):  # printing Chinese must work in every locale
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding=None if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    show_log()
    if os.environ.get("LIT_SFT_DEBUG"):
        return
    warnings.showwarning = _show_python_warning  # type: ignore[assignment]
    logging.setLoggerClass(_Logger)
    if local_rank() or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The C++ log cannot be filtered by message, and has a stack trace for each lost connection.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # These loggers report routine steps. Use filters, because importing them resets their levels.
    for name in (
        "DeepSpeed",
        "lightning.fabric.utilities.distributed",
        "lightning.fabric.utilities.seed",
        "lightning.pytorch.accelerators.cuda",
        "lightning.pytorch.utilities.rank_zero",
    ):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.WARNING)
