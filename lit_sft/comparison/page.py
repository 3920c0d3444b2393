"""A comparison as one HTML file that needs no network.

Users' text enters the page in only two ways: escaped by Jinja, or as JSON that page.js inserts as
text.
"""

import base64
import hashlib
import io
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft.comparison import table
from lit_sft.comparison.confusion import Matrix
from lit_sft.comparison.differences import higher_is_better
from lit_sft.comparison.records import parts_of, shown
from lit_sft.comparison.result import Answer
from lit_sft.comparison.table import Column
from lit_sft.console import printable
from lit_sft.errors import UserError
from lit_sft.metrics.collection import NAMES
from lit_sft.metrics.names import LOSSES
from lit_sft.metrics.text import main_rouge
from lit_sft.storage import checkpoint
from lit_sft.storage.results import reference_of
from lit_sft.storage.run.best import BASELINE_KEY, LOSSES_KEY, SCORES_KEY
from lit_sft.storage.run.folder import Run

Curve = dict[int, float]  # the loss by step
_MOST_POINTS = 200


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
        matrices=list(filter(None, (Matrix.of(column.result) for column in columns))),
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


class Losses(NamedTuple):
    training: Curve
    validation: Curve


def read_losses(run: Run) -> Losses:
    """From the last checkpoint, which has every step's loss, or else from the TensorBoard log."""
    with suppress(UserError, KeyError):
        states = checkpoint.read(run.last_checkpoint)["callbacks"]
        validated = states[SCORES_KEY]["scores"].items()
        training = dict(enumerate(states[LOSSES_KEY]["losses"], start=1))
        before = states.get(BASELINE_KEY, {}).get("loss")
        validation = {
            step: scores["val/loss"] for step, scores in validated if "val/loss" in scores
        }
        return Losses(training, validation if before is None else {0: before} | validation)
    events = EventAccumulator(str(run.events_dir), {"scalars": 0}).Reload()

    def curve(tag: str) -> Curve:
        logged = events.Scalars(tag) if tag in events.Tags()["scalars"] else []
        return {event.step: event.value for event in logged}

    return Losses(curve("train/loss"), curve("val/loss"))


def plot(runs: Sequence[tuple[Losses, str]]) -> bytes:
    """An SVG with each run in its colour. The legend is in the page, where its text is escaped."""
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    training, validation = figure.subplots(1, 2, sharex=True, sharey=True)
    for losses, colour in runs:
        training.plot(*_thinned(losses.training), color=colour)
        validation.plot(*_thinned(losses.validation), "o-", color=colour, markersize=4)
    training.set(title="training", xlabel="optimizer step", ylabel="loss")
    validation.set(title="validation", xlabel="optimizer step")
    training.locator_params("x", integer=True)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _thinned(curve: Curve) -> np.ndarray:
    """Steps and losses. A long run's neighbouring points are averaged, or noise hides the trend."""
    points = np.array(sorted(curve.items())).reshape(-1, 2)
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    return points.T
