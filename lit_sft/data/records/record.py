"""`Record`, the list of messages that every row becomes."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Tools = tuple[dict[str, Any], ...]  # tool definitions, in OpenAI's format

# What an objective learns from:
#   answers: good answers
#   pairs: answers to one prompt, ranked against each other
#   ratings: answers that are each rated as good or bad. A pair counts as one of each.
#   prompts: prompts alone, to which the model writes its own answers
RecordKind = Literal["answers", "pairs", "ratings", "prompts"]
PREFERENCE_KINDS = ("pairs", "ratings")

NOT_TEXT = "this is image, audio or video data, and lit_sft learns from text only"

THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_THINK_BLOCK = re.compile(r"(\s*<think>)(.*?)(</think>\s*)", re.DOTALL)
# If the prompt opens the think block, a model writes only the closing tag.
_THINK_END = re.compile(r"()(.*?\n)(</think>\n\s*)", re.DOTALL)


class BadRecord(Exception):
    """What is wrong with one record, and how to fix it. The caller adds the record's location.

    `option_advice` is a second fix, by an option of `fit`. It is no use to a user at inference.
    """

    def __init__(self, message: str, option_advice: str = "") -> None:
        super().__init__(message)
        self.message, self.option_advice = message, option_advice

    def __str__(self) -> str:
        return f"{self.message}, or {self.option_advice}" if self.option_advice else self.message


class FixableByColumns(BadRecord):
    """A bad record whose message suggests a change to `data.columns`."""


class MissingField(FixableByColumns):
    """The record has no such column at all, so `data.columns` may be wrong."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Message:
    role: Role
    content: str

    # For a user message: how many leading characters are an instruction, and whether the rest comes
    # from a separate `input` field. Truncation uses both to decide what to cut.
    instruction_length: int = 0
    has_input: bool = field(default=False, compare=False)

    # For an assistant message
    learned: bool = False
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    think_tags: tuple[str, str] | None = None  # as the record spelt them, if it had a think block

    # For a tool message: the call that it answers
    call_id: str = ""
    tool_name: str = ""

    @classmethod
    def question(cls, instruction: str, input: str = "") -> "Message":
        if instruction and input:
            return cls("user", f"{instruction}\n{input}", len(instruction) + 1, has_input=True)
        return cls("user", instruction or input, has_input=bool(input))

    @classmethod
    def answer(cls, text: str) -> "Message":
        """A think block at the start becomes the reasoning. An empty answer is not learned."""
        block = _THINK_BLOCK.match(text)
        if not block and "<think>" not in text:
            block = _THINK_END.match(text)
        if not block:
            return cls("assistant", text, learned=bool(text.strip()))
        opening, inside, closing = block.groups()
        reasoning = inside.strip()
        before, after = inside.split(reasoning, 1) if reasoning else (inside, "")
        tags = (opening + before, after + closing)
        content = text[block.end() :]
        return cls("assistant", content, learned=True, reasoning=reasoning, think_tags=tags)

    def without_reasoning(self) -> "Message":
        return replace(self, reasoning="", think_tags=None)

    def to_plain(self) -> dict[str, Any]:
        """The message as JSON data. Fields that have their default are left out."""
        values = vars(self) | {"calls": list(map(vars, self.calls))}
        return {key: value for key, value in values.items() if value}

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Message":
        calls = tuple(ToolCall(**call) for call in values.get("calls", ()))
        tags = tuple(values.get("think_tags", ())) or None
        return cls(**{"content": "", **values, "calls": calls, "think_tags": tags})


@dataclass(frozen=True)
class Record:
    """A dialogue that ends with an answer. For `predict`, that answer is empty and not learned.

    A document of raw text is a record of a single answer, with no question.

    In preference data, only the last answer is learned. It is the *chosen* one, and `rejected` has
    the worse answers to the same prompt, best first. A record that only rates an answer as bad has
    no chosen answer, and so ends like a record for `predict`.
    """

    messages: tuple[Message, ...]
    tools: Tools = ()
    fields: dict[str, Any] = field(default_factory=dict, compare=False)  # the original row
    location: str = field(default="", compare=False)  # the file and line
    rejected: tuple[Message, ...] = ()

    @classmethod
    def document(cls, text: str) -> "Record":
        return cls((Message("assistant", text, learned=True),))

    @property
    def is_text(self) -> bool:
        return len(self.messages) == 1

    @property
    def answers(self) -> list[Message]:
        """The answers that are learned."""
        return [message for message in self.messages if message.learned]

    def sides(self) -> list["Record"]:
        """For preference data: the prompt with each of its answers, from the best to the worst."""
        prompt = replace(self, rejected=())
        answers = (*self.answers[-1:], *self.rejected)
        return [replace(prompt, messages=(*self.messages[:-1], answer)) for answer in answers]

    def map_messages(self, change: Callable[[Message], Message]) -> "Record":
        messages, rejected = (tuple(map(change, each)) for each in (self.messages, self.rejected))
        return replace(self, messages=messages, rejected=rejected)

    def to_plain(self) -> dict[str, Any]:
        """The record as JSON data."""
        lists = {"messages": self.messages, "rejected": self.rejected}
        return vars(self) | {name: [m.to_plain() for m in each] for name, each in lists.items()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Record":
        messages, rejected = (
            tuple(map(Message.from_plain, plain[name])) for name in ("messages", "rejected")
        )
        return cls(messages, tuple(plain["tools"]), plain["fields"], plain["location"], rejected)


def learning_only(messages: Iterable[Message], indices: Container[int]) -> tuple[Message, ...]:
    """The messages, with every answer that is not at one of the `indices` turned into context."""
    return tuple(
        replace(message, learned=False) if message.learned and index not in indices else message
        for index, message in enumerate(messages)
    )


def call_id(number: int) -> str:
    """The id of a record's nth call. Ids only pair calls with results, so they are renumbered to be
    the same in every data format. Mistral's templates require nine letters or digits."""
    return f"call{number:05}"
