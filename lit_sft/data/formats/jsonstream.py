"""JSON arrays and JSON Lines, read one record at a time in bounded memory.

The `json` module parses each record. Streaming parsers such as ijson would refuse the NaN and the
raw control codes that real files hold, name no line for a fault, and cannot go on after one.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TextIO

IsMessage = Callable[[Any], bool]

MAX_RECORD = 8_000_000  # characters: some two million tokens
MAX_DEPTH = 64
TOO_LARGE = f"the record is longer than {MAX_RECORD:,} characters. Split it, or close its quotes"
_TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep. Flatten it"
_CHUNK = 1 << 20
_LEAST_PIECE = 1 << 10
_TEXT = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have a BOM in the middle


@dataclass
class BadRow:
    """What is wrong in place of a record. After a fatal one the file cannot be read on."""

    message: str
    fatal: bool = False


class _Decimal(float):
    """A number that remembers its spelling, so that the answer 1.50 is not learned as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the field {max(keys, key=keys.count)!r} is there twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=_unique, strict=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def loads(text: str) -> Any:
    """`json.loads` as for a record of a file. Raises ValueError."""
    try:
        value = _DECODER.decode(text)
    except RecursionError as error:
        raise ValueError(_TOO_DEEP) from error
    if _too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def loads_own(text: str) -> Any:
    """The reverse of `dumps`."""
    return json.loads(text, parse_float=_Decimal)


def dumps(value: Any) -> str:
    """`json.dumps`, but a number that was read keeps its spelling."""
    if isinstance(value, _Decimal):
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
    """A window on the file. The `json` module parses; this only feeds it and counts lines."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def more(self) -> bool:
        chunk = self.file.read(_CHUNK)
        self.text, self.at = self.text[self.at :] + chunk, 0
        return bool(chunk)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """Skip white space and give the next character, or "" at the end."""
        while not (found := _TEXT.search(self.text, self.at)):
            self.move(len(self.text))
            if not self.more():
                return ""
        self.move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.at)) < 0:
            self.at = len(self.text)
            if not self.more():
                return
        self.move(end + 1)

    def value(self) -> Any:
        """The next value, or the BadRow in its place. The cursor moves only past a whole value."""
        value, length = self._parse(0)
        self.move(self.at + length)
        return value

    def first_item(self) -> Any:
        """Of the array that starts here. The cursor stays."""
        return self._parse(1)[0]

    def _piece(self, size: int) -> str:
        while len(self.text) - self.at < size and self.more():
            pass
        return self.text[self.at : self.at + size]

    def _parse(self, skip: int) -> tuple[Any, int]:
        """The value after `skip` characters, and where it ends.

        `json` counts the lines of all that it was given for each error, so it gets a short piece.
        """
        size = _LEAST_PIECE
        while True:
            piece = self._piece(size)
            goes_on = len(piece) == size
            start = len(piece) - len(piece[skip:].lstrip())
            try:
                value, end = _DECODER.raw_decode(piece, start)
            except json.JSONDecodeError as error:
                # The piece may just have ended inside a string, or a token such as \u4e2d.
                is_at_end = error.msg.startswith("Unterminated") or error.pos > size - 16
                if not (goes_on and is_at_end):
                    return self._syntax_fault(error), 0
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

    def _syntax_fault(self, error: json.JSONDecodeError) -> BadRow:
        place = self.at + error.pos
        line = self.line + error.lineno - 1
        column = place - self.text.rfind("\n", 0, place)
        return BadRow(
            f"not valid JSON ({error.msg}, line {line}, column {column}). "
            "Check the quotes, commas and brackets there"
        )


def read_json(file: TextIO, is_message: IsMessage = lambda _: False) -> Iterator[tuple[int, Any]]:
    """Each record, or the BadRow in its place, with the line on which it starts.

    An array holds records, unless it starts with a message: then it is one record.
    """
    cursor = _Cursor(file)
    has_message_lists = False  # once there was one, a broken array is a broken line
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
            yield cursor.line, BadRow(f"{problem} here. Mend the JSON array", fatal=True)
