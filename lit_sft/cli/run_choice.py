"""Deciding which run a command reads its settings from, and which run it writes to."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jsonargparse import Namespace

from lit_sft.errors import require
from lit_sft.storage.run.config_file import portable
from lit_sft.storage.run.folder import Run

EVALUATING = ("validate", "test", "predict")


@dataclass(frozen=True)
class Runs:
    source: Run | None  # its saved config supplies the defaults for the arguments
    target: Run | None  # where the results go; None creates a new run


def choose(command: str, given: Namespace, model_name: Callable[[str], str]) -> Runs:
    """`model_name(default)` returns the model that the arguments name, or else `default`."""
    named = Run(Path(given.run).expanduser()) if given.run else None
    evaluating = command in EVALUATING
    if evaluating:
        weight_options = (given.base, given.model.get("adapter"), given.ckpt_path)
        require(
            sum(map(bool, weight_options)) < 2,
            "--base, --model.adapter and --ckpt_path each choose the weights. Give one.",
        )
        if given.base or given.model.get("adapter"):
            # These weights need no run, but a run's settings make the scores comparable.
            return _named_run(named) if named else _latest_run(given.base, model_name)
    elif not given.ckpt_path:
        return Runs(None, named)

    if given.ckpt_path not in (None, "last", "best"):
        if (owner := Run.holding(given.ckpt_path)) is None:
            return _named_run(named)
        # Training from a checkpoint file writes to a new run, unless --run names one.
        return Runs(owner, (named or owner) if evaluating else named)
    run = Run.find(given.run)
    branches_off = command == "fit" and given.ckpt_path == "best"
    return Runs(run, None if branches_off else run)


def _named_run(run: Run | None) -> Runs:
    """Write to the run that `--run` names, and use its settings if it has any yet."""
    return Runs(run if run and run.config_file.exists() else None, run)


def _latest_run(base: bool, model_name: Callable[[str], str]) -> Runs:
    """Use the latest run's settings, unless the arguments name another model."""
    latest = Run.latest()
    if latest is None:
        return Runs(None, None)
    latest_model = latest.config()["model"]["name_or_path"]
    if portable(model_name(latest_model)) != portable(latest_model):
        return Runs(None, None)
    return Runs(latest, latest if base else None)
