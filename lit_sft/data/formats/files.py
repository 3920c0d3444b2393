"""Reading the rows of a data file. Format and encoding are detected from content, not name."""

import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, TextIO

import chardet
import pyarrow.parquet as pq
from xopen import xopen

from lit_sft.console import log
from lit_sft.data.formats.folders import TXT_FILE
from lit_sft.data.formats.jsonstream import MAX_RECORD, TOO_LARGE, BadRow, IsMessage, read_json
from lit_sft.data.formats.tables import IsHeader, Rows, has_header, looks_like_table, read_table
from lit_sft.data.formats.workbooks import read_workbook
from lit_sft.errors import UserError, require

# When a .txt file that holds no records is read as one Document
RawText = Literal["never", "unless tabular", "always"]

# The encodings that chardet may choose. With no such list, it often picks a rarer encoding.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, "gb18030", "big5", "cp949", "cp932", "euc-jp", "cp1252")
MAX_DOCUMENT = 200_000_000  # characters in a .txt file
# The most bytes of consecutive white space. An Excel sheet's million empty rows, saved as text,
# take fewer.
MAX_BLANK = 16_000_000
_BLOCK, _BUFFER = 4096, 1 << 16
_SAMPLE = 200_000  # bytes; chardet looks at no more
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{16})[\x01-\x7f]+([\x01-\x7f]{16})")
# Bytes that are rare in cp1252 text: long runs of non-ASCII, and the sequences of UTF-8
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4,}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]")
_LOOKS_LIKE_JSON = re.compile(r"\{|\[\s*([\[\]{\"\d]|$)|$")
# Prose can begin with a bracket too, so a .txt file must pass a stricter test to count as JSON.
_STARTS_A_RECORD = re.compile(r"(\[\s*){0,2}\{\s*[\"']")
_TOOL_KEYS = ("tools", "tool_calls", "toolConfig", "toolUse", "functionCall", "functionResponse")
_PARQUET, _ZIP, _OLD_OFFICE = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Document:
    """The entire text of a .txt file, to be learned as raw text."""

    text: str


class UnknownEncoding(UserError):
    """The text cannot be decoded. A caller with an option for the encoding adds that advice."""


class _LimitedBlanks(io.RawIOBase):
    """Refuses a long run of white space. A small compressed file can unpack to hours of it."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._blank = file, path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._blank = 0
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer))
        self._blank = 0 if block.strip(b" \t\r\n\0") else self._blank + len(block)
        require(
            self._blank <= MAX_BLANK,
            f"{self._path} has over {MAX_BLANK:,} bytes of blank lines or spaces in a row. Remove "
            "them, or check that it is the right file.",
        )
        buffer[: len(block)] = block
        return len(block)


def read_rows(
    path: Path,
    is_header: IsHeader,
    encoding: str | None = None,
    *,
    is_message: IsMessage = lambda _: False,
    warn: Callable[[str], object] = log.warning,
    raw_text: RawText = "never",
) -> Rows:
    """Yield each row with its location in the file.

    `is_header` recognises the header of a table. `is_message` recognises a chat message: a JSON
    array that starts with one is a single row. `warn` is told of guesses, such as the encoding.
    """
    try:
        # xopen would trust a file's name over its content, so it gets a stream that has no name.
        stream = os.fdopen(os.open(path, os.O_RDONLY), "rb")
        with stream, xopen(stream, "rb", threads=0) as file:
            magic = file.read(4)
            file.seek(0)
            require(
                magic != _OLD_OFFICE,
                f"{path} is an old .xls file, or has a password. Save it as .xlsx without one.",
            )
            if magic == _PARQUET:
                yield from _read_parquet(file)
            elif magic == _ZIP:
                yield from read_workbook(file, path, is_header, warn)
            else:
                checked = io.BufferedReader(_LimitedBlanks(file, path), _BUFFER)
                if encoding is None:
                    encoding = _detect_encoding(checked)
                    if not encoding.startswith("utf-8"):
                        warn(f"{path.name} is read as {encoding}.")
                raw_text = raw_text if TXT_FILE.search(path.name) else "never"
                yield from _read_text(checked, path, encoding, is_header, is_message, raw_text)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor has an error class of its own
        raise UserError(f"Could not read {path}: {error}. Check that it is intact.") from error


def _detect_encoding(file: BinaryIO) -> str:
    # ASCII says nothing about the encoding, and a lot of English makes chardet choose cp1252. So
    # the sample keeps only the non-ASCII characters, with a few words around them.
    sample = b""
    while len(sample) < _SAMPLE and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
        if not block.isascii() or 0 in block:
            sample += _LONG_ASCII.sub(rb"\1\2", block)
    found = chardet.detect(
        sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )["encoding"]
    # cp1252 decodes nearly any bytes, so damaged UTF-8 or Cyrillic would be learned as nonsense.
    # Read as UTF-8, such a file is refused at its first invalid line.
    beyond_ascii = len(sample) - len(sample.decode("ascii", errors="ignore"))
    if found == "cp1252" and 2 * sum(map(len, _NOT_WESTERN.findall(sample))) > beyond_ascii:
        return "utf-8"
    return found or "utf-8"  # chardet gives None for text with control characters


def _read_text(
    file: BinaryIO,
    path: Path,
    encoding: str,
    is_header: IsHeader,
    is_message: IsMessage,
    raw_text: RawText,
) -> Rows:
    file.seek(0)
    try:
        text = io.TextIOWrapper(file, encoding)
        start = text.read(_BLOCK).lstrip("\ufeff \t\n")
        text.seek(0)
        if _is_document(text, start, path, is_header, raw_text):
            yield from _read_document(text, path)
        elif _LOOKS_LIKE_JSON.match(start):
            for number, (line, row) in enumerate(read_json(text, is_message), 1):
                yield f"line {line} (record {number})", row
        else:
            yield from read_table(text, path, is_header)
    except UnicodeDecodeError as error:
        line = _first_undecodable_line(file, encoding)
        raise UnknownEncoding(
            f"{path}, line {line}: the text is not {encoding}. Save it as UTF-8."
        ) from error
    except (UnicodeError, LookupError) as error:
        raise UnknownEncoding(
            f"Could not read {path} as {encoding}: {error}. Save it as UTF-8."
        ) from error


def _is_document(
    text: TextIO, start: str, path: Path, is_header: IsHeader, raw_text: RawText
) -> bool:
    if raw_text == "never" or _STARTS_A_RECORD.match(start) or has_header(text, path, is_header):
        return False
    # A table whose columns are not mapped yet must not be learned as prose.
    return raw_text == "always" or not looks_like_table(start)


def _read_document(text: TextIO, path: Path) -> Rows:
    content = text.read(MAX_DOCUMENT + 2).removeprefix("\ufeff")
    require(
        len(content) <= MAX_DOCUMENT,
        f"{path} is over {MAX_DOCUMENT:,} characters. Split it into several files.",
    )
    if content.strip():
        yield "its text", Document(content)
    else:  # skippable, since a large corpus may well have an empty file
        yield "its text", BadRow("it is empty, and so holds no records. Remove the file")


def _first_undecodable_line(file: BinaryIO, encoding: str) -> int:
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="replace")
    line = 1
    while chunk := text.read(_BLOCK):
        before, found, _ = chunk.partition("\ufffd")
        line += before.count("\n")
        if found:
            break
    return line


def _read_parquet(file: BinaryIO) -> Rows:
    batches = pq.ParquetFile(file).iter_batches(batch_size=1024)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        size = sum(len(value) for value in row.values() if isinstance(value, str))
        yield f"record {number}", BadRow(TOO_LARGE) if size > MAX_RECORD else drop_nulls(row)


def drop_nulls(value: Any, in_tools: bool = False) -> Any:
    """Parquet pads each tool and call with the keys of all the others in the file, as nulls."""
    if isinstance(value, list):
        return [drop_nulls(item, in_tools) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: drop_nulls(item, in_tools or key in _TOOL_KEYS)
        for key, item in value.items()
        if item is not None or not in_tools
    }
