"""The prompts of a dialogue's answers, in a time that grows linearly with its turns."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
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

    Most templates change only the end of the prompt from one answer to the next, and the last few
    messages show how. A mistake in that carries on to the last prompt, where it is found.
    """
    if len(places) > _FEW:
        (last,) = deque(_each_from_the_last(template, record, places), maxlen=1)
        if last == _whole(template, record, places[-1]):
            return _each_from_the_last(template, record, places)
    return (_whole(template, record, place) for place in places)


def _whole(template: ChatTemplate, record: Record, place: Place) -> str:
    return template.render(record.messages[: place.message], record.tools, thinking=place.thinking)


def _each_from_the_last(
    template: ChatTemplate, record: Record, places: Sequence[Place]
) -> Iterator[str]:
    messages = record.messages
    system = list(takewhile(lambda message: message.role == "system", messages))
    text = _whole(template, record, places[0])
    yield text
    question = 0  # the last one before the earlier of the two answers
    looked_at = 0
    for earlier, later in pairwise(places):
        for index in range(looked_at, earlier.message):
            if messages[index].role == "user":
                question = index
        looked_at = earlier.message
        recent = [*system, messages[question], *_last_step(messages, question, earlier.message)]
        added = messages[earlier.message : later.message]
        before = template.render(recent, record.tools, thinking=earlier.thinking)
        after = template.render([*recent, *added], record.tools, thinking=later.thinking)
        same = len(commonprefix([before, after]))  # noqa: RUF071  (of texts, not of paths)
        if text.endswith(before[same:]):
            text = text.removesuffix(before[same:]) + after[same:]
        else:
            text = _whole(template, record, later)
        yield text


def _last_step(messages: Sequence[Message], question: int, end: int) -> Sequence[Message]:
    """Of the calls and results since the question, the latest."""
    answers = (i for i in range(end - 1, question, -1) if messages[i].role == "assistant")
    return messages[next(answers, question + 1) : end]
