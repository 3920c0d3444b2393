"""Reading the runs' loss curves, and plotting them for the page."""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft.errors import UserError
from lit_sft.storage import checkpoint
from lit_sft.storage.run.best import BASELINE_KEY, LOSSES_KEY, SCORES_KEY
from lit_sft.storage.run.folder import Run

Curve = dict[int, float]  # the loss by step
_MOST_POINTS = 200


class Losses(NamedTuple):
    training: Curve
    validation: Curve


def read_losses(run: Run) -> Losses:
    """Read the last checkpoint, which has every step's loss, or else the TensorBoard log."""
    with suppress(UserError, KeyError):
        states = checkpoint.read(run.last_checkpoint)["callbacks"]
        validated = states[SCORES_KEY]["scores"].items()
        training = dict(enumerate(states[LOSSES_KEY]["losses"], start=1))
        before = states.get(BASELINE_KEY, {}).get("loss")
        validation = {
            step: scores["val/loss"] for step, scores in validated if "val/loss" in scores
        }
        return Losses(training, validation if before is None else {0: before} | validation)
    if not run.events_dir.is_dir():  # the run had no logger, or was copied without its log
        return Losses({}, {})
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
    """Return the steps and losses. In a long run, average neighbours to show the trend."""
    points = np.array(sorted(curve.items())).reshape(-1, 2)
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    return points.T
