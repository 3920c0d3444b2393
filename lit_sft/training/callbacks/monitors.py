"""Checking the names that checkpoints and early stopping go by."""

from typing import TYPE_CHECKING

from lightning.pytorch.callbacks import Callback, EarlyStopping

from lit_sft import metrics
from lit_sft.errors import require, suggest
from lit_sft.training.callbacks.compatibility import count_before_saving
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

DEFAULT = "val/rouge-l"
_OF_A_STEP = ("loss", "learning_rate", "grad_norm", "memory_gb", "mfu")
_LOGGED = [
    *(f"val/{name}" for name in ("loss", "perplexity", *metrics.NAMES)),
    *(f"train/{name}" for name in _OF_A_STEP),
    "train/tokens_per_second",
    "train/computed_tokens_per_second",
    "loss",
]


def natural_mode(monitor: str, module: SFTModule) -> str:
    """Whether less ("min") or more ("max") is better."""
    metric = dict(module.metrics.items()).get(monitor.removeprefix("val/"))
    if metric is not None and metric.higher_is_better is not None:
        return "max" if metric.higher_is_better else "min"
    return "min" if "loss" in monitor or "perplexity" in monitor else "max"


def require_logged(key: str, monitor: str, logged: list[str]) -> None:
    choices = [name for name in logged if name.startswith("val/")]
    require(
        monitor in logged,
        f"{key} is {monitor}, which is not logged.{suggest(monitor, logged)} "
        f"Use one of {', '.join(choices)}, or log it with self.log.",
    )


def check_before_training(trainer: "Trainer", module: SFTModule) -> None:
    """A wrong name would otherwise show only at the first validation."""
    if _only_our_names_are_logged(trainer, module):
        _check_monitors(trainer, _LOGGED)


def check_against_data(trainer: "Trainer", module: SFTModule) -> None:
    """Only raw text has a perplexity, and only records with answers have the other scores."""
    if "val" not in module.data.splits or not _only_our_names_are_logged(trainer, module):
        return
    absent = [f"val/{name}" for name in metrics.NAMES if module.data.only_text("val")]
    if not module.data.splits["val"].column("is_text").any():
        absent.append("val/perplexity")
    _check_monitors(trainer, [name for name in _LOGGED if name not in absent])


def _check_monitors(trainer: "Trainer", logged: list[str]) -> None:
    require_logged("checkpoint.monitor", trainer.run_checkpoint.monitor, logged)
    for stopper in trainer.early_stopping_callbacks:
        require_logged("Early stopping's monitor", stopper.monitor, logged)


def _only_our_names_are_logged(trainer: "Trainer", module: SFTModule) -> bool:
    def logs_no_other(callback: Callback) -> bool:
        return type(callback) is EarlyStopping or type(callback).__module__.startswith("lit_sft.")

    return (
        type(module) is SFTModule
        and len(module.metrics) == len(metrics.default_metrics())
        and all(map(logs_no_other, trainer.callbacks))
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
