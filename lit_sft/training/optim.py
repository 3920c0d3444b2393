"""The default optimizer and its schedule, the stepping of any scheduler, and each step's check."""

import math
import warnings
from typing import Any

import torch
from lightning import pytorch as pl
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import get_scheduler

from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.precision import precision_without_overflow
from lit_sft.training.settings import ModelSettings

MAX_OVERFLOWS = 12  # in a row. That many halvings take fp16's loss scale from 65536 to 16.


class Diverged(UserError):
    """The loss or the gradient is no longer finite."""


def make_optimizer(lm: CausalLM, settings: ModelSettings) -> Optimizer:
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, parameter in lm.trainable.items():
        is_norm_or_bias = len(lm.trainable_shapes[name]) < 2 or "norm" in name.lower()
        (exempt if is_norm_or_bias and name not in lm.added else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    rate, decay = float(settings.learning_rate), settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, rate, weight_decay=decay)
    # The unfused step takes a copy of the moments. But in fp16, the fused step would unscale the
    # gradients only after the hooks have seen them.
    fused = True if lm.trains_base_weights and lm.dtype != torch.float16 else None
    return torch.optim.AdamW(groups, rate, weight_decay=decay, fused=fused)


def check_schedule(settings: ModelSettings, total_steps: float) -> None:
    needs_total = settings.lr_schedule != "constant" or 0 < float(settings.warmup_steps) < 1
    require(
        math.isfinite(total_steps) or not needs_total,
        "The learning rate's schedule needs an end. Set trainer.max_epochs or max_steps, or "
        "--model.lr_schedule constant with a warm-up in steps.",
    )


def make_scheduler(
    optimizer: Optimizer, settings: ModelSettings, total_steps: float
) -> LRScheduler:
    check_schedule(settings, total_steps)
    schedule, warmup = settings.lr_schedule, float(settings.warmup_steps)
    if 0 < warmup < 1:  # a share of all steps
        warmup *= total_steps
    name = "constant_with_warmup" if schedule == "constant" else schedule
    return get_scheduler(name, optimizer, math.ceil(warmup), total_steps)


def step_schedulers(trainer: pl.Trainer, steps_taken: int) -> None:
    """Step the schedulers that are due. Lightning leaves that to a manually optimised module."""
    for config in trainer.lr_scheduler_configs:
        unit = trainer.num_training_batches if config.interval == "epoch" else 1
        if steps_taken % (unit * config.frequency) == 0:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def replay_schedulers(trainer: pl.Trainer) -> None:
    """Bring new schedulers to the present step. Their saved state would undo changed settings."""
    require(
        not any(isinstance(c.scheduler, ReduceLROnPlateau) for c in trainer.lr_scheduler_configs),
        "ReduceLROnPlateau cannot be used: for a run to resume, its learning rate must follow from "
        "the step alone. Choose another scheduler.",
    )
    with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped
        for steps_taken in range(1, trainer.global_step + 1):
            step_schedulers(trainer, steps_taken)


class FiniteGuard:
    """Stops a run that has gone wrong, before it can overwrite a good checkpoint."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._overflows = 0

    def check(self, step: int | None, loss: float, grad_norm: float) -> None:
        is_fp16 = self._dtype == torch.float16
        self._overflows = 0 if math.isfinite(grad_norm) else self._overflows + 1
        if not math.isfinite(loss):
            problem = f"The loss is {loss} at step {step}, which is not finite"
        elif self._overflows and not is_fp16:
            problem = f"The gradient is not finite at step {step}"
        elif self._overflows >= MAX_OVERFLOWS:
            problem = f"fp16 has overflowed in {self._overflows} steps in a row, up to step {step}"
        else:
            if self._overflows:
                log.info(
                    f"Step {step} overflowed in fp16 and was skipped; the loss scale is lowered."
                )
            return
        wider = precision_without_overflow(self._device.type)
        fix = f"pass --trainer.precision {wider}" if is_fp16 else "check the model's weights"
        raise Diverged(
            f"{problem}. The run has stopped, and its checkpoints are untouched.\n"
            f"Lower --model.learning_rate, or {fix}."
        )
