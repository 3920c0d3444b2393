"""Stopping a run that has gone wrong, before it can overwrite a good checkpoint."""

import math
from typing import TYPE_CHECKING, Any

import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.console import log, warn_once
from lit_sft.errors import UserError
from lit_sft.models.precision import precision_without_overflow
from lit_sft.models.tuning.injection import unused_targets

if TYPE_CHECKING:
    from lit_sft.training.module import SFTModule

MAX_SKIPS = 12  # halving so often takes the loss scale from 65536 to 16


class FiniteGuard(Callback):
    def __init__(self) -> None:
        self.skips = 0

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: "SFTModule", outputs: dict[str, Any], *_: Any
    ) -> None:
        step = trainer.global_step
        if step == 1 and (idle := unused_targets(module.lm)):
            warn_once(
                f"This model never calls {', '.join(idle)}, so LoRA there learns nothing. Leave "
                "that out of model.lora.targets."
            )
        fp16 = module.lm.dtype == torch.float16
        self.skips = 0 if math.isfinite(outputs["grad_norm"]) else self.skips + 1
        if not math.isfinite(outputs["mean_loss"]):
            problem = f"The loss is {outputs['mean_loss']} at step {step}, which is not finite"
        elif self.skips and not fp16:
            problem = f"The gradient is not finite at step {step}"
        elif self.skips >= MAX_SKIPS:
            problem = f"fp16 has overflowed in {self.skips} steps in a row, up to step {step}"
        else:
            if self.skips:
                log.info(
                    f"Step {step} overflowed in fp16 and was skipped; the loss scale is lowered."
                )
            return
        wider = precision_without_overflow(trainer.strategy.root_device.type)
        fix = f"pass --trainer.precision {wider}" if fp16 else "check the model's weights"
        raise UserError(
            f"{problem}. The run has stopped, and its checkpoints are untouched.\n"
            f"Lower --model.learning_rate, or {fix}."
        )
