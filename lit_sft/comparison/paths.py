"""Finding the results that the paths on the command line refer to."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_sft.console import log
from lit_sft.errors import require
from lit_sft.storage.results import PREDICTIONS, RESULTS
from lit_sft.storage.run.folder import Run

_STAGES = ("test", "validate", "predict")  # the first that all runs have is compared


@dataclass(frozen=True)
class ResultLocation:
    """Where the predictions of one column of the comparison are."""

    predictions: Path | None  # None for a run that has none yet
    run: Run | None  # the run that contains them, if any does

    @property
    def path(self) -> Path:
        if self.predictions is None:
            assert self.run is not None
            return self.run.path
        return self.predictions.parent if self.predictions.name == PREDICTIONS else self.predictions


def find(paths: Sequence[str]) -> list[ResultLocation]:
    found = [each for path in paths for each in _expand(Path(path).expanduser())]
    runs = [each for each in found if isinstance(each, Run)]
    scored = [run for run in runs if _stages_of(run)]
    common = [stage for stage in _STAGES if all(stage in _stages_of(run) for run in scored)]
    if scored and common and common[0] != "test" and len(found) > 1:
        untested = next(run for run in scored if "test" not in _stages_of(run))
        log.warning(f"{untested.path} has no test/, so each run's {common[0]}/ is compared.")
    locations = []
    for each in found:
        if isinstance(each, ResultLocation):
            locations.append(each)
        elif each not in scored:
            locations.append(ResultLocation(None, each))
        else:
            stage = (common or _stages_of(each))[0]
            untuned = each.path / f"{stage}-base" / PREDICTIONS
            if len(found) == 1 and untuned.exists():
                locations.append(ResultLocation(untuned, each))
            locations.append(ResultLocation(each.path / stage / PREDICTIONS, each))
    return locations


def short_names(locations: Sequence[ResultLocation]) -> list[str]:
    """The paths, without the leading and trailing folders that all of them share."""
    paths = [location.path.absolute() for location in locations]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(shared) for path in paths]
    while len({name.name for name in names}) == 1 and all(len(name.parts) > 1 for name in names):
        names = [name.parent for name in names]
    return list(map(str, names))


def _expand(path: Path) -> Sequence[ResultLocation | Run]:
    require(path.exists(), f"There is no {path}. Give a run, or a folder such as RUN/test.")
    if path.is_file():
        return [_locate(path.with_name(PREDICTIONS) if path.name == RESULTS else path)]
    if (path / PREDICTIONS).exists():
        return [_locate(path / PREDICTIONS)]
    if _is_run(path):
        return [Run(path)]
    # `test --base` without an earlier run leaves a folder that has results but no config.
    inside = sorted([*path.glob("*/"), *path.glob("*/*/")], key=_in_natural_order)
    runs = [Run(folder) for folder in inside if _is_run(folder)]
    results = [_locate(file) for file in sorted(path.glob(f"*/{PREDICTIONS}"))]
    require(
        runs or results,
        f"{path} holds no run and no {PREDICTIONS}. Give a run, or a folder such as RUN/test "
        "whose job has finished.",
    )
    return runs or results


def _locate(predictions: Path) -> ResultLocation:
    above = predictions.resolve().parent.parent
    is_in_run = predictions.name == PREDICTIONS and _is_run(above)
    return ResultLocation(predictions, Run(above) if is_in_run else None)


def _is_run(folder: Path) -> bool:
    """A copy of a run that has only its config and its predictions counts too."""
    run = Run(folder)
    return run.is_run or (run.config_file.exists() and bool(_stages_of(run)))


def _stages_of(run: Run) -> list[str]:
    return [stage for stage in _STAGES if (run.path / stage / PREDICTIONS).exists()]


def _in_natural_order(path: Path) -> list[str]:
    """version_2 before version_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
