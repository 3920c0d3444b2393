"""The rows of a data file. Its content tells its format and encoding, whatever it is called."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from lit_sft.data.jsonstream import MAX_RECORD, TOO_LARGE, Fault, read_json
from lit_sft.errors import UserError, require

Rows = Iterator[tuple[str, Any]]  # where in the file; the row, or the Fault in its place
IsHeader = Callable[[Sequence[str]], bool]

_SEPARATORS = "\t,;|"
_TITLE_LINES = 10


class UnknownEncoding(UserError):
    """A caller that has an option for the encoding adds it to the message."""


class UnknownColumns(UserError):
    """A caller that has an option for the columns adds it to the message."""


def read_rows(path: Path, is_header: IsHeader, encoding: str | None = None) -> Rows:
    """`is_header` finds the header of a table, and with it the separator."""
    try:
        with _open(path) as file:
            magic = file.read(4)
            file.seek(0)
            require(
                magic not in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"),
                f"{path} is a spreadsheet or a zip archive. Save it as CSV, or unpack it.",
            )
            if magic == b"PAR1":
                yield from _parquet(file)
                return
            encoding = encoding or _detect_encoding(file, path)
            file.seek(0)
            text = io.TextIOWrapper(file, encoding)
            start = text.read(4096).lstrip("\ufeff \t\n")
            text.seek(0)
            if re.match(r"\{|\[\s*([\[\]{\"\d]|$)|$", start):
                for number, (line, row) in enumerate(read_json(text), 1):
                    yield f"line {line} (record {number})", row
            else:
                yield from _table(text, path, is_header)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Could not read {path}: {error}. Check that the file is whole.") from error
    except (UnicodeError, LookupError) as error:
        raise UnknownEncoding(
            f"Could not read {path} as {encoding}: {error}. Save it as UTF-8."
        ) from error


def _open(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if zipped else path.open("rb")


def _detect_encoding(file: BinaryIO, path: Path) -> str:
    head = file.read(4)
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        while chunk := file.read(1 << 20):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        file.seek(0)
        if _is_gb18030(file):
            return "gb18030"
        line += error.object.count(b"\n", 0, error.start)
        raise UnknownEncoding(
            f"{path}, line {line}: the text is not UTF-8, UTF-16 or GB18030. Save it as UTF-8."
        ) from error
    return "utf-8"


def _is_gb18030(file: BinaryIO) -> bool:
    """Almost any bytes decode as GB18030, but only the real thing gives everyday Chinese."""
    decoder, foreign = codecs.getincrementaldecoder("gb18030")(), ""
    try:
        while len(foreign) < 1000 and (chunk := file.read(1 << 16)):
            foreign += re.sub(r"[\x00-\x7f]+", "", decoder.decode(chunk))
    except UnicodeDecodeError:
        return False
    # GB2312's rows up to 0xD7 hold punctuation and the 3,755 commonest characters.
    everyday = sum(b"\xa1" <= c.encode("gb2312", "ignore") < b"\xd8" for c in foreign)
    return everyday > 0.7 * len(foreign)


def _parquet(file: BinaryIO) -> Rows:
    batches = pq.ParquetFile(file).iter_batches(batch_size=1024)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        size = sum(len(value) for value in row.values() if isinstance(value, str))
        yield f"record {number}", Fault(TOO_LARGE) if size > MAX_RECORD else row


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_RECORD):
        if len(line) == MAX_RECORD:
            raise csv.Error(TOO_LARGE)
        yield line


def _find_header(text: TextIO, path: Path, is_header: IsHeader) -> tuple[int, str, bool, list[str]]:
    """The header's line, its separator, whether a space follows each, and its names.

    Spreadsheets put titles or `sep=;` above it.
    """
    seen = []
    for number in range(1, _TITLE_LINES + 1):
        seen.append(text.readline(1 << 16).lstrip("\ufeff").rstrip("\n"))
        splits = {
            separator: next(csv.reader(seen[-1:], delimiter=separator, skipinitialspace=True))
            for separator in _SEPARATORS
        }
        separator = max(splits, key=lambda separator: len(splits[separator]))
        if is_header(splits[separator]):
            spaced = seen[-1].count(f"{separator} ") == seen[-1].count(separator) > 0
            return number, separator, spaced, [name.strip() for name in splits[separator]]
    raise UnknownColumns(
        f"{path} is not JSON, and no table with known columns: it starts with "
        f"{seen[0][:80]!r}. Check that it is the right file."
    )


def _table(text: TextIO, path: Path, is_header: IsHeader) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    skipped, separator, spaced, header = _find_header(text, path, is_header)
    names = [name.lower() for name in header if name]
    require(len(set(names)) == len(names), f"{path} has two columns of one name. Rename one.")
    start = text.tell()
    # Many TSV files use no quoting at all, so that a quote at the start of a cell is text.
    quoted = separator != "\t" or _quotes_hold(text, len(header))
    text.seek(start)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        _lines(text), delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield place, Fault(f"not valid CSV ({error}). Check the quotes there", fatal=True)
            return
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) < len(names) or any(cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(names)}"
            yield place, Fault(f"{problem}. Quote cells that hold {separator!r} or a line break")
        else:
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _quotes_hold(text: TextIO, width: int) -> bool:
    """Whether a TSV file can have come from a writer that quotes as CSV does."""
    try:
        for cells in csv.reader(_lines(text), delimiter="\t", strict=True):
            # A stray quote swallows the rows up to the next one.
            if any("\n" in cell and cell.count("\t") >= width - 1 for cell in cells):
                return False
    except csv.Error:
        return False
    return True
