"""A Jinja chat template, with a plain rendering of whatever it has no place for.

That rendering is Jinja too, and stands before the template. So an export, which gets both, gives
the prompts that were trained on.
"""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from lit_sft.data.chat import shapes
from lit_sft.data.chat.shapes import ANSWER, CALL, QUESTION, RESULT, SYSTEM, Shape, Unsuited
from lit_sft.data.records import Message, Record, ToolCall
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
        if fault := shapes.fault(Shape((QUESTION, ANSWER)), self.render):
            raise Unsuited(fault)
        self._find_what_it_lacks()
        self._fault_of = lru_cache(_MOST_SHAPES)(partial(shapes.fault, render=self.render))
        question = [Message("user", "?")]
        self.has_switch = self.render(question, thinking=True) != self.render(question)

    def _set_lacks(self, lacks: list[str]) -> None:
        self.lacks = lacks
        preamble = f"{{%- set lacks = {lacks} -%}}\n{_PLAIN_RENDERING}" if lacks else ""
        self.text = preamble + self.source
        self._dated = with_fixed_date(self.text)

    def _find_what_it_lacks(self) -> None:
        """Each trial has the plain renderings that the ones before have found necessary."""

        def fails(*turns: shapes.Turn, has_tools: bool = False) -> bool:
            return bool(shapes.fault(Shape(turns, has_tools), self.render))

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
        calls = () if "calls" in self.lacks else shapes.marked(CALL, 0).calls
        note("reasoning", not (self.shows_reasoning() or self.shows_reasoning(calls)))

    def _prompts_after_an_answer(self) -> bool:
        question, answer = Message("user", "?"), Message("assistant", "!")
        return last_tag(self.render([question, answer])) == last_tag(self.render([question]))

    def shows_reasoning(self, calls: tuple[ToolCall, ...] = ()) -> bool:
        answer = Message("assistant", "" if calls else "!", calls=calls, reasoning="TheReasoning")
        turn = [Message("user", "?"), answer]
        try:
            return "TheReasoning" in self.render(turn, prompt=False, thinking=True)
        except Unsuited:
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
            raise Unsuited(f"the chat template refuses it ({first_line(error)[:200]})") from error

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
            raise Unsuited(fault)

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
