"""What every layout becomes: a record is a list of messages."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lit_sft.data.formats import jsonstream

Role = Literal["system", "user", "assistant", "tool"]
Tools = tuple[dict[str, Any], ...]  # their definitions, in OpenAI's form

# Why two kinds of data are refused
NOT_TEXT = "this is image, audio or video data, and lit_sft learns from text only"
PREFERENCE = "preference data, and lit_sft learns from good answers only"

THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_THINK_BLOCK = re.compile(r"(\s*<think>)(.*?)(</think>\s*)", re.DOTALL)
# Where the prompt opens the block, a model writes only its end.
_THINK_END = re.compile(r"()(.*?\n)(</think>\n\s*)", re.DOTALL)


class BadRecord(Exception):
    """Says what is wrong with one record and how to mend it. The caller adds its place."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Message:
    role: Role
    content: str

    # Of a user's message: how many characters at its start are an instruction, and whether the rest
    # is from a separate `input`. These decide what is cut of a long one.
    instruction_length: int = 0
    has_input: bool = field(default=False, compare=False)

    # Of the assistant's
    learned: bool = False
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    think_tags: tuple[str, str] | None = None  # as the record spelt them, if it had a block

    # Of a tool's: the call that it answers
    call_id: str = ""
    tool_name: str = ""

    @classmethod
    def question(cls, instruction: str, input: str = "") -> "Message":
        if instruction and input:
            return cls("user", f"{instruction}\n{input}", len(instruction) + 1, has_input=True)
        return cls("user", instruction or input, has_input=bool(input))

    @classmethod
    def answer(cls, text: str) -> "Message":
        """A think block at the start becomes the reasoning. An empty answer is not learned."""
        block = _THINK_BLOCK.match(text)
        if not block and "<think>" not in text:
            block = _THINK_END.match(text)
        if not block:
            return cls("assistant", text, learned=bool(text.strip()))
        opening, inside, closing = block.groups()
        reasoning = inside.strip()
        before, after = inside.split(reasoning, 1) if reasoning else (inside, "")
        tags = (opening + before, after + closing)
        content = text[block.end() :]
        return cls("assistant", content, learned=True, reasoning=reasoning, think_tags=tags)

    def without_reasoning(self) -> "Message":
        return replace(self, reasoning="", think_tags=None)


@dataclass(frozen=True)
class Record:
    """It ends on an answer. To predict, that answer is empty and not learned.

    A document of raw text is an answer alone, to which no question leads.
    """

    messages: tuple[Message, ...]
    tools: Tools = ()
    fields: dict[str, Any] = field(default_factory=dict, compare=False)  # the row as it was
    place: str = field(default="", compare=False)  # its file and line

    @classmethod
    def document(cls, text: str, fields: dict[str, Any] | None = None, place: str = "") -> "Record":
        return cls((Message("assistant", text, learned=True),), (), fields or {}, place)

    @property
    def is_text(self) -> bool:
        return len(self.messages) == 1

    @property
    def answers(self) -> list[Message]:
        """Those that are learned."""
        return [message for message in self.messages if message.learned]

    def to_plain(self) -> dict[str, Any]:
        """What JSON can hold, without the values that are defaults."""
        messages = []
        for message in self.messages:
            values = vars(message) | {"calls": list(map(vars, message.calls))}
            messages.append({key: value for key, value in values.items() if value})
        return vars(self) | {"messages": messages}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Record":
        messages = []
        for values in plain["messages"]:
            calls = tuple(ToolCall(**call) for call in values.get("calls", ()))
            tags = tuple(values.get("think_tags", ())) or None
            messages.append(
                Message(**{"content": "", **values, "calls": calls, "think_tags": tags})
            )
        return cls(tuple(messages), tuple(plain["tools"]), plain["fields"], plain["place"])


def call_id(number: int) -> str:
    """Ids only pair calls with results, so all spellings of a record get the same ones. Mistral's
    templates take only nine letters or digits."""
    return f"call{number:05}"


def plain(name: str) -> str:
    """Fields' names match in any case."""
    return name.strip().lower()


def kind(value: Any) -> str:
    kinds = {list: "a list", dict: "an object", str: "a string", bool: "true or false"}
    return kinds.get(type(value)) or repr(value)[:40]


def is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # pandas' empty cell
    return value is None or value == "" or is_nan


def has_value(value: Any) -> bool:
    """Tables pad a list or an object that a row lacks, each in its own way."""
    if isinstance(value, dict):
        return any(map(has_value, value.values()))
    return not is_blank(value) and value not in ([], "[]")


def first_value(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if not is_blank(fields.get(key))), None)


def as_text(value: Any, name: str) -> str:
    if is_blank(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"the field {name!r} is {kind(value)}. Make it a string")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRecord(f"the field {name!r} has half a character, {half}. Remove it") from error
    return text


def as_text_or_json(value: Any, name: str) -> str:
    return as_text(jsonstream.dumps(value) if isinstance(value, dict | list) else value, name)


def as_json(value: Any, name: str) -> Any:
    """A table's cell, and some layouts, hold JSON as text. Other text comes back as it is."""
    if isinstance(value, str):
        try:
            value = jsonstream.loads(value)
        except ValueError:
            return value
    if isinstance(value, dict | list):
        as_text_or_json(value, name)  # refuses half a character anywhere inside
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        value = as_json(value, name)
    if not isinstance(value, list):
        raise BadRecord(f"the field {name!r} is {kind(value)}. Make it a JSON list")
    return value
