"""A value of `data.columns` that builds text from several fields, as "{question}\\nA. {A}".

It is not `str.format`, which would let a config read any attribute of a Python object.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lit_sft.data.formats import jsonstream
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.data.records.dialogues import TAGS
from lit_sft.data.records.record import BadRecord, as_json, as_text, is_blank, plain
from lit_sft.errors import UserError, require, suggest

_NAME = r'[^{}\[\]"\n]+'
_PIECE = re.compile(
    rf"(?P<text>[^{{}}]+)|(?P<doubled>\{{\{{|\}}\}})"
    rf"|\{{(?P<optional>\?)?(?P<column>{_NAME})(?P<steps>(\[{_NAME}\])*)\}}"
    r"|(?P<lone>.)"
)
_ABSENT = object()


class MissingField(BadRecord):
    """The record has no such field at all, so the cause may be `data.columns`."""


@dataclass(frozen=True)
class Reference:
    """A field, or with `steps` an element of one: {choices[text][0]} has two steps."""

    column: str
    steps: tuple[str, ...] = ()
    is_optional: bool = False

    def __str__(self) -> str:
        steps = "".join(f"[{step}]" for step in self.steps)
        return f"{{{'?' * self.is_optional}{self.column}{steps}}}"

    def text(self, row: dict[str, Any]) -> str:
        value = _element(row, self.column)
        if isinstance(value, BadRow):  # a spreadsheet's cell
            raise BadRecord(value.message)
        if value is _ABSENT and not self.is_optional:
            raise MissingField(
                f"the field {self.column!r} is missing (it has {list(row)[:8]})."
                f"{suggest(self.column, row)} {self._advice()}"
            )
        for step in self.steps:
            value = _element(as_json(value, self.column), step)
        if value is _ABSENT and not self.is_optional:
            raise BadRecord(f"it has nothing at {self}. {self._advice()}")
        if value is _ABSENT or is_blank(value):
            return ""
        is_json = isinstance(value, dict | list | bool)
        return as_text(jsonstream.dumps(value) if is_json else str(value), self.column)

    def _advice(self) -> str:
        optional = Reference(self.column, self.steps, is_optional=True)
        return f"Correct data.columns, or write {optional} there to leave its line out"


def is_template(value: str) -> bool:
    return "{" in value or "}" in value


class Template:
    def __init__(self, source: str) -> None:
        """Raises ValueError, with the reason and the fix."""
        # A shell and YAML's single quotes pass \n on as two characters. Where the template has
        # real line breaks, those two are meant as they are, as in LaTeX's \neq.
        self.source = source if "\n" in source else source.replace("\\n", "\n")
        self._lines = [list(map(_piece, _PIECE.finditer(line))) for line in self.source.split("\n")]
        self.references = [p for line in self._lines for p in line if isinstance(p, Reference)]
        if not self.references:
            raise ValueError("it names no field. Put a field's name between single braces")

    def fill(self, row: dict[str, Any]) -> str:
        """Empty if all of its fields are, as the text around them is then no question or answer."""
        texts = {reference: reference.text(row) for reference in self.references}
        if not any(text.strip() for text in texts.values()):
            return ""
        lines = []
        for line in self._lines:
            own = [piece for piece in line if isinstance(piece, Reference)]
            if any(r.is_optional for r in own) and not any(texts[r] for r in own):
                continue
            lines.append("".join(texts[p] if isinstance(p, Reference) else p for p in line))
        return "\n".join(lines)


def _piece(match: re.Match[str]) -> str | Reference:
    if match["lone"]:
        raise ValueError(
            f"it has a {match['lone']} that is not part of a field such as {{name}} or "
            "{list[0]}. For a brace itself, write it twice"
        )
    if not match["column"]:
        return match["text"] or match["doubled"][0]
    steps = tuple(re.findall(_NAME, match["steps"]))
    return Reference(match["column"], steps, bool(match["optional"]))


def _element(container: Any, step: str) -> Any:
    if isinstance(container, list):
        is_inside = step.isdecimal() and len(step) < 10 and int(step) < len(container)
        return container[int(step)] if is_inside else _ABSENT
    if not isinstance(container, dict):
        return _ABSENT
    if step in container:
        return container[step]
    return next((value for key, value in container.items() if plain(key) == plain(step)), _ABSENT)


# Each field, and the names under which it is found without `data.columns`.
_NAMES = {
    "instruction": ("instruction", "prompt"),
    "input": ("input",),
    "output": ("output", "completion", "response"),
    "reasoning": ("reasoning_content",),
    "system": ("system", "systeminstruction", "system_instruction"),
    "history": ("history",),
    "messages": ("messages", "conversations"),
    "tools": ("tools", "functions", "toolconfig"),
    "text": (),  # raw text, whose usual name counts only in a row that has no question
}
# Beside another question, these could mean anything.
_NAMES_IF_ALONE = {"instruction": ("query",), "messages": ("conversation", "contents")}
_QUESTIONS = {"instruction", "input", "messages"}
ANSWER_FIELDS = ("output", "reasoning")
_TEXT_FIELDS = ("instruction", "input", "system", "text", *ANSWER_FIELDS)
_IGNORE = "ignore"  # its value names the columns to pass over, with commas between
LIKE_INPUT = ("inputs", "imput", "inptu", "context", "query")
_METADATA = re.compile(
    r"(^|[_ ])(id|uuid|index|url|source|meta|metadata|date|time|timestamp|lang|language|license"
    r"|path|file|filename|dump|subset|split|count|length)$"
)


class WrongColumns(UserError):
    """`options` are what the command needs in order to work, if options alone can fix it."""

    options: tuple[str, ...] = ()


def check_columns(columns: Mapping[str, str], where: str) -> None:
    known = [*_NAMES, _IGNORE, *TAGS]
    for key, column in columns.items():
        require(
            key in known,
            f"{where} maps {key!r}, which is none of {', '.join(known)}. Write our "
            """name first and your column second: '{"input": "text"}'.""",
        )
        require(isinstance(column, str), f"{where} maps {key!r} to {column!r}. Put that in quotes.")
        if key not in _NAMES or not is_template(column):
            continue
        problem = f"{where} maps {key!r} to the template {column!r}, but"
        require(key in _TEXT_FIELDS, f"{problem} that field is not text. Name one column.")
        try:
            Template(column)
        except ValueError as error:
            raise UserError(f"{problem} {error}.") from error


def columns_option(columns: Mapping[str, str]) -> tuple[str, str]:
    return "--data.columns", json.dumps(columns, ensure_ascii=False)


def as_typed(columns: Mapping[str, str]) -> str:
    """The option as a shell takes it."""
    return shlex.join(columns_option(columns))


def is_metadata(key: str) -> bool:
    """Whether a field of this name, beside `text`, cannot be meant as that text's answer."""
    return bool(_METADATA.search(plain(key)))


class Columns:
    def __init__(self, columns: Mapping[str, str]) -> None:
        self.given = dict(columns)
        self.mapped = {name: column for name, column in columns.items() if name in _NAMES}
        self.templates = {n: Template(c) for n, c in self.mapped.items() if is_template(c)}
        self.references = [r for own in self.templates.values() for r in own.references]
        self._ignored = set(map(plain, columns.get(_IGNORE, "").split(","))) - {""}
        self._taken = set(map(plain, self.mapped.values()))
        # A column in a template has no other use, except that an answer may quote the question.
        questions = {name for field in _QUESTIONS for name in _NAMES[field]}
        self._used_up = {
            column
            for name in self.templates
            for column in map(plain, self.columns_of(name))
            if column not in self._taken and not (name in ANSWER_FIELDS and column in questions)
        }
        # The rows of a file mostly have the same keys.
        self.match = lru_cache(self._match)
        self._other_keys = lru_cache(self.other_keys)

    def columns_of(self, name: str) -> list[str]:
        """Those that `data.columns` names for one of our fields."""
        if name in self.templates:
            return [reference.column for reference in self.templates[name].references]
        return [self.mapped[name]] if name in self.mapped else []

    def is_in_template(self, key: str) -> bool:
        return plain(key) in self._used_up

    def is_header(self, names: Sequence[str]) -> bool:
        present = set(map(plain, names))
        if "text" in self.mapped:
            return plain(self.columns_of("text")[0]) in present
        if "text" in present and len(names) == 1 + sum(map(is_metadata, names)):
            return True
        question = {plain(column) for name in _QUESTIONS for column in self.columns_of(name)}
        if question and question <= present:
            return True
        known = {n for names in (*_NAMES.values(), *_NAMES_IF_ALONE.values()) for n in names}
        known |= self._taken | self._used_up
        return len(known & present) >= min(2, max(1, len(names) - sum(map(is_metadata, names))))

    def filled(self, row: dict[str, Any], needs_answer: bool) -> dict[str, Any]:
        """The row without ignored columns, and with each template's text in place of its columns.
        The key of that text is the template itself, which `match` then finds like any column."""
        if not (self.templates or self._ignored):
            return row
        dropped = self._ignored | self._used_up
        filled = {key: value for key, value in row.items() if plain(key) not in dropped}
        for name, template in self.templates.items():
            try:
                filled[self.mapped[name]] = template.fill(row)
            except BadRecord:
                if needs_answer or name not in ANSWER_FIELDS:
                    raise
        return filled

    def known_fields(self, keys: Sequence[str]) -> set[str]:
        """Which of our fields a row with these keys has, apart from unmapped raw text."""
        return {*self._find_all(self._matchable(keys)), *self.templates}

    def key_of(self, name: str, keys: Sequence[str]) -> str:
        return self._find_all(self._matchable(keys))[name]

    def other_keys(self, keys: Sequence[str]) -> list[str]:
        """Those that are neither one of our fields nor ignored. A template may use them."""
        found = self._find_all(self._matchable(keys)).values()
        return [key for key in keys if key not in found and plain(key) not in self._ignored]

    def other_fields(self, row: dict[str, Any]) -> dict[str, Any]:
        return {key: row[key] for key in self._other_keys(tuple(row))}

    def _matchable(self, keys: Sequence[str]) -> tuple[str, ...]:
        dropped = self._ignored | self._used_up
        templates = dict.fromkeys(self.mapped[name] for name in self.templates)
        return (*(key for key in keys if plain(key) not in dropped), *templates)

    def _find_all(self, keys: tuple[str, ...]) -> dict[str, str]:
        found = {}
        for name, names in _NAMES.items():
            if key := self._find(keys, name, names):
                found[name] = key
        if not _QUESTIONS & found.keys():
            for name, names in _NAMES_IF_ALONE.items():
                if key := self._find(keys, name, names):
                    found[name] = key
        return found

    def _match(self, keys: tuple[str, ...]) -> dict[str, str]:
        """For each of our fields that a filled row has, its key."""
        found = self._find_all(keys)
        if not found and "text" not in self.mapped and (key := self._find(keys, "text", ["text"])):
            found["text"] = key
        if not found.keys() & {"input", "text"}:
            self._refuse_lost_input(key for key in keys if key not in found.values())
        return found

    def _find(self, keys: tuple[str, ...], field: str, names: Sequence[str]) -> str | None:
        if field in self.mapped:
            names = [plain(self.mapped[field])]
        else:
            names = [name for name in names if name not in self._taken]
        for name in names:
            spellings = [key for key in keys if plain(key) == name]
            if len(spellings) > 1:
                raise BadRecord(f"both {spellings[0]!r} and {spellings[1]!r} are there. Keep one")
            if spellings:
                return spellings[0]
        return None

    def _refuse_lost_input(self, unused: Iterable[str]) -> None:
        """`input` is optional, so a misspelt one would train on instructions alone."""
        for key in unused:
            if plain(key) in LIKE_INPUT:
                raise MissingField(
                    f"it has no 'input', but has {key!r}. Rename that field, or pass "
                    f"{as_typed(self.given | {'input': key})}. {self.how_to_ignore(key)}"
                )

    def how_to_ignore(self, *keys: str) -> str:
        ignored = ",".join(filter(None, (self.given.get(_IGNORE), *keys)))
        return f"To learn without it, pass {as_typed(self.given | {_IGNORE: ignored})}"

    def missing(self, name: str, keys: tuple[str, ...]) -> BadRecord:
        """The error for a row that has no value for a field."""
        if key := self.match(keys).get(name):
            return BadRecord(f"the field {key!r} is empty. Fill it in")
        column = self.mapped.get(name, name)
        return MissingField(
            f"the field {column!r} is missing (it has {list(keys)[:8]}).{suggest(column, keys)} "
            f"""Add it, or map a column with --data.columns '{{"{name}": "COLUMN"}}'"""
        )
