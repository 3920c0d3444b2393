"""What a finished `fit` leaves in its folder: the figures, the verdict and the loss plot."""

import io
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.callbacks import Callback

from lit_sft import files
from lit_sft.metrics.scoring import ALSO_IN_TRAIN
from lit_sft.storage.results import finite
from lit_sft.training.callbacks import provenance
from lit_sft.training.callbacks.baseline import Baseline
from lit_sft.training.callbacks.progress import Progress
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule
from lit_sft.training.outcome import History, Outcome, judge

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

PLOT = "training_loss.png"


class Summary(Callback):
    def __init__(self, progress: Progress, baseline: Baseline) -> None:
        self.progress, self.baseline = progress, baseline

    def on_fit_end(self, trainer: "Trainer", module: SFTModule) -> None:
        progress, checkpoints = self.progress, trainer.run_checkpoint
        losses, scores = progress.losses, checkpoints.scores
        if not losses or not trainer.is_global_zero:
            return
        results: dict[str, Any] = {
            "steps": len(losses),
            "epoch": round(progress.records / len(module.data.splits["train"]), 2),
            "train_loss": float(np.mean(losses)),
            "last_loss": losses[-1],
            "train_runtime": round(progress.seconds, 2),
            "train_samples_per_second": round(progress.records / progress.seconds, 3),
            "train_steps_per_second": round(len(losses) / progress.seconds, 3),
            "train_tokens_per_second": round(progress.tokens / progress.seconds, 1),
            "memory_gb": round(progress.memory, 2),
        }
        validation = {step: own["val/loss"] for step, own in scores.items()}
        if self.baseline.loss is not None:
            results["val_loss_before"] = validation[0] = self.baseline.loss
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
        elif outcome := _judge(trainer, module, losses, validation):
            results["outcome"] = asdict(outcome)
            if trainer.run_folder.config is None:  # the command line says it below its tables
                outcome.log()
        run = run_of(trainer)
        # From the file, since the module's own copy may be spread over the processes.
        results["provenance"] = provenance.describe(module, run.read_weights_dir(), "train")
        files.write(run.path / PLOT, _plot(losses, validation))
        files.write_json(run.results_file, results)


def _count_overlap(trainer: "Trainer", module: SFTModule) -> int | None:
    val = module.data.splits.get("val")  # a resumed run may have scores, but no such data now
    found = run_of(trainer).find_train_inputs(module.provenance, val) if val else None
    return None if found is None else int(found.sum())


def _judge(
    trainer: "Trainer", module: SFTModule, losses: list[float], validation: dict[int, float]
) -> Outcome | None:
    if trainer.run_folder.options.get("fast_dev_run"):  # which is not meant to learn
        return None
    limit = ("trainer.max_epochs", trainer.current_epoch)
    if trainer.global_step == trainer.max_steps:
        limit = ("trainer.max_steps", trainer.max_steps)
    best = next(iter(trainer.run_checkpoint.ranking()), None) if trainer.saves_checkpoints else None
    rate = module.schedule_settings()["learning_rate"]
    return judge(History(losses, validation, best, rate, module.is_full, limit))


def _plot(losses: list[float], validation: dict[int, float]) -> bytes:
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
    axes.set(xlabel="optimizer step", ylabel="loss per answer token")
    axes.locator_params("x", integer=True)
    axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
