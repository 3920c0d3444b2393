"""The templates of `data.columns`, which build a field from several columns: "{question}\\nA. {A}".

Templates do not use `str.format`, which would let a config read any attribute of a Python object.
"""

import re
from dataclasses import dataclass
from typing import Any

from lit_sft.data.formats import jsonstream
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.data.records.record import BadRecord, MissingField
from lit_sft.data.records.values import as_json, as_text, is_blank, lowered
from lit_sft.errors import suggest

_NAME = r'[^{}\[\]"\n]+'
_PIECE = re.compile(
    rf"(?P<text>[^{{}}]+)|(?P<doubled>\{{\{{|\}}\}})"
    rf"|\{{(?P<optional>\?)?(?P<column>{_NAME})(?P<steps>(\[{_NAME}\])*)\}}"
    r"|(?P<lone>.)"
)
_ABSENT = object()


@dataclass(frozen=True)
class Reference:
    """A template's reference to a column, or to an element inside one.

    {choices[text][0]} has the column "choices" and the path ("text", "0").
    """

    column: str
    path: tuple[str, ...] = ()
    is_optional: bool = False

    def __str__(self) -> str:
        path = "".join(f"[{key}]" for key in self.path)
        return f"{{{'?' * self.is_optional}{self.column}{path}}}"

    def text(self, row: dict[str, Any]) -> str:
        value = _element(row, self.column)
        if isinstance(value, BadRow):  # a spreadsheet cell that could not be read
            raise BadRecord(value.message)
        if value is _ABSENT and not self.is_optional:
            raise MissingField(
                f"the field {self.column!r} is missing (it has {list(row)[:8]})."
                f"{suggest(self.column, row)} {self._advice()}"
            )
        for key in self.path:
            value = _element(as_json(value, self.column), key)
        if value is _ABSENT and not self.is_optional:
            raise BadRecord(f"it has nothing at {self}. {self._advice()}")
        if value is _ABSENT or is_blank(value):
            return ""
        is_json = isinstance(value, dict | list | bool)
        return as_text(jsonstream.dumps(value) if is_json else str(value), self.column)

    def _advice(self) -> str:
        optional = Reference(self.column, self.path, is_optional=True)
        return f"Correct data.columns, or write {optional} there to leave its line out"


def is_template(value: str) -> bool:
    return "{" in value or "}" in value


class Template:
    def __init__(self, source: str) -> None:
        """Raises ValueError, with the cause and the fix, if the template is invalid."""
        # A shell and YAML's single quotes pass \n as two characters, which mean a line break. But
        # if the template has real line breaks, \n is left alone, as in LaTeX's \neq.
        self.source = source if "\n" in source else source.replace("\\n", "\n")
        self._lines = [list(map(_piece, _PIECE.finditer(line))) for line in self.source.split("\n")]
        self.references = [p for line in self._lines for p in line if isinstance(p, Reference)]
        if not self.references:
            raise ValueError("it names no field. Put a field's name between single braces")

    def fill(self, row: dict[str, Any]) -> str:
        """The text for a row. It is empty if all the referenced values are empty. A line with an
        optional reference is left out if all of that line's values are empty."""
        texts = {reference: reference.text(row) for reference in self.references}
        if not any(text.strip() for text in texts.values()):
            return ""
        lines = []
        for line in self._lines:
            in_line = [piece for piece in line if isinstance(piece, Reference)]
            if any(r.is_optional for r in in_line) and not any(texts[r] for r in in_line):
                continue
            lines.append("".join(texts[p] if isinstance(p, Reference) else p for p in line))
        return "\n".join(lines)


def _piece(match: re.Match[str]) -> str | Reference:
    if match["lone"]:
        raise ValueError(
            f"it has a {match['lone']} that is not part of a field such as {{name}} or "
            f"{{list[0]}}. For a literal brace, write it twice"
        )
    if not match["column"]:
        return match["text"] or match["doubled"][0]
    path = tuple(re.findall(_NAME, match["steps"]))
    return Reference(match["column"], path, bool(match["optional"]))


def _element(container: Any, key: str) -> Any:
    if isinstance(container, list):
        is_in_range = key.isdecimal() and len(key) < 10 and int(key) < len(container)
        return container[int(key)] if is_in_range else _ABSENT
    if not isinstance(container, dict):
        return _ABSENT
    if key in container:
        return container[key]
    return next((v for name, v in container.items() if lowered(name) == lowered(key)), _ABSENT)
