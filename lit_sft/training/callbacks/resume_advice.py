"""What a message tells the user to do once a job has stopped: as a command, or in Python."""

import shlex
from typing import Any

from lightning import pytorch as pl

from lit_sft.models.trained import LORA
from lit_sft.training.callbacks.run_folder import run_folder_of, run_of


def how_to_resume(trainer: pl.Trainer) -> str:
    folder, run = run_folder_of(trainer), run_of(trainer)
    if not folder.saves_checkpoints:
        saved = str(run.weights_dir)
        arguments = f"..., adapter={saved!r}" if run.finetuning == LORA else f"{saved!r}, ..."
        way = (
            run.how_to_reuse() if folder.command_line else f"Train on from SFTModule({arguments})."
        )
        kept = run.finetuning.product
        return f"Checkpoints are off, so there is only the {kept}, and no exact resume. {way}"
    return resume_command(trainer)


def how_to_recover(trainer: pl.Trainer) -> str:
    """After a failed save, a run may have a checkpoint, or only its weights, or nothing."""
    run = run_of(trainer)
    if run.last_checkpoint.exists() or run.tuned_in or run.resumes_from_start("last"):
        return resume_command(trainer)
    if run.holds_results():
        return f"No checkpoint was saved, so the run cannot be resumed. {run.how_to_reuse()}"
    return "Nothing was saved, so start the run again."


def resume_command(trainer: pl.Trainer) -> str:
    folder, run = run_folder_of(trainer), run_of(trainer)
    if not folder.command_line:
        call = f'Trainer(run={str(run.path)!r}, ...).fit(model, data, ckpt_path="last")'
        return f"To resume:\n  {call}"
    name, run = ("tune", run.tuned_in) if run.tuned_in else ("fit", run)
    command = f"lit_sft {name} --run {shlex.quote(str(run.path))} --ckpt_path last"
    if trainer.num_nodes > 1:
        command += f" --trainer.num_nodes {trainer.num_nodes}"
    return f"To resume:\n  {command}"


def how_to_retry(trainer: pl.Trainer, stage: str, options: dict[str, Any]) -> str:
    """How to continue a job that needs other `options`, which are given by config key."""
    if not options:
        return ""
    can_resume = stage == "fit" and run_of(trainer).last_checkpoint.exists()
    if not run_folder_of(trainer).command_line:
        settings = " and ".join(f"{k.partition('.')[2]}={v!r}" for k, v in options.items())
        then = how_to_resume(trainer) if can_resume else "Then run it again."
        return f"Set {settings}, which changes no result. {then}"
    flags = " ".join(f"--{key} {value}" for key, value in options.items())
    if can_resume:
        return f"A smaller budget changes no result. {how_to_resume(trainer)} {flags}"
    return f"Run the same command again with {flags}, which changes no result."
