"""A model's chat format: from a record to token sequences, and from generated ids to a reply."""

import hashlib
from bisect import bisect
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from lit_sft.data.chat.replies import Context, Replies, Reply
from lit_sft.data.chat.template import USE_OTHER_TEMPLATE, ChatTemplate, UnsupportedByTemplate
from lit_sft.data.chat.tokens import BaichuanTokens, Retokenizer, Tokens
from lit_sft.data.records.record import BadRecord, Message, Record, ToolCall, Tools
from lit_sft.data.sample import Sample
from lit_sft.errors import UserError

_PROMPT_END = 16  # tokens; enough to see whether a prompt has opened a think block
_FEW_ANSWERS = 16  # up to this many answers, rendering each prompt in full is just as fast
MAX_RENDERED_ANSWERS = 500  # in one sequence, where each prompt must be rendered in full


class ChatFormat:
    """A tokenizer with its chat template. `stop_ids` are those that the model's config names."""

    def __init__(self, tokenizer: Any, template: str, stop_ids: Collection[int] = ()) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        tokens_class = BaichuanTokens if hasattr(tokenizer, "role_tokens") else Tokens
        self.tokens = tokens_class(tokenizer, stop_ids)
        try:
            self.template = ChatTemplate(tokenizer, template)
            self.replies = Replies(self.template, self.tokens)
        except UnsupportedByTemplate as error:
            raise UserError(
                f"Even on a single turn, {error.reason}. To use this model, {USE_OTHER_TEMPLATE}."
            ) from error
        self.eos_id = self.replies.end_id

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the constructor's arguments, since the caches inside cannot be pickled."""
        return type(self), (self.tokenizer, self.template.source, self.stop_ids)

    def fingerprint(self) -> str:
        """A hash of everything that decides the token ids."""
        parts = self.tokens.definition(), self.template.source, sorted(self.tokens.stops.items())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def prompt(self, record: Record, thinking: bool = False) -> Sample:
        """What the model is given to generate the record's last answer."""
        record = self._guarded(record)
        text = self.template.render(record.messages[:-1], record.tools, thinking=thinking)
        return Sample.of_prompt(self.tokens.ids(text))

    def answers(self, record: Record, always_thinks: bool = False) -> Iterator[Sample]:
        """A sequence for each learned answer: its prompt, its reply and its end token. Thinking is
        switched on for an answer that has reasoning."""
        record = self._guarded(record)
        targets = [
            _Target(index, always_thinks or bool(message.reasoning))
            for index, message in enumerate(record.messages)
            if message.learned
        ]
        tokenizer = Retokenizer(self.tokens)
        for target, text in zip(targets, _prompts(self.template, record, targets), strict=True):
            before, answer = record.messages[target.message - 1 : target.message + 1]
            context = Context(target.thinking, bool(record.tools), before.role == "tool")
            reply_text, end_id = self.replies.write(answer, context)
            prompt = tokenizer.ids(text)
            # Some tokenizers prepend a space to any text, so tokenise the reply after its prompt.
            both = tokenizer.ids(text + reply_text)
            if both[: len(prompt)] != prompt:  # a token spans the prompt's end and the reply
                both = prompt + self.tokens.ids(reply_text)
            reply = [*both[len(prompt) :], end_id]
            yield Sample.of_answer(prompt, reply)

    def read(
        self, ids: list[int], prompt: list[int], finished: bool = True, tools: Tools = ()
    ) -> Reply:
        """Parse what the model wrote after `prompt`. With `tools`, tool calls are parsed too."""
        return self.replies.read(ids, prompt[-_PROMPT_END:], finished, tools)

    def read_so_far(self, ids: list[int], prompt: list[int], tools: Tools = ()) -> Reply:
        """For streaming: the part of `read`'s result that no further token can change."""
        return self.replies.read_so_far(ids, prompt[-_PROMPT_END:], tools)

    def opens_reasoning(self, prompt: list[int]) -> bool:
        """Whether the prompt ends inside a think block, which the answer must then close."""
        return self.replies.opens_reasoning(prompt[-_PROMPT_END:])

    def begins_with_marker(self, text: str) -> bool:
        """Whether raw text begins with a special token that this template writes."""
        start = text.lstrip()
        marker = self.tokens.special.match(start) or self.tokens.boundary.match(start)
        return marker is not None and marker[0] in self._short_prompt

    def missing_start(self, text: str) -> list[int]:
        """The BOS token, if prompts begin with it and this prerendered text does not."""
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


def merge_sequences(answers: Iterator[Sample]) -> list[Sample]:
    """Merge each answer's sequence into the next, if the next prompt begins with it unchanged.

    The end token need not be in that prompt, as it is only a target. Baichuan2 has none between
    turns.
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


class _Target(NamedTuple):
    """An answer that is learned."""

    message: int  # the answer's index among the record's messages
    thinking: bool


def _prompts(template: ChatTemplate, record: Record, targets: list[_Target]) -> Iterator[str]:
    """The prompt of each answer: the template's rendering of the messages before it.

    Rendering each in full takes quadratic time. Most templates change only the end of the prompt
    from one answer to the next, so prompts can be built incrementally. Any mistake in that would
    carry over into the last prompt, which is compared with its full rendering.
    """
    if len(targets) > _FEW_ANSWERS:
        # A template may refuse an excerpt, and still take the entire record.
        with suppress(UnsupportedByTemplate):
            ((count, last),) = deque(enumerate(_incrementally(template, record, targets), 1), 1)
            if count == len(targets) and last == _render_prompt(template, record, targets[-1]):
                return _incrementally(template, record, targets)
    if len(targets) > MAX_RENDERED_ANSWERS:
        raise BadRecord(
            f"it has over {MAX_RENDERED_ANSWERS:,} answers, and this chat template must render all "
            "the earlier turns again for each. Split the dialogue",
            "lower --data.max_length, which splits it into windows",
        )
    return (_render_prompt(template, record, target) for target in targets)


def _render_prompt(template: ChatTemplate, record: Record, target: _Target) -> str:
    before = record.messages[: target.message]
    return template.render(before, record.tools, thinking=target.thinking)


def _incrementally(template: ChatTemplate, record: Record, targets: list[_Target]) -> Iterator[str]:
    """Each prompt from the previous one. Stops early if a change is not at the prompt's end."""
    messages = record.messages
    system = list(takewhile(lambda message: message.role == "system", messages))
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    text = _render_prompt(template, record, targets[0])
    yield text
    if not bisect(questions, targets[0].message):  # the first answer follows no question
        return
    for earlier, later in pairwise(targets):
        # The excerpt has the system text, the latest question, and the latest calls since then
        # with their results.
        question = questions[bisect(questions, earlier.message) - 1]
        since = range(earlier.message - 1, question, -1)
        start = next((i for i in since if messages[i].role == "assistant"), question + 1)
        excerpt = [*system, messages[question], *messages[start : earlier.message]]
        before = template.render(excerpt, record.tools, thinking=earlier.thinking)
        excerpt += messages[earlier.message : later.message]
        after = template.render(excerpt, record.tools, thinking=later.thinking)
        same = len(commonprefix([before, after]))  # noqa: RUF071  (of texts, not of paths)
        if not text.endswith(before[same:]):
            return
        text = text.removesuffix(before[same:]) + after[same:]
        yield text
