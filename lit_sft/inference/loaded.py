"""A model on one device, with all that it takes to prompt it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from lit_sft import cards
from lit_sft.data.records.dialogues import DialogueParser
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.data.records.row_parser import with_instruction
from lit_sft.data.records.tools import read_tools, unpadded_calls
from lit_sft.data.tokenize.encoder import Encoder
from lit_sft.device_memory import USABLE, free_memory
from lit_sft.inference.capacity import Capacity
from lit_sft.inference.choice import ModelChoice
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.models import anatomy, build
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.precision import default_device, dtype_for_model
from lit_sft.models.pretrained.source import context_length, stop_tokens, vocabulary_size
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.tuning.full import Full


class LoadedModel:
    def __init__(
        self,
        choice: ModelChoice,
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
            lm = build.build_model(source, Full(), dtype=dtype, trains=False)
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
        cards.warn_of_unused_cards()
    if device.type == "cuda":
        cards.check_driver()
        cards.check_cards([device])
    return device
