"""The folders of `tune`'s trials. Each is a run of its own, inside the run that is being tuned."""

import shutil

from lit_sft.storage.run.folder import Run

_LOGS = ("tensorboard", "csv", "wandb", "swanlab")  # the loggers' folders


def trial_run(run: Run, rate: float) -> Run:
    return Run(run.trials_dir / f"lr-{rate:g}")


def discard(trial: Run) -> None:
    """Delete the weights and settings of a trial that has lost, but keep its logs."""
    for path in trial.path.glob("*"):
        if path.is_file():
            path.unlink()
        elif path.name not in _LOGS:
            shutil.rmtree(path)


def promote(trial: Run, run: Run) -> None:
    """Move the winning trial's files into the run. If this is interrupted, call it again."""
    if not trial.path.exists():
        return
    if trial.config_file.exists():  # the run's config.yaml may be the user's own file
        trial.config_file.replace(run.config_file)
    for folder in (trial.locks_dir, trial.records_dir):  # the run has its own
        shutil.rmtree(folder, ignore_errors=True)
    for path in trial.path.iterdir():
        path.replace(run.path / path.name)
    trial.path.rmdir()
