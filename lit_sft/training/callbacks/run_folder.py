"""Opening the run folder: the folder itself, its locks, its config and its TensorBoard log."""

import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from lit_sft.console import log
from lit_sft.models.pretrained.source import split_revision
from lit_sft.parallel import collectives
from lit_sft.storage.run import config_file
from lit_sft.storage.run.folder import Run
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.hyperparameters import plain
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer


def results_name(stage: str, is_tuned: bool) -> str:
    """The folder of a stage's predictions, such as `test`, or `test-base` for an untuned model."""
    if stage == "fit":
        return "validate"
    name = TrainerFn(stage).value
    return name if is_tuned else f"{name}-base"


class RunLogger(TensorBoardLogger):
    """The run's own. All stages share it, so each but `fit` logs under its folder's name."""

    def __init__(self, run: Run, section: str | None, purge_step: int | None) -> None:
        super().__init__(
            run.path, "", "", default_hp_metric=False, purge_step=purge_step, flush_secs=10
        )
        self.section = section

    def tag(self, name: str) -> str:
        section, _, rest = name.partition("/")
        if self.section and section in ("val", "test", "predict"):
            return f"{self.section}/{rest}"
        return name

    @rank_zero_only
    def log_settings(self, run: Run) -> None:
        """For the HParams tab. Lightning's way also fixes the tab's columns, to those of whichever
        run is read first. Left open, they are all runs' settings and scores."""
        settings = config_file.flatten(run.config())
        shown = {
            key: value if isinstance(value, int | float) else config_file.as_typed(value)
            for key, value in settings.items()
        }
        summary = hparams_pb(shown, trial_id=str(run.path))
        self.experiment.file_writer.add_summary(summary)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({self.tag(name): value for name, value in metrics.items()}, step)


class RunFolder(Callback):
    """Its `setup` comes after the checks of `prepare_data`, so a refused job leaves no folder."""

    def __init__(
        self,
        options: dict[str, Any],
        config: dict[str, Any] | None = None,
        config_files: Collection[Path] = (),
    ) -> None:
        """`options` are the Trainer's. The command line also gives its `config`, and the files that
        it came from. Without one, a config is made from the objects' settings."""
        self.options = options
        self.config = config
        self.config_files = config_files
        self._locks: ExitStack | None = None  # only the first process writes, so only it has any

    def lock(self, run: Run, stage: str, is_tuned: bool) -> None:
        """Until `unlock`. `fit` writes the run itself, and any other stage its own folder."""
        self._locks = ExitStack()
        part = None if stage == "fit" else results_name(stage, is_tuned)
        self._locks.enter_context(run.writing(part, TrainerFn(stage).value))

    def unlock(self) -> None:
        if self._locks:
            self._locks.close()
        self._locks = None

    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        module.choose_settings()  # its own `setup` comes later, and the config needs the numbers
        if stage == "fit" and trainer.resumed:  # before its config is overwritten
            module.check_checkpoint(trainer.resumed)
        trainer.run = collectives.on_first_rank(
            trainer.strategy, lambda: self._open(trainer, module, stage)
        )
        if self.options.get("logger") in (None, True):
            trainer.loggers = [_logger(trainer, module, stage)]

    def on_train_start(self, trainer: "Trainer", *_: Any) -> None:
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.log_settings(run_of(trainer))

    def _open(self, trainer: "Trainer", module: SFTModule, stage: str) -> Run:
        run = trainer.run or Run.new(module.name_or_path, trainer.root)
        if self._locks is None:
            self.lock(run, stage, bool(module.origin))
            if stage == "fit":  # another job may have come and gone while this one read its data
                run.refuse_overwriting(None)
        if stage != "fit":
            return run
        if self._locks and "val" in module.data.splits:
            self._locks.enter_context(run.writing(results_name(stage, is_tuned=True), "fit"))
        config = self.config or self._config(trainer, module)
        run.write_config(config_file.updated(config, module.chosen_settings()), self.config_files)
        run.results_file.unlink(missing_ok=True)  # it marks a run as finished
        log.info(f"Run: {run.path}")
        return run

    def _config(self, trainer: "Trainer", module: SFTModule) -> dict[str, Any]:
        """What the command line needs to test, export or resume a run that Python has made."""
        model, data = plain(dict(module.hparams)), plain(dict(module.data.hparams))
        model["name_or_path"], model["revision"] = split_revision(module.source)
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
            **_class_key("data_class", type(module.data), SFTDataModule),
            "model": model,
            "data": data,
            "checkpoint": trainer.run_checkpoint.settings(),
            "trainer": options,
        }


def run_of(trainer: "Trainer") -> Run:
    assert trainer.run is not None
    return trainer.run


def _logger(trainer: "Trainer", module: SFTModule, stage: str) -> RunLogger:
    if stage != "fit":
        return RunLogger(run_of(trainer), results_name(stage, bool(module.origin)), None)
    # After a resume, TensorBoard hides the old entries of the steps that are taken again.
    return RunLogger(run_of(trainer), None, trainer.resumed.step + 1 if trainer.resumed else None)


def _class_key(key: str, kind: type, base: type) -> dict[str, str]:
    return {} if kind is base else {key: f"{kind.__module__}.{kind.__qualname__}"}
