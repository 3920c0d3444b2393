"""Finding out what a template drops, by rendering a record's shape with a mark for each text."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lit_sft.data.records import BadRecord, Message, Record, Role, ToolCall, call_id

OTHER_TEMPLATE = "pass --data.chat_template with another Jinja file, or plain"
_MARK = re.compile(r"Mark\w+?End")
_TOOL_MARK = "MarkToolEnd"
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": _TOOL_MARK,
        "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
    },
}


class Unsuited(BadRecord):
    """The record is sound, but not for this template."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Change the record to suit it, or {OTHER_TEMPLATE}"


class Turn(NamedTuple):
    role: Role
    has_text: bool = True
    call_ids: tuple[str, ...] = ()
    answers_call: str = ""


SYSTEM, QUESTION, ANSWER = Turn("system"), Turn("user"), Turn("assistant")
CALL = Turn("assistant", has_text=False, call_ids=(call_id(1),))
RESULT = Turn("tool", answers_call=call_id(1))


class Shape(NamedTuple):
    """A record without its texts."""

    turns: tuple[Turn, ...]
    has_tools: bool = False

    @classmethod
    def of(cls, record: Record) -> "Shape":
        turns = (
            Turn(m.role, bool(m.content.strip()), tuple(call.id for call in m.calls), m.call_id)
            for m in record.messages
        )
        return cls(tuple(turns), bool(record.tools))


def marked(turn: Turn, index: int) -> Message:
    calls = (ToolCall("tool", {"key": f"Mark{name}End"}, name) for name in turn.call_ids)
    return Message(
        turn.role,
        f"Mark{index}End" if turn.has_text else "",
        calls=tuple(calls),
        call_id=turn.answers_call,
        tool_name="tool" if turn.answers_call else "",
    )


def fault(shape: Shape, render: Callable[..., str]) -> str | None:
    """Why records of this shape cannot be rendered whole, if they cannot."""
    try:
        return _first_dropped(shape, render)
    except Unsuited as error:
        return error.args[0]


def _first_dropped(shape: Shape, render: Callable[..., str]) -> str | None:
    """A template may forget old turns. But an answer must show when it is given, and any other
    message in the prompt of the next answer."""
    messages = [marked(turn, index) for index, turn in enumerate(shape.turns)]
    tools = [TOOL] if shape.has_tools else []
    seen = set(_MARK.findall(render(messages[:-1], tools)))
    if tools and _TOOL_MARK not in seen:
        return "the chat template drops its tools"
    for index, message in enumerate(messages):
        parts = {call.arguments["key"]: "a tool call" for call in message.calls}
        if message.content:
            parts[message.content] = "the text"
        if parts.keys() <= seen:
            continue
        if message.role == "assistant":
            text = render(messages[: index + 1], tools, prompt=False)
        else:
            answer = next(i for i in range(index, len(messages)) if messages[i].role == "assistant")
            text = render(messages[:answer], tools)
        seen.update(_MARK.findall(text))
        for mark, part in parts.items():
            if mark not in seen:
                return f"the chat template drops {part} of message {index + 1} ({message.role})"
    return None
