"""One record's sequences, to train on or to be scored, within the limits of a job."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lit_sft.data import documents
from lit_sft.data.chat.format import ChatFormat, joined
from lit_sft.data.chat.truncation import Truncation, clip
from lit_sft.data.records import BadRecord, Record
from lit_sft.data.sample import Sample
from lit_sft.errors import UserError

Thinking = bool | Literal["auto"]
THINKING_CHOICES = ("auto", True, False)


@dataclass
class Encoded:
    sequences: list[Sample]  # generation starts from the prompt of the last
    truncated: bool = False
    reference: str = ""  # the text that a prediction is scored against
    answers: int = 0  # that are learned
    reasoned: int = 0  # of those, how many have reasoning
    remarks: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Encoder:
    format: ChatFormat
    max_length: int
    context: int  # the model's own limit
    vocabulary: int  # the tokens that the model has a row for
    thinking: Thinking = "auto"

    def key(self) -> tuple[object, ...]:
        """All that the sequences depend on."""
        limits = self.max_length, self.context, self.vocabulary
        return self.format.fingerprint(), *limits, self.thinking

    def each(self, encode: Callable[[Record], Encoded | None], record: Record) -> Iterable[Encoded]:
        """The rows of a record. `encode` is `to_train` or `to_score`; text needs neither."""
        if record.is_text:
            return self._pieces(record)
        encoded = encode(record)
        return [encoded] if encoded else []

    def _pieces(self, document: Record) -> Iterator[Encoded]:
        pieces = documents.sequences(
            document.answers[0].content, self.format.tokens, self.max_length
        )
        for index, piece in enumerate(pieces):
            encoded = Encoded([piece])
            if index == 1:
                encoded.remarks["documents are split, to fit data.max_length"] = 1
            yield encoded

    def to_train(self, record: Record) -> Encoded | None:
        """None if the record does not fit."""
        given = self._as_configured(record)
        whole = self._with_answer_clipped(given, self.max_length)
        fitted = Truncation(self.format.tokens, self._last_answer, self.max_length).fit(whole)
        if fitted is None:
            return None
        cut, last = fitted
        self.format.template.check(cut)
        is_single = len(cut.answers) == 1
        answers = iter([last]) if is_single else self.format.answers(cut, self.thinking is True)
        encoded = Encoded([], truncated=cut is not given)

        def fitting() -> Iterator[Sample]:
            # An earlier answer can be the longer, where the template forgets its reasoning.
            for message, answer in zip(cut.answers, answers, strict=True):
                if len(answer.ids) <= self.max_length:
                    encoded.answers += 1
                    encoded.reasoned += bool(message.reasoning)
                    yield answer

        encoded.sequences = joined(fitting())
        if lost := len(record.answers) - encoded.answers:
            encoded.truncated = True
            encoded.remarks["answers of truncated dialogues are not learned"] = lost
        if given is not record:
            encoded.remarks["records' reasoning is left out, as data.thinking is false"] = 1
        return encoded

    def to_score(self, record: Record, thinks: bool) -> Encoded:
        """Every record gets a prediction, so one that cannot be cut to fit is kept longer. The
        limit is on the prompt alone, so that nothing of the reference can show in it."""
        given = self._as_configured(record)
        room = self.context * 3 // 4  # the rest is for the answer
        fitted = self.prompt(given, min(self.max_length, room), thinks)
        fitted = fitted or self.prompt(given, room, thinks)
        if fitted is None:
            raise BadRecord(
                f"it is over {room} tokens without its article, too long for this model. Shorten "
                "its instruction, system text, tools or calls"
            )
        cut, prompt = fitted
        encoded = Encoded([prompt], truncated=cut is not given)
        if record.messages[-1].learned:
            whole = self._with_answer_clipped(cut, self.context)
            answers = joined(self.format.answers(whole, self.thinking is True))
            encoded.reference = self._reference(record, answers[-1])
            encoded.sequences = [s for s in map(self._within_context, answers) if s]
            # The prompt to generate from may switch thinking otherwise than the reference's.
            if answers[-1].ids[: answers[-1].prompt_length] != prompt.ids:
                encoded.sequences.append(prompt)
        return encoded

    def prompt(self, record: Record, limit: int, thinks: bool) -> tuple[Record, Sample] | None:
        """The record as it is cut, and the prompt for its last answer."""
        encode = partial(self.format.prompt, thinking=thinks)
        fitted = Truncation(self.format.tokens, encode, limit).fit(record)
        if fitted:
            self.format.template.check(fitted[0])
        return fitted

    def check_ids(self, sequences: Iterable[ArrayLike], where: str) -> None:
        """Tokens can be added to a tokenizer without giving the model rows for them."""
        largest = max(int(np.max(ids, initial=0)) for ids in sequences)
        if largest >= self.vocabulary:
            token = self.format.tokenizer.convert_ids_to_tokens(largest)
            raise UserError(
                f"{where} has the token {token!r} (id {largest}), but the model's vocabulary has "
                f"only {self.vocabulary} tokens. Leave that text out, or use the tokenizer that "
                "the model was saved with."
            )

    def _as_configured(self, record: Record) -> Record:
        if self.thinking is not False or not any(m.reasoning for m in record.messages):
            return record
        if not all(answer.content.strip() or answer.calls for answer in record.answers):
            raise BadRecord(
                "an answer has only reasoning, and data.thinking is false. Add the answer's text"
            )
        return replace(record, messages=tuple(m.without_reasoning() for m in record.messages))

    def _with_answer_clipped(self, record: Record, limit: int) -> Record:
        *earlier, answer = record.messages
        clipped = clip(self.format.tokens, answer, limit)
        return record if clipped is answer else replace(record, messages=(*earlier, clipped))

    def _last_answer(self, record: Record) -> Sample:
        *earlier, answer = record.messages
        context = [replace(m, learned=False) if m.learned else m for m in earlier]
        only_last = replace(record, messages=(*context, answer))
        return next(self.format.answers(only_last, self.thinking is True))

    def _within_context(self, sample: Sample) -> Sample | None:
        if sample.prompt_length >= self.context:
            return None
        return replace(sample, ids=sample.ids[: self.context], labels=sample.labels[: self.context])

    def _reference(self, record: Record, sample: Sample) -> str:
        """A tool call is compared as the model would write it."""
        answer, start = record.messages[-1], sample.prompt_length
        if not answer.calls:
            return answer.content
        return self.format.read(sample.ids[start:-1], sample.ids[:start]).text
