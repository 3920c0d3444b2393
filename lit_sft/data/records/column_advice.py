"""Finds multiple-choice data whose answers, such as "B", point at options that no prompt shows.

One record cannot tell, as the answer 1 may stand beside any list. So the records of a file are
counted, and judged at its end.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from lit_sft.data.records.columns import LIKE_INPUT, Columns, Reference, is_metadata, is_template
from lit_sft.data.records.record import (
    BadRecord,
    Record,
    as_json,
    first_value,
    has_value,
    is_blank,
    plain,
)
from lit_sft.data.records.row_parser import RowParser

_OPTION_WORDS = "options?|opts?|choices?|endings?|candidates?|alternatives?|选项"
_NAMED_AS_OPTIONS = re.compile(rf"(.*[ _-])?({_OPTION_WORDS})([ _-]list)?")
# What may stand before the number of a column. Others, such as annotator1, are no options.
_STEM = re.compile(rf"(.*[ _-])?({_OPTION_WORDS}|op|answer|ans|sol|solution|response)|")
_OTHER_LIST = re.compile(r"(.*[ _-])?(tags|keywords|topics|categories|authors|sources|steps|ids)")
_IN_SERIES = re.compile(r"(.*?)[ _-]?\(?([a-z]|\d\d?)\)?")
# B, (b), 2, "B. seven", or several letters as in AC and "A, C"
_POINTER = re.compile(r"\(?([A-Za-z]|\d\d?)([.):]( .*)?)?|([A-H])(,? ?[A-H])+", re.DOTALL)
_MOST = 0.9  # a few answers of real data sets are broken


@dataclass(frozen=True)
class _Option:
    place: Reference
    label: str | Reference = ""  # the data's own, as the column's name or in a field beside it
    text: str = field(default="", compare=False)


@dataclass
class _Evidence:
    """For one list, or one series of columns, over the records that have it."""

    is_named_as_options: bool
    options: list[_Option] = field(default_factory=list)  # the most that a record has
    fewest: int = 1 << 30
    records: int = 0
    pointing: int = 0  # records whose answer is the letter or the number of an option
    spelt_out: int = 0  # of those, the ones whose answer is also the text of an option
    hidden: int = 0  # of those, the ones whose prompt lacks an option
    labels: set[str] = field(default_factory=set)  # that the answers use
    example: str = ""


@dataclass(frozen=True)
class HiddenOptions:
    columns: list[str]
    example: str  # an answer
    lines: str  # of a template that shows the options


class OptionFinder:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._in_templates = {_place(reference) for reference in columns.references}
        self._evidence: dict[str, _Evidence] = {}
        self._records = 0

    def add(self, record: Record) -> None:
        if record.is_text or not record.messages[-1].learned:
            return
        self._records += 1
        answer = record.messages[-1].content.strip()
        for name, is_named, options in _option_sets(self._columns.other_fields(record.fields)):
            evidence = self._evidence.setdefault(name, _Evidence(is_named))
            evidence.records += 1
            evidence.options = max(evidence.options, options, key=len)
            evidence.fewest = min(evidence.fewest, len(options))
            if label := _label_meant(answer, options):
                evidence.pointing += 1
                evidence.labels.add(label)
                evidence.example = evidence.example or answer[:20]
                evidence.spelt_out += any(answer == option.text for option in options)
                prompt = "\n".join(message.content for message in record.messages[:-1])
                evidence.hidden += not all(
                    self._is_in_template(option) or option.text in prompt for option in options
                )

    def hidden(self) -> HiddenOptions | None:
        for evidence in self._evidence.values():
            if self._is_hidden(evidence):
                columns = list(dict.fromkeys(option.place.column for option in evidence.options))
                return HiddenOptions(columns, evidence.example, "\n".join(self._lines(evidence)))
        return None

    def _is_in_template(self, option: _Option) -> bool:
        """By itself, or as a part of its entire list."""
        place = _place(option.place)
        return any(place[:length] in self._in_templates for length in range(1, len(place) + 1))

    def _is_hidden(self, evidence: _Evidence) -> bool:
        if evidence.pointing < _MOST * evidence.records or evidence.spelt_out == evidence.pointing:
            return False
        if any(map(self._is_in_template, evidence.options)):
            return evidence.hidden > 0
        # A list of another name must look like options throughout the file.
        is_regular = evidence.pointing == self._records and evidence.fewest == len(evidence.options)
        is_telling = len(evidence.labels) > 1 or not evidence.example.isdecimal()
        if not (evidence.is_named_as_options or (is_regular and is_telling)):
            return False
        # Where most prompts have the options, the others have them in another spelling.
        return 2 * evidence.hidden > evidence.pointing

    def _lines(self, evidence: _Evidence) -> Iterator[str]:
        for index, option in enumerate(evidence.options):
            if self._is_in_template(option):
                continue
            is_optional = index >= evidence.fewest
            place = replace(option.place, is_optional=is_optional)
            if len(evidence.options) == 1:
                yield str(place)
            elif isinstance(option.label, Reference):
                yield f"{replace(option.label, is_optional=is_optional)}. {place}"
            else:
                yield f"{_label_to_show(index, evidence)}. {place}"


def _place(reference: Reference) -> tuple[str, ...]:
    return tuple(map(plain, (reference.column, *reference.steps)))


def _label_meant(answer: str, options: list[_Option]) -> str:
    """The letter, number or name by which the answer points at an option, if it does."""
    if any(isinstance(o.label, str) and plain(o.label) == plain(answer) for o in options):
        return answer
    if not (pointer := _POINTER.fullmatch(answer)):
        return ""
    label = pointer[1] or pointer[4]
    count = len(options) if len(options) > 1 else 10  # one text may hold all the options
    if label.isdecimal():
        return label if int(label) <= count else ""
    return label if label.lower() in ascii_lowercase[:count] else ""


def _label_to_show(index: int, evidence: _Evidence) -> str:
    """In the style of the answers."""
    own = [str(option.label) for option in evidence.options]
    if set(map(plain, evidence.labels)) <= set(map(plain, own)) and len(evidence.example) > 1:
        return own[index]
    if not all(label.isdecimal() for label in evidence.labels):
        letter = ascii_lowercase[index % 26]
        return letter if all(label.islower() for label in evidence.labels) else letter.upper()
    numbers = set(map(int, evidence.labels))
    starts_at_one = 0 not in numbers and (len(own) in numbers or own[0].endswith("1"))
    return str(index + starts_at_one)


def _option_sets(fields: dict[str, Any]) -> Iterator[tuple[str, bool, list[_Option]]]:
    """Each with its name, and whether that name already says that these are options."""
    for keys in _series(tuple(fields)):
        options = [_Option(Reference(key), key, _text(fields[key])) for key in keys]
        while options and not options[-1].text:
            options.pop()
        if len(options) > 1:
            yield keys[0], True, options
    for key, value in fields.items():
        is_named = bool(_NAMED_AS_OPTIONS.fullmatch(plain(key)))
        if not is_named and (is_metadata(key) or _OTHER_LIST.fullmatch(plain(key))):
            continue
        if isinstance(value, str) and value.startswith(("[", "{")):  # JSON in a table's cell
            with suppress(BadRecord):
                value = as_json(value, key)
        if is_named and isinstance(value, str) and value.strip():
            yield key, True, [_Option(Reference(key), text=value.strip())]
            continue
        options = _elements(key, value)
        has_words = any(character.isalpha() for o in options[:2] for character in o.text)
        if len(options) > 1 and (is_named or has_words):
            yield key, is_named, options


@lru_cache
def _series(keys: tuple[str, ...]) -> list[list[str]]:
    """Columns such as A, B and C, or ending0 and ending1."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if found := _IN_SERIES.fullmatch(plain(key)):
            by_stem[found[1]][found[2]] = key
    series = []
    for stem, columns in by_stem.items():
        first = 0 if "0" in columns else 1
        numbers = [str(first + n) for n in range(len(columns))] if _STEM.fullmatch(stem) else []
        for labels in (ascii_lowercase, numbers):
            length = next((n for n, own in enumerate(labels) if own not in columns), len(labels))
            if length > 1:
                series.append([columns[label] for label in labels[:length]])
    return series


def _elements(key: str, value: Any) -> list[_Option]:
    """Of ["x", ...], [{"label": "A", "text": "x"}, ...], {"A": "x", ...} or {"text": ["x"]}."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        return [
            _Option(
                Reference(key, ("text", str(n))),
                Reference(key, ("label", str(n))) if "label" in value else "",
                _text(text),
            )
            for n, text in enumerate(value["text"])
        ]
    if isinstance(value, dict):
        labels = next(iter(_series(tuple(value))), [])
        options = [_Option(Reference(key, (own,)), own, _text(value[own])) for own in labels]
        return [option for option in options if option.text]
    if not isinstance(value, list) or len(value) > len(ascii_lowercase):
        return []
    options = []
    for n, item in enumerate(value):
        if not isinstance(item, dict):
            options.append(_Option(Reference(key, (str(n),)), text=_text(item)))
        elif text := first_value(item, ("text", "value")):
            inner = "text" if item.get("text") else "value"
            label = next((Reference(key, (str(n), k)) for k in ("label", "key") if k in item), "")
            options.append(_Option(Reference(key, (str(n), inner)), label, _text(text)))
    return options


def _text(value: Any) -> str:
    return "" if is_blank(value) else str(value).strip()


# The names that public data sets use, the most telling first
_ANSWERS = (
    *("answer", "target", "title", "headline", "summary", "highlights", "translation", "solution"),
    *("label", "category", "class", "intent", "sentiment", "answers", "answerkey", "答案", "标题"),
)
_QUESTIONS = ("question", "problem", "query", "text", "article", "document", "问题", "正文")
_CONTEXTS = ("context", "passage", "article", "document")


def guess_columns(
    rows: list[dict[str, Any]], given: Mapping[str, str], needs_answer: bool
) -> dict[str, str] | None:
    """`given`, corrected and completed from a file's first rows. None if they have too little."""
    keys = list(dict.fromkeys(key for row in rows for key in row if has_value(row[key])))
    guess = _with_names_corrected(given, keys)
    if guess is None:
        return None
    parser = RowParser(guess)
    found = parser.columns.known_fields(keys)
    free = [key for key in parser.columns.other_keys(keys) if not is_metadata(key)]
    free = [key for key in free if not parser.columns.is_in_template(key)]

    def take(names: tuple[str, ...]) -> str | None:
        key = next((key for name in names for key in free if plain(key) == name), None)
        if key:
            free.remove(key)
        return key

    for key in free:
        value = rows[0].get(key)
        if isinstance(value, list) and value and parser.dialogues.is_message(value[0]):
            return guess | {"messages": key}
    if "text" in guess or "messages" in found:
        return guess if guess != given else None
    answer = None if "output" in found else take(_ANSWERS)
    if not found & {"instruction", "input"}:
        texts = [key for key in free if isinstance(rows[0].get(key), str)]
        longest = max(texts, key=lambda key: sum(len(str(r.get(key))) for r in rows), default="")
        # Of a pair, the first is the question. Among more columns, length says more.
        is_pair = len(texts) == 2 and needs_answer and not answer and "output" not in found
        question = take((*_QUESTIONS, plain(texts[0] if is_pair else longest)))
        if not question:
            return None
        context = take(_CONTEXTS)
        guess |= {"instruction": question, "input": context} if context else {"input": question}
    elif "input" not in found and (context := take(LIKE_INPUT)):
        guess["input"] = context
    if needs_answer and "output" not in found:
        answer = answer or (free[-1] if free else None)
        if not answer:
            return None
        guess["output"] = answer
    return _with_options_if_hidden(guess, rows) if guess != given else None


def with_options(
    columns: Mapping[str, str], hidden: HiddenOptions, keys: list[str]
) -> dict[str, str] | None:
    """The mapping that puts the options after the question. None for dialogues."""
    matcher = Columns(columns)
    found = matcher.known_fields(keys)
    name = "input" if "input" in found else "instruction"
    if "messages" in found or name not in found:
        return None
    template = matcher.templates.get(name)
    question = template.source if template else Reference(matcher.key_of(name, keys))
    return {**columns, name: f"{question}\n{hidden.lines}"}


def _with_names_corrected(given: Mapping[str, str], keys: list[str]) -> dict[str, str] | None:
    """A column that the rows lack becomes the nearest that they have, or else is left to guess.
    None if a template names such a column, since only its author can correct that."""
    columns = Columns(given)
    present = set(map(plain, keys))
    if any(plain(r.column) not in present and not r.is_optional for r in columns.references):
        return None
    corrected = dict(given)
    for name, column in columns.mapped.items():
        if not is_template(column) and plain(column) not in present:
            del corrected[name]
            if close := difflib.get_close_matches(column, keys, n=1):
                corrected[name] = close[0]
    return corrected


def _with_options_if_hidden(guess: dict[str, str], rows: list[dict[str, Any]]) -> dict[str, str]:
    parser = RowParser(guess)
    finder = OptionFinder(parser.columns)
    for row in rows:
        with suppress(BadRecord):  # the user hears of it once the columns are right
            finder.add(parser.parse(row))
    hidden = finder.hidden()
    return (hidden and with_options(guess, hidden, list(rows[0]))) or guess
