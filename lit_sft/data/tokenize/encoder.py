"""Encoding one record as token sequences, for training or for scoring, within a length limit."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lit_sft.data.chat.format import ChatFormat, merge_sequences
from lit_sft.data.records.record import BadRecord, Message, Record, learning_only
from lit_sft.data.sample import Sample
from lit_sft.data.tokenize.documents import document_sequences
from lit_sft.data.tokenize.truncation import Truncation, clip
from lit_sft.errors import UserError

Thinking = bool | Literal["auto"]
THINKING_CHOICES = ("auto", True, False)
# The share of a window's answers that only repeat the previous window, as context
_OVERLAP = 0.25
_REASONING_LEFT_OUT = "records' reasoning is left out, as data.thinking is false"


@dataclass
class Encoded:
    sequences: list[Sample]  # generation starts from the prompt of the last
    truncated: bool = False
    is_split: bool = False  # whether a dialogue became several windows
    reference: str = ""  # the text that a prediction is scored against
    answers: int = 0  # how many answers are learned
    reasoned: int = 0  # how many of those answers have reasoning
    remarks: Counter[str] = field(default_factory=Counter)


Encode = Callable[[Record], Encoded | None]


@dataclass
class _Window:
    sequences: list[Sample]
    learned: set[int]  # the indices of the learned answers among the record's messages
    is_cut: bool  # whether a message's text is shortened


@dataclass(frozen=True)
class Encoder:
    format: ChatFormat
    max_length: int
    context: int  # the model's context length
    vocabulary: int  # the number of rows in the model's embedding
    thinking: Thinking = "auto"
    max_prompt_length: int | None = None  # of a prompt to generate from; by default `max_length`
    piece_length: int | None = None  # of each piece of a long document; by default `max_length`
    prerendered: bool = False  # whether raw text is already in the chat format
    uses_rules_v1: bool = False  # whether `data.rules_version` is 1

    def key(self) -> tuple[object, ...]:
        """Everything that the sequences depend on, for the cache's key."""
        _, *settings = vars(self).values()
        return self.format.fingerprint(), *settings

    def encode_with(self, encode: Encode, record: Record) -> Iterable[Encoded]:
        """The cache rows of a record, by `encode`, which is one of the `to_*` methods. Raw text is
        encoded alike for every purpose, and gets a row for each piece."""
        if record.is_text:
            text, length = record.answers[0].content, self.piece_length or self.max_length
            pieces = document_sequences(text, self.format, length, self.prerendered)
            return (Encoded([piece]) for piece in pieces)
        encoded = encode(record)
        return [encoded] if encoded else []

    def to_train(self, record: Record) -> Encoded | None:
        """The sequences that learn each answer once. A dialogue beyond the limit becomes several
        *windows*: runs of its messages that fit, each of which learns some of the answers.

        Under `uses_rules_v1` only the last window is learned, and None means that no window fits.
        """
        given = self._apply_thinking(record)
        encoded = Encoded([])
        pending = [index for index, message in enumerate(given.messages) if message.learned]
        windows: list[list[Sample]] = []
        while pending and not (windows and self.uses_rules_v1):
            window = self._last_window(given, pending)
            if window is None and self.uses_rules_v1:
                return None
            if window is None:
                raise BadRecord(self._why_too_long(given, pending[-1]))
            windows.append(window.sequences)
            encoded.truncated |= window.is_cut
            encoded.answers += len(window.learned)
            encoded.reasoned += sum(bool(given.messages[i].reasoning) for i in window.learned)
            pending = [index for index in pending if index not in window.learned]
        encoded.sequences = [sequence for window in reversed(windows) for sequence in window]
        encoded.is_split = len(windows) > 1
        if pending:
            encoded.truncated = True
            encoded.remarks["answers of truncated dialogues are not learned"] = len(pending)
        if given is not record:
            encoded.remarks[_REASONING_LEFT_OUT] = 1
        return encoded

    def _last_window(self, record: Record, pending: list[int]) -> _Window | None:
        """The window that ends with the last `pending` answer, and learns only pending answers."""
        prefix = _up_to_answers(record, pending)
        clipped = self._with_answer_clipped(prefix, self.max_length)
        fitted = self._truncation(self._last_answer, self.max_length).fit(clipped)
        if fitted is None:
            return None
        cut, last = fitted
        self.format.template.check(cut)
        indices = pending[-len(cut.answers) :]  # turns are only ever dropped from the front
        answers = [last] if len(indices) == 1 else self._answers(cut)
        # The window's first answers have lost the turns that led to them. Here they only serve as
        # context, and they are learned at the end of an earlier window.
        is_partial = len(cut.messages) < len(prefix.messages) and not self.uses_rules_v1
        context = min(math.ceil(len(indices) * _OVERLAP), len(indices) - 1) if is_partial else 0
        intact = set(map(id, prefix.messages))
        window = _Window([], set(), is_cut=not intact.issuperset(map(id, cut.messages)))

        def learned() -> Iterator[Sample]:
            for index, answer in islice(zip(indices, answers, strict=True), context, None):
                # An earlier answer's sequence can be longer than the last one's, if the template
                # drops the reasoning of past turns.
                if len(answer.ids) <= self.max_length:
                    window.learned.add(index)
                    yield answer

        window.sequences = merge_sequences(learned())
        return window

    def to_compare(self, record: Record) -> Encoded:
        """For preference data: a sequence for each answer, best first. All have the same prompt,
        which is cut until the longest answer fits."""
        given = self._apply_thinking(record)
        clipped = self._with_answer_clipped(given, self.max_length)

        def longest(cut: Record) -> Sample:
            return max(self._sides(cut), key=lambda sample: len(sample.ids))

        fitted = self._truncation(longest, self.max_length).fit(clipped)
        if fitted is None:
            raise BadRecord(self._why_too_long(given.sides()[0], -1))
        cut, sides = fitted[0], given.sides()
        encoded = Encoded(self._distinct_sides(cut), truncated=cut is not given, answers=len(sides))
        encoded.reasoned = sum(bool(side.messages[-1].reasoning) for side in sides)
        if given is not record:
            encoded.remarks[_REASONING_LEFT_OUT] = 1
        return encoded

    def _sides(self, record: Record) -> list[Sample]:
        """If one answer has reasoning, thinking is on for all, or their prompts would differ."""
        sides = record.sides()
        thinks = self.thinking is True or any(side.messages[-1].reasoning for side in sides)
        return [next(self.format.answers(side, always_thinks=thinks)) for side in sides]

    def _distinct_sides(self, record: Record) -> list[Sample]:
        for side in record.sides():
            self.format.template.check(side)
        sequences = self._sides(record)
        if len({tuple(sequence.ids) for sequence in sequences}) < len(sequences):
            raise BadRecord("two of its answers are the same, so neither is better. Correct one")
        return sequences

    def _why_too_long(self, record: Record, answer: int) -> str:
        which = "its answer" if len(record.answers) == 1 else f"the answer in message {answer + 1}"
        if self.max_length < self.context:
            limit = f"data.max_length = {self.max_length:,} tokens"
            fix = "Pass --data.max_length auto, or a larger number"
        else:
            limit = f"the model's context of {self.context:,} tokens"
            fix = "Shorten the answer, the system text or the tools"
        return f"{which} does not fit in {limit}, even with the question cut. {fix}"

    def to_score(self, record: Record, thinks: bool, compares: bool = False) -> Encoded:
        """The prompt to generate from, and the sequences that give the reference's loss.

        Every record must get a prediction, so a prompt that cannot be cut to fit stays longer. The
        limit applies to the prompt alone, so that the reference cannot influence the prompt.

        With `compares`, there is a sequence for each answer, and then one for the prompt alone.
        """
        given = self._apply_thinking(record)
        room = self.context * 3 // 4  # the rest is for the answer
        fitted = self.prompt(given, min(self.max_prompt_length or self.max_length, room), thinks)
        fitted = fitted or self.prompt(given, room, thinks)
        if fitted is None:
            raise BadRecord(
                f"it is over {room} tokens even with its question cut, too long for this model. "
                "Shorten its system text, tools or calls"
            )
        cut, prompt = fitted
        encoded = Encoded([prompt], truncated=cut is not given)
        if compares:
            sides = self._distinct_sides(self._with_answer_clipped(cut, self.context))
            encoded.reference = self._reference(record, sides[0]) if record.answers else ""
            encoded.sequences = [*filter(None, map(self._within_context, sides)), prompt]
        elif record.messages[-1].learned:
            with_answer = self._with_answer_clipped(cut, self.context)
            answers = merge_sequences(self._answers(with_answer))
            encoded.reference = self._reference(record, answers[-1])
            encoded.sequences = [s for s in map(self._within_context, answers) if s]
            # The prompt to generate from may differ from the reference's in its thinking switch.
            if answers[-1].prompt != prompt.ids:
                encoded.sequences.append(prompt)
        return encoded

    def prompt(self, record: Record, limit: int, thinks: bool) -> tuple[Record, Sample] | None:
        """The truncated record and the prompt for its last answer, or None if it cannot fit."""
        encode = partial(self.format.prompt, thinking=thinks)
        fitted = self._truncation(encode, limit).fit(record)
        if fitted:
            self.format.template.check(fitted[0])
        return fitted

    def check_ids(self, sequences: Iterable[ArrayLike], where: str) -> None:
        """Refuse tokens that were added to the tokenizer without a row in the model's embedding."""
        largest = max(int(np.max(ids, initial=0)) for ids in sequences)
        if largest >= self.vocabulary:
            token = self.format.tokenizer.convert_ids_to_tokens(largest)
            raise UserError(
                f"{where} has the token {token!r} (id {largest}), but the model's vocabulary has "
                f"only {self.vocabulary} tokens. Leave that text out, or use the tokenizer that "
                "the model was saved with."
            )

    def _truncation(self, encode: Callable[[Record], Sample], limit: int) -> Truncation:
        return Truncation(self.format.tokens, encode, limit, cuts_ends_only=self.uses_rules_v1)

    def _apply_thinking(self, record: Record) -> Record:
        messages = (*record.messages, *record.rejected)
        if self.thinking is not False or not any(m.reasoning for m in messages):
            return record
        if not all(m.content.strip() or m.calls for m in messages if m.learned):
            raise BadRecord(
                "an answer has only reasoning, and data.thinking is false. Add the answer's text"
            )
        return record.map_messages(Message.without_reasoning)

    def _with_answer_clipped(self, record: Record, limit: int) -> Record:
        answers = (record.messages[-1], *record.rejected)
        last, *rejected = clipped = tuple(clip(self.format.tokens, m, limit) for m in answers)
        if clipped == answers:
            return record
        return replace(record, messages=(*record.messages[:-1], last), rejected=tuple(rejected))

    def _last_answer(self, record: Record) -> Sample:
        only_last = _up_to_answers(record, [len(record.messages) - 1])
        return next(self._answers(only_last))

    def _answers(self, record: Record) -> Iterator[Sample]:
        return self.format.answers(record, always_thinks=self.thinking is True)

    def _within_context(self, sample: Sample) -> Sample | None:
        if sample.prompt_length >= self.context:
            return None
        return replace(sample, ids=sample.ids[: self.context], labels=sample.labels[: self.context])

    def _reference(self, record: Record, sample: Sample) -> str:
        """The text to score a prediction against. Tool calls are as the model would write them."""
        answer = record.messages[-1]
        if not answer.calls:
            return answer.content
        return self.format.read(sample.ids[sample.prompt_length : -1], sample.prompt).text


def _up_to_answers(record: Record, answers: list[int]) -> Record:
    """The record up to the last of these answers, with only these answers marked as learned."""
    return replace(record, messages=learning_only(record.messages[: answers[-1] + 1], set(answers)))
