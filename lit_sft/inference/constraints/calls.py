"""The grammar of tool calls, in the syntax that `CallSyntax` has found in the chat template."""

import re
from typing import Any

from lit_sft.data.chat.calls import IDENTIFIER, CallSyntax, is_raw_text
from lit_sft.data.records.record import Tools
from lit_sft.errors import UserError, require
from lit_sft.inference.constraints.lark import Lark, quoted
from lit_sft.models.json_schema import Schema, check_schema, why_unenforceable

_ANY_OBJECT: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}
_FIRST_TAG = re.compile(r"\s*<[^<>]*>")
# Some templates write each argument between tags, and strings without quotes. llguidance's JSON
# grammar then sees neither the object of arguments nor the strings, so it cannot enforce these
# keywords on them.
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_OBJECT_KEYWORDS = _COMBINING | {"enum", "const", "minProperties", "maxProperties"}
_STRING_KEYWORDS = _COMBINING | {"pattern", "format", "minLength", "maxLength"}


def calls_after_first_word(lark: Lark, syntax: CallSyntax, tools: Tools, is_parallel: bool) -> str:
    """An expression for calls of these tools. The caller puts `syntax.first_word` before it."""
    calls = _CallRules(lark, syntax, is_parallel)
    functions = [tool["function"] for tool in tools]
    last = lark.one_of(calls.call(function, has_next=False) for function in functions)
    last += " " + lark.optional("\n")  # some templates end every call with a line break
    opener = lark.frame(syntax.delimiters.opener.lstrip().removeprefix(syntax.first_word))
    if not calls.may_repeat:
        return f"{opener} {last}"
    earlier = lark.one_of(calls.call(function, has_next=True) for function in functions)
    return f"{opener} {earlier}* {last}"


class _CallRules:
    """Writes the rules for one call of a tool.

    A `strict` tool's arguments fit its schema. Any other tool's arguments fit as much of the schema
    as can be enforced.
    """

    def __init__(self, lark: Lark, syntax: CallSyntax, is_parallel: bool) -> None:
        self._lark, self._delimiters, self._is_json = lark, syntax.delimiters, syntax.is_json
        self.may_repeat = is_parallel and syntax.delimiters.after_value.next_call is not None
        self._schemas: dict[tuple[str, ...], str] = {}  # each is compiled once

    def call(self, function: dict[str, Any], has_next: bool) -> str:
        """From the tool's name to the end of the calls, or to the name in the next call."""
        name, delimiters, frame = function["name"], self._delimiters, self._lark.frame
        _check_identifier(name, "The tool's name")
        schema, is_strict = _parameters(function), bool(function.get("strict"))
        ending = delimiters.after_value.choose(has_next)
        if self._is_json:
            arguments = self._json((name,), schema, is_strict)
            return f"{quoted(name)} {frame(delimiters.after_name)} {arguments} {frame(ending)}"
        bare_ending = frame(delimiters.after_bare_name.choose(has_next))
        tagged = self._tagged(name, schema, is_strict, ending)
        options = [f"{frame(delimiters.after_name)} {tagged}"] if tagged else []
        options += [] if schema.get("required") else [bare_ending]
        return f"{quoted(name)} {self._lark.one_of(options)}"

    def _json(self, key: tuple[str, ...], schema: Schema, is_strict: bool) -> str:
        if key not in self._schemas:
            self._schemas[key] = self._lark.json(schema, lenient=not is_strict)
        return self._schemas[key]

    def _tagged(self, tool: str, schema: Schema, is_strict: bool, ending: str) -> str | None:
        """One or more arguments in the schema's order, then `ending`. None if the tool has none."""
        lark, delimiters = self._lark, self._delimiters
        if is_strict:
            _refuse_keywords(schema, _OBJECT_KEYWORDS, tool)
        required = schema.get("required", [])
        properties = schema.get("properties", {})
        keys = [*properties, *(key for key in required if key not in properties)]
        tag = _FIRST_TAG.match(delimiters.next_key)
        if not (tag and ending.startswith(tag[0])):
            raise UserError("This chat template's calls cannot be enforced. Use tool_choice auto.")
        next_key, end = (lark.frame(text[tag.end() :]) for text in (delimiters.next_key, ending))

        # Build the rule from the last argument backwards. `later` is the rule for the arguments
        # after this one, and `may_end` says whether all of those are optional.
        later, may_end = None, True
        for key in reversed(keys):
            _check_identifier(key, f"In the tool {tool}, the argument")
            value = self._value(tool, schema, key, is_strict, tag[0])
            after = ([f"{next_key} {later}"] if later else []) + ([end] if may_end else [])
            options = [f"{quoted(key)} {value} {lark.one_of(after)}"]
            later = lark.one_of(options + ([later] if later and key not in required else []))
            may_end = may_end and key not in required
        return later

    def _value(self, tool: str, schema: Schema, key: str, is_strict: bool, tag: str) -> str:
        """From the end of an argument's key to the end of the `tag` that closes its value."""
        lark, after_key = self._lark, self._delimiters.after_key
        own = schema.get("properties", {}).get(key, {})
        if is_raw_text(own):
            if is_strict:
                _refuse_keywords(own, _STRING_KEYWORDS, tool)
            listed = [own["const"]] if "const" in own else own.get("enum", [])
            if not (texts := [text for text in listed if isinstance(text, str) and text]):
                return lark.text_between(after_key, tag.strip())
            value = lark.one_of(map(quoted, texts))
        else:
            value = self._json((tool, key), _argument_schema(schema, key), is_strict)
        return f"{lark.frame(after_key)} {value} {lark.frame(tag)}"


def _parameters(function: dict[str, Any]) -> Schema:
    schema = function.get("parameters", _NO_ARGUMENTS)
    if isinstance(schema, dict):
        schema = schema | _ANY_OBJECT
    if function.get("strict"):
        check_schema(schema, f"The schema of the tool {function['name']}")
    elif not isinstance(schema, dict) or why_unenforceable(schema, lenient=True):
        return _ANY_OBJECT
    return schema


def _argument_schema(schema: Schema, key: str) -> Schema:
    """One argument's schema. It holds the tool's entire schema, into which its $refs point."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        result = {name: moved(item) for name, item in value.items()}
        if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
            result["$ref"] = f"#/$defs/tool{target[1:]}"
        return result

    if key not in schema.get("properties", {}):
        return {}
    return {"$ref": f"#/$defs/tool/properties/{key}", "$defs": {"tool": moved(schema)}}


def _check_identifier(name: str, what: str) -> None:
    require(
        IDENTIFIER.fullmatch(name),
        f"{what} {name[:80]!r} cannot be read in a call. Use letters, digits, _, . and - only.",
    )


def _refuse_keywords(schema: Schema, keywords: set[str], tool: str) -> None:
    if found := sorted(keywords & schema.keys()):
        raise UserError(
            f"The tool {tool} cannot be strict: this chat template writes arguments between tags, "
            f"where its {found[0]} cannot be enforced. Remove {found[0]}, or strict."
        )
