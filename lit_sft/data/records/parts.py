"""Parsing a message's content that is a list of *parts*: text, reasoning, tool calls and results.

OpenAI, Anthropic and ms-swift give each part a `type`. Bedrock and Gemini name a part's kind by its
key, as in {"toolUse": {...}}. Throughout, `name` says which field or message is being read, for
error messages.
"""

from dataclasses import dataclass, field
from typing import Any

from lit_sft.data.formats import jsonstream
from lit_sft.data.records.record import NOT_TEXT, BadRecord, Message, ToolCall
from lit_sft.data.records.tools import ARGUMENT_KEYS, read_calls, strip_result_tags
from lit_sft.data.records.values import as_text, as_text_or_json, first_value, has_value, is_blank

# The keys by which a message or a part says whether it is learned, and the values that say it is
LOSS_FLAGS = (
    "loss",
    "loss_mask",
    "loss_scale",
    "loss_weight",
    "train",
    "train_on_turn",
    "training",
    "weight",
)
FLAG_ON = ("true", "1", "1.0")

MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")

_KIND_BY_TYPE = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "tool_response"), "result"),
    "redacted_thinking": "opaque",  # encrypted, so there is no text to learn
}
_KIND_BY_KEY = {
    "reasoningContent": "reasoning",
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), "call"),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), "result"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "media"),
    "cachePoint": "opaque",
}
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning", "refusal")
_ID_KEYS = ("id", "toolUseId", "tool_use_id", "tool_call_id", "call_id")
_TEXT_PART_KEYS = {"text", "thought", "thoughtSignature", "thought_signature"}  # Gemini's


@dataclass
class Content:
    """What the parts of one message hold."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[Message] = field(default_factory=list)


def is_parts(content: Any, may_be_data: bool) -> bool:
    """Whether content is a list of parts.

    `may_be_data` is for roles whose content can be any JSON, such as a tool's search results.
    There, objects with no `type` and with fields besides `text` are data, not parts.
    """
    if not (isinstance(content, list) and content and all(isinstance(p, dict) for p in content)):
        return False
    if not may_be_data or all(has_value(part.get("type")) for part in content):
        return True
    is_plain_text = all(
        "text" in part and _filled_keys(part) <= _TEXT_PART_KEYS for part in content
    )
    return is_plain_text or any(
        str(part.get("type")) in _KIND_BY_TYPE or _filled_keys(part) & _KIND_BY_KEY.keys()
        for part in content
    )


def read_parts(parts: list[Any], name: str) -> Content:
    content = Content()
    for part in parts:
        kind, body = _kind_and_body(part if isinstance(part, dict) else {"text": part}, name)
        if kind == "text":
            content.text += _part_text(body, name)
        elif kind == "reasoning":
            content.reasoning += _part_text(body.get("reasoningText") or body, name)
        elif kind == "call":
            content.calls += _part_calls(body, name)
        elif kind == "result":
            content.results.append(_part_result(body, name))
    return content


def only_text(value: Any, name: str) -> str:
    """The text of a system prompt or a tool result, which APIs also accept as a list of parts."""
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"] if isinstance(value["parts"], list) else [value["parts"]]
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return as_text(value, name)
    content = read_parts(value, name)
    if content != Content(content.text):
        raise BadRecord(f"the field {name!r} has a part that is not text. Move it to a message")
    return content.text


def tool_result(content: Any, given_id: Any, tool: Any, name: str) -> Message:
    if isinstance(content, bool):
        content = jsonstream.dumps(content)
    text = strip_result_tags(as_text_or_json(content, name))
    return Message("tool", text, call_id=as_text(given_id, name), tool_name=as_text(tool, name))


def _filled_keys(part: dict[str, Any]) -> set[str]:
    """Data that has been through a table pads each part with the others' keys, as nulls."""
    return {key for key, value in part.items() if has_value(value)}


def _kind_and_body(part: dict[str, Any], name: str) -> tuple[str, dict[str, Any]]:
    for flag in _filled_keys(part).intersection(LOSS_FLAGS):
        if str(part[flag]).lower() not in FLAG_ON:
            raise BadRecord(
                f"{name} has a part with {flag} = {str(part[flag])[:20]}, but an answer is learned "
                "entirely or not at all. Remove that flag, or put it on the message"
            )
    label, body = part.get("type"), part
    if not is_blank(label):
        kind = _KIND_BY_TYPE.get(str(label))
    elif label := next((key for key in _KIND_BY_KEY if key in _filled_keys(part)), None):
        kind, body = _KIND_BY_KEY[label], part[label]
    elif has_value(part.get("text")) or _filled_keys(part) <= _TEXT_PART_KEYS:
        kind = "reasoning" if part.get("thought") else "text"
    else:
        kind, label = None, min(_filled_keys(part))
    if kind == "media" or _is_media(str(label)):
        raise BadRecord(f"{name} has a part of the type {label!r}: {NOT_TEXT}. Remove that part")
    if kind is None or not isinstance(body, dict):
        raise BadRecord(
            f"{name} has a part of the type {label!r}, which is not text, thinking, tool_use or "
            "tool_result. Remove that part. If the content is JSON data, write it as a string"
        )
    return kind, body


def _is_media(label: str) -> bool:
    return label in MEDIA_KEYS or label.endswith(("_image", "_audio", "_url"))


def _part_text(body: Any, name: str) -> str:
    return as_text(first_value(body, _TEXT_KEYS) if isinstance(body, dict) else body, name)


def _part_calls(body: dict[str, Any], name: str) -> tuple[ToolCall, ...]:
    if is_blank(body.get("name")):  # the call is inside the part, often as JSON text
        inner = first_value(body, (*_TEXT_KEYS, "function", "tool_call"))
        return read_calls(inner or [body], name)
    call = {
        "name": body["name"],
        "arguments": first_value(body, ARGUMENT_KEYS),
        "id": first_value(body, _ID_KEYS),
    }
    return read_calls([call], name)


def _part_result(body: dict[str, Any], name: str) -> Message:
    content = first_value(body, ("response", "output", *_TEXT_KEYS))
    if "toolUseId" in body and isinstance(content, list):  # Bedrock's parts may hold JSON
        content = [
            {"text": jsonstream.dumps(part["json"])}
            if isinstance(part, dict) and part.get("json") is not None
            else part
            for part in content
        ]
    if is_parts(content, may_be_data="toolUseId" not in body):
        content = only_text(content, name)
    return tool_result(content, first_value(body, _ID_KEYS), body.get("name"), name)
