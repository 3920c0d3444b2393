"""Guessing a value of `data.columns` for a file whose columns have unknown names.

A guess is only ever proposed in an error message. It is never applied without the user.
"""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lit_sft.data.records.column_templates import is_template
from lit_sft.data.records.columns import LIKE_INPUT, Columns, is_metadata
from lit_sft.data.records.hidden_options import HiddenOptionDetector, with_options
from lit_sft.data.records.record import BadRecord, RecordKind
from lit_sft.data.records.row_parser import RowParser
from lit_sft.data.records.values import as_rating, has_value, lowered

# The column names that public data sets use, the most reliable first
_TEXT_ANSWERS = ("answer", "target", "title", "headline", "summary", "highlights", "translation")
_CLASS_ANSWERS = ("label", "category", "class", "intent", "sentiment")
_ANSWERS = (*_TEXT_ANSWERS, "solution", *_CLASS_ANSWERS, "answers", "answerkey", "答案", "标题")
_QUESTIONS = ("question", "problem", "query", "text", "article", "document", "问题", "正文")
_CONTEXTS = ("context", "passage", "article", "document")


def guess_columns(
    rows: list[dict[str, Any]], given: Mapping[str, str], needs_answer: bool
) -> dict[str, str] | None:
    """The mapping `given`, corrected and completed from a file's first rows, or None."""
    keys = list(dict.fromkeys(key for row in rows for key in row if has_value(row[key])))
    guess = _correct_names(given, keys)
    if guess is None:
        return None
    parser = RowParser(guess)
    found = parser.columns.fields_in(keys).keys()
    unused = [key for key in parser.columns.unused_keys(keys) if not is_metadata(key)]

    def take(names: tuple[str, ...]) -> str | None:
        key = next((key for name in names for key in unused if lowered(key) == name), None)
        if key:
            unused.remove(key)
        return key

    for key in unused:
        value = rows[0].get(key)
        if isinstance(value, list) and value and parser.dialogues.is_message(value[0]):
            return guess | {"messages": key}
    if "text" in guess or "messages" in found:
        return guess if guess != given else None
    answer = None if "output" in found else take(_ANSWERS)
    if not found & {"instruction", "input"}:
        texts = [key for key in unused if isinstance(rows[0].get(key), str)]
        longest = max(texts, key=lambda key: sum(len(str(r.get(key))) for r in rows), default="")
        # The question is the first of two text columns, or the longest of more than two.
        is_pair = len(texts) == 2 and needs_answer and not answer and "output" not in found
        question = take((*_QUESTIONS, lowered(texts[0] if is_pair else longest)))
        if not question:
            return None
        context = take(_CONTEXTS)
        guess |= {"instruction": question, "input": context} if context else {"input": question}
    elif "input" not in found and (context := take(LIKE_INPUT)):
        guess["input"] = context
    if needs_answer and "output" not in found:
        answer = answer or (unused[-1] if unused else None)
        if not answer:
            return None
        guess["output"] = answer
    return _add_hidden_options(guess, rows) if guess != given else None


def guess_preference_columns(
    rows: list[dict[str, Any]], given: Mapping[str, str], kind: RecordKind
) -> dict[str, str] | None:
    """`guess_columns` for preference data. The first of two answers is taken as the chosen one."""
    columns, keys = Columns(given, reads_preferences=True), list(rows[0])
    found = columns.fields_in(keys)
    unused = [key for key in columns.unused_keys(keys) if not is_metadata(key)]
    flags = [key for key in unused if all(as_rating(row.get(key)) is not None for row in rows)]
    texts = [k for k in unused if k not in flags and isinstance(rows[0][k], str | list | dict)]
    wanted = ["chosen", "rejected"]
    guess = dict(given)
    if kind == "ratings" and not found.keys() & wanted and ("label" in found or len(flags) == 1):
        wanted = ["output"]
        guess |= {} if "label" in found else {"label": flags[0]}
    elif "output" in found:
        wanted = ["rejected"]
    if not found.keys() & {"instruction", "input", "messages"}:
        wanted.insert(0, "input")
        texts.sort(key=lambda key: lowered(key) not in _QUESTIONS)
    missing = [name for name in wanted if name not in found]
    if len(missing) != len(texts):
        return None
    guess |= dict(zip(missing, texts, strict=True))
    return guess if guess != given else None


def _correct_names(given: Mapping[str, str], keys: list[str]) -> dict[str, str] | None:
    """Replace each mapped column that the rows lack by the closest name, or else drop it. Returns
    None if a template names such a column, since only its author can correct that."""
    columns = Columns(given)
    present = set(map(lowered, keys))
    if any(lowered(r.column) not in present and not r.is_optional for r in columns.references):
        return None
    corrected = dict(given)
    for name, column in columns.mapped.items():
        if not is_template(column) and lowered(column) not in present:
            del corrected[name]
            if close := difflib.get_close_matches(column, keys, n=1):
                corrected[name] = close[0]
    return corrected


def _add_hidden_options(guess: dict[str, str], rows: list[dict[str, Any]]) -> dict[str, str]:
    parser = RowParser(guess)
    detector = HiddenOptionDetector(parser.columns)
    for row in rows:
        with suppress(BadRecord):  # bad records are reported once the columns are right
            detector.add(parser.parse(row))
    hidden = detector.hidden()
    return (hidden and with_options(guess, hidden, list(rows[0]))) or guess
