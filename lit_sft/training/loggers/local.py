"""The loggers that write only into the run's folder: TensorBoard and CSV."""

import csv
import io
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from lit_sft import files
from lit_sft.console import as_code
from lit_sft.training.loggers.base import (
    LoggedAnswer,
    LoggedJob,
    RunLogger,
    Settings,
    StandaloneLogger,
)

_ENCODING = "utf-8-sig"  # without the BOM, Excel shows Chinese as nonsense
_FORMULA = re.compile(r"(?!-([\d.]+(e[+-]\d+)?|inf)\Z)[=+\-@\t\r]")  # but not a negative number


class TensorBoard(RunLogger, TensorBoardLogger):
    def __init__(self, job: LoggedJob) -> None:
        RunLogger.__init__(self, job)
        TensorBoardLogger.__init__(self, job.run.path, "", "", default_hp_metric=False)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if self._experiment is None:
            # After a resume, TensorBoard hides the old entries of the steps that are taken again.
            purge_step = self.job.step + 1 if self.job.trains and self.job.step else None
            folder = str(self.job.run.events_dir)
            self._experiment = SummaryWriter(folder, purge_step=purge_step, flush_secs=10)
        return self._experiment

    def write_settings(self, settings: Settings) -> None:
        """For the HParams tab. Lightning's method would also fix the tab's columns, to those of
        whichever run is read first. Left open, the columns are all runs' settings and scores."""
        summary = hparams_pb(settings, trial_id=str(self.job.run.path))
        self.experiment.file_writer.add_summary(summary)

    def write_metrics(self, metrics: dict[str, float], step: int) -> None:
        TensorBoardLogger.log_metrics(self, metrics, step)

    def write_samples(self, tag: str, samples: list[LoggedAnswer], step: int) -> None:
        self.experiment.add_text(tag, _as_text(samples), step)


def log_samples(
    loggers: Iterable[Logger], split: str, samples: list[LoggedAnswer], step: int
) -> None:
    """To the run's loggers, and to a TensorBoard logger of the user's own."""
    for logger in loggers if samples else ():
        if isinstance(logger, RunLogger):
            logger.log_samples(split, samples, step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(f"{split}/predictions", _as_text(samples), step)


def _as_text(samples: list[LoggedAnswer]) -> str:
    """For TensorBoard, which reads text as Markdown."""
    return as_code("\n\n".join(map(str, samples)))


class CsvLogger(StandaloneLogger):
    """Writes a row for each value, so that a new score or a later job only adds rows."""

    @property
    def _folder(self) -> Path:
        return self.job.run.path / "csv"

    def start(self) -> None:
        """Drop the rows of the steps that a `fit` will take again."""
        for path in (self._folder / "metrics.csv", self._folder / "samples.csv"):
            if not (self.job.trains and path.exists()):
                continue
            with path.open(encoding=_ENCODING, errors="replace", newline="") as file:
                header, *rows = list(csv.reader(file)) or [[]]
            intact = (row for row in rows if len(row) == len(header) and row[0].isdecimal())
            kept = [row for row in intact if self.job.step and int(row[0]) <= self.job.step]
            files.write(path, _as_csv([header, *kept]).encode(_ENCODING) if header else b"")

    def write_settings(self, settings: Settings) -> None:
        text = _as_csv([("name", "value"), *settings.items()])
        files.write(self._folder / "settings.csv", text.encode(_ENCODING, "backslashreplace"))

    def write_metrics(self, metrics: dict[str, float], step: int) -> None:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        rows = [(step, name, float(value), now) for name, value in metrics.items()]
        self._append("metrics.csv", ("step", "name", "value", "time"), rows)

    def write_samples(self, tag: str, samples: list[LoggedAnswer], step: int) -> None:
        rows = [(step, tag, *sample) for sample in samples]
        self._append("samples.csv", ("step", "name", *LoggedAnswer._fields), rows)

    def _append(self, name: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / name).open("ab") as file:
            start = b"" if file.tell() else _as_csv([header]).encode(_ENCODING)
            file.write(start + _as_csv(rows).encode())


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet would compute a text that starts like a formula, unless a quote comes first."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and _FORMULA.match(value)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()
