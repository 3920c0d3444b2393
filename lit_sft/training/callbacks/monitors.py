"""Choosing and checking the names that checkpoints and early stopping go by."""

from collections.abc import Iterable
from typing import Any, cast

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, EarlyStopping

from lit_sft.data.tokenize.cache import Samples
from lit_sft.errors import require, suggest
from lit_sft.metrics.classification import CLASSIFICATION, MACRO_F1
from lit_sft.metrics.collection import is_built_in, is_minor
from lit_sft.metrics.names import CUT_OFF, LOSSES, SAMPLING_SCORES, is_loss, without_source
from lit_sft.metrics.scoring import Scorer, Scores
from lit_sft.metrics.text import main_rouge
from lit_sft.objectives import Objective
from lit_sft.objectives.config import make_objective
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


def choose(given: str, mode: str | None, module: SFTModule) -> str:
    """The logged value that `checkpoint.monitor` means for this objective and validation data."""
    data, objective = module.job.data, module.job.objective
    if given == AUTO and objective.monitor:
        return objective.monitor
    if given in (AUTO, _DEFAULT_OF_OLD_RUNS) and data.only_text("val"):
        # A mode that was meant for ROUGE would make the highest loss the best. ROUGE is not
        # logged for raw text, so that case is refused.
        return "val/loss" if mode is None else _DEFAULT_OF_OLD_RUNS
    if given != AUTO:
        return given
    if "val" not in data.splits:
        return "val/loss"
    return f"val/{MACRO_F1 if CLASSIFICATION in module.metrics else rouge_for(data.splits['val'])}"


def after_resume(chosen: str, earlier: Iterable[Scores]) -> str:
    """What `auto` means for a run that was validated before the score it would choose existed."""
    is_older = any(chosen not in scores and _DEFAULT_OF_OLD_RUNS in scores for scores in earlier)
    return _DEFAULT_OF_OLD_RUNS if is_older else chosen


def natural_mode(monitor: str, objective: Objective, trial: Scorer | None) -> str:
    """Whether less ("min") or more ("max") is better."""
    stated = objective.higher_is_better | (trial.higher_is_better if trial else {})
    for name in (monitor.removeprefix("val/"), without_source(monitor)):
        if name in stated:
            return "max" if stated[name] else "min"
    return "min" if is_loss(monitor) or without_source(monitor) == CUT_OFF else "max"


def require_logged(key: str, monitor: str, logged: list[str]) -> None:
    choices = [n for n in logged if n.startswith("val/") and not is_minor(n.removeprefix("val/"))]
    require(
        monitor in logged,
        f"{key} is {monitor}, which is not logged.{suggest(monitor, logged)} "
        f"Use one of {', '.join(choices)}, add it to model.metrics, or log it with self.log.",
    )


def check_names(trainer: pl.Trainer, module: SFTModule, monitor: str) -> None:
    """A wrong name would otherwise show only at the first validation."""
    if _only_metrics_are_logged(trainer, module) and all(map(is_built_in, module.metrics.values())):
        logged = logged_names(module)
        # The sources are not read yet, so any source's name is accepted here.
        watched = [monitor, *(stopper.monitor for stopper in trainer.early_stopping_callbacks)]
        sources = {name.split("/")[1] for name in watched if name.count("/") == 2}
        logged += [name for source in sources for name in _of_source(source, logged)]
        _check_monitors(trainer, monitor, logged)


def _of_source(source: str, logged: list[str]) -> list[str]:
    names = [name for name in logged if name.startswith("val/") and name != f"val/{CUT_OFF}"]
    return [name.replace("val/", f"val/{source}/", 1) for name in names]


def check_against_data(
    trainer: pl.Trainer, module: SFTModule, monitor: str, trial: Scorer | None
) -> None:
    """Only raw text has a perplexity, and only records with answers have the other scores."""
    if "val" not in module.job.data.splits or not _only_metrics_are_logged(trainer, module):
        return
    if trial and list(trial.total) != _score_names(module):
        return  # a metric gives a dictionary, whose keys may depend on the records
    data = module.job.data
    is_text, has_answer = (data.splits["val"].column(n) > 0 for n in ("is_text", "answer_tokens"))

    def logged_for(records: list[int]) -> list[str]:
        if not has_answer[records].any():
            others = [name for name in _BESIDE_METRICS if not name.startswith("val/")]
            return [f"val/{CUT_OFF}", *_of_objective(module), *others]
        names = logged_names(module)
        if is_text[records].all():
            names = [*_of_objective(module), *_BESIDE_METRICS]
        return [name for name in names if name != "val/perplexity" or is_text[records].any()]

    logged = logged_for(list(range(len(is_text))))
    for source, indices in data.by_source_name("val", range(len(is_text))).items():
        logged += _of_source(source, logged_for(indices))
    _check_monitors(trainer, monitor, logged)


def logged_names(module: SFTModule) -> list[str]:
    validated = [*_score_names(module), CUT_OFF]
    return [*(f"val/{name}" for name in validated), *_of_objective(module), *_BESIDE_METRICS]


def _of_objective(module: SFTModule) -> list[str]:
    """The names that are logged because of the module's objective."""
    objective = make_objective(module.objective)
    rewards = objective.rewards.names if objective.rewards else []
    trained = [*objective.scores, *rewards, *(SAMPLING_SCORES if objective.on_policy else ())]
    validated = objective.evaluation_scores
    return [*(f"val/{name}" for name in validated), *(f"train/{name}" for name in trained)]


def _score_names(module: SFTModule) -> list[str]:
    """This assumes that each of the user's metrics gives one number, and not a dictionary."""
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
    """Checks early stopping before the run folder is made, so that a refused job leaves none."""

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if stage == "fit" and stopper.monitor.startswith("val/"):
                require(
                    "val" in module.job.data.splits,
                    "Early stopping needs validation data. Set data.val or data.val_size.",
                )
                count_before_saving(stopper)
