"""The part of SFTModule that takes what it has learned in and out: state dicts, and files."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch.core.saving import load_hparams_from_yaml

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import require
from lit_sft.export.folder import write_folder
from lit_sft.models import build
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.nn.head import ROWS
from lit_sft.models.trained import TunedWeights
from lit_sft.models.tuning import adapter_names, lora, untrained_tokens
from lit_sft.parallel.base import Parallelism, TrainingSettings
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.storage.run.folder import read_checkpoint
from lit_sft.storage.run.settings import RunSettings, TrainingData
from lit_sft.training import outputs, trainer_support
from lit_sft.training.callbacks.provenance import training_data_of
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.model_holder import IN_MEMORY, ModelHolder


class ModuleState(ModelHolder):
    """torch and Lightning would walk all of the model. Here only what trains is state."""

    generation: Generation
    # What the values were learned from. A later stage's datamodule may have other settings.
    training_data: TrainingData | None = None
    _leaves_out_weights = False

    def prepare_model(
        self,
        parallelism: Parallelism,
        dtype: torch.dtype,
        recipe: TrainingSettings | None,
        processes: int,
    ) -> None:
        if recipe:
            self._read_adapter()
            if self.start:
                self.start.check_complete()
            # A resumed run trains only what it has trained so far.
            if not (self._is_resuming or self.data.only_text("train")):
                self._train_unseen_markers(dtype)
        super().prepare_model(parallelism, dtype, recipe, processes)

    @property
    def _is_resuming(self) -> bool:
        """lit_sft's Trainer reads the checkpoint before `setup`, and Lightning's own after it."""
        return bool(getattr(self.trainer, "resumed", None) or self.trainer.ckpt_path)

    def _train_unseen_markers(self, dtype: torch.dtype) -> None:
        """Add their rows to the values that the run starts from. See `untrained_tokens`."""
        lm = self.lm if self._holds_trainable else self.build(dtype)
        form = self.data.format
        if not (ids := untrained_tokens.find(lm, form)):
            return
        tokens = ", ".join(form.tokenizer.convert_ids_to_tokens(ids))
        fact = f"{self.source} was never trained on the chat template's {tokens}"
        require(
            not self.is_full,
            f"{fact}, and cannot learn that while model.freeze covers the head. Remove that "
            "pattern, or pass --data.chat_template plain.",
        )
        log.info(f"{fact}. So the adapter also trains the rows for that.")
        self.unload()
        start = self.start or TunedWeights(lm.tuning, build.initial_values(lm, self.data.seed))
        self.start = untrained_tokens.with_rows(start, lm, ids)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's layout. Every process calls this, and the first writes."""
        require(not self.is_full, "A full run has no adapter. Call save_model.")
        adapter = self.current()
        adapter.check_complete()
        if self.global_rank != 0:
            return
        data = self._learned_from()
        settings, sources = (self._run_settings(), data.sources) if data else (None, [])
        lm, form = self._any_model(), self._chat_format()
        write_folder(adapter, lm, form, settings, sources, Path(folder))

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Write a full run's model for transformers to load. Every process calls this too."""
        require(self.is_full, "This is a LoRA run. Call save_adapter, or use `lit_sft export`.")
        trained, lm = self.current(), self._any_model()
        if self.global_rank == 0:
            write_folder(trained, lm, self._chat_format(), self._run_settings(), [], Path(folder))
        else:
            outputs.help_to_write_model(trained, lm)

    @property
    def data(self) -> SFTDataModule:
        return trainer_support.datamodule_of(self.trainer)

    def _learned_from(self) -> TrainingData | None:
        """If this module has not trained, its adapter's folder may know, or else its Trainer."""
        if self.training_data:
            return self.training_data
        if self.adapter and (stored := RunSettings.read(self.adapter, adapter_files.CONFIG)):
            return TrainingData([], stored.instruction, stored.chat_template, stored.thinks)
        return training_data_of(self.data) if self._trainer else None

    def _run_settings(self) -> RunSettings:
        data = self._learned_from() or TrainingData([])
        return data.run_settings(self.thinks, self.generation, self.quantization)

    def _chat_format(self) -> ChatFormat:
        template = self._run_settings().chat_template
        if self._trainer and template == training_data_of(self.data).chat_template:
            return self.data.format  # which has its tokenizer loaded
        return load_chat_format(self.source, template, self.added_tokens)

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
            trained = self._as_trained(ours, lm)
            if self.is_run_by_trainer:  # `on_load_checkpoint` has set the provenance
                trained.path, trained.provenance = str(self.trainer.ckpt_path), self.provenance
            self.start_from(trained)
        others = {name: value for name, value in state_dict.items() if name not in ours}
        return self._load_others(others, strict, assign)

    def _as_trained(self, tensors: dict[str, torch.Tensor], lm: CausalLM) -> TunedWeights:
        """A state dict has no config, so it must fit this module's settings."""
        trained = adapter_names.convert_adapter(
            TunedWeights(lm.tuning, tensors, IN_MEMORY), self.source
        )
        shapes = lm.trainable_shapes or self.build(torch.float32).trainable_shapes
        rows = {name: tensor.shape for name, tensor in tensors.items() if name.endswith(ROWS)}
        has_more_rows = any(shapes.get(name) != shape for name, shape in rows.items())
        if has_more_rows and (ids := untrained_tokens.find(lm, self._chat_format())):
            trained.config = untrained_tokens.config_with_rows(lm, ids)
            shapes = build.build_tuned(self.source, trained).trainable_shapes
        trained.check_fit(shapes)
        return trained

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
        trained = Checkpoint.of(content, path).weights
        settings = content["hyper_parameters"]
        if hparams_file:
            settings = load_hparams_from_yaml(Path(hparams_file))
        settings = settings | {"adapter": None, "revision": trained.config.get("revision")}
        parameters = inspect.signature(cls.__init__).parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            settings = {name: value for name, value in settings.items() if name in parameters}

        module = cls(**settings | kwargs)
        module.start_from(trained)
        module.training_data = TrainingData.of_checkpoint(content)
        module.on_load_checkpoint(content)
        others = {k: v for k, v in content["state_dict"].items() if k not in trained.tensors}
        module._load_others(others, strict=strict is not False)
        return module
