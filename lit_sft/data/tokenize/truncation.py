"""Cutting a record until the sequence of its last answer fits.

An *exchange* runs from a question, or a greeting, up to the question after its answers. A *round*
is a part of an exchange: one message with tool calls, and their results. A record's *inputs* are
its last question past the instruction, and the tool results since.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from lit_sft.data.chat.tokens import Tokens
from lit_sft.data.records.record import Message, Record
from lit_sft.data.sample import Sample

_FIRST_TRY = 64  # exchanges; a longer dialogue is measured from its end, in growing parts
_CHARACTERS_PER_TOKEN = 4  # a first guess
_GAP = " ... "  # stands where the middle of a text was


@dataclass(frozen=True)
class _Text:
    """A stretch of one message's content that may be shortened."""

    message: int
    start: int
    stop: int
    ids: list[int]
    keeps_end: bool  # whether the middle goes, and not the end


@dataclass
class Truncation:
    """What matters least goes first: the oldest exchanges, then part of the inputs.

    Where that would leave the inputs under a quarter of the limit, the oldest rounds go too, and
    a long instruction loses its middle. The system text, tools and answers are never cut.

    With `cuts_ends_only`, which is how runs with `data.rules_version: 1` were trained, every text
    loses its end, and neither rounds nor instructions are cut.
    """

    tokens: Tokens
    encode: Callable[[Record], Sample]  # the sequence that must fit
    limit: int
    cuts_ends_only: bool = False

    def fit(self, record: Record) -> tuple[Record, Sample] | None:
        """None if the record cannot fit. A record that needs no cut comes back itself."""
        record = self._without_the_surplus(record)
        while True:
            sample = self.encode(record)
            excess = len(sample.ids) - self.limit
            if excess <= 0:
                return record, sample
            inputs = self._inputs(record)
            is_enough = self._leaves_enough(inputs, excess)
            if shorter := self._with_fewer_turns(record, is_enough):
                record = shorter
                continue
            texts = inputs if is_enough else inputs + self._instructions(record)
            if not (shorter := self._with_shorter_texts(record, texts, excess)):
                return None
            record = shorter

    def _without_the_surplus(self, record: Record) -> Record:
        """Leaves out what is far past the limit, so that it need not be tokenised."""
        starts = _exchange_starts(record)
        if len(starts) > self.limit:  # each exchange takes a token at least
            record = _from_exchange(record, starts[-self.limit])
        *earlier, last = record.messages
        clipped = [clip(self.tokens, m, self.limit, self._keeps_end(m)) for m in earlier]
        if clipped != earlier:
            record = replace(record, messages=(*clipped, last))
        starts, count = _exchange_starts(record), _FIRST_TRY
        while count < len(starts):
            shorter = _from_exchange(record, starts[-count])
            if not self._will_do(shorter):
                return shorter
            count *= 2
        return record

    def _keeps_end(self, message: Message) -> bool:
        """A separate input leads with what matters. Any other question may come after its text."""
        is_separate = message.has_input and message.instruction_length
        return message.role == "user" and not (is_separate or self.cuts_ends_only)

    def _leaves_enough(self, inputs: list[_Text], excess: int) -> bool:
        length = sum(len(text.ids) for text in inputs)
        return length - excess >= max(1, self.limit // 4)

    def _fits(self, record: Record) -> bool:
        return len(self.encode(record).ids) <= self.limit

    def _will_do(self, record: Record) -> bool:
        """Whether it fits, or would with inputs that are shorter but still of use."""
        excess = len(self.encode(record).ids) - self.limit
        return excess <= 0 or self._leaves_enough(self._inputs(record), excess)

    def _with_fewer_turns(self, record: Record, inputs_can_be_cut: bool) -> Record | None:
        """With as many of the latest exchanges, or rounds, as suit. None if none should go."""
        starts, from_start = _exchange_starts(record), _from_exchange
        if len(starts) == 1 and not (inputs_can_be_cut or self.cuts_ends_only):
            starts, from_start = _round_starts(record), _from_round
        if len(starts) <= 1:
            return None
        if not self.cuts_ends_only and self._fits(from_start(record, starts[-1])):
            suits = self._fits
        elif inputs_can_be_cut:
            return None
        else:
            suits = self._will_do
        first = bisect_left(
            starts, True, 1, len(starts) - 1, key=lambda start: suits(from_start(record, start))
        )
        return from_start(record, starts[first])

    def _inputs(self, record: Record) -> list[_Text]:
        start = _exchange_starts(record)[-1]
        return [
            self._text(record, place, m.instruction_length, len(m.content), self._keeps_end(m))
            for place, m in enumerate(record.messages[start:], start)
            if m.role in ("user", "tool")
        ]

    def _instructions(self, record: Record) -> list[_Text]:
        """Each without the line break that parts it from its input."""
        return [
            self._text(record, place, 0, message.instruction_length - 1, keeps_end=True)
            for place, message in enumerate(record.messages)
            if message.instruction_length and not self.cuts_ends_only
        ]

    def _text(self, record: Record, place: int, start: int, stop: int, keeps_end: bool) -> _Text:
        text = record.messages[place].content[start:stop]
        return _Text(place, start, stop, self.tokens.ids(self.tokens.guard(text)), keeps_end)

    def _with_shorter_texts(self, record: Record, texts: list[_Text], excess: int) -> Record | None:
        """The longest are cut, all to one length."""
        lengths = [len(text.ids) for text in texts]

        def saves_too_little(most: int) -> bool:
            return sum(max(0, length - most) for length in lengths) < excess

        most = bisect_left(range(max(lengths) + 1), True, key=saves_too_little) - 1
        if most < 1:
            return None
        messages = list(record.messages)
        for text in texts:  # an input comes before its instruction here, so the offsets hold
            if len(text.ids) <= most:
                continue
            message = messages[text.message]
            before, after = message.content[: text.start], message.content[text.stop :]
            kept = self._shortened(message.content[text.start : text.stop], text, most)
            if not kept:
                return None
            message = replace(message, content=before + kept + after)
            if after:  # it was the instruction
                message = replace(message, instruction_length=len(kept) + 1)
            messages[text.message] = message
        return replace(record, messages=tuple(messages))

    def _shortened(self, content: str, text: _Text, most: int) -> str:
        """About `most` tokens of the content, and always fewer characters than it has."""

        def characters(ids: list[int]) -> int:
            """Not counting one whose bytes the cut has parted."""
            decoded = self.tokens.unguard(self.tokens.decode(ids))
            return len(decoded.strip("\ufffd") if text.keeps_end else decoded.rstrip("\ufffd"))

        if not text.keeps_end:
            return content[: min(characters(text.ids[:most]), len(content) - 1)]
        half = (most - len(self.tokens.ids(_GAP))) // 2
        if half < 1:
            return ""
        longest = (len(content) - len(_GAP) - 1) // 2
        head, tail = (min(characters(ids), longest) for ids in (text.ids[:half], text.ids[-half:]))
        return content[:head] + _GAP + content[-tail:] if min(head, tail) > 0 else ""


def clip(tokens: Tokens, message: Message, limit: int, keeps_end: bool = False) -> Message:
    """The message with no more of a huge text than it takes to be well over `limit` tokens."""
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
    """Of a record with one exchange. An answer stays with the results that it follows from."""
    roles = [message.role for message in record.messages]
    starts = [index for index, role in enumerate(roles) if role == "assistant"]
    return starts[:-1] if roles[-2] == "tool" else starts


def _from_exchange(record: Record, start: int) -> Record:
    """System text stays, wherever it is."""
    system = [message for message in record.messages[:start] if message.role == "system"]
    return replace(record, messages=(*system, *record.messages[start:]))


def _from_round(record: Record, start: int) -> Record:
    """The question stays too."""
    before = [message for message in record.messages[:start] if message.role in ("system", "user")]
    return replace(record, messages=(*before, *record.messages[start:]))
