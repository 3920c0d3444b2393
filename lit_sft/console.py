"""Terminal output and logging. Users' text is never interpreted as markup or control codes."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
        """Escape every string that is printed, including a table's title and cells."""
        return super().render_str(printable(text), **options)


out = _Console(markup=False, emoji=False, highlight=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape the characters in `text` that could control a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(value: object) -> str:
    """JSON that leaves Chinese readable, but escapes characters that could control a terminal."""
    text = json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def shortened(text: str, limit: int) -> str:
    """Cut `text` after `limit` characters, and mark the cut with an ellipsis."""
    return text if len(text) <= limit else f"{text[:limit]}…"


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


def print_paths(paths: Mapping[str, object]) -> None:
    """Print each path after its label. The lines are not wrapped, so that a path can be copied."""
    for label, path in paths.items():
        out.print(f"{label + ':':13}{path}", soft_wrap=True)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


class _ToStderr(logging.Handler):
    """Looks up sys.stderr for each record, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _escape(record: logging.LogRecord) -> bool:
    """This filter is on the logger, so it also applies to the handlers of a user's program."""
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
