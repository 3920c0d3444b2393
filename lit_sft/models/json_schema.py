"""Checking that llguidance can enforce a JSON schema, before any model is loaded."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from lit_sft.errors import require

MAX_SCHEMA_CHARACTERS = 100_000
_MAX_DEPTH = 64  # of the objects and lists in a schema
# Indented JSON is allowed, but a model that wants to write something else cannot stall on spaces.
_WHITE_SPACE = r" |\n[ \t]{0,24}"

Schema = dict[str, Any]


def as_lark(schema: Schema, lenient: bool = False) -> str:
    """The schema in llguidance's syntax. With `lenient`, unsupported keywords are ignored."""
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def check_schema(schema: Any, name: str) -> None:
    """Refuse a schema that cannot be enforced. `name` is what the message calls the schema."""
    require(isinstance(schema, dict), f"{name} is not a JSON object. Give a JSON schema.")
    problem = why_unenforceable(schema)
    require(not problem, f"{name} cannot be enforced: {problem}. Change that part of the schema.")


def why_unenforceable(schema: Schema, lenient: bool = False) -> str | None:
    level: list[Any] = [schema]
    for _ in range(_MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        return f"it is nested over {_MAX_DEPTH} levels deep"
    try:
        size = len(json.dumps(schema, ensure_ascii=False, allow_nan=False).encode().decode())
    except (TypeError, ValueError) as error:  # such as a date from YAML, or a lone surrogate
        return f"it is not JSON ({error})"
    if size > MAX_SCHEMA_CHARACTERS:
        return f"it has {size:,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}"
    return _compile_error(as_lark(schema, lenient))


@lru_cache(16)  # a run's schema is checked with each copy of its settings
def _compile_error(rule: str) -> str | None:
    message = LLMatcher.validate_grammar(f"start: {rule}")
    return short_error(message) if message else None


def short_error(message: str) -> str:
    """llguidance's message without its excerpt of the grammar, which the user has not written."""
    message = re.split(r"\n\s*\d+ \| ", message)[0].rpartition("JSON schema: ")[2]
    message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf", message)
    return " ".join(message.split())[:300].rstrip(".")
