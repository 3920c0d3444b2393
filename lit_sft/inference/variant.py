"""A variant: a loaded model, or one of its named adapters, with its own way of being prompted."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.records.dialogues import DialogueParser
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.data.records.row_parser import with_instruction
from lit_sft.data.records.tools import read_tools, without_null_arguments
from lit_sft.data.sample import Sample
from lit_sft.data.tokenize.encoder import Encoder
from lit_sft.inference.constraints.matcher import Constrainer
from lit_sft.inference.model_source import ModelSource
from lit_sft.inference.request import Request
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.source import (
    context_length,
    load_config,
    stop_tokens,
    vocabulary_size,
)
from lit_sft.models.pretrained.vocabulary import new_tokens_of


class Variant:
    """Turns dialogues into requests for one variant.

    Args:
        base: The base weights, whose tokenizer the variant has.
        adapter: Its number among the model's named adapters, or 0 for the model itself.
        like: A variant with the same template, whose tokenizer can be shared.
    """

    def __init__(
        self, origin: ModelSource, base: str, adapter: int = 0, like: "Variant | None" = None
    ) -> None:
        self.name, self.settings, self.adapter = origin.name, origin.settings, adapter
        tuning, config = origin.trained.config if origin.trained else {}, load_config(base)
        template = self.settings.chat_template
        self.format: ChatFormat = (
            like.format if like else load_chat_format(base, template, new_tokens_of(tuning))
        )
        self.stop = stop_tokens(base, self.format.eos_id)
        context, size = context_length(config), tuning.get("vocab_size") or vocabulary_size(config)
        self.encoder = Encoder(self.format, context, context, size)
        self.constrainer: Constrainer = (
            like.constrainer if like else Constrainer(self.format, size, self.stop)
        )

    @classmethod
    def all_of(cls, origin: ModelSource) -> list["Variant"]:
        by_template: dict[str | None, Variant] = {}
        variants = []
        for number, each in enumerate([origin, *origin.adapters]):
            template = each.settings.chat_template
            variants.append(cls(each, origin.source, number, like=by_template.get(template)))
            by_template[template] = variants[-1]
        return variants

    def record(self, messages: Sequence[Message], tools: Any = None) -> Record:
        """Build the record that training would have made of this dialogue, with an empty answer."""
        kept = [message for message in messages if message.content or message.role != "system"]
        if self.settings.instruction is not None:
            kept = with_instruction(kept, self.settings.instruction)
        definitions = read_tools(tools, "tools")
        dialogue = (*without_null_arguments(kept, definitions), Message("assistant", ""))
        return Record(dialogue, definitions)

    def request(self, sample: Sample, settings: Generation, seed: int, **others: Any) -> Request:
        return Request(sample, settings, seed, self.stop, self.adapter, **others)


def read_messages(items: Sequence[Any]) -> list[Message]:
    """Parse messages in OpenAI's format, or in any other format that a record may use."""
    ignored: Counter[str] = Counter()
    messages = DialogueParser({}, ignored).parse(list(map(_without_speaker, items)), "messages")
    if ignored:
        raise BadRecord(f"some {next(iter(ignored))}. Remove it")
    if not any(message.role == "user" for message in messages):
        raise BadRecord("the messages have no question. Add a user message")
    if messages[-1].role == "assistant":
        raise BadRecord("the last message is the assistant's. End with a user or tool message")
    return messages


def _without_speaker(item: Any) -> Any:
    """As in training, the model is not shown a speaker's name. A tool's name links its result."""
    if not isinstance(item, dict) or item.get("role") in ("tool", "function"):
        return item
    return {key: value for key, value in item.items() if key != "name"}
