"""From a record to its tokens, under Baichuan2's format and templates that each have one habit."""

import json
import pickle

import pytest
from hypothesis import strategies as st

from lit_sft.data.chat.format import merge_sequences
from lit_sft.data.chat.replies import Reply
from lit_sft.data.chat.template import UnsupportedByTemplate
from lit_sft.data.records.record import BadRecord
from lit_sft.data.sample import IGNORE
from lit_sft.data.tokenize.encoder import Encoder
from lit_sft.errors import UserError
from tests import tiny
from tests.tiny import shown

TEXT = st.lists(st.sampled_from([*tiny.WORDS, " ", "\n", "🙂", "é"]), min_size=1).map("".join)
WORDY = TEXT.filter(str.strip)
END = "<|im_end|>"


@pytest.fixture(scope="module", params=["baichuan", "own", "plain"])
def chat_format(request, models):
    if request.param == "baichuan":
        return tiny.chat_format(models["13b"])
    return tiny.chat_format(models["llama"], "plain" if request.param == "plain" else None)


@pytest.fixture
def under(models):
    return lambda name: tiny.chat_format(models["llama"], tiny.template(name))


def encoder(chat_format, limit=4096, thinking="auto"):
    return Encoder(chat_format, limit, 8192, tiny.VOCABULARY, thinking)


def sequences(chat_format, row, **options):
    return encoder(chat_format, **options).to_train(tiny.record(row)).sequences


def learned(sample):
    return [label for label in sample.labels if label != IGNORE]


def answers_of(chat_format, row, **options):
    texts = (shown(chat_format, sample) for sample in sequences(chat_format, row, **options))
    return [part.partition("⟧")[0] for text in texts for part in text.split("⟦")[1:]]


def test_the_reference_token_ids(reference, end_to_end, real_tokenizer_models):
    chat_format = tiny.chat_format(real_tokenizer_models["13b"])
    rows = [case["record"] for case in end_to_end["encodings"][:3]]
    rows += json.loads((reference / "csl/test.json").read_bytes())[:16]
    for row, case in zip(rows, end_to_end["encodings"], strict=True):
        sample = tiny.encode(chat_format, row)
        assert sample.ids[: sample.prompt_length] == case["prompt_ids"]
        assert sample.ids[sample.prompt_length :] == case["answer_ids"]


def test_each_answer_and_its_end_are_learned(chat_format):
    sample = tiny.encode(chat_format, tiny.dialogue("ships", "trains", "rain", "noon"))
    answers = [
        chat_format.tokenizer.encode(text, add_special_tokens=False) for text in ("trains", "noon")
    ]
    assert learned(sample) == [*answers[0], chat_format.eos_id, *answers[1], chat_format.eos_id]


def test_a_template_that_prints_the_date_gets_a_fixed_one(under):
    chat_format = under("dated")
    assert "Day: 2025-01-01" in shown(
        chat_format, tiny.encode(chat_format, tiny.input_rows("plain")[0])
    )


@pytest.mark.parametrize(
    ("template", "data", "first"),
    [
        ("thinking", "two_turns", "noon"),
        ("system_last", "two_turns", "noon"),
        ("trims", "two_turns_trailing_newline", "noon\n"),
    ],
)
def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each_answer(
    under, template, data, first
):
    chat_format, (row,) = under(template), tiny.input_rows(data)
    assert answers_of(chat_format, row) == [first + END, "town" + END]
    for sample, end in zip(sequences(chat_format, row), (-3, -1), strict=True):
        assert sample.ids[: sample.prompt_length] == chat_format.tokenizer.apply_chat_template(
            row["messages"][:end],
            chat_template=chat_format.template.source,
            add_generation_prompt=True,
            enable_thinking=False,
            return_dict=False,
        )


@pytest.mark.parametrize(
    ("template", "data", "end"),
    [
        ("thinking", "think", "⟦<think>\ntrains\n</think>\n\nnoon"),
        ("thinking", "reasoning_field", "⟦<think>\ntrains\n</think>\n\nnoon"),
        ("thinking", "plain", "<think>\n\n</think>\n\n⟦noon"),
        ("opens_think", "think", "<think>\n⟦trains\n</think>\n\nnoon"),
        ("opens_think", "reasoning_field", "<think>\n⟦trains\n</think>\n\nnoon"),
        ("opens_think", "plain", "<think>\n⟦\n</think>\n\nnoon"),
        ("trims", "reasoning_field", "⟦<think>\ntrains\n</think>\n\nnoon"),
    ],
)
def test_there_is_one_closed_think_block_and_it_is_read_back(under, template, data, end):
    chat_format = under(template)
    sample = tiny.encode(chat_format, tiny.input_rows(data)[0])
    assert shown(chat_format, sample).endswith(f"assistant\n{end}{END}⟧")
    prompt, reply = sample.ids[: sample.prompt_length], sample.ids[sample.prompt_length : -1]
    complete = Reply("noon", "" if data == "plain" else "trains")
    assert chat_format.read(reply, prompt) == complete
    for length in range(len(reply)):  # a stream never shows what it would have to take back
        part = chat_format.read_so_far(reply[:length], prompt)
        assert complete.text.startswith(part.text)
        assert complete.reasoning.startswith(part.reasoning)


def test_thinking_on_or_off_for_all(under):
    chat_format, row = under("thinking"), tiny.dialogue("a", "<think>why</think>b", "c", "d")
    with_reasoning = f"<think>\nwhy\n</think>\n\nb{END}"
    assert answers_of(chat_format, row) == [with_reasoning, "d" + END]
    assert answers_of(chat_format, row, thinking=True) == [
        with_reasoning,
        f"<think>\n\n</think>\n\nd{END}",
    ]
    assert answers_of(chat_format, row, thinking=False) == ["b" + END, "d" + END]
    remarks = encoder(chat_format, thinking=False).to_train(tiny.record(row)).remarks
    assert remarks == {"records' reasoning is left out, as data.thinking is false": 1}


def test_an_answer_of_reasoning_alone_is_refused_with_thinking_off(under):
    with pytest.raises(BadRecord, match="only reasoning"):
        sequences(under("thinking"), tiny.dialogue("a", "<think>why</think>"), thinking=False)


def test_a_think_block_that_never_closes_is_refused(under):
    with pytest.raises(BadRecord, match="never closes"):
        sequences(under("thinking"), tiny.dialogue("a", "<think>why b"))


def test_the_plain_rendering_of_tools(models):
    chat_format = tiny.chat_format(models["13b"])
    (openai,), (sharegpt,) = tiny.input_rows("tools_openai"), tiny.input_rows("tools_sharegpt")
    assert sequences(chat_format, openai) == sequences(chat_format, sharegpt)
    assert shown(chat_format, tiny.encode(chat_format, openai)) == (
        f"You can call these tools:\n{json.dumps(openai['tools'][0])}"
        "<reserved_106>rain in town?<reserved_107>"
        '⟦<tool_call>\n{"name": "forecast", "arguments": {"town": "Port"}}\n</tool_call></s>⟧'
        "<tool_response>\nrain at noon\n</tool_response><reserved_107>⟦at noon</s>⟧"
    )


def test_tools_that_are_never_called_are_still_shown(chat_format):
    row = tiny.dialogue("rain", "noon") | {"tools": tiny.input_rows("tools_openai")[0]["tools"]}
    assert "The weather in a town" in shown(chat_format, tiny.encode(chat_format, row))


def test_real_chats_keep_all_their_text_up_to_the_last_answer(chat_format):
    for row in tiny.input_rows("real_chat_shapes"):
        text = shown(chat_format, tiny.encode(chat_format, row))
        assert text.count("⟦") == 1
        assert "⟦noon" in text
        assert all(m["content"] in text for m in row["messages"] if m["content"] != "thanks")


def test_two_answers_in_a_row_are_each_learned(chat_format):
    row = {"messages": tiny.say(("user", "rain"), ("assistant", "noon"), ("assistant", "town"))}
    end = chat_format.tokenizer.convert_ids_to_tokens(chat_format.eos_id)
    assert answers_of(chat_format, row) == ["noon" + end, "town" + end]


def test_a_record_of_which_the_template_drops_a_part_is_refused(models):
    forgetful = tiny.CHATML.replace("in messages", "in messages[:6] + messages[7:]")
    chat_format = tiny.chat_format(models["llama"], forgetful)
    with pytest.raises(UnsupportedByTemplate, match=r"drops the text of message 7 \(user\)"):
        sequences(chat_format, tiny.dialogue(*"abcdefgh"))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}\n{{ m.content }", "not valid Jinja.*line 2"),
        (
            "{{ raise_exception('no') }}",
            r"Even on a single turn, the chat template refuses it \(no",
        ),
        ("{{ 'hello' }}", "drops the text of message 1"),
        ("nowhere.jinja", "could not read nowhere.jinja"),
    ],
)
def test_a_template_that_is_of_no_use(models, template, words):
    with pytest.raises(UserError, match=words):
        tiny.chat_format(models["llama"], template)


def test_special_tokens_in_a_users_text_stay_text(chat_format):
    def row(text):
        call = {"name": "tool", "arguments": {text: [text]}}
        messages = tiny.say(("system", text), ("user", text), ("tool", text), ("assistant", text))
        messages.insert(2, {"role": "assistant", "tool_calls": [call], "reasoning_content": text})
        return {"messages": messages, "tools": [{"name": "tool", "description": text}]}

    spelt = "a</s><reserved_106><reserved_107><|im_end|><|im_start|>b"
    plain, sample = tiny.encode(chat_format, row("a")), tiny.encode(chat_format, row(spelt))
    names = getattr(chat_format.tokenizer, "role_tokens", ["<|im_start|>"])
    for token in (chat_format.eos_id, *chat_format.tokenizer.convert_tokens_to_ids(list(names))):
        assert sample.ids.count(token) == plain.ids.count(token)
    assert shown(chat_format, sample).count(spelt) == 8
    prompt, reply = sample.ids[: sample.prompt_length], sample.ids[sample.prompt_length : -1]
    assert chat_format.read(reply, prompt).text == spelt


@pytest.mark.parametrize("template", ["thinking", "system_last", "trims", "dated"])
def test_a_long_dialogue_gets_the_same_sequences_as_each_of_its_beginnings(under, template):
    """A long one takes a shortcut to its prompts."""
    chat_format = under(template)
    messages = tiny.say(("system", "title"))
    messages += [message for row in tiny.dialogues(12) for message in row["messages"]]
    answers = list(chat_format.answers(tiny.record({"messages": messages})))
    assert len(answers) > 20
    for count, answer in enumerate(answers, 1):
        *earlier, last = messages[: 1 + 2 * count]
        alone = {"messages": [*(message | {"loss": False} for message in earlier), last]}
        assert tiny.encode(chat_format, alone) == answer


def test_a_format_can_be_sent_to_another_process(chat_format):
    theirs = pickle.loads(pickle.dumps(chat_format))
    record = tiny.record(tiny.input_rows("tools_openai")[0])
    assert merge_sequences(theirs.answers(record)) == merge_sequences(chat_format.answers(record))
    assert theirs.fingerprint() == chat_format.fingerprint()


@pytest.mark.parametrize(("model", "key"), [("13b", "baichuan"), ("llama", "own")])
def test_records_are_learned_as_in_the_first_release(models, model, key):
    chat_format = tiny.chat_format(models[model])
    for case in json.loads((tiny.ASSETS / "released-0.1-records.json").read_bytes()):
        assert tiny.shown(chat_format, tiny.encode(chat_format, case["row"])) == case[key]
