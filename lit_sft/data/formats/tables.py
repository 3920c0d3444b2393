"""Reading CSV and TSV tables. The header is the first line that names known columns."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from lit_sft.data.formats.jsonstream import MAX_RECORD, TOO_LARGE, BadRow
from lit_sft.errors import UserError, require

Rows = Iterator[tuple[str, Any]]  # a location in the file, and the row or a BadRow
IsHeader = Callable[[Sequence[str]], bool]

HEADER_WITHIN = 10  # lines; a title may come before the header
_SEPARATORS = "\t,;|"
_COLUMN_NAME = re.compile(r'"?\w[\w -]{0,19}"?')


class UnknownColumns(UserError):
    """No header was recognised. A caller with an option for the columns adds that advice."""


def check_column_names(header: list[str], where: str) -> list[str]:
    """Refuse duplicate names, and return the names that are not empty."""
    names = [name.lower() for name in header if name]
    require(len(set(names)) == len(names), f"{where} has two columns of the same name. Rename one.")
    return names


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_RECORD):
        if len(line) == MAX_RECORD:
            raise csv.Error(TOO_LARGE)
        yield line


def _find_header(text: TextIO, path: Path, is_header: IsHeader) -> tuple[int, str, bool, list[str]]:
    """The header's line number, its separator, whether a space follows each, and its names.

    Spreadsheet programs may write a title or `sep=;` above the header.
    """
    seen = []
    for number in range(1, HEADER_WITHIN + 1):
        seen.append(text.readline(1 << 16).lstrip("\ufeff").rstrip("\n"))
        splits = {
            separator: next(csv.reader(seen[-1:], delimiter=separator, skipinitialspace=True))
            for separator in _SEPARATORS
        }
        separator = max(splits, key=lambda separator: len(splits[separator]))
        if is_header(splits[separator]):
            is_spaced = seen[-1].count(f"{separator} ") == seen[-1].count(separator) > 0
            return number, separator, is_spaced, [name.strip() for name in splits[separator]]
    raise UnknownColumns(
        f"{path} is neither JSON nor a table with known columns: it starts with {seen[0][:80]!r}. "
        "Check that it is the right file."
    )


def has_header(text: TextIO, path: Path, is_header: IsHeader) -> bool:
    """Whether there is a header of several columns. A single word could match in prose too."""
    try:
        _find_header(text, path, lambda names: len(names) > 1 and is_header(names))
    except (UnknownColumns, csv.Error):
        return False
    finally:
        text.seek(0)
    return True


def could_be_header(names: Sequence[str]) -> bool:
    """Whether these could be the names of columns, known or not."""
    filled = [name.strip() for name in names if name.strip()]
    return len(filled) > 1 and all(_COLUMN_NAME.fullmatch(name) for name in filled)


def looks_like_table(start: str) -> bool:
    """Whether a text's first lines could be a header and its rows, whatever the names are."""
    first, *others = start.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    rows = [line for line in others[:-1] if line.strip()]  # the last may be cut short
    for separator in _SEPARATORS:
        names = first.split(separator)
        is_header = len(names) > 1 and all(_COLUMN_NAME.fullmatch(name) for name in names)
        if is_header and all(separator in row for row in rows[:1]):
            return True
    tabs = first.strip().count("\t")
    return bool(tabs and rows) and all(row.strip().count("\t") == tabs for row in rows)


def read_table(text: TextIO, path: Path, is_header: IsHeader) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    skipped, separator, is_spaced, header = _find_header(text, path, is_header)
    names = check_column_names(header, str(path))
    start = text.tell()
    # Many TSV files use no quoting at all. There, a quote at the start of a cell is just text.
    quoted = separator != "\t" or _uses_csv_quoting(text, len(header))
    text.seek(start)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        _lines(text), delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    while True:
        where = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield where, BadRow(f"not valid CSV ({error}). Check the quotes there", fatal=True)
            return
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) < len(names) or any(cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(names)}"
            yield where, BadRow(f"{problem}. Quote cells that hold {separator!r} or a line break")
        else:
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _uses_csv_quoting(text: TextIO, width: int) -> bool:
    """Whether a TSV file makes sense when its quotes are read as CSV quoting."""
    try:
        for cells in csv.reader(_lines(text), delimiter="\t", strict=True):
            # A stray quote swallows the rows up to the next one.
            if any("\n" in cell and cell.count("\t") >= width - 1 for cell in cells):
                return False
    except csv.Error:
        return False
    return True
