"""The rows of a data file. Its content tells its format and encoding, whatever it is called."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, TextIO

import chardet
import pyarrow.parquet as pq
from xopen import xopen

from lit_sft.console import log
from lit_sft.data.formats.folders import TXT_FILE
from lit_sft.data.formats.jsonstream import MAX_RECORD, TOO_LARGE, BadRow, IsMessage, read_json
from lit_sft.data.formats.tables import (
    IsHeader,
    Rows,
    has_header,
    looks_like_table,
    read_table,
    read_workbook,
)
from lit_sft.errors import UserError, require

RawText = Literal["never", "unless tabular", "always"]

# With all that it knows to choose from, chardet takes some of these for rarer ones.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp949", "cp932", "euc-jp", "cp1252"),
)
MAX_DOCUMENT = 200_000_000  # characters in a .txt file
_BLOCK = 4096
_SAMPLE = 200_000  # bytes, which is all that chardet looks at
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{16})[\x01-\x7f]+([\x01-\x7f]{16})")
# What Western text does not have: entire words beyond ASCII, and the byte pairs of UTF-8
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4,}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]")
_LOOKS_LIKE_JSON = re.compile(r"\{|\[\s*([\[\]{\"\d]|$)|$")
# Prose can begin with a bracket too, so a .txt file must show more to count as JSON.
_STARTS_A_RECORD = re.compile(r"(\[\s*){0,2}\{\s*[\"']")
_TOOL_KEYS = ("tools", "tool_calls", "toolConfig", "toolUse", "functionCall", "functionResponse")
_PARQUET, _ZIP, _OLD_OFFICE = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Document:
    """All of a .txt file."""

    text: str


class UnknownEncoding(UserError):
    """A caller that has an option for the encoding adds it to the message."""


def read_rows(
    path: Path,
    is_header: IsHeader,
    encoding: str | None = None,
    *,
    is_message: IsMessage = lambda _: False,
    remark: Callable[[str], object] = log.warning,
    raw_text: RawText = "never",
) -> Rows:
    """`is_header` finds the header of a table. A JSON array that starts with a message is one row.
    `remark` is told of each choice that the user should know of. `raw_text` says when a .txt file
    that holds no records is one Document."""
    try:
        with _open(path) as file:
            magic = file.read(4)
            file.seek(0)
            require(
                magic != _OLD_OFFICE,
                f"{path} is an old .xls file, or has a password. Save it as .xlsx without one.",
            )
            if magic == _PARQUET:
                yield from _parquet(file)
            elif magic == _ZIP:
                yield from read_workbook(file, path, is_header, remark)
            else:
                if encoding is None:
                    encoding = _detect_encoding(file)
                    if not encoding.startswith("utf-8"):
                        remark(f"{path.name} is read as {encoding}.")
                raw_text = raw_text if TXT_FILE.search(path.name) else "never"
                yield from _text_rows(file, path, encoding, is_header, is_message, raw_text)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor has an error class of its own
        raise UserError(f"Could not read {path}: {error}. Check that the file is whole.") from error


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    # xopen would trust a file's name over its content, so it gets a stream that has no name.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
        yield file


def _detect_encoding(file: BinaryIO) -> str:
    # ASCII says nothing of the encoding, and much English makes chardet take any text for cp1252.
    # So the sample has only the other characters, with a few words around them.
    sample = b""
    while len(sample) < _SAMPLE and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
        if not block.isascii() or 0 in block:
            sample += _LONG_ASCII.sub(rb"\1\2", block)
    found = chardet.detect(
        sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )["encoding"]
    # cp1252 decodes nearly any bytes, so damaged UTF-8 or Cyrillic would be learned as nonsense.
    # As UTF-8, such a file is refused at its first wrong line.
    beyond_ascii = len(sample) - len(sample.decode("ascii", errors="ignore"))
    if found == "cp1252" and 2 * sum(map(len, _NOT_WESTERN.findall(sample))) > beyond_ascii:
        return "utf-8"
    return found or "utf-8"  # it names none for text with control codes


def _text_rows(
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
            yield from _document(text, path)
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


def _document(text: TextIO, path: Path) -> Rows:
    content = text.read(MAX_DOCUMENT + 2).removeprefix("\ufeff")
    require(
        len(content) <= MAX_DOCUMENT,
        f"{path} is over {MAX_DOCUMENT:,} characters. Split it into several files.",
    )
    if content.strip():
        yield "its text", Document(content)
    else:  # a fault that can be skipped, as a corpus of many files may well have such a one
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


def _parquet(file: BinaryIO) -> Rows:
    batches = pq.ParquetFile(file).iter_batches(batch_size=1024)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        size = sum(len(value) for value in row.values() if isinstance(value, str))
        yield f"record {number}", BadRow(TOO_LARGE) if size > MAX_RECORD else _unpadded(row)


def _unpadded(value: Any, in_tools: bool = False) -> Any:
    """Parquet gives each tool and call the arguments of all the others in the file, as null."""
    if isinstance(value, list):
        return [_unpadded(item, in_tools) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _unpadded(item, in_tools or key in _TOOL_KEYS)
        for key, item in value.items()
        if item is not None or not in_tools
    }
