"""Rows in any of the usual layouts, checked and turned into one kind of record."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_sft.data.jsonstream import Fault
from lit_sft.data.reading import UnknownColumns, UnknownEncoding, read_rows
from lit_sft.errors import UserError, require, suggest

Turn = tuple[str, str]  # a question and its answer

FIELDS = ("instruction", "input", "output", "system", "history", "messages")
_ALIASES = {"instruction": "prompt", "output": "completion", "messages": "conversations"}
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Record:
    instruction: str
    input: str = ""
    output: str | None = None
    system: str = ""
    history: tuple[Turn, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict, compare=False)  # the row as it was

    @property
    def question(self) -> str:
        return "\n".join(part for part in (self.instruction, self.input) if part)


class _BadRecord(Exception):
    pass


@dataclass
class RecordReader:
    """Reads files into records. A bad one is an error, or with `skip_bad` is counted."""

    columns: dict[str, str] = field(default_factory=dict)
    instruction: str | None = None
    encoding: str | None = None
    needs_output: bool = True
    skip_bad: bool = False
    skipped: int = field(default=0, init=False, repr=False)
    faults: list[str] = field(default_factory=list, init=False, repr=False)
    has_more: bool = field(default=False, init=False, repr=False)  # than `read` was asked for

    def __post_init__(self) -> None:
        for key in self.columns:
            require(
                key in FIELDS,
                f"data.columns maps {key!r}, which is none of {', '.join(FIELDS)}. Write our "
                """name first and your column second: '{"input": "text"}'.""",
            )

    def read(self, files: Iterable[Path], limit: int | None = None) -> Iterator[Record]:
        good, stopped = 0, False
        rows = self._rows(files)
        for place, row in rows:
            try:
                record = self._checked(row)
            except _BadRecord as fault:
                self.skipped += 1
                fatal = isinstance(row, Fault) and row.fatal
                if len(self.faults) < _FAULTS_SHOWN or fatal:
                    self.faults.append(f"{place}: {fault}.")
                stopped = fatal or (not self.skip_bad and self.skipped == _FAULTS_SHOWN)
            else:
                good += 1
                if self.skip_bad or not self.faults:
                    yield record
            if stopped or good == limit:
                break
        if stopped or (self.faults and not (self.skip_bad and good)):
            lines = ["The data has faults:", *self.faults]
            ended_on_fatal = isinstance(row, Fault) and row.fatal
            if not self.skip_bad and not ended_on_fatal:
                lines.append("To leave bad records out instead, pass --data.skip_bad_records true.")
            raise UserError("\n  ".join(lines))
        try:
            self.has_more = next(rows, None) is not None
        except UserError:  # a fault past the limit is no reason to stop
            self.has_more = True

    def _rows(self, files: Iterable[Path]) -> Iterator[tuple[str, Any]]:
        for file in files:
            place = None
            try:
                for place, row in read_rows(file, self._is_header, self.encoding):
                    yield f"{file}, {place}", row
            except UnknownEncoding as error:
                raise UserError(
                    f"{error} Or name its encoding, such as --data.encoding cp1252 or big5."
                ) from error
            except UnknownColumns as error:
                raise UserError(
                    f"{error} If so, give it the header instruction,input,output, or map its "
                    """columns, such as --data.columns '{"input": "text", "output": "title"}'."""
                ) from error
            require(place, f"{file} holds no records. Check that it is the right file.")

    def _is_header(self, names: Sequence[str]) -> bool:
        known = {*FIELDS, *_ALIASES.values(), *map(_plain, self.columns.values())}
        return len(known.intersection(map(_plain, names))) >= min(2, max(1, len(names)))

    def _checked(self, row: Any) -> Record:
        if isinstance(row, Fault):
            raise _BadRecord(row.message)
        if not isinstance(row, dict):
            raise _BadRecord(f"{_kind(row)} in place of a record. Write an object with fields")
        return self.parse(row)

    def parse(self, row: dict[str, Any]) -> Record:
        keys = self._match(row)

        def text(name: str) -> str:
            return _text(row[keys[name]], keys[name]) if name in keys else ""

        messages = keys.get("messages") or keys.get("instruction", "")
        if "messages" in keys or isinstance(row.get(messages), list):
            system, turns = _dialogue(row, messages, keys.get("output"))
            *history, (instruction, output) = turns
            system, article = system or text("system"), ""
        else:
            history = _history(row[keys["history"]]) if "history" in keys else []
            instruction, article, output, system = map(text, FIELDS[:4])
        if self.instruction is not None:
            instruction, article = self.instruction, Record(instruction, article).question
        if not (article if self.instruction is not None else instruction + article).strip():
            raise _BadRecord(self._lacks("input" if self.instruction else "instruction", row))
        if self.needs_output and not output.strip():
            raise _BadRecord(self._lacks("output", row))
        return Record(instruction, article, output or None, system, tuple(history), row)

    def _match(self, row: dict[str, Any]) -> dict[str, str]:
        """For each of our fields that has a value, the row's key for it."""
        present: dict[str, list[str]] = {}
        for key in row:
            present.setdefault(_plain(key), []).append(key)
        taken, keys = set(map(_plain, self.columns.values())), {}
        for name in FIELDS:
            if name in self.columns:
                found = present.get(_plain(self.columns[name]), [])
            else:
                names = [n for n in (name, _ALIASES.get(name)) if n in present and n not in taken]
                found = present[names[0]] if names else []
            if len(found) > 1:
                raise _BadRecord(f"both {found[0]!r} and {found[1]!r} are there. Keep one")
            if found and row[found[0]] not in (None, ""):
                keys[name] = found[0]
            elif not found and name == "input":
                self._refuse_lost_input(present, taken)
        return keys

    def _refuse_lost_input(self, present: dict[str, list[str]], taken: set[str]) -> None:
        """`input` is optional, so a misspelt one would train on instructions alone."""
        for key, spelt in present.items():
            if key not in taken and key in ("inputs", "imput", "inptu", "context", "query"):
                raise _BadRecord(
                    f"it has no 'input', but has {spelt[0]!r}. Rename that field, or pass "
                    f"""--data.columns '{{"input": "{spelt[0]}"}}'"""
                )

    def _lacks(self, name: str, row: dict[str, Any]) -> str:
        column = self.columns.get(name, name)
        if {_plain(column), _ALIASES.get(name)} & set(map(_plain, row)):
            return f"the field {column!r} is empty. Fill it in"
        if {"messages", "conversations"} & set(map(_plain, row)):
            return f"the last {'answer' if name == 'output' else 'question'} is missing. Add it"
        return (
            f"the field {column!r} is missing (it has {list(row)[:8]}).{suggest(column, row)} "
            f"""Add it, or map a column with --data.columns '{{"{name}": "COLUMN"}}'"""
        )


def _plain(name: str) -> str:
    return name.strip().lower()


def _kind(value: Any) -> str:
    kinds = {list: "a list", dict: "an object", str: "a string", bool: "true or false"}
    return kinds.get(type(value)) or repr(value)[:40]


def _text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas' empty cell
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _BadRecord(f"the field {name!r} is {_kind(value)}. Make it a string")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise _BadRecord(f"the field {name!r} has half a character, {half}. Remove it") from error
    return text


def _list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):  # a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = ""
    if not isinstance(value, list):
        raise _BadRecord(f"the field {name!r} is {_kind(value)}. Make it a JSON list")
    return value


def _history(value: Any) -> list[Turn]:
    turns = _list(value, "history")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise _BadRecord("the field 'history' is no list of pairs. Write [[question, answer], ...]")
    return [(_text(question, "history"), _text(answer, "history")) for question, answer in turns]


def _message(message: Any, name: str) -> tuple[str, str]:
    if not isinstance(message, dict) or not {"content", "value"} & set(message):
        raise _BadRecord(f"{name} is no message. Give it role and content, or from and value")
    role = str(message.get("role") or message.get("from")).lower()
    content = message.get("content", message.get("value"))
    if message.get("tool_calls") or message.get("weight") == 0:
        raise _BadRecord(f"{name} has tool calls or a weight of 0, which are not read. Remove it")
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(_text(part["text"], name) for part in content)
    return _ROLES.get(role, role), _text(content, name)


def _dialogue(row: dict[str, Any], key: str, output: str | None) -> tuple[str, list[Turn]]:
    """The system text and the turns. The last answer is "" if the dialogue ends on a question."""
    items = _list(row[key], key)
    if output and isinstance(row[output], list):  # a prompt and a completion, both as messages
        items = items + row[output]
    messages = [_message(item, f"{key}[{index}]") for index, item in enumerate(items)]
    has_system = bool(messages) and messages[0][0] == "system"
    system = messages[0][1] if has_system else ""
    start = 1 if has_system else 0
    for index, (role, _) in enumerate(messages[start:]):
        expected = "assistant" if index % 2 else "user"
        if role != expected:
            raise _BadRecord(
                f"{key}[{start + index}] has the role {role!r} where {expected!r} is due. "
                "Let user and assistant take turns"
            )
    texts = [text for _, text in messages[start:]] or [""]
    if len(texts) % 2:
        texts.append(_text(row[output], output) if output else "")
    return system, list(zip(texts[::2], texts[1::2], strict=True))
