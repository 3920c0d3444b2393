"""A message's content as a list of typed parts, which APIs allow in place of text."""

from typing import Any

from lit_sft.data.records import NOT_TEXT, BadRecord
from lit_sft.data.values import as_text, first_value, has_value

MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

_TEXT = ("text", "input_text", "output_text")
_REASONING = ("thinking", "reasoning", "reasoning_text")
_TOOL = ("tool_use", "tool_result")
_TEXT_KEYS = ("text", "value", "content", "thinking")


def is_parts(content: Any, may_be_data: bool) -> bool:
    """`may_be_data` is for a role whose content can be any JSON, such as a tool's search hits.
    There, an object with other fields beside `text` is data, and no part."""
    if not (isinstance(content, list) and content):
        return False
    return all(isinstance(part, dict) and _is_part(part, may_be_data) for part in content)


def text_and_reasoning(parts: list[dict[str, Any]], name: str) -> tuple[str, str]:
    text, reasoning = "", ""
    for part in parts:
        kind = part.get("type")
        if _is_media(kind):
            raise BadRecord(f"{name} has a part of the type {kind!r}: {NOT_TEXT}. Remove that part")
        if kind in _TOOL:
            raise BadRecord(
                f"{name} has a part of the type {kind!r}. Write a call as tool_calls, and its "
                "result as a message with the role tool"
            )
        piece = as_text(first_value(part, _TEXT_KEYS), name)
        if kind in _REASONING:
            reasoning += piece
        else:
            text += piece
    return text, reasoning


def _is_part(part: dict[str, Any], may_be_data: bool) -> bool:
    kind = part.get("type")
    if kind in (*_TEXT, *_REASONING, *_TOOL) or _is_media(kind):
        return True
    has_more = any(has_value(value) for key, value in part.items() if key != "text")
    return "text" in part and not (may_be_data and has_more)


def _is_media(kind: Any) -> bool:
    return kind in MEDIA or str(kind).endswith(("_image", "_audio", "_url"))
