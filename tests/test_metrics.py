import json
import random
import tracemalloc

import jieba
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_chinese import Rouge
from torchmetrics.functional.text import rouge_score

from lit_sft import CharacterRouge, ReferenceScores, UserError
from lit_sft.metrics.collection import NAMES, make_metrics
from lit_sft.metrics.scoring import Scorer
from lit_sft.metrics.text import WordRouge, main_rouge
from tests.extensions import Length


def scores(*pairs, metrics=None):
    return Scorer(make_metrics(metrics), dict(enumerate(pairs))).total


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


def test_word_rouge_ignores_case_and_punctuation():
    ours = scores(("Steamship found!", "Divers find steamship"))
    assert (ours["rouge-l"], ours["word-rouge-1"], ours["word-rouge-l"]) == (0, 40, 40)


ENGLISH = st.text("abAB1 _-'’.,\n", max_size=40)


@given(ENGLISH, ENGLISH)
def test_word_rouge_on_english_is_torchmetrics_with_its_defaults(prediction, reference):
    keys = ("rouge1", "rouge2", "rougeL")
    theirs = rouge_score(prediction, reference, rouge_keys=keys)
    wanted = [float(theirs[f"{key}_fmeasure"]) for key in keys]
    assert WordRouge().of_record(prediction, reference) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    ("prediction", "reference", "shared", "in_both"),
    [
        ("Пароход найден", "Водолазы нашли пароход", 1, 5),
        ("Cafe\u0301 fermé", "café ferme", 1, 4),  # one accent is composed, and one is missing
        ("बारिश रुकी", "बारिश हुई", 1, 4),
        ("雨がやむ", "雨がふる", 2, 8),
        ("GPU서버 중단", "gpu서버 재개", 1, 4),
        ("ฝนตก", "ฝนมา", 2, 8),
    ],
)
def test_word_rouge_keeps_every_script(prediction, reference, shared, in_both):
    assert WordRouge().of_record(prediction, reference)[0] == pytest.approx(2 * shared / in_both)


def test_only_chinese_references_need_jiebas_words():
    assert main_rouge(["Rain stops", "Дождь", "雨がやむ"]) == "word-rouge-l"
    assert main_rouge(["Rain stops", "雨停了"]) == "rouge-l"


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


# A prediction, its reference, and whether it is: the same text, JSON, the same JSON.
WORKED = [
    ("体育", "体育", (1, 0, 0)),
    (" sports\n", "sports", (1, 0, 0)),
    ("Sports", "sports", (0, 0, 0)),
    ("sports.", "sports", (0, 0, 0)),
    ("", "{}", (0, 0, 0)),
    ('{"a": [1, 2]}', '{"a": [1, 2]}', (1, 1, 1)),
    ('{"b":null,\n"a":"\\u96e8"}', '{"a": "雨", "b": null}', (0, 1, 1)),
    ('{"a": 1.50}', '{"a": 15e-1}', (0, 1, 1)),
    ("7", "7.0", (0, 1, 1)),
    ('{"a": [2, 1]}', '{"a": [1, 2]}', (0, 1, 0)),
    ('{"a": "1"}', '{"a": 1}', (0, 1, 0)),
    ('{"a": true}', '{"a": 1}', (0, 1, 0)),
    ('{"a": 1, "b": null}', '{"a": 1}', (0, 1, 0)),
    ('{"a": 2, "a": 1}', '{"a": 1}', (0, 1, 0)),
    ("12345678901234567890.1", "12345678901234567890.2", (0, 1, 0)),
    ('{"a": NaN}', '{"a": NaN}', (1, 0, 0)),
    ("{'a': 1}", '{"a": 1}', (0, 0, 0)),
    ('{"a": 1,}', '{"a": 1}', (0, 0, 0)),
    ('{"a": 1} Done.', '{"a": 1}', (0, 0, 0)),
    ('```json\n{"a": 1}\n```', '{"a": 1}', (0, 0, 0)),
    ("[" * 2000, "[]", (0, 0, 0)),
]
TASK = ("exact-match", "json-valid", "json-match")


def test_the_task_metrics_against_worked_values(logged):
    pairs = {index: case[:2] for index, case in enumerate(WORKED)}
    scoring = Scorer(make_metrics(TASK, usual=[]), pairs)
    for index, (*pair, right) in enumerate(WORKED):
        assert scoring.of([index]) == {n: 100 * r for n, r in zip(TASK, right, strict=True)}, pair
    assert scoring.total == {"exact-match": 19.0476, "json-valid": 47.619, "json-match": 19.0476}
    assert logged.text.count("Some references are not JSON") == 1


def test_the_ways_to_name_a_metric():
    error_rate = "torchmetrics.text.CharErrorRate"
    unigrams = {"class_path": "torchmetrics.text.BLEUScore", "init_args": {"n_gram": 1}}
    chosen = [f"json-valid, {error_rate}", unigrams | {"name": "unigrams"}, Length()]
    ours = scores(("a b", "a c"), ("abcde", "abcde"), metrics=chosen)
    added = {name: value for name, value in ours.items() if name not in NAMES}
    assert added == {"json-valid": 0, "CharErrorRate": 0.125, "unigrams": 0.6667, "Length": 4}


class Vector(Length):
    def compute(self):
        return super().compute().repeat(2)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("exact_match", "Did you mean exact-match"),
        ("rouge-l", "always scored"),
        ("exact-match,exact-match", "twice"),
        ("nowhere.Metric", "cannot be imported"),
        ("pathlib.Path", "not a subclass of torchmetrics.Metric"),
        ("torchmetrics.classification.MulticlassAccuracy", "has failed with|cannot be created"),
        ("torchmetrics.MeanSquaredError", "two lists of any strings"),
        ([{"path": "a.B"}], "mapping with class_path"),
        ([{"class_path": "tests.extensions.Length", "name": "loss"}], "a name that is taken"),
        ([{"class_path": "tests.extensions.Length", "name": "a.b"}], "cannot be called"),
        (Vector(), "must give one number"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(metrics, message):
    with pytest.raises(UserError, match=message):
        scores(("a", "b"), metrics=metrics)


def test_a_metric_that_needs_several_records_leaves_single_ones_without_it(logged):
    class OfSeveral(Length):
        def update(self, predictions, references):
            super().update(predictions, [references[1]])

    scoring = Scorer(make_metrics(OfSeveral()), {0: ("a", "b"), 1: ("c", "dd")})
    assert scoring.total["OfSeveral"] == 2
    assert tuple(scoring.of([0])) == NAMES
    assert "OfSeveral fails on some single records" in logged.text
