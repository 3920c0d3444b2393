"""Pausing one of `tune`'s trials at the end of a round."""

import math
from collections.abc import Callable
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.display import log_line
from lit_sft.training.lightning_compat import find_callback
from lit_sft.training.module import SFTModule
from lit_sft.training.optim import Diverged


class Paused(Exception):
    """Ends a trial's `fit`. Lightning's `should_stop` would validate it, and mark it finished."""


class PauseTrial(Callback):
    """Once `step` steps are taken: give the objective's goal to `record`, save, and pause."""

    def __init__(self, step: int, record: Callable[[float], None]) -> None:
        self._step, self._record = step, record

    def on_train_batch_start(self, trainer: pl.Trainer, module: SFTModule, *_: Any) -> None:
        if trainer.global_step < self._step:
            return
        goal = module.job.objective.goal
        score = module.validate_quickly()[goal]
        if not math.isfinite(score):
            raise Diverged(f"The validation {goal} is {score} at step {self._step}.")
        log_line(trainer, [f"step {self._step}", f"val {goal} {score:.4f}"])
        self._record(score)
        checkpoints = find_callback(trainer, RunCheckpoint)
        assert checkpoints is not None
        checkpoints.save_if_unsaved(trainer, module)
        for logger in trainer.loggers:  # or the exception would mark the trial as failed
            logger.finalize("success")
        raise Paused
