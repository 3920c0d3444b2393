"""Opening the run folder: the folder itself, its locks, its config and its loggers."""

import math
import shlex
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.console import log
from lit_sft.errors import UserError
from lit_sft.models.pretrained.source import split_revision
from lit_sft.models.trained import LORA
from lit_sft.parallel import collectives
from lit_sft.parsing import plain
from lit_sft.storage.run import config_file
from lit_sft.storage.run.folder import Run
from lit_sft.training import loggers
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.lightning_compat import datamodule_of, find_callback
from lit_sft.training.loggers import LoggedJob, RunLogger
from lit_sft.training.module import SFTModule


def results_name(stage: str, is_tuned: bool) -> str:
    """The folder of a stage's predictions, such as `test`, or `test-base` for an untuned model."""
    if stage == "fit":
        return "validate"
    return stage if is_tuned else f"{stage}-base"


@dataclass(frozen=True)
class CommandLine:
    """The config that a command has parsed, and the files that it came from."""

    config: dict[str, Any]
    files: Collection[Path]


class RunFolder(Callback):
    """Its `setup` comes after the checks of `prepare_data`, so a refused job leaves no folder.

    Args:
        path: By default, `setup` makes a new folder.
        options: The Trainer's.
        checkpoint_settings: Gives the config's section `checkpoint`.
    """

    def __init__(
        self,
        path: Path | None,
        options: dict[str, Any],
        checkpoint_settings: Callable[[], dict[str, Any]],
    ) -> None:
        self.run = Run(path) if path else None
        self.options = options
        # A command sets this. Otherwise the run's config is made from the objects' settings.
        self.command_line: CommandLine | None = None
        self.saves_checkpoints = options.get("enable_checkpointing") is not False
        self._checkpoint_settings = checkpoint_settings
        self._locks: ExitStack | None = None  # only the first process writes, so only it has any

    def lock(self, run: Run, stage: str, is_tuned: bool) -> None:
        """Until `unlock`. `fit` writes the run itself, and any other stage its own folder."""
        self._locks = ExitStack()
        part = None if stage == "fit" else results_name(stage, is_tuned)
        self._locks.enter_context(run.writing(part, stage))

    def unlock(self) -> None:
        if self._locks:
            self._locks.close()
        self._locks = None

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        job = module.job
        self.run = collectives.on_first_rank(trainer.strategy, lambda: self._open(trainer, module))
        if loggers.check_names(option := self.options.get("logger")):
            if job.trains:
                step = job.checkpoint.step if job.checkpoint else trainer.global_step
                logged = LoggedJob(self.run, None, step)
            else:
                provenance = module.tuned_weights and module.tuned_weights.provenance
                section = results_name(job.stage, module.is_tuned)
                logged = LoggedJob(self.run, section, (provenance and provenance.step) or 0)
            trainer.loggers = loggers.make_loggers(option, logged)
            for logger in run_loggers(trainer):
                collectives.on_first_rank(trainer.strategy, logger.start)

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        for logger in run_loggers(trainer):
            logger.log_settings()

    def _open(self, trainer: pl.Trainer, module: SFTModule) -> Run:
        job, root = module.job, Path(self.options.get("default_root_dir") or "")
        run = self.run or Run.new(module.name_or_path, root)
        if self._locks is None:
            self.lock(run, job.stage, module.is_tuned)
            if job.trains:  # another job may have come and gone while this one read its data
                run.refuse_overwriting(None)
        if not job.trains:
            return run
        if self._locks and "val" in job.data.splits:
            self._locks.enter_context(run.writing(results_name("fit", is_tuned=True), "fit"))
        given = self.command_line or CommandLine(self._config_of_objects(trainer, module), ())
        run.write_config(config_file.updated(given.config, job.chosen()), given.files)
        run.results_file.unlink(missing_ok=True)  # it marks a run as finished
        run.write_train_inputs(job.data.splits["train"])
        run.make_latest()  # the run that commands take without `--run`
        log.info(f"Run: {run.path}")
        return run

    def _config_of_objects(self, trainer: pl.Trainer, module: SFTModule) -> dict[str, Any]:
        """What the command line needs to test, export or resume a run that Python has made."""
        datamodule = datamodule_of(trainer)
        model, data = plain(dict(module.hparams)), plain(dict(datamodule.hparams))
        model["name_or_path"], model["revision"] = split_revision(module.base.source)
        del data["model"]
        options = {}
        for name, value in self.options.items():
            if isinstance(value, timedelta):  # in the form that Lightning takes from a config
                value = {"seconds": math.ceil(value.total_seconds())}
            with suppress(TypeError):  # a config cannot name objects, such as a logger
                options[name] = plain(value)
        return {
            "seed_everything": data.pop("seed"),
            **_class_key("model_class", type(module), SFTModule),
            **_class_key("data_class", type(datamodule), SFTDataModule),
            "model": model,
            "data": data,
            "checkpoint": self._checkpoint_settings(),
            "trainer": options,
        }


def _class_key(key: str, kind: type, base: type) -> dict[str, str]:
    return {} if kind is base else {key: f"{kind.__module__}.{kind.__qualname__}"}


def run_loggers(trainer: pl.Trainer) -> list[RunLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, RunLogger)]


def run_folder_of(trainer: pl.Trainer) -> RunFolder:
    if folder := find_callback(trainer, RunFolder):
        return folder
    raise UserError("Lightning's own Trainer has no run folder to write to. Use lit_sft.Trainer.")


def run_of(trainer: pl.Trainer) -> Run:
    run = run_folder_of(trainer).run
    assert run is not None
    return run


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


def how_to_go_on(trainer: pl.Trainer) -> str:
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
    """How to go on with a job that needs other `options`, which are by config key."""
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
