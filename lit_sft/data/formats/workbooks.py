"""Reading the tables of an Excel workbook (.xlsx), with each cell as text."""

import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree.ElementTree import iterparse

from lit_sft.data.formats.folders import UNNAMED, split_of
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.data.formats.tables import (
    HEADER_WITHIN,
    IsHeader,
    Rows,
    UnknownColumns,
    check_column_names,
)
from lit_sft.errors import UserError, first_line, require

_LAST_ROW = 1_048_576  # of a sheet, in Excel
# A workbook may unpack to the larger of these two: a number of bytes, and a multiple of its size.
_MAX_UNPACKED, _MAX_COMPRESSION = 50_000_000, 200

_Cells = list[str | BadRow]
_NumberedRows = list[tuple[int, _Cells]]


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
        unpacked <= max(_MAX_UNPACKED, _MAX_COMPRESSION * path.stat().st_size),
        f"{path} unpacks to {unpacked:,} bytes, over {_MAX_COMPRESSION} times its size. If it is "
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
        top = list(islice(lines, HEADER_WITHIN))
        header, below = _find_sheet_header(top, is_header)
        if header:
            check_column_names(header, f"{path}, sheet {sheet.title!r},")
            rows = _fill_merged_cells(chain(below, lines), sheet)
            tables.append((sheet.title, header, rows))
        elif sum(_count_filled(cells) > 1 for _, cells in top) > 1:  # a table, and not just a note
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


def _fill_merged_cells(
    rows: Iterable[tuple[int, _Cells]], sheet: Any
) -> Iterator[tuple[int, _Cells]]:
    """A cell that is merged downwards shows in each of its rows, but only the first stores it."""
    starting = _merged_cells(sheet)
    merged: dict[int, tuple[int, str | BadRow]] = {}  # by column: the last row, and the content
    for number, cells in rows:
        merged = {column: cell for column, cell in merged.items() if cell[0] >= number}
        for column, (_, content) in merged.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = content
        for column, last_row in starting.get(number, []):
            if column < len(cells):
                merged[column] = last_row, cells[column]
        yield number, cells


def _merged_cells(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By the number of their first row: the column index and the last row of each merged cell."""
    from openpyxl.utils import range_boundaries

    found = defaultdict(list)
    # openpyxl reports merged cells only for a workbook that it holds in memory entirely.
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                found[first_row].append((column - 1, last_row))
            element.clear()
    return found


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
