"""The lines of a file of predictions: a record's own fields, its prediction and its scores."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from lit_sft.data.formats import jsonstream
from lit_sft.data.formats.files import read_rows
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.errors import UserError, require
from lit_sft.metrics.names import CUT_OFF

# Fields of a line
SOURCE_NAME = "source_name"  # the `name` of the record's source, if the source has one
SCORES = "scores"  # the line's own scores
_LINE_SCORES = {"rouge-l", "loss", "tokens"}  # every scored line has at least these
_TEXT = str | int | float  # a spreadsheet or another tool may have turned text into a number

Line = dict[str, Any]  # a record's own fields, and the fields that lit_sft adds


def json_line(value: dict[str, Any]) -> bytes:
    text = jsonstream.dumps(value)
    # Some readers end a line at these three characters, which JSON leaves unescaped.
    text = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")


def make_line(
    fields: Line,
    prediction: str,
    reference: str | None,
    reasoning: str,
    is_cut_off: bool,
    source_name: str | None = None,
) -> Line:
    """Other tools read `label` and `predict`, so a record's field of such a name is renamed.

    With no `reference`, a record's own `label` stays, since it may be the answer.
    """
    ours: Line = {"label": reference or "", "predict": prediction, CUT_OFF: is_cut_off}
    if reference is None and "label" in fields:
        del ours["label"]
    if reasoning:
        ours["reasoning"] = reasoning
    if source_name:
        ours[SOURCE_NAME] = source_name
    clashes = [name for name in ours if name in fields and str(fields[name]) != str(ours[name])]
    moved = {_unused_name(name, "record_", fields): fields[name] for name in clashes}
    return fields | moved | ours


def scores_field(taken: Container[str]) -> str:
    """A name for the field of each line's scores. `taken` are the fields of all records."""
    return _unused_name(SCORES, "predict_", taken)


def added_scores(line: Line) -> str | None:
    """Guess the field of a line's scores, for a file whose predict_results.json is missing."""
    for name, value in reversed(line.items()):
        if name.endswith(SCORES) and isinstance(value, dict) and value.keys() >= _LINE_SCORES:
            return name
    return None


def reference_of(line: Line) -> str:
    """A record with no answer keeps its own `label`, which may not be text."""
    return str(line["label"]) if isinstance(line.get("label"), _TEXT) else ""


def read_lines(path: Path, needs_labels: bool = True) -> Iterator[Line]:
    """Accepts any data format, because users edit these files and other tools write them."""
    for place, row in read_rows(path, lambda names: {"predict", "label"} <= set(names)):
        if isinstance(row, BadRow):
            raise UserError(f"{path}, {place}: {row.message}.")
        for name in ("predict", "label") if needs_labels else ("predict",):
            require(
                isinstance(row, dict) and isinstance(row.get(name), _TEXT),
                f"{path}, {place}: the field {name!r} is missing or is not text. "
                "Give each record `predict` and `label`.",
            )
        yield row


def _unused_name(name: str, prefix: str, taken: Container[str]) -> str:
    while name in taken:
        name = prefix + name
    return name
