"""When the run's checkpoints and its adapter or model are written, and which are kept."""

import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from lit_sft.console import log
from lit_sft.errors import at_least, one_of, require
from lit_sft.metrics.rewards import RewardFailed
from lit_sft.parallel import collectives
from lit_sft.storage import checkpoint
from lit_sft.storage.run import best
from lit_sft.storage.run.folder import Run, step_file
from lit_sft.training.callbacks import monitors
from lit_sft.training.callbacks.progress import Progress
from lit_sft.training.callbacks.run_folder import run_folder_of, run_of
from lit_sft.training.lightning_compat import (
    find_callback,
    steps_between_validations,
    validate_now,
    validation_is_due,
)
from lit_sft.training.module import SFTModule
from lit_sft.training.preflight import check_disk_space, try_metrics

_ENDLESS = 10**9  # steps


class RunCheckpoint(Checkpoint):
    """Checkpoints. One is also written at each validation, and at the end.

    Args:
        every_n_train_steps: Optimizer steps between checkpoints. 0 is off.
        every_n_epochs: Epochs between checkpoints.
        train_time_interval: Time between checkpoints, as h:mm:ss.
        monitor: The logged value that decides best.ckpt at each validation. The lower val/loss
            breaks a tie. Under SFT, auto is val/loss if all of the validation data is raw text,
            val/macro-f1 for classification, val/rouge-l if any reference has Chinese, and
            otherwise val/word-rouge-l. Under DPO and SimPO it is val/reward-accuracy, under
            ORPO and KTO val/loss, under Distill val/divergence, and under GRPO val/reward. A named
            source's scores are val/NAME/loss and so on.
        mode: Whether less or more is better. By default what the metric or the objective states,
            or else less for a name with `loss` in it and more for the others.
        save_top_k: Keep the latest so many, and the best so many. -1 keeps all.
        save_last: Keep a copy of the latest as last.ckpt.
    """

    state_key = best.SCORES_KEY

    def __init__(
        self,
        every_n_train_steps: int = 800,
        every_n_epochs: int | None = None,
        train_time_interval: timedelta | None = None,
        monitor: str = monitors.AUTO,
        mode: Literal["min", "max"] | None = None,
        save_top_k: int = 3,
        save_last: bool = True,
    ) -> None:
        at_least(0, "checkpoint", every_n_train_steps=every_n_train_steps)
        at_least(0, "checkpoint", every_n_epochs=every_n_epochs)
        at_least(-1, "checkpoint", save_top_k=save_top_k)
        one_of((None, "min", "max"), "checkpoint", mode=mode)
        require(save_top_k or save_last, "checkpoint.save_top_k 0 needs checkpoint.save_last true.")
        self.every_n_train_steps = every_n_train_steps
        self.every_n_epochs = every_n_epochs
        self.train_time_interval = train_time_interval
        self._given_monitor = monitor
        self.monitor = monitor  # each `fit` resolves `auto`
        self.mode = mode
        self.save_top_k = save_top_k
        self.save_last = save_last
        self.scores: dict[int, dict[str, float]] = {}  # of each validated step
        self._run: Run | None = None
        self._resumed_from: Path | None = None  # until the first save after a resume
        self._lost: list[int] = []  # steps that cannot be the best, since no file holds them
        self._natural_mode = "max"
        self._is_fitting = False
        # A full run's step is large, so it is written once, before its validation. A resume
        # validates that step again.
        self._saves_once = False
        self._saved_step = -1
        self._written = Path()  # the checkpoint of that step, of which the others are duplicates
        self._saved_at = time.monotonic()

    def settings(self) -> dict[str, Any]:
        """The arguments, in the form that a config's section `checkpoint` has."""
        interval = self.train_time_interval
        return {
            "every_n_train_steps": self.every_n_train_steps,
            "every_n_epochs": self.every_n_epochs,
            "train_time_interval": str(interval) if interval else None,
            "monitor": self._given_monitor,
            "mode": self.mode,
            "save_top_k": self.save_top_k,
            "save_last": self.save_last,
        }

    # What Lightning and its users read from a checkpoint callback

    @property
    def last_model_path(self) -> str:
        return _if_exists(self._run.last_checkpoint) if self._run else ""

    @property
    def best_model_path(self) -> str:
        """The latest checkpoint, if there has been no validation."""
        path = _if_exists(self._run.best_checkpoint) if self._run else ""
        return path or self.last_model_path

    @property
    def best_model_score(self) -> Tensor | None:
        ranking = self.ranking()
        return torch.tensor(self.scores[ranking[0]][self.monitor]) if ranking else None

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting:  # testing an older checkpoint must not undo the later scores
            self.scores = state_dict["scores"]
            if self._given_monitor == monitors.AUTO:
                self.monitor = monitors.after_resume(self.monitor, self.scores.values())

    def ranking(self) -> list[int]:
        """The validated steps, best first. Of two with the same score, the lower loss wins."""
        sign = 1 if (self.mode or self._natural_mode) == "min" else -1
        values = {step: scores.get(self.monitor, math.nan) for step, scores in self.scores.items()}
        ranked = [
            step for step in values if step not in self._lost and not math.isnan(values[step])
        ]
        losses = {step: self.scores[step].get("val/loss", math.inf) for step in ranked}
        return sorted(ranked, key=lambda step: (sign * values[step], losses[step]))

    # When to save

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        self._run = run_of(trainer)
        self._is_fitting = stage == "fit"
        self._saves_once = not module.job.spec.method.finetuning.fits_in_memory
        if self._is_fitting:
            self.monitor = monitors.choose(self._given_monitor, self.mode, module)
            # Scoring a few records shows the names of the scores that a user's metrics give.
            trial = try_metrics(module.metrics, module.job)
            self._natural_mode = monitors.natural_mode(self.monitor, module.job.objective, trial)
            monitors.check_against_data(trainer, module, self.monitor, trial)

    def on_fit_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        if self._saves_once:
            trainer.fit_loop.setup_data()  # a collective, which counts an epoch's steps
            run, kept = run_of(trainer), self._most_checkpoints(trainer)
            collectives.on_first_rank(
                trainer.strategy, lambda: check_disk_space(module.job, module.lm, run, kept)
            )
        if module.job.checkpoint is None:
            return
        self._resumed_from = Path(module.job.checkpoint.weights.label)
        self._lost, self._saved_step = [], -1
        no_step_is_left = trainer.fit_loop.skip  # if so, Lightning calls none of the other hooks
        # The run may have been stopped in this step's validation, or have saved just before it.
        was_validating = validation_is_due(trainer) or self._resumes_from_best(trainer)
        if trainer.global_step not in self.scores and was_validating:
            validate_now(trainer)
        if no_step_is_left:
            self.on_train_end(trainer, module)

    def _resumes_from_best(self, trainer: pl.Trainer) -> bool:
        """The step of best.ckpt has been validated, even if that was not on the schedule."""
        assert self._resumed_from is not None
        best_file = self._resumed_from.with_name("best.ckpt")
        is_best = best_file.exists() and best_file.samefile(self._resumed_from)
        return trainer.enable_validation and trainer.strategy.broadcast(is_best)

    def on_train_batch_end(self, trainer: pl.Trainer, module: SFTModule, *_: Any) -> None:
        due = bool(self.every_n_train_steps) and trainer.global_step % self.every_n_train_steps == 0
        if self.train_time_interval:
            elapsed = timedelta(seconds=time.monotonic() - self._saved_at)
            due |= collectives.any_rank(trainer.strategy, elapsed >= self.train_time_interval)
        if due:
            self.save(trainer, module)

    def on_validation_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        """Generation needs memory that training did not. If it fails, the steps are not lost."""
        resumed = module.job.checkpoint
        if self._saves_once and resumed and resumed.step == trainer.global_step:
            return  # a file holds this step already
        if self._is_fitting and not trainer.sanity_checking:
            self.save_if_unsaved(trainer, module)

    def on_validation_end(self, trainer: pl.Trainer, module: SFTModule) -> None:
        if not self._is_fitting or trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        monitors.require_logged("checkpoint.monitor", self.monitor, list(logged))
        names = [name for name in logged if name.startswith("val/") or name == self.monitor]
        # A user's value may differ between ranks, and they must agree on the files to write.
        scores = trainer.strategy.broadcast({name: float(logged[name]) for name in names})
        self.scores[trainer.global_step] = scores
        self.save(trainer, module)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: SFTModule) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self.save(trainer, module)

    def on_train_end(self, trainer: pl.Trainer, module: SFTModule) -> None:
        if trainer.global_step not in self.scores and trainer.enable_validation:
            validate_now(trainer)  # the run has ended between two validations
        self.save_if_unsaved(trainer, module)

    def on_exception(self, trainer: pl.Trainer, module: SFTModule, error: BaseException) -> None:
        """A reward fails on all ranks at once, and between two updates. So no step need be lost."""
        if not (isinstance(error, RewardFailed) and self._is_fitting):
            return
        resumed = module.job.checkpoint
        if trainer.global_step > (resumed.step if resumed else 0):
            self.save_if_unsaved(trainer, module)

    def _most_checkpoints(self, trainer: pl.Trainer) -> int:
        """How many steps have a checkpoint at the same time, counting one that is being written."""
        if not run_folder_of(trainer).saves_checkpoints:
            return 0
        steps = int(min(trainer.estimated_stepping_batches, _ENDLESS))
        epoch = int(min(trainer.num_training_batches, _ENDLESS)) or 1
        validations = 0
        if trainer.enable_validation:
            validations = math.ceil(steps / min(steps_between_validations(trainer), _ENDLESS))
        saves = validations or 1  # there is one at the end
        if self.every_n_train_steps:
            saves += steps // self.every_n_train_steps
        if self.every_n_epochs:
            saves += steps // (epoch * self.every_n_epochs)
        saves = steps if self.train_time_interval else min(saves, steps)
        if self.save_top_k < 0:
            return saves
        latest = max(1, self.save_top_k)
        return min(saves, latest + min(validations, latest) + 1)

    # How to save

    def save_if_unsaved(self, trainer: pl.Trainer, module: SFTModule) -> None:
        if trainer.global_step != self._saved_step:
            self.save(trainer, module)

    def save(self, trainer: pl.Trainer, module: SFTModule) -> None:
        run, step = run_of(trainer), trainer.global_step
        is_written = self._saves_once and step == self._saved_step
        if not is_written:
            module.save_to_run(run)
        if run_folder_of(trainer).saves_checkpoints:
            if self._resumed_from:
                self._restore_best(trainer, self._resumed_from)
            paths = [run.checkpoints / name for name in self._names(step)]
            if not is_written:
                self._written = paths[0]
                trainer.save_checkpoint(self._written, weights_only=False)
            if trainer.is_global_zero:
                for path in paths:
                    if path != self._written:
                        checkpoint.duplicate(self._written, path)
                self._remove_old(run.checkpoints, step)
                for logger in trainer.loggers:
                    logger.after_save_checkpoint(self)  # type: ignore[arg-type]
        trainer.strategy.barrier()
        self._saved_step = step
        self._saved_at = time.monotonic()

    def _restore_best(self, trainer: pl.Trainer, resumed_from: Path) -> None:
        """After a resume, best.ckpt may be in another run, or be the best by another monitor."""
        ranking, progress = self.ranking(), find_callback(trainer, Progress)
        assert progress is not None

        def restore() -> list[int]:
            scores = {step: self.scores[step] for step in ranking}
            return best.restore(
                run_of(trainer), scores, trainer.global_step, progress.losses, resumed_from
            )

        self._lost = collectives.on_first_rank(trainer.strategy, restore)
        self._resumed_from = None
        if self._lost:
            log.warning(
                f"By {self.monitor}, step {self._lost[0]} was the best so far, but no checkpoint "
                "of it is left. best.ckpt and best_step are the best of the steps that are left."
            )

    def _names(self, step: int) -> list[str]:
        names = []
        if self.save_top_k:
            names.append(step_file(step))
        ranking = self.ranking()
        if ranking and ranking[0] == step:
            names.append("best.ckpt")
        if self.save_last:  # written last, so a kill cannot leave it ahead of the others
            names.append("last.ckpt")
        return names

    def _remove_old(self, folder: Path, step: int) -> None:
        if not self.save_last:  # a last.ckpt from before a resume would pass for the latest
            (folder / "last.ckpt").unlink(missing_ok=True)
        if self.save_top_k <= 0:
            return
        kept = {step_file(step) for step in self.ranking()[: self.save_top_k]}
        so_far = sorted(p for p in folder.glob("step-*.ckpt") if p.name <= step_file(step))
        for path in so_far[: -self.save_top_k]:
            if path.name not in kept:
                path.unlink()


def _if_exists(path: Path) -> str:
    return str(path) if path.exists() else ""
