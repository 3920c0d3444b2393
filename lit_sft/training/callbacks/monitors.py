"""Checking the names that checkpoints and early stopping go by."""

from typing import TYPE_CHECKING

from lightning.pytorch.callbacks import Callback, EarlyStopping

from lit_sft import metrics
from lit_sft.errors import require, suggest
from lit_sft.training.callbacks.compatibility import count_before_saving
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

_LOGGED = [*(f"val/{name}" for name in ("loss", *metrics.NAMES)), "train/loss"]


def require_logged(key: str, monitor: str, logged: list[str]) -> None:
    choices = [name for name in logged if "/" in name]
    require(
        monitor in logged,
        f"{key} is {monitor}, which is not logged.{suggest(monitor, logged)} "
        f"Use one of {', '.join(choices)}, or log it with self.log.",
    )


def check_before_training(trainer: "Trainer", module: SFTModule) -> None:
    """A wrong name would otherwise show only at the first validation."""
    if _only_our_names_are_logged(trainer, module):
        require_logged("checkpoint.monitor", trainer.run_checkpoint.monitor, _LOGGED)
        for stopper in trainer.early_stopping_callbacks:
            require_logged("Early stopping's monitor", stopper.monitor, _LOGGED)


def _only_our_names_are_logged(trainer: "Trainer", module: SFTModule) -> bool:
    def is_silent(callback: Callback) -> bool:
        return type(callback) is EarlyStopping or type(callback).__module__.startswith("lit_sft.")

    return (
        type(module) is SFTModule
        and len(module.metrics) == len(metrics.default_metrics())
        and all(map(is_silent, trainer.callbacks))
    )


class EarlyStoppingSetup(Callback):
    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if stage == "fit" and stopper.monitor.startswith("val/"):
                require(
                    "val" in module.data.splits,
                    "Early stopping needs validation data. Set data.val or data.val_size.",
                )
                count_before_saving(stopper)
