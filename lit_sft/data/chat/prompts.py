"""The prompts of a dialogue's answers, without rendering a long one over and over."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise, takewhile
from os.path import commonprefix
from typing import NamedTuple

from lit_sft.data.chat.template import ChatTemplate
from lit_sft.data.records import Message, Record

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
