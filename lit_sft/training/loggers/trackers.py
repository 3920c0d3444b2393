"""Experiment trackers. A run stores each tracker's id for it, so that later jobs log to one entry.

Their accounts, projects and servers come from their own environment variables. Lightning's loggers
for them leave a tracked run open at a job's end, and `tune` has several in one process.
"""

import os
import re
import time
from abc import abstractmethod
from typing import Any
from uuid import uuid4

from lightning.pytorch.utilities import rank_zero_only

from lit_sft import files
from lit_sft.errors import UserError, first_line
from lit_sft.parsing import read_json
from lit_sft.training.loggers.base import LoggedAnswer, Settings, StandaloneLogger

_PROJECT = "lit_sft"


class Tracker(StandaloneLogger):
    package: str  # also its name in `trainer.logger`
    advice: str  # for when it cannot start
    experiment: Any = None  # the package's own object, while a job runs

    @abstractmethod
    def open(self, tracked_id: str | None, title: str) -> str:
        """Set `experiment`, and return the id. Without an id, the tracked run is a new one."""

    @abstractmethod
    def close(self, has_failed: bool) -> None: ...

    def start(self) -> None:
        job, path = self.job, self.job.run.tracking_file
        ids = read_json(path, "Remove it to start new tracked runs") if path.exists() else {}
        continued = None if job.trains and not job.step else ids.get(self.package)
        title = "/".join(job.run.path.absolute().parts[-2:])
        try:
            tracked_id = self.open(continued, title)
        except Exception as error:  # each package has error classes of its own
            raise UserError(
                f"{self.package} could not start: {first_line(error)}\n{self.advice} Or do without "
                "it: --trainer.logger tensorboard"
            ) from error
        if tracked_id != continued:
            files.write_json(path, ids | {self.package: tracked_id}, among_writers=True)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self.experiment is not None:
            self.close(has_failed=status != "success")
            self.experiment = None


class Wandb(Tracker):
    package = "wandb"
    advice = "Run `wandb login`, or set WANDB_MODE=offline."
    # wandb's own step can only rise, and a resumed run repeats steps. So ours is a logged value.
    _STEP = "step"

    def open(self, tracked_id: str | None, title: str) -> str:
        import wandb

        self.experiment = wandb.init(
            id=tracked_id or uuid4().hex,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or title,
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            dir=os.environ.get("WANDB_DIR") or self.job.run.path,
            reinit="create_new",
            # wandb's console would take over the stream that the progress bar draws on.
            settings=wandb.Settings(console="off", quiet=True),
        )
        self.experiment.define_metric("*", step_metric=self._STEP)
        return self.experiment.id

    def write_settings(self, settings: Settings) -> None:
        self.experiment.config.update(settings, allow_val_change=True)

    def write_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.experiment.log(metrics | {self._STEP: step})

    def write_samples(self, tag: str, samples: list[LoggedAnswer], step: int) -> None:
        import wandb

        table = wandb.Table(list(LoggedAnswer._fields), list(map(list, samples)))
        self.experiment.log({tag: table, self._STEP: step})

    def close(self, has_failed: bool) -> None:
        self.experiment.finish(int(has_failed))


class MLflow(Tracker):
    package = "mlflow"
    advice = "Set MLFLOW_TRACKING_URI to a server, or to a local store such as sqlite:///mlflow.db."
    _LONGEST_VALUE, _SETTINGS_AT_ONCE = 6000, 100  # MLflow's limits

    def open(self, tracked_id: str | None, title: str) -> str:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        self.experiment = client = MlflowClient()
        if tracked_id:
            try:
                client.update_run(tracked_id, "RUNNING", title)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # as in another machine's store
                    raise
                tracked_id = None
        if not tracked_id:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
            found = client.get_experiment_by_name(name)
            group = found.experiment_id if found else client.create_experiment(name)
            tracked_id = client.create_run(group, run_name=title).info.run_id
        self._id: str = tracked_id
        return self._id

    def write_settings(self, settings: Settings) -> None:
        """A parameter can never change, so a resumed run's new value becomes a tag."""
        from mlflow.entities import Param

        logged, new = self.experiment.get_run(self._id).data.params, []
        for key, value in settings.items():
            text = str(value)[: self._LONGEST_VALUE]
            if key not in logged:
                new.append(Param(key, text))
            elif logged[key] != text:
                self.experiment.set_tag(self._id, key, text)
        for start in range(0, len(new), self._SETTINGS_AT_ONCE):
            self.experiment.log_batch(self._id, params=new[start : start + self._SETTINGS_AT_ONCE])

    def write_metrics(self, metrics: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        entries = [
            Metric(re.sub(r"[^\w/. -]", "_", name), float(value), now, step)  # as it requires
            for name, value in metrics.items()
        ]
        self.experiment.log_batch(self._id, entries)

    def write_samples(self, tag: str, samples: list[LoggedAnswer], step: int) -> None:
        columns = dict(
            zip(LoggedAnswer._fields, map(list, zip(*samples, strict=True)), strict=True)
        )
        self.experiment.log_table(
            self._id, {"step": [step] * len(samples)} | columns, f"{tag}.json"
        )

    def close(self, has_failed: bool) -> None:
        self.experiment.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


class SwanLab(Tracker):
    package = "swanlab"
    advice = "Run `swanlab login`, or set SWANLAB_MODE=offline."

    def open(self, tracked_id: str | None, title: str) -> str:
        import swanlab

        given = swanlab.Settings()  # from its environment variables
        self.experiment = swanlab.init(
            id=(tracked_id := tracked_id or uuid4().hex),
            resume="allow",
            name=given.experiment.name or title,
            project=given.project.name or _PROJECT,
            log_dir=os.environ.get("SWANLAB_LOG_DIR") or str(self.job.run.path / "swanlab"),
            settings=swanlab.Settings(terminal=swanlab.Settings.Terminal(proxy_type="none")),
        )
        return tracked_id

    def write_settings(self, settings: Settings) -> None:
        self.experiment.config.update(settings)

    def write_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.experiment.log(metrics, step)

    def write_samples(self, tag: str, samples: list[LoggedAnswer], step: int) -> None:
        import swanlab

        self.experiment.log({tag: [swanlab.Text(str(sample)) for sample in samples]}, step)

    def close(self, has_failed: bool) -> None:
        self.experiment.finish("aborted" if has_failed else "success")
