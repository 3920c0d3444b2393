"""A run's best step: looking it up, and putting the right file at best.ckpt after a resume."""

from contextlib import suppress
from pathlib import Path

from lit_sft.console import log
from lit_sft.errors import UserError
from lit_sft.metrics.scoring import Scores
from lit_sft.models.trained import FULL
from lit_sft.parsing import read_json
from lit_sft.storage import checkpoint
from lit_sft.storage.run.folder import Run, step_file

# Keys of a checkpoint's `callbacks`
SCORES_KEY = "saver"  # the scores of each validated step
LOSSES_KEY = "progress"  # the training loss of each step
BASELINE_KEY = "baseline"  # the validation scores before training
_IDENTIFYING = ("val/loss", "val/reward", "val/divergence")


def read_validations(run: Run) -> tuple[int | None, dict[int, Scores]]:
    """The best step, and the scores of each validated step. Damaged files are skipped.

    No one file is enough. An unfinished run has no results file, a run may keep no checkpoints,
    and a full run's checkpoint lacks the scores of its own step.
    """
    best, scores = None, {}
    with suppress(OSError, UserError, KeyError):
        results = read_json(run.results_file)
        best_scores, best = results["best_scores"], results["best_step"]
        last = {name: value for name, value in results.items() if name.startswith("val/")}
        scores = {results["last_validated_step"]: last, best: best_scores}
    with suppress(UserError, KeyError):
        scores |= checkpoint.read(run.last_checkpoint)["callbacks"][SCORES_KEY]["scores"]
    with suppress(UserError):
        best = checkpoint.read(run.best_checkpoint)["step"]
    return best, scores


def restore(
    run: Run, ranked: dict[int, Scores], current: int, losses: list[float], resumed_from: Path
) -> list[int]:
    """Make best.ckpt the best of the `ranked` steps that still has a checkpoint.

    Returns the better steps, whose checkpoints are lost. If the `current` step is the best, the
    caller saves it next. `losses` are the run's training losses so far.
    """
    lost: list[int] = []
    for step, scores in ranked.items():
        if step == current:
            if _holds(run.best_checkpoint, step, scores, losses):
                return lost
            break
        folders = (run.checkpoints, resumed_from.parent)
        paths = [folder / name for folder in folders for name in ("best.ckpt", step_file(step))]
        paths.append(resumed_from)
        found = next((path for path in paths if _holds(path, step, scores, losses)), None)
        if found is None:
            lost.append(step)
            continue
        if found != run.best_checkpoint:
            _demote(run)
            checkpoint.duplicate(found, run.best_checkpoint)
            log.info(f"best.ckpt is step {step}, from {found}")
        return lost
    _demote(run)
    return lost


def _holds(path: Path, step: int, scores: Scores, losses: list[float]) -> bool:
    """Whether the file holds this step of this run. The losses tell different runs apart."""
    with suppress(UserError, KeyError):
        content = checkpoint.read(path)
        if content["step"] != step:
            return False
        if checkpoint.finetuning_of(content) == FULL:  # written before its step is validated
            return content["callbacks"][LOSSES_KEY]["losses"] == losses[:step]
        stored = content["callbacks"][SCORES_KEY]["scores"][step]
        # Records without answers give no loss.
        return all(stored.get(name) == scores.get(name) for name in _IDENTIFYING)
    return False


def _demote(run: Run) -> None:
    """Rename best.ckpt after its step, so that `save_top_k` treats it like any other step."""
    best = run.best_checkpoint
    if not best.exists():
        return
    try:
        name = step_file(checkpoint.read(best)["step"])
    except UserError:  # the error may be temporary, so keep the file
        name = "best.ckpt.unreadable"
        log.warning(f"{best} cannot be read. It has been renamed to {name}.")
    best.replace(run.checkpoints / name)
    best.unlink(missing_ok=True)  # a rename does nothing if both names link to one file
