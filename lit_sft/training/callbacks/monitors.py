"""Choosing and checking the names that checkpoints and early stopping go by."""

from collections.abc import Iterable
from typing import Any, cast

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, EarlyStopping

from lit_sft.data.tokenize.cache import Samples
from lit_sft.errors import require, suggest
from lit_sft.metrics.collection import is_built_in
from lit_sft.metrics.scoring import CUT_OFF, LOSSES, Scorer, Scores, is_loss
from lit_sft.metrics.text import main_rouge
from lit_sft.objectives.config import make_objective
from lit_sft.training.job import Job
from lit_sft.training.lightning_compat import callbacks_of, count_before_saving
from lit_sft.training.module import SFTModule

AUTO = "auto"
_DEFAULT_OF_OLD_RUNS = "val/rouge-l"  # as their stored configs have it
_OF_A_STEP = ("loss", "learning_rate", "grad_norm", "memory_gb", "mfu")
_BESIDE_METRICS = [
    *(f"val/{name}" for name in LOSSES),
    *(f"train/{name}" for name in _OF_A_STEP),
    "train/tokens_per_second",
    "train/computed_tokens_per_second",
    "loss",
]


def rouge_for(samples: Samples) -> str:
    return main_rouge(map(samples.reference, range(len(samples))))


def choose(given: str, mode: str | None, job: Job) -> str:
    """The logged value that `checkpoint.monitor` means for this objective and validation data."""
    data = job.data
    if given == AUTO and job.objective.monitor:
        return job.objective.monitor
    if given in (AUTO, _DEFAULT_OF_OLD_RUNS) and data.only_text("val"):
        # A mode that was meant for ROUGE would make the highest loss the best. ROUGE is not
        # logged for raw text, so that case is refused.
        return "val/loss" if mode is None else _DEFAULT_OF_OLD_RUNS
    if given != AUTO:
        return given
    return f"val/{rouge_for(data.splits['val'])}" if "val" in data.splits else "val/loss"


def after_resume(chosen: str, earlier: Iterable[Scores]) -> str:
    """What `auto` means for a run that was validated before the score it would choose existed."""
    is_older = any(chosen not in scores and _DEFAULT_OF_OLD_RUNS in scores for scores in earlier)
    return _DEFAULT_OF_OLD_RUNS if is_older else chosen


def natural_mode(monitor: str, trial: Scorer | None) -> str:
    """Whether less ("min") or more ("max") is better."""
    name = monitor.removeprefix("val/")
    if trial and name in trial.higher_is_better:
        return "max" if trial.higher_is_better[name] else "min"
    return "min" if is_loss(monitor) or name == CUT_OFF else "max"


def require_logged(key: str, monitor: str, logged: list[str]) -> None:
    choices = [name for name in logged if name.startswith("val/")]
    require(
        monitor in logged,
        f"{key} is {monitor}, which is not logged.{suggest(monitor, logged)} "
        f"Use one of {', '.join(choices)}, add it to model.metrics, or log it with self.log.",
    )


def check_names(trainer: pl.Trainer, module: SFTModule, monitor: str) -> None:
    """A wrong name would otherwise show only at the first validation."""
    if _only_metrics_are_logged(trainer, module) and all(map(is_built_in, module.metrics.values())):
        _check_monitors(trainer, monitor, logged_names(module))


def check_against_data(
    trainer: pl.Trainer, module: SFTModule, monitor: str, trial: Scorer | None
) -> None:
    """Only raw text has a perplexity, and only records with answers have the other scores."""
    if "val" not in module.job.data.splits or not _only_metrics_are_logged(trainer, module):
        return
    if trial and list(trial.total) != _score_names(module):
        return  # a metric gives a dictionary, whose keys may depend on the records
    logged = list(_BESIDE_METRICS) if module.job.data.only_text("val") else logged_names(module)
    if not module.job.data.splits["val"].column("is_text").any():
        logged.remove("val/perplexity")
    _check_monitors(trainer, monitor, logged)


def logged_names(module: SFTModule) -> list[str]:
    objective = make_objective(module.objective)
    validated = [*_score_names(module), CUT_OFF]
    if objective.learns_from != "answers":
        validated += objective.scores
    trained = [f"train/{name}" for name in objective.scores]
    return [*(f"val/{name}" for name in validated), *trained, *_BESIDE_METRICS]


def _score_names(module: SFTModule) -> list[str]:
    """This takes each of the user's metrics to give one number, and not a dictionary."""
    names: list[str] = []
    for key, metric in module.metrics.items():
        names += cast(Any, metric).names if is_built_in(metric) else [key]
    return names


def _check_monitors(trainer: pl.Trainer, monitor: str, logged: list[str]) -> None:
    if monitor != AUTO:  # auto is resolved once the data is read
        require_logged("checkpoint.monitor", monitor, logged)
    for stopper in trainer.early_stopping_callbacks:
        require_logged("Early stopping's monitor", stopper.monitor, logged)


def _only_metrics_are_logged(trainer: pl.Trainer, module: SFTModule) -> bool:
    def logs_no_other(callback: Callback) -> bool:
        return type(callback) is EarlyStopping or type(callback).__module__.startswith("lit_sft.")

    return type(module) is SFTModule and all(map(logs_no_other, callbacks_of(trainer)))


class EarlyStoppingSetup(Callback):
    """It comes before the run folder is made, so that a refused job leaves none."""

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if stage == "fit" and stopper.monitor.startswith("val/"):
                require(
                    "val" in module.job.data.splits,
                    "Early stopping needs validation data. Set data.val or data.val_size.",
                )
                count_before_saving(stopper)
