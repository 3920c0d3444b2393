"""Parsing the tool calls in what a model has written.

Each template has its own syntax for calls, which is found by rendering trial calls. Their names,
keys and values are marks, and what the template writes between two marks is a *delimiter*.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from lit_sft.data.chat.template import UnsupportedByTemplate
from lit_sft.data.chat.tokens import BREAK
from lit_sft.data.records.record import ToolCall, Tools, call_id

_NAME, _KEY, _VALUE = "LitSftName", "LitSftKey", "LitSftValue"
_MARKS = re.compile(f"(?:{_NAME}|{_KEY}|{_VALUE})\\d?")
_ONE_ARGUMENT = {_KEY: _VALUE}
_AS_JSON = re.compile(rf'\{{\s*"{_KEY}":\s*"{_VALUE}"\s*\}}')
_CUSTOM_QUOTES = re.compile(rf"\{{{_KEY}:(.+?){_VALUE}\1\}}")  # as in Gemma 4
IDENTIFIER = re.compile(r"[\w.-]+")
_NEVER = re.compile("(?!)")
_JSON = json.JSONDecoder(strict=False)
_STRING_OR_BARE_KEY = re.compile(r'"(?:\\.|[^"\\])*"|(?<=[{,])([\w.-]+):')


class Endings(NamedTuple):
    """The two delimiters that may follow a call."""

    next_call: str | None = None  # None if the template takes one call at a time
    last: str = ""

    def choose(self, has_next: bool) -> str:
        return self.next_call if has_next and self.next_call is not None else self.last

    def patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return _NEVER if self.next_call is None else _pattern(self.next_call), _pattern(self.last)


class Delimiters(NamedTuple):
    """The texts between the pieces of a call. The last three are only for arguments in tags."""

    opener: str
    after_name: str
    after_value: Endings
    after_key: str = ""
    next_key: str = ""
    after_bare_name: Endings = Endings()


class CallSyntax:
    """A template's syntax for calls. The arguments are either a JSON object, or keys and values
    between tags.

    `write` returns the guarded text of an answer that consists of the given calls.
    """

    def __init__(self, write: Callable[[tuple[ToolCall, ...]], str]) -> None:
        self._write = write
        quotes = _CUSTOM_QUOTES.search(write((ToolCall(_NAME, _ONE_ARGUMENT, call_id(1)),)))
        self._quote = quotes[1] if quotes else None
        self.is_json = bool(_AS_JSON.search(self._trial(_ONE_ARGUMENT)))

        opener, after_name, *_ = self._delimiters(_ONE_ARGUMENT)
        self.first_word = "".join(opener.split()[:1])
        found = Delimiters(opener, after_name, self._endings(_ONE_ARGUMENT))
        if not self.is_json:
            _, _, after_key, next_key, *_ = self._delimiters({f"{_KEY}{n}": _VALUE for n in (1, 2)})
            found = Delimiters(*found[:3], after_key, next_key, self._endings({}))
        self.delimiters = found
        self._opener, self._after_name = _pattern(opener.lstrip()), _pattern(after_name)
        self._after_key, self._next_key = _pattern(found.after_key), _pattern(found.next_key)
        self._after_value = found.after_value.patterns()
        self._after_bare_name = found.after_bare_name.patterns()

    @classmethod
    def of(cls, write: Callable[[tuple[ToolCall, ...]], str]) -> "CallSyntax | None":
        """The syntax, or None if it fails to parse a call with arguments of every type."""
        arguments = {"a": 'Say "hi", {ok}', "b": 2.5, "c": True, "d": [1, "x"], "e": {"f": "g"}}
        call = ToolCall("get_time", arguments, call_id(1))
        with suppress(UnsupportedByTemplate, ValueError):
            syntax = cls(write)
            if syntax.first_word and syntax.split(write((call,)), ()) == ("", (call,)):
                return syntax
        return None

    # Finding the syntax

    def _trial(self, *arguments: dict[str, str]) -> str:
        calls = (ToolCall(_NAME, values, call_id(n)) for n, values in enumerate(arguments, start=1))
        return self._with_json_quotes(self._write(tuple(calls)))

    def _delimiters(self, *arguments: dict[str, str]) -> list[str]:
        text = self._trial(*arguments).rstrip()
        return _MARKS.split(_AS_JSON.sub(_VALUE, text))  # an object counts as one value

    def _endings(self, arguments: dict[str, str]) -> Endings:
        alone = self._delimiters(arguments)
        try:
            both = self._delimiters(arguments, arguments)
        except UnsupportedByTemplate:  # the template takes one call at a time
            both = alone
        return Endings(both[len(alone) - 1] if len(both) > len(alone) else None, alone[-1])

    def _with_json_quotes(self, text: str) -> str:
        if not self._quote:
            return text
        return "".join(
            json.dumps(part, ensure_ascii=False)
            if index % 2
            else _STRING_OR_BARE_KEY.sub(lambda m: f'"{m[1]}":' if m[1] else m[0], part)
            for index, part in enumerate(text.split(self._quote))
        )

    # Parsing

    def before_any_call(self, text: str) -> str:
        """The prefix of an unfinished text that cannot become part of a call."""
        before_call = text.partition(self.first_word)[0]
        return strip_partial_suffix(before_call, self.first_word).rstrip()

    def split(self, text: str, tools: Tools) -> tuple[str, tuple[ToolCall, ...]]:
        """The text around the calls, and the calls. If any call is malformed, all stay text."""
        opener = self._opener.search(text)
        if not opener:
            return text, ()
        rest = _Scanner(self._with_json_quotes(text[opener.end() :].replace(BREAK, "")))
        calls: list[ToolCall] = []
        try:
            has_next = True
            while has_next:
                name = rest.expect(IDENTIFIER)
                arguments, (next_call, last) = self._arguments(rest, _properties(tools, name))
                calls.append(ToolCall(name, arguments, call_id(len(calls) + 1)))
                has_next = rest.skip(next_call)
            rest.expect(last)
        except (ValueError, RecursionError):
            return text, ()
        return (text[: opener.start()] + rest.text).rstrip(), tuple(calls)

    def _arguments(
        self, rest: "_Scanner", properties: dict[str, Any]
    ) -> tuple[dict[str, Any], tuple[re.Pattern[str], re.Pattern[str]]]:
        """The arguments of one call, and the `Endings` that may follow them."""
        if self.is_json:
            rest.expect(self._after_name)
            return rest.json_object(), self._after_value
        arguments = {}
        has_more = rest.skip(self._after_name)
        while has_more:
            key = rest.expect(IDENTIFIER)
            rest.expect(self._after_key)
            value = rest.until(self._next_key, *self._after_value)
            arguments[key] = _parse_value(value, properties.get(key))
            has_more = rest.skip(self._next_key)
        return arguments, self._after_value if arguments else self._after_bare_name


class _Scanner:
    """Consumes pieces from the start of a text, and raises ValueError if one is not there."""

    def __init__(self, text: str) -> None:
        self.text = text

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self.text):
            self.text = self.text[match.end() :]
        return bool(match)

    def expect(self, pattern: re.Pattern[str]) -> str:
        if not (match := pattern.match(self.text)):
            raise ValueError(pattern)
        self.text = self.text[match.end() :]
        return match[0]

    def until(self, *patterns: re.Pattern[str]) -> str:
        end = min(match.start() for pattern in patterns if (match := pattern.search(self.text)))
        piece, self.text = self.text[:end], self.text[end:]
        return piece

    def json_object(self) -> dict[str, Any]:
        text = self.text.lstrip()
        value, end = _JSON.raw_decode(text)
        if not isinstance(value, dict):
            raise ValueError(value)
        self.text = text[end:]
        return value


def _pattern(delimiter: str) -> re.Pattern[str]:
    """A model may vary the white space inside a delimiter, and invents its own call ids. At the
    delimiter's ends only the template's own white space matches, since more belongs to a value."""
    core = delimiter.strip()
    before, _, after = delimiter.partition(core) if core else (delimiter, "", "")
    inside = re.sub(r"call\d{5}", r"\\w+", r"\s*".join(map(re.escape, core.split())))
    return re.compile(f"(?:{re.escape(before)})?{inside}(?:{re.escape(after)})?")


def _properties(tools: Tools, name: str) -> dict[str, Any]:
    """The schema of each of a tool's arguments."""
    for tool in tools:
        schema = tool["function"].get("parameters")
        if tool["function"]["name"] == name and isinstance(schema, dict):
            return schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {}


def is_raw_text(schema: Any) -> bool:
    """Between tags a string has no quotes, so only the argument's schema tells "12" from 12."""
    return isinstance(schema, dict) and "string" in str(schema.get("type"))


def _parse_value(text: str, schema: Any) -> Any:
    """An argument between tags, as the type that its schema asks for."""
    types = _types(schema)
    if "null" in types and text in ("null", "None"):
        return None
    if is_raw_text(schema):
        return text
    value = _parse_literal(text)
    # pydantic writes an optional string as `anyOf`. Under a grammar, such a string has quotes.
    return text if types - {"null"} == {"string"} and not isinstance(value, str) else value


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema allows. "any" stands for a schema that names none."""
    if not isinstance(schema, dict):
        return {"any"}
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return {name for option in options for name in _types(option)}
    named = schema.get("type", "any")
    return set(map(str, named if isinstance(named, list) else [named]))


def _parse_literal(text: str) -> Any:
    """JSON, or a Python literal, as some templates write True. Anything else is text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def strip_partial_suffix(text: str, word: str) -> str:
    """The text without a suffix that could be the start of `word`."""
    sizes = (size for size in range(len(word) - 1, 0, -1) if text.endswith(word[:size]))
    return text[: len(text) - next(sizes, 0)]
