"""Where a run keeps each of its files. It imports nothing slow, so that `runs` is quick."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

LOGS = Path("logs")
HISTORY = LOGS / ".runs"  # the run's path for each `fit` started in the working folder, one a line
CONFIG = "config.yaml"
CONFIG_BESIDE = "config.run.yaml"  # used instead if config.yaml is the user's own file


def started_here() -> list[Path]:
    """The runs that were started from the working folder, wherever they are. The latest is last."""
    lines = HISTORY.read_bytes().splitlines() if HISTORY.is_file() else []
    return [Path(os.fsdecode(line)) for line in lines]


@dataclass(frozen=True)
class RunLayout:
    path: Path

    @property
    def config_file(self) -> Path:
        beside = self.path / CONFIG_BESIDE
        return beside if beside.exists() else self.path / CONFIG

    @property
    def is_run(self) -> bool:
        """A config.yaml is not enough, because a project's own folder may have one too."""
        written = (
            self.locks_dir,
            self.checkpoints,
            self.adapter_dir,
            self.results_file,
            self.status_file,
            self.search_file,
        )
        return self.config_file.is_file() and any(path.exists() for path in written)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter_dir(self) -> Path:
        return self.path / "adapter"

    @property
    def model_dir(self) -> Path:
        return self.path / "model"

    @property
    def records_dir(self) -> Path:
        """The run's copies of records that it was given in memory."""
        return self.path / "records"

    @property
    def results_file(self) -> Path:
        return self.path / "train_results.json"

    @property
    def status_file(self) -> Path:
        """How far training has got, and the best score so far."""
        return self.path / "status.json"

    @property
    def tracking_file(self) -> Path:
        """The run's id in each experiment tracker."""
        return self.path / "tracking.json"

    @property
    def events_dir(self) -> Path:
        """The folder of TensorBoard's event files.

        It is a subfolder, because the HParams tab ignores scores that are directly in --logdir. A
        run that already has event files in its top folder keeps writing them there.
        """
        return self.path if any(self.path.glob("events.out.*")) else self.path / "tensorboard"

    @property
    def step_checkpoints(self) -> list[Path]:
        """The checkpoints that are named after their step, the earliest first."""
        return sorted(self.checkpoints.glob("step-*.ckpt"))

    @property
    def last_checkpoint(self) -> Path:
        """last.ckpt, or the latest step's file if the run keeps no last.ckpt."""
        path = self.checkpoints / "last.ckpt"
        return path if path.exists() else max(self.step_checkpoints, default=path)

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoints / "best.ckpt"

    @property
    def locks_dir(self) -> Path:
        return self.path / ".locks"

    def lock_file(self, part: str | None) -> Path:
        """For the results folder `part`, such as test. With None, for what only `fit` writes."""
        return self.locks_dir / f"{part or 'fit'}.lock"

    @property
    def trials_dir(self) -> Path:
        return self.path / "trials"

    @property
    def search_file(self) -> Path:
        """This file exists only until `tune` has chosen the run's learning rate."""
        return self.trials_dir / "search.json"

    @property
    def tuned_in(self) -> Self | None:
        """If this is one of `tune`'s trials, the run that it is a trial for."""
        outer = type(self)(self.path.parent.parent)
        is_trial = self.path.parent == outer.trials_dir and outer.search_file.exists()
        return outer if is_trial else None
