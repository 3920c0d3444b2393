"""The part of SFTModule that takes what it has learned in and out: state dicts, and files."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch.core.saving import load_hparams_from_yaml

from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.sources import common_instruction
from lit_sft.errors import require
from lit_sft.models import lora, wrapped_adapters
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.trained import Trained
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.storage.run import Run, read_checkpoint
from lit_sft.storage.run_settings import RunSettings
from lit_sft.training import outputs, trainer_support
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.model_holder import IN_MEMORY, ModelHolder


class ModuleState(ModelHolder):
    """torch and Lightning would walk all of the model. Here only what trains is state."""

    generation: Generation
    _leaves_out_weights = False

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's layout. Every process calls this, and the first writes."""
        require(not self.is_full, "A full run has no adapter. Call save_model.")
        adapter = self.current()
        if self.global_rank != 0:
            return
        settings, sources = None, []
        if self._trainer is not None:
            settings = self._run_settings()
            sources = [each.path for each in self.data.sources_of("train")]
        lm, form = self._any_model(), self._chat_format()
        outputs.write_adapter(adapter, lm, form, settings, sources, Path(folder))

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Write a full run's model for transformers to load. Every process calls this too."""
        require(self.is_full, "This is a LoRA run. Call save_adapter, or use `lit_sft export`.")
        trained, lm = self.current(), self._any_model()
        if self.global_rank == 0:
            outputs.write_model(
                trained, lm, self._chat_format(), self._run_settings(), Path(folder)
            )
        else:
            outputs.help_to_write_model(trained, lm)

    @property
    def data(self) -> SFTDataModule:
        return trainer_support.datamodule_of(self.trainer)

    def _run_settings(self) -> RunSettings:
        if self._trainer is None:
            return RunSettings(thinks=self.thinks, generation=self.generation)
        data = self.data
        return RunSettings(
            common_instruction(data.sources_of("train")),
            data.format.template.source if data.chat_template else None,
            self.thinks if data.thinking == "auto" else data.thinking,
            self.generation,
            self.quantization,
        )

    def _chat_format(self) -> ChatFormat:
        if self._trainer is not None:
            return self.data.format
        return load_chat_format(self.source, new_tokens=self.added_tokens)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The trainable parameters, whole and in fp32, and whatever a subclass has added."""
        with self._without_model():
            state = super().state_dict(*args, **kwargs)
        if self._leaves_out_weights:
            return state
        if self._holds_trainable:
            state.update(self.parallelism.read_trainable(self.lm))
        elif self.start:
            state.update(self.start.tensors)
        return state

    def state_for_checkpoint(self) -> dict[str, Any]:
        """`state_dict`, less a full run's weights. `on_save_checkpoint` adds those as lazy ones."""
        self._leaves_out_weights = self.is_full
        try:
            return self.state_dict()  # which a subclass may override
        finally:
            self._leaves_out_weights = False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        lm = self._any_model()
        ours = {
            name: tensor
            for name, tensor in state_dict.items()
            if name.startswith(lora.PREFIX) or name in lm.loader.shapes
        }
        # A full run's checkpoint has its weights elsewhere, and `on_load_checkpoint` takes them.
        if ours or (strict and not (self.is_full and self.is_run_by_trainer)):
            trained = wrapped_adapters.fitted(Trained(lm.tuning, ours, IN_MEMORY), self.source)
            trained.check_fit(lm.trainable_shapes or self.build(torch.float32).trainable_shapes)
            if self.is_run_by_trainer:  # `on_load_checkpoint` has set the provenance
                trained.origin, trained.provenance = str(self.trainer.ckpt_path), self.provenance
            self.start_from(trained)
        others = {name: value for name, value in state_dict.items() if name not in ours}
        return self._load_others(others, strict, assign)

    def _load_others(
        self, state_dict: Mapping[str, Any], strict: bool, assign: bool = False
    ) -> Any:
        """What a subclass has added."""
        with self._without_model():
            return super().load_state_dict(state_dict, strict, assign)

    @contextmanager
    def _without_model(self) -> Iterator[None]:
        """Hides `lm` from torch, which would walk its frozen weights."""
        lm = getattr(self, "lm", None)
        if lm is not None:
            del self.lm
        try:
            yield
        finally:
            if lm is not None:
                self.lm = lm

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        hparams_file: str | os.PathLike[str] | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Rebuild the module from a checkpoint of any version. `kwargs` replace saved settings.

        Lightning's own would load the frozen weights at once, whole and in every process. Here
        they wait for a Trainer, which knows where they go, so `map_location` has no effect.
        The file is always read with `weights_only=True`.
        """
        path = os.fspath(checkpoint_path)
        content = read_checkpoint(path)
        trained = Checkpoint.of(content, path).trained
        settings = content["hyper_parameters"]
        if content["version"] == 1 and (run := Run.holding(path)):
            settings = run.config()["model"]  # that version's checkpoints hold only some
        if hparams_file:
            settings = load_hparams_from_yaml(Path(hparams_file))
        settings = settings | {"adapter": None, "revision": trained.config.get("revision")}
        parameters = inspect.signature(cls.__init__).parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            settings = {name: value for name, value in settings.items() if name in parameters}

        module = cls(**settings | kwargs)
        module.start_from(trained)
        module.on_load_checkpoint(content)
        others = {k: v for k, v in content["state_dict"].items() if k not in trained.tensors}
        module._load_others(others, strict=strict is not False)
        return module
