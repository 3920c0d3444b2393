"""Terminal output. Users' text is never read as markup or as control codes."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from rich import box
from rich.console import Console
from rich.table import Table

log = logging.getLogger("lit_sft")
out = Console(markup=False, emoji=False, highlight=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with the characters that steer a terminal written as escapes."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is. No text can end an indented block, as it can a fence."""
    return "\n".join(f"    {line}" for line in printable(text).splitlines())


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], dense: bool = False
) -> None:
    """A `dense` table has no rules between its columns, so that more fit in a line."""
    table = Table(title=printable(title), title_justify="left", show_header=bool(header))
    if dense:
        table.box, table.padding, table.show_edge = box.SIMPLE_HEAD, (0, 1, 0, 0), False
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    out.print(table)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


class _ToStderr(logging.Handler):
    """Looks stderr up each time: a progress bar replaces it, to keep lines clear of itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


@cache
def warn_once(message: str) -> None:
    """For checks that run more than once."""
    log.warning(message)


@contextmanager
def kept_warnings() -> Iterator[list[str]]:
    """Also collects what is warned of meanwhile, for a report that is read later."""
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
    """Let one process of each machine speak."""
    log.addHandler(_ToStderr())
    log.setLevel(logging.INFO if local_rank() == 0 else logging.ERROR)
    log.propagate = False


def set_up_logging() -> None:
    """For the command line: show our log, and silence the libraries unless debugging."""
    for stream in (sys.stdout, sys.stderr):  # whatever the locale, Chinese must not end a run
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding=None if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    show_log()
    if os.environ.get("LIT_SFT_DEBUG"):
        return
    warnings.simplefilter("ignore")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if local_rank() or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Filters, because these libraries set their own levels when they are imported.
    for name in (
        "DeepSpeed",
        "bitsandbytes.backends.cpu.ops",
        "kernels._internals.hf_hub",
        "lightning.fabric.utilities.distributed",
        "lightning.fabric.utilities.seed",
        "lightning.pytorch.accelerators.cuda",
        "lightning.pytorch.utilities.rank_zero",
    ):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
