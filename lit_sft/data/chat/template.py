"""A Jinja chat template, extended by a *plain rendering* of whatever it does not support.

To find what a template drops, it is rendered on a *trial*: a dialogue with a unique mark in place
of each text. The plain rendering rewrites unsupported messages, such as tool calls, as ordinary
text. It is Jinja too, and is prepended to the template, so an export that gets both produces the
prompts that were trained on.
"""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from lit_sft.data.records.record import BadRecord, Message, Record, Role, ToolCall, call_id
from lit_sft.errors import UserError, first_line

PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\n\n' }}"
    "{% elif m.role == 'user' %}{{ '### Instruction:\n' + m.content + '\n\n### Response:\n' }}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
EXPORT_MARK = "{#- As tuned with lit_sft. -#}\n"
_PLAIN_RENDERING = Path(__file__).with_name("plain_rendering.jinja").read_text("utf-8")
_MAX_CACHED_TRIALS = 10_000

# Some templates print today's date, which would change the data every day. transformers cannot pass
# a function to a template, so this macro overrides strftime_now, and fills in a fixed date.
_DATE = date(2025, 1, 1)
_FILL_IN = "".join(f" | replace('%{c}', '{_DATE.strftime(f'%{c}')}')" for c in "aAbBdHIjmMpSyY")
_FIXED_DATE = (
    "{% macro strftime_now(format) %}"
    f"{{{{ format{_FILL_IN} | replace('%-d', '1') | replace('%-m', '1') }}}}"
    "{% endmacro %}\n"
)

USE_OTHER_TEMPLATE = "pass --data.chat_template with another Jinja file, or plain"
_MARK = re.compile(r"Mark\w+?End")
_TOOL_MARK = "MarkToolEnd"
TRIAL_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": _TOOL_MARK,
        "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
    },
}


class UnsupportedByTemplate(BadRecord):
    """The record is valid, but this chat template cannot render all of it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. Change the record to suit it", USE_OTHER_TEMPLATE)
        self.reason = reason


class Turn(NamedTuple):
    """A message without its texts."""

    role: Role
    has_text: bool = True
    call_ids: tuple[str, ...] = ()
    answers_call: str = ""


SYSTEM, QUESTION, ANSWER = Turn("system"), Turn("user"), Turn("assistant")
CALL = Turn("assistant", has_text=False, call_ids=(call_id(1),))
RESULT = Turn("tool", answers_call=call_id(1))


def trial_message(turn: Turn, index: int) -> Message:
    """A message for a trial, with a unique mark in place of each text."""
    calls = (ToolCall("tool", {"key": f"Mark{name}End"}, name) for name in turn.call_ids)
    return Message(
        turn.role,
        f"Mark{index}End" if turn.has_text else "",
        calls=tuple(calls),
        call_id=turn.answers_call,
        tool_name="tool" if turn.answers_call else "",
    )


class ChatTemplate:
    """`source` is the model's template. `lacks` names the features that it does not support, and
    `text` is the source with the plain rendering of those features."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self._dated_source = with_fixed_date(source)
        self._thinking_variable = "enable_thinking" if "enable_thinking" in source else "thinking"
        self._set_lacks([])
        if reason := self._why_unsupported(QUESTION, ANSWER):
            raise UnsupportedByTemplate(reason)
        self._find_unsupported_features()
        self._cached_why_unsupported = lru_cache(_MAX_CACHED_TRIALS)(self._why_unsupported)
        question = [Message("user", "?")]
        self.has_switch = self.render(question, thinking=True) != self.render(question)

    def _set_lacks(self, lacks: list[str]) -> None:
        self.lacks = lacks
        preamble = f"{{%- set lacks = {lacks} -%}}\n{_PLAIN_RENDERING}" if lacks else ""
        self.text = preamble + self.source
        self._dated_text = with_fixed_date(self.text)

    def _find_unsupported_features(self) -> None:
        """Each trial includes the plain renderings that the earlier trials found necessary."""

        def fails(*turns: Turn, has_tools: bool = False) -> bool:
            return bool(self._why_unsupported(*turns, has_tools=has_tools))

        def add_if(name: str, is_lacking: bool) -> None:
            if is_lacking:
                self._set_lacks([*self.lacks, name])

        add_if("system", fails(SYSTEM, QUESTION, ANSWER))
        add_if("two questions", fails(QUESTION, QUESTION, ANSWER))
        # Some templates write the assistant's header as part of the question. There, every answer
        # needs a question before it.
        needs_question = fails(QUESTION, ANSWER, ANSWER) or not self._prompts_after_an_answer()
        add_if("two answers", needs_question)
        add_if("greeting", needs_question or fails(ANSWER, QUESTION, ANSWER))
        add_if("later system", needs_question or fails(QUESTION, ANSWER, SYSTEM, QUESTION, ANSWER))
        add_if("tools", fails(QUESTION, ANSWER, has_tools=True))
        call = (QUESTION, CALL, RESULT, ANSWER)
        if fails(*call, has_tools=True):
            lacks_so_far = self.lacks
            # some templates need arguments as JSON text
            self._set_lacks([*lacks_so_far, "argument objects"])
            if fails(*call, has_tools=True):
                self._set_lacks([*lacks_so_far, "calls"])
        # A template that shows reasoning only before a tool call still counts as supporting it.
        calls = () if "calls" in self.lacks else trial_message(CALL, 0).calls
        add_if("reasoning", not (self.shows_reasoning() or self.shows_reasoning(calls)))

    def _why_unsupported(self, *turns: Turn, has_tools: bool = False) -> str | None:
        """Why the template cannot render all of a record with these turns, or None if it can."""
        messages = [trial_message(turn, index) for index, turn in enumerate(turns)]
        try:
            return self._first_dropped(messages, [TRIAL_TOOL] if has_tools else [])
        except UnsupportedByTemplate as error:
            return error.reason

    def _first_dropped(self, messages: list[Message], tools: list[dict[str, Any]]) -> str | None:
        """Describe the first part that the template drops. It may omit old turns, but must show an
        answer when that is the last message, and any other message in the next answer's prompt."""
        seen = set(_MARK.findall(self.render(messages[:-1], tools)))
        if tools and _TOOL_MARK not in seen:
            return "the chat template drops its tools"
        roles = [message.role for message in messages]
        for index, message in enumerate(messages):
            parts = {call.arguments["key"]: "a tool call" for call in message.calls}
            if message.content:
                parts[message.content] = "the text"
            if parts.keys() <= seen:
                continue
            if message.role == "assistant":
                text = self.render(messages[: index + 1], tools, prompt=False)
            else:
                text = self.render(messages[: roles.index("assistant", index)], tools)
            seen.update(_MARK.findall(text))
            for mark, part in parts.items():
                if mark not in seen:
                    return f"the chat template drops {part} of message {index + 1} ({message.role})"
        return None

    def _prompts_after_an_answer(self) -> bool:
        question, answer = Message("user", "?"), Message("assistant", "!")
        return last_tag(self.render([question, answer])) == last_tag(self.render([question]))

    def shows_reasoning(self, calls: tuple[ToolCall, ...] = ()) -> bool:
        answer = Message("assistant", "" if calls else "!", calls=calls, reasoning="TheReasoning")
        turn = [Message("user", "?"), answer]
        try:
            return "TheReasoning" in self.render(turn, prompt=False, thinking=True)
        except UnsupportedByTemplate:
            return False

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        *,
        prompt: bool = True,
        thinking: bool = False,
    ) -> str:
        """With `prompt`, the text ends where the next answer begins."""
        # Most prompts are a single question, for which the plain rendering would only cost time.
        is_single_question = not tools and [message.role for message in messages] == ["user"]
        template = self._dated_source if is_single_question else self._dated_text
        try:
            return self.tokenizer.apply_chat_template(
                list(map(self._as_dict, messages)),
                tools=list(tools) or None,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=prompt,
                **{self._thinking_variable: thinking},
            )
        except TemplateSyntaxError as error:
            line = error.lineno - template.removesuffix(self.source).count("\n")
            raise UserError(
                f"The chat template is not valid Jinja: {error.message} (line {line}). Correct it."
            ) from error
        except Exception as error:  # a template can raise any Python error
            raise UnsupportedByTemplate(
                f"the chat template refuses it ({first_line(error)[:200]})"
            ) from error

    def _as_dict(self, message: Message) -> dict[str, Any]:
        """The message in OpenAI's format, which templates expect."""
        result: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.think_tags and "reasoning" in self.lacks:
            opening, closing = message.think_tags
            result["content"] = opening + message.reasoning + closing + message.content
        elif message.reasoning:  # templates read it under one of three names
            names = ("reasoning_content", "reasoning", "thinking")
            result |= dict.fromkeys(names, message.reasoning)
        for call in message.calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            result.setdefault("tool_calls", []).append(entry)
        if message.call_id:
            result["tool_call_id"] = message.call_id
        if message.tool_name:
            result["name"] = message.tool_name
        return result

    def check(self, record: Record) -> None:
        """Refuse a record of which the template would drop a part. Its texts do not matter."""
        turns = (
            Turn(m.role, bool(m.content.strip()), tuple(call.id for call in m.calls), m.call_id)
            for m in record.messages
        )
        if reason := self._cached_why_unsupported(*turns, has_tools=bool(record.tools)):
            raise UnsupportedByTemplate(reason)

    def for_export(self, thinks: bool) -> str:
        """The template to export. Its thinking switch defaults to `thinks`, as in the run."""
        default = (
            f"{{%- if {self._thinking_variable} is not defined -%}}"
            f"{{%- set {self._thinking_variable} = {str(thinks).lower()} -%}}{{%- endif %}}\n"
        )
        return EXPORT_MARK + (default if self.has_switch else "") + self.text


def with_fixed_date(template: str) -> str:
    return _FIXED_DATE + template if "strftime_now" in template else template


def last_tag(text: str) -> str:
    """The last <tag> or word."""
    return "".join(re.findall(r"<[^<>]*>|\w+", text)[-1:])
