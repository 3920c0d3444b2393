"""Finding the runs in a folder, and summarising each from its small files, without torch."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_sft.data.sources import paths
from lit_sft.errors import UserError
from lit_sft.parsing import read_json
from lit_sft.storage import locks
from lit_sft.storage.run.layout import LOGS, RunLayout, started_here

# libyaml's loader is faster than PyYAML's own, which matters for hundreds of runs.
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class RunSummary:
    path: Path
    model: str
    data: list[str]
    state: str  # running, tuning, finished, stopped or damaged
    step: int | None
    steps: int | None  # how many steps the run will take in all
    monitor: str | None
    best_score: float | None
    modified: float  # when its training last wrote a file, in seconds since 1970


def list_runs(folder: Path | None) -> list[RunSummary]:
    """The oldest first. Without a folder: those in logs/, and all that were started from here."""
    found = list(_runs_under(folder or LOGS))
    if folder is None:
        found += (run for run in map(RunLayout, started_here()) if run.is_run)
    distinct = {run.path.resolve(): run for run in reversed(found)}.values()
    return sorted(map(_summarize, distinct), key=lambda summary: summary.modified)


def _runs_under(folder: Path) -> Iterator[RunLayout]:
    for parent, names, _ in os.walk(folder):
        run = RunLayout(Path(parent))
        names[:] = [name for name in names if not name.startswith(".")]
        if run.is_run:
            yield run
            names[:] = [name for name in names if run.path / name != run.trials_dir]
        links = (RunLayout(run.path / name) for name in names if (run.path / name).is_symlink())
        yield from (link for link in links if link.is_run)


def _summarize(run: RunLayout) -> RunSummary:
    results, status = _if_readable(run.results_file), _if_readable(run.status_file)
    if locks.is_held(run.lock_file(None)):
        state = "tuning" if run.search_file.exists() else "running"
    else:
        state = "finished" if results and "stopped_by" not in results else "stopped"
    try:
        config = yaml.load(run.config_file.read_bytes(), _Loader)
        model, data = str(config["model"]["name_or_path"]), paths(config["data"].get("train", []))
    except (OSError, ValueError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        model, data, state = "", [], "damaged"

    # Runs of earlier releases have no status file.
    saved = (path.stem.removeprefix("step-") for path in run.step_checkpoints)
    latest_saved = max((int(step) for step in saved if step.isdecimal()), default=None)
    monitor = results.get("monitor") or status.get("monitor")
    written = (run.config_file, run.results_file, run.status_file, run.search_file)
    return RunSummary(
        run.path,
        model,
        list(map(str, data)),
        state,
        step=results.get("steps") or status.get("step", latest_saved),
        steps=status.get("steps"),
        monitor=monitor,
        best_score=results.get("best_scores", {}).get(monitor, status.get("best_score")),
        modified=max(path.stat().st_mtime for path in written if path.exists()),
    )


def _if_readable(path: Path) -> dict[str, Any]:
    with suppress(OSError, UserError):
        return read_json(path)
    return {}
