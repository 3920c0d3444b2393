"""Checking the names that checkpoints and early stopping go by."""

from typing import TYPE_CHECKING

from lightning.pytorch.callbacks import Callback, EarlyStopping

from lit_sft.errors import require, suggest
from lit_sft.metrics.choice import is_ours, names_of
from lit_sft.metrics.scoring import LOSSES, Scoring, is_loss
from lit_sft.training.callbacks.compatibility import count_before_saving
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

DEFAULT = "val/rouge-l"
_OF_A_STEP = ("loss", "learning_rate", "grad_norm", "memory_gb", "mfu")
_BESIDE_METRICS = [
    *(f"val/{name}" for name in LOSSES),
    *(f"train/{name}" for name in _OF_A_STEP),
    "train/tokens_per_second",
    "train/computed_tokens_per_second",
    "loss",
]


def natural_mode(monitor: str, trial: Scoring | None) -> str:
    """Whether less ("min") or more ("max") is better."""
    name = monitor.removeprefix("val/")
    if trial and name in trial.higher_is_better:
        return "max" if trial.higher_is_better[name] else "min"
    return "min" if is_loss(monitor) else "max"


def require_logged(key: str, monitor: str, logged: list[str]) -> None:
    choices = [name for name in logged if name.startswith("val/")]
    require(
        monitor in logged,
        f"{key} is {monitor}, which is not logged.{suggest(monitor, logged)} "
        f"Use one of {', '.join(choices)}, add it to model.metrics, or log it with self.log.",
    )


def check_before_training(trainer: "Trainer", module: SFTModule) -> None:
    """A wrong name would otherwise show only at the first validation."""
    if _only_metrics_are_logged(trainer, module) and all(map(is_ours, module.metrics.values())):
        _check_monitors(trainer, logged_names(module))


def check_against_data(trainer: "Trainer", module: SFTModule, trial: Scoring | None) -> None:
    """Only raw text has a perplexity, and only records with answers have the other scores."""
    if "val" not in module.data.splits or not _only_metrics_are_logged(trainer, module):
        return
    if trial and list(trial.total) != _score_names(module):
        return  # a metric gives a dictionary, whose keys may depend on the records
    logged = list(_BESIDE_METRICS) if module.data.only_text("val") else logged_names(module)
    if not module.data.splits["val"].column("is_text").any():
        logged.remove("val/perplexity")
    _check_monitors(trainer, logged)


def logged_names(module: SFTModule) -> list[str]:
    return [*(f"val/{name}" for name in _score_names(module)), *_BESIDE_METRICS]


def _score_names(module: SFTModule) -> list[str]:
    """If each metric of the user's gives one number."""
    names: list[str] = []
    for key, metric in module.metrics.items():
        names += names_of(metric) if is_ours(metric) else [key]
    return names


def _check_monitors(trainer: "Trainer", logged: list[str]) -> None:
    require_logged("checkpoint.monitor", trainer.run_checkpoint.monitor, logged)
    for stopper in trainer.early_stopping_callbacks:
        require_logged("Early stopping's monitor", stopper.monitor, logged)


def _only_metrics_are_logged(trainer: "Trainer", module: SFTModule) -> bool:
    def logs_no_other(callback: Callback) -> bool:
        return type(callback) is EarlyStopping or type(callback).__module__.startswith("lit_sft.")

    return type(module) is SFTModule and all(map(logs_no_other, trainer.callbacks))


class EarlyStoppingSetup(Callback):
    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if stage == "fit" and stopper.monitor.startswith("val/"):
                require(
                    "val" in module.data.splits,
                    "Early stopping needs validation data. Set data.val or data.val_size.",
                )
                count_before_saving(stopper)
