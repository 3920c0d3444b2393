"""Writing an answer as the model should generate it, and parsing what the model has generated.

The template is rendered on a short trial dialogue, with marks for the answer's text and reasoning.
What it writes around the marks is the *frame*. The real texts go into that frame untrimmed.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import NamedTuple

from lit_sft.data.chat.calls import CallSyntax, strip_partial_suffix
from lit_sft.data.chat.template import (
    CALL,
    QUESTION,
    RESULT,
    TRIAL_TOOL,
    ChatTemplate,
    UnsupportedByTemplate,
    last_tag,
    trial_message,
)
from lit_sft.data.chat.tokens import Tokens, any_of
from lit_sft.data.records.record import THINK_TAGS, BadRecord, Message, ToolCall, Tools
from lit_sft.errors import require

_TEXT, _REASONING, _ANCHOR = "LitSftText", "LitSftReasoning", "LitSftAnchor"
_MARKS = any_of([_TEXT, _REASONING])
_OPEN, _CLOSE = (tag.strip() for tag in THINK_TAGS)


class Context(NamedTuple):
    """Everything that a frame depends on, besides the answer itself."""

    thinking: bool
    has_tools: bool = False
    after_result: bool = False


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str = ""
    # Calls are parsed only if tools were given. Otherwise they stay in the text.
    calls: tuple[ToolCall, ...] = ()


class Replies:
    """Writes and parses the answers of one chat template."""

    def __init__(self, template: ChatTemplate, tokens: Tokens) -> None:
        self._template, self._tokens = template, tokens
        self._cached_frame = lru_cache(self._frame)
        self._think_tags = THINK_TAGS  # used for reasoning that the template leaves out
        if not template.shows_reasoning():
            self._think_tags = self._think_tags_before_a_call()

        _, plain = self._render_trial(Message("assistant", _TEXT), Context(thinking=False))
        lead, _, closing = plain.partition(_TEXT)
        reasoned = Message("assistant", _TEXT, reasoning=_REASONING)
        prompt, body = self._render_trial(reasoned, Context(thinking=True))
        opening, self._between, _ = _MARKS.split(body, 2)  # between the reasoning and the text
        self.leads = (self._lead_after_result(), lead)  # what may precede an answer's text
        self.think_open = opening.strip() or last_tag(prompt)
        self.think_close = self._between.removesuffix(lead).strip() or self._between.strip()
        # The white space that the template writes on either side of the think block
        self.before_reasoning = opening.removesuffix(opening.lstrip())
        self.after_reasoning = self._between.partition(self.think_close)[2].removesuffix(lead)

        end = self._end_token(closing, opening + self._between)
        self.end_id: int = tokens.tokenizer.convert_tokens_to_ids(end)
        self._stops = tokens.stops | {end: self.end_id}
        self._any_stop = any_of(self._stops)
        self.closing = closing.partition(end)[0].strip() if end in closing else ""

    def _think_tags_before_a_call(self) -> tuple[str, str]:
        call, context = trial_message(CALL, 0), Context(thinking=True, has_tools=True)
        _, without = self._render_trial(call, context)
        _, body = self._render_trial(replace(call, reasoning=_REASONING), context)
        opening, _, rest = body.partition(_REASONING)
        is_unambiguous = opening.strip() and rest.endswith(without)
        return (opening, rest.removesuffix(without)) if is_unambiguous else THINK_TAGS

    def _lead_after_result(self) -> str:
        context = Context(thinking=False, has_tools=True, after_result=True)
        return self._render_trial(Message("assistant", _TEXT), context)[1].partition(_TEXT)[0]

    def _end_token(self, closing: str, inside: str) -> str:
        """The token that ends an answer: the first stop token in the text that closes it. If there
        is none, as for a base model, the first special token there that is not also `inside` a
        reply."""
        turns = [Message("user", "?"), Message("assistant", _TEXT), Message("user", _ANCHOR)]
        between_turns = self._template.render(turns).partition(_TEXT)[2].partition(_ANCHOR)[0]
        # Some templates end the entire dialogue with an EOS, after the token that ends a turn.
        stops = [s for s in any_of(self._tokens.stops).findall(closing) if s in between_turns]
        specials = [token for token in self._tokens.special.findall(closing) if token not in inside]
        end = next(iter(stops + specials), self._tokens.tokenizer.eos_token)
        require(end, "The tokenizer has no EOS token. Set eos_token in its config.")
        return end

    def write(self, answer: Message, context: Context) -> tuple[str, int]:
        """For a guarded answer: the text that follows the prompt, and the token that ends it."""
        # If the template does not know think blocks, an unclosed one is ordinary text.
        if _OPEN in self._template.source and answer.content.lstrip().startswith(_OPEN):
            raise BadRecord(f"an answer opens {_OPEN} and never closes it. Add {_CLOSE}")
        marks = Message(
            "assistant",
            _TEXT if answer.content else "",
            calls=answer.calls,
            reasoning=_REASONING if answer.reasoning else "",
            think_tags=answer.think_tags,
        )
        frame, end_id = (self._frame if answer.calls else self._cached_frame)(marks, context)
        texts = {_TEXT: answer.content, _REASONING: answer.reasoning}
        return _MARKS.sub(lambda match: texts[match[0]], frame), end_id

    def _frame(self, answer: Message, context: Context) -> tuple[str, int]:
        prompt, body = self._render_trial(answer, context)
        if prompt.rstrip().endswith(self.think_open) and self.think_close not in body:
            # the prompt opens a think block, so the reply must close it
            body = self._between + body.lstrip()

        stop = self._any_stop.search(body)
        frame, rest = (body[: stop.start()], body[stop.end() :]) if stop else (body.rstrip(), "")
        if _MARKS.search(rest) or any(call.name in rest for call in answer.calls):
            raise UnsupportedByTemplate(
                "the chat template would stop the model in the middle of an answer"
            )
        if not answer.calls:
            # White space before the end token would be learned, and appear in every prediction.
            before, mark, closing = frame.rpartition(_TEXT)
            if mark and not (stop and closing.strip()):
                frame = before + mark
        return frame, self._stops[stop[0]] if stop else self.end_id

    def _render_trial(self, answer: Message, context: Context) -> tuple[str, str]:
        """The end of the trial's prompt, and everything that the template writes for the answer."""
        turns = (QUESTION, CALL, RESULT) if context.after_result else (QUESTION,)
        messages = [trial_message(turn, index) for index, turn in enumerate(turns)]
        messages[-1] = replace(messages[-1], content=_ANCHOR)
        tools = [TRIAL_TOOL] if context.has_tools else []

        def after_anchor(messages: list[Message], prompt: bool) -> str:
            text = self._template.render(messages, tools, prompt=prompt, thinking=context.thinking)
            return text.rpartition(_ANCHOR)[2]

        prompt, finished = after_anchor(messages, True), after_anchor([*messages, answer], False)
        if finished.startswith(prompt):
            body = finished.removeprefix(prompt)
        elif answer.calls or answer.reasoning or answer.think_tags or not answer.content:
            # The prompt ends in something that a finished turn lacks, such as an open think block.
            same = commonprefix([prompt, finished])  # noqa: RUF071  (of texts, not of paths)
            same = re.sub(r"<[^<>]*$", "", same)  # do not split in the middle of a tag
            body, prompt_end = finished.removeprefix(same), prompt.removeprefix(same)
            if prompt_end + _REASONING in body:  # the prompt leaves out a header
                body = body[body.index(_REASONING) :]
        else:
            body = finished[finished.find(_TEXT) :]
        if answer.content and _TEXT not in body:
            raise UnsupportedByTemplate("the chat template drops the text of an answer")
        if self._puts_reasoning_last(answer, body):
            _, body = self._render_trial(answer.without_reasoning(), context)
        if answer.reasoning and _REASONING not in body:
            opening, closing = self._think_tags
            opening = "" if prompt.rstrip().endswith(opening.strip()) else opening
            closing = "" if body.lstrip().startswith(closing.strip()) else closing
            body = opening + _REASONING + closing + body.lstrip()
        return prompt, body

    def _puts_reasoning_last(self, answer: Message, body: str) -> bool:
        """Plainly rendered reasoning is part of the text, which some templates put after calls."""
        is_plain = "reasoning" in self._template.lacks
        return is_plain and any(body.find(c.name) < body.find(_REASONING) for c in answer.calls)

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How the template writes tool calls. None if such calls cannot be parsed."""

        def write(calls: tuple[ToolCall, ...]) -> str:
            answer, context = Message("assistant", "", calls=calls), Context(False, has_tools=True)
            return self._frame(answer, context)[0].rpartition(self.think_close)[2]

        return CallSyntax.of(write)

    def read(self, ids: list[int], prompt_end: list[int], finished: bool, tools: Tools) -> Reply:
        """Parse `ids`, which the model wrote after a prompt that ends in `prompt_end`. They exclude
        the end token. `finished` says whether the model stopped by itself."""
        text, reasoning = self._split_reasoning(self._tokens.decode(ids), prompt_end, finished)
        calls: tuple[ToolCall, ...] = ()
        if tools and self.call_syntax:
            text, calls = self.call_syntax.split(text, tools)
        return self._reply(text, reasoning, calls)

    def read_so_far(self, ids: list[int], prompt_end: list[int], tools: Tools) -> Reply:
        """Holds back a suffix that may turn out to be part of a character, the frame or a call."""
        text = self._tokens.decode(ids).rstrip("\ufffd")
        if self.think_open.startswith(text.lstrip()):
            return Reply("")
        for part in (self.closing, *self.leads, self.think_close):
            text = strip_partial_suffix(text, part)
        text, reasoning = self._split_reasoning(text, prompt_end, finished=False)
        if tools and self.call_syntax:
            text = self.call_syntax.before_any_call(text)
        return self._reply(text, reasoning)

    def _reply(self, text: str, reasoning: str, calls: tuple[ToolCall, ...] = ()) -> Reply:
        if self.closing and text.rstrip().endswith(self.closing):
            text = text.rstrip().removesuffix(self.closing)
        return Reply(self._tokens.unguard(text), self._tokens.unguard(reasoning).strip(), calls)

    def _without_lead(self, text: str) -> str:
        lead = max((lead for lead in self.leads if text.startswith(lead)), key=len, default="")
        return text.removeprefix(lead)

    def opens_reasoning(self, prompt_end: list[int]) -> bool:
        return self._tokens.decode(prompt_end).rstrip().endswith(self.think_open)

    def _split_reasoning(self, text: str, prompt_end: list[int], finished: bool) -> tuple[str, str]:
        """The answer and the reasoning, both still guarded."""
        if not (self.opens_reasoning(prompt_end) or text.lstrip().startswith(self.think_open)):
            return self._without_lead(text), ""
        inside = text.lstrip().removeprefix(self.think_open)
        reasoning, closed, text = inside.partition(self.think_close)
        if finished and not closed:  # the model was tuned to answer without reasoning
            return inside, ""
        return self._without_lead(text).lstrip(), reasoning
