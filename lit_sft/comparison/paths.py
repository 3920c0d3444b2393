"""Which results the paths on a command line mean."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_sft.console import log
from lit_sft.errors import require
from lit_sft.storage.results import PREDICTIONS, RESULTS
from lit_sft.storage.run.folder import Run

_STAGES = ("test", "validate", "predict")  # a run stands for the first that all runs have


@dataclass(frozen=True)
class Place:
    predictions: Path | None  # None for a run that has none yet
    run: Run | None  # that they lie in

    @property
    def path(self) -> Path:
        if self.predictions is None:
            assert self.run is not None
            return self.run.path
        return self.predictions.parent if self.predictions.name == PREDICTIONS else self.predictions


def find(paths: Sequence[str]) -> list[Place]:
    found = [each for path in paths for each in _expand(Path(path).expanduser())]
    runs = [each for each in found if isinstance(each, Run)]
    scored = [run for run in runs if _stages_of(run)]
    common = [stage for stage in _STAGES if all(stage in _stages_of(run) for run in scored)]
    if scored and common and common[0] != "test" and len(found) > 1:
        untested = next(run for run in scored if "test" not in _stages_of(run))
        log.warning(f"{untested.path} has no test/, so each run stands for its {common[0]}/.")
    places = []
    for each in found:
        if isinstance(each, Place):
            places.append(each)
        elif each not in scored:
            places.append(Place(None, each))
        else:
            stage = (common or _stages_of(each))[0]
            untuned = each.path / f"{stage}-base" / PREDICTIONS
            if len(found) == 1 and untuned.exists():
                places.append(Place(untuned, each))
            places.append(Place(each.path / stage / PREDICTIONS, each))
    return places


def short_names(places: Sequence[Place]) -> list[str]:
    """Their paths, less the folders that all share at the start and at the end."""
    paths = [place.path.absolute() for place in places]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(shared) for path in paths]
    while len({name.name for name in names}) == 1 and all(len(name.parts) > 1 for name in names):
        names = [name.parent for name in names]
    return list(map(str, names))


def _expand(path: Path) -> Sequence[Place | Run]:
    require(path.exists(), f"There is no {path}. Give a run, or a folder such as RUN/test.")
    if path.is_file():
        return [_place(path.with_name(PREDICTIONS) if path.name == RESULTS else path)]
    if (path / PREDICTIONS).exists():
        return [_place(path / PREDICTIONS)]
    if _is_run(path):
        return [Run(path)]
    # `test --base` with no run before it leaves a folder that has results and no config.
    inside = sorted([*path.glob("*/"), *path.glob("*/*/")], key=_in_natural_order)
    runs = [Run(folder) for folder in inside if _is_run(folder)]
    results = [_place(file) for file in sorted(path.glob(f"*/{PREDICTIONS}"))]
    require(
        runs or results,
        f"{path} holds no run and no {PREDICTIONS}. Give a run, or a folder such as RUN/test "
        "whose job has finished.",
    )
    return runs or results


def _place(predictions: Path) -> Place:
    above = predictions.resolve().parent.parent
    is_in_run = predictions.name == PREDICTIONS and _is_run(above)
    return Place(predictions, Run(above) if is_in_run else None)


def _is_run(folder: Path) -> bool:
    """A project's own folder may have a config.yaml too."""
    run = Run(folder)
    has_begun = run.holds_results() or run.results_file.exists() or (folder / ".locks").exists()
    return run.config_file.exists() and (has_begun or bool(_stages_of(run)))


def _stages_of(run: Run) -> list[str]:
    return [stage for stage in _STAGES if (run.path / stage / PREDICTIONS).exists()]


def _in_natural_order(path: Path) -> list[str]:
    """version_2 before version_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
