"""The validation loss before the first step, against which a run is judged."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.data.batches.loaders import EvalBatches
from lit_sft.storage.run.best import BASELINE_KEY
from lit_sft.training.callbacks.display import display_of, log_line
from lit_sft.training.evaluation import loss_without_generating
from lit_sft.training.module import SFTModule
from lit_sft.training.status import Tally


class Baseline(Callback):
    """It generates nothing, and runs outside Lightning's validation loop, so that early stopping
    and the checkpoints never take the untrained model for a candidate."""

    state_key = BASELINE_KEY

    def __init__(self) -> None:
        self.loss: float | None = None
        self._records = ""  # names the records that the loss is of

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "records": self._records}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting:
            self.loss, self._records = state_dict["loss"], state_dict["records"]

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        self._is_fitting = stage == "fit"

    def on_train_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        batches, count = _validation_batches(trainer)
        records = f"{batches.records_in(count)} of {batches.samples.notes.digest}" if count else ""
        if records != self._records:  # a resumed run may validate on other records
            self.loss, self._records = None, records

    def on_train_epoch_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        """Unlike in `on_train_start`, the progress bar and the signal handlers are in place."""
        if trainer.global_step > 0 or not self._records:
            return
        with _evaluating(module):
            loss = loss_without_generating(module, _shown(trainer, *_validation_batches(trainer)))
        if not math.isfinite(loss):
            return  # the first step will say what is wrong
        self.loss = loss
        log_line(trainer, ["step 0", f"val loss {loss:.4f}"])
        for logger in trainer.loggers:
            logger.log_metrics({"val/loss": loss}, 0)


def _validation_batches(trainer: pl.Trainer) -> tuple[Any, int]:
    """The batches, and how many of them a validation takes. Every process must call this."""
    if not trainer.enable_validation:
        return None, 0
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True
    batches = trainer.val_dataloaders
    return batches, int(trainer.num_val_batches[0]) if isinstance(batches, EvalBatches) else 0


def _shown(trainer: pl.Trainer, batches: EvalBatches, count: int) -> Iterator[Any]:
    """The first `count` batches, counted on the progress bar."""
    tally, display = Tally("val", batches.records_in(count), []), display_of(trainer)
    if display:
        display.tally = tally
    for batch in islice(batches.without_prompts(), count):
        yield batch
        tally.add(range(batches.records_in(batch.number + 1)))
    if display:
        display.tally = None


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Dropout is off meanwhile. Afterwards each submodule is in the mode that it had."""
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, was_training in modes.items():
            each.training = was_training
