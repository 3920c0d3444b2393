"""Scores for answers that are right or wrong, such as a class or an extracted record."""

import json
from decimal import Decimal
from typing import Any, NoReturn

from lit_sft.console import warn_once
from lit_sft.metrics.text import MeanOverRecords

# Python's parser gives up on very deep nesting, and Decimal on an exponent of 19 digits.
_NOT_JSON = (ValueError, RecursionError, ArithmeticError)


class ExactMatch(MeanOverRecords):
    """The same text, apart from white space at its ends."""

    names = ("exact-match",)

    def of_record(self, prediction: str, reference: str) -> list[float]:
        return [prediction.strip() == reference.strip()]


class JsonValid(MeanOverRecords):
    """The entire prediction is one JSON value."""

    names = ("json-valid",)

    def of_record(self, prediction: str, reference: str) -> list[float]:
        return [_is_json(prediction)]


class JsonMatch(MeanOverRecords):
    """The same JSON value, whatever the spacing, the escapes and the order of keys."""

    names = ("json-match",)

    def of_record(self, prediction: str, reference: str) -> list[float]:
        if not _is_json(reference):
            warn_once(
                "Some references are not JSON, so json-match is 0 for them whatever the model "
                "writes. Correct those records, or read json-match by source."
            )
            return [False]
        try:
            return [_parse(prediction) == _parse(reference)]
        except _NOT_JSON:
            return [False]


def _parse(text: str) -> Any:
    return json.loads(
        text.strip(),
        parse_int=_number,
        parse_float=_number,
        parse_constant=_refuse,
        object_pairs_hook=_with_repeats,
    )


def _number(spelling: str) -> tuple[str, Decimal]:
    """An exact number. The tag keeps 1 and 0 from equalling true and false, as Python's do."""
    return "number", Decimal(spelling)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")  # only Python's parser accepts NaN and Infinity


def _with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, list[Any]]:
    """Keep all values of a repeated key, so that a second guess cannot hide the first."""
    values: dict[str, list[Any]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return values


def _is_json(text: str) -> bool:
    try:
        _parse(text)
    except _NOT_JSON:
        return False
    return True
