"""A comparison as one HTML file that needs no network.

Users' text enters the page in only two ways: escaped by Jinja, or as JSON that page.js inserts as
text.
"""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Self

import jinja2
from matplotlib.colors import to_hex

from lit_sft.comparison import table
from lit_sft.comparison.curves import plot, read_losses
from lit_sft.comparison.differences import higher_is_better
from lit_sft.comparison.records import parts_of, shown
from lit_sft.comparison.result import Answer, Result
from lit_sft.comparison.table import Column
from lit_sft.console import printable
from lit_sft.metrics.classification import MACRO_F1, Confusion
from lit_sft.metrics.collection import NAMES
from lit_sft.metrics.names import LOSSES
from lit_sft.metrics.text import main_rouge
from lit_sft.storage.predictions import reference_of

_MOST_CLASSES = 20  # in a confusion matrix


def render(columns: Sequence[Column], warnings: Sequence[str]) -> bytes:
    colours = [to_hex(f"C{number}") for number in range(len(columns))]  # matplotlib's defaults
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters["printable"] = printable
    script = _asset("page.js")
    page = environment.from_string(_asset("page.html.jinja")).render(
        columns=columns,
        colours=colours,
        warnings=warnings,
        table=table,
        matrices=list(filter(None, (ConfusionMatrix.of(column.result) for column in columns))),
        curves=_curves(columns, colours),
        predictions=_predictions(columns, colours),
        style=_asset("page.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    return page.encode(errors="backslashreplace")  # a path may hold any bytes


def _asset(name: str) -> str:
    return files("lit_sft.comparison").joinpath(name).read_text("utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _curves(columns: Sequence[Column], colours: list[str]) -> str | None:
    runs = [(column.result.training_run, own) for column, own in zip(columns, colours, strict=True)]
    losses = [(read_losses(run), colour) for run, colour in runs if run]
    return _base64(plot(losses)) if any(each.training for each, _ in losses) else None


def _predictions(columns: Sequence[Column], colours: list[str]) -> dict[str, Any]:
    """What page.js shows: every record that any result has."""
    listed = [(c.result, own) for c, own in zip(columns, colours, strict=True) if c.result.answers]
    results = [result for result, _ in listed]
    records = {key: answer.fields for result in results for key, answer in result.answers.items()}
    in_lines = {name for r in results for answer in r.answers.values() for name in answer.scores}
    names = [name for name in table.score_names(columns) if name in in_lines]
    last_scores = results[-1].scores if results else {}  # these decide the initial sort order
    added = [name for name in names if name in last_scores and name not in (*NAMES, *LOSSES)]
    return {
        "results": [{"name": printable(r.name), "colour": colour} for r, colour in listed],
        "scores": [{"name": n, "higherIsBetter": higher_is_better(n, results)} for n in names],
        "firstScore": added[0] if added else main_rouge(map(reference_of, records.values())),
        "records": [
            {
                "parts": parts_of(fields),
                "reference": shown(reference_of(fields)),
                "answers": [_answer(result.answers.get(key), names) for result in results],
            }
            for key, fields in records.items()
        ],
    }


def _answer(answer: Answer | None, names: list[str]) -> dict[str, Any] | None:
    if answer is None:
        return None
    return {
        "text": shown(answer.text),
        "reasoning": shown(answer.reasoning),
        "isCutOff": answer.is_cut_off,
        "scores": [answer.scores.get(name) for name in names],
    }


@dataclass(frozen=True)
class ConfusionMatrix:
    name: str  # of the result
    classes: list[str]  # the largest first
    left_out: int  # the number of smaller classes, which have no row
    other_columns: list[str]  # these follow the columns of `classes`
    rows: list[list[int]]  # for each true class, how often each answer was given

    @classmethod
    def of(cls, result: Result) -> Self | None:
        """None unless the result was scored as a classification."""
        pairs = [answer.pair for answer in result.answers.values() if answer.pair[1]]
        if MACRO_F1 not in result.scores or not pairs:
            return None
        confusion = Confusion(pairs)
        classes, smaller = confusion.classes[:_MOST_CLASSES], confusion.classes[_MOST_CLASSES:]
        others = ["another class", "not a class"] if smaller else ["not a class"]
        columns = dict.fromkeys(smaller, len(classes)) | {n: i for i, n in enumerate(classes)}
        width = len(classes) + len(others)
        counts: Counter[tuple[str, int]] = Counter()
        for (reference, answer), count in confusion.counts.items():
            counts[reference, columns.get(answer, width - 1)] += count
        rows = [[counts[name, column] for column in range(width)] for name in classes]
        return cls(result.name, classes, len(smaller), others, rows)
