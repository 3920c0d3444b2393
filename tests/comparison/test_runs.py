"""`compare` on what the other commands have written."""

import shutil
from contextlib import chdir

import pytest

from lit_sft.comparison.curves import read_losses
from lit_sft.storage.run.folder import Run
from tests import tiny
from tests.launching import Launcher
from tests.python_job import PythonJob


@pytest.fixture(scope="module")
def runs(job, models, files, tmp_path_factory):
    """Two runs that differ in their rate alone, one from the command line and one from Python."""
    cli = Launcher(tmp_path_factory.mktemp("compared"))
    cli("fit", *job(), "--run=logs/2e-3")
    cli("test", "--run=logs/2e-3")
    cli("test", "--run=logs/2e-3", "--base")
    python = PythonJob(models["13b"], files)
    with chdir(cli.folder):
        trainer, module = python.fit(module=python.module(learning_rate=0.02), run="logs/2e-2")
        trainer.test(module, python.data(), verbose=False)
    return cli


def test_only_the_settings_that_differ(runs, compare):
    first, second = compare(runs.folder / "logs")["results"]
    assert (first["name"], first["settings"]) == ("2e-2", {"model.learning_rate": 0.02})
    assert (second["name"], second["settings"]) == ("2e-3", {"model.learning_rate": 0.002})
    stored = runs.json("logs/2e-3/test/predict_results.json")
    assert second["scores"]["loss"] == stored["predict_loss"]
    assert second["differences"].keys() == second["scores"].keys()
    assert all(difference["interval"] for difference in second["differences"].values())


def test_one_run_is_compared_with_its_base(runs):
    said = " ".join(runs("compare", "logs/2e-3", "--html", "page.html").text.split())
    lines = "logs/2e-3/test/generated_predictions.jsonl"
    assert "would overwrite" in runs.refuses("compare", "logs/2e-3", "--html", lines)
    assert "weights untuned step 6 records 7 7 cut_off 7 7 also_in_train 0" in said
    assert "test against test-base" in said
    assert "learning_rate" not in said
    assert (runs.folder / "page.html").as_uri() in said


def test_runs_are_compared_on_the_stage_that_all_have(runs, compare, tmp_path):
    for name, without in {"untested": ["test"], "unscored": ["test", "validate"]}.items():
        ignored = shutil.ignore_patterns(*without)
        shutil.copytree(runs.folder / "logs/2e-2", tmp_path / name, ignore=ignored)
    report = compare(tmp_path / "unscored", runs.folder / "logs/2e-3", tmp_path / "untested")
    assert [result["records"] for result in report["results"]] == [0, 2, 2]
    assert report["results"][0]["settings"] == {"model.learning_rate": 0.02}
    assert report["results"][2]["differences"]["loss"]["interval"]
    assert "untested has no test/, so each run's validate/ is" in report["warnings"][0]
    assert "unscored has no predictions" in report["warnings"][1]


def test_a_test_from_before_a_resume_is_pointed_out(runs, compare, tmp_path):
    run = shutil.copytree(runs.folder / "logs/2e-3", tmp_path / "run")
    (run / "train_results.json").write_text('{"steps": 9, "best_step": 9}')
    assert "is of step 6, and its run has gone on to step 9" in compare(run)["warnings"][0]


def test_a_copy_of_the_predictions_is_paired_with_them(runs, compare, tmp_path):
    original = runs.folder / "logs/2e-3/test"
    copy = shutil.copy(original / "generated_predictions.jsonl", tmp_path / "copy.jsonl")
    differences = compare(original, copy)["results"][1]["differences"]
    assert differences["rouge-l"] == {"value": 0, "interval": [0, 0], "verdict": "within noise"}


def test_the_curves_come_from_the_log_once_the_checkpoints_are_gone(runs, tmp_path):
    unbroken = read_losses(Run(runs.folder / "logs/2e-3"))
    assert (list(unbroken.training), list(unbroken.validation)) == ([1, 2, 3, 4, 5, 6], [0, 3, 6])
    copy = tmp_path / "run"
    shutil.copytree(runs.folder / "logs/2e-3", copy, ignore=shutil.ignore_patterns("*.ckpt"))
    logged = read_losses(Run(copy))
    assert logged.training[6] == pytest.approx(unbroken.training[6])
    assert logged.validation == pytest.approx(unbroken.validation)


def test_a_run_with_no_checkpoint_and_no_log_has_no_curves(tmp_path):
    assert read_losses(Run(tmp_path)) == ({}, {})


def test_the_results_of_release_0_1(compare, tmp_path):
    runs = [tiny.ASSETS / f"stored/{version}/run" for version in ("v1", "v2")]
    first, second = compare(*runs, "--html", tmp_path / "page.html")["results"]
    assert first["settings"] == {"data.micro_batch_size": 8}
    assert first["scores"]["bleu-4"] == 3.6059
    assert second["differences"]["bleu-4"]["verdict"] == "within noise"
    assert second["differences"]["word-rouge-l"]["interval"]  # which neither has stored
    assert second["differences"]["loss"]["interval"] is None  # its lines have none
    assert 'id="curves"' in (tmp_path / "page.html").read_text()


def test_what_holds_no_results_is_refused(cli):
    (cli.folder / "config.yaml").write_text("model: {}")
    (cli.folder / "data.jsonl").write_text('{"input": "a", "output": "b"}')
    assert "There is no nowhere" in cli.refuses("compare", "nowhere")
    assert "holds no run" in cli.refuses("compare", ".")
    assert "the field 'predict' is missing" in cli.refuses("compare", "data.jsonl")
    (cli.folder / "a.jsonl").write_text('{"predict": "a", "label": "b"}')
    assert "would overwrite" in cli.refuses("compare", "a.jsonl", "--html", "a.jsonl")
    assert "a folder, a pipe or a device" in cli.refuses("compare", "--html", ".", "a.jsonl")


def test_the_seed_shows_where_it_decides_the_text(models, files, compare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python = PythonJob(models["13b"], files)
    for seed in (1, 2):
        module = python.module(generation={"do_sample": True, "max_new_tokens": 2})
        python.ours(run=f"{seed}").test(module, python.data(seed=seed), verbose=False)
    results = compare("1/test-base", "2/test-base")["results"]
    assert [result["settings"] for result in results] == [{"seed of sampling": n} for n in (1, 2)]
