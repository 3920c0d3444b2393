"""Opening the run folder: the folder itself, its locks, its config and its loggers."""

import math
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
        options: The arguments that the Trainer was given.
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
        self._locks: ExitStack | None = None  # held by the first process, which alone writes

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
