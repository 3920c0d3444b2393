"""Checking, before a full run begins, that its disk can hold what it will save."""

import math
import shutil
from datetime import timedelta
from typing import Protocol

from lightning import pytorch as pl

from lit_sft.console import log
from lit_sft.errors import require
from lit_sft.parallel import collectives
from lit_sft.training.callbacks.run_folder import run_folder_of, run_of
from lit_sft.training.module import SFTModule

_FP32 = 4  # bytes
_ENDLESS = 10**9  # steps


class SavingSchedule(Protocol):
    """The settings of RunCheckpoint that decide how many files are kept."""

    every_n_train_steps: int
    every_n_epochs: int | None
    train_time_interval: timedelta | None
    save_top_k: int


def check(trainer: pl.Trainer, module: SFTModule, settings: SavingSchedule) -> None:
    trainer.fit_loop.setup_data()  # which counts an epoch's steps. Every process must call it.
    collectives.on_first_rank(trainer.strategy, lambda: _check_room(trainer, module, settings))


def _check_room(trainer: pl.Trainer, module: SFTModule, settings: SavingSchedule) -> None:
    """A disk that fills up later loses only the steps since a save, so that gets a warning."""
    run, lm = run_of(trainer), module.lm
    checkpoints = _most_checkpoints(trainer, settings)
    moments = 2 if module.optimizer == "adamw" else 0
    checkpoint = lm.trainable_size * _FP32 * (1 + moments)
    model = (lm.trainable_size + lm.frozen_size) * _FP32
    # The next model is written beside the old one, but not while the next checkpoint is.
    next_model = max(0, model - checkpoint) if checkpoints else model
    needed = checkpoints * checkpoint + model + next_model
    # A resumed run replaces what it has. Some of that may be one file under several names.
    saved = (*run.checkpoints.glob("*.ckpt"), *run.model_dir.glob("*.safetensors"))
    sizes = {stat.st_ino: stat.st_size for stat in (path.stat() for path in saved)}
    room = shutil.disk_usage(run.path).free + sum(sizes.values())
    one_save = model + (checkpoint if checkpoints else 0)
    require(
        one_save <= room,
        f"The disk of {run.path} has room for {room / 1e9:.3g} GB, but one save of this run takes "
        f"{one_save / 1e9:.3g} GB, so all of its training would be lost. Free some space, or "
        "choose another --run.",
    )
    if needed > room:
        log.warning(
            f"The disk of {run.path} has room for {room / 1e9:.3g} GB, but this run will keep up "
            f"to {needed / 1e9:.3g} GB: {checkpoints} checkpoint(s) of {checkpoint / 1e9:.3g} "
            "GB, and model/. Free some space, lower checkpoint.save_top_k, or choose another --run."
        )


def _most_checkpoints(trainer: pl.Trainer, settings: SavingSchedule) -> int:
    """How many steps have a checkpoint at the same time, counting one that is being written."""
    if not run_folder_of(trainer).saves_checkpoints:
        return 0
    steps = int(min(trainer.estimated_stepping_batches, _ENDLESS))
    epoch = int(min(trainer.num_training_batches, _ENDLESS)) or 1
    validations = 0
    if trainer.enable_validation:
        interval = int(min(trainer.val_check_batch or 1, _ENDLESS)) * (
            trainer.check_val_every_n_epoch or 1
        )
        validations = math.ceil(steps / interval)
    saves = validations or 1  # there is one at the end
    if settings.every_n_train_steps:
        saves += steps // settings.every_n_train_steps
    if settings.every_n_epochs:
        saves += steps // (epoch * settings.every_n_epochs)
    saves = steps if settings.train_time_interval else min(saves, steps)
    if settings.save_top_k < 0:
        return saves
    latest = max(1, settings.save_top_k)
    best = min(validations, latest)
    return min(saves, latest + best + 1)
