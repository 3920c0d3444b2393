"""Opening the run folder: the folder itself, its config.yaml and its TensorBoard log."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn

from lit_sft import files
from lit_sft.console import log
from lit_sft.models.source import split_revision
from lit_sft.storage.run import Run, config_text
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.hyperparameters import plain
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer


def results_name(stage: str, module: SFTModule) -> str:
    """The folder of a stage's predictions, such as `test`, or `test-base` for an untuned model."""
    if stage == "fit":
        return "validate"
    name = TrainerFn(stage).value
    return name if module.origin else f"{name}-base"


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

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({self.tag(name): value for name, value in metrics.items()}, step)


class RunFolder(Callback):
    """Its `setup` comes after the checks of `prepare_data`, so a refused job leaves no folder."""

    def __init__(self, options: dict[str, Any], config: dict[str, Any] | None = None) -> None:
        """`options` are the Trainer's. With no `config`, one is made from the objects' settings."""
        self.options = options
        self.config = config

    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        if stage == "fit" and trainer.resumed:  # before its config is overwritten
            trainer.resumed.check_resumable(module.identity() | module.data.identity())
        if trainer.run is None:
            new = Run.new(module.name_or_path, trainer.root) if trainer.is_global_zero else None
            trainer.run = trainer.strategy.broadcast(new)
        run = run_of(trainer)
        if self.options.get("logger") in (None, True):
            trainer.loggers = [_logger(trainer, module, stage)]
        if stage == "fit" and trainer.is_global_zero:
            files.write(run.config_file, config_text(self.config or self._config(trainer, module)))
            run.results_file.unlink(missing_ok=True)  # it marks a run as finished
            log.info(f"Run: {run.path}")

    def _config(self, trainer: "Trainer", module: SFTModule) -> dict[str, Any]:
        """What the command line needs to test, export or resume a run that Python has made."""
        model, data = plain(dict(module.hparams)), plain(dict(module.data.hparams))
        model["name_or_path"], model["revision"] = split_revision(module.source)
        del data["model"]
        options = {}
        for name, value in self.options.items():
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
        return RunLogger(run_of(trainer), results_name(stage, module), None)
    # After a resume, TensorBoard hides the old entries of the steps that are taken again.
    return RunLogger(run_of(trainer), None, trainer.resumed.step + 1 if trainer.resumed else None)


def _class_key(key: str, kind: type, base: type) -> dict[str, str]:
    return {} if kind is base else {key: f"{kind.__module__}.{kind.__qualname__}"}
