"""Which chat template a model is tuned and prompted with, and which one an export gets."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.template import EXPORT_MARK, PLAIN_TEMPLATE
from lit_sft.errors import UserError, require
from lit_sft.models.baichuan2.tokenizer import CHAT_TEMPLATE, BaichuanTokenizer
from lit_sft.models.pretrained.source import own_stop_tokens, processor_template
from lit_sft.models.pretrained.vocabulary import NewToken, tokenizer_with

_PLAIN = "plain"


def load_chat_format(
    name_or_path: str, chat_template: str | None = None, new_tokens: Sequence[NewToken] = ()
) -> ChatFormat:
    """`chat_template` is the value of `data.chat_template`."""
    tokenizer = tokenizer_with(name_or_path, new_tokens)
    if chat_template is None:
        template = without_instruction(_own_template(tokenizer))
    elif chat_template == _PLAIN:
        template = PLAIN_TEMPLATE
    else:
        template = inline_template_file(chat_template)
    if template == PLAIN_TEMPLATE:
        reason = "as data.chat_template says" if chat_template else f"as {name_or_path} has none"
        log.info(f"The chat template is the plain one (### Instruction:), {reason}.")
    return ChatFormat(tokenizer, template, own_stop_tokens(name_or_path))


def template_of_old_run(name_or_path: str, chat_template: str | None) -> str | None:
    """The value of `data.chat_template` for a run of release 0.1 or 0.2.

    Those releases did not read a processor's template, and used the plain one in its place.
    """
    return _PLAIN if chat_template is None and processor_template(name_or_path) else chat_template


def inline_template_file(chat_template: str) -> str:
    """If this value of `data.chat_template` names a file, replace it with the file's text."""
    if chat_template == _PLAIN or _is_jinja(chat_template):
        return chat_template
    try:
        text = Path(chat_template).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"data.chat_template: could not read {chat_template} ({error}). Give a Jinja file in "
            f"UTF-8, or {_PLAIN}."
        ) from error
    require(_is_jinja(text), f"data.chat_template: {chat_template} holds no Jinja. Check the path.")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _own_template(tokenizer: Any) -> str:
    template = tokenizer.chat_template
    if isinstance(tokenizer, BaichuanTokenizer):
        # Copies of Baichuan2 come with various templates, which differ from its own code.
        return template if str(template).startswith(EXPORT_MARK) else CHAT_TEMPLATE
    if not template:
        return PLAIN_TEMPLATE
    if isinstance(template, str):
        return template
    require(
        "default" in template, "The model has no default chat template. Set data.chat_template."
    )
    default = template["default"]
    if "tool_use" not in template:
        return default
    # Jinja drops the line break at the end of a template, and the one after a statement.
    with_tools, without = (text.removesuffix("\n") for text in (template["tool_use"], default))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


_START = "{#- The instruction goes before the last question, unless it is there already. -#}\n"
_END = "{#- End of the instruction. -#}\n"
_ADD_INSTRUCTION = """\
{%- set asked = namespace(last=-1, messages=[]) -%}
{%- for given in messages -%}
    {%- if given['role'] == 'user' -%}{%- set asked.last = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for given in messages -%}
    {%- set text = given['content'] -%}
    {%- if loop.index0 == asked.last and text is string and not text.startswith(instruction) -%}
        {%- set text = instruction + '\\n' + text if text else instruction -%}
        {%- set asked.messages = asked.messages + [{'role': 'user', 'content': text}] -%}
    {%- else -%}
        {%- set asked.messages = asked.messages + [given] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = asked.messages -%}
"""


def for_export(chat_format: ChatFormat, thinks: bool, instruction: str | None) -> str:
    """The chat template that other tools get, which also adds the run's `data.instruction`.

    Without the instruction, a tuned model would get prompts that it was never trained on.
    """
    template = chat_format.template.for_export(thinks)
    if not instruction:
        return template
    definition = f"{{%- set instruction = {json.dumps(instruction, ensure_ascii=False)} -%}}\n"
    rest = template.removeprefix(EXPORT_MARK)
    return EXPORT_MARK + _START + definition + _ADD_INSTRUCTION + _END + rest


def without_instruction(template: str) -> str:
    """Remove the instruction that `for_export` adds. In lit_sft, `data.instruction` supplies it."""
    part = re.compile(f"{re.escape(_START)}.*?\n{re.escape(_END)}", re.DOTALL)
    return part.sub("", template, count=1)
