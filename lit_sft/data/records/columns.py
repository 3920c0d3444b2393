"""Applying `data.columns`: which column of a row holds each *field*, such as `input` or `output`.

A field may also be built from several columns by a template: see `column_templates.py`.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from lit_sft.data.records.column_templates import Template, is_template
from lit_sft.data.records.dialogues import TAGS
from lit_sft.data.records.record import BadRecord, FixableByColumns, MissingField
from lit_sft.data.records.values import lowered
from lit_sft.errors import UserError, require, suggest

# Each field, and the column names that are recognised without `data.columns`
_NAMES = {
    "instruction": ("instruction", "prompt"),
    "input": ("input",),
    "output": ("output", "completion", "response"),
    "reasoning": ("reasoning_content",),
    "system": ("system", "systeminstruction", "system_instruction"),
    "history": ("history",),
    "messages": ("messages", "conversations"),
    "tools": ("tools", "functions", "toolconfig"),
    "text": (),  # raw text; a column named `text` counts only in a row with no other field
}
# The fields of preference data. Only an objective that learns from such data matches them.
PREFERENCE_NAMES = {
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "label": ("kto_tag", "label"),
}
# These names count only in a row with no other question, since they could mean anything.
_FALLBACK_NAMES = {"instruction": ("query",), "messages": ("conversation", "contents")}
_QUESTION_FIELDS = {"instruction", "input", "messages"}
ANSWER_FIELDS = ("output", "reasoning", *PREFERENCE_NAMES)
_TEXT_FIELDS = ("instruction", "input", "system", "text", *ANSWER_FIELDS)
_IGNORE = "ignore"  # a key of `data.columns`, whose value is a comma-separated list of columns
# Column names that are probably meant as `input`, including its usual misspellings
LIKE_INPUT = ("inputs", "imput", "inptu", "context", "query")
_METADATA = re.compile(
    r"(^|[_ ])(id|uuid|index|url|source|meta|metadata|date|time|timestamp|lang|language|license"
    r"|path|file|filename|dump|subset|split|count|length)$"
)


class WrongColumns(UserError):
    """`options` are command-line arguments that apply the proposed `columns`, if there are any."""

    def __init__(self, message: str, columns: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.options: tuple[str, ...] = _columns_option(columns) if columns else ()


def check_columns(columns: Mapping[str, str], where: str) -> None:
    known = [*_NAMES, *PREFERENCE_NAMES, _IGNORE, *TAGS]
    for key, column in columns.items():
        require(
            key in known,
            f"{where} maps {key!r}, which is not one of {', '.join(known)}. Write lit_sft's field "
            """first and your column second: '{"input": "text"}'.""",
        )
        require(isinstance(column, str), f"{where} maps {key!r} to {column!r}. Put that in quotes.")
        if key not in _NAMES | PREFERENCE_NAMES or not is_template(column):
            continue
        problem = f"{where} maps {key!r} to the template {column!r}, but"
        require(key in _TEXT_FIELDS, f"{problem} that field is not text. Name one column.")
        try:
            Template(column)
        except ValueError as error:
            raise UserError(f"{problem} {error}.") from error


def _columns_option(columns: Mapping[str, str]) -> tuple[str, str]:
    return "--data.columns", json.dumps(columns, ensure_ascii=False)


def as_option(columns: Mapping[str, str]) -> str:
    """`--data.columns` with this mapping, quoted for a shell."""
    return shlex.join(_columns_option(columns))


def is_metadata(key: str) -> bool:
    """Whether a column's name, such as `id` or `url`, rules out that it is a question or answer."""
    return bool(_METADATA.search(lowered(key)))


class Columns:
    """Matches a row's keys to fields, by the user's mapping and by the usual names."""

    def __init__(self, columns: Mapping[str, str], reads_preferences: bool = False) -> None:
        self.given = dict(columns)
        self._names = _NAMES | PREFERENCE_NAMES if reads_preferences else _NAMES
        self.mapped = {name: column for name, column in columns.items() if name in self._names}
        self.templates = {n: Template(c) for n, c in self.mapped.items() if is_template(c)}
        self.references = [r for template in self.templates.values() for r in template.references]
        self._ignored = set(map(lowered, columns.get(_IGNORE, "").split(","))) - {""}
        self._mapped_columns = set(map(lowered, self.mapped.values()))
        # A column that a template uses is not also matched by its name. The exception is a
        # question's column that an answer's template quotes.
        questions = {name for field in _QUESTION_FIELDS for name in _NAMES[field]}
        self._template_only = {
            column
            for name in self.templates
            for column in map(lowered, self.columns_of(name))
            if column not in self._mapped_columns
            and not (name in ANSWER_FIELDS and column in questions)
        }
        self._dropped = self._ignored | self._template_only
        # The rows of a file mostly have the same keys.
        self.match = lru_cache(self._match)
        self._cached_other_keys = lru_cache(self._other_keys)

    def columns_of(self, name: str) -> list[str]:
        """The columns that `data.columns` names for a field."""
        if name in self.templates:
            return [reference.column for reference in self.templates[name].references]
        return [self.mapped[name]] if name in self.mapped else []

    def is_header(self, names: Sequence[str]) -> bool:
        """Whether a line of a table names enough known columns to be its header."""
        present = set(map(lowered, names))
        if "text" in self.mapped:
            return lowered(self.columns_of("text")[0]) in present
        if "text" in present and len(names) == 1 + sum(map(is_metadata, names)):
            return True
        question = {
            lowered(column) for name in _QUESTION_FIELDS for column in self.columns_of(name)
        }
        if question and question <= present:
            return True
        known = {n for names in (*_NAMES.values(), *_FALLBACK_NAMES.values()) for n in names}
        # A table of pairs is recognised under any objective, so that its refusal can say why.
        known |= {*PREFERENCE_NAMES["chosen"], *PREFERENCE_NAMES["rejected"]}
        known |= self._mapped_columns | self._template_only
        return len(known & present) >= min(2, max(1, len(names) - sum(map(is_metadata, names))))

    def fill_templates(self, row: dict[str, Any], needs_answer: bool) -> dict[str, Any]:
        """The row without ignored columns, and with each template's text in place of its columns.
        That text's key is the template itself, so `match` finds it like any mapped column."""
        if not (self.templates or self._ignored):
            return row
        filled = {key: value for key, value in row.items() if lowered(key) not in self._dropped}
        for name, template in self.templates.items():
            try:
                filled[self.mapped[name]] = template.fill(row)
            except BadRecord:
                if needs_answer or name not in ANSWER_FIELDS:
                    raise
        return filled

    def fields_in(self, keys: Sequence[str]) -> dict[str, str]:
        """The key of each field, for a row before `fill_templates`. Raw text counts only if it is
        mapped."""
        kept = (key for key in keys if lowered(key) not in self._dropped)
        templates = dict.fromkeys(self.mapped[name] for name in self.templates)
        return self._find_all((*kept, *templates))

    def unused_keys(self, keys: Sequence[str]) -> list[str]:
        """The keys that are neither a field, nor ignored, nor in a template."""
        return [key for key in self._other_keys(keys) if lowered(key) not in self._template_only]

    def other_fields(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row without its fields and ignored columns, but with those that a template uses."""
        return {key: row[key] for key in self._cached_other_keys(tuple(row))}

    def _other_keys(self, keys: Sequence[str]) -> list[str]:
        found = self.fields_in(keys).values()
        return [key for key in keys if key not in found and lowered(key) not in self._ignored]

    def _find_all(self, keys: tuple[str, ...]) -> dict[str, str]:
        found = {}
        for name, names in self._names.items():
            if key := self._find(keys, name, names):
                found[name] = key
        if not _QUESTION_FIELDS & found.keys():
            for name, names in _FALLBACK_NAMES.items():
                if key := self._find(keys, name, names):
                    found[name] = key
        return found

    def _match(self, keys: tuple[str, ...]) -> dict[str, str]:
        """The key of each field, for a row that has been through `fill_templates`."""
        found = self._find_all(keys)
        if not found and "text" not in self.mapped and (key := self._find(keys, "text", ["text"])):
            found["text"] = key
        if not found.keys() & {"input", "text"}:
            # `input` is optional, so with a misspelt one a run would train on instructions alone.
            for key in keys:
                if lowered(key) in LIKE_INPUT and key not in found.values():
                    raise MissingField(
                        f"it has no 'input', but has {key!r}. Rename that field, or pass "
                        f"{as_option(self.given | {'input': key})}. {self.ignore_advice(key)}"
                    )
        return found

    def _find(self, keys: tuple[str, ...], field: str, names: Sequence[str]) -> str | None:
        if field in self.mapped:
            names = [lowered(self.mapped[field])]
        else:
            names = [name for name in names if name not in self._mapped_columns]
        for name in names:
            spellings = [key for key in keys if lowered(key) == name]
            if len(spellings) > 1:
                raise BadRecord(f"it has both {spellings[0]!r} and {spellings[1]!r}. Keep one")
            if spellings:
                return spellings[0]
        return None

    def ignore_advice(self, *keys: str) -> str:
        ignored = ",".join(filter(None, (self.given.get(_IGNORE), *keys)))
        return f"To learn without it, pass {as_option(self.given | {_IGNORE: ignored})}"

    def unused_error(self, problem: str, key: str) -> FixableByColumns:
        """The error for a column whose content would be lost, with the advice to ignore it."""
        return FixableByColumns(f"{problem}. {self.ignore_advice(key)}")

    def missing_error(self, name: str, keys: tuple[str, ...]) -> BadRecord:
        """The error for a row that has no value for a field."""
        if key := self.match(keys).get(name):
            return BadRecord(f"the field {key!r} is empty. Fill it in")
        column = self.mapped.get(name, name)
        return MissingField(
            f"the field {column!r} is missing (it has {list(keys)[:8]}).{suggest(column, keys)} "
            f"Add it, or map a column with {as_option({name: 'COLUMN'})}"
        )
