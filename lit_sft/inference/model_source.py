"""Finding a model for `chat`, `serve` or a teacher. No base weights are loaded yet."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import at_revision, is_folder, load_config
from lit_sft.models.trained import LORA, QUANTIZES_EXPERTS, TunedWeights
from lit_sft.ops.kernels import KernelChoice
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage.run.folder import Run
from lit_sft.storage.run.model import RunModel
from lit_sft.storage.run.settings import RunSettings

OptionalPath = str | os.PathLike[str] | None


@dataclass
class ModelSource:
    """The origin of a model's weights and settings: a run, base model, adapter or export."""

    name: str  # the model's name in the API
    source: str  # the base weights, to which `trained` is applied
    trained: TunedWeights | None
    settings: RunSettings
    kernels: KernelChoice = "auto"
    adapters: list["ModelSource"] = field(default_factory=list)  # served on top of this base

    @classmethod
    def resolve(
        cls, run: OptionalPath, ckpt_path: str | None, model: OptionalPath, adapter: OptionalPath
    ) -> "ModelSource":
        """If no argument is given, use the latest run."""
        run, model, adapter = (os.fspath(p) if p else None for p in (run, model, adapter))
        require(
            not ((run or ckpt_path) and (model or adapter)),
            "A run has its own model and adapter. Give run and ckpt_path, or model and adapter.",
        )
        # Go by a folder's contents, whichever argument names it.
        if run and not ckpt_path and not cls.is_run(run):
            is_model = _has_file(run, "config.json") or _has_file(run, adapter_files.CONFIG)
            model = run if is_model else None
        if model and not adapter and _has_file(model, adapter_files.CONFIG):
            model, adapter = None, model
        if adapter:
            return cls._from_adapter(adapter, model)
        if model:
            load_config(model)  # raises a clear error if this is not a model
            settings = RunSettings.read(model, "config.json") or RunSettings()
            return cls(_display_name(model), model, None, settings)
        return cls._of_run(RunModel.open(run, ckpt_path))

    @classmethod
    def at(cls, path: str) -> "ModelSource":
        """Whatever `path` names: a checkpoint of a run, a run, an adapter or a model."""
        if cls.is_checkpoint(path):
            run = Run.holding(path)
            require(run, f"{path} is in no run's folder, which would name its model. Give the run.")
            return cls._of_run(RunModel.of(cast(Run, run), path))
        if cls.is_run(path):
            return cls._of_run(RunModel.of(Run(Path(path).expanduser())))
        return cls.resolve(None, None, path, None)

    @staticmethod
    def is_checkpoint(path: str) -> bool:
        return path.endswith(".ckpt")

    @staticmethod
    def is_run(path: str) -> bool:
        return Run(Path(path).expanduser()).is_run

    @classmethod
    def _of_run(cls, tuned: RunModel) -> "ModelSource":
        name = _display_name(str(tuned.run.path))
        return cls(name, tuned.base.source, tuned.weights, tuned.settings, tuned.kernels)

    @classmethod
    def with_adapters(cls, model: str | None, paths: Mapping[str, str]) -> "ModelSource":
        """A base with adapters, by name. Each path is an adapter's, or a LoRA run's."""
        adapters = [
            replace(cls._adapter_at(path, model), name=name) for name, path in paths.items()
        ]
        first = adapters[0]
        base = cls.resolve(None, None, model or first.source, None)
        require(not base.trained, f"--model {model} is not a base model. Give the adapters' base.")
        for each in adapters:
            assert each.trained
            # lit_sft's adapters store their base's fingerprint. Others store only its name.
            require(
                model or each.trained.provenance or each.source == base.source,
                f"The adapter {each.name} is for {each.source}, and {first.name} for "
                f"{first.source}. If those are the same model, name it with --model. Otherwise "
                "start a server for each.",
            )
            Base(base.source).check_matches(each.trained)
            require(
                each.settings.quantization == first.settings.quantization
                and each.quantizes_experts == first.quantizes_experts,
                f"Only one of the adapters {first.name} and {each.name} was trained on a quantised "
                "base, or on quantised experts, so they need two bases. Start a server for each.",
            )
        settings = replace(base.settings, quantization=first.settings.quantization)
        return replace(base, settings=settings, adapters=adapters)

    @property
    def quantizes_experts(self) -> bool:
        config = self.trained.config if self.trained else {}
        return bool(self.settings.quantization and config.get(QUANTIZES_EXPERTS))

    @classmethod
    def _adapter_at(cls, path: str, model: str | None) -> "ModelSource":
        if not cls.is_run(path):
            return cls._from_adapter(path, model)
        run = cls.resolve(path, None, None, None)
        require(
            run.trained and run.trained.finetuning is LORA,
            f"{path} is a full run, which has no adapter. Serve it alone, with --run.",
        )
        return run

    @classmethod
    def _from_adapter(cls, adapter: str, model: str | None) -> "ModelSource":
        base = model or adapter_files.base_name(adapter)
        source = at_revision(base, adapter_files.base_revision(base, None, adapter))
        try:
            load_config(source)
        except UserError as error:
            if model:
                raise
            raise UserError(
                f"{error}\nThat is the adapter's base model. Give its location with --model."
            ) from error
        trained = adapter_files.read_adapter(adapter, source)
        Base(source).check_matches(trained)
        settings = RunSettings.read(adapter, adapter_files.CONFIG)
        if settings is None:
            log.info(f"{adapter} names no instruction or template, so the base's format is used.")
            settings = RunSettings(thinks=trained.thinks)
        return cls(_display_name(adapter), source, trained, settings)


def _has_file(path: str, file: str) -> bool:
    return (Path(path).expanduser() / file).exists()


def _display_name(name_or_path: str) -> str:
    """Keep a hub name as it is. Shorten a path to its last part, which is all that clients see."""
    if is_folder(name_or_path):
        return Path(name_or_path).expanduser().resolve().name
    return name_or_path
