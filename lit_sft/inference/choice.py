"""Which model is to answer: a run's, or a base model, an adapter or an export with no run."""

import os
from dataclasses import dataclass
from pathlib import Path

from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import at_revision, is_folder, load_config
from lit_sft.models.trained import TunedWeights
from lit_sft.models.tuning import adapter_names
from lit_sft.ops.kernels import KernelChoice
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage.run.folder import Run
from lit_sft.storage.run.model import Tuned
from lit_sft.storage.run.settings import RunSettings

Place = str | os.PathLike[str] | None


@dataclass
class ModelChoice:
    name: str  # for clients to call it by
    source: str  # of the weights that `trained` goes on
    trained: TunedWeights | None
    settings: RunSettings
    kernels: KernelChoice = "auto"

    @classmethod
    def of(cls, run: Place, ckpt_path: str | None, model: Place, adapter: Place) -> "ModelChoice":
        """With none of these, it is the latest run's."""
        run, model, adapter = (os.fspath(p) if p else None for p in (run, model, adapter))
        require(
            not ((run or ckpt_path) and (model or adapter)),
            "A run brings its own model and adapter. Give run and ckpt_path, or model and adapter.",
        )
        # A folder shows what it is, under whichever name it is given.
        if run and not ckpt_path and not Run(Path(run).expanduser()).config_file.exists():
            is_model = _has(run, "config.json") or _has(run, adapter_files.CONFIG)
            model = run if is_model else None
        if model and not adapter and _has(model, adapter_files.CONFIG):
            model, adapter = None, model
        if adapter:
            return cls._of_adapter(adapter, model)
        if model:
            load_config(model)  # says what is wrong with a folder that is no model
            settings = RunSettings.read(model, "config.json") or RunSettings()
            return cls(_name_of(model), model, None, settings)
        tuned = Tuned.open(run, ckpt_path)
        name = _name_of(str(tuned.run.path))
        return cls(name, tuned.base.source, tuned.trained, tuned.settings, tuned.kernels)

    @classmethod
    def _of_adapter(cls, adapter: str, model: str | None) -> "ModelChoice":
        base = model or adapter_files.base_name(adapter)
        source = at_revision(base, adapter_files.base_revision(base, None, adapter))
        try:
            load_config(source)
        except UserError as error:
            if model:
                raise
            raise UserError(
                f"{error}\nThat is the adapter's base. --model says where it is."
            ) from error
        trained = adapter_names.fitted(adapter_files.read_adapter(adapter, source), source)
        Base(source).require_that_of(trained)
        settings = RunSettings.read(adapter, adapter_files.CONFIG)
        if settings is None:
            log.info(f"{adapter} names no instruction or template, so the base's format is used.")
            settings = RunSettings(thinks=trained.thinks)
        return cls(_name_of(adapter), source, trained, settings)


def _has(path: str, file: str) -> bool:
    return (Path(path).expanduser() / file).exists()


def _name_of(name_or_path: str) -> str:
    """A hub name stays whole. Of a path, clients learn only the last part."""
    if is_folder(name_or_path):
        return Path(name_or_path).expanduser().resolve().name
    return name_or_path
