"""A reward's forms, its values and its errors."""

import json
import math
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.errors import UserError
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.rewards import Reward, RewardFailed
from lit_sft.metrics.scoring import Scorer
from lit_sft.objectives import GRPO
from tests.extensions import letters

LETTERS = "tests.extensions.letters"
RECORD = {"input": "rain"}


@pytest.mark.parametrize(
    "pair",
    [
        ("北方周末将降雪 and rain", "北方本周末将出现降雪 rain"),
        ('{"a": 1.0}', '{"a":1}'),
        ("是", "是"),
    ],
)
def test_each_score_is_a_reward_on_a_scale_of_1(pair):
    metrics = make_metrics("exact-match,json-valid,json-match,classification")
    scores = Scorer(metrics, {0: pair}).total
    del scores["macro-f1"]
    for name, value in scores.items():
        assert Reward(name)(*pair, {}) == {"reward": pytest.approx(value / 100, abs=1e-5)}, name


@pytest.mark.parametrize(
    "form",
    [
        ["exact-match", {"name": LETTERS, "weight": -0.5}],
        [{"exact-match": 1}, {LETTERS: -0.5}],
        {"exact-match": 1, letters: -0.5},
    ],
)
def test_a_weighted_list(form):
    values = {"reward": 0.75, "reward:exact-match": 1, "reward:letters": 0.5}
    assert Reward(form)("ab", "ab", RECORD) == values
    assert GRPO(form) == GRPO([{"name": "exact-match"}, {"name": LETTERS, "weight": -0.5}])


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True), torch.ones(1)])
def test_a_function_may_return_any_kind_of_number(value):
    assert Reward(lambda *_: value)("", "", {}) == {"reward": 1}


@pytest.mark.parametrize("value", [None, "1", [1], math.inf, math.nan, torch.ones(2)])
def test_anything_else_is_an_error(value):
    with pytest.raises(RewardFailed, match="not a finite number"):
        Reward(lambda *_: value)("", "", {})


def test_a_function_that_exits_or_takes_other_arguments_is_an_error():
    with pytest.raises(RewardFailed, match="SystemExit"):
        Reward(lambda *_: sys.exit(0))("", "", {})
    with pytest.raises(RewardFailed, match=r"TypeError: .*1 positional argument"):
        Reward(lambda completions: 1)("", "", {})


def test_a_function_cannot_change_the_record_for_the_next():
    record = {"cases": [1, 2]}
    reward = Reward(lambda _, record: record["cases"].pop())
    assert reward("", "", record) == reward("", "", record) == {"reward": 2}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (None, "GRPO needs a reward"),
        ("rougel", "Did you mean rouge-l"),
        ("macro-f1", "Use accuracy"),
        (["rouge-l", "rouge-l"], "two parts of the same name"),
        ({"rouge-l": "much"}, "Make that a number"),
        ({"rouge-l": 0}, "are 0"),
        ([{"name": "rouge-l", "wieght": 2}], "wieght"),
        ("math.pi", "is not a function"),
    ],
)
def test_wrong_rewards(given, problem):
    with pytest.raises(UserError, match=problem):
        Reward(given).load()


WORDS = st.sampled_from(["name", "weight", "rouge-l", "sacrebleu", "a.b", "c.b", ""]) | st.text()
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@given(VALUES)
def test_any_value_is_refused_or_survives_a_config(value):
    try:
        reward = Reward(value)
    except UserError:
        return
    stored = json.loads(json.dumps(reward.as_config(), allow_nan=False))
    assert (Reward(stored).as_config(), Reward(stored).names) == (stored, reward.names)
