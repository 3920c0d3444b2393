"""Records past the limit: what is cut, and that each answer is still learned once."""

import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_sft.data.records.record import BadRecord
from lit_sft.data.records.row_parser import RowParser
from lit_sft.data.tokenize.encoder import Encoder
from tests import tiny
from tests.data.test_chat_format import (
    WORDY,
    answers_of,
    chat_format,  # noqa: F401
    encoder,
    learned,
    sequences,
)
from tests.tiny import shown

# ruff: noqa: F811  (a test's argument is the imported fixture)

LENGTH = st.sampled_from([0, 1, 3, 10, 60])
# Of each exchange: the lengths of its question, its tools' results, its reasoning and its answer
EXCHANGES = st.lists(
    st.tuples(LENGTH, st.lists(LENGTH, max_size=3), LENGTH, LENGTH, st.booleans()),
    min_size=1,
    max_size=8,
)


def numbered_dialogue(exchanges):
    """Its messages, and the marks of those that are to be learned. Each has a mark of its own."""
    messages, marks = tiny.say(("system", "title")), []
    for question, results, reasoning, answer, is_learned in exchanges:
        messages += tiny.say(("user", "why" + " rain" * question))
        for result in results:
            marks.append(f"#{len(messages)}#")
            call = {"name": "a", "arguments": {"n": marks[-1]}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages += tiny.say(("tool", "so" + " town" * result))
        mark = f"#{len(messages)}#"
        messages += tiny.say(("assistant", mark + " noon" * answer))
        messages[-1]["reasoning_content"] = "ships " * reasoning
        if is_learned or not marks:
            marks.append(mark)
        else:
            messages[-1]["loss"] = False
    return messages, marks


@pytest.fixture(scope="module", params=["baichuan", None, "thinking", "system_last"])
def any_chat_format(request, models):
    if request.param == "baichuan":
        return tiny.chat_format(models["13b"])
    return tiny.chat_format(models["llama"], request.param and tiny.template(request.param))


@settings(max_examples=40)
@given(exchanges=EXCHANGES, limit=st.integers(1, 700))
def test_each_answer_is_learned_exactly_once_or_the_record_is_refused(
    any_chat_format, exchanges, limit
):
    chat_format = any_chat_format
    messages, marks = numbered_dialogue(exchanges)
    row = {"messages": messages}
    with suppress(BadRecord):
        windows = sequences(chat_format, row, limit=limit)
        assert max(len(window.ids) for window in windows) <= limit
        # Each is intact too, with its reasoning and its end token.
        answers = answers_of(chat_format, row, limit=limit)
        assert sorted(answers) == sorted(answers_of(chat_format, row, limit=8192))
        assert sorted(re.findall(r"#\d+#", "".join(answers))) == sorted(marks)
        return
    longest = max(map(len, answers_of(chat_format, row, limit=8192)))
    assert limit < 2 * longest + 100, "It is refused, though each answer would fit."


def test_a_long_dialogue_becomes_windows_in_which_each_answer_has_history(chat_format):
    messages = tiny.dialogue(*(f"{n} rain" for n in range(400)))["messages"]
    row = {"messages": tiny.say(("system", "title")) + messages}
    encoded = encoder(chat_format, 200).to_train(tiny.record(row))
    assert answers_of(chat_format, row, limit=200) == answers_of(chat_format, row, limit=8192)
    assert (encoded.answers, encoded.truncated) == (200, False)
    assert encoded.is_split
    assert not encoded.remarks
    for window in encoded.sequences[1:]:
        context = shown(chat_format, window).partition("⟦")[0]
        assert "title" in context
        assert context.count("rain") >= 3  # an earlier question and its answer, and its own


def test_old_turns_go_before_any_of_the_last_question(chat_format):
    row = tiny.dialogue(*["town " * 8, "noon"] * 6, "rain " * 30, "ships")
    limit = len(tiny.encode(chat_format, tiny.dialogue("rain " * 30, "ships")).ids) + 5
    assert "rain " * 30 in shown(chat_format, sequences(chat_format, row, limit=limit)[-1])


def test_many_rounds_of_tool_calls_keep_their_question_and_their_results(chat_format):
    messages, marks = numbered_dialogue([(1, [2] * 30, 0, 1, True)])
    texts = [
        shown(chat_format, s) for s in sequences(chat_format, {"messages": messages}, limit=500)
    ]
    assert len(texts) > 2
    assert all("why rain" in text for text in texts)
    assert all(text.count("so town town") == text.count("<tool_response>") for text in texts)
    assert sorted(re.findall(r"⟦[^⟧]*?(#\d+#)", "".join(texts))) == sorted(marks)


@given(text=WORDY, answer=WORDY, limit=st.integers(1, 150))
def test_a_separate_input_loses_its_end_alone(chat_format, text, answer, limit):
    def row(length):
        return {"instruction": "a", "input": text[:length], "output": answer}

    intact = tiny.encode(chat_format, row(None))
    try:
        encoded = encoder(chat_format, limit).to_train(tiny.record(row(None)))
    except BadRecord:
        assert len(tiny.encode(chat_format, row(1)).ids) > limit - 4
        return
    (sample,) = encoded.sequences
    assert len(sample.ids) <= limit
    assert learned(sample) == learned(intact)
    assert sample.labels[-1] == chat_format.eos_id
    assert encoded.truncated == (len(intact.ids) > limit)
    assert any(tiny.encode(chat_format, row(n)) == sample for n in range(len(text), 0, -1))


@pytest.mark.parametrize("times", [1, 100])
def test_a_question_without_a_separate_input_loses_its_middle(chat_format, times):
    row = tiny.input_rows("question-last")[0]
    row["instruction"] = row["instruction"].replace("ran. ", "ran. " * times)
    record = tiny.record(row)
    (trained,) = encoder(chat_format, 150).to_train(record).sequences
    scored = encoder(chat_format, 150).to_score(record, thinks=False).sequences[0]
    for sample in (trained, scored):
        assert 135 < sample.prompt_length <= 150
        assert re.search(
            r"Report: The.* \.\.\. .*\nQuestion: What colour was the flag\?",
            shown(chat_format, sample),
        )


def test_a_long_instruction_is_cut_before_a_short_input(chat_format):
    row = {"instruction": "first " + "rain " * 300 + "last", "input": "which town?", "output": "a"}
    (sample,) = sequences(chat_format, row, limit=120)
    assert re.search(r"first rain.* \.\.\. .*rain last\nwhich town\?", shown(chat_format, sample))


def test_an_answer_that_cannot_fit_is_a_bad_record(chat_format):
    row = tiny.dialogue("a", "rain " * 200, "b", "noon")
    with pytest.raises(BadRecord, match=r"answer in message 2 does not fit.*max_length auto"):
        sequences(chat_format, row, limit=100)


def test_the_first_rules_keep_only_the_last_window_and_the_start_of_a_question(chat_format):
    first = Encoder(chat_format, 200, 8192, tiny.VOCABULARY, uses_rules_v1=True)
    messages = tiny.dialogue(*(f"{n} rain" for n in range(400)))["messages"]
    system = tiny.say(("system", "title"))
    encoded = first.to_train(tiny.record({"messages": system + messages}))
    kept = 2 * encoded.answers
    assert encoded.sequences == [tiny.encode(chat_format, {"messages": system + messages[-kept:]})]
    assert len(tiny.encode(chat_format, {"messages": system + messages[-kept - 2 :]}).ids) > 200
    assert encoded.remarks == {"answers of truncated dialogues are not learned": 200 - kept // 2}
    (sample,) = first.to_train(tiny.record(tiny.input_rows("question-last")[0])).sequences
    assert "flag" not in shown(chat_format, sample)
    assert first.to_train(tiny.record(tiny.dialogue("a", "rain " * 200))) is None


def test_the_longest_results_are_cut_to_one_length(chat_format):
    def row(*results):
        calls = [{"name": "a", "arguments": {}}] * len(results)
        messages = tiny.say(("user", "rain"), *(("tool", text) for text in results))
        messages.insert(1, {"role": "assistant", "tool_calls": calls})
        return {"messages": messages + tiny.say(("assistant", "noon"))}

    wanted = tiny.encode(chat_format, row("x" * 20, "x" * 20, "xx"))
    assert sequences(chat_format, row("x" * 900, "x" * 90, "xx"), limit=len(wanted.ids)) == [wanted]


@pytest.mark.parametrize("shape", ["turns", "characters"])
def test_what_is_far_past_the_limit_is_never_tokenised(chat_format, monkeypatch, shape):
    def characters_tokenised(size):
        texts = ["rain"] * size if shape == "turns" else ["rain " * size * 50, "noon"]
        lengths, tokenize = [], chat_format.tokens._tokenize
        with monkeypatch.context() as patch:
            patch.setattr(
                chat_format.tokens, "_tokenize", lambda t: lengths.append(len(t)) or tokenize(t)
            )
            encoder(chat_format, 100).prompt(tiny.record(tiny.dialogue(*texts)), 100, thinks=False)
        return sum(lengths)

    assert characters_tokenised(4000) == characters_tokenised(400)


def test_a_test_prompt_does_not_depend_on_its_reference(chat_format):
    row = {"instruction": "title", "input": "rain " * 99}
    short, long = (
        encoder(chat_format, 60).to_score(tiny.record(row | {"output": answer}), thinks=False)
        for answer in ("noon", "noon " * 99)
    )
    prompts = [s.ids[: s.prompt_length] for s in (*short.sequences, *long.sequences)]
    assert prompts[0] == prompts[1]
    assert long.reference == chat_format.read(learned(long.sequences[0])[:-1], prompts[1]).text
    assert long.reference == "noon " * 99


def test_an_instruction_for_all_records_does_not_make_a_question_a_separate_input(chat_format):
    text = "first " + "rain " * 300 + "last"
    for field, keeps_end in (("prompt", True), ("input", False)):
        record = RowParser(instruction="title").parse({field: text, "output": "a"})
        (sample,) = encoder(chat_format, 120).to_train(record).sequences
        assert "title\nfirst" in shown(chat_format, sample)
        assert ("last" in shown(chat_format, sample)) == keeps_end
