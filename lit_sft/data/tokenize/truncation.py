"""Truncating a record until the sequence of its last answer fits.

An *exchange* runs from a question, or a greeting, up to the next question after an answer. A
*round* is a part of an exchange: one message with tool calls, and their results. A record's
*inputs* are its last question without the instruction, and the tool results that follow it.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from lit_sft.data.chat.tokens import Tokens
from lit_sft.data.records.record import Message, Record
from lit_sft.data.sample import Sample

_FIRST_EXCHANGES = 64  # a longer dialogue is measured from its end, in parts that double in size
_CHARACTERS_PER_TOKEN = 4  # a first guess
_GAP = " ... "  # replaces the middle of a text


@dataclass(frozen=True)
class _Text:
    """A range of one message's content that may be shortened."""

    message: int
    start: int
    stop: int
    ids: list[int]
    keeps_end: bool  # whether to cut out the middle, rather than the end


@dataclass
class Truncation:
    """Cuts what matters least first: the oldest exchanges, then part of the inputs.

    If that would leave the inputs under a quarter of the limit, the oldest rounds are dropped too,
    and a long instruction loses its middle. The system text, tools and answers are never cut.

    `cuts_ends_only` is the behaviour of `data.rules_version: 1`: every text loses its end, and
    neither rounds nor instructions are cut.
    """

    tokens: Tokens
    encode: Callable[[Record], Sample]  # makes the sequence that must fit
    limit: int
    cuts_ends_only: bool = False

    def fit(self, record: Record) -> tuple[Record, Sample] | None:
        """The truncated record and its sequence, or None if it cannot fit. A record that needs no
        cut is returned as the same object."""
        record = self._rough_cut(record)
        while True:
            sample = self.encode(record)
            excess = len(sample.ids) - self.limit
            if excess <= 0:
                return record, sample
            inputs = self._inputs(record)
            can_cut_inputs = self._inputs_can_absorb(inputs, excess)
            if shorter := self._with_fewer_turns(record, can_cut_inputs):
                record = shorter
                continue
            texts = inputs if can_cut_inputs else inputs + self._instructions(record)
            if not (shorter := self._with_shorter_texts(record, texts, excess)):
                return None
            record = shorter

    def _rough_cut(self, record: Record) -> Record:
        """Drop what is far beyond the limit, so that it need not be tokenised."""
        starts = _exchange_starts(record)
        if len(starts) > self.limit:  # each exchange takes at least one token
            record = _from_exchange(record, starts[-self.limit])
        *earlier, last = record.messages
        clipped = [clip(self.tokens, m, self.limit, self._keeps_end(m)) for m in earlier]
        if clipped != earlier:
            record = replace(record, messages=(*clipped, last))
        starts, count = _exchange_starts(record), _FIRST_EXCHANGES
        while count < len(starts):
            shorter = _from_exchange(record, starts[-count])
            if not self._fits_with_inputs_cut(shorter):
                return shorter
            count *= 2
        return record

    def _keeps_end(self, message: Message) -> bool:
        """Whether to cut out a message's middle, rather than its end. A separate input matters most
        at its start, but any other question may ask what it wants at its end."""
        is_separate = message.has_input and message.instruction_length
        return message.role == "user" and not (is_separate or self.cuts_ends_only)

    def _inputs_can_absorb(self, inputs: list[_Text], excess: int) -> bool:
        length = sum(len(text.ids) for text in inputs)
        return length - excess >= max(1, self.limit // 4)

    def _fits(self, record: Record) -> bool:
        return len(self.encode(record).ids) <= self.limit

    def _fits_with_inputs_cut(self, record: Record) -> bool:
        """Whether the record fits, or would fit with inputs that are shorter but still useful."""
        excess = len(self.encode(record).ids) - self.limit
        return excess <= 0 or self._inputs_can_absorb(self._inputs(record), excess)

    def _with_fewer_turns(self, record: Record, can_cut_inputs: bool) -> Record | None:
        """Keep as many of the latest exchanges, or rounds, as fit. None if none should be cut."""
        starts, from_start = _exchange_starts(record), _from_exchange
        if len(starts) == 1 and not (can_cut_inputs or self.cuts_ends_only):
            starts, from_start = _round_starts(record), _from_round
        if len(starts) <= 1:
            return None
        if not self.cuts_ends_only and self._fits(from_start(record, starts[-1])):
            is_short_enough = self._fits
        elif can_cut_inputs:
            return None
        else:
            is_short_enough = self._fits_with_inputs_cut

        def is_late_enough(start: int) -> bool:
            return is_short_enough(from_start(record, start))

        first = bisect_left(starts, True, 1, len(starts) - 1, key=is_late_enough)
        return from_start(record, starts[first])

    def _inputs(self, record: Record) -> list[_Text]:
        start = _exchange_starts(record)[-1]
        return [
            self._text(record, index, m.instruction_length, len(m.content), self._keeps_end(m))
            for index, m in enumerate(record.messages[start:], start)
            if m.role in ("user", "tool")
        ]

    def _instructions(self, record: Record) -> list[_Text]:
        """The instructions, each without the line break that separates it from its input."""
        return [
            self._text(record, index, 0, message.instruction_length - 1, keeps_end=True)
            for index, message in enumerate(record.messages)
            if message.instruction_length and not self.cuts_ends_only
        ]

    def _text(self, record: Record, index: int, start: int, stop: int, keeps_end: bool) -> _Text:
        text = record.messages[index].content[start:stop]
        return _Text(index, start, stop, self.tokens.ids(self.tokens.guard(text)), keeps_end)

    def _with_shorter_texts(self, record: Record, texts: list[_Text], excess: int) -> Record | None:
        """Cut the longest texts to one length that saves `excess` tokens. None if none does."""
        lengths = [len(text.ids) for text in texts]

        def saves_too_little(max_tokens: int) -> bool:
            return sum(max(0, length - max_tokens) for length in lengths) < excess

        max_tokens = bisect_left(range(max(lengths) + 1), True, key=saves_too_little) - 1
        if max_tokens < 1:
            return None
        messages = list(record.messages)
        # inputs are listed before instructions, so a cut shifts no later offsets
        for text in texts:
            if len(text.ids) <= max_tokens:
                continue
            message = messages[text.message]
            before, after = message.content[: text.start], message.content[text.stop :]
            kept = self._shortened(message.content[text.start : text.stop], text, max_tokens)
            if not kept:
                return None
            message = replace(message, content=before + kept + after)
            if after:  # the text was the instruction
                message = replace(message, instruction_length=len(kept) + 1)
            messages[text.message] = message
        return replace(record, messages=tuple(messages))

    def _shortened(self, content: str, text: _Text, max_tokens: int) -> str:
        """About `max_tokens` tokens of the content, and always fewer characters than it had."""

        def characters(ids: list[int]) -> int:
            """The length of the ids' text, without a character whose bytes the cut has split."""
            decoded = self.tokens.unguard(self.tokens.decode(ids))
            return len(decoded.strip("\ufffd") if text.keeps_end else decoded.rstrip("\ufffd"))

        if not text.keeps_end:
            return content[: min(characters(text.ids[:max_tokens]), len(content) - 1)]
        half = (max_tokens - len(self.tokens.ids(_GAP))) // 2
        if half < 1:
            return ""
        longest = (len(content) - len(_GAP) - 1) // 2
        head, tail = (min(characters(ids), longest) for ids in (text.ids[:half], text.ids[-half:]))
        return content[:head] + _GAP + content[-tail:] if min(head, tail) > 0 else ""


def clip(tokens: Tokens, message: Message, limit: int, keeps_end: bool = False) -> Message:
    """Cheaply shorten a huge message to one that is still well over `limit` tokens."""
    enough = 2 * limit

    def clipped(text: str, keep: int = 0) -> str:
        size = keep + _CHARACTERS_PER_TOKEN * enough
        while size * (1 + keeps_end) < len(text):
            part = text[keep:size] + (text[-size:] if keeps_end else "")
            if len(tokens.ids(tokens.guard(part))) > enough * (1 + keeps_end):
                return text[:keep] + part
            size *= 2
        return text

    content = clipped(message.content, message.instruction_length)
    reasoning = clipped(message.reasoning)
    if len(content) + len(reasoning) == len(message.content) + len(message.reasoning):
        return message
    return replace(message, content=content, reasoning=reasoning)


def _exchange_starts(record: Record) -> list[int]:
    starts: list[int] = []
    was_answered = True
    for index, message in enumerate(record.messages):
        is_first = not starts and message.role != "system"
        if is_first or (message.role == "user" and was_answered):
            starts.append(index)
            was_answered = False
        was_answered = was_answered or message.role == "assistant"
    return starts


def _round_starts(record: Record) -> list[int]:
    """For a record of one exchange. The last answer stays with the results that it is based on."""
    roles = [message.role for message in record.messages]
    starts = [index for index, role in enumerate(roles) if role == "assistant"]
    return starts[:-1] if roles[-2] == "tool" else starts


def _from_exchange(record: Record, start: int) -> Record:
    """The record from message `start` on, with all earlier system messages."""
    system = [message for message in record.messages[:start] if message.role == "system"]
    return replace(record, messages=(*system, *record.messages[start:]))


def _from_round(record: Record, start: int) -> Record:
    """The record from message `start` on, with the system messages and the question."""
    before = [message for message in record.messages[:start] if message.role in ("system", "user")]
    return replace(record, messages=(*before, *record.messages[start:]))
