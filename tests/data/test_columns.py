"""`data.columns`: templates, misspelt names, and the mappings that refusals propose."""

import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.data.reader import RecordReader
from lit_sft.data.records.column_templates import Template
from lit_sft.data.records.columns import WrongColumns, check_columns
from lit_sft.data.records.record import BadRecord
from lit_sft.data.records.row_parser import RowParser
from lit_sft.data.sources import Source
from lit_sft.errors import UserError
from tests import tiny
from tests.data.test_reading import lines, read, read_files, table, workbook

ROW = {"q": "Why?", "A": "rain", "n": 0, "ok": True, "none": None, "a.b": "dot", "Is it?": "yes"}
ROW |= {"list": ["x", "y"], "cell": '["x", "y"]', "arc": {"text": ["z"]}, "braces": "{A}\\n"}


def texts(record):
    return [message.content for message in record.messages]


def proposals(message):
    """Each mapping in a message, as a shell would pass it on."""
    words = re.findall(r"--data\.columns ('\{.*?\}')(?=[.\s]|$)", message)
    return [json.loads(*shlex.split(word)) for word in words]


def after_advice(file, words, reader=RecordReader, **source):
    """The records under the one mapping that the file's refusal proposes first."""
    with pytest.raises(WrongColumns, match=words) as caught:
        read_files([file], reader(), **source)
    assert "\n" not in str(caught.value)
    columns = proposals(str(caught.value))[0]
    assert json.loads(caught.value.options[1]) == columns
    check_columns(columns, "data.columns")
    return list(map(texts, read_files([file], reader(), columns=columns)))


def saved(folder, content):
    (folder / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "data"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{q}\nA. {A}", "Why?\nA. rain"),
        ("{q}\\nA. {A}", "Why?\nA. rain"),  # as a shell passes it on
        ("{q}\n1 \\neq 2", "Why?\n1 \\neq 2"),
        ("{Q} {a} {n} {ok} [{none}] {a.b} {Is it?}", "Why? rain 0 true [] dot yes"),
        ("{list[1]} {cell[0]} {arc[text][0]} {list}", 'y x z ["x", "y"]'),
        ('{{"q": "{q}"}} {{{A}}}', '{"q": "Why?"} {rain}'),
        ("{braces} {A}", "{A}\\n rain"),
        ("{q}\nB. {?list[1]}\nC. {?list[2]}\nD. {?none}\nE. {?E}", "Why?\nB. y"),
        ("Answer: {none}", ""),
    ],
)
def test_a_template_is_filled(template, text):
    assert Template(template).fill(ROW) == text


@pytest.mark.parametrize(
    "template", ["{q.__class__}", "{q!r}", "{q:>9}", "{0}", "{list[2]}", "{list[-1]}", "{q[0]}"]
)
def test_a_template_reads_fields_and_their_elements_only(template):
    with pytest.raises(BadRecord, match=r"Correct data\.columns"):
        Template(template).fill(ROW)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"input": 'As {"a": 1}: {q}'}, "write it twice"),
        ({"input": "{q"}, "write it twice"),
        ({"input": "{}"}, "write it twice"),
        ({"input": "{{q}}"}, "names no field"),
        ({"history": "{q}"}, "Name one column"),
    ],
)
def test_a_wrong_template_is_refused_before_any_file_is_read(columns, words):
    with pytest.raises(UserError, match=words):
        check_columns(columns, "data.columns")


TEXT = st.text(st.characters(codec="utf-8"))


@given(st.lists(st.tuples(TEXT, TEXT.filter(str.strip)), min_size=1, max_size=4))
def test_a_template_gives_what_str_format_gives_for_plain_fields(pieces):
    escaped = (text.replace("{", "{{").replace("}", "}}") for text, _ in pieces)
    source = "".join(f"{text}{{c{n}}}\n" for n, text in enumerate(escaped))
    row = {f"c{n}": value for n, (_, value) in enumerate(pieces)}
    assert Template(source).fill(row) == source.format(**row)


@given(st.text("{}[]?q0\\n\n list", max_size=12))
def test_any_template_gives_text_or_a_message(source):
    try:
        assert isinstance(Template(source).fill(ROW), str)
    except (ValueError, BadRecord) as error:
        assert re.search("write it twice|names no field|Correct data.columns", str(error))


def test_a_column_of_a_template_is_shown_once_and_the_row_is_kept():
    row = {"instruction": "Pick.", "input": "rain", "context": "town", "output": "A", "why": "wet"}
    columns = {"instruction": "{instruction} {input} in {context}", "output": "{output}: {why}"}
    record = RowParser(columns).parse(row)
    assert (texts(record), record.fields) == (["Pick. rain in town", "A: wet"], row)


def test_an_answer_may_quote_the_question_and_is_not_needed_to_predict():
    columns = {"output": "{input} is {label}"}
    row = {"input": "rain", "label": "wet"}
    assert texts(RowParser(columns).parse(row)) == ["rain", "rain is wet"]
    assert texts(RowParser(columns, needs_answer=False).parse({"input": "rain"})) == ["rain", ""]


def test_raw_text_from_several_columns_of_a_table(tmp_path):
    (record,) = read(tmp_path, "head,body\nRain,It fell.\n", columns={"text": "# {head}\n{body}"})
    assert (record.is_text, texts(record)) == (True, ["# Rain\nIt fell."])


def test_letters_of_columns_that_no_prompt_shows():
    assert after_advice(tiny.INPUTS / "choices.csv", "'B' point at the options in A, B, C, D") == [
        ["Which of these is a prime?\nA. nine\nB. seven\nC. eight\nD. six", "B"],
        ["Which of these is a metal?\nA. wood\nB. glass\nC. wool\nD. tin", "D"],
    ]


ARC = {"text": ["x", "y"], "label": ["A", "B"]}


@pytest.mark.parametrize(
    ("fields", "answers", "shown"),
    [
        ({"choices": ["x", "y"]}, "B A", "A. x\nB. y"),
        ({"choices": ["x", "y"]}, "(b) (a)", "a. x\nb. y"),
        ({"choices": ["x", "y"]}, "AB A", "A. x\nB. y"),
        ({"choices": '["x", "y"]'}, "1 0", "0. x\n1. y"),
        ({"endings": ["x", "y"]}, "1 2", "1. x\n2. y"),
        ({"choices": [7, 9]}, "1 0", "0. 7\n1. 9"),
        ({"picks": ["x", "y"]}, "1 0", "0. x\n1. y"),
        ({"choices": ARC}, "B A", "A. x\nB. y"),
        ({"options": {"A": "x", "B": "y"}}, "B A", "A. x\nB. y"),
        ({"options": [{"key": "A", "value": "x"}, {"key": "B", "value": "y"}]}, "B", "A. x\nB. y"),
        ({"options": "a ) x , b ) y"}, "b a", "a ) x , b ) y"),
        ({"opa": "x", "opb": "y"}, "0 1", "0. x\n1. y"),
        ({"sol1": "x", "sol2": "y"}, "0 1", "0. x\n1. y"),
        ({"option1": "x", "option2": "y"}, "1 1", "1. x\n2. y"),
        ({"option_a": "x", "option_b": "y"}, "option_b", "option_a. x\noption_b. y"),
    ],
)
def test_hidden_options_are_refused_with_the_template_that_shows_them(
    tmp_path, fields, answers, shown
):
    rows = [{"instruction": "Which?", "output": answer} | fields for answer in answers.split()]
    assert after_advice(saved(tmp_path, lines(rows)), "prompts do not show") == [
        [f"Which?\n{shown}", answer] for answer in answers.split()
    ]


def test_records_with_more_options_than_others_or_than_the_template_shows(tmp_path):
    rows = [{"q": "Which?", "choices": list(own), "output": "B"} for own in ("xy", "xy", "xyz")]
    wanted = [["Which?\nA. x\nB. y", "B"]] * 2 + [["Which?\nA. x\nB. y\nC. z", "B"]]
    for question in ("q", "{q}\\nA. {choices[0]}\\nB. {choices[1]}"):
        file = saved(tmp_path, lines(rows))
        assert after_advice(file, "do not show", columns={"input": question}) == wanted


def test_hidden_options_of_a_dialogue_are_refused_unless_they_are_ignored(tmp_path):
    content = lines([tiny.dialogue("Which?", "B") | {"choices": ["x", "y"]}])
    with pytest.raises(UserError, match="write them into the last question") as caught:
        read(tmp_path, content, reader=RecordReader(skip_bad=True))
    (record,) = read(tmp_path, content, columns=proposals(str(caught.value))[0])
    assert record.fields["choices"] == ["x", "y"]


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({"source": "exam", "id": 1}, "A B"),
        ({"tags": ["maths", "easy"]}, "0 1"),
        ({"annotator1": "Ann", "annotator2": "Bo"}, "1 2"),
        ({"scores": [0.2, 0.8]}, "0 1"),
        ({"hints": ["add", "carry"]}, "1 17"),
        ({"choices": ["x", "y"]}, "x y"),
        ({"choices": [1, 2]}, "1 2"),
        ({"choices": ["rain", "snow"], "input": "A: rain, B: snow"}, "A B"),
    ],
)
def test_other_fields_stay_harmless(tmp_path, fields, answers):
    rows = [{"instruction": "Which?", "output": answer} | fields for answer in answers.split()]
    assert [texts(record)[-1] for record in read(tmp_path, lines(rows))] == answers.split()


@pytest.mark.parametrize("name", ["system", "history", "reasoning", "tools", "input"])
def test_a_mapped_column_that_no_source_has_is_an_error(name):
    with pytest.raises(UserError, match=f"maps {name} to 'presona'.*Did you mean persona"):
        read_files([tiny.INPUTS / "persona.jsonl"], columns={name: "presona"})


def test_an_optional_field_of_a_template_must_be_in_some_record():
    with pytest.raises(UserError, match="maps system to 'presona'"):
        read_files([tiny.INPUTS / "persona.jsonl"], columns={"system": "{?presona}"})


def test_one_source_of_several_or_the_test_data_may_lack_a_mapped_column(tmp_path):
    plain = saved(tmp_path, lines([{"instruction": "a", "output": "b"}]))
    mapped = {"columns": {"system": "persona"}}
    records = read_files([plain, tiny.INPUTS / "persona.jsonl"], **mapped)
    assert [texts(record)[0] for record in records] == ["a", "You are a night porter."]
    assert read_files([plain], is_for_training=False, **mapped) == records[:1]
    with pytest.raises(UserError, match="no record of"):
        read_files([plain], **mapped)
    with pytest.raises(UserError, match="Did you mean persona"):
        typo = {"system": "presona"}
        read_files([tiny.INPUTS / "persona.jsonl"], is_for_training=False, columns=typo)


TICKETS = tiny.input_rows("unknown-columns")


@pytest.mark.parametrize(
    "content",
    [
        lines(TICKETS),
        lines(TICKETS * 5),
        lines({"id": 1, "category": row["category"], "by": "Al"} | row for row in TICKETS),
        table(TICKETS, delimiter=";"),
        workbook({"a": [["Tickets"], list(TICKETS[0]), *(row.values() for row in TICKETS)]}),
    ],
    ids=["few", "many", "more fields", "csv", "xlsx"],
)
@pytest.mark.parametrize("columns", [None, {"input": "tiket"}])
def test_unknown_columns_get_one_message_with_a_mapping_that_works(tmp_path, content, columns):
    found = after_advice(saved(tmp_path, content), "If this guess is right", columns=columns)
    assert found[:5] == [[row["ticket"], row["category"]] for row in TICKETS]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"answer": "A", "question": "Q"}, ["Q", "A"]),
        ({"question": "Q", "passage": "P", "answer": "A"}, ["Q\nP", "A"]),
        ({"instruction": "Q", "context": "P", "response": "A"}, ["Q\nP", "A"]),
        ({"question": "Q", "choices": ["x", "y"], "answer": 0}, ["Q\n0. x\n1. y", "0"]),
        ({"user's words": "Q", "reply": "A"}, ["Q", "A"]),
        ({"chat": tiny.dialogue("Q", "A")["messages"]}, ["Q", "A"]),
    ],
)
def test_the_guess_has_all_that_the_prompt_needs(tmp_path, row, wanted):
    assert after_advice(saved(tmp_path, lines([row])), "pass --data.columns") == [wanted]


def test_a_guess_for_predict_needs_no_answer(tmp_path):
    file = saved(tmp_path, "id,ticket\n1,Help\n")
    assert after_advice(file, "guess", lambda: RecordReader(needs_answer=False)) == [["Help", ""]]


def test_with_several_sources_the_mapping_is_for_one_of_them():
    sources = [Source("", files=(tiny.INPUTS / "unknown-columns.jsonl",))] * 2
    with pytest.raises(WrongColumns, match="`columns` of its own") as caught:
        list(RecordReader().read(sources))
    assert caught.value.options == ()


SINGLE = {"instruction": "Q", "output": "A"}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (SINGLE | {"reasoning": "So it is."}, "as the answer's reasoning"),
        (SINGLE | {"tool_calls": [{"name": "clock"}]}, "only in an assistant message"),
        (SINGLE | {"image": "a.png"}, "image, audio or video"),
        (tiny.dialogue("Q", "A") | {"input": "rain"}, "'input' that is in none of them"),
        (tiny.dialogue("Q", "A") | {"history": [["a", "b"]]}, "'history' that is in none"),
    ],
)
def test_a_field_that_would_be_lost_is_refused_once_unless_it_is_ignored(tmp_path, row, words):
    with pytest.raises(UserError, match=words) as caught:
        read(tmp_path, lines([row] * 12))
    assert str(caught.value).count(words) == 1
    records = read(tmp_path, lines([row]), columns=proposals(str(caught.value))[-1])
    assert records == [tiny.record(SINGLE)]
