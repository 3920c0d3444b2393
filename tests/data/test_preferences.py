"""Each layout of preference data against its clean twin, what is refused, and the sequences."""

import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.data.batches.balance import DataShard, PackLimit, SortedSequences, balance_step
from lit_sft.data.batches.packing import pack
from lit_sft.data.reader import RecordReader
from lit_sft.data.records.preferences import PreferenceParser
from lit_sft.data.records.record import BadRecord, Record
from lit_sft.data.records.row_parser import RowParser
from lit_sft.data.sample import Sample
from lit_sft.data.tokenize.encoder import Encoder
from lit_sft.errors import UserError
from lit_sft.training.datamodule import SFTDataModule
from tests import tiny
from tests.data.test_reading import lines, parquet, read_files, table

LAYOUTS = tiny.INPUTS / "preference"
PRIME = [("user", "Name a prime.")]
PAIR = ["Seven."], ["Nine."]
# For each record of a file: its prompt, its chosen answer, and its rejected ones
WANTED = {
    "alpaca": [([("user", "Name a prime\nbelow ten")], *PAIR)],
    "message_objects": [(PRIME, *PAIR)],
    "openai": [(PRIME, *PAIR)],
    "prompt_text": [([("system", "Be brief."), *PRIME], *PAIR)],
    "ranked_output": [(PRIME, *PAIR)],
    "rejected_field": [(PRIME, *PAIR), (PRIME, ["Five."], ["Four."])],
    "reply_lists": [(PRIME, *PAIR)],
    "transcripts": [(PRIME, *PAIR)],
    "whole_dialogues": [([("user", "Hello"), ("assistant", "Hello."), *PRIME], *PAIR)],
}
RATED = [(PRIME, ["Seven."], []), (PRIME, [], ["Nine."]), (PRIME, [], ["Eight."])]


def outline(record):
    prompt = [(message.role, message.content) for message in record.messages[:-1]]
    return prompt, *([m.content for m in each] for each in (record.answers, record.rejected))


def read(path, kind="pairs", **source):
    return list(map(outline, read_files([path], RecordReader(kind=kind), **source)))


def advised_columns(error):
    """The last mapping that a message proposes."""
    return json.loads(shlex.split(re.findall(r"--data\.columns '.*?'", str(error))[-1])[1])


def in_cells(rows):
    """As a table has them: all rows have all columns, with lists and objects as JSON."""
    keys = dict.fromkeys(key for row in rows for key in row)
    texts = [
        {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in r.items()} for r in rows
    ]
    return [dict.fromkeys(keys) | row for row in texts]


@pytest.mark.parametrize("kind", ["pairs", "ratings"])
@pytest.mark.parametrize("name", WANTED)
def test_a_layout_of_pairs_needs_no_columns(name, kind):
    assert read(LAYOUTS / f"{name}.jsonl", kind) == WANTED[name]


@pytest.mark.parametrize("name", [*WANTED, "thumbs"])
def test_a_layout_in_a_table(name, tmp_path):
    """The third rating is left out, since a table has either `prompt` or `instruction`."""
    rows = in_cells(tiny.input_rows(f"preference/{name}")[:2])
    (tmp_path / "a.csv").write_text(table(rows), newline="")
    (tmp_path / "a.parquet").write_bytes(parquet(rows))
    for file in ("a.csv", "a.parquet"):
        assert read(tmp_path / file, "ratings") == WANTED.get(name, RATED[:2])


def test_ratings_are_for_kto_alone():
    assert read(LAYOUTS / "thumbs.jsonl", "ratings") == RATED
    for kind in ("pairs", "answers"):
        with pytest.raises(UserError, match="pass --config kto"):
            read(LAYOUTS / "thumbs.jsonl", kind)


def test_other_names_get_a_mapping_that_works(tmp_path):
    with pytest.raises(UserError, match="If this guess is right") as caught:
        read(LAYOUTS / "other_names.jsonl")
    columns = advised_columns(caught.value)
    assert read(LAYOUTS / "other_names.jsonl", columns=columns) == [(PRIME, *PAIR)]
    with pytest.raises(UserError, match=r"maps chosen, which is preference data.*--config dpo"):
        read(LAYOUTS / "other_names.jsonl", "answers", columns=columns)

    (tmp_path / "a.csv").write_text("q,a,liked\nName a prime.,Seven.,yes\nName a prime.,Nine.,no\n")
    with pytest.raises(UserError, match="guess is right") as caught:
        read(tmp_path / "a.csv", "ratings")
    columns = advised_columns(str(caught.value).partition("To learn it as raw")[0])
    assert read(tmp_path / "a.csv", "ratings", columns=columns) == RATED[:2]


@pytest.mark.parametrize("name", sorted(WANTED.keys() - {"ranked_output"}))
def test_sft_refuses_pairs_and_its_advice_works(name, tmp_path):
    for number, row in enumerate(tiny.input_rows(f"preference/{name}")):
        with pytest.raises(BadRecord, match=r"preference data.*pass --config dpo") as caught:
            tiny.record(row)
        assert ("--data.columns" in str(caught.value)) == (name not in ("openai", "transcripts"))
        if "--data.columns" in str(caught.value):
            record = RowParser(advised_columns(caught.value)).parse(row)
            assert outline(record)[0] == WANTED[name][number][0]
            assert record.messages[-1].content == WANTED[name][number][1][0]
    (tmp_path / "a.csv").write_text(table(in_cells([row])), newline="")
    with pytest.raises(UserError, match="preference data"):
        read(tmp_path / "a.csv", "answers")


def test_what_sft_still_learns():
    assert read(LAYOUTS / "ranked_output.jsonl", "answers") == [
        (PRIME, ['["Seven.", "Nine."]'], [])
    ]
    good = tiny.dialogue("a", "b")
    assert tiny.record(good | {"chosen": good["messages"], "rejected": "c"}) == tiny.record(good)
    for flag in (False, "no", 0):
        assert tiny.record(good | {"rejected": flag}) == tiny.record(good)


@pytest.mark.parametrize("kind", ["pairs", "ratings"])
@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "a", "output": "b"},
        {"instruction": "a", "output": ["b"]},
        {"instruction": "a", "output": "b", "label": "sport"},
        tiny.dialogue("a", "b"),
        {"text": "a"},
    ],
)
def test_sft_data_is_refused_with_the_objective_that_takes_it(tmp_path, row, kind):
    (tmp_path / "a.jsonl").write_text(lines([row] * 12))
    with pytest.raises(UserError, match=r"--model\.objective SFT"):
        read(tmp_path / "a.jsonl", kind)


def talk(*texts):
    return tiny.dialogue(*texts)["messages"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "a", "chosen": "b"}, "'rejected' is missing"),
        ({"prompt": "a", "chosen": "b", "rejected": ""}, "'rejected' is empty"),
        ({"prompt": "a", "rejected": "b"}, "'chosen' is missing"),
        ({"prompt": "a", "output": ["b", None]}, "'output' is empty"),
        ({"prompt": "a", "chosen": "", "rejected": "b"}, "'chosen' is empty"),
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "'rejected' is empty"),
        ({"chosen": "b", "rejected": "c"}, "'instruction' is missing"),
        (
            {"chosen": talk("a", "b", "c", "d"), "rejected": talk("a", "B", "c", "e")},
            "differ before",
        ),
        ({"chosen": talk("a", "b", "c", "d"), "rejected": talk("a", "b", "c", "")}, "last answer"),
        ({"chosen": talk("a", "b"), "rejected": talk("a", "c", "d")}, "last answer is missing"),
        ({"prompt": talk("z"), "chosen": talk("a", "b"), "rejected": talk("a", "c")}, "not begin"),
        ({"prompt": "a", "chosen": str(talk("a", "b")), "rejected": "c"}, "Python's syntax"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["d"]}, "image, audio"),
        ({"prompt": "a", "completion": "b", "label": 0.7}, "true or false"),
    ],
)
def test_what_is_refused(row, words):
    with pytest.raises(BadRecord, match=words):
        PreferenceParser(kind="ratings").parse(row)


def test_predict_needs_only_the_prompt():
    parser = PreferenceParser(needs_answer=False)
    assert outline(parser.parse({"prompt": "Name a prime."})) == (PRIME, [], [])
    (row,) = tiny.input_rows("preference/transcripts")
    assert outline(parser.parse(row)) == (PRIME, ["Seven."], [])


TEXT = st.text("ab 雨\n:{[", min_size=1, max_size=8).map(lambda text: f"x{text}y")


@given(
    st.lists(TEXT, min_size=1, max_size=5).filter(lambda t: len(t) % 2), TEXT, TEXT, st.booleans()
)
def test_all_layouts_of_a_pair_give_one_record(prompt, chosen, rejected, crlf):
    def transcript(*texts):
        speakers = ("Human", "Assistant")
        gap = "\r\n\r\n" if crlf else "\n\n"
        return "".join(f"{gap}{speakers[n % 2]}: {text}" for n, text in enumerate(texts))

    good, bad = talk(*prompt, chosen), talk(*prompt, rejected)
    history = list(map(list, zip(prompt[::2], prompt[1::2], strict=False)))
    rows = [
        {"chosen": good, "rejected": bad},
        {"prompt": prompt[0], "chosen": good, "rejected": bad, "messages": good},
        {"prompt": good[:-1], "chosen": good[-1:], "rejected": bad[-1]},
        {"messages": good, "rejected_response": rejected},
        {"messages": json.dumps(good), "rejected_messages": json.dumps(bad)},
        {"instruction": prompt[-1], "history": history, "output": [chosen, rejected]},
        {
            "query": prompt[-1],
            "history": history,
            "response": chosen,
            "rejected_response": rejected,
        },
        {"chosen": transcript(*prompt, chosen), "rejected": transcript(*prompt, rejected)},
        {"prompt": transcript(*prompt, ""), "chosen": f" {chosen}", "rejected": f" {rejected}"},
    ]
    first, *others = map(PreferenceParser().parse, rows)
    assert outline(first) == ([(m["role"], m["content"]) for m in good[:-1]], [chosen], [rejected])
    assert others == [first] * len(others)
    assert Record.from_plain(json.loads(json.dumps(first.to_plain()))) == first


KEYS = ("prompt", "input", "messages", "output", "chosen", "rejected", "label", "role", "content")
LEAF = st.sampled_from(
    ["", "a", "user", "assistant", "[]", "Human: a\n\nAssistant:", True, 0, None]
)
VALUE = st.recursive(
    LEAF | st.sampled_from([talk("a", "b"), talk("a"), talk("a", "b")[1]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(KEYS[:7]), VALUE, min_size=2), st.booleans())
def test_any_row_is_a_record_with_answers_to_compare_or_a_bad_record(row, needs_answer):
    try:
        record = PreferenceParser(needs_answer=needs_answer, kind="ratings").parse(row)
    except BadRecord:
        return
    assert len(record.answers) <= 1
    assert all(side.messages[-1].learned for side in record.sides())
    assert record.sides() or not needs_answer


# Sequences


def encoded(models, row, max_length=200, template=None, **options):
    chat = tiny.chat_format(models["llama"], template)
    encoder = Encoder(chat, max_length, 256, tiny.VOCABULARY, **options)
    result = encoder.to_compare(PreferenceParser(kind="ratings").parse(row))
    return [tiny.shown(chat, sequence) for sequence in result.sequences], result


def test_only_the_final_answers_are_compared(models):
    (row,) = tiny.input_rows("preference/whole_dialogues")
    prompt = tiny.shown(
        chat := tiny.chat_format(models["llama"]),
        chat.prompt(tiny.record({"messages": row["chosen"]})),
    )
    assert "Hello.<|im_end|>" in prompt
    assert encoded(models, row)[0] == [f"{prompt}⟦{a}<|im_end|>⟧" for a in ("Seven.", "Nine.")]


@pytest.mark.parametrize("longer", ["chosen", "rejected"])
def test_both_sides_are_cut_alike(models, longer):
    row = {"instruction": "title", "input": "the rain " * 60, "chosen": "a", "rejected": "b"}
    _, result = encoded(models, row | {longer: "ships at noon " * 5}, max_length=64)
    one, other = (s.ids[: s.prompt_length] for s in result.sequences)
    assert one == other
    assert 60 <= max(len(s.ids) for s in result.sequences) <= 64
    assert result.truncated
    with pytest.raises(BadRecord, match=r"its answer does not fit in data\.max_length = 64"):
        encoded(models, row | {longer: "ships at noon " * 500}, max_length=64)


def test_reasoning_on_one_side_switches_thinking_on_for_both(models):
    row = {"prompt": "a", "chosen": "b", "rejected": "<think>so</think>b"}
    template = tiny.template("thinking")
    (chosen, rejected), _ = encoded(models, row, template=template)
    assert chosen.endswith("assistant\n⟦<think>\n\n</think>\n\nb<|im_end|>⟧")
    assert rejected == chosen.replace("<think>\n", "<think>\nso")
    with pytest.raises(BadRecord, match="two of its answers are the same"):
        encoded(models, row, template=template, thinking=False)


def test_a_tool_call_is_compared_as_it_is_learned(models):
    row = tiny.input_rows("tools_openai")[0]
    end = next(n for n, message in enumerate(row["messages"]) if message.get("tool_calls")) + 1
    learned = {"messages": row["messages"][:end], "tools": row["tools"]}
    inside = {"messages": row["messages"][: end - 1], "tools": row["tools"]}
    pair = {"input": inside, "preferred_output": row["messages"][end - 1 : end]}
    chat = tiny.chat_format(models["llama"], "plain")
    record = PreferenceParser().parse(pair | {"non_preferred_output": talk("a", "No.")[1:]})
    chosen, rejected = Encoder(chat, 2000, 2000, tiny.VOCABULARY).to_compare(record).sequences
    assert chosen == tiny.encode(chat, learned)
    assert rejected.ids[: rejected.prompt_length] == chosen.ids[: chosen.prompt_length]


def test_the_same_answer_twice_is_a_bad_record(models, tmp_path):
    rows = [*tiny.pairs(3), {"prompt": "a", "chosen": "b", "rejected": "b"}]
    options = {"train": tiny.write(tmp_path / "a.json", rows), "val_size": 0}
    with pytest.raises(UserError, match=r"record 4.*two of its answers are the same"):
        SFTDataModule(models["llama"], **options).read_splits(kind="pairs")
    data = SFTDataModule(models["llama"], **options, skip_bad_records=True)
    assert len(data.read_splits(kind="pairs").splits["train"]) == 3


def test_a_changed_rating_is_other_data(models, tmp_path):
    def identity(label):
        train = tiny.write(
            tmp_path / "a.json", [{"prompt": "a", "completion": "b", "label": label}]
        )
        return SFTDataModule(models["llama"], train=train).read_splits(kind="ratings").identity()

    assert identity(True) == identity("1") != identity(False)


IDS = st.lists(st.integers(0, 1), min_size=1, max_size=8)
BUNDLES = st.lists(st.tuples(IDS, st.lists(IDS, min_size=1, max_size=3)), min_size=1, max_size=12)


@given(BUNDLES, st.integers(1, 60), st.integers(1, 4))
def test_a_records_answers_share_a_pack_whose_size_is_foreseen(records, tokens, ranks):
    bundles = [[np.array(prompt + answer) for answer in answers] for prompt, answers in records]
    step = SortedSequences.of_bundles(bundles, sharing=True)
    by_rank = balance_step(step, PackLimit(tokens=tokens), DataShard(0, ranks))
    groups = [group for groups in by_rank for group in groups]
    assert sorted(at for group in groups for at in group) == step.everything
    for group in filter(None, groups):
        own = [ids.tolist() for at in group for ids in bundles[step.sequences[at]]]
        packed = pack(list(map(Sample.of_prompt, own)))
        assert len(packed.ids) <= step.tokens(group) <= max(tokens, *step.lengths)
        assert step.keys(group) == sum(map(len, own))
