"""`lit_sft runs`: a line for each run in a folder. This file imports nothing slow."""

import time
from dataclasses import asdict
from pathlib import Path

from lit_sft.cli.base_parser import SuggestingParser
from lit_sft.console import out, print_table, printable_json
from lit_sft.errors import list_some, require
from lit_sft.storage.run.layout import LOGS
from lit_sft.storage.run.listing import RunSummary, list_runs

_UNITS = {"d": 86_400, "h": 3600, "min": 60}  # in seconds


def runs(arguments: list[str]) -> None:
    parser = SuggestingParser("lit_sft runs", description="List the runs in a folder.")
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        help="By default logs/, and each run that was started from the working folder.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    given = parser.parse_args(arguments)
    folder = Path(given.folder).expanduser() if given.folder else None
    require(not folder or folder.is_dir(), f"{folder} is not a folder. Name one that holds runs.")
    found = list_runs(folder)
    if given.json:
        print(printable_json(list(map(asdict, found))))
    elif found:
        header = ["run", "model", "data", "state", "step", "best score", "age"]
        print_table("", header, map(_row, found), dense=True, wraps=False)
    else:
        out.print(f"There is no run in {folder or LOGS}. `lit_sft fit` makes one.")


def _row(run: RunSummary) -> list[str]:
    step = "" if run.step is None else f"{run.step:,}"
    if run.steps and run.state != "finished":
        step += f"/{run.steps:,}"
    score = ""
    if run.monitor and run.best_score is not None:
        score = f"{run.monitor.removeprefix('val/')} {run.best_score:.4g}"
    data = list_some([Path(path).name for path in run.data], 1)
    return [str(run.path), Path(run.model).name, data, run.state, step, score, _age(run.modified)]


def _age(modified: float) -> str:
    seconds = time.time() - modified
    ages = (f"{seconds // size:.0f} {unit}" for unit, size in _UNITS.items() if seconds >= size)
    return next(ages, "now")
