"""Making best.ckpt the right one after a resume."""

from contextlib import suppress
from pathlib import Path

from lit_sft.console import log
from lit_sft.errors import UserError
from lit_sft.storage import checkpoint
from lit_sft.storage.run.folder import Run, step_file

SCORES_KEY = "saver"  # RunCheckpoint's, among a checkpoint's `callbacks`
LOSSES_KEY = "progress"  # that of Progress
BASELINE_KEY = "baseline"  # that of Baseline
Scores = dict[str, float]


def restore(
    run: Run, ranked: dict[int, Scores], present: int, losses: list[float], resumed_from: Path
) -> list[int]:
    """Make best.ckpt the first of the `ranked` steps that a file still holds.

    Returns the steps before that one. The `present` step is left to the caller, who saves it next.
    `losses` are those of the run's steps so far.
    """
    lost: list[int] = []
    for step, scores in ranked.items():
        if step == present:
            if _holds(run.best_checkpoint, step, scores, losses):
                return lost
            break
        folders = (run.checkpoints, resumed_from.parent)
        files_of_step = [
            folder / name for folder in folders for name in ("best.ckpt", step_file(step))
        ]
        paths = [*files_of_step, resumed_from]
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
    """The losses tell this run's step from the same step of another."""
    with suppress(UserError, KeyError):
        content = checkpoint.read(path)
        if content["step"] != step:
            return False
        if checkpoint.is_full(content):  # which is written before its step is validated
            return content["callbacks"][LOSSES_KEY]["losses"] == losses[:step]
        its_scores = content["callbacks"][SCORES_KEY]["scores"][step]
        return its_scores.get("val/loss") == scores.get("val/loss")
    return False


def _demote(run: Run) -> None:
    """The old best.ckpt becomes its step's file, which `save_top_k` keeps or removes like any."""
    best = run.best_checkpoint
    if not best.exists():
        return
    try:
        name = step_file(checkpoint.read(best)["step"])
    except UserError:  # the fault may pass, so the file is kept
        name = "best.ckpt.unreadable"
        log.warning(f"{best} cannot be read. It is now {name}.")
    best.replace(run.checkpoints / name)
    best.unlink(missing_ok=True)  # if the two were names of one file, both are still there
