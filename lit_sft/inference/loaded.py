"""Finding and loading the model that `chat`, `serve` and `Assistant` use, on a single device."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lit_sft import gpus
from lit_sft.console import log
from lit_sft.data.records.dialogues import DialogueParser
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.data.records.row_parser import with_instruction
from lit_sft.data.records.tools import read_tools, without_null_arguments
from lit_sft.data.tokenize.encoder import Encoder
from lit_sft.device_memory import USABLE, free_memory
from lit_sft.errors import UserError, require
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.inference.engine.base import Capacity
from lit_sft.models import anatomy, build
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.precision import default_device, dtype_for_model
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import (
    at_revision,
    context_length,
    is_folder,
    load_config,
    stop_tokens,
    vocabulary_size,
)
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.trained import TunedWeights
from lit_sft.models.tuning.full import Full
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
        if run and not ckpt_path and not Run(Path(run).expanduser()).config_file.exists():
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
        tuned = RunModel.open(run, ckpt_path)
        name = _display_name(str(tuned.run.path))
        return cls(name, tuned.base.source, tuned.weights, tuned.settings, tuned.kernels)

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


class LoadedModel:
    """A model on one device, with its chat format, encoder and generation settings."""

    def __init__(
        self,
        origin: ModelSource,
        device: str | None = None,
        precision: str | None = None,
        rows: int | None = None,
    ) -> None:
        """`rows` is the most requests to generate together. The default depends on the device."""
        self.device = _checked_device(device)
        self.settings = settings = origin.settings
        source, trained = origin.source, origin.trained
        new_tokens = new_tokens_of(trained.config) if trained else ()
        self.format = load_chat_format(source, settings.chat_template, new_tokens)
        self.stop = stop_tokens(source, self.format.eos_id)

        if precision is None and self.device.type != "cpu":  # a CPU's default is fp32
            precision = settings.precision
        dtype = dtype_for_model(source, precision, self.device.type)
        if trained:
            lm = build.build_tuned(source, trained, dtype, settings.quantization, origin.kernels)
        else:
            lm = build.build_model(build.ModelSpec(source, Full()), dtype=dtype, trains=False)
        build.choose_kernels(lm, self.device)
        build.load_model(lm, self.device, trained.tensors if trained else {})
        build.set_recompute(lm, "none")  # this also sets up MLP tiling for long prompts
        self.lm = lm.eval()

        self.context = context_length(lm.config)
        self.encoder = Encoder(self.format, self.context, self.context, vocabulary_size(lm.config))
        sizes = anatomy.sizes_of(lm.model)
        token_bytes = len(lm.layers) * 2 * sizes.key_heads * sizes.head_width * lm.dtype.itemsize
        spare = USABLE * free_memory(self.device, processes=1)
        self.capacity = Capacity.within(spare, token_bytes, self.device.type == "cuda", rows)

    def new_engine(self, settings: Generation) -> Engine:
        return engine_class(self.lm, settings)(self.lm, self.device, self.stop, self.capacity)

    def record(self, messages: Sequence[Message], tools: Any = None) -> Record:
        """Build the record that training would have made of this dialogue, with an empty answer."""
        kept = [message for message in messages if message.content or message.role != "system"]
        if self.settings.instruction is not None:
            kept = with_instruction(kept, self.settings.instruction)
        definitions = read_tools(tools, "tools")
        dialogue = (*without_null_arguments(kept, definitions), Message("assistant", ""))
        return Record(dialogue, definitions)


def read_messages(items: Sequence[Any]) -> list[Message]:
    """Parse messages in OpenAI's format, or in any other format that a record may use."""
    ignored: Counter[str] = Counter()
    messages = DialogueParser({}, ignored).parse(list(items), "messages")
    if ignored:
        raise BadRecord(f"some {next(iter(ignored))}. Remove it")
    if not any(message.role == "user" for message in messages):
        raise BadRecord("the messages have no question. Add a user message")
    if messages[-1].role == "assistant":
        raise BadRecord("the last message is the assistant's. End with a user or tool message")
    return messages


def _checked_device(name: str | None) -> torch.device:
    device = torch.device(name or default_device())
    if name is None:
        gpus.warn_about_unused_gpus()
    if device.type == "cuda":
        gpus.check_driver()
        gpus.check_architectures([device])
    return device
