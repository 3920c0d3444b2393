"""JSON arrays and JSON Lines, read one record at a time in bounded memory.

The `json` module parses each record. Streaming parsers such as ijson refuse the NaN and the raw
control characters that real files hold, give no line number for an error, and cannot continue after
one.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TextIO

IsMessage = Callable[[Any], bool]

MAX_RECORD = 8_000_000  # characters, or about two million tokens
MAX_DEPTH = 64
TOO_LARGE = f"the record is longer than {MAX_RECORD:,} characters. Split it, or close its quotes"
_TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep. Flatten it"
_CHUNK = 1 << 20
_FIRST_WINDOW = 1 << 10
_NON_SPACE = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have a BOM in the middle


@dataclass
class BadRow:
    """Stands in for a row that could not be read. If it is `fatal`, no later row can be read."""

    message: str
    fatal: bool = False


class _SpelledFloat(float):
    """A number that remembers its spelling, so that the answer 1.50 is not learned as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the field {max(keys, key=keys.count)!r} is there twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=_SpelledFloat, object_pairs_hook=_unique_keys, strict=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def loads(text: str) -> Any:
    """`json.loads` with the rules and limits for a data file's records. Raises ValueError."""
    try:
        value = _DECODER.decode(text)
    except RecursionError as error:
        raise ValueError(_TOO_DEEP) from error
    if _too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def loads_own(text: str) -> Any:
    """Parse what `dumps` wrote, with no limits."""
    return json.loads(text, parse_float=_SpelledFloat)


def dumps(value: Any) -> str:
    """`json.dumps`, but a number that was read keeps its spelling."""
    if isinstance(value, _SpelledFloat):
        return value.spelling
    if isinstance(value, dict):
        pairs = (f"{dumps(str(key))}: {dumps(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dumps, value)) + "]"
    return _ENCODER.encode(value)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    return True


class _Cursor:
    """A buffered position in the file. It feeds text to the `json` module, and counts lines."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.offset, self.line = file, "", 0, 1

    def _read_more(self) -> bool:
        chunk = self.file.read(_CHUNK)
        self.text, self.offset = self.text[self.offset :] + chunk, 0
        return bool(chunk)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.offset, to)
        self.offset = to

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while not (found := _NON_SPACE.search(self.text, self.offset)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.offset += 1
        return found

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.offset)) < 0:
            self.offset = len(self.text)
            if not self._read_more():
                return
        self._advance(end + 1)

    def value(self) -> Any:
        """The next value, or a BadRow. The cursor does not move if the value cannot be parsed."""
        value, length = self._parse(0)
        self._advance(self.offset + length)
        return value

    def first_item(self) -> Any:
        """The first item of the array that starts here. The cursor does not move."""
        return self._parse(1)[0]

    def _window(self, size: int) -> str:
        while len(self.text) - self.offset < size and self._read_more():
            pass
        return self.text[self.offset : self.offset + size]

    def _parse(self, skip: int) -> tuple[Any, int]:
        """The value that starts `skip` characters after the cursor, and the offset of its end.

        For each error, `json` counts the lines of all the text that it was given. So it gets a
        short window, which grows until the value fits.
        """
        size = _FIRST_WINDOW
        while True:
            window = self._window(size)
            has_more = len(window) == size
            start = len(window) - len(window[skip:].lstrip())
            try:
                value, end = _DECODER.raw_decode(window, start)
            except json.JSONDecodeError as error:
                # The window may merely have ended inside a string, or a token such as \u4e2d.
                is_at_end = error.msg.startswith("Unterminated") or error.pos > size - 16
                if not (has_more and is_at_end):
                    return self._syntax_error(error), 0
            except RecursionError:
                return BadRow(_TOO_DEEP), 0
            except ValueError as error:
                return BadRow(f"{error}. Correct it"), 0
            else:
                if end < size:
                    return BadRow(_TOO_DEEP) if _too_deep(value) else value, end
            if size > MAX_RECORD:
                return BadRow(TOO_LARGE), 0
            size = min(4 * size, MAX_RECORD + 1)

    def _syntax_error(self, error: json.JSONDecodeError) -> BadRow:
        position = self.offset + error.pos
        line = self.line + error.lineno - 1
        column = position - self.text.rfind("\n", 0, position)
        return BadRow(
            f"not valid JSON ({error.msg}, line {line}, column {column}). "
            "Check the quotes, commas and brackets there"
        )


def read_json(file: TextIO, is_message: IsMessage = lambda _: False) -> Iterator[tuple[int, Any]]:
    """Yield each record, or a BadRow, with the line on which it starts.

    An array is a list of records, unless it starts with a message: then it is a single record.
    """
    cursor = _Cursor(file)
    has_message_lists = False  # once true, every array is one record, even if it is malformed
    while character := cursor.peek():
        if character == "[" and not has_message_lists:
            has_message_lists = is_message(cursor.first_item())
        if not has_message_lists and cursor.take("["):
            for line, value in _array(cursor):
                yield line, value
                if isinstance(value, BadRow):
                    return
            continue
        line, value = cursor.line, cursor.value()
        if isinstance(value, BadRow):
            cursor.skip_line()
        cursor.take(",")
        yield line, value


def _array(cursor: _Cursor) -> Iterator[tuple[int, Any]]:
    while not cursor.take("]"):
        line, value = cursor.line, cursor.value()
        yield line, BadRow(value.message, fatal=True) if isinstance(value, BadRow) else value
        if not cursor.take(",") and cursor.peek() != "]":
            problem = "a comma is missing" if cursor.peek() else "the file is cut short"
            yield cursor.line, BadRow(f"{problem} here. Fix the JSON array", fatal=True)
