"""Keeping the run's status file current, for `lit_sft runs` to read."""

import math
import time
from contextlib import suppress
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft import files
from lit_sft.storage.results import finite
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule

_SECONDS_BETWEEN_WRITES = 10


class StatusWriter(Callback):
    def __init__(self, checkpoints: RunCheckpoint) -> None:
        self._checkpoints = checkpoints
        self._written_at: float | None = None  # None unless a run is training

    def on_train_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        self._write(trainer, module)

    def on_train_batch_end(self, trainer: pl.Trainer, module: SFTModule, *_: Any) -> None:
        if time.monotonic() - (self._written_at or 0) >= _SECONDS_BETWEEN_WRITES:
            self._write(trainer, module)

    def on_fit_end(self, trainer: pl.Trainer, module: SFTModule) -> None:
        self._write(trainer, module)
        self._written_at = None

    def on_exception(self, trainer: pl.Trainer, module: SFTModule, _: BaseException) -> None:
        if self._written_at is not None:
            self.on_fit_end(trainer, module)

    def _write(self, trainer: pl.Trainer, module: SFTModule) -> None:
        self._written_at = time.monotonic()
        if not trainer.is_global_zero:
            return
        checkpoints, steps = self._checkpoints, module.job.total_steps
        ranking = checkpoints.ranking()
        best = finite(checkpoints.scores[ranking[0]]) if ranking else {}
        status = {
            "step": trainer.global_step,
            "steps": int(steps) if math.isfinite(steps) else None,
            "monitor": checkpoints.monitor,
            "best_score": best.get(checkpoints.monitor),
        }
        with suppress(files.CannotWrite):  # training can go on without it
            files.write_json(run_of(trainer).status_file, status)
