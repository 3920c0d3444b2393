"""Turning the options of our Trainer into Lightning's: device, strategy, plugins, callbacks."""

import logging
import os
from pathlib import Path
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, LearningRateFinder, ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from lit_sft import gpus
from lit_sft.console import out
from lit_sft.errors import at_least, require
from lit_sft.models.precision import default_device
from lit_sft.parallel import DDP, SingleDevice
from lit_sft.parallel.base import SFTStrategy
from lit_sft.parallel.from_lightning import convert
from lit_sft.training.callbacks.baseline import Baseline
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.display import Display, Status
from lit_sft.training.callbacks.monitors import EarlyStoppingSetup
from lit_sft.training.callbacks.progress import Progress
from lit_sft.training.callbacks.reference import ReferenceWriter
from lit_sft.training.callbacks.results import ResultsWriter
from lit_sft.training.callbacks.run_folder import RunFolder
from lit_sft.training.callbacks.status import StatusWriter
from lit_sft.training.callbacks.stopping import EndAllRanks, Interrupts
from lit_sft.training.callbacks.summary import Summary
from lit_sft.training.launchers import Launch
from lit_sft.training.lightning_compat import ExtraHooks, TimedCheckpoints, TimeLimit

# Lightning's options that would do nothing here, or do harm. Each has the value that it must
# keep, and the advice for a user who sets it.
_FIXED = {
    "accumulate_grad_batches": (
        1,
        "It follows from data.global_batch_size and data.micro_batch_size; set those",
    ),
    "gradient_clip_algorithm": ("norm", "Gradients are clipped by their norm; leave it out"),
    "overfit_batches": (0, "Use data.max_samples"),
    "barebones": (False, "Scores need self.log; use --trainer.logger false instead"),
}


def check_options(given: dict[str, Any]) -> None:
    for key, (value, fix) in _FIXED.items():
        require(given.get(key) in (None, value), f"trainer.{key} cannot be set. {fix}.")
    at_least(0, "trainer", gradient_clip_val=given["gradient_clip_val"])
    at_least(1, "trainer", log_every_n_steps=given["log_every_n_steps"])
    at_least(1, "trainer", check_val_every_n_epoch=given.get("check_val_every_n_epoch"))
    interval = given.get("val_check_interval")
    require(
        not isinstance(interval, int) or interval > 0,
        f"trainer.val_check_interval is {interval}. Give a number of steps or a share of an "
        "epoch. For no validation, pass --trainer.limit_val_batches 0.",
    )


def choose_accelerator(accelerator: str) -> str:
    if accelerator == "auto":
        accelerator = default_device()
        gpus.warn_about_unused_gpus()
    if accelerator in ("cuda", "gpu"):
        gpus.check_driver()
        return "cuda"
    return accelerator


def choose_strategy(strategy: str | Strategy, accelerator: str, launch: Launch) -> SFTStrategy:
    if accelerator == "cpu":
        # DeepSpeed takes a GPU if there is one, and decides when it is imported.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if strategy != "auto":
        return convert(strategy)
    # A throwaway Trainer, with its log muted, tells how many devices the options mean.
    lightning_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    lightning_log.disabled = True
    try:
        chosen = pl.Trainer(
            accelerator=accelerator,
            devices=launch.devices,
            num_nodes=launch.num_nodes,
            plugins=launch.environment,
            barebones=True,
        ).strategy
    finally:
        lightning_log.disabled = False
    return SingleDevice(chosen.root_device) if isinstance(chosen, SingleDeviceStrategy) else DDP()


def _as_list(given: Any) -> list[Any]:
    """Lightning takes one callback or plugin, several, or none."""
    if isinstance(given, list | tuple):
        return list(given)
    return [] if given is None else [given]


def with_our_plugins(given: Any, precision: Precision, launch: Launch) -> list[Any]:
    plugins = _as_list(given)
    require(
        not any(isinstance(plugin, Precision) for plugin in plugins),
        "A precision plugin cannot be set, since the model does its own casts. Use "
        "trainer.precision, or --config qlora for four bits.",
    )
    if launch.environment and not any(isinstance(p, ClusterEnvironment) for p in plugins):
        plugins.append(launch.environment)
    return [precision, *plugins]


def with_our_callbacks(
    given: list[Callback] | Callback | None,
    options: dict[str, Any],
    run: str | os.PathLike[str] | None,
) -> list[Callback]:
    theirs = _as_list(given)

    def of_kind(kind: type) -> list[Any]:
        return [callback for callback in theirs if isinstance(callback, kind)]

    require(
        options.get("enable_checkpointing") is not False or not of_kind(ModelCheckpoint),
        "There is a ModelCheckpoint, but trainer.enable_checkpointing is false. Drop one of them.",
    )
    require(
        not of_kind(LearningRateFinder),
        "LearningRateFinder cannot be used: it would leave the run at its last trial's rate. Use "
        "`lit_sft tune`, which takes the same arguments as `lit_sft fit`.",
    )
    checkpoints = next(iter(of_kind(RunCheckpoint)), None) or RunCheckpoint()
    theirs = [callback for callback in theirs if callback is not checkpoints]
    run_folder = RunFolder(Path(run).expanduser() if run else None, options, checkpoints.settings)
    time_limit = TimeLimit(options["max_time"]) if options.get("max_time") is not None else None
    baseline, progress, results = Baseline(), Progress(time_limit), ResultsWriter()
    interrupts = Interrupts(checkpoints)
    reference = ReferenceWriter(interrupts)

    def read_status() -> Status:
        evaluation = reference.progress or baseline.progress or results.progress
        return progress.position, progress.stats, evaluation

    wants_bar = options.get("enable_progress_bar") is not False and out.is_interactive
    if wants_bar and not of_kind(ProgressBar):
        theirs.append(Display(read_status))
    if time_limit:
        theirs.append(time_limit)
    # The baseline comes before `progress`, so that its time is no part of the first step's.
    first = [ExtraHooks(), EarlyStoppingSetup(), run_folder, reference, baseline, progress, results]
    # Lightning moves the callbacks that write checkpoints to the end, so they see every other
    # callback's latest state.
    summary = Summary(progress, baseline, checkpoints)
    status = StatusWriter(checkpoints)
    last = [TimedCheckpoints(), EndAllRanks(), summary, status, checkpoints, interrupts]
    return [*first, *theirs, *last]
