"""A model on one device, with all that it takes to prompt it."""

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
from lit_sft.data.records.tools import read_tools, unpadded_calls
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

Place = str | os.PathLike[str] | None


@dataclass
class ModelSource:
    name: str  # for clients to call it by
    source: str  # of the weights that `trained` goes on
    trained: TunedWeights | None
    settings: RunSettings
    kernels: KernelChoice = "auto"

    @classmethod
    def resolve(
        cls, run: Place, ckpt_path: str | None, model: Place, adapter: Place
    ) -> "ModelSource":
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
        tuned = RunModel.open(run, ckpt_path)
        name = _name_of(str(tuned.run.path))
        return cls(name, tuned.base.source, tuned.weights, tuned.settings, tuned.kernels)

    @classmethod
    def _of_adapter(cls, adapter: str, model: str | None) -> "ModelSource":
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
        trained = adapter_files.read_adapter(adapter, source)
        Base(source).check_matches(trained)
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


class LoadedModel:
    def __init__(
        self,
        choice: ModelSource,
        device: str | None = None,
        precision: str | None = None,
        rows: int | None = None,
    ) -> None:
        """`rows` is the most requests to generate together. By default it suits the device."""
        self.device = _checked_device(device)
        self.settings = settings = choice.settings
        source, trained = choice.source, choice.trained
        new_tokens = new_tokens_of(trained.config) if trained else ()
        self.format = load_chat_format(source, settings.chat_template, new_tokens)
        self.stop = stop_tokens(source, self.format.eos_id)

        if precision is None and self.device.type != "cpu":  # a CPU's default is fp32
            precision = settings.precision
        dtype = dtype_for_model(source, precision, self.device.type)
        if trained:
            lm = build.build_tuned(source, trained, dtype, settings.quantization, choice.kernels)
        else:
            lm = build.build_model(build.ModelSpec(source, Full()), dtype=dtype, trains=False)
        build.choose_kernels(lm, self.device)
        build.load_model(lm, self.device, trained.tensors if trained else {})
        build.set_recompute(lm, "none")  # which tiles the MLP for a long prompt
        self.lm = lm.eval()

        self.context = context_length(lm.config)
        self.encoder = Encoder(self.format, self.context, self.context, vocabulary_size(lm.config))
        self.capacity = self._capacity(rows)

    def _capacity(self, rows: int | None) -> Capacity:
        sizes = anatomy.sizes_of(self.lm.model)
        numbers = len(self.lm.layers) * 2 * sizes.key_heads * sizes.head_width
        spare = USABLE * free_memory(self.device, processes=1)
        on_gpu = self.device.type == "cuda"
        return Capacity.within(spare, numbers * self.lm.dtype.itemsize, on_gpu, rows)

    def new_engine(self, settings: Generation) -> Engine:
        return engine_class(self.lm, settings)(self.lm, self.device, self.stop, self.capacity)

    def record(self, messages: Sequence[Message], tools: Any = None) -> Record:
        """The dialogue as the run would have read it, ready for its next answer."""
        kept = [message for message in messages if message.content or message.role != "system"]
        if self.settings.instruction is not None:
            kept = with_instruction(kept, self.settings.instruction)
        definitions = read_tools(tools, "tools")
        return Record((*unpadded_calls(kept, definitions), Message("assistant", "")), definitions)


def read_messages(items: Sequence[Any]) -> list[Message]:
    """From OpenAI's form, or any other that a record may have."""
    remarks: Counter[str] = Counter()
    messages = DialogueParser({}, remarks).parse(list(items), "messages")
    if remarks:
        raise BadRecord(f"some {next(iter(remarks))}. Remove it")
    if not any(message.role == "user" for message in messages):
        raise BadRecord("the messages have no question. Add one of the user's")
    if messages[-1].role == "assistant":
        raise BadRecord("the last message is the assistant's. End on a question or a tool's result")
    return messages


def _checked_device(name: str | None) -> torch.device:
    device = torch.device(name or default_device())
    if name is None:
        gpus.warn_about_unused_gpus()
    if device.type == "cuda":
        gpus.check_driver()
        gpus.check_architectures([device])
    return device
