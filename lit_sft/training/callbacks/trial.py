"""Pausing one of `tune`'s trials at the end of a round."""

import math
from collections.abc import Callable
from itertools import islice
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.training import validation_loss
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.display import log_line
from lit_sft.training.lightning_compat import find_callback, validation_batches
from lit_sft.training.module import SFTModule
from lit_sft.training.optim import Diverged


class Paused(Exception):
    """Ends a trial's `fit`. Lightning's `should_stop` would validate it, and mark it finished."""


class PauseTrial(Callback):
    """Once `step` steps are taken: give the validation loss to `record`, save, and pause."""

    def __init__(self, step: int, record: Callable[[float], None]) -> None:
        self._step, self._record = step, record

    def on_train_batch_start(self, trainer: pl.Trainer, module: SFTModule, *_: Any) -> None:
        if trainer.global_step < self._step:
            return
        loader, count = validation_batches(trainer)
        batches = islice(loader.without_prompts(), count)
        records = validation_loss.by_record(
            module.job, module.learner, module.memory_plan, module.criterion, batches
        ).values()
        loss = validation_loss.mean(records)["loss"]
        if not math.isfinite(loss):
            raise Diverged(f"The validation loss is {loss} at step {self._step}.")
        log_line(trainer, [f"step {self._step}", f"val loss {loss:.4f}"])
        self._record(loss)
        checkpoints = find_callback(trainer, RunCheckpoint)
        assert checkpoints is not None
        checkpoints.save_if_unsaved(trainer, module)
        for logger in trainer.loggers:  # or the exception would mark the trial as failed
            logger.finalize("success")
        raise Paused
