"""Saying before a full run begins that its disk will fill up."""

import shutil
from typing import TYPE_CHECKING

from lit_sft.console import log
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

_FP32 = 4  # bytes


def warn_if_short(trainer: "Trainer", module: SFTModule, checkpoints: float) -> None:
    """`checkpoints` is how many of them exist at once."""
    run, lm = run_of(trainer), module.lm
    moments = 2 if module.optimizer == "adamw" else 0
    checkpoint = lm.trainable_size * _FP32 * (1 + moments)
    model = (lm.trainable_size + lm.frozen_size) * _FP32
    # The next model is written beside the old one, but not while the next checkpoint is.
    needed = checkpoints * checkpoint + model + max(0, model - checkpoint * min(1, checkpoints))
    # A resumed run replaces what it has. Some of that may be one file under several names.
    saved = (*run.checkpoints.glob("*.ckpt"), *run.model_dir.glob("*.safetensors"))
    sizes = {stat.st_ino: stat.st_size for stat in (path.stat() for path in saved)}
    room = shutil.disk_usage(run.path).free + sum(sizes.values())
    if needed > room:
        log.warning(
            f"The disk of {run.path} has room for {room / 1e9:.3g} GB, but this run will keep up "
            f"to {needed / 1e9:.3g} GB: {checkpoints:.0f} checkpoint(s) of {checkpoint / 1e9:.3g} "
            "GB, and model/. Free some space, lower checkpoint.save_top_k, or choose another --run."
        )
