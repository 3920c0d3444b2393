"""What a finished `fit` leaves in its folder: the figures and the plot of the loss."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.callbacks import Callback

from lit_sft import files
from lit_sft.storage.results import finite
from lit_sft.training.callbacks import provenance
from lit_sft.training.callbacks.progress import Progress
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

PLOT = "training_loss.png"


class Summary(Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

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
        if ranking := checkpoints.ranking():
            results["best_step"] = ranking[0]
            results["best_scores"] = finite(scores[ranking[0]])
        if scores:
            results["last_validated_step"] = max(scores)
            results |= finite(scores[max(scores)])
        if progress.time_limit and progress.time_limit.has_cut_short(trainer):
            results["stopped_by"] = "trainer.max_time"
        run = run_of(trainer)
        # From the file, since the module's own copy may be spread over the processes.
        results["provenance"] = provenance.describe(module, run.saved(), "train")
        files.write(run.path / PLOT, _plot(losses, scores))
        files.write_json(run.results_file, results)


def _plot(losses: list[float], scores: dict[int, dict[str, float]]) -> bytes:
    from matplotlib.figure import Figure  # imported late, as it takes a third of a second

    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.13, right=0.98, bottom=0.12, top=0.95)
    axes = figure.subplots()
    steps = np.arange(1, len(losses) + 1)
    width = max(1, len(losses) // 20)
    axes.plot(steps, losses, color="C0", alpha=0.3, label="each step")
    smooth = np.convolve(losses, np.ones(width) / width, mode="valid")
    axes.plot(steps[width - 1 :], smooth, color="C0", label=f"mean of {width}")
    if scores:
        axes.plot(
            list(scores), [s["val/loss"] for s in scores.values()], "C1o-", label="validation"
        )
    axes.set(xlabel="optimizer step", ylabel="loss per answer token")
    axes.locator_params("x", integer=True)
    axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
