"""A Jinja chat template, with a plain rendering of whatever it has no place for.

That rendering is Jinja too, and stands before the template. So an export, which gets both, gives
the prompts that were trained on.
"""

import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import lru_cache, partial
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
_MOST_SHAPES = 10_000

# Some templates print today's date, which would change the data every day. transformers hands no
# function to a template, so this is a macro, which fills in each of strftime's codes.
_DATE = date(2025, 1, 1)
_FILL_IN = "".join(f" | replace('%{c}', '{_DATE.strftime(f'%{c}')}')" for c in "aAbBdHIjmMpSyY")
_FIXED_DATE = (
    "{% macro strftime_now(format) %}"
    f"{{{{ format{_FILL_IN} | replace('%-d', '1') | replace('%-m', '1') }}}}"
    "{% endmacro %}\n"
)


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self._dated_source = with_fixed_date(source)
        self._switch = "enable_thinking" if "enable_thinking" in source else "thinking"
        self._set_lacks([])
        if fault := why_unsupported(Shape((QUESTION, ANSWER)), self.render):
            raise UnsupportedByTemplate(fault)
        self._find_what_it_lacks()
        self._fault_of = lru_cache(_MOST_SHAPES)(partial(why_unsupported, render=self.render))
        question = [Message("user", "?")]
        self.has_switch = self.render(question, thinking=True) != self.render(question)

    def _set_lacks(self, lacks: list[str]) -> None:
        self.lacks = lacks
        preamble = f"{{%- set lacks = {lacks} -%}}\n{_PLAIN_RENDERING}" if lacks else ""
        self.text = preamble + self.source
        self._dated = with_fixed_date(self.text)

    def _find_what_it_lacks(self) -> None:
        """Each trial has the plain renderings that the ones before have found necessary."""

        def fails(*turns: Turn, has_tools: bool = False) -> bool:
            return bool(why_unsupported(Shape(turns, has_tools), self.render))

        def note(name: str, is_lacking: bool) -> None:
            if is_lacking:
                self._set_lacks([*self.lacks, name])

        note("system", fails(SYSTEM, QUESTION, ANSWER))
        note("two questions", fails(QUESTION, QUESTION, ANSWER))
        # Where the question's text ends in the assistant's header, an answer needs a question.
        needs_question = fails(QUESTION, ANSWER, ANSWER) or not self._prompts_after_an_answer()
        note("two answers", needs_question)
        note("greeting", needs_question or fails(ANSWER, QUESTION, ANSWER))
        note("later system", needs_question or fails(QUESTION, ANSWER, SYSTEM, QUESTION, ANSWER))
        note("tools", fails(QUESTION, ANSWER, has_tools=True))
        call = (QUESTION, CALL, RESULT, ANSWER)
        if fails(*call, has_tools=True):
            others = self.lacks
            self._set_lacks([*others, "argument objects"])  # some take them only as JSON text
            if fails(*call, has_tools=True):
                self._set_lacks([*others, "calls"])
        # A template that shows reasoning only before a call still has a place for it.
        calls = () if "calls" in self.lacks else trial_message(CALL, 0).calls
        note("reasoning", not (self.shows_reasoning() or self.shows_reasoning(calls)))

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
        # Most prompts are a lone question, for which the plain rendering would only cost time.
        is_lone = not tools and [message.role for message in messages] == ["user"]
        template = self._dated_source if is_lone else self._dated
        try:
            return self.tokenizer.apply_chat_template(
                list(map(self._as_dict, messages)),
                tools=list(tools) or None,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=prompt,
                **{self._switch: thinking},
            )
        except TemplateSyntaxError as error:
            line = error.lineno - template.removesuffix(self.source).count("\n")
            raise UserError(
                f"The chat template is not valid Jinja: {error.message} (line {line}). Correct it."
            ) from error
        except Exception as error:  # a template can raise whatever Python can
            raise UnsupportedByTemplate(
                f"the chat template refuses it ({first_line(error)[:200]})"
            ) from error

    def _as_dict(self, message: Message) -> dict[str, Any]:
        """In OpenAI's form, which templates read."""
        result: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.think_tags and "reasoning" in self.lacks:
            opening, closing = message.think_tags
            result["content"] = opening + message.reasoning + closing + message.content
        elif message.reasoning:  # templates know it under three names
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
        """Refuse a record of which the template would drop a part."""
        if fault := self._fault_of(Shape.of(record)):
            raise UnsupportedByTemplate(fault)

    def for_export(self, thinks: bool) -> str:
        """Unless its caller says otherwise, it switches thinking as the run does."""
        default = (
            f"{{%- if {self._switch} is not defined -%}}"
            f"{{%- set {self._switch} = {str(thinks).lower()} -%}}{{%- endif %}}\n"
        )
        return EXPORT_MARK + (default if self.has_switch else "") + self.text


def with_fixed_date(template: str) -> str:
    return _FIXED_DATE + template if "strftime_now" in template else template


def last_tag(text: str) -> str:
    """The last <tag> or word."""
    return "".join(re.findall(r"<[^<>]*>|\w+", text)[-1:])


OTHER_TEMPLATE = "pass --data.chat_template with another Jinja file, or plain"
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
    """The record is sound, but not for this template."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Change the record to suit it, or {OTHER_TEMPLATE}"


class Turn(NamedTuple):
    role: Role
    has_text: bool = True
    call_ids: tuple[str, ...] = ()
    answers_call: str = ""


SYSTEM, QUESTION, ANSWER = Turn("system"), Turn("user"), Turn("assistant")
CALL = Turn("assistant", has_text=False, call_ids=(call_id(1),))
RESULT = Turn("tool", answers_call=call_id(1))


class Shape(NamedTuple):
    """A record without its texts."""

    turns: tuple[Turn, ...]
    has_tools: bool = False

    @classmethod
    def of(cls, record: Record) -> "Shape":
        turns = (
            Turn(m.role, bool(m.content.strip()), tuple(call.id for call in m.calls), m.call_id)
            for m in record.messages
        )
        return cls(tuple(turns), bool(record.tools))


def trial_message(turn: Turn, index: int) -> Message:
    calls = (ToolCall("tool", {"key": f"Mark{name}End"}, name) for name in turn.call_ids)
    return Message(
        turn.role,
        f"Mark{index}End" if turn.has_text else "",
        calls=tuple(calls),
        call_id=turn.answers_call,
        tool_name="tool" if turn.answers_call else "",
    )


def why_unsupported(shape: Shape, render: Callable[..., str]) -> str | None:
    """Why records of this shape cannot be rendered whole, if they cannot."""
    try:
        return _first_dropped(shape, render)
    except UnsupportedByTemplate as error:
        return error.args[0]


def _first_dropped(shape: Shape, render: Callable[..., str]) -> str | None:
    """A template may forget old turns. But an answer must show when it is given, and any other
    message in the prompt of the next answer."""
    messages = [trial_message(turn, index) for index, turn in enumerate(shape.turns)]
    tools = [TRIAL_TOOL] if shape.has_tools else []
    seen = set(_MARK.findall(render(messages[:-1], tools)))
    if tools and _TOOL_MARK not in seen:
        return "the chat template drops its tools"
    for index, message in enumerate(messages):
        parts = {call.arguments["key"]: "a tool call" for call in message.calls}
        if message.content:
            parts[message.content] = "the text"
        if parts.keys() <= seen:
            continue
        if message.role == "assistant":
            text = render(messages[: index + 1], tools, prompt=False)
        else:
            answer = next(i for i in range(index, len(messages)) if messages[i].role == "assistant")
            text = render(messages[:answer], tools)
        seen.update(_MARK.findall(text))
        for mark, part in parts.items():
            if mark not in seen:
                return f"the chat template drops {part} of message {index + 1} ({message.role})"
    return None
