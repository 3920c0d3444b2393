"""Converting a module's weights to and from checkpoints, state dicts and saved folders."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning.pytorch.core.saving import load_hparams_from_yaml
from torch import Tensor

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import UserError
from lit_sft.export.folder import write_folder
from lit_sft.lazy import gather_all
from lit_sft.models import build
from lit_sft.models.build import ModelSpec
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.nn.token_rows import ROWS
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.vocabulary import NewToken, new_tokens_of
from lit_sft.models.trained import LORA, TunedWeights
from lit_sft.models.tuning import adapter_names, untrained_tokens
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage.checkpoint import BASE, Checkpoint, CheckpointDict, OptimizerState
from lit_sft.storage.run.folder import Run
from lit_sft.storage.run.settings import RunSettings, TrainingData
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.job import NO_LIMIT, Job


def require_weights(weights: TunedWeights | None) -> TunedWeights:
    if weights is None:
        raise UserError("This module has learned nothing yet. Train it, or load a checkpoint.")
    return weights


# Checkpoints


def make_checkpoint(
    step: int,
    weights: TunedWeights,
    optimizer: OptimizerState | None,
    base: Base,
    job: Job | None,
    subclass_settings: dict[str, Any],
) -> Checkpoint:
    """Gather what a checkpoint stores. It is a collective.

    A full run's tensors stay sharded until the strategy writes them.
    """
    if weights.finetuning.fits_in_memory:
        weights = replace(weights, tensors=gather_all(weights.tensors))
        if optimizer:
            optimizer.moments = {kind: gather_all(each) for kind, each in optimizer.moments.items()}
    values = job.chosen() if job else {}
    chosen = {key: value for key, value in values.items() if value not in ("auto", NO_LIMIT)}
    if optimizer is None or job is None:
        return Checkpoint(step, weights, None, {}, {}, {BASE: base.fingerprint}, chosen)
    settings = job.changeable_settings() | subclass_settings
    return Checkpoint(step, weights, optimizer, job.schedule(), settings, job.identity(), chosen)


def stored_arguments(
    kind: type, content: CheckpointDict, path: str, hparams_file: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """The constructor's arguments with which the module's class `kind` rebuilds a checkpoint."""
    arguments = content["hyper_parameters"]
    if content.get("lacks_settings") and (run := Run.holding(path)):
        arguments = run.config()["model"]
    if hparams_file:
        arguments = load_hparams_from_yaml(Path(hparams_file))
    revision = Checkpoint.of(content, path).weights.config.get("revision")
    arguments = arguments | {"adapter": None, "revision": revision}
    parameters = inspect.signature(kind).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def log_resume(checkpoint: Checkpoint, job: Job, subclass_settings: dict[str, Any]) -> None:
    """Say where the run goes on, and which of its settings have changed."""

    def by_config_key(schedule: dict[str, Any]) -> dict[str, Any]:
        names = {"total_steps": "the schedule's length in steps"}
        return {names.get(key, f"model.{key}"): value for key, value in schedule.items()}

    log.info(f"Resuming at step {checkpoint.step} from {checkpoint.weights.label}")
    then = by_config_key(checkpoint.schedule) | checkpoint.settings
    now = by_config_key(job.schedule()) | job.changeable_settings() | subclass_settings
    changed = [key for key in now if then.get(key, now[key]) != now[key]]
    if changed:
        changes = "; ".join(f"{key} was {then[key]}, and is {now[key]}" for key in changed)
        log.warning(f"This run goes on with other settings than it had: {changes}.")


# Folders for other tools


@dataclass(frozen=True)
class PromptSettings:
    """All that a module knows of how its model is to be prompted."""

    training_data: TrainingData | None  # None if the module has not trained
    adapter: str | None  # that the module has started from
    datamodule: SFTDataModule | None  # its Trainer's, which may be for another job
    generation: Generation

    def data(self, new_tokens: tuple[NewToken, ...]) -> TrainingData | None:
        if self.training_data:
            return self.training_data
        if self.adapter and (stored := RunSettings.read(self.adapter, adapter_files.CONFIG)):
            return TrainingData([], stored.instruction, stored.chat_template, stored.thinks)
        return self.datamodule.training_data(new_tokens) if self.datamodule else None

    def chat_format(self, source: str, new_tokens: tuple[NewToken, ...]) -> ChatFormat:
        data, datamodule = self.data(new_tokens), self.datamodule
        template = data.chat_template if data else None
        if datamodule and template == datamodule.training_data(new_tokens).chat_template:
            return datamodule.chat_format(new_tokens)  # which has its tokenizer loaded
        return load_chat_format(source, template, new_tokens)


def write(
    spec: ModelSpec,
    lm: CausalLM | None,
    prompts: PromptSettings,
    folder: Path,
    weights: TunedWeights,
) -> None:
    """Write an adapter's or a model's folder. `lm` is None while no model is loaded."""
    new_tokens = new_tokens_of(weights.config)
    data, chat_format = prompts.data(new_tokens), prompts.chat_format(spec.source, new_tokens)
    settings = None
    if data:
        settings = data.run_settings(weights.thinks, prompts.generation, spec.quantization)
    lm = lm or build.build_model(spec, weights)
    weights = replace(weights, config=lm.tuning)
    write_folder(weights, lm, chat_format, settings, data.sources if data else [], folder)


# State dicts


def split_state_dict(
    state: Mapping[str, Any], spec: ModelSpec, lm: CausalLM | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The model's trainable parameters, and whatever else a subclass has added."""
    others = {name: value for name, value in state.items() if not name.startswith(LORA.prefix)}
    if others:
        base_names = (lm or build.build_model(spec, preview=True)).loader.shapes
        others = {name: value for name, value in others.items() if name not in base_names}
    return {name: value for name, value in state.items() if name not in others}, others


def weights_of_state_dict(
    tensors: dict[str, Tensor],
    spec: ModelSpec,
    lm: CausalLM | None,
    present: TunedWeights | None,
    prompts: PromptSettings,
) -> TunedWeights:
    """A state dict has no config, so it must fit the module's model `lm`, or, while no trainable
    model is loaded, the module's `present` weights."""
    if not (lm and lm.trainable):
        lm = build.build_model(spec, present)
    weights = adapter_names.convert_adapter(TunedWeights(lm.tuning, tensors), spec.source)
    shapes = lm.trainable_shapes
    rows = {name: tensor.shape for name, tensor in tensors.items() if name.endswith(ROWS)}
    # A run may also have trained the rows of template markers that the base model had never seen.
    if any(shapes.get(name) != shape for name, shape in rows.items()):
        chat_format = prompts.chat_format(spec.source, new_tokens_of(lm.tuning))
        if markers := untrained_tokens.find(lm, chat_format):
            weights.config = untrained_tokens.config_with_rows(lm, markers)
            shapes = build.build_model(spec, weights).trainable_shapes
    weights.check_fit(shapes)
    return weights
