"""Sources with a `name`, which get scores of their own."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft import RunCheckpoint, UserError
from lit_sft.__main__ import dispatch
from lit_sft.cli.score import score
from lit_sft.comparison.table import read_columns
from tests import tiny

PARTS = {"news": tiny.records(4, seed=5), "博客": tiny.records(3, seed=6)}
NAMED = [{"path": rows, "name": name} for name, rows in PARTS.items()]


def test_each_is_scored_as_it_would_be_alone_and_can_be_the_monitor(python, cli, logged, capsys):
    data, module = python.data(val=NAMED, test=NAMED), python.module(metrics="classification")
    python.ours(run="run").test(module, data)
    trainer = python.ours(run="run", callbacks=RunCheckpoint(monitor="val/博客/loss"))
    trainer.fit(module, data)
    (together,) = trainer.test(module, data)
    results = cli.json("run/test/predict_results.json")["by_name"]
    for name, rows in PARTS.items():
        (alone,) = python.ours(logger=False).test(module, python.data(test=rows))
        for key, value in alone.items():
            assert together[key.replace("/", f"/{name}/")] == pytest.approx(value, abs=1e-4)
            assert results[name][key.replace("test/", "predict_")] == pytest.approx(value, abs=1e-4)
    assert [line["source_name"] for line in cli.lines("run/test")] == ["news"] * 4 + ["博客"] * 3

    curve = EventAccumulator("run/tensorboard").Reload().Scalars("val/博客/loss")
    assert [event.step for event in curve] == [0, 3, 6]
    trained = cli.json("run/train_results.json")
    best = min(curve[1:], key=lambda event: event.value).step
    assert (trained["monitor"], trained["best_step"]) == ("val/博客/loss", best)
    assert "news/loss" in logged.text

    capsys.readouterr()
    score("run/test/generated_predictions.jsonl")
    rescored = json.loads(capsys.readouterr().out)["by_name"]["news"]
    assert rescored.items() <= results["news"].items()
    differences = read_columns(["run"])[1].differences
    before = cli.json("run/test-base/predict_results.json")["by_name"]["news"]["predict_loss"]
    change = differences["news/loss"]
    assert change.value == pytest.approx(results["news"]["predict_loss"] - before, abs=1e-4)
    assert change.interval[0] < change.value < change.interval[1]
    assert differences["macro-f1"].interval is not None

    dispatch(["test", "--run=run"])
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("news", "博客", "By class", "Not a class: 7"))


def test_a_classifier_is_judged_by_macro_f1(python):
    trainer, _ = python.fit(module=python.module(metrics="classification"), max_epochs=1)
    assert trainer.checkpoint_callback.monitor == "val/macro-f1"


def test_a_wrong_name(python):
    trainer = python.ours(callbacks=RunCheckpoint(monitor="val/nwes/loss"))
    with pytest.raises(UserError, match="Did you mean val/news/loss"):
        trainer.fit(python.module(), python.data(val=NAMED))
    with pytest.raises(UserError, match=r"A name in data\.val is 'a/b'"):
        python.data(val={"path": PARTS["news"], "name": "a/b"}).setup("fit")
