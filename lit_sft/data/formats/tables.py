"""Tables: CSV, TSV and Excel's .xlsx. The header is the first line that names known columns."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from lit_sft.data.formats.folders import UNNAMED, split_of
from lit_sft.data.formats.jsonstream import MAX_RECORD, TOO_LARGE, BadRow
from lit_sft.errors import UserError, first_line, require

Rows = Iterator[tuple[str, Any]]  # a location in the file, and the row or a BadRow
IsHeader = Callable[[Sequence[str]], bool]

_HEADER_WITHIN = 10  # lines; a title may come before the header
_LAST_ROW = 1_048_576  # of a sheet, in Excel
# A workbook may unpack to this many bytes, or to this many times its size.
_ANY_UNPACKED, _MOST_COMPRESSED = 50_000_000, 200
_SEPARATORS = "\t,;|"
_COLUMN_NAME = re.compile(r'"?\w[\w -]{0,19}"?')

_Cells = list[str | BadRow]
_NumberedRows = list[tuple[int, _Cells]]


class UnknownColumns(UserError):
    """No header was recognised. A caller with an option for the columns adds that advice."""


def _check_column_names(header: list[str], where: str) -> list[str]:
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
    for number in range(1, _HEADER_WITHIN + 1):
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
    first, *others = start.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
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
    names = _check_column_names(header, str(path))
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


def read_workbook(
    file: BinaryIO, path: Path, is_header: IsHeader, warn: Callable[[str], object]
) -> Rows:
    """The rows of each visible sheet that has known columns."""
    try:
        yield from _sheets(file, path, is_header, warn)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make the zip and XML readers raise anything
        raise UserError(
            f"{path} is a zip archive, or a damaged .xlsx file ({first_line(error)[:100]}). "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from error


def _sheets(file: BinaryIO, path: Path, is_header: IsHeader, warn: Callable[[str], object]) -> Rows:
    import openpyxl  # imported late, as it takes a fifth of a second

    unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
    require(
        unpacked <= max(_ANY_UNPACKED, _MOST_COMPRESSED * path.stat().st_size),
        f"{path} unpacks to {unpacked:,} bytes, over {_MOST_COMPRESSED} times its size. If it is "
        "the right file, save it as CSV.",
    )
    # The first view has the results of formulas. Only the second tells which cells are formulas.
    values = openpyxl.load_workbook(file, read_only=True, data_only=True)
    formulas = openpyxl.load_workbook(file, read_only=True)
    tables, unknown, hidden = [], [], []
    for sheet in values.worksheets:
        if sheet.sheet_state != "visible":
            hidden.append(sheet.title)
            continue
        lines = _sheet_rows(sheet, formulas[sheet.title], path)
        top = list(islice(lines, _HEADER_WITHIN))
        header, below = _find_sheet_header(top, is_header)
        if header:
            _check_column_names(header, f"{path}, sheet {sheet.title!r},")
            tables.append((sheet.title, header, chain(below, lines)))
        elif sum(_count_filled(cells) > 1 for _, cells in top) > 1:  # a smaller sheet is a note
            unknown.append(sheet.title)
    if not tables:
        raise UnknownColumns(
            f"{path} has no visible sheet with known columns. Check that it is the right file."
        )
    titles = [title for title, _, _ in tables]
    require(
        not unknown,
        f"{path}: the sheets {unknown} hold a table, but not with the columns of {titles[0]!r}. "
        "Give them the same header, or hide them to leave them out.",
    )
    splits = set(map(split_of, titles))
    require(
        len(splits) == 1 or splits == {"train", UNNAMED},
        f"{path}: the sheets {titles} are named as different splits, but a file can hold only one "
        "split. Save each split as a file of its own.",
    )
    if len(titles) > 1:
        warn(f"{path.name}: the sheets {titles} are all read.")
    if hidden:
        warn(f"{path.name}: the sheets {hidden} are hidden, and so are not read.")
    for title, header, rows in tables:
        for number, cells in rows:
            if cells != header:
                # A bad cell stays in the row as a BadRow: it matters only if its column is used.
                pairs = zip_longest(header, cells, fillvalue="")
                yield f"sheet {title!r}, row {number}", {name: cell for name, cell in pairs if name}


def _count_filled(cells: _Cells) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _sheet_rows(values: Any, formulas: Any, path: Path) -> Iterator[tuple[int, _Cells]]:
    """Each row that is not empty, with its number."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state a wrong size, and rows would be lost
    for number, row in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        if not row[0] and number <= _LAST_ROW:  # the file leaves this row out
            continue
        require(
            number <= _LAST_ROW,
            f"{path}, sheet {values.title!r}, goes on after row {_LAST_ROW:,}, which is Excel's "
            "last. Save it as CSV.",
        )
        cells = [_cell_text(cell, raw.data_type == "f") for cell, raw in zip(*row, strict=True)]
        if _count_filled(cells):
            yield number, cells


def _find_sheet_header(top: _NumberedRows, is_header: IsHeader) -> tuple[list[str], _NumberedRows]:
    """The header among a sheet's first rows, if there is one, and the rows below it."""
    for index, (_, cells) in enumerate(top):
        names = [cell.strip() if isinstance(cell, str) else "" for cell in cells]
        if is_header([name for name in names if name]):
            return names, top[index + 1 :]
    return [], []


def _cell_text(cell: Any, has_formula: bool) -> str | BadRow:
    value = cell.value
    if cell.data_type == "e":
        return BadRow(f"the cell {cell.coordinate} shows the error {value}. Correct it")
    if value is None and has_formula and cell.data_type == "n":
        return BadRow(
            f"the cell {cell.coordinate} has a formula that was never computed. Open the file in "
            "a spreadsheet and save it, or store the cell as text"
        )
    if value is None:
        return ""
    if isinstance(value, str):  # Excel escapes the \r of a Windows line break
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    return str(value)
