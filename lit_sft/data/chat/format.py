"""A model's chat format: from a record to its sequences."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, pairwise, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from lit_sft.data.chat.replies import Context, Replies, Reply
from lit_sft.data.chat.template import OTHER_TEMPLATE, ChatTemplate, UnsupportedByTemplate
from lit_sft.data.chat.tokens import BaichuanTokens, Retokenizer, Tokens
from lit_sft.data.records.record import Message, Record, ToolCall, Tools
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.errors import UserError

_PROMPT_END = 16  # tokens; enough to see whether a prompt has opened a think block


class ChatFormat:
    """`stop_ids` are those that the model's own files name."""

    def __init__(self, tokenizer: Any, template: str, stop_ids: Collection[int] = ()) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        kind = BaichuanTokens if hasattr(tokenizer, "role_tokens") else Tokens
        self.tokens = kind(tokenizer, stop_ids)
        try:
            self.template = ChatTemplate(tokenizer, template)
            self.replies = Replies(self.template, self.tokens)
        except UnsupportedByTemplate as error:
            raise UserError(
                f"Even on a single turn, {error.args[0]}. To use this model, {OTHER_TEMPLATE}."
            ) from error
        self.eos_id = self.replies.end_id

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own, since the caches inside cannot be pickled."""
        return type(self), (self.tokenizer, self.template.source, self.stop_ids)

    def fingerprint(self) -> str:
        """Of all that decides the ids."""
        parts = self.tokens.definition(), self.template.source, sorted(self.tokens.stops.items())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def prompt(self, record: Record, thinking: bool = False) -> Sample:
        """What the model is given to generate the record's last answer."""
        record = self._guarded(record)
        text = self.template.render(record.messages[:-1], record.tools, thinking=thinking)
        return Sample.of_prompt(self.tokens.ids(text))

    def answers(self, record: Record, always_thinks: bool = False) -> Iterator[Sample]:
        """For each learned answer: its prompt, its reply and its end token. Thinking is on for an
        answer that has reasoning."""
        record = self._guarded(record)
        places = [
            Place(index, always_thinks or bool(message.reasoning))
            for index, message in enumerate(record.messages)
            if message.learned
        ]
        tokenizer = Retokenizer(self.tokens)
        for place, text in zip(places, prompts(self.template, record, places), strict=True):
            before, answer = record.messages[place.message - 1 : place.message + 1]
            context = Context(place.thinking, bool(record.tools), before.role == "tool")
            reply_text, end_id = self.replies.write(answer, context)
            prompt = tokenizer.ids(text)
            # Some tokenizers put a space before any text, so the reply is read in its context.
            whole = tokenizer.ids(text + reply_text)
            if whole[: len(prompt)] != prompt:  # its first token has merged with the prompt's last
                whole = prompt + self.tokens.ids(reply_text)
            reply = [*whole[len(prompt) :], end_id]
            yield Sample(prompt + reply, [IGNORE] * len(prompt) + reply, len(prompt))

    def read(
        self, ids: list[int], prompt: list[int], finished: bool = True, tools: Tools = ()
    ) -> Reply:
        """What the model wrote after `prompt`. With `tools`, calls are taken out of the text."""
        return self.replies.read(ids, prompt[-_PROMPT_END:], finished, tools)

    def read_so_far(self, ids: list[int], prompt: list[int], tools: Tools = ()) -> Reply:
        """The part of `read` that no further token can change."""
        return self.replies.read_so_far(ids, prompt[-_PROMPT_END:], tools)

    def begins_with_marker(self, text: str) -> bool:
        """Whether raw text begins with a special token that this template writes."""
        start = text.lstrip()
        marker = self.tokens.special.match(start) or self.tokens.boundary.match(start)
        return marker is not None and marker[0] in self._short_prompt

    def missing_start(self, text: str) -> list[int]:
        """The BOS token, if prompts have it and this rendered text has left it to the tokenizer."""
        begin = str(self.tokenizer.bos_token)
        is_missing = self._short_prompt.startswith(begin) and not text.startswith(begin)
        return [self.tokenizer.bos_token_id] if is_missing else []

    @cached_property
    def _short_prompt(self) -> str:
        return self.template.render([Message("system", "."), Message("user", "?")])

    def _guarded(self, record: Record) -> Record:
        tools = tuple(self.tokens.guard(record.tools))
        return Record(tuple(map(self._guarded_message, record.messages)), tools)

    def _guarded_message(self, message: Message) -> Message:
        guard = self.tokens.guard
        return replace(
            message,
            content=guard(message.content),
            reasoning=guard(message.reasoning),
            calls=tuple(ToolCall(guard(c.name), guard(c.arguments), c.id) for c in message.calls),
            call_id=guard(message.call_id),
            tool_name=guard(message.tool_name),
        )


def joined(answers: Iterator[Sample]) -> list[Sample]:
    """As few sequences as will do: an answer that the next prompt holds unchanged is learned there.

    Its end token need not be there, as that is only a target. Baichuan2 has none between turns.
    """
    sequences: list[Sample] = []
    for answer in answers:
        if sequences and _continues(answer, sequences[-1]):
            earlier = sequences.pop().labels
            answer.labels[: len(earlier)] = earlier
        sequences.append(answer)
    return sequences


def _continues(later: Sample, earlier: Sample) -> bool:
    length = len(earlier.ids)
    return later.prompt_length >= length and later.ids[: length - 1] == earlier.ids[:-1]


_FEW = 16  # up to this many answers, rendering each prompt whole is as fast


class Place(NamedTuple):
    """Of an answer"""

    message: int
    thinking: bool


def prompts(template: ChatTemplate, record: Record, places: Sequence[Place]) -> Iterator[str]:
    """Each is what the template makes of the messages before that answer.

    Where questions and answers just take turns, most templates change only the end of the prompt
    from one answer to the next, and the last question shows how. A mistake in that carries on to
    the last prompt, where it is found. With calls, templates keep too much state for this.
    """
    if len(places) > _FEW and _takes_turns(record):
        (last,) = deque(_each_from_the_last(template, record, places), maxlen=1)
        if last == _whole(template, record, places[-1]):
            return _each_from_the_last(template, record, places)
    return (_whole(template, record, place) for place in places)


def _whole(template: ChatTemplate, record: Record, place: Place) -> str:
    return template.render(record.messages[: place.message], record.tools, thinking=place.thinking)


def _opening_system(record: Record) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", record.messages))


def _takes_turns(record: Record) -> bool:
    turns = zip(record.messages[len(_opening_system(record)) :], cycle(("user", "assistant")))
    return all(message.role == role and not message.calls for message, role in turns)


def _each_from_the_last(
    template: ChatTemplate, record: Record, places: Sequence[Place]
) -> Iterator[str]:
    """Ends early at a change that is not at the end of the prompt."""
    system = _opening_system(record)
    text = _whole(template, record, places[0])
    yield text
    for earlier, later in pairwise(places):
        question = earlier.message - 1
        recent = [*system, *record.messages[question : later.message]]
        before = template.render(recent[: len(system) + 1], record.tools, thinking=earlier.thinking)
        after = template.render(recent, record.tools, thinking=later.thinking)
        same = len(commonprefix([before, after]))  # noqa: RUF071  (of texts, not of paths)
        if not text.endswith(before[same:]):
            return
        text = text.removesuffix(before[same:]) + after[same:]
        yield text
