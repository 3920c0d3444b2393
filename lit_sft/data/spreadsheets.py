"""Excel's .xlsx: the rows of each visible sheet that has known columns."""

from collections.abc import Callable, Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from lit_sft.data.jsonstream import Fault
from lit_sft.data.tables import TITLE_LINES, IsHeader, Rows, UnknownColumns, column_names
from lit_sft.errors import UserError, first_line

_Cells = list[str | Fault]


def read_workbook(
    file: BinaryIO, path: Path, is_header: IsHeader, remark: Callable[[str], object]
) -> Rows:
    try:
        yield from _sheets(file, path, is_header, remark)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # damage can make the zip and XML readers raise nearly anything
        raise UserError(
            f"{path} is a zip archive, or a damaged .xlsx file ({first_line(error)[:100]}). "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from error


def _sheets(
    file: BinaryIO, path: Path, is_header: IsHeader, remark: Callable[[str], object]
) -> Rows:
    import openpyxl  # imported late, as it takes a fifth of a second

    # One view has the results of formulas, and only the other tells which cells have one.
    values = openpyxl.load_workbook(file, read_only=True, data_only=True)
    formulas = openpyxl.load_workbook(file, read_only=True)
    read, passed_over = [], []
    for sheet in values.worksheets:
        lines = _lines(sheet, formulas[sheet.title])
        header = _find_header(lines, is_header) if sheet.sheet_state == "visible" else None
        if header is None:
            passed_over.append(sheet.title)
            continue
        read.append(sheet.title)
        column_names(header, f"{path}, sheet {sheet.title!r},")
        for number, cells in lines:
            if cells != header:
                yield f"sheet {sheet.title!r}, row {number}", _row(header, cells)
    if not read:
        raise UnknownColumns(
            f"{path} has no visible sheet with known columns. Check that it is the right file."
        )
    if len(read) > 1:
        remark(f"{path.name}: the sheets {read} are all read.")
    if passed_over:
        remark(f"{path.name}: the sheets {passed_over} are hidden or have no known columns.")


def _lines(values: Any, formulas: Any) -> Iterator[tuple[int, _Cells]]:
    """Each row that is not empty, with its number."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state a wrong size, and rows would be lost
    for number, row in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        cells = [_text(cell, typed.data_type == "f") for cell, typed in zip(*row, strict=True)]
        if any(str(cell).strip() for cell in cells):
            yield number, cells


def _find_header(lines: Iterator[tuple[int, _Cells]], is_header: IsHeader) -> list[str] | None:
    for _, cells in islice(lines, TITLE_LINES):
        names = [cell.strip() if isinstance(cell, str) else "" for cell in cells]
        if is_header([name for name in names if name]):
            return names
    return None


def _row(header: list[str], cells: _Cells) -> dict[str, str | Fault]:
    """A cell's fault counts only if its column is used."""
    cells = cells + [""] * (len(header) - len(cells))
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _text(cell: Any, has_formula: bool) -> str | Fault:
    value = cell.value
    if cell.data_type == "e":
        return Fault(f"the cell {cell.coordinate} shows the error {value}. Correct it")
    if value is None and has_formula and cell.data_type == "n":
        return Fault(
            f"the cell {cell.coordinate} has a formula that was never computed. Open the file in "
            "a spreadsheet and save it, or store the cell as text"
        )
    if value is None:
        return ""
    if isinstance(value, str):  # Excel escapes the first half of a Windows line break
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
