import random

import numpy as np
import pytest
from scipy import stats

from lit_sft.comparison import bootstrap
from lit_sft.comparison.bootstrap import corpus_bleu
from lit_sft.comparison.differences import against_the_first
from lit_sft.comparison.paths import ResultLocation
from lit_sft.comparison.result import Result
from lit_sft.metrics.text import CorpusBleu


def answers(count, share_right, seed):
    """Pairs whose references are the same for every seed."""
    fixed, own = random.Random(0), random.Random(seed)
    references = [
        "".join(fixed.choices("雨停列车船", k=fixed.randint(4, 12))) for _ in range(count)
    ]
    return [(r if own.random() < share_right else r[: own.randint(0, 3)], r) for r in references]


def test_the_intervals_are_scipys(write_results, compare):
    before, after = answers(120, 0.4, seed=1), answers(120, 0.7, seed=2)
    generator = np.random.default_rng(3)
    loss_before = generator.gamma(2, size=120).round(4)
    loss_after = (loss_before + generator.normal(0.1, 0.1, size=120)).round(4)
    write_results("before", before, loss_before.tolist())
    write_results("after", after, loss_after.tolist())
    ours = compare("before", "after")["results"][1]["differences"]

    def of_means(a, b, axis):
        return b.mean(axis) - a.mean(axis)

    def of_weighted_means(a, b, tokens, axis):
        return ((b - a) * tokens).sum(axis) / tokens.sum(axis)

    right = [np.array([100.0 * (text == r) for text, r in pairs]) for pairs in (before, after)]
    losses = loss_before, loss_after, np.array([len(reference) for _, reference in before])
    for name, data, statistic in (
        ("exact-match", right, of_means),
        ("loss", losses, of_weighted_means),
    ):
        theirs = stats.bootstrap(data, statistic, paired=True, method="percentile", rng=1)
        # Both are drawn at random. An end of ours varies by 0.03 of the standard error, and
        # exact-match moves in steps of 0.14 of it.
        close = pytest.approx(theirs.confidence_interval, abs=0.15 * theirs.standard_error)
        assert tuple(ours[name]["interval"]) == close
        assert ours[name]["value"] == pytest.approx(statistic(*data, axis=0), abs=1e-4)
    verdicts = {name: ours[name]["verdict"] for name in ("exact-match", "sacrebleu", "loss")}
    assert verdicts == {"exact-match": "better", "sacrebleu": "better", "loss": "worse"}


def test_on_the_same_draws_the_interval_is_scipys_exactly():
    a, b = np.random.default_rng(1).exponential(size=(2, 700))  # which takes several chunks
    before, after = bootstrap.resample([bootstrap.mean(a), bootstrap.mean(b)])
    theirs = stats.bootstrap(
        (b - a,), np.mean, n_resamples=bootstrap.RESAMPLES, method="percentile", rng=0
    )
    assert bootstrap.interval(after - before) == pytest.approx(theirs.confidence_interval)


@pytest.mark.parametrize(
    "pairs",
    [answers(20, 0.5, 1), [("a b c d e f a b", "a b c d e")], [("", "雨")], [("a b", "a b")]],
)
def test_sacrebleu_from_counts_is_torchmetrics(pairs):
    theirs = CorpusBleu()([text for text, _ in pairs], [[r] for _, r in pairs])["sacrebleu"]
    assert corpus_bleu(pairs).value() == pytest.approx(float(theirs), abs=1e-4)


def test_noise_is_not_taken_for_a_gain_and_the_order_of_lines_does_not_count(
    write_results, compare
):
    write_results("a", answers(40, 0.5, seed=1))
    write_results("b", answers(40, 0.6, seed=2))
    write_results("reversed", answers(40, 0.6, seed=2)[::-1])
    report = compare("a", "b", "reversed")
    _, in_order, backwards = (result["differences"] for result in report["results"])
    assert in_order["exact-match"]["value"] > 0
    assert in_order["exact-match"]["verdict"] == "within noise"
    assert (backwards, report["warnings"]) == (in_order, [])


def test_other_records_get_a_warning_and_no_differences(write_results, compare):
    write_results("a", [("x", "雨"), ("x", "停"), ("x", "停")])
    write_results("b", [("雨", "雨"), ("x", "停"), ("x", "船")])
    report = compare("a", "b")
    assert "a has 3 and b has 3, of which 2 are the same" in report["warnings"][0]
    assert report["results"][1]["differences"] == {}


def test_losses_on_other_tokens_are_not_compared(write_results, compare):
    pairs = [("x", "雨"), ("y", "停")]
    write_results("a", pairs)
    file = write_results("b", pairs, losses=[0.5, 0.5]) / "generated_predictions.jsonl"
    assert compare("a", "b")["results"][1]["differences"]["loss"]["verdict"] == "better"
    file.write_text(file.read_text().replace('"tokens": 1', '"tokens": 2'))
    differences = compare("a", "b")["results"][1]["differences"]
    assert "loss" not in differences
    assert differences["exact-match"]["interval"] == [0, 0]


def test_a_users_score_has_an_interval_only_if_it_is_a_mean(write_results, compare):
    metrics = ["torchmetrics.text.CharErrorRate", "torchmetrics.text.EditDistance"]
    write_results("a", answers(8, 0, seed=1), metrics=metrics)
    write_results("b", answers(8, 1, seed=2), metrics=metrics)
    report = compare("a", "b")
    differences = report["results"][1]["differences"]
    assert differences["EditDistance"]["interval"][1] < 0
    assert differences["CharErrorRate"]["interval"] is None
    assert differences["EditDistance"]["verdict"] == "better"
    assert "With only 8 records" in report["warnings"][0]


def test_a_score_is_better_only_if_its_direction_is_known(write_results, compare):
    names = ("written", "written-loss")
    metrics = [{"class_path": "tests.extensions.Written", "name": name} for name in names]
    write_results("a", [("x", "雨"), ("y", "停")], metrics=metrics)
    metrics[0] = metrics[0] | {"init_args": {"nan_strategy": "error"}}
    write_results("b", [("xx", "雨"), ("yy", "停")], metrics=metrics)
    second = compare("a", "b")["results"][1]
    assert [second["differences"][name]["verdict"] for name in names] == ["higher", "worse"]
    assert second["settings"] == {"metric written": "Written(nan_strategy=error)"}


def test_other_raw_text_gets_a_warning(tmp_path, logged):
    def result(name):
        stored = {"provenance": {"data": {"tokens": name}}}
        return Result(name, ResultLocation(tmp_path / name, None), stored, {"perplexity": 9.0})

    assert against_the_first([result("a"), result("a")])[1]["perplexity"].value == 0
    assert not logged.text
    assert against_the_first([result("a"), result("b")]) == [{}, {}]
    assert "perplexities are not compared" in logged.text
