"""Going on from a checkpoint: the optimizer, the schedule and Lightning's counters."""

from typing import TYPE_CHECKING, Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.console import log
from lit_sft.storage.checkpoint import Checkpoint, CheckpointDict
from lit_sft.training import schedulers

if TYPE_CHECKING:
    from lit_sft.training.module import SFTModule


class Resume(Callback):
    """Lightning restores the module's weights and the callbacks. This does the rest.

    Lightning's own way would tie the optimizer's state to one strategy, and bring back the old
    learning rate. Its counters also depend on the hook in which the checkpoint was written.
    """

    _checkpoint: Checkpoint | None = None

    def on_load_checkpoint(
        self, trainer: pl.Trainer, module: "SFTModule", content: CheckpointDict
    ) -> None:
        if trainer.state.fn == "fit":
            self._checkpoint = Checkpoint.of(content, str(trainer.ckpt_path), module.source)
        content.pop("loops", None)
        content["optimizer_states"] = []
        content["lr_schedulers"] = []

    def on_fit_start(self, trainer: pl.Trainer, module: "SFTModule") -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint and checkpoint.optimizer:
            module.parallelism.write_optimizer(module.lm, checkpoint.optimizer)
            _seek(trainer, checkpoint.step)
            _describe(checkpoint, module)
        schedulers.replay(trainer)  # a second `fit` of one Trainer needs this too

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        """Lightning logs by a count of its own, which a restart would leave wrong."""
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def _describe(checkpoint: Checkpoint, module: "SFTModule") -> None:
    log.info(f"Resuming at step {checkpoint.step} from {checkpoint.weights.label}")
    then = _by_config_key(checkpoint.schedule) | checkpoint.settings
    now = _by_config_key(module.schedule_settings()) | module.training_settings()
    changes = [
        f"{key} was {then[key]}, and is {now[key]}"
        for key in now
        if then.get(key, now[key]) != now[key]
    ]
    if changes:
        log.warning(f"This run goes on with other settings than it had: {'; '.join(changes)}.")


def _by_config_key(schedule: dict[str, Any]) -> dict[str, Any]:
    total = "the schedule's length in steps"
    return {total if key == "total_steps" else f"model.{key}": v for key, v in schedule.items()}


def _seek(trainer: pl.Trainer, step: int) -> None:
    """Set the loops' counters, which all follow from the step."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop.setup_data()
    epoch, batch = divmod(step, int(trainer.num_training_batches))
    steps = epoch_loop.manual_optimization.optim_step_progress
    for progress in (fit_loop.epoch_progress, epoch_loop.batch_progress, steps):
        progress.reset()
    fit_loop.epoch_progress.increment_by(epoch)
    epoch_loop.batch_progress.increment_by(batch)
    epoch_loop.batch_progress.total.increment_by(step - batch)
    steps.increment_by(step)
    epoch_loop.restarting = bool(batch)


def validation_is_due(trainer: pl.Trainer) -> bool:
    """Whether a validation is due after this step. After a restart, Lightning would skip it."""
    step, every_n_epochs = trainer.global_step, trainer.check_val_every_n_epoch
    if not trainer.val_check_batch:
        return False
    if every_n_epochs is None:  # the interval counts on across epochs
        return step % trainer.val_check_batch == 0
    epoch, batch = divmod(step - 1, int(trainer.num_training_batches))
    return (epoch + 1) % every_n_epochs == 0 and (batch + 1) % trainer.val_check_batch == 0


def validate_now(trainer: pl.Trainer) -> None:
    """Run `fit`'s validation outside its schedule."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
