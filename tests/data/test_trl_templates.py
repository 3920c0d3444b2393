"""The rule, under each real chat template that trl ships, against transformers' own rendering.

`python -m tests.data.test_trl_templates` prints the counts that the docs give.
"""

import re
from collections import Counter
from datetime import datetime
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_sft.data.chat import format as formats
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.replies import Reply
from lit_sft.data.chat.template import ChatTemplate
from lit_sft.data.records.record import BadRecord, Message, Record, ToolCall, call_id
from lit_sft.data.records.tools import read_tools
from lit_sft.data.sample import IGNORE
from lit_sft.data.tokenize.encoder import Encoder
from lit_sft.errors import UserError
from tests import tiny

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)

# gpt-oss and Gemma 4 end a call with a token of its own, which their generation configs list.
AFTER_A_CALL = ("<|call|>", "<|tool_response>")
# They write calls as Python, name a tool twice, or give each argument's type.
UNREADABLE_CALLS = ("lfm2", "olmo3_instruct", "muse", "inkling", "deepseekv4")

FUNCTION = {"name": "forecast", "arguments": {"town": "Port"}}
CALL = {"id": "call00001", "type": "function", "function": FUNCTION}
THREE_TURNS = tiny.dialogue("Rain?", "At noon.", "Ships?", "In port.", "Trains?", "Stopped.")
CASES = {
    "a single turn": tiny.dialogue("Rain?", "At noon."),
    "three turns with system text": {
        "messages": tiny.say(("system", "Be brief.")) + THREE_TURNS["messages"]
    },
    "an answer that ends in a line break": tiny.dialogue("Rain?", "At noon.\n", "Ships?", "No."),
    "a tool call": {
        "tools": tiny.input_rows("tools_openai")[0]["tools"],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "Wet.", "tool_call_id": CALL["id"], "name": "forecast"},
            {"role": "assistant", "content": "At noon."},
        ],
    },
    "reasoning": {
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": "At noon.", "reasoning_content": "Clouds gather."},
            {"role": "user", "content": "Ships?"},
            {"role": "assistant", "content": "In port.", "reasoning_content": "A storm comes."},
        ]
    },
}
CASES["reasoning around a tool call"] = CASES["a tool call"] | {
    "messages": [
        message | {"reasoning_content": f"Thought {n}."} if n % 2 else message
        for n, message in enumerate(CASES["a tool call"]["messages"])
    ]
}


def tokenizer_for(template):
    """Bytes, and a special token for each marker that the template spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
    backend.add_special_tokens(sorted(set(re.findall(markers, template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def rendered(tokenizer, row, end, **options):
    """The first messages of a row, by transformers."""
    messages = [dict(message) for message in row["messages"][:end]]
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            message.update(thinking=reasoning, reasoning=reasoning)
    thinks = "reasoning_content" in row["messages"][-1]
    switch = "enable_thinking" if "enable_thinking" in tokenizer.chat_template else "thinking"
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2025, 1, 1)
        return tokenizer.apply_chat_template(
            messages, row.get("tools"), return_dict=False, **{switch: thinks}, **options
        )


def texts_of(message):
    texts = [message.get("reasoning_content"), message["content"]]
    if "tool_calls" in message:
        texts += ["forecast", "Port"]
    return list(filter(None, texts))


def has_a_place_for(tokenizer, row):
    """Whether the template, as it is, shows the tools and each message by the next answer."""
    for index, message in enumerate(row["messages"]):
        end = index + 1 + (message["role"] == "system")
        try:
            text = rendered(tokenizer, row, end, tokenize=False)
        except (TemplateError, TypeError):
            return False
        wanted = texts_of(message) + [t["function"]["description"] for t in row.get("tools", [])]
        if not all(part.strip() in text for part in wanted):
            return False
    return True


def learned_spans(sequences):
    """Each stretch of learned tokens, after the ids that come before it."""
    for sequence in sequences:
        for is_learned, run in groupby(enumerate(sequence.labels), lambda pair: pair[1] != IGNORE):
            places, labels = zip(*run, strict=True)
            if is_learned:
                yield sequence.ids[: places[0]], list(labels)


def check_the_rule(chat_format, row):
    """Where the template has no place for the row, the one that an export gets is the measure."""
    tokenizer = chat_format.tokenizer
    is_own = has_a_place_for(tokenizer, row)
    template = tokenizer.chat_template if is_own else chat_format.template.for_export(thinks=False)
    encoded = Encoder(chat_format, 10_000, 10_000, len(tokenizer)).to_train(tiny.record(row))
    places = [n for n, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    for place, (prompt, reply) in zip(places, learned_spans(encoded.sequences), strict=True):
        answer = row["messages"][place]
        options = {"chat_template": template, "add_generation_prompt": True}
        assert prompt == rendered(tokenizer, row, place, **options)

        text, end = tokenizer.decode(reply[:-1]), tokenizer.convert_ids_to_tokens(reply[-1])
        places_of_parts = [text.index(part) for part in texts_of(answer)]
        assert places_of_parts == sorted(places_of_parts)
        assert reply[-1] in tokenizer.added_tokens_decoder
        assert reply[-1] not in reply[:-1]
        entire = rendered(tokenizer, row, place + 1, chat_template=template, tokenize=False)
        assert end == "</s>" or end in entire.rpartition(texts_of(answer)[-1].strip())[2]
        if "tool_calls" not in answer:
            read = chat_format.read(reply[:-1], prompt)
            assert read.text == answer["content"]
            assert read.reasoning == answer.get("reasoning_content", "")
    kinds = ["its own rendering" if is_own else "the plain rendering"]
    return kinds + ["several sequences"] * (len(encoded.sequences) > 1)


def check_reading_calls(chat_format, name):
    """As the server does: at once, and token by token, when no part of a call may show as text."""
    if not chat_format.replies.call_syntax:
        assert name.startswith(UNREADABLE_CALLS)
        return
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    schema = {"type": "object", "properties": {"code": {"type": "string"}, "zip": optional}}
    tools = read_tools([{"name": "run", "description": "Runs.", "parameters": schema}], "tools")
    first = {"code": "12", "days": [1, "雨"], "wet": False, "zip": "90210"}
    arguments = [first, {}, {"code": 'if a:\n  b("}")'}]
    calls = tuple(ToolCall("run", own, call_id(n + 1)) for n, own in enumerate(arguments))
    if name in ("llama3_1", "llama3_2", "gptoss"):  # which take one call at a time
        calls = calls[:1]
    answer = Message("assistant", "", learned=True, calls=calls)
    sample = next(chat_format.answers(Record((Message("user", "Rain?"), answer), tools)))
    prompt, reply = sample.ids[: sample.prompt_length], sample.ids[sample.prompt_length : -1]
    assert chat_format.read(reply, prompt, tools=tools) == Reply("", calls=calls)
    assert not any(chat_format.read_so_far(reply[:n], prompt, tools).text for n in range(1, 40))
    cut = reply[: len(reply) // 6]
    assert chat_format.read(cut, prompt, False, tools) == chat_format.read(cut, prompt, False)


def outcomes(name):
    """For each case, how it is rendered. Only a template that takes no plain text is refused."""
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text("utf-8"))
    if not has_a_place_for(tokenizer, CASES["a single turn"]):
        with pytest.raises(UserError, match="Even on a single turn, the chat template"):
            ChatFormat(tokenizer, tokenizer.chat_template)
        return {case: ["refused"] for case in CASES}
    stops = [index for token, index in tokenizer.get_vocab().items() if token in AFTER_A_CALL]
    chat_format = ChatFormat(tokenizer, tokenizer.chat_template, stops)
    check_reading_calls(chat_format, name)
    check_incremental_prompts(chat_format.template)
    return {case: check_the_rule(chat_format, row) for case, row in CASES.items()}


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_learned_once_after_its_own_prompt(name):
    assert outcomes(name).keys() == CASES.keys()


def long_dialogue(questions, calls, reasons):
    """Each question is followed by so many rounds of a call and its result, and then an answer."""
    messages = [{"role": "system", "content": "Be brief."}]
    for question in range(questions):
        messages.append({"role": "user", "content": f"Rain on day {question}?"})
        for number in range(question * calls, (question + 1) * calls):
            call = CALL | {"id": call_id(number + 1)}
            result = {"content": f"{number} mm.", "tool_call_id": call["id"], "name": "forecast"}
            messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool"} | result]
        messages.append({"role": "assistant", "content": f"At {question} o'clock."})
    for number, message in enumerate(messages):
        if message["role"] == "assistant" and reasons(number):
            message["reasoning_content"] = f"Thought {number}."
    return tiny.record({"messages": messages, "tools": CASES["a tool call"]["tools"]})


def check_incremental_prompts(template):
    """A long dialogue's prompts are built from each other, and must equal full renderings."""
    for reasons in (lambda _: False, lambda number: number % 3 == 0):
        record = long_dialogue(2, 2, reasons)
        answers = [(n, message) for n, message in enumerate(record.messages) if message.learned]
        targets = [formats._Target(n, bool(message.reasoning)) for n, message in answers]
        wanted = [formats._render_prompt(template, record, target) for target in targets]
        with patch.object(formats, "_FEW_ANSWERS", 1):
            assert list(formats._prompts(template, record, targets)) == wanted


@pytest.mark.parametrize(("questions", "calls"), [(100, 1), (1, 200)])
def test_tool_rounds_are_rendered_in_linear_time(questions, calls):
    tokenizer = tokenizer_for((FOLDER / "qwen2_5.jinja").read_text("utf-8"))
    chat_format = ChatFormat(tokenizer, tokenizer.chat_template)
    record = long_dialogue(questions, calls, reasons=lambda _: False)
    with patch.object(
        ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render
    ) as spy:
        assert sum(1 for _ in chat_format.answers(record)) == questions * (calls + 1)
    assert sum(len(call.args[1]) for call in spy.mock_calls) < 20 * len(record.messages)


def test_a_template_that_cannot_be_rendered_incrementally_has_a_limit():
    numbered = "{% for m in messages %}{{ loop.index }} {{ m.content }}</s>{% endfor %}"
    chat_format = ChatFormat(tokenizer_for(numbered), numbered)
    turns = ["Rain?", "No."] * (formats.MAX_RENDERED_ANSWERS + 1)
    with pytest.raises(BadRecord, match=r"over 500 answers.*lower --data.max_length"):
        next(chat_format.answers(tiny.record(tiny.dialogue(*turns))))


def test_the_templates_are_found():
    assert {"qwen3", "llama3_2", "gemma3", "gptoss", "mistral"} < set(NAMES)


if __name__ == "__main__":
    every = list(map(outcomes, NAMES))
    for case in CASES:
        print(f"{case}: {dict(Counter(kind for own in every for kind in own[case]))}")
