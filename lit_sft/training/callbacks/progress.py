"""Measuring how training is going: the losses, the speed and the time that is left."""

import math
import statistics
import time
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any

import psutil
import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.data.batches.loaders import Step
from lit_sft.storage.run.best import LOSSES_KEY
from lit_sft.training.callbacks.display import display_of, is_watched, log_line
from lit_sft.training.callbacks.time_limit import TimeLimit
from lit_sft.training.callbacks.utilization import peak_flops, step_flops
from lit_sft.training.module import SFTModule
from lit_sft.training.status import Figures, Position

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

_TIMED_STEPS = 50  # the latest ones, by which the time left is told


def memory_gb(device: torch.device) -> float:
    """A GPU's peak, or the process's present size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return psutil.Process().memory_info().rss / 1e9


class Progress(Callback):
    """Logs the speed since the loggers' last entry, and keeps each step's loss."""

    state_key = LOSSES_KEY

    def __init__(self, time_limit: TimeLimit | None) -> None:
        self.time_limit = time_limit
        self.losses: list[float] = []
        self.tokens = 0
        self.records = 0
        self.seconds = 0.0
        self.memory = 0.0
        self._recent: defaultdict[str, float] = defaultdict(float)  # sums since the last entry
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._validation_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("losses", "tokens", "records", "seconds")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting:  # testing an older checkpoint must not undo the later steps
            vars(self).update(state_dict)

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        self._is_fitting = stage == "fit"
        self._recent.clear()

    def on_train_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        self._peak = peak_flops(module.lm, module.device, trainer.world_size)
        if display := display_of(trainer):
            display.position = self._position(trainer)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def on_validation_start(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        seconds = self._lap()  # validating is no part of a step's time
        if not trainer.sanity_checking:
            self._validation_seconds = seconds

    def _lap(self) -> float:
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        return seconds

    def on_train_batch_end(
        self, trainer: "Trainer", module: SFTModule, outputs: dict[str, Any], step: Step, *_: Any
    ) -> None:
        self._count(module, step, outputs["mean_loss"])
        figures, position = self._figures(module, outputs["learning_rate"]), self._position(trainer)
        _log_speed(module, figures)
        if display := display_of(trainer):
            display.position, display.figures = position, figures

        is_logged = trainer.global_step % trainer.log_every_n_steps == 0
        if not (is_logged or position.step == position.steps):
            return
        if not is_logged and not trainer.should_stop:  # Lightning would leave the last steps out
            logged = trainer.logged_metrics
            entry = {name: float(v) for name, v in logged.items() if name.startswith("train/")}
            for logger in trainer.loggers:
                logger.log_metrics(entry, trainer.global_step)
        if not is_watched(trainer):
            log_line(trainer, [position.step_text(), *figures.words(), *position.outlook()])
        elif display:  # lines would break a bar of the user's
            log_line(trainer, [position.step_text(), *figures.words(brief=True)])
        self._recent.clear()

    def _count(self, module: SFTModule, step: Step, loss: float) -> None:
        seconds = self._lap()
        self.seconds += seconds
        self._step_seconds.append(seconds)
        self.losses.append(loss)
        self.tokens += step.tokens
        self.records += step.records
        self._recent["steps"] += 1
        self._recent["loss"] += loss
        self._recent["seconds"] += seconds
        self._recent["tokens"] += step.tokens
        self._recent["computed_tokens"] += step.computed_tokens
        self._recent["flops"] += step_flops(module.shape, step)

    def _figures(self, module: SFTModule, learning_rate: float) -> Figures:
        recent, memory = self._recent, memory_gb(module.device)
        self.memory = max(self.memory, memory)
        return Figures(
            loss=recent["loss"] / recent["steps"],
            learning_rate=learning_rate,
            tokens_per_second=recent["tokens"] / recent["seconds"],
            computed_tokens_per_second=recent["computed_tokens"] / recent["seconds"],
            mfu=recent["flops"] / recent["seconds"] / self._peak if self._peak else None,
            memory_gb=memory,
        )

    def _position(self, trainer: pl.Trainer) -> Position:
        step, steps = trainer.global_step, trainer.estimated_stepping_batches
        seconds = math.inf
        if self._step_seconds and math.isfinite(steps):
            # The median, as a step that compiles or saves says little of the others.
            seconds = (steps - step) * statistics.median(self._step_seconds)
            seconds += _validations_left(trainer) * self._validation_seconds
        if self.time_limit:
            seconds = min(seconds, max(0, self.time_limit.time_remaining() or 0))
        return Position(step, steps, int(trainer.num_training_batches), seconds)


def _validations_left(trainer: pl.Trainer) -> float:
    """With one that is due after this step, and the one after the last step."""
    if not (trainer.enable_validation and trainer.val_check_batch):
        return 0
    interval = trainer.val_check_batch * (trainer.check_val_every_n_epoch or 1)
    in_all = math.ceil(trainer.estimated_stepping_batches / interval)
    return in_all - (trainer.global_step - 1) // interval


def _log_speed(module: SFTModule, figures: Figures) -> None:
    module.log("train/memory_gb", figures.memory_gb)
    module.log("train/tokens_per_second", figures.tokens_per_second)
    module.log("train/computed_tokens_per_second", figures.computed_tokens_per_second)
    if figures.mfu is not None:
        module.log("train/mfu", figures.mfu)
        module.log("mfu", figures.mfu, prog_bar=True, logger=False)
