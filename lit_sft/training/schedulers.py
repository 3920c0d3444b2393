"""Stepping learning-rate schedulers, which Lightning leaves to a module that optimises by hand."""

import warnings

from lightning import pytorch as pl
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_sft.errors import require


def step(trainer: pl.Trainer, steps_taken: int) -> None:
    """Step those that are due after so many optimizer steps."""
    for config in trainer.lr_scheduler_configs:
        unit = trainer.num_training_batches if config.interval == "epoch" else 1
        if steps_taken % (unit * config.frequency) == 0:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def replay(trainer: pl.Trainer) -> None:
    """Bring new schedulers to the present step. Their saved state would undo changed settings."""
    require(
        not any(isinstance(c.scheduler, ReduceLROnPlateau) for c in trainer.lr_scheduler_configs),
        "ReduceLROnPlateau cannot be used: for a run to resume, its learning rate must follow from "
        "the step alone. Choose another scheduler.",
    )
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for steps_taken in range(1, trainer.global_step + 1):
            step(trainer, steps_taken)
