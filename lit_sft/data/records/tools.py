"""Parsing tool definitions and tool calls, in the formats of ShareGPT and the common APIs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lit_sft.data.records.record import BadRecord, Message, ToolCall, Tools
from lit_sft.data.records.values import as_json, as_text, describe_type, first_value, has_value

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
# Bedrock and Gemini wrap tools in objects with these keys.
_WRAPPERS = ("tools", "toolSpec", "functionDeclarations", "function_declarations")
# These keys configure an API, and the model never sees them.
_API_SETTINGS = ("cache_control", "cachePoint", "functionCallingConfig")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


def read_tools(value: Any, name: str) -> Tools:
    """The tool definitions in a field, converted to OpenAI's format."""
    tools = []
    for tool in _unwrapped(value, name):
        function = _function_of(tool)
        if not isinstance(function.get("name"), str):
            raise BadRecord(
                f"the field {name!r} is not a JSON list of tools. Give each a name, a description "
                "and parameters"
            )
        function = {
            "parameters" if key in _SCHEMAS else key: item
            for key, item in function.items()
            if key not in ("type", *_API_SETTINGS) and (item is not None or key not in _SCHEMAS)
        }
        if isinstance(schema := function.get("parameters"), dict) and schema.keys() == {"json"}:
            function["parameters"] = schema["json"] if "inputSchema" in tool else schema
        if isinstance(function.get("parameters"), str):
            function["parameters"] = as_json(function["parameters"], name)
        tools.append({"type": "function", "function": _without_null_keys(function)})
    return tuple(tools)


def _unwrapped(value: Any, name: str) -> Iterator[Any]:
    for entry in _as_items(value, name):
        if not isinstance(entry, dict) or has_value(entry.get("name")):
            yield entry
        elif inner := first_value(entry, _WRAPPERS):
            yield from _unwrapped(inner, name)
        elif not all(key in _API_SETTINGS or not has_value(entry[key]) for key in entry):
            yield entry


def merge_tools(tools: Tools, more: Tools) -> Tools:
    """A record may define tools in several fields, and may repeat a definition."""
    known = {tool["function"]["name"]: tool for tool in tools}
    for tool in more:
        if known.get(name := tool["function"]["name"], tool) != tool:
            raise BadRecord(f"it has two different definitions of the tool {name!r}. Keep one")
    return (*tools, *(tool for tool in more if tool["function"]["name"] not in known))


def _without_null_keys(value: Any) -> Any:
    """Data that has been through a table pads each tool with the others' keys, as nulls."""
    if not isinstance(value, dict):
        return value
    return {
        key: _without_null_keys(item)
        for key, item in value.items()
        if item is not None or key in ("default", "const")
    }


def without_null_arguments(messages: list[Message], tools: Tools) -> list[Message]:
    """Remove null arguments that the tool does not declare. They are a table's padding."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def cleaned(call: ToolCall) -> ToolCall:
        schema = schemas.get(call.name)
        if not isinstance(schema, dict):
            return call
        declared = schema.get("properties") or schema
        arguments = {k: v for k, v in call.arguments.items() if v is not None or k in declared}
        return replace(call, arguments=arguments)

    return [replace(message, calls=tuple(map(cleaned, message.calls))) for message in messages]


def read_calls(value: Any, name: str) -> tuple[ToolCall, ...]:
    """The tool calls in a field, with the ids that the record gives them, if any."""
    if isinstance(value, str) and value and not _TAGGED_CALL.sub("", value):
        return sum((read_calls(text, name) for text in _TAGGED_CALL.findall(value)), ())
    return tuple(_read_call(call, name) for call in _as_items(value, name))


def _read_call(call: Any, name: str) -> ToolCall:
    function = _function_of(call)
    unknown = function.keys() - {"name", "id", "type", "index", *ARGUMENT_KEYS}
    if not function.get("name") or any(has_value(function[key]) for key in unknown):
        raise BadRecord(
            f'{name} has a tool call that is not {{"name": ..., "arguments": ...}}. Correct it'
        )
    given = first_value(function, ARGUMENT_KEYS)
    arguments = {} if given is None else as_json(given, name)
    if not isinstance(arguments, dict):
        raise BadRecord(
            f"{name} calls a tool with arguments that are {describe_type(arguments)}. Make them a "
            "JSON object"
        )
    return ToolCall(as_text(function["name"], name), arguments, as_text(call.get("id"), name))


def strip_result_tags(text: str) -> str:
    """Some data sets keep <tool_response> around a result. The chat template adds its own tags."""
    results = _TAGGED_RESULT.findall(text)
    return results[0] if len(results) == 1 and _TAGGED_RESULT.fullmatch(text.strip()) else text


def _function_of(entry: Any) -> dict[str, Any]:
    """OpenAI nests the fields of a tool or call under `function`. Empty if that is no mapping."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) else {}


def _as_items(value: Any, name: str) -> list[Any]:
    value = as_json(value, name)
    if not has_value(value):
        return []
    return value if isinstance(value, list) else [value]
