import json

import pytest

from lit_sft.metrics import NAMES, ReferenceScores, default_metrics, score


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
