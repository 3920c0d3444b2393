"""`trainer.max_time`, as a limit on each job."""

from datetime import timedelta
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Timer


class TimeLimit(Timer):
    """Lightning's Timer counts on after a resume, which then has time for one step only."""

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
