"""The grammar of an entire answer: free reasoning, if there is any, and then the required form.

The grammar also allows the chat template's own text around an answer. The model is trained to write
that text, and `Replies.read` removes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.records.record import Tools
from lit_sft.inference.constraints.calls import calls_after_first_word
from lit_sft.inference.constraints.lark import ANY_TEXT, Lark, quoted
from lit_sft.models.generation import Generation
from lit_sft.models.json_schema import Schema


@dataclass(frozen=True)
class AnswerForm:
    """What an answer may be: JSON that fits the schema, one of the choices, or tool calls."""

    schema: Schema | None = None
    choices: Sequence[str] = ()
    tools: Tools = ()
    must_call: bool = False
    is_parallel: bool = True  # whether an answer may have several calls

    @classmethod
    def of(cls, settings: Generation, tools: Tools = ()) -> "AnswerForm":
        return cls(settings.schema, settings.choices or (), tools)

    @property
    def is_free(self) -> bool:
        has_strict = any(tool["function"].get("strict") for tool in self.tools)
        limits_calls = self.tools and (has_strict or self.must_call or not self.is_parallel)
        return self.schema is None and not self.choices and not limits_calls


def answer_grammar(
    form: AnswerForm,
    chat_format: ChatFormat,
    prompt: list[int],
    thinks: bool,
    drops_first_space: bool,
) -> str:
    """The Lark grammar of the answer to `prompt`.

    `drops_first_space` says that the tokenizer adds a space at the start of a text, and removes
    that space when it decodes.
    """
    lark, replies = Lark(chat_format.tokens), chat_format.replies
    answer = _answer(lark, form, chat_format)
    space = lark.optional(" ") if drops_first_space else ""
    gap = lark.frame(replies.after_reasoning)
    if chat_format.opens_reasoning(prompt):
        return lark.grammar(f"{lark.text_between('', replies.think_close)} {gap} {answer}")
    if may_reason(chat_format, prompt, thinks):
        reasoning = lark.text_between(replies.think_open, replies.think_close)
        blank = lark.optional(replies.before_reasoning)
        return lark.grammar(f"{space} ({blank} {reasoning} {gap})? {answer}")
    return lark.grammar(f"{space} {answer}")


def may_reason(chat_format: ChatFormat, prompt: list[int], thinks: bool) -> bool:
    """Whether the answer to `prompt` may begin with a think block.

    A think block is free text, so a model that does not reason could use it to evade the form.
    """
    template = chat_format.template
    always_may = chat_format.replies.think_open in template.source and not template.has_switch
    return thinks or always_may or chat_format.opens_reasoning(prompt)


def _answer(lark: Lark, form: AnswerForm, chat_format: ChatFormat) -> str:
    replies, options = chat_format.replies, []
    # Skip the leads that close a think block, because the reasoning's own rule has closed it.
    lead = lark.optional(*(lead for lead in replies.leads if replies.think_close not in lead))
    has_free_text = form.schema is None and not form.choices and not form.must_call
    if not form.must_call:
        if form.schema is not None:
            text = lark.json(form.schema)
        else:
            text = lark.one_of(map(quoted, form.choices)) if form.choices else ANY_TEXT
        options.append(f"{lead} {text} {lark.optional(replies.closing)}")
    if form.tools and (syntax := replies.call_syntax):
        calls = lark.rule(calls_after_first_word(lark, syntax, form.tools, form.is_parallel))
        if has_free_text:
            options.append(f"{lead} {lark.text_between('', syntax.first_word)} {calls}")
        else:
            blank = lark.optional(syntax.delimiters.opener.partition(syntax.first_word)[0])
            options.append(f"{blank} {lark.frame(syntax.first_word)} {calls}")
    return lark.one_of(options)
