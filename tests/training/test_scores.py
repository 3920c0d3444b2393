"""`model.metrics` in each place that ROUGE is, and what a line of the predictions carries."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft import RunCheckpoint, SFTModule, UserError
from lit_sft.storage.checkpoint import Checkpoint
from tests import tiny
from tests.extensions import Undefined
from tests.python_job import PythonJob


def test_chosen_metrics_appear_wherever_rouge_does(cli, job):
    """Nothing is learned, so the first record can be given the answer that will come."""
    rows = [row | {"source": "ab"[index // 2]} for index, row in enumerate(tiny.records(4))]
    records = tiny.write(cli.folder / "records.json", rows)
    usual = (*job(), "--run=run", "--data.val", records, "--data.test", records)
    cli("test", "--base", *usual)
    rows[0]["output"] = cli.lines("run/test-base")[0]["predict"]
    tiny.write(cli.folder / "records.json", rows)

    chosen = ("--model.metrics=exact-match", "--checkpoint.monitor=val/exact-match")
    more = "--model.metrics+={class_path: tests.extensions.Length, name: length}"
    said = cli("fit", *usual, *chosen, more, "--model.learning_rate=0").text
    assert "exact-match 25  length" in said
    assert "exact-match" in cli("test", "--run=run").out

    results, lines = cli.json("run/test/predict_results.json"), cli.lines("run/test")
    assert results["predict_exact-match"] == 25
    assert [own["predict_exact-match"] for own in results["by_source"].values()] == [50, 0]
    assert [line["scores"]["exact-match"] for line in lines] == [100, 0, 0, 0]
    assert [line["scores"]["length"] for line in lines] == [len(line["label"]) for line in lines]
    events = EventAccumulator(str(cli.folder / "run/tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("val/exact-match")] == [(3, 25), (6, 25)]
    assert events.Scalars("test/length")[0].value == results["predict_length"]

    file = "run/test/generated_predictions.jsonl"
    scored = json.loads(cli("score", file).out)
    assert scored.items() < results.items()
    assert {"predict_exact-match", "predict_length"} < scored.keys()
    assert json.loads(cli("score", file, "--metrics=json-valid").out)["predict_json-valid"] == 0
    assert (
        "predict_Length"
        in cli("score", file, "--metrics={class_path: tests.extensions.Length}").out
    )
    best = cli.folder / "run/checkpoints/best.ckpt"
    assert Checkpoint.load(best).step == 3
    assert "length" in SFTModule.load_from_checkpoint(best).metrics


def test_a_lines_loss_is_its_records_own(python, cli):
    python.ours(run="run").test(python.module(), python.data(), verbose=False)
    lm, chat_format = tiny.load(python.name), tiny.chat_format(python.name)
    lm.eval()
    for line, row in zip(cli.lines("run/test-base"), cli.json(python.files["test"]), strict=True):
        losses = lm(tiny.training_pack([tiny.encode(chat_format, row)])).detach()
        assert line["scores"]["tokens"] == len(losses)
        assert line["scores"]["loss"] == pytest.approx(float(losses.mean()), abs=1e-4)


def test_scores_displace_no_field_of_a_record(python, cli, logged):
    own = {"loss": "mine", "rouge-l": 1, "scores": [2], "predict_scores": 3, "record_predict": 4}
    first, second = tiny.records(2)
    records = tiny.write(Path("own.json"), [first | own | {"predict": 5}, second])
    job = PythonJob(python.name, {"test": records})
    job.ours(run="run").test(job.module(), job.data(), verbose=False)
    lines = cli.lines("run/test-base")
    assert (first | own | {"record_record_predict": 5}).items() < lines[0].items()
    field = cli.json("run/test-base/predict_results.json")["scores_field"]
    assert all(line[field]["loss"] > 0 for line in lines)
    assert f"each line's scores are in {field!r}" in logged.text


def test_a_metric_that_cannot_score_text_is_refused_before_training(python):
    with pytest.raises(UserError, match="MeanSquaredError has failed"):
        python.fit(module=python.module(metrics="torchmetrics.MeanSquaredError"), run="run")
    assert not Path("run").exists()


def test_a_mistyped_monitor_is_refused_before_training_with_an_own_metric_too(python):
    module = python.module(metrics={"class_path": "tests.extensions.Length", "name": None})
    with pytest.raises(UserError, match=r"val/Lenght, which is not logged.*val/Length"):
        python.fit(module=module, callbacks=[RunCheckpoint(monitor="val/Lenght")], run="run")
    assert module.lm is None


def test_a_metric_as_an_object_and_with_no_value(python, cli, logged):
    module = python.module(metrics=["exact-match", Undefined()])
    assert module.hparams.metrics == ["exact-match"]
    python.ours(run="run").test(module, python.data(), verbose=False)
    assert "cannot store Undefined" in logged.text
    assert "Undefined is nan" in logged.text
    assert "NaN" not in Path("run/test-base/predict_results.json").read_text()


def test_records_without_an_answer_are_scored_by_no_command(cli, job):
    rows = [*tiny.records(2), {"instruction": "雨"}, {"instruction": "停", "label": ["own"]}]
    records = tiny.write(cli.folder / "records.json", rows)
    cli(
        "predict",
        "--base",
        *job(),
        "--run=run",
        "--data.predict",
        records,
        "--model.metrics=tests.extensions.Length",
    )
    results = cli.json("run/predict-base/predict_results.json")
    said = cli("score", "run/predict-base/generated_predictions.jsonl")
    assert json.loads(said.out).items() < results.items()
    assert "2 of the 4 records have no `label`" in said.text
    compared = json.loads(cli("compare", "--json", "run/predict-base", "--html=page.html").out)
    assert compared["results"][0]["scores"]["Length"] == results["predict_Length"]
