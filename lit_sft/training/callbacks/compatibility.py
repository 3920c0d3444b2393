"""Making Lightning's own options and callbacks behave here as they do elsewhere."""

from types import SimpleNamespace
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint


def count_before_saving(stopper: EarlyStopping) -> None:
    """Let it update its patience when a validation ends, so that the checkpoint includes that."""
    stopper._check_on_train_epoch_end = False


class ManualOptimization(Callback):
    """Makes `gradient_clip_val` and ModelCheckpoint's `train_time_interval` work.

    Lightning refuses the first, and ignores the second, for a module that steps its own optimizer.
    """

    hidden_clip_value: float | None = None

    def hide_clip_value(self, trainer: pl.Trainer) -> None:
        """Lightning refuses `gradient_clip_val` in a check that comes before `setup`."""
        if trainer.gradient_clip_val is not None:
            self.hidden_clip_value = trainer.gradient_clip_val
            trainer.gradient_clip_val = None

    def _restore_clip_value(self, trainer: pl.Trainer) -> None:
        if self.hidden_clip_value is not None:
            trainer.gradient_clip_val = self.hidden_clip_value
            self.hidden_clip_value = None

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        self._restore_clip_value(trainer)

    def on_exception(self, trainer: pl.Trainer, *_: Any) -> None:
        self._restore_clip_value(trainer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, *args: Any
    ) -> None:
        """Call ModelCheckpoint with a stand-in for the module that claims automatic optimization.

        Lightning's own call follows, and finds the step saved already.
        """
        automatic: Any = SimpleNamespace(automatic_optimization=True)
        for callback in trainer.checkpoint_callbacks:
            if type(callback).on_train_batch_end is ModelCheckpoint.on_train_batch_end:
                callback.on_train_batch_end(trainer, automatic, *args)
