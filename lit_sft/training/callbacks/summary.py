"""What a finished `fit` leaves in its folder: its statistics, the verdict and the loss plot."""

import io
from dataclasses import asdict
from typing import Any

import numpy as np
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft import files
from lit_sft.metrics.names import ALSO_IN_TRAIN, REWARD
from lit_sft.storage.results import finite
from lit_sft.training.callbacks.baseline import Baseline
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.progress import Progress
from lit_sft.training.callbacks.results import describe_provenance, describe_weights
from lit_sft.training.callbacks.run_folder import run_folder_of, run_of
from lit_sft.training.module import SFTModule
from lit_sft.training.outcome import History, Outcome, judge

PLOT = "training_loss.png"


def key_before(name: str) -> str:
    """The key in the results for the value that a score such as val/loss had before training."""
    return f"{name.replace('/', '_', 1)}_before"


class Summary(Callback):
    def __init__(self, progress: Progress, baseline: Baseline, checkpoints: RunCheckpoint) -> None:
        self.progress, self.baseline, self.checkpoints = progress, baseline, checkpoints

    def on_fit_end(self, trainer: pl.Trainer, module: SFTModule) -> None:
        progress, checkpoints = self.progress, self.checkpoints
        losses, scores = progress.losses, checkpoints.scores
        if not losses or not trainer.is_global_zero:
            return
        results: dict[str, Any] = {
            "steps": len(losses),
            "epoch": round(progress.records / len(module.job.data.splits["train"]), 2),
            "train_loss": float(np.mean(losses)),
            "last_loss": losses[-1],
            "train_runtime": round(progress.seconds, 2),
            "train_samples_per_second": round(progress.records / progress.seconds, 3),
            "train_steps_per_second": round(len(losses) / progress.seconds, 3),
            "train_tokens_per_second": round(progress.tokens / progress.seconds, 1),
            "memory_gb": round(progress.memory, 2),
        }
        goal = module.job.objective.goal
        validation = {step: own[f"val/{goal}"] for step, own in scores.items()}
        training = progress.rewards if goal == REWARD else losses
        for name, value in self.baseline.scores.items():
            results[key_before(f"val/{name}")] = value
        if self.baseline.scores:
            validation[0] = self.baseline.scores[goal]
        if ranking := checkpoints.ranking():
            results["monitor"] = checkpoints.monitor
            results["best_step"] = ranking[0]
            results["best_scores"] = finite(scores[ranking[0]])
        if scores:
            results["last_validated_step"] = max(scores)
            results |= finite(scores[max(scores)])
            results[f"val_{ALSO_IN_TRAIN}"] = _count_overlap(trainer, module)
        if progress.time_limit and progress.time_limit.has_cut_short(trainer):
            results["stopped_by"] = "trainer.max_time"
        elif outcome := self._judge(trainer, module, training, validation):
            results["outcome"] = asdict(outcome)
            if not run_folder_of(trainer).command_line:  # a command prints it below its tables
                outcome.log()
        run = run_of(trainer)
        # From the file, since the module's own copy may be spread over the processes.
        weights = describe_weights(run.read_weights_dir(module.base.source))
        results["provenance"] = describe_provenance(module.job, weights, "train")
        files.write(run.path / PLOT, _plot(training, validation, goal))
        files.write_json(run.results_file, results)

    def _judge(
        self,
        trainer: pl.Trainer,
        module: SFTModule,
        training: list[float],
        validation: dict[int, float],
    ) -> Outcome | None:
        folder, job = run_folder_of(trainer), module.job
        if folder.options.get("fast_dev_run"):  # such a run is not meant to learn
            return None
        limit = ("trainer.max_epochs", trainer.current_epoch)
        if trainer.global_step == trainer.max_steps:
            limit = ("trainer.max_steps", trainer.max_steps)
        best = next(iter(self.checkpoints.ranking()), None) if folder.saves_checkpoints else None
        rate, finetuning = float(job.settings.learning_rate), job.spec.method.finetuning
        factor, goal = job.objective.learning_rate_factor, job.objective.goal
        no_signal = self.progress.no_signal
        return judge(
            History(training, validation, best, rate, finetuning, limit, factor, goal, no_signal)
        )


def _count_overlap(trainer: pl.Trainer, module: SFTModule) -> int | None:
    val = module.job.data.splits.get("val")  # a resumed run may have scores, but no such data now
    provenance = module.job.provenance(trainer.global_step)
    found = run_of(trainer).find_train_inputs(provenance, val) if val else None
    return None if found is None else int(found.sum())


def _plot(losses: list[float], validation: dict[int, float], name: str = "loss") -> bytes:
    from matplotlib.figure import Figure  # imported late, as it takes a third of a second

    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.13, right=0.98, bottom=0.12, top=0.95)
    axes = figure.subplots()
    steps = np.arange(1, len(losses) + 1)
    width = max(1, len(losses) // 20)
    axes.plot(steps, losses, color="C0", alpha=0.3, label="each step")
    smooth = np.convolve(losses, np.ones(width) / width, mode="valid")
    axes.plot(steps[width - 1 :], smooth, color="C0", label=f"mean of {width}")
    if validation:
        axes.plot(*zip(*sorted(validation.items()), strict=True), "C1o-", label="validation")
    axes.set(xlabel="optimizer step", ylabel=name)
    axes.locator_params("x", integer=True)
    axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
