import json
import random
import tracemalloc

import jieba
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_chinese import Rouge
from torchmetrics.functional.text import rouge_score

from lit_sft.metrics import NAMES, CharacterRouge, ReferenceScores, default_metrics, score


def scores(*pairs):
    return score(default_metrics(), *zip(*pairs, strict=True))


def test_the_reference_pairs(reference):
    lines = (reference / "metrics/pairs.jsonl").read_bytes().splitlines()
    assert len(lines) == 109
    for pair in map(json.loads, lines):
        ours = ReferenceScores()([pair["prediction"]], [pair["reference"]])
        for name in ReferenceScores.names:
            assert float(ours[name]) == pytest.approx(pair[name], abs=0.01), pair


@pytest.mark.parametrize("text", ["地铁五号线下月一日开通", "Council approves new bike lanes"])
def test_the_same_text_scores_100(text):
    assert scores((text, text)) == pytest.approx(dict.fromkeys(NAMES, 100), abs=0.01)


@pytest.mark.parametrize("prediction", ["", "   ", "。", "."])
def test_an_empty_prediction_scores_0(prediction):
    assert set(scores((prediction, "句号")).values()) == {0}


def test_characters_are_the_unit_of_char_rouge():
    ours = scores(("甲乙丙丁", "甲乙丁"))
    assert ours["char-rouge-1"] == ours["char-rouge-l"] == pytest.approx(600 / 7, abs=0.01)
    assert ours["char-rouge-2"] == pytest.approx(40, abs=0.01)


def test_a_long_prediction_is_scored():
    assert scores(("雨 " * 1500 + "停", "停"))["rouge-1"] == pytest.approx(200 / 3, abs=0.01)


TEXTS = st.lists(st.sampled_from([*"雨停列车。！？?”… \n.aB", "地铁", "......"]), max_size=90).map(
    "".join
)


@given(TEXTS, TEXTS)
def test_rouge_l_is_that_of_the_libraries(prediction, reference):
    words = [" ".join(jieba.cut(text)) for text in (prediction, reference)]
    theirs = Rouge().get_scores(*words)[0]["rouge-l"]["f"] if all(map(str.split, words)) else 0
    assert float(ReferenceScores()([prediction], [reference])["rouge-l"]) == 100 * theirs

    by_character = {"normalizer": lambda text: "".join(text.lower().split()), "tokenizer": list}
    theirs = rouge_score(prediction, reference, rouge_keys="rougeL", **by_character)
    ours = CharacterRouge()([prediction], [reference])["char-rouge-l"]
    assert float(ours) == pytest.approx(100 * float(theirs["rougeL_fmeasure"]), abs=1e-4)


def test_two_texts_of_5000_characters_need_no_table():
    words = random.Random(0).choices("abcdefgh", k=2500)
    scores(("雨", "雨"))  # loads the dictionary
    tracemalloc.start()
    try:
        ours = scores((" ".join(words), " ".join(words[:1000] + ["x"] * 1500)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ours["rouge-l"] == ours["char-rouge-l"] == 40
    assert peak < 10e6  # the table has 6 million entries
