"""Cutting a record until the sequence of its last answer fits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from lit_sft.data.chat.tokens import Tokens
from lit_sft.data.records import Message, Record
from lit_sft.data.sample import Sample

_FIRST_TRY = 64  # exchanges; a longer dialogue is measured from its end, in growing parts
_CHARACTERS_PER_TOKEN = 4  # a first guess

_Articles = dict[int, list[int]]  # the ids of each, by the place of its message


@dataclass
class Truncation:
    """Only articles are cut: the last question past its instruction, and the tools' results since.
    The oldest exchanges go if they would leave those under a quarter of the limit."""

    tokens: Tokens
    encode: Callable[[Record], Sample]  # the sequence that must fit
    limit: int

    def fit(self, record: Record) -> tuple[Record, Sample] | None:
        """None if the record cannot fit. A record that needs no cut comes back itself."""
        record = self._without_the_surplus(record)
        while True:
            sample = self.encode(record)
            excess = len(sample.ids) - self.limit
            if excess <= 0:
                return record, sample
            starts = _exchange_starts(record)
            articles = self._articles(record)
            if len(starts) > 1 and not self._leaves_enough(articles, excess):
                record = self._with_most_exchanges(record, starts)
            elif shorter := self._with_shorter_articles(record, articles, excess):
                record = shorter
            else:
                return None

    def _without_the_surplus(self, record: Record) -> Record:
        """Leaves out what is far past the limit, so that it need not be tokenised."""
        *earlier, last = record.messages
        clipped = (*(clip(self.tokens, message, self.limit) for message in earlier), last)
        if clipped != record.messages:
            record = replace(record, messages=clipped)
        starts, count = _exchange_starts(record), _FIRST_TRY
        while count < len(starts):
            shorter = _from_exchange(record, starts, len(starts) - count)
            if not self._will_do(shorter):
                return shorter
            count *= 2
        return record

    def _leaves_enough(self, articles: _Articles, excess: int) -> bool:
        length = sum(map(len, articles.values()))
        return length - excess >= max(1, self.limit // 4)

    def _will_do(self, record: Record) -> bool:
        excess = len(self.encode(record).ids) - self.limit
        return excess <= 0 or self._leaves_enough(self._articles(record), excess)

    def _with_most_exchanges(self, record: Record, starts: list[int]) -> Record:
        def will_do(first: int) -> bool:
            return self._will_do(_from_exchange(record, starts, first))

        last = len(starts) - 1
        return _from_exchange(record, starts, bisect_left(range(last), True, lo=1, key=will_do))

    def _articles(self, record: Record) -> _Articles:
        start = _exchange_starts(record)[-1]
        return {
            place: self.tokens.ids(self.tokens.guard(message.content[message.instruction_length :]))
            for place, message in enumerate(record.messages[start:], start)
            if message.role in ("user", "tool")
        }

    def _with_shorter_articles(
        self, record: Record, articles: _Articles, excess: int
    ) -> Record | None:
        """The longest are cut, all to one length."""
        lengths = list(map(len, articles.values()))

        def saves_too_little(most: int) -> bool:
            return sum(max(0, length - most) for length in lengths) < excess

        most = bisect_left(range(max(lengths) + 1), True, key=saves_too_little) - 1
        if most < 1:
            return None
        messages = list(record.messages)
        for place, ids in articles.items():
            if len(ids) > most:
                message = messages[place]
                kept = self.tokens.unguard(self.tokens.decode(ids[:most])).rstrip("\ufffd")
                end = min(message.instruction_length + len(kept), len(message.content) - 1)
                if end <= message.instruction_length:
                    return None
                messages[place] = replace(message, content=message.content[:end])
        return replace(record, messages=tuple(messages))


def clip(tokens: Tokens, message: Message, limit: int) -> Message:
    """The message with no more of a huge text than it takes to be well over `limit` tokens."""
    enough = 2 * limit

    def start_of(text: str, keep: int = 0) -> str:
        size = keep + _CHARACTERS_PER_TOKEN * enough
        while size < len(text):
            if len(tokens.ids(tokens.guard(text[keep:size]))) > enough:
                return text[:size]
            size *= 2
        return text

    content = start_of(message.content, message.instruction_length)
    reasoning = start_of(message.reasoning)
    if len(content) + len(reasoning) == len(message.content) + len(message.reasoning):
        return message
    return replace(message, content=content, reasoning=reasoning)


def _exchange_starts(record: Record) -> list[int]:
    """An exchange runs from a question, or a greeting, up to the question after its answers."""
    starts: list[int] = []
    was_answered = True
    for index, message in enumerate(record.messages):
        is_first = not starts and message.role != "system"
        if is_first or (message.role == "user" and was_answered):
            starts.append(index)
            was_answered = False
        was_answered = was_answered or message.role == "assistant"
    return starts


def _from_exchange(record: Record, starts: list[int], first: int) -> Record:
    """System text stays, wherever it is."""
    start = starts[first]
    system = [message for message in record.messages[:start] if message.role == "system"]
    return replace(record, messages=(*system, *record.messages[start:]))
