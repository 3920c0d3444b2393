"""Everything that adapts Lightning to SFTModule, under lit_sft's Trainer or Lightning's own.

The private attributes of Lightning's loops and callbacks are used here and nowhere else. Check this
file first when Lightning is upgraded.
"""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn

from lit_sft.errors import UserError, require
from lit_sft.models.precision import dtype_of
from lit_sft.models.trained import Finetuning
from lit_sft.parallel.base import Parallelism, SFTStrategy
from lit_sft.parallel.ddp import LightningStrategyAdapter
from lit_sft.storage import checkpoint as checkpoint_files
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.storage.run.folder import read_checkpoint
from lit_sft.training.auto import Choices
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.job import NO_LIMIT, TrainerSettings

T = TypeVar("T")


# Reading a Trainer


@dataclass
class TrainerExtras:
    """What lit_sft's Trainer knows, as its attribute `extras`, and Lightning's own does not."""

    has_auto_epochs: bool  # Lightning's max_epochs cannot hold auto
    choices: Choices
    checkpoint: Checkpoint | None = None  # Lightning reads `ckpt_path` only after `setup`


def settings_of(trainer: pl.Trainer, checkpoint: Checkpoint | None = None) -> TrainerSettings:
    extras = getattr(trainer, "extras", None) or TrainerExtras(False, Choices())
    epochs = NO_LIMIT if trainer.max_epochs is None else trainer.max_epochs
    hooks = find_callback(trainer, ExtraHooks)
    return TrainerSettings(
        stage=TrainerFn(trainer.state.fn).value,
        dtype=dtype_of(trainer.precision, trainer.strategy.root_device.type),
        max_grad_norm=trainer.gradient_clip_val or (hooks and hooks.hidden_clip_value) or 0.0,
        max_epochs="auto" if extras.has_auto_epochs and epochs == NO_LIMIT else epochs,
        max_steps=trainer.max_steps,
        limit_train_batches=trainer.limit_train_batches,
        checkpoint=checkpoint or extras.checkpoint,
        choices=extras.choices,
    )


def parallelism_of(trainer: pl.Trainer) -> Parallelism:
    strategy = trainer.strategy
    if hasattr(trainer, "extras") and isinstance(strategy, SFTStrategy):
        return strategy
    # DeepSpeedStrategy is a subclass of DDPStrategy.
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        and not isinstance(strategy, DeepSpeedStrategy | SFTStrategy),
        f"Lightning's own Trainer runs SFTModule on one device or with its DDPStrategy, and not "
        f"with {type(strategy).__name__}. Use lit_sft.Trainer, which takes the same arguments.",
    )
    require(
        trainer.precision not in ("bf16-true", "16-true"),
        f"With precision {trainer.precision}, Lightning's own Trainer would train in half "
        "precision, where small updates are lost. Give bf16-mixed or 16-mixed.",
    )
    return LightningStrategyAdapter(strategy)


def datamodule_of(trainer: pl.Trainer) -> SFTDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, SFTDataModule):
        raise UserError("SFTModule needs an SFTDataModule, as in trainer.fit(model, data).")
    return data


def callbacks_of(trainer: pl.Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def find_callback(trainer: pl.Trainer, kind: type[T]) -> T | None:
    return next((each for each in callbacks_of(trainer) if isinstance(each, kind)), None)


def number_of_batches(trainer: pl.Trainer) -> float:
    """The batches of the evaluation that is running, after any `limit_*_batches`."""
    if trainer.sanity_checking:
        return trainer.num_sanity_val_batches[0]
    if trainer.validating:
        return trainer.num_val_batches[0]
    return (trainer.num_test_batches if trainer.testing else trainer.num_predict_batches)[0]


# Preparing a Trainer


def missing_callbacks(trainer: pl.Trainer) -> list[Callback]:
    """Refuse a Trainer that cannot run the module. Returns the callbacks that it still needs."""
    parallelism_of(trainer)
    datamodule_of(trainer)
    require(
        trainer.gradient_clip_algorithm in (None, "norm"),
        "trainer.gradient_clip_algorithm cannot be set. Gradients are clipped by their norm.",
    )
    hooks = find_callback(trainer, ExtraHooks) or ExtraHooks()
    hooks.hide_clip_value(trainer)
    return [] if hooks in callbacks_of(trainer) else [hooks, TimedCheckpoints()]


def finish_trainer(trainer: pl.Trainer, finetuning: Finetuning) -> None:
    """Once the Trainer has those callbacks, order them, and give it our checkpoint files."""
    require(
        find_callback(trainer, ExtraHooks),
        "Your configure_callbacks leaves out SFTModule's. Add super().configure_callbacks().",
    )
    # ExtraHooks goes first, so that the user's callbacks see a resumed run's restored state.
    callbacks_of(trainer).sort(key=lambda callback: not isinstance(callback, ExtraHooks))
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # not if the user chose another
        trainer.strategy.checkpoint_io = CheckpointFiles()
    plugin = trainer.strategy.checkpoint_io
    require(
        finetuning.fits_in_memory or isinstance(plugin, CheckpointFiles),
        f"{type(plugin).__name__} cannot write a full run, whose tensors are gathered one by one "
        "as they are written. Leave that plugin out.",
    )


class ExtraHooks(Callback):
    """Calls SFTModule's hooks that Lightning lacks, and makes clipping work.

    A subclass may define `on_fit_start` without calling super(), so the module cannot rely on it.
    """

    hidden_clip_value: float | None = None

    def hide_clip_value(self, trainer: pl.Trainer) -> None:
        """Hide it until `setup`, since Lightning refuses to clip a manually optimised module."""
        if trainer.gradient_clip_val is not None:
            self.hidden_clip_value = trainer.gradient_clip_val
            trainer.gradient_clip_val = None

    def _restore_clip_value(self, trainer: pl.Trainer) -> None:
        if self.hidden_clip_value is not None:
            trainer.gradient_clip_val = self.hidden_clip_value
            self.hidden_clip_value = None

    def setup(self, trainer: pl.Trainer, module: Any, stage: str) -> None:
        self._restore_clip_value(trainer)
        module.before_callbacks_setup()

    def on_exception(self, trainer: pl.Trainer, *_: Any) -> None:
        self._restore_clip_value(trainer)

    def on_load_checkpoint(self, _trainer: pl.Trainer, _module: Any, content: Any) -> None:
        """Keep Lightning from restoring what `SFTModule.restore_training_state` restores.

        Lightning's way would tie the optimizer's state to one strategy, and bring back the old
        learning rate. Its counters also depend on the hook in which the checkpoint was written.
        """
        content.pop("loops", None)
        content["optimizer_states"], content["lr_schedulers"] = [], []

    def on_fit_start(self, _: pl.Trainer, module: Any) -> None:
        module.restore_training_state()

    def on_train_epoch_start(self, _: pl.Trainer, module: Any) -> None:
        module.prepare_reference()

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        """Lightning logs by a count of its own, which a restart would leave wrong."""
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


class TimedCheckpoints(Callback):
    """Makes ModelCheckpoint's `train_time_interval` work, which Lightning ignores for a manually
    optimised module."""

    def on_train_batch_end(self, trainer: pl.Trainer, _: pl.LightningModule, *args: Any) -> None:
        """Call ModelCheckpoint with a stand-in for the module that claims automatic optimisation.

        Lightning's own call follows, and finds the step saved already.
        """
        automatic: Any = SimpleNamespace(automatic_optimization=True)
        for callback in trainer.checkpoint_callbacks:
            if type(callback).on_train_batch_end is ModelCheckpoint.on_train_batch_end:
                callback.on_train_batch_end(trainer, automatic, *args)


class CheckpointFiles(TorchCheckpointIO):
    """Never leaves half a file, never runs pickled code, and reads every released version."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" not in str(path):
            checkpoint_files.write(Path(path), checkpoint)
            return
        require(
            checkpoint_files.finetuning_of(checkpoint).fits_in_memory,
            f"A full run's checkpoint cannot be written to {path}. Give a folder on a disk.",
        )
        super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class TimeLimit(Timer):
    """`trainer.max_time`, for each job. Lightning's Timer counts on after a resume, which would
    leave the resumed job time for one step only."""

    def __init__(self, limit: str | timedelta | dict[str, int]) -> None:
        super().__init__(limit)
        self.limit = limit

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            super().__init__(self.limit)  # forgets an earlier `fit` of this Trainer

    def state_dict(self) -> dict[str, Any]:
        return {}

    def has_cut_short(self, trainer: pl.Trainer) -> bool:
        is_up = (self.time_remaining() or 0) < 0
        return is_up and trainer.global_step < trainer.estimated_stepping_batches


def count_before_saving(stopper: EarlyStopping) -> None:
    """Make early stopping count when a validation ends, so that the checkpoint has the count."""
    stopper._check_on_train_epoch_end = False


# Steering the loops of `fit`


def seek(trainer: pl.Trainer, step: int) -> None:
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


def steps_between_validations(trainer: pl.Trainer) -> float:
    return (trainer.val_check_batch or 1) * (trainer.check_val_every_n_epoch or 1)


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


def validation_batches(trainer: pl.Trainer) -> tuple[Any, int]:
    """The loader of `fit`'s validation, and how many batches it takes. It is a collective."""
    if not trainer.enable_validation:
        return None, 0
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True
    loader = trainer.val_dataloaders
    return loader, int(trainer.num_val_batches[0]) if loader else 0
