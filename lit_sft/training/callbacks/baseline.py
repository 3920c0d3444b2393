"""The validation scores before the first step, against which a run is judged."""

import math
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.metrics.scoring import Scores
from lit_sft.storage.run.best import BASELINE_KEY
from lit_sft.training.callbacks.display import EvaluationProgress, log_line
from lit_sft.training.lightning_compat import validation_batches
from lit_sft.training.module import SFTModule


class Baseline(Callback):
    """Validates outside Lightning's validation loop, so that early stopping and the checkpoints
    never treat the untrained model as a candidate."""

    state_key = BASELINE_KEY

    def __init__(self) -> None:
        self.scores: Scores = {}
        self.progress: EvaluationProgress | None = None  # while it runs
        self._records = ""  # identifies the records that the loss was computed on
        self._is_fitting = False

    def state_dict(self) -> dict[str, Any]:
        others = {name: value for name, value in self.scores.items() if name != "loss"}
        return {"loss": self.scores.get("loss"), "others": others, "records": self._records}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting:
            loss, self._records = state_dict["loss"], state_dict["records"]
            self.scores = ({} if loss is None else {"loss": loss}) | state_dict.get("others", {})

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        self._is_fitting, self.progress = stage == "fit", None

    def on_train_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        batches, count = validation_batches(trainer)
        records = f"{batches.records_in(count)} of {batches.samples.notes.digest}" if count else ""
        if records != self._records:  # a resumed run may validate on other records
            self.scores, self._records = {}, records

    def on_train_epoch_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        """By this hook, unlike by `on_train_start`, the bar and the signal handlers are ready."""
        if trainer.global_step > 0 or not self._records:
            return
        batches, count = validation_batches(trainer)
        self.progress = progress = EvaluationProgress("val", batches.records_in(count))
        scores = module.validate_quickly(
            lambda batch: progress.add(range(batches.records_in(batch.number + 1)))
        )
        self.progress, goal = None, module.job.objective.goal
        if not math.isfinite(scores[goal]):
            return  # the first step will say what is wrong
        self.scores = scores
        log_line(trainer, ["step 0", f"val {goal} {scores[goal]:.4f}"])
        for logger in trainer.loggers:
            logger.log_metrics({f"val/{name}": value for name, value in scores.items()}, 0)
