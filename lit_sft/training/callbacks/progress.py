"""How training is going: the bar, the lines in the log, and the speed."""

import math
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import psutil
import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, RichProgressBar

from lit_sft.console import log
from lit_sft.data.batching import Step
from lit_sft.storage.best import LOSSES_KEY
from lit_sft.training.callbacks.utilization import peak_flops, step_flops
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer


class ProgressBar(RichProgressBar):
    def get_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        metrics = super().get_metrics(*args, **kwargs)
        metrics.pop("v_num", None)
        return metrics


def memory_gb(device: torch.device) -> float:
    """A GPU's peak, or the process's present size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return psutil.Process().memory_info().rss / 1e9


class Progress(Callback):
    """Logs the speed since the loggers' last entry, and keeps each step's loss."""

    state_key = LOSSES_KEY

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.tokens = 0
        self.records = 0
        self.seconds = 0.0
        self.memory = 0.0
        self._recent: defaultdict[str, float] = defaultdict(float)  # sums since the last entry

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

    def on_train_epoch_start(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        self._clock = time.perf_counter()  # validating is no part of a step's time

    def on_train_batch_end(
        self, trainer: "Trainer", module: SFTModule, outputs: dict[str, Any], step: Step, *_: Any
    ) -> None:
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        self.seconds += seconds
        self.losses.append(outputs["mean_loss"])
        self.tokens += step.tokens
        self.records += step.records
        self._recent["seconds"] += seconds
        self._recent["tokens"] += step.tokens
        self._recent["computed_tokens"] += step.computed_tokens
        self._recent["flops"] += step_flops(module.shape, step)
        self._log_speed(module)

        is_logged = trainer.global_step % trainer.log_every_n_steps == 0
        is_last = trainer.global_step == trainer.estimated_stepping_batches
        if not (is_logged or is_last):
            return
        logged = trainer.logged_metrics
        entry = {name: float(value) for name, value in logged.items() if name.startswith("train/")}
        if not is_logged and not trainer.should_stop:  # Lightning would leave the last steps out
            for logger in trainer.loggers:
                logger.log_metrics(entry, trainer.global_step)
        if trainer.progress_bar_callback is None:
            log.info(_line(trainer, entry))
        self._recent.clear()

    def _log_speed(self, module: SFTModule) -> None:
        recent, memory = self._recent, memory_gb(module.device)
        self.memory = max(self.memory, memory)
        module.log("train/memory_gb", memory)
        for name in ("tokens", "computed_tokens"):
            module.log(f"train/{name}_per_second", recent[name] / recent["seconds"])
        if self._peak:
            mfu = recent["flops"] / recent["seconds"] / self._peak
            module.log("train/mfu", mfu)
            module.log("mfu", mfu, prog_bar=True, logger=False)


def _line(trainer: pl.Trainer, entry: dict[str, float]) -> str:
    """What takes the bar's place in a pipe."""
    line = f"step {trainer.global_step}"
    if math.isfinite(trainer.estimated_stepping_batches):
        line += f"/{trainer.estimated_stepping_batches}"
    line += f"  loss {entry['train/loss']:.4f}  {entry['train/tokens_per_second']:,.0f} tokens/s"
    line += f" ({entry['train/computed_tokens_per_second']:,.0f} computed)"
    if "train/mfu" in entry:
        line += f"  MFU {entry['train/mfu']:.0%}"
    return line
