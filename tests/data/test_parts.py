"""One dialogue with reasoning and a tool, as each API writes it, against OpenAI's format."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.data.records.record import BadRecord, Record
from tests import tiny
from tests.data.test_reading import lines, parquet, read, read_files

SYSTEM, QUESTION, THOUGHT = "Be brief.", "When is high tide in Brest?", "I need the tide table."
RESULT, ANSWER, PORT = '{"time": "14:05"}', "At five past two.", {"port": "Brest"}
NAMED = {"name": "tide", "description": "Next high tide"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]
CALLS = [{"function": {"name": "tide", "arguments": PORT}}]
OPENAI = {
    "tools": TOOLS,
    "messages": [
        *tiny.say(("system", SYSTEM), ("user", QUESTION)),
        {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": CALLS},
        *tiny.say(("tool", RESULT), ("assistant", ANSWER)),
    ],
}


def turns(*contents, key="content", assistant="assistant"):
    return [{"role": ("user", assistant)[n % 2], key: own} for n, own in enumerate(contents)]


RESULT_PARTS = [{"type": "text", "text": RESULT}]
ANTHROPIC = {
    "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
    "tools": [NAMED | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "messages": turns(
        QUESTION,
        [
            {"type": "thinking", "thinking": THOUGHT, "signature": "x"},
            {"type": "redacted_thinking", "data": "x"},
            {"type": "tool_use", "id": "t1", "name": "tide", "input": PORT},
        ],
        [{"type": "tool_result", "tool_use_id": "t1", "content": RESULT_PARTS}],
        [{"type": "text", "text": ANSWER}],
    ),
}
BEDROCK = {
    "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
    "messages": turns(
        [{"text": QUESTION}],
        [
            {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
            {"toolUse": {"toolUseId": "t1", "name": "tide", "input": PORT}},
        ],
        [{"toolResult": {"toolUseId": "t1", "content": [{"json": json.loads(RESULT)}]}}],
        [{"text": ANSWER}],
    ),
}
GEMINI = {
    "systemInstruction": {"parts": [{"text": SYSTEM}]},
    "tools": [{"functionDeclarations": [NAMED | {"parameters": SCHEMA}]}],
    "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    "contents": turns(
        [{"text": QUESTION}],
        [{"text": THOUGHT, "thought": True}, {"functionCall": {"name": "tide", "args": PORT}}],
        [{"functionResponse": {"name": "tide", "response": json.loads(RESULT)}}],
        [{"text": ANSWER, "thoughtSignature": "x"}],
        key="parts",
        assistant="model",
    ),
}


@pytest.mark.parametrize(
    "row", [ANTHROPIC, BEDROCK, GEMINI], ids=["anthropic", "bedrock", "gemini"]
)
def test_each_api_gives_the_same_record(tmp_path, row):
    assert read(tmp_path, lines([row])) == [tiny.record(OPENAI)]
    if row is not ANTHROPIC:  # a table's column cannot hold both text and lists
        assert read(tmp_path, parquet([row])) == [tiny.record(OPENAI)]


DANUBE = tiny.dialogue("Which sea does the Danube reach?", "Black.")
DANUBE["system"] = "Answer in one word."
SAMPLES = {
    "tool_call_part": [
        {
            "tools": TOOLS,
            "messages": [
                *OPENAI["messages"][1:3],
                *tiny.say(("tool", "14:05"), ("assistant", ANSWER)),
            ],
        }
    ],
    "bedrock_reasoning_tools": [
        tiny.dialogue("What is 6 times 7?", "42.") | {"reasoning_content": "Six sevens."},
        {
            "tools": TOOLS,
            "messages": [OPENAI["messages"][1], {"role": "assistant", "tool_calls": CALLS}],
        },
    ],
    "bedrock_system": [DANUBE],
    "gemini": [DANUBE],
    "pretrain_role": [{"text": "Tin melts at 232 degrees."}],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_file_gives_its_plain_twin(name):
    assert read_files([tiny.INPUTS / f"{name}.jsonl"]) == list(map(tiny.record, SAMPLES[name]))


def test_results_come_in_the_order_of_their_calls_and_before_the_text_beside_them():
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": n, "content": f"of {n}"} for n in "ba"]
    thanks = {"type": "text", "text": "Go on."}
    record = tiny.record({"messages": turns("Q", calls, [*results, thanks], "A")})
    assert [(m.role, m.tool_name, m.content) for m in record.messages[2:5]] == [
        ("tool", "a", "of a"),
        ("tool", "b", "of b"),
        ("user", "", "Go on."),
    ]


ENTITIES = [{"type": "person", "text": "Ann"}]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (("Q", ENTITIES), "type 'person'.*write it as a string"),
        ((ENTITIES, "A"), "type 'person'"),
        (("Q", [{"type": "text", "text": "A"}, {"type": "server_tool_use"}]), "server_tool_use"),
        (([{"text": "Q"}, {"document": {"name": "a"}}], "A"), "type 'document'"),
        (([{"text": "Q"}, {"image": {"format": "png"}}], "A"), "image, audio or video"),
        (([{"inlineData": {"data": "x"}}], "A"), "image, audio or video"),
        (("Q", [{"type": "text", "value": "A", "weight": 0}]), "entirely or not at all"),
        (([{"type": "tool_use", "name": "a"}], "A"), "is not the assistant's"),
        (("Q", [{"type": "tool_result", "content": "a"}]), "a message of its own"),
        (("Q", [{"type": "tool_call", "value": "tide(Brest)"}]), "has a tool call that is not"),
    ],
)
def test_a_part_that_cannot_be_learned_is_refused(contents, words):
    with pytest.raises(BadRecord, match=words):
        tiny.record({"messages": turns(*contents)})


def test_typed_objects_are_learned_as_json_in_an_output_or_as_a_string():
    record = tiny.record({"instruction": "Q", "output": ENTITIES})
    assert record.answers[0].content == json.dumps(ENTITIES)
    assert tiny.record(tiny.dialogue("Q", json.dumps(ENTITIES))) == record


NAMES = (
    "type text value name input content json parts thought tool_use tool_call tool_result toolUse "
    "toolUseId toolResult functionCall functionResponse reasoningContent reasoningText tools "
    "toolSpec inputSchema functionDeclarations function"
)
WORDS = st.sampled_from(NAMES.split())
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(0, 1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
PARTS = st.lists(st.dictionaries(WORDS, VALUES, max_size=3), max_size=2)


@given(place=st.integers(0, 4), parts=PARTS, key=st.sampled_from(["content", "parts"]))
def test_any_parts_give_a_record_or_a_message(place, parts, key):
    row = {"messages": turns("Q", "A", "Q", "A")}
    if place < 3:
        row["messages"][place] = {"role": row["messages"][place]["role"], key: parts}
    else:
        row[("system", "tools")[place - 3]] = parts
    try:
        record = tiny.record(row)
    except BadRecord as error:
        assert re.search("messages|system|tools", str(error))
    else:
        assert Record.from_plain(json.loads(json.dumps(record.to_plain()))) == record
