"""Reading a field's value as the text, list or object that it should be, or raising BadRecord."""

import math
from collections.abc import Iterable
from typing import Any

from lit_sft.data.formats import jsonstream
from lit_sft.data.records.record import BadRecord

_RATINGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def lowered(name: str) -> str:
    """Field names match regardless of case and surrounding space."""
    return name.strip().lower()


def describe_type(value: Any) -> str:
    names = {list: "a list", dict: "an object", str: "a string", bool: "true or false"}
    return names.get(type(value)) or repr(value)[:40]


def is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # pandas' empty cell
    return value is None or value == "" or is_nan


def has_value(value: Any) -> bool:
    """False for what tables write in place of a missing list or object: null, "", [] or "[]"."""
    if isinstance(value, dict):
        return any(map(has_value, value.values()))
    return not is_blank(value) and value not in ([], "[]")


def first_value(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if not is_blank(fields.get(key))), None)


def as_text(value: Any, name: str) -> str:
    """The value as a string. Here and below, `name` is the field to name in an error."""
    if is_blank(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"the field {name!r} is {describe_type(value)}. Make it a string")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRecord(f"the field {name!r} has half a character, {half}. Remove it") from error
    return text


def as_text_or_json(value: Any, name: str) -> str:
    return as_text(jsonstream.dumps(value) if isinstance(value, dict | list) else value, name)


def as_rating(value: Any) -> bool | None:
    """Whether the value says good or bad, as JSON or a table writes that. None if it does not."""
    return _RATINGS.get(lowered(str(value))) if isinstance(value, str | int | float) else None


def as_json(value: Any, name: str) -> Any:
    """Parse a string if it holds JSON, as a table's cell may. Other values are left unchanged."""
    if isinstance(value, str):
        try:
            value = jsonstream.loads(value)
        except ValueError:
            return value
    if isinstance(value, dict | list):
        as_text_or_json(value, name)  # refuses a lone surrogate anywhere inside
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        value = as_json(value, name)
    if not isinstance(value, list):
        raise BadRecord(f"the field {name!r} is {describe_type(value)}. Make it a JSON list")
    return value
