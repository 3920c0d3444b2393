"""How training is going: the bar, the log and TensorBoard's curves."""

import math
import time
from collections import defaultdict
from typing import Any

import psutil
import torch
from lightning.pytorch.callbacks import Callback, RichProgressBar

from lit_sft.callbacks.utilization import step_flops
from lit_sft.console import log
from lit_sft.data.batching import Step
from lit_sft.parallel.estimate import Shape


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
    """Logs the means since its last entry, and keeps each step's loss."""

    state_key = "progress"

    def __init__(self, shape: Shape, peak: float | None) -> None:
        """`peak` is the operations a second of all the job's devices, where that is known."""
        self.shape, self.peak = shape, peak
        self.losses: list[float] = []
        self.tokens = self.records = 0
        self.seconds = self.memory = 0.0
        self._unlogged: defaultdict[str, float] = defaultdict(float)  # sums since the last entry

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("losses", "tokens", "records", "seconds")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    on_validation_end = on_train_epoch_start  # type: ignore[assignment]

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Step, *_: Any
    ) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - before
        self.losses.append(outputs["mean_loss"])
        self.tokens += batch.tokens
        self.records += batch.records
        module.log("loss", outputs["mean_loss"], prog_bar=True, logger=False, batch_size=1)
        amounts = {
            "steps": 1,
            "seconds": self._clock - before,
            "loss": outputs["mean_loss"],
            "tokens": batch.tokens,
            "computed_tokens": batch.computed_tokens,
            "flops": step_flops(self.shape, batch),
        }
        for name, amount in amounts.items():
            self._unlogged[name] += amount
        step = trainer.global_step
        if step % trainer.log_every_n_steps == 0 or step == module.total_steps:
            self._log(trainer, module, outputs)
            self._unlogged.clear()

    def _log(self, trainer: Any, module: Any, outputs: dict[str, float]) -> None:
        sums, step, memory = self._unlogged, trainer.global_step, memory_gb(module.device)
        self.memory = max(self.memory, memory)
        loss = sums["loss"] / sums["steps"]
        read, computed = (sums[name] / sums["seconds"] for name in ("tokens", "computed_tokens"))
        metrics = {
            "train/loss": loss,
            "train/learning_rate": outputs["learning_rate"],
            "train/tokens_per_second": read,
            "train/computed_tokens_per_second": computed,
            "train/memory_gb": memory,
        }
        speed = f"{read:,.0f} tokens/s ({computed:,.0f} computed)"
        if self.peak:
            metrics["train/mfu"] = sums["flops"] / sums["seconds"] / self.peak
            speed += f"  MFU {metrics['train/mfu']:.0%}"
            module.log("mfu", metrics["train/mfu"], prog_bar=True, logger=False, batch_size=1)
        if math.isfinite(outputs["grad_norm"]):
            metrics["train/grad_norm"] = outputs["grad_norm"]
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step)
        if trainer.progress_bar_callback is None:
            log.info(f"step {step}/{module.total_steps}  loss {loss:.4f}  {speed}")
