"""A record's fields as the page shows them: as plain text, and a dialogue as turns with roles."""

from contextlib import suppress
from typing import Any

from lit_sft.console import printable
from lit_sft.data.formats import jsonstream
from lit_sft.data.records.columns import Columns
from lit_sft.data.records.record import BadRecord, Message
from lit_sft.data.records.row_parser import RowParser
from lit_sft.data.records.values import as_json, has_value
from lit_sft.storage.predictions import Line, reference_of

Part = tuple[str, str]  # a field's name or a turn's role, and its text


def shown(text: str) -> str:
    return printable(text.replace("\r\n", "\n").replace("\r", "\n"))


def parts_of(fields: Line) -> list[Part]:
    """The record's parts, except for the reference answer, which has its own column."""
    reference, parts = reference_of(fields), []
    answer_field = _answer_field(fields, reference)
    for name, value in fields.items():
        if (reference and name in ("label", answer_field)) or not has_value(value):
            continue
        turns = _turns(value)
        if turns and turns[-1] == ("assistant", reference):
            turns.pop()
        parts += turns or [(name, _as_text(value))]
    return [(shown(name), shown(text)) for name, text in parts]


def _answer_field(fields: Line, reference: str) -> str | None:
    """The last field that holds the reference. An input may equal it too, and is not chosen."""
    known: dict[str, str] = {}
    with suppress(BadRecord):
        known = Columns({}, False).match(tuple(name for name in fields if name != "label"))
    others = ("label", known.get("instruction"), known.get("input"))
    equal = [n for n, value in fields.items() if n not in others and _as_json(value) == reference]
    return equal[-1] if equal else None


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else jsonstream.dumps(value)


def _turns(value: Any) -> list[Part]:
    """Empty unless the value is a dialogue, in any layout that lit_sft reads."""
    with suppress(BadRecord):
        value = as_json(value, "")
        if not (value and isinstance(value, list)):
            return []
        if all(isinstance(pair, list) and len(pair) == 2 for pair in value):  # a `history`
            pairs = (zip(("user", "assistant"), pair, strict=True) for pair in value)
            return [(role, _as_text(text)) for pair in pairs for role, text in pair]
        record = RowParser(needs_answer=False).parse({"messages": value})
        return [part for message in record.messages for part in _of_message(message) if part[1]]
    return []


def _of_message(message: Message) -> list[Part]:
    calls = [(f"call of {call.name}", _as_text(call.arguments) or "()") for call in message.calls]
    return [("reasoning", message.reasoning), (message.role, message.content), *calls]


def _as_text(value: Any) -> str:
    """Unlike JSON, this leaves quotes and backslashes as they are, so that a search finds them."""
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_as_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    return _as_json(value)
