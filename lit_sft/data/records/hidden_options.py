"""Detecting multiple-choice data whose answers, such as "B", point at options that no prompt shows.

A model would learn to guess from such data, so it is refused, with a template that shows the
options.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from lit_sft.data.records.column_templates import Reference
from lit_sft.data.records.columns import Columns, is_metadata
from lit_sft.data.records.record import BadRecord, Record
from lit_sft.data.records.values import as_json, first_value, is_blank, lowered

_OPTION_WORDS = "options?|opts?|choices?|endings?|candidates?|alternatives?|选项"
_NAMED_AS_OPTIONS = re.compile(rf"(.*[ _-])?({_OPTION_WORDS})([ _-]list)?")
# What may precede the number in a series of option columns. A series such as annotator1, annotator2
# is not one.
_STEM = re.compile(rf"(.*[ _-])?({_OPTION_WORDS}|op|answer|ans|sol|solution|response)|")
_NOT_OPTIONS = re.compile(r"(.*[ _-])?(tags|keywords|topics|categories|authors|sources|steps|ids)")
_IN_SERIES = re.compile(r"(.*?)[ _-]?\(?([a-z]|\d\d?)\)?")
# B, (b), 2, "B. seven", or several letters as in AC and "A, C"
_OPTION_LABEL = re.compile(r"\(?([A-Za-z]|\d\d?)([.):]( .*)?)?|([A-H])(,? ?[A-H])+", re.DOTALL)
_MIN_SHARE = 0.9  # of answers that point at an option; real data sets have a few broken ones


@dataclass(frozen=True)
class _Option:
    reference: Reference
    label: str | Reference = ""  # the data's own label: a column's name, or a field beside the text
    text: str = field(default="", compare=False)


@dataclass
class _Evidence:
    """Counts that tell whether one list, or one series of columns, holds hidden options."""

    is_named_as_options: bool
    options: list[_Option] = field(default_factory=list)  # of the record that has the most
    fewest: int = 1 << 30  # the fewest options that a record has
    records: int = 0
    pointing: int = 0  # records whose answer is the letter or the number of an option
    spelt_out: int = 0  # pointing records whose answer is also the text of an option
    hidden: int = 0  # pointing records whose prompt lacks an option
    labels: set[str] = field(default_factory=set)  # the labels that the answers use
    example: str = ""


@dataclass(frozen=True)
class HiddenOptions:
    columns: list[str]
    example: str  # an answer
    lines: str  # template lines that would show the options


class HiddenOptionDetector:
    """Finds options that answers point at, but prompts do not show.

    One record proves nothing, since the answer 1 may appear beside any list. So `add` all the
    records of a file, and then call `hidden`.
    """

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._in_templates = {_full_path(reference) for reference in columns.references}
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
            if label := _label_in_answer(answer, options):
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
                columns = list(dict.fromkeys(o.reference.column for o in evidence.options))
                return HiddenOptions(columns, evidence.example, "\n".join(self._lines(evidence)))
        return None

    def _is_in_template(self, option: _Option) -> bool:
        """Whether a template shows the option, or a list that contains it."""
        path = _full_path(option.reference)
        return any(path[:length] in self._in_templates for length in range(1, len(path) + 1))

    def _is_hidden(self, evidence: _Evidence) -> bool:
        if (
            evidence.pointing < _MIN_SHARE * evidence.records
            or evidence.spelt_out == evidence.pointing
        ):
            return False
        if any(map(self._is_in_template, evidence.options)):
            return evidence.hidden > 0
        # A list that is not named like options must look like options in every record.
        is_regular = evidence.pointing == self._records and evidence.fewest == len(evidence.options)
        is_distinctive = len(evidence.labels) > 1 or not evidence.example.isdecimal()
        if not (evidence.is_named_as_options or (is_regular and is_distinctive)):
            return False
        # If most prompts show the options, the others probably just spell them differently.
        return 2 * evidence.hidden > evidence.pointing

    def _lines(self, evidence: _Evidence) -> Iterator[str]:
        for index, option in enumerate(evidence.options):
            if self._is_in_template(option):
                continue
            is_optional = index >= evidence.fewest
            reference = replace(option.reference, is_optional=is_optional)
            if len(evidence.options) == 1:
                yield str(reference)
            elif isinstance(option.label, Reference):
                yield f"{replace(option.label, is_optional=is_optional)}. {reference}"
            else:
                yield f"{_label_to_show(index, evidence)}. {reference}"


def with_options(
    columns: Mapping[str, str], hidden: HiddenOptions, keys: list[str]
) -> dict[str, str] | None:
    """The mapping that shows the options after the question. None for dialogues."""
    matcher = Columns(columns)
    found = matcher.fields_in(keys)
    name = "input" if "input" in found else "instruction"
    if "messages" in found or name not in found:
        return None
    template = matcher.templates.get(name)
    question = template.source if template else Reference(found[name])
    return {**columns, name: f"{question}\n{hidden.lines}"}


def _full_path(reference: Reference) -> tuple[str, ...]:
    return tuple(map(lowered, (reference.column, *reference.path)))


def _label_in_answer(answer: str, options: list[_Option]) -> str:
    """The letter, number or name by which the answer points at an option, or ""."""
    if any(isinstance(o.label, str) and lowered(o.label) == lowered(answer) for o in options):
        return answer
    if not (match := _OPTION_LABEL.fullmatch(answer)):
        return ""
    label = match[1] or match[4]
    count = len(options) if len(options) > 1 else 10  # one text may hold all the options
    if label.isdecimal():
        return label if int(label) <= count else ""
    return label if label.lower() in ascii_lowercase[:count] else ""


def _label_to_show(index: int, evidence: _Evidence) -> str:
    """The label of an option, in the style that the answers use."""
    labels = [str(option.label) for option in evidence.options]
    uses_labels = set(map(lowered, evidence.labels)) <= set(map(lowered, labels))
    if uses_labels and len(evidence.example) > 1:
        return labels[index]
    if not all(label.isdecimal() for label in evidence.labels):
        letter = ascii_lowercase[index % 26]
        return letter if all(label.islower() for label in evidence.labels) else letter.upper()
    numbers = set(map(int, evidence.labels))
    starts_at_one = 0 not in numbers and (len(labels) in numbers or labels[0].endswith("1"))
    return str(index + starts_at_one)


def _option_sets(fields: dict[str, Any]) -> Iterator[tuple[str, bool, list[_Option]]]:
    """Each candidate set of options: its name, whether the name suggests options, and the set."""
    for keys in _column_series(tuple(fields)):
        options = [_Option(Reference(key), key, _text(fields[key])) for key in keys]
        while options and not options[-1].text:
            options.pop()
        if len(options) > 1:
            yield keys[0], True, options
    for key, value in fields.items():
        is_named = bool(_NAMED_AS_OPTIONS.fullmatch(lowered(key)))
        if not is_named and (is_metadata(key) or _NOT_OPTIONS.fullmatch(lowered(key))):
            continue
        if isinstance(value, str) and value.startswith(("[", "{")):  # JSON in a table's cell
            with suppress(BadRecord):
                value = as_json(value, key)
        if is_named and isinstance(value, str) and value.strip():
            yield key, True, [_Option(Reference(key), text=value.strip())]
            continue
        options = _options_in(key, value)
        has_words = any(character.isalpha() for o in options[:2] for character in o.text)
        if len(options) > 1 and (is_named or has_words):
            yield key, is_named, options


@lru_cache
def _column_series(keys: tuple[str, ...]) -> list[list[str]]:
    """Columns such as A, B and C, or ending0 and ending1."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if found := _IN_SERIES.fullmatch(lowered(key)):
            by_stem[found[1]][found[2]] = key
    series = []
    for stem, columns in by_stem.items():
        first = 0 if "0" in columns else 1
        numbers = [str(first + n) for n in range(len(columns))] if _STEM.fullmatch(stem) else []
        for labels in (ascii_lowercase, numbers):
            length = next((n for n, c in enumerate(labels) if c not in columns), len(labels))
            if length > 1:
                series.append([columns[label] for label in labels[:length]])
    return series


def _options_in(key: str, value: Any) -> list[_Option]:
    """Reads ["x", ...], [{"label": "A", "text": "x"}, ...], {"A": "x", ...} and {"text": ["x"]}."""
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
        labels = next(iter(_column_series(tuple(value))), [])
        options = [
            _Option(Reference(key, (label,)), label, _text(value[label])) for label in labels
        ]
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
