"""Measuring how training is going: the losses, the speed and the time that is left."""

import math
import re
import statistics
import time
from collections import defaultdict, deque
from itertools import islice
from typing import Any

import psutil
import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.console import log, printable, shortened
from lit_sft.data.batches.loaders import Step
from lit_sft.memory.estimate import ModelShape
from lit_sft.metrics.names import NO_SIGNAL, REWARD
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.storage.run.best import LOSSES_KEY
from lit_sft.training.callbacks.display import (
    Display,
    Position,
    RecentStats,
    has_visible_bar,
    log_line,
)
from lit_sft.training.lightning_compat import TimeLimit, steps_between_validations
from lit_sft.training.loggers import LoggedAnswer
from lit_sft.training.loggers.local import log_samples
from lit_sft.training.module import SFTModule

_SCORES_SHOWN = 1  # of the objective's scores, so that a line fits a terminal
_PROMPTS_LOGGED = 3  # each with its best and its worst sampled answer
_LONGEST_ANSWER = 100  # characters, in the display
_TIMED_STEPS = 50  # the time left is estimated from this many of the latest steps

# Dense half-precision TFLOP/s from NVIDIA's data sheets. The first match counts. Lightning's own
# table lacks the A800 and the H200.
_PEAKS = {
    "B200": 2250,
    "H[128]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H[128]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "RTX 4090$": 165,
    "A10": 125,
    "L4": 121,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
}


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
        # For each step, if the objective has rewards: their mean, and the share of the prompts
        # whose answers all had the same reward
        self.rewards: list[float] = []
        self.no_signal: list[float] = []
        self.tokens = 0
        self.records = 0
        self.seconds = 0.0
        self.memory = 0.0
        self.position: Position | None = None  # while a run trains
        self.stats: RecentStats | None = None
        self._is_fitting = False
        self._recent: defaultdict[str, float] = defaultdict(float)  # sums since the last entry
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._validation_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        keys = ("losses", "rewards", "no_signal", "tokens", "records", "seconds")
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting:  # testing an older checkpoint must not undo the later steps
            vars(self).update(state_dict)

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        self._is_fitting = stage == "fit"
        self.position = self.stats = None
        self._recent.clear()

    def on_train_start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        self._peak = peak_flops(module.lm, module.device, trainer.world_size)
        self.position = self._position(trainer)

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
        self, trainer: pl.Trainer, module: SFTModule, outputs: dict[str, Any], step: Step, *_: Any
    ) -> None:
        self._count(module, step, outputs["mean_loss"])
        if NO_SIGNAL in (scores := outputs["scores"]):
            self.rewards.append(scores[REWARD])
            self.no_signal.append(scores[NO_SIGNAL])
        self.position = position = self._position(trainer)
        is_logged = trainer.global_step % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]
        has_entry = is_logged or position.step == position.steps
        # Between the log's entries, only the display shows answers, and only those to one prompt.
        has_display = isinstance(trainer.progress_bar_callback, Display)
        prompts = _PROMPTS_LOGGED if has_entry else int(has_display)
        samples = _best_and_worst_answers(module, prompts)
        self.stats = stats = self._recent_stats(module, outputs, samples)
        _log_speed(module, stats)
        if not has_entry:
            return

        if not is_logged and not trainer.should_stop:  # Lightning would leave the last steps out
            logged = trainer.logged_metrics
            entry = {name: float(v) for name, v in logged.items() if name.startswith("train/")}
            for logger in trainer.loggers:
                logger.log_metrics(entry, trainer.global_step)
        log_samples(trainer.loggers, "train", samples, trainer.global_step)
        if not has_visible_bar(trainer):
            log_line(trainer, [position.step_text(), *stats.words(), *position.outlook()])
            for line in stats.answers:
                log.info(line)
        elif has_display:  # lines would break another bar
            log_line(trainer, [position.step_text(), *stats.words(brief=True)])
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
        self._recent["flops"] += step_flops(module.learner.shape, step)

    def _recent_stats(
        self, module: SFTModule, outputs: dict[str, Any], samples: list[LoggedAnswer]
    ) -> RecentStats:
        # A run that samples has a loss that says little, so it shows all its scores.
        shown = None if module.job.objective.on_policy else _SCORES_SHOWN
        recent, memory = self._recent, memory_gb(module.device)
        self.memory = max(self.memory, memory)
        return RecentStats(
            loss=recent["loss"] / recent["steps"],
            learning_rate=outputs["learning_rate"],
            tokens_per_second=recent["tokens"] / recent["seconds"],
            computed_tokens_per_second=recent["computed_tokens"] / recent["seconds"],
            mfu=recent["flops"] / recent["seconds"] / self._peak if self._peak else None,
            memory_gb=memory,
            scores=dict(islice(outputs["recent_scores"].items(), shown)),
            answers=list(map(_as_line, samples[:2])),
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


def _best_and_worst_answers(module: SFTModule, prompts: int) -> list[LoggedAnswer]:
    """For so many of the latest step's prompts. This reads their records."""
    answers, train = module.criterion.step_answers, module.job.data.splits["train"]
    return [
        LoggedAnswer.of(train.record(index), train.reference(index), answer.text, answer.scores)
        for index, answer in (answers.best_and_worst(prompts) if answers else [])
    ]


def _as_line(sample: LoggedAnswer) -> str:
    reward = f"reward {sample.reward}: " if sample.reward else ""
    return printable(f"  {reward}{shortened(sample.prediction, _LONGEST_ANSWER)!r}")


def _validations_left(trainer: pl.Trainer) -> float:
    """This includes a validation that is due now, and the one after the last step."""
    if not (trainer.enable_validation and trainer.val_check_batch):
        return 0
    interval = steps_between_validations(trainer)
    in_all = math.ceil(trainer.estimated_stepping_batches / interval)
    return in_all - (trainer.global_step - 1) // interval


def _log_speed(module: SFTModule, stats: RecentStats) -> None:
    module.log("train/memory_gb", stats.memory_gb)
    module.log("train/tokens_per_second", stats.tokens_per_second)
    module.log("train/computed_tokens_per_second", stats.computed_tokens_per_second)
    if stats.mfu is not None:
        module.log("train/mfu", stats.mfu)
        module.log("mfu", stats.mfu, prog_bar=True, logger=False)


# Model FLOPs utilisation (MFU) is the arithmetic that a step needs, as a share of the peak.


def peak_flops(lm: CausalLM, device: torch.device, devices: int) -> float | None:
    """The operations a second of all devices together, or None if MFU cannot be computed."""
    # `step_flops` can count only a packed, dense model in which every layer attends.
    is_counted = not (lm.why_unpacked or moe.find(lm) or lm.is_recurrent)
    if device.type != "cuda" or lm.dtype == torch.float32 or not is_counted:
        return None
    gpu = torch.cuda.get_device_name(device)
    peaks = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", gpu))
    return next((devices * peak * 1e12 for peak in peaks), None)


def step_flops(shape: ModelShape, step: Step) -> int:
    """A shared token counts once, and nothing that is recomputed or padded counts at all."""
    return round(shape.operations(step.computed_tokens, step.answer_tokens, step.attention_scores))
