"""Tool definitions and calls, in OpenAI's and in ShareGPT's spelling."""

from typing import Any

from lit_sft.data.records import BadRecord, ToolCall
from lit_sft.data.values import as_json, as_text, is_blank, kind


def read_tools(value: Any, name: str) -> tuple[dict[str, Any], ...]:
    tools = []
    for tool in _one_or_more(value, name):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise BadRecord(
                f"the field {name!r} is no JSON list of tools. Give each a name, a description "
                "and parameters"
            )
        function = {key: item for key, item in function.items() if key != "type"}
        if isinstance(function.get("parameters"), str):
            function["parameters"] = as_json(function["parameters"], name)
        tools.append({"type": "function", "function": function})
    return tuple(tools)


def read_calls(value: Any, name: str) -> tuple[ToolCall, ...]:
    """With the ids that the record gives them, if any."""
    calls = []
    for call in _one_or_more(value, name):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise BadRecord(
                f'{name} has a tool call that is not {{"name": ..., "arguments": ...}}. Correct it'
            )
        given = function.get("arguments", function.get("parameters"))
        arguments = {} if is_blank(given) else as_json(given, name)
        if not isinstance(arguments, dict):
            raise BadRecord(
                f"{name} calls a tool with arguments that are {kind(arguments)}, and no JSON "
                "object. Correct them"
            )
        tool = as_text(function["name"], name)
        calls.append(ToolCall(tool, arguments, as_text(call.get("id"), name)))
    return tuple(calls)


def _one_or_more(value: Any, name: str) -> list[Any]:
    value = as_json(value, name)
    if is_blank(value):
        return []
    return value if isinstance(value, list) else [value]
