"""Each way to write a record against its clean twin, and what is refused."""

import copy
import json
import math
from dataclasses import replace

import pytest

from lit_sft.data.reader import RecordReader
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.data.records.row_parser import RowParser
from lit_sft.errors import UserError
from tests import tiny
from tests.data.test_reading import lines, parquet, read, read_files, table

OPENAI = tiny.say(("system", "S")) + tiny.dialogue("Q1", "A1", "Q2", "A2")["messages"]
SHAREGPT = [
    {"from": who, "value": text}
    for who, text in (("human", "Q1"), ("gpt", "A1"), ("human", "Q2"), ("gpt", "A2"))
]
DIALOGUE = Record(
    tuple(Message(m["role"], m["content"], learned=m["role"] == "assistant") for m in OPENAI)
)


def input_file(name, **source):
    return read_files([tiny.INPUTS / name], **source)


def learned(record):
    return [answer.content for answer in record.answers]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q2", "output": "A2", "system": "S", "history": [["Q1", "A1"]]},
        {"prompt": "Q2", "completion": "A2", "system": "S", "history": '[["Q1", "A1"]]'},
        {"query": "Q2", "response": "A2", "system": "S", "history": OPENAI[1:3]},
        {"messages": OPENAI},
        {"messages": json.dumps(OPENAI)},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in OPENAI]},
        {"prompt": OPENAI[:-1], "completion": OPENAI[-1:]},
        {"prompt": OPENAI[:-1], "completion": OPENAI[-1]},
        {"prompt": "Q2", "completion": OPENAI[-1:], "system": "S", "history": [["Q1", "A1"]]},
        {"conversations": SHAREGPT, "system": "S"},
        {"conversation": [{"system": "S", "input": "Q1", "output": "A1"}, *SHAREGPT[2:]]},
    ],
)
def test_each_layout_of_a_dialogue(tmp_path, row):
    assert read(tmp_path, lines([row])) == [DIALOGUE]
    if "conversation" not in row:  # a table's messages all have the same keys
        assert read(tmp_path, parquet([row])) == [DIALOGUE]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("value_parts", [("rain", "noon")]),
        ("bare_message_lists", [("rain", "noon"), ("ships", "town")]),
        ("turn_pairs", [("rain", "noon")]),
        ("query_response", [("ships", "town", "rain", "noon")]),
        ("object_output", [("rain in town", '{"weather": "雨", "trains": 0}')]),
    ],
)
def test_other_layouts(name, texts):
    assert input_file(f"{name}.jsonl") == [tiny.record(tiny.dialogue(*own)) for own in texts]


def test_tags_of_ones_own():
    names = {"system": "rules", "user": "Customer", "assistant": "Agent"}
    row = {"log": [{"who": names[m["role"]], "said": m["content"]} for m in OPENAI]}
    columns = {"messages": "log", "role_tag": "who", "content_tag": "said"}
    columns |= {f"{role}_tag": name for role, name in names.items()}
    assert RowParser(columns).parse(row) == DIALOGUE


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": False}, {"loss_weight": 0}, {"weight": 0.0}]
)
def test_a_flagged_answer_is_only_context(flag):
    record = tiny.record({"messages": [*OPENAI[:2], OPENAI[2] | flag, *OPENAI[3:]]})
    assert [m.content for m in record.messages] == [m["content"] for m in OPENAI]
    assert learned(record) == ["A2"]


def test_which_answers_are_learned():
    for name in ("loss_false.jsonl", "empty_earlier_answer.jsonl"):
        assert list(map(learned, input_file(name))) == [["town"]]
    assert list(map(learned, input_file("real_chat_shapes.jsonl"))) == [["noon"]] * 4
    assert learned(RowParser(learn="last").parse({"messages": OPENAI})) == ["A2"]


def test_a_closing_question_is_counted_in_training_and_answered_in_predict():
    row, training = tiny.dialogue("rain", "noon", "thanks"), RowParser()
    assert training.parse(row) == tiny.record(tiny.dialogue("rain", "noon"))
    assert training.remarks == {"records go on after their last answer, and that part is unused": 1}
    to_predict = RowParser(needs_answer=False).parse(row)
    assert [message.content for message in to_predict.messages] == ["rain", "noon", "thanks", ""]


def test_tools_are_the_same_in_each_spelling_and_kind_of_file(tmp_path):
    (record,) = input_file("tools_openai.jsonl")
    assert input_file("tools_sharegpt.jsonl") == [record]
    assert [message.learned for message in record.messages] == [False, True, False, True]
    assert record.messages[1].calls[0].arguments == {"town": "Port"}
    (row,) = tiny.input_rows("tools_openai")
    assert read(tmp_path, parquet([row])) == [record]
    cells = {key: json.dumps(value) for key, value in row.items()}
    assert read(tmp_path, table([cells])) == [record]
    assert Record.from_plain(json.loads(json.dumps(record.to_plain()))) == record


def test_results_are_put_in_the_order_of_their_calls():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in "ba"]
    messages = [OPENAI[1], {"role": "assistant", "tool_calls": calls}, *results, OPENAI[2]]
    _, caller, *results, _ = tiny.record({"messages": messages}).messages
    assert [(m.call_id, m.tool_name, m.content) for m in results] == [
        (call.id, call.name, f"of {call.name}") for call in caller.calls
    ]


CALL = '{"name": "forecast", "arguments": {"town": "Port"}}'
HITS = [{"type": "article", "text": "rain"}, {"id": 2, "text": "noon"}]


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (0, {"role": "user", "content": [{"text": "rain in town?", "index": 0}]}),
        (0, {"role": "user", "content": "rain in town?", "tool_calls": "[]", "image": math.nan}),
        (0, {"role": "user", "content": "rain in town?", "function_call": {"name": None}}),
        (1, {"role": "assistant", "tool_calls": [{"name": "forecast", "args": {"town": "Port"}}]}),
        (1, {"role": "assistant", "function_call": json.loads(CALL), "thinking": False}),
        (1, {"role": "function_call", "content": f"<tool_call>\n{CALL}\n</tool_call>"}),
        (1, {"role": "function_call", "content": CALL.replace("}}", ', "padding": null}}')}),
        (2, {"role": "tool", "content": "<tool_response>\nrain at noon\n</tool_response>"}),
        (2, {"role": "tool", "content": [{"type": "text", "text": "rain at noon"}]}),
    ],
)
def test_other_spellings_of_a_message_among_tools(place, message):
    (row,) = tiny.input_rows("tools_openai")
    clean = tiny.record(row)
    row["messages"][place] = message
    assert tiny.record(row) == clean


def test_other_spellings_of_the_tools():
    (row,) = tiny.input_rows("tools_openai")
    clean = tiny.record(copy.deepcopy(row))
    system = {"role": "system", "content": "", "tools": row["tools"]}
    assert tiny.record({"messages": [system, *row["messages"]]}) == clean
    row["tools"][0]["function"]["parameters"]["properties"]["padding"] = None
    assert tiny.record(row) == clean


def test_tools_on_the_first_message_of_a_prompt_are_read():
    (row,) = tiny.input_rows("tools_openai")
    *prompt, answer = row["messages"]
    system = {"role": "system", "content": "", "tools": row["tools"]}
    parser = RowParser()
    record = parser.parse({"prompt": [system, *prompt], "completion": [answer]})
    assert record.tools == tiny.record(row).tools
    assert not parser.remarks


@pytest.mark.parametrize("place", ["later message", "history", "beside the record's"])
def test_tools_on_any_message_are_read(place):
    system = {"role": "system", "content": "Be brief.", "tools": [{"name": "clock"}]}
    turn = [{"role": "user", "content": "Time?"}, {"role": "assistant", "content": "Noon."}]
    rows = {
        "later message": {"messages": [*turn, system, *turn]},
        "history": {"history": [system, *turn], "instruction": "Now?", "output": "One."},
        "beside the record's": {"messages": [system, *turn], "tools": [{"name": "forecast"}]},
    }
    parser = RowParser()
    record = parser.parse(rows[place])
    wanted = ["forecast", "clock"] if "tools" in rows[place] else ["clock"]
    assert [tool["function"]["name"] for tool in record.tools] == wanted
    assert not parser.remarks


def test_a_null_stays_where_the_tool_has_such_an_argument():
    (row,) = tiny.input_rows("tools_openai")
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"town": None}
    assert tiny.record(row).messages[1].calls[0].arguments == {"town": None}


@pytest.mark.parametrize("value", [HITS, [], True, {"text": "rain"}])
def test_a_result_that_is_data_stays_intact(value):
    (row,) = tiny.input_rows("tools_openai")
    row["messages"][2]["content"] = value
    assert tiny.record(row).messages[2].content == json.dumps(value)


def test_an_answer_that_is_data_stays_intact():
    assert learned(tiny.record(tiny.dialogue("rain", HITS))) == [json.dumps(HITS)]


def test_reasoning_before_a_call_of_sharegpts():
    (row,) = tiny.input_rows("tools_sharegpt")
    row["conversations"][1]["value"] = f"<think>trains</think>\n{CALL}"
    call = tiny.record(row).messages[1]
    assert (call.reasoning, call.calls[0].arguments) == ("trains", {"town": "Port"})


def test_reasoning_is_the_same_in_a_block_and_in_a_field():
    (in_block,), (in_field,) = input_file("think.jsonl"), input_file("reasoning_field.jsonl")
    assert replace(in_block.messages[-1], think_tags=None) == in_field.messages[-1]
    row = {"instruction": "rain", "why": "trains", "output": "noon"}
    assert RowParser({"reasoning": "why"}).parse(row) == in_field
    beside = tiny.dialogue("rain", "noon") | {"reasoning_content": "trains"}
    parts = [{"type": "thinking", "thinking": "trains"}, {"type": "text", "text": "noon"}]
    assert tiny.record(beside) == tiny.record(tiny.dialogue("rain", parts)) == in_field


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (tiny.dialogue("a", "b") | {"output": "c"}, "also have a field 'output'"),
        ({"input": "a", "output": "b", "image": "c.png"}, "'image', which the model is not"),
        ({"messages": [OPENAI[1] | {"name": "Ann"}, OPENAI[2]]}, "have a field 'name'"),
    ],
)
def test_a_part_that_the_model_does_not_get_is_remarked_on(row, words):
    parser = RowParser()
    parser.parse(row)
    (remark,) = parser.remarks
    assert words in remark


def test_a_note_on_how_a_model_was_run_is_no_reasoning():
    row = {"instruction": "a", "output": "b"}
    assert tiny.record(row | {"reasoning": "off", "thinking": True}) == tiny.record(row)


def calling(call):
    return {"messages": [OPENAI[1], {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (tiny.input_rows("rejected_label")[0], "preference data"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, 'preference data.*"output": "chosen"'),
        ({"messages": OPENAI[:2], "chosen": OPENAI[2], "rejected": OPENAI[4]}, "preference data"),
        ({"chosen": OPENAI, "rejected": OPENAI}, 'preference data.*"messages": "chosen"'),
        (tiny.input_rows("with_image")[0], "image, audio or video data"),
        (tiny.dialogue([{"type": "image_url", "image_url": {}}], "b"), "image, audio or video"),
        ({"messages": tiny.say(("customer", "a"))}, "role 'customer'.*user_tag"),
        ({"messages": [OPENAI[1], OPENAI[2] | {"weight": 0.5}]}, "entirely or not at all"),
        ({"messages": [OPENAI[1], OPENAI[2] | {"loss": False}]}, "no answer to learn"),
        ({"messages": [OPENAI[0], OPENAI[2]]}, "no question"),
        (calling({"name": "a", "arguments": "{town"}), "Make them a JSON object"),
        (calling({"name": "a", "params": {"b": 1}}), "has a tool call that is not"),
        ({"messages": OPENAI, "system": "Be brief."}, "another system text"),
        ({"prompt": OPENAI, "completion": "More."}, "'completion' that is in none of them"),
        (
            {"prompt": "a", "completion": "b", "tools": "[{'name': 'c'}]"},
            "not a JSON list of tools",
        ),
        ({"messages": [OPENAI[1], OPENAI[2] | {"train_detail": [{"train": 0}]}]}, "entirely"),
        (
            {
                "tools": [{"name": "a"}],
                "messages": [OPENAI[0] | {"tools": [{"name": "a", "description": "b"}]}],
            },
            "two different definitions of the tool 'a'",
        ),
        (calling({"arguments": {}}), "has a tool call that is not"),
        ({"messages": OPENAI, "tools": "a clock"}, "not a JSON list of tools"),
    ],
)
def test_what_is_refused(row, words):
    with pytest.raises(BadRecord, match=words):
        tiny.record(row)


def test_a_mapped_column_that_no_record_has_is_an_error():
    with pytest.raises(UserError, match=r"maps input to 'txet'.*Did you mean text"):
        input_file("colmiss.json", columns={"input": "txet"})


def test_a_rejected_answer_can_be_skipped():
    reader = RecordReader(skip_bad=True)
    assert list(map(learned, input_file("rejected_label.jsonl", reader=reader))) == [["noon"]]
    assert reader.findings.skipped == 1


def test_a_file_may_mix_layouts(tmp_path):
    rows = [{"query": "Q1", "response": "A1"}, {"instruction": "Q2", "output": "A2"}]
    assert list(map(learned, read(tmp_path, lines(rows)))) == [["A1"], ["A2"]]
